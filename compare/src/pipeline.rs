//! A whole comparison. Steps and ranks stream through in small batches, so memory does not grow with their number.

use std::collections::BTreeMap;

use indicatif::ProgressBar;
use rayon::prelude::*;
use tensortap_format::entry::Step;
use tensortap_format::layout::RankFolder;

use crate::Result;
use crate::align::{GOLDEN, SIDE_NAMES, TARGET};
use crate::metrics::Measured;
use crate::model::Trace;
use crate::read::{Dump, Extent, Unit};
use crate::report::{Sheets, Table};
use crate::verdict::{History, Part, judge};

/// Each unit in a batch is held in memory whole, and one unit already keeps several threads busy.
const MAX_BATCH: usize = 8;

type UnitPair<'a> = [Option<&'a Unit>; 2];

pub fn compare(dumps: [&Dump; 2], sheets: &mut Sheets) -> Result<Part> {
    let pairs = pair_units(dumps);
    let mut whole = Part::default();
    for (dump, side) in dumps.into_iter().zip(SIDE_NAMES) {
        dump.notes.iter().for_each(|note| whole.add_note(note));
        if dump.units.is_empty() {
            whole.add_missing(&format!("the {side} holds no recorded step"), dump.path.display().to_string());
        }
    }
    let mut histories = BTreeMap::<RankFolder, History>::new();
    let progress = ProgressBar::new(pairs.len() as u64);
    for batch in pairs.chunks(rayon::current_num_threads().min(MAX_BATCH)) {
        let loaded: Vec<_> = batch.par_iter().map(|&pair| load(pair)).collect();
        for (pair, measured) in batch.iter().zip(loaded) {
            let (unit, measured) = (pair[TARGET].or(pair[GOLDEN]).expect("a pair has a side"), measured?);
            let judgement = judge(&measured, histories.entry(unit.folder).or_default());
            let mut part = Part::of(unit, &measured, &judgement);
            if let Some(absent) = pair.iter().position(Option::is_none) {
                part = part.of_lone_unit(&format!("steps or ranks in the {} only", SIDE_NAMES[1 - absent]), unit);
            }
            whole.merge(part);
            sheets.add(unit.folder, &Table { measured: &measured, judgement: &judgement, step: unit.step })?;
            progress.inc(1);
        }
    }
    progress.finish_and_clear();
    Ok(whole)
}

fn load(pair: UnitPair) -> Result<Measured> {
    let read = |unit: Option<&Unit>| unit.map_or_else(|| Ok(Trace::default()), Unit::read);
    let (target, golden) = rayon::join(|| read(pair[TARGET]), || read(pair[GOLDEN]));
    Ok(Measured::of([target?, golden?]))
}

/// By step and rank. What the user named on both sides is paired whatever its number, and what was
/// named on one side picks its like from the other.
fn pair_units(dumps: [&Dump; 2]) -> Vec<UnitPair<'_>> {
    let names_step = dumps.map(|dump| dump.extent != Extent::Run);
    let names_rank = dumps.map(|dump| dump.extent == Extent::Rank);
    let mut pairs = BTreeMap::<(Option<Step>, Option<RankFolder>), UnitPair>::new();
    for side in [TARGET, GOLDEN] {
        let named = dumps[1 - side].units.first();
        for unit in &dumps[side].units {
            let is_picked = (names_step != [side == GOLDEN, side == TARGET]
                || named.is_some_and(|named| named.step == unit.step))
                && (names_rank != [side == GOLDEN, side == TARGET]
                    || named.is_some_and(|named| named.folder == unit.folder));
            if is_picked {
                let key =
                    ((names_step != [true; 2]).then_some(unit.step), (names_rank != [true; 2]).then_some(unit.folder));
                pairs.entry(key).or_default()[side] = Some(unit);
            }
        }
    }
    pairs.into_values().collect()
}
