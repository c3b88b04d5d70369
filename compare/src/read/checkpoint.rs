//! A file of tensors, a sharded checkpoint or a folder of such files, as a trace of values saved by name.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use foldhash::HashSet;
use rayon::prelude::*;
use tensortap_format::Section;
use tensortap_format::entry::{Kind, Outcome, Role};

use super::failures::Failures;
use super::files::{self, TensorFile};
use super::{folders, native, text};
use crate::model::{Call, Datum, Text, Trace, Value};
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
    let (paths, within) = if path.is_file() {
        (vec![path.into()], bounds(folders::parent(path)))
    } else {
        let (paths, within) = (files_in(path)?, bounds(path));
        paths.iter().try_for_each(|file| folders::keep_within(&within, file))?;
        (paths, within)
    };
    for file in &paths {
        if is_index(file) {
            values.extend(read_shards(file, &within, &mut trace)?);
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

/// Where links may lead. In Hugging Face's cache, each file of `models--<name>/snapshots/<commit>` is one.
fn bounds(folder: &Path) -> PathBuf {
    let folder = folder.canonicalize().unwrap_or_else(|_| folder.into());
    let is_cached = |model: &&Path| {
        model.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"models--"))
            && folder.starts_with(model.join("snapshots"))
    };
    folder.ancestors().find(is_cached).and_then(Path::parent).unwrap_or(&folder).into()
}

fn has_ending(path: &Path, endings: &[&str]) -> bool {
    endings.iter().any(|ending| path.as_os_str().as_encoded_bytes().ends_with(ending.as_bytes()))
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = folders::entries(folder)?.into_iter();
    let entries = entries.filter(|entry| !native::is_segment(&entry.file_name().to_string_lossy()));
    let all: BTreeSet<_> = entries.map(|entry| entry.path()).filter(|path| path.is_file()).collect();
    let in_form = |form| all.iter().filter(|path| has_ending(path, form)).cloned().collect::<Vec<_>>();
    Ok(FORMS.into_iter().map(in_form).find(|files| !files.is_empty()).unwrap_or_default())
}

/// A shard that cannot be read costs only its own tensors.
fn read_shards(index: &Path, within: &Path, trace: &mut Trace) -> Result<Vec<(String, Datum)>> {
    let Index { weight_map } = text::json(index, index, "an index of shards")?;
    let (mut values, mut failures) = (Vec::new(), Failures::default());
    for shard in weight_map.values().collect::<BTreeSet<_>>() {
        let path = files::named_in(folders::parent(index), shard);
        match path.and_then(|path| folders::plain_file(within, &path).and_then(|()| read_file(&path, trace))) {
            Ok(more) => values.extend(more),
            Err(error) => failures.add(error),
        }
    }
    failures.report(trace);
    let found: HashSet<_> = values.iter().map(|(name, _)| name).collect();
    if let Some((name, shard)) = weight_map.iter().find(|(name, _)| !trace.damaged && !found.contains(name)) {
        trace.add_damage(Error::malformed(index, format!("it lists {name}, which {shard} does not hold")));
    }
    Ok(values)
}

fn read_file(path: &Path, trace: &mut Trace) -> Result<Vec<(String, Datum)>> {
    let file = TensorFile::open(path)?;
    trace.unseen.extend(file.unopened.iter().map(|class| format!("a pickled {class}, apart from its attributes")));
    file.items.par_iter().map(|(name, item)| Ok((name.clone(), file.datum(item)?))).collect()
}
