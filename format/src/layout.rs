//! The names of a dump's folders and files.

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::entry::{Rank, Step};

pub const LOG_FILE: &str = "records.ttlog";
/// In a dump's root: a launcher found an earlier run there, and no process of the new one has claimed a rank yet.
pub const OUTDATED_MARK: &str = ".outdated";
/// The level in the header of a token of ATB's operations.
pub const ATB_LEVEL: &str = "atb";

/// The name that a file has once zstd has packed it.
pub fn packed(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".zst");
    name.into()
}

pub fn step_folder(step: Step) -> String {
    format!("step{step}")
}

pub fn parse_step_folder(name: &str) -> Option<Step> {
    name.strip_prefix("step")?.parse().ok().map(Step)
}

/// The folder of one process within a step: `rank3`, or `rank3-2` for a second live process that also says it is rank 3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RankFolder {
    pub rank: Rank,
    /// Counts from 1.
    pub claimant: u32,
}

impl RankFolder {
    pub fn first(rank: Rank) -> Self {
        Self { rank, claimant: 1 }
    }

    pub fn parse(name: &str) -> Option<Self> {
        let numbers = name.strip_prefix("rank")?;
        let (rank, claimant) = numbers.split_once('-').unwrap_or((numbers, "1"));
        Some(Self { rank: Rank(rank.parse().ok()?), claimant: claimant.parse().ok()? })
    }
}

impl fmt::Display for RankFolder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.claimant {
            1 => write!(f, "rank{}", self.rank),
            claimant => write!(f, "rank{}-{claimant}", self.rank),
        }
    }
}

/// Names a payload segment. It keeps its name in each later step that links to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SegmentId {
    pub step: Step,
    pub number: u32,
}

impl SegmentId {
    pub fn file_name(self) -> String {
        format!("tensors-{}-{}.safetensors", self.step, self.number)
    }
}
