//! Finding what a dump argument holds, and reading each part of it into a [`Trace`].

pub mod atb;
mod checkpoint;
pub mod collector;
mod contents;
mod failures;
pub mod files;
mod folders;
mod leftovers;
pub mod limits;
mod msprobe;
mod native;
pub mod packed;
mod ranks;
mod single_save;
pub mod stage;
mod statistics;
pub mod text;

use std::path::{Path, PathBuf};

use tensortap_format::entry::{Rank, Step};
use tensortap_format::layout::{ATB_LEVEL, OUTDATED_MARK, RankFolder, parse_step_folder};

use crate::model::Trace;
use crate::{Error, Result};
pub use contents::{Contents, Piece};
use folders::{keep_within, parsed_ancestor, subfolders};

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

/// How much of a unit is wanted. A reader may give more.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    /// The calls, and the tokens that the model was fed.
    Outline,
    Everything,
}

/// Who wrote a unit.
enum Format {
    Native,
    /// With its dump.json or debug.json.
    Msprobe(PathBuf),
    /// A token's folder of msit's or msprobe's ATB probe.
    Atb,
    /// A token's folder of msit's dump of a PyTorch model.
    MsitTorch,
    Checkpoint,
}

impl Format {
    /// `None` for a folder that holds no unit directly.
    fn of(path: &Path) -> Option<Self> {
        if native::is_rank_folder(path) {
            return Some(Self::Native);
        }
        if checkpoint::is_index(path) {
            return Some(Self::Checkpoint);
        }
        if atb::is_token_folder(path) {
            return Some(Self::Atb);
        }
        if atb::torch::is_token_folder(path) {
            return Some(Self::MsitTorch);
        }
        msprobe::entry_file(path).map(Self::Msprobe).or_else(|| checkpoint::is_at(path).then_some(Self::Checkpoint))
    }
}

impl Unit {
    pub fn read(&self) -> Result<Trace> {
        let mut trace = self.read_as_recorded(Detail::Everything)?;
        if atb::is_atb(&trace) {
            atb::interpret(&mut trace, &self.path);
        }
        Ok(trace)
    }

    /// With an ATB dump's tensors as ATB gave them, and nothing from its topology.
    pub fn read_as_recorded(&self, detail: Detail) -> Result<Trace> {
        let mut trace = match Format::of(&self.path) {
            Some(Format::Native) | None => native::read(&self.path)?,
            Some(Format::Msprobe(file)) => keep_within(&self.path, &file).and_then(|()| msprobe::read(&file))?,
            Some(Format::Atb) => atb::read(&self.path, detail)?,
            Some(Format::MsitTorch) => atb::torch::read(&self.path, detail)?,
            Some(Format::Checkpoint) => checkpoint::read(&self.path)?,
        };
        // Only the folders' names tell these for other tools, and for the steps of verl's profiler.
        (trace.header.step, trace.header.rank) = (self.step, self.folder.rank);
        Ok(trace)
    }

    fn has_place_of(&self, other: &Self) -> bool {
        (self.step, self.folder) == (other.step, other.folder)
    }

    /// `None` if the dump does not say.
    pub fn world_size(&self) -> Option<u32> {
        native::read_header(&self.path).ok().map(|header| header.world_size.max(1))
    }

    pub fn is_atb(&self) -> bool {
        match Format::of(&self.path) {
            Some(Format::Native) => native::read_header(&self.path).is_ok_and(|header| header.level == ATB_LEVEL),
            format => matches!(format, Some(Format::Atb)),
        }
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
        let mark = units.first().and_then(|unit| Some(unit.path.parent()?.parent()?.join(OUTDATED_MARK)));
        if let Some(mark) = mark.filter(|mark| mark.is_file() && !units[0].path.is_file()) {
            let problem = format!(
                "it holds only an earlier run, as the last `tensortap dump` into it has recorded nothing. Run that \
                 again, or delete {} to read the earlier run",
                mark.display()
            );
            return Err(Error::malformed(path, problem));
        }
        units.sort_by_key(|unit| (unit.step, unit.folder));
        units.iter().try_for_each(|unit| keep_within(path, &unit.path))?;
        if let Some([one, other, ..]) = units.chunk_by(Unit::has_place_of).find(|alike| alike.len() > 1) {
            let problem = format!("{} is {one} too. Rename or remove one of them", other.path.display());
            return Err(Error::malformed(&one.path, problem));
        }
        // Each ATB process has a folder of its own, so none is left over from an earlier run.
        let is_atb = units.first().is_some_and(Unit::is_atb);
        let mut notes = if is_atb { Vec::new() } else { leftovers::remove(path, &mut units) };
        notes.extend(ranks::note_on_processes(&units));
        Ok(Self { path: path.into(), extent, units, notes })
    }

    pub fn is_atb(&self) -> bool {
        self.units.first().is_some_and(Unit::is_atb)
    }
}

fn find_units(path: &Path) -> Result<(Extent, Vec<Unit>)> {
    let only = |step, folder| Ok((Extent::Rank, vec![Unit { step, folder, path: path.into() }]));
    let first_rank = RankFolder::first(Rank(0));
    let format = Format::of(path);
    match &format {
        Some(Format::Native) => {
            let header = native::read_header(path)?;
            return only(header.step, RankFolder::first(header.rank));
        }
        Some(Format::Msprobe(file)) => {
            let rank = parsed_ancestor(file, 1, RankFolder::parse).unwrap_or(first_rank);
            return only(parsed_ancestor(file, 2, parse_step_folder).unwrap_or_default(), rank);
        }
        Some(Format::Atb | Format::MsitTorch) => return Ok((Extent::Rank, vec![atb::lone_unit(path)?])),
        Some(Format::Checkpoint) if path.is_file() => return only(Step(0), first_rank),
        _ => {}
    }
    let ranks = ranks::folders(path)?;
    if let Some((_, first)) = ranks.first() {
        // A copied step may have been given any name.
        let step = match parsed_ancestor(path, 0, parse_step_folder) {
            Some(step) => step,
            None if native::is_rank_folder(first) => native::read_header(first)?.step,
            None => Step(0),
        };
        return Ok((Extent::Step, ranks.into_iter().map(|(folder, path)| Unit { step, folder, path }).collect()));
    }
    let mut units = Vec::new();
    for (step, path) in subfolders(path, parse_step_folder)? {
        units.extend(ranks::folders(&path)?.into_iter().map(|(folder, path)| Unit { step, folder, path }));
    }
    if units.is_empty() {
        units = atb::find_units(path)?;
    }
    // Last, since a run may have any file lying beside its steps.
    if units.is_empty() && format.is_some() { only(Step(0), first_rank) } else { Ok((Extent::Run, units)) }
}
