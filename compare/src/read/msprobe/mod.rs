//! Reading msprobe's dumps. Whatever precedes a cut or a corrupt entry is kept.
//!
//! `entries` and `leaf` parse dump.json, `tensors` adds the numbers of the tensor files, `stacks` and
//! `parents` read the two files beside it, and `timeline` puts it all into the order in which it happened.

mod entries;
mod json;
mod leaf;
mod name;
mod parents;
mod stacks;
mod tensors;
mod timeline;

use std::path::{Path, PathBuf};

use super::{folders, parsed_ancestor, ranks};
use crate::Result;
use crate::model::Trace;
use parents::Parents;

/// The dump.json or debug.json that `path` is or holds.
pub fn entry_file(path: &Path) -> Option<PathBuf> {
    if path.is_file() {
        return path.extension().is_some_and(|extension| extension == "json").then(|| path.into());
    }
    ["dump.json", "debug.json"].into_iter().map(|name| path.join(name)).find(|file| file.is_file())
}

pub fn read(file: &Path) -> Result<Trace> {
    let mut trace = Trace::default();
    trace.header.writer_version = "msprobe".into();
    trace.header.pid = parsed_ancestor(file, 1, ranks::process_number).unwrap_or(0);
    let mut entries = entries::read(file, &mut trace)?;
    tensors::load(folders::parent(file), &mut entries, &mut trace);
    let stacks = stacks::read(&file.with_file_name("stack.json"), &mut trace);
    let parents = Parents::read(&file.with_file_name("construct.json"), &entries, &mut trace);
    timeline::build(&entries, &parents, &stacks, &mut trace);
    Ok(trace)
}

#[cfg(test)]
mod tests;
