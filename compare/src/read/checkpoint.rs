//! A file of tensors, a sharded checkpoint or a folder of such files, as a trace of values saved by name.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashSet;
use rayon::prelude::*;
use tensortap_format::Section;
use tensortap_format::entry::{Kind, Outcome, Role};

use super::files::{self, Item, TensorFile};
use super::native;
use crate::model::{Call, Datum, Tensor, Text, Trace, Value};
use crate::{Error, Result};

/// A model's folder may hold its weights in several forms. Only the first of these that it has is read.
const FORMS: [&[&str]; 5] =
    [&[".safetensors.index.json"], &[".safetensors"], &[".bin.index.json"], &["model.bin"], &[".pt", ".pth", ".npy"]];

/// What a file's only tensor is paired by, whatever it is called.
const ONLY_TENSOR: &str = "tensor";

#[derive(serde::Deserialize)]
struct Index {
    /// From each tensor's name to its shard's.
    weight_map: BTreeMap<String, String>,
}

pub fn is_index(path: &Path) -> bool {
    path.is_file() && has_ending(path, &[".index.json"])
}

pub fn is_at(path: &Path) -> bool {
    path.is_file() || files_in(path).is_ok_and(|files| !files.is_empty())
}

pub fn read(path: &Path) -> Result<Trace> {
    let mut trace = Trace::default();
    (trace.header.level, trace.header.task) = ("debug".into(), "tensor".into());
    let mut values = Vec::new();
    let paths = if path.is_file() { vec![path.into()] } else { files_in(path)? };
    for file in &paths {
        if is_index(file) {
            values.extend(read_shards(file, &mut trace)?);
            continue;
        }
        // Shards have their tensors' full names. Other files may each use the same ones.
        let is_named_by_file = paths.len() > 1 && !has_ending(file, &[".safetensors"]);
        let stem = file.file_stem().unwrap_or_default().to_string_lossy();
        values.extend(read_file(file, &mut trace)?.into_iter().map(|(name, datum)| match () {
            () if name.is_empty() => (stem.to_string(), datum),
            () if is_named_by_file => (format!("{stem}.{name}"), datum),
            () => (name, datum),
        }));
    }
    let (is_alone, slot) = (values.len() == 1, Text::from("0"));
    for (name, datum) in values {
        let call = trace.add_call(Call {
            kind: Kind::Saved,
            name: if is_alone { ONLY_TENSOR } else { &name }.into(),
            selected: true,
            outcome: Some(Outcome::Returned),
            ..Call::default()
        });
        trace.spell_record(call, Section::Call, &name);
        trace.add_value(Value { call, role: Role::Output, slot: slot.clone(), datum });
        trace.spell_last_value(&name);
    }
    Ok(trace)
}

fn has_ending(path: &Path, endings: &[&str]) -> bool {
    endings.iter().any(|ending| path.as_os_str().as_encoded_bytes().ends_with(ending.as_bytes()))
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    let entries = entries.map_err(Error::at(folder))?.into_iter();
    let entries = entries.filter(|entry| !native::is_segment(&entry.file_name().to_string_lossy()));
    let all: BTreeSet<_> = entries.map(|entry| entry.path()).filter(|path| path.is_file()).collect();
    let in_form = |form| all.iter().filter(|path| has_ending(path, form)).cloned().collect::<Vec<_>>();
    Ok(FORMS.into_iter().map(in_form).find(|files| !files.is_empty()).unwrap_or_default())
}

/// A shard that cannot be read costs only its own tensors.
fn read_shards(index: &Path, trace: &mut Trace) -> Result<Vec<(String, Datum)>> {
    let Index { weight_map } = serde_json::from_slice(&fs::read(index).map_err(Error::at(index))?)
        .map_err(|error| Error::malformed(index, format!("it is not an index of shards: {error}")))?;
    let mut values = Vec::new();
    for shard in weight_map.values().collect::<BTreeSet<_>>() {
        match files::named_in(index.parent().unwrap_or(index), shard).and_then(|path| read_file(&path, trace)) {
            Ok(more) => values.extend(more),
            Err(error) => trace.add_damage(error),
        }
    }
    let found: HashSet<_> = values.iter().map(|(name, _)| name).collect();
    if let Some((name, shard)) = weight_map.iter().find(|(name, _)| !trace.damaged && !found.contains(name)) {
        trace.add_damage(Error::malformed(index, format!("it lists {name}, which {shard} does not hold")));
    }
    Ok(values)
}

fn read_file(path: &Path, trace: &mut Trace) -> Result<Vec<(String, Datum)>> {
    let file = TensorFile::open(path)?;
    trace.unseen.extend(file.unopened.iter().map(|class| format!("a pickled {class}, apart from its attributes")));
    let values = file.items.par_iter().map(|(name, item)| {
        let datum = match item {
            Item::Other(datum) => datum.clone(),
            Item::Tensor(layout) => {
                let numbers = Arc::new(file.numbers(layout)?);
                Datum::Tensor(Tensor { numbers, storage: 0, requires_grad: false, layout: Text::default() })
            }
        };
        Ok((name.clone(), datum))
    });
    values.collect()
}
