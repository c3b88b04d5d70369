//! The folders of the processes within a step.

use std::path::{Path, PathBuf};

use tensortap_format::entry::Rank;
use tensortap_format::layout::RankFolder;

use super::{Unit, subfolders};
use crate::Result;

/// Sorted by rank. msprobe's `rank` and `proc<pid>`, of processes that had no rank, each claim rank 0.
pub fn folders(step: &Path) -> Result<Vec<(RankFolder, PathBuf)>> {
    let mut found = subfolders(step, RankFolder::parse)?;
    let claimed = found.iter().filter(|(folder, _)| folder.rank == Rank(0)).map(|(folder, _)| folder.claimant).max();
    for ((_, path), later) in subfolders(step, process_number)?.into_iter().zip(1..) {
        found.push((RankFolder { rank: Rank(0), claimant: claimed.unwrap_or(0).saturating_add(later) }, path));
    }
    found.sort();
    Ok(found)
}

/// 0 for a bare `rank`.
pub fn process_number(folder_name: &str) -> Option<u32> {
    if folder_name == "rank" { Some(0) } else { folder_name.strip_prefix("proc")?.parse().ok() }
}

/// Nothing says which of several `proc` folders stands for which on the other side.
pub fn note_on_processes(units: &[Unit]) -> Option<String> {
    let is_process = |unit: &Unit| unit.path.file_name().and_then(|name| process_number(name.to_str()?)).is_some();
    let extra = units.iter().find(|unit| unit.folder.claimant > 1 && is_process(unit))?;
    Some(format!(
        "{} is one of several processes without a rank, which are taken in the order of their ids. \
         To use one alone, give its folder",
        extra.path.display()
    ))
}
