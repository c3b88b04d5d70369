//! The page of a comparison. It is gathered as steps and ranks stream by: a few numbers of each, and the rows of a few.

mod heat;
mod picture;
mod rows;
mod selection;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use serde::Serialize;
use tensortap_format::entry::Step;
use tensortap_format::layout::RankFolder;

use crate::Result;
use crate::metrics::Measured;
use crate::read::Unit;
use crate::verdict::{Answer, Judgement};
use heat::{Heat, Outline, State};
use rows::Rows;

/// Of each [`State`], the earliest units keep their rows. Which of them holds the culprit is known only at the end.
const KEPT_OF_EACH_STATE: usize = 2;
/// Of all units' rows together. The first unit is always kept.
const MAX_BYTES: usize = 5_000_000;
/// Of the first unit's tensors, and of each other's, that are read again for pictures.
const ELEMENTS_DRAWN: [u64; 2] = [1 << 23, 1 << 19];

pub struct Page {
    folder: PathBuf,
    dumps: [String; 2],
    stages: Option<Stages>,
    gathered: Mutex<Gathered>,
}

/// Of a verl collector's roots.
#[derive(Serialize)]
pub struct Stages {
    /// Whose rows the page has.
    pub shown: Option<&'static str>,
    pub of_culprit: Option<&'static str>,
    pub is_in_key_data: bool,
}

#[derive(Default)]
struct Gathered {
    outlines: Vec<Outline>,
    /// The number is that of its arrival, which tells apart the passes of an ATB model within one token.
    kept: BTreeMap<State, BTreeMap<(Step, RankFolder, usize), Rows>>,
}

#[derive(Serialize)]
struct Data<'a> {
    command: &'static str,
    dumps: [String; 2],
    stages: Option<Stages>,
    answer: &'a Answer,
    unit_count: usize,
    heat: Heat,
    units: Vec<Rows>,
    /// If so, it is in the first unit.
    holds_culprit: bool,
}

impl Page {
    pub fn new(folder: &Path, dumps: [&Path; 2]) -> Self {
        let dumps = dumps.map(|dump| dump.to_string_lossy().into());
        Self { folder: folder.into(), dumps, stages: None, gathered: Mutex::default() }
    }

    /// The page of two roots, with the rows that were gathered for one of their stages.
    pub fn with_stage(self, stages: Stages, of_stage: Option<Self>) -> Self {
        Self { stages: Some(stages), gathered: of_stage.map(|page| page.gathered).unwrap_or_default(), ..self }
    }

    pub fn add(&self, unit: &Unit, measured: &Measured, judgement: &Judgement) {
        let outline = Outline::of(unit, measured, judgement);
        let (place, earlier) = {
            let mut gathered = self.gathered();
            gathered.outlines.push(outline);
            let place = (unit.step, unit.folder, gathered.outlines.len());
            (place, gathered.kept.entry(outline.state).or_default().range(..place).count())
        };
        if earlier < KEPT_OF_EACH_STATE {
            let rows = Rows::of(unit, measured, judgement);
            let mut gathered = self.gathered();
            let kept = gathered.kept.entry(outline.state).or_default();
            kept.insert(place, rows);
            if kept.len() > KEPT_OF_EACH_STATE {
                kept.pop_last();
            }
        }
    }

    pub fn save(self, answer: &Answer) -> Result<PathBuf> {
        let Gathered { outlines, kept } = std::mem::take(&mut *self.gathered());
        let mut units: Vec<_> = kept.into_values().flat_map(BTreeMap::into_values).collect();
        let holder = answer.culprit.as_ref().and_then(|culprit| units.iter().position(|unit| unit.holds(culprit)));
        if let Some(holder) = holder {
            units[..=holder].rotate_right(1);
        }
        let mut bytes = 0;
        units.retain(|unit| {
            let fits = bytes == 0 || bytes + unit.bytes() <= MAX_BYTES;
            bytes += if fits { unit.bytes() } else { 0 };
            fits
        });
        for (position, unit) in units.iter_mut().enumerate() {
            unit.draw(ELEMENTS_DRAWN[position.min(1)]);
        }
        let (unit_count, heat) = (outlines.len(), Heat::of(outlines));
        let (dumps, stages, holds_culprit) = (self.dumps, self.stages, holder.is_some());
        super::save(
            &self.folder,
            &Data { command: "compare", dumps, stages, answer, unit_count, heat, units, holds_culprit },
        )
    }

    fn gathered(&self) -> MutexGuard<'_, Gathered> {
        self.gathered.lock().expect("no holder panics")
    }
}
