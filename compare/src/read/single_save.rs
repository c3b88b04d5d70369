//! What msprobe's `SingleSave` writes: `data/<tag>/step<N>/rank<R>/[micro_step<M>/]<tag>[.<id>].npy`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tensortap_format::entry::{Kind, Outcome, Role};
use tensortap_format::layout::{RankFolder, parse_step_folder};

use super::files::{Item, TensorFile};
use super::{Unit, subfolders};
use crate::model::{Call, Datum, Tensor, Text, Trace, Value};
use crate::{Error, Result};

/// One tag's folder for one step and rank.
#[derive(Clone)]
pub struct TagFolder {
    tag: String,
    path: PathBuf,
}

/// Sorted by step, then rank.
pub fn find(data: &Path) -> Result<Vec<(Unit, Vec<TagFolder>)>> {
    let mut found = BTreeMap::<_, Vec<_>>::new();
    // An earlier run of ours has steps and ranks too.
    let is_tag = |name: &str| name.strip_prefix("earlier").is_none_or(|rest| rest.parse::<u32>().is_err());
    for (tag, path) in subfolders(data, |name| is_tag(name).then(|| name.to_owned()))? {
        for (step, path) in subfolders(&path, parse_step_folder)? {
            for (folder, path) in subfolders(&path, RankFolder::parse)? {
                found.entry((step, folder)).or_default().push(TagFolder { tag: tag.clone(), path });
            }
        }
    }
    Ok(found.into_iter().map(|((step, folder), tags)| (Unit { step, folder, path: data.into() }, tags)).collect())
}

pub fn read(unit: &Unit, tags: &[TagFolder]) -> Result<Trace> {
    let mut trace = Trace::default();
    let header = &mut trace.header;
    (header.step, header.rank) = (unit.step, unit.folder.rank);
    (header.level, header.task, header.writer_version) = ("debug".into(), "tensor".into(), "msprobe".into());
    for TagFolder { tag, path } in tags {
        let micro_steps = subfolders(path, |name| name.strip_prefix("micro_step")?.parse().ok())?;
        let own_files = arrays_in(path, tag)?;
        if micro_steps.is_empty() || !own_files.is_empty() {
            add_record(&mut trace, tag, 0, path, own_files);
        }
        for (micro_step, path) in micro_steps {
            add_record(&mut trace, tag, micro_step, &path, arrays_in(&path, tag)?);
        }
    }
    Ok(trace)
}

/// Each with its index in a list, or its key in a dict.
fn arrays_in(folder: &Path, tag: &str) -> Result<Vec<(Text, PathBuf)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).map_err(Error::at(folder))? {
        let path = entry.map_err(Error::at(folder))?.path();
        let id = path.file_name().and_then(|name| name.to_str()?.strip_prefix(tag)?.strip_suffix(".npy"));
        let id = id.map(|id| Text::from(id.strip_prefix('.').unwrap_or("0")));
        files.extend(id.map(|id| (id, path.clone())));
    }
    files.sort_by_key(|(id, _)| (id.parse::<u64>().ok(), id.clone()));
    Ok(files)
}

fn add_record(trace: &mut Trace, tag: &str, micro_step: u32, folder: &Path, files: Vec<(Text, PathBuf)>) {
    if files.is_empty() {
        return trace.gaps.push(format!("{} has no .npy file", folder.display()));
    }
    let outcome = Some(Outcome::Returned);
    let call =
        Call { kind: Kind::Saved, name: tag.into(), ordinal: micro_step, selected: true, outcome, ..Call::default() };
    let call = trace.add_call(call);
    for (slot, path) in files {
        match tensor(&path) {
            Ok(tensor) => trace.add_value(Value { call, role: Role::Output, slot, datum: Datum::Tensor(tensor) }),
            Err(error) => trace.add_damage(error),
        }
    }
}

fn tensor(path: &Path) -> Result<Tensor> {
    let file = TensorFile::open(path)?;
    let [(_, Item::Tensor(layout))] = &file.items[..] else {
        return Err(Error::malformed(path, "it is not one array"));
    };
    Ok(Tensor { numbers: Arc::new(file.numbers(layout)?), storage: 0, requires_grad: false, layout: Text::default() })
}
