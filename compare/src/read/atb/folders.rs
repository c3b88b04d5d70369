//! Finding the token folders, `<root>/tensors/<device>_<pid>/<token>`, from any folder above them.

use std::path::{Path, PathBuf};

use tensortap_format::entry::{Rank, Step};
use tensortap_format::layout::{RankFolder, parse_step_folder};

use super::names::split_operation;
use super::statistic;
use crate::read::folders::entries;
use crate::read::{Format, Unit, parsed_ancestor, subfolders};
use crate::{Error, Result};

/// Where the processes' folders are, below a dump's root.
const PROCESS_PARENTS: [&str; 5] = ["", "tensors", "data", "atb_dump_data/data", "torch_tensors"];
/// Far deeper than ATB's graphs nest.
pub const MAX_NESTING: usize = 32;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Process {
    pub device: u32,
    pub pid: u32,
}

impl Process {
    /// From `0_4242`, or for a PyTorch model `npu0_4242` or `cpu_4242`. An unknown device, -1, counts as 0.
    fn parse(name: &str) -> Option<Self> {
        let (device, pid) = name.rsplit_once('_')?;
        let number = ["npu", "cuda", "cpu", "-1"].iter().find_map(|kind| device.strip_prefix(kind));
        let device = if number == Some("") { 0 } else { number.unwrap_or(device).parse().ok()? };
        Some(Self { device, pid: pid.parse().ok()? })
    }
}

pub fn process_of(token: &Path) -> Option<Process> {
    parsed_ancestor(token, 1, Process::parse)
}

/// Of the dump that a token's folder lies in. `None` if the token was copied out of it.
pub fn root_of(token: &Path) -> Option<PathBuf> {
    // With a config of ours, a token is `step<N>/rank<R>`.
    let depth = process_of(token).map(|_| 3).or_else(|| parsed_ancestor(token, 1, parse_step_folder).map(|_| 2))?;
    Some(token.canonicalize().ok()?.ancestors().nth(depth)?.into())
}

pub fn is_token_folder(path: &Path) -> bool {
    path.join(statistic::FILE).is_file() || holds_tensors(path, MAX_NESTING)
}

fn is_operation_folder(path: &Path) -> bool {
    ["before", "after"].iter().any(|moment| path.join(moment).is_dir())
}

fn holds_tensors(path: &Path, depth: usize) -> bool {
    let inner = if depth > 0 { operation_folders(path).unwrap_or_default() } else { Vec::new() };
    inner.iter().map(|name| path.join(name)).any(|path| is_operation_folder(&path) || holds_tensors(&path, depth - 1))
}

/// Their names. Links to folders are not followed.
pub fn operation_folders(path: &Path) -> Result<Vec<String>> {
    let folders = entries(path)?.into_iter().filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let names = folders.filter_map(|entry| entry.file_name().into_string().ok());
    Ok(names.filter(|name| split_operation(name).is_some()).collect())
}

fn refuse_operation(path: &Path) -> Result<()> {
    if is_operation_folder(path) && parsed_ancestor(path, 0, |name| split_operation(name).map(drop)).is_some() {
        return Err(Error::malformed(path, "it is one operation. Give the token's folder above it, or one .bin file"));
    }
    Ok(())
}

/// A token's folder that was named by itself.
pub fn lone_unit(path: &Path) -> Result<Unit> {
    refuse_operation(path)?;
    let step = Step(parsed_ancestor(path, 0, |name| name.parse().ok()).unwrap_or(0));
    Ok(Unit { step, folder: RankFolder::first(Rank(process_of(path).unwrap_or_default().device)), path: path.into() })
}

/// Empty if `path` is nothing of the kind.
pub fn find_units(path: &Path) -> Result<Vec<Unit>> {
    refuse_operation(path)?;
    let mut units = Vec::<Unit>::new();
    for (process, path) in processes(path)? {
        let earlier = units.last().map(|unit| unit.folder).filter(|folder| folder.rank.0 == process.device);
        let folder = RankFolder { rank: Rank(process.device), claimant: earlier.map_or(1, |last| last.claimant + 1) };
        units.extend(tokens(&path)?.into_iter().map(|(step, path)| Unit { step, folder, path }));
    }
    Ok(units)
}

fn tokens(process: &Path) -> Result<Vec<(Step, PathBuf)>> {
    let mut found = subfolders(process, |name| name.parse().ok().map(Step))?;
    found.retain(|(_, path)| matches!(Format::of(path), Some(Format::Native | Format::Atb | Format::MsitTorch)));
    Ok(found)
}

fn processes(path: &Path) -> Result<Vec<(Process, PathBuf)>> {
    if !tokens(path)?.is_empty() {
        return Ok(vec![(parsed_ancestor(path, 0, Process::parse).unwrap_or_default(), path.into())]);
    }
    for parent in PROCESS_PARENTS.map(|name| path.join(name)).iter().filter(|parent| parent.is_dir()) {
        let found = subfolders(parent, Process::parse)?;
        if !found.is_empty() {
            return Ok(found);
        }
    }
    let is_dump = |name: &str| (name.starts_with("msit_dump") || name.starts_with("ait_dump")).then_some(());
    match &subfolders(path, is_dump)?[..] {
        [] => Ok(Vec::new()),
        [(_, only)] => processes(only),
        all @ [.., (_, newest)] => {
            let problem = format!("it holds {} dumps. Give one, such as the newest: {}", all.len(), newest.display());
            Err(Error::malformed(path, problem))
        }
    }
}
