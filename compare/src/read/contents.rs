//! All units of an ordinary dump or of a collector's root, as one list.

use std::path::Path;

use tensortap_format::layout::parse_step_folder;

use super::collector::{KEY_DATA, Root};
use super::single_save::{self, TagFolder};
use super::{Dump, Unit, subfolders};
use crate::Result;
use crate::model::Trace;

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
