//! What msprobe's `SingleSave` writes: `data/<tag>/step<N>/rank<R>/[micro_step<M>/]<tag>[.<id>].npy`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use tensortap_format::entry::{Kind, Outcome, Role};
use tensortap_format::layout::{RankFolder, parse_step_folder};

use super::failures::Failures;
use super::{Unit, files, folders, subfolders};
use crate::Result;
use crate::model::{Call, Text, Trace, Value};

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
    let mut reader = Reader { trace, data: &unit.path, failures: Failures::default() };
    for TagFolder { tag, path } in tags {
        let micro_steps = subfolders(path, |name| name.strip_prefix("micro_step")?.parse().ok())?;
        let own_files = arrays_in(path, tag)?;
        if micro_steps.is_empty() || !own_files.is_empty() {
            reader.add_record(tag, 0, path, own_files);
        }
        for (micro_step, path) in micro_steps {
            reader.add_record(tag, micro_step, &path, arrays_in(&path, tag)?);
        }
    }
    reader.failures.report(&mut reader.trace);
    Ok(reader.trace)
}

/// Each with its index in a list, or its key in a dict.
fn arrays_in(folder: &Path, tag: &str) -> Result<Vec<(Text, PathBuf)>> {
    let mut files = Vec::new();
    for entry in folders::entries(folder)? {
        let path = entry.path();
        let id = path.file_name().and_then(|name| name.to_str()?.strip_prefix(tag)?.strip_suffix(".npy"));
        let id = id.map(|id| Text::from(id.strip_prefix('.').unwrap_or("0")));
        files.extend(id.map(|id| (id, path.clone())));
    }
    files.sort_by_key(|(id, _)| (id.parse::<u64>().ok(), id.clone()));
    Ok(files)
}

struct Reader<'a> {
    trace: Trace,
    data: &'a Path,
    failures: Failures,
}

impl Reader<'_> {
    fn add_record(&mut self, tag: &str, ordinal: u32, folder: &Path, arrays: Vec<(Text, PathBuf)>) {
        if arrays.is_empty() {
            return self.trace.gaps.push(format!("{} has no .npy file", folder.display()));
        }
        let outcome = Some(Outcome::Returned);
        let call = Call { kind: Kind::Saved, name: tag.into(), ordinal, selected: true, outcome, ..Call::default() };
        let call = self.trace.add_call(call);
        for (slot, path) in arrays {
            match files::only_value(self.data, &path) {
                Ok(datum) => self.trace.add_value(Value { call, role: Role::Output, slot, datum }),
                Err(error) => self.failures.add(error),
            }
        }
    }
}
