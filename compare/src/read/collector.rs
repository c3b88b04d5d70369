//! The root of a verl collector: an ordinary dump for each stage, and key data. verl's own profiler and
//! `SingleSave` each write a part of that.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tensortap_format::entry::Step;
use tensortap_format::layout::parse_step_folder;

use super::single_save::{self, TagFolder};
use super::stage::Stage;
use super::{Dump, Extent, Unit, keep_within, subfolders, text};
use crate::Result;
use crate::model::Trace;

const MANIFEST: &str = "collector.json";
const KEY_DATA: &str = "data";

pub struct Root {
    /// The layer dumps, in the order in which their stages run within a step.
    pub stages: BTreeMap<Stage, Dump>,
    pub key_data: Contents,
    pub manifest: Manifest,
}

#[derive(Default, Deserialize)]
pub struct Manifest {
    #[serde(rename = "enable_mock_inference")]
    pub was_replayed: bool,
    /// What was asked for and could not be recorded.
    pub gaps: Vec<String>,
}

/// All that a dump argument holds, be it a root or an ordinary dump.
#[derive(Default)]
pub struct Contents {
    /// Sorted by step, stage and rank, with a step's key data last.
    pub pieces: Vec<Piece>,
    /// What a collector could not record. Each unit has gaps of its own too.
    pub gaps: Vec<String>,
    pub notes: Vec<String>,
}

/// A unit, and where in a root it lies.
pub struct Piece {
    /// A stage's name, or `data`.
    pub stage: Option<&'static str>,
    pub unit: Unit,
    /// msprobe spreads one unit's key data over many folders.
    tags: Option<Vec<TagFolder>>,
}

impl Root {
    /// `None` for anything else, such as an ordinary dump.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let manifest = Some(path.join(MANIFEST)).filter(|file| file.is_file());
        let manifest = manifest.map(|file| text::json(path, &file, "a collector's manifest")).transpose()?;
        if !path.is_dir() || (manifest.is_none() && !subfolders(path, parse_step_folder)?.is_empty()) {
            return Ok(None);
        }
        let mut stages = BTreeMap::new();
        for (stage, folder) in subfolders(path, Stage::of_folder)? {
            keep_within(path, &folder)?;
            stages.insert(stage, Dump::open(&folder)?);
        }
        for (step, folder) in subfolders(path, |name| name.strip_prefix("step_")?.parse().ok().map(Step))? {
            for (stage, folder) in subfolders(&folder, Stage::of_folder)? {
                keep_within(path, &folder)?;
                add_profiled_step(stages.entry(stage).or_insert_with(|| empty_dump(folder.clone())), step, &folder)?;
            }
        }
        let data = path.join(KEY_DATA);
        let key_data = if data.is_dir() { Contents::of_key_data(&data)? } else { Contents::default() };
        if !key_data.pieces.is_empty() {
            keep_within(path, &data)?;
        }
        let is_root = manifest.is_some() || !stages.is_empty() || !key_data.pieces.is_empty();
        Ok(is_root.then(|| Self { stages, key_data, manifest: manifest.unwrap_or_default() }))
    }
}

impl Contents {
    pub fn open(path: &Path) -> Result<Self> {
        let Some(root) = Root::open(path)? else { return Ok(Self::of_dump(Dump::open(path)?, None)) };
        let layers = root.stages.into_iter().map(|(stage, dump)| Self::of_dump(dump, Some(stage.name())));
        let mut whole = Self { gaps: root.manifest.gaps, ..Self::default() };
        for part in layers.chain([root.key_data]) {
            whole.pieces.extend(part.pieces);
            whole.notes.extend(part.notes);
        }
        whole.pieces.sort_by_key(|piece| piece.unit.step);
        Ok(whole)
    }

    /// A `data` folder, ours or msprobe's.
    pub fn of_key_data(data: &Path) -> Result<Self> {
        if !subfolders(data, parse_step_folder)?.is_empty() {
            return Ok(Self::of_dump(Dump::open(data)?, Some(KEY_DATA)));
        }
        let piece = |(unit, tags)| Piece { stage: Some(KEY_DATA), unit, tags: Some(tags) };
        Ok(Self { pieces: single_save::find(data)?.into_iter().map(piece).collect(), ..Self::default() })
    }

    fn of_dump(dump: Dump, stage: Option<&'static str>) -> Self {
        Self {
            pieces: dump.units.into_iter().map(|unit| Piece { stage, unit, tags: None }).collect(),
            gaps: Vec::new(),
            notes: dump.notes,
        }
    }
}

impl Piece {
    pub fn read(&self) -> Result<Trace> {
        self.tags.as_ref().map_or_else(|| self.unit.read(), |tags| single_save::read(&self.unit, tags))
    }

    /// What goes before the unit's name.
    pub fn prefix(&self) -> String {
        self.stage.map(|stage| format!("{stage}/")).unwrap_or_default()
    }

    pub fn with_stage(&self, mut unit: serde_json::Value) -> serde_json::Value {
        if let Some(stage) = self.stage {
            unit["stage"] = stage.into();
        }
        unit
    }
}

impl std::fmt::Display for Piece {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}{}", self.prefix(), self.unit)
    }
}

fn empty_dump(path: PathBuf) -> Dump {
    Dump { path, extent: Extent::Run, units: Vec::new(), notes: Vec::new() }
}

/// The profiler gives each step a dump of its own, whose one step is 0.
fn add_profiled_step(whole: &mut Dump, step: Step, path: &Path) -> Result<()> {
    let dump = Dump::open(path)?;
    let (first, later): (Vec<_>, Vec<_>) = dump.units.into_iter().partition(|unit| unit.step == Step(0));
    whole.units.extend(first.into_iter().map(|unit| Unit { step, ..unit }));
    whole.notes.extend(dump.notes);
    if !later.is_empty() {
        whole
            .notes
            .push(format!("only the stage's first call is read in {}; give that folder for all", path.display()));
    }
    Ok(())
}
