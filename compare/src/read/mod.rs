//! Finding what a dump argument holds, and reading each part of it into a [`Trace`].

mod leftovers;
mod native;

use std::fs;
use std::path::{Path, PathBuf};

use tensortap_format::entry::Step;
use tensortap_format::layout::{RankFolder, parse_step_folder};

use crate::model::Trace;
use crate::{Error, Result};

/// How much of a run the user's path named.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    Run,
    Step,
    Rank,
}

pub struct Dump {
    pub path: PathBuf,
    pub extent: Extent,
    /// Sorted by step, then rank.
    pub units: Vec<Unit>,
    pub notes: Vec<String>,
}

/// One process's part of one step, not yet read.
#[derive(Clone)]
pub struct Unit {
    pub step: Step,
    pub folder: RankFolder,
    pub path: PathBuf,
}

impl Unit {
    pub fn read(&self) -> Result<Trace> {
        native::read(&self.path)
    }
}

impl std::fmt::Display for Unit {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "step{}/{}", self.step, self.folder)
    }
}

impl Dump {
    pub fn open(path: &Path) -> Result<Self> {
        let (extent, mut units) = find_units(path)?;
        units.sort_by_key(|unit| (unit.step, unit.folder));
        let notes = leftovers::remove(path, &mut units);
        Ok(Self { path: path.into(), extent, units, notes })
    }
}

fn find_units(path: &Path) -> Result<(Extent, Vec<Unit>)> {
    if native::is_rank_folder(path) {
        let header = native::read_header(path)?;
        return Ok((
            Extent::Rank,
            vec![Unit { step: header.step, folder: RankFolder::first(header.rank), path: path.into() }],
        ));
    }
    let ranks = subfolders(path, RankFolder::parse)?;
    if let Some((_, first)) = ranks.first() {
        // A copied step may have been given any name.
        let named = path.canonicalize().ok().and_then(|path| parse_step_folder(path.file_name()?.to_str()?));
        let step = named.map_or_else(|| native::read_header(first).map(|header| header.step), Ok)?;
        return Ok((Extent::Step, ranks.into_iter().map(|(folder, path)| Unit { step, folder, path }).collect()));
    }
    let mut units = Vec::new();
    for (step, path) in subfolders(path, parse_step_folder)? {
        units.extend(subfolders(&path, RankFolder::parse)?.into_iter().map(|(folder, path)| Unit {
            step,
            folder,
            path,
        }));
    }
    Ok((Extent::Run, units))
}

/// The folders in `path` whose names parse, sorted by what they parse to.
fn subfolders<T: Ord>(path: &Path, parse: impl Fn(&str) -> Option<T>) -> Result<Vec<(T, PathBuf)>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(path).map_err(Error::at(path))? {
        let entry = entry.map_err(Error::at(path))?;
        let parsed = entry.file_name().to_str().and_then(&parse);
        found.extend(parsed.map(|parsed| (parsed, entry.path())).filter(|(_, path)| path.is_dir()));
    }
    found.sort();
    Ok(found)
}
