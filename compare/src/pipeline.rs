//! A whole comparison. Steps and ranks stream through in small batches, so memory does not grow with their number.

use std::collections::BTreeMap;

use indicatif::ProgressBar;
use rayon::prelude::*;
use tensortap_format::entry::Step;
use tensortap_format::layout::RankFolder;

use crate::Result;
use crate::align::{GOLDEN, Mappings, SIDE_NAMES, TARGET};
use crate::metrics::Measured;
use crate::model::Trace;
use crate::read::{Dump, Extent, Unit};
use crate::report::{Sheets, Table};
use crate::share::{Selection, Share};
use crate::verdict::{History, Part, judge};

/// Each unit in a batch is held in memory whole, and one unit already keeps several threads busy.
const MAX_BATCH: usize = 8;

type UnitPair<'a> = [Option<&'a Unit>; 2];
/// The noise run's unit for each of the golden run's.
type Noise<'a> = BTreeMap<(Step, RankFolder), &'a Unit>;

pub struct Comparison<'a> {
    pub dumps: [&'a Dump; 2],
    /// A run that is known to be good, whose distance from the golden run replaces the model of rounding.
    pub noise: Option<&'a Dump>,
    pub mappings: &'a Mappings,
    pub selection: &'a Selection,
    /// Whether to judge a rank's earlier steps too, unreported. A step is judged by what those left behind,
    /// so only then do shares of the steps merge into the answer of the whole.
    pub replays_earlier_steps: bool,
    pub sheets: &'a Sheets,
}

impl<'a> Comparison<'a> {
    pub fn run(&self) -> Result<Share> {
        let pairs = pair_units(self.dumps);
        let mut whole = Share::new(pairs.iter().map(unit_of), &self.mappings.labels);
        whole.had_noise_run = self.noise.is_some();
        for (dump, side) in self.dumps.into_iter().zip(SIDE_NAMES) {
            dump.notes.iter().for_each(|note| whole.part.add_note(note));
            if dump.units.is_empty() {
                let problem = format!("the {side} holds no recorded step: {}", dump.path.display());
                whole.part.add_missing(&problem, String::new());
            }
        }
        let by_golden = |[good, golden]: UnitPair<'a>| Some(((golden?.step, golden?.folder), good?));
        let noise =
            self.noise.map(|noise| pair_units([noise, self.dumps[GOLDEN]]).into_iter().filter_map(by_golden).collect());
        let ranks = self.steps_by_rank(pairs);
        let progress = ProgressBar::new(ranks.iter().map(|steps| steps.len() as u64).sum());
        let width = rayon::current_num_threads().min(MAX_BATCH);
        for batch in ranks.chunks(width) {
            let compare = |steps: &Vec<_>| self.compare_rank(steps, noise.as_ref(), width / batch.len(), &progress);
            // Collected first, so that the error that is reported does not depend on timing.
            for share in batch.par_iter().map(compare).collect::<Vec<_>>() {
                whole.add(share?);
            }
        }
        progress.finish_and_clear();
        Ok(whole)
    }

    /// For each rank, the steps that have to be read, in order.
    fn steps_by_rank(&self, pairs: Vec<UnitPair<'a>>) -> Vec<Vec<UnitPair<'a>>> {
        let mut ranks = BTreeMap::<RankFolder, Vec<_>>::new();
        // From the last step back, since a step is replayed only for the sake of a later one.
        for pair in pairs.into_iter().rev() {
            let unit = unit_of(&pair);
            if self.selection.holds(unit) || (self.replays_earlier_steps && ranks.contains_key(&unit.folder)) {
                ranks.entry(unit.folder).or_default().push(pair);
            }
        }
        ranks.into_values().map(|steps| steps.into_iter().rev().collect()).collect()
    }

    /// Steps are judged one after the other, but `ahead` of them are read and measured at once.
    fn compare_rank(
        &self,
        steps: &[UnitPair],
        noise: Option<&Noise>,
        ahead: usize,
        progress: &ProgressBar,
    ) -> Result<Share> {
        let (mut share, mut history) = (Share::default(), History::default());
        let mut sheet = self.sheets.of_rank(unit_of(&steps[0]).folder);
        for batch in steps.chunks(ahead) {
            let loaded: Vec<_> = batch.par_iter().map(|&pair| self.load(pair, noise)).collect();
            for (pair, measured) in batch.iter().zip(loaded) {
                let (unit, measured) = (unit_of(pair), measured?);
                let judgement = judge(&measured, &mut history);
                if self.selection.holds(unit) {
                    let mut part = Part::of(unit, &measured, &judgement);
                    if let Some(absent) = pair.iter().position(Option::is_none) {
                        part =
                            part.of_lone_unit(&format!("steps or ranks in the {} only", SIDE_NAMES[1 - absent]), unit);
                    }
                    share.add(Share::of_unit(unit, &measured, part));
                    sheet.add(unit, || Table::new(&measured, &judgement, unit.step))?;
                }
                progress.inc(1);
            }
        }
        share.reports.extend(sheet.finish()?);
        Ok(share)
    }

    fn load(&self, pair: UnitPair, noise: Option<&Noise>) -> Result<Measured> {
        let read = |unit: Option<&Unit>| unit.map_or_else(|| Ok(Trace::default()), Unit::read);
        let (target, golden) = rayon::join(|| read(pair[TARGET]), || read(pair[GOLDEN]));
        let Some(noise) = noise else { return Ok(Measured::of([target?, golden?], self.mappings)) };
        let good = pair[GOLDEN].and_then(|golden| noise.get(&(golden.step, golden.folder))).copied();
        Ok(Measured::with_noise([target?, golden?], read(good)?, self.mappings))
    }
}

fn unit_of<'a>(pair: &UnitPair<'a>) -> &'a Unit {
    pair[TARGET].or(pair[GOLDEN]).expect("a pair has a side")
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
