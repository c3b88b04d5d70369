//! A whole comparison. Steps and ranks stream through in small batches, so memory does not grow with their number.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use indicatif::ProgressBar;
use rayon::prelude::*;
use tensortap_format::entry::Step;
use tensortap_format::layout::RankFolder;

use crate::Result;
use crate::align::atb::{self, Passes, Schedule, Scheduled};
use crate::align::layout;
use crate::align::{Comparable, GOLDEN, Mappings, SIDE_NAMES, TARGET};
use crate::joining::{self, ReadAhead};
use crate::metrics::Measured;
use crate::model::Trace;
use crate::pairing::{self, Pair};
use crate::read::{Dump, Unit};
use crate::report::{Sheets, Table};
use crate::share::{Selection, Share};
use crate::verdict::{History, Part, judge};

/// Each unit in a batch is held in memory whole, and one unit already keeps several threads busy.
const MAX_BATCH: usize = 8;

/// The pairs of the noise run with the golden run, by the latter's step, rank and pass.
type Noise<'a> = BTreeMap<(Step, RankFolder, Option<usize>), Pair<'a>>;

/// The units that the passes of one batch are cut from.
type Held<'a> = BTreeMap<&'a Path, Passes>;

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
        let mut remarks = Part::default();
        let (pairs, read) = self.join_ranks(self.pair(self.dumps, &mut remarks)?)?;
        let mut whole = Share::new(pairs.iter().map(Pair::unit), &self.mappings.labels);
        whole.part = remarks;
        whole.had_noise_run = self.noise.is_some();
        for (dump, side) in self.dumps.into_iter().zip(SIDE_NAMES) {
            dump.notes.iter().for_each(|note| whole.part.add_note(note));
            if dump.units.is_empty() {
                let problem = format!("the {side} holds no recorded step: {}", dump.path.display());
                whole.part.add_missing(&problem, String::new());
            }
        }
        let noise = self.noise.map(|noise| self.pair([noise, self.dumps[GOLDEN]], &mut Part::default())).transpose()?;
        let noise =
            noise.map(|pairs| pairs.into_iter().filter_map(|pair| Some((pair.golden_place()?, pair))).collect());
        let ranks = self.steps_by_rank(pairs);
        let progress = ProgressBar::new(ranks.iter().map(|steps| steps.len() as u64).sum());
        let width = rayon::current_num_threads().min(MAX_BATCH);
        for batch in ranks.chunks(width) {
            let compare =
                |steps: &Vec<_>| self.compare_rank(steps, noise.as_ref(), &read, width / batch.len(), &progress);
            // Collected first, so that the error that is reported does not depend on timing.
            for share in batch.par_iter().map(compare).collect::<Vec<_>>() {
                whole.add(share?);
            }
        }
        progress.finish_and_clear();
        whole.reports.extend(self.sheets.finish()?);
        Ok(whole)
    }

    /// For each rank, the steps that have to be read, in order.
    fn steps_by_rank(&self, pairs: Vec<Pair<'a>>) -> Vec<Vec<Pair<'a>>> {
        let mut ranks = BTreeMap::<RankFolder, Vec<_>>::new();
        // From the last step back, since a step is replayed only for the sake of a later one.
        for pair in pairs.into_iter().rev() {
            let unit = pair.unit();
            if self.selection.holds(unit) || (self.replays_earlier_steps && ranks.contains_key(&unit.folder)) {
                ranks.entry(unit.folder).or_default().push(pair);
            }
        }
        ranks.into_values().map(|steps| steps.into_iter().rev().collect()).collect()
    }

    /// Steps are judged one after the other, but `ahead` of them are read and measured at once.
    fn compare_rank(
        &self,
        steps: &[Pair<'a>],
        noise: Option<&Noise<'a>>,
        read: &ReadAhead,
        ahead: usize,
        progress: &ProgressBar,
    ) -> Result<Share> {
        let (mut share, mut history, mut held) = (Share::default(), History::default(), Held::new());
        let mut sheet = self.sheets.of_rank(steps[0].unit().folder);
        // A joined step holds all its ranks in memory.
        for batch in steps.chunks(if steps[0].ranks.is_some() { 1 } else { ahead }) {
            hold(&mut held, batch, noise)?;
            let load = |&pair: &Pair| match self.measure_passes(pair, noise, &held) {
                Some(measured) => Ok(measured),
                None => self.load(pair, noise, read),
            };
            let loaded: Vec<_> = batch.par_iter().map(load).collect();
            for (pair, measured) in batch.iter().zip(loaded) {
                let (unit, measured) = (pair.unit(), measured?);
                let judgement = judge(&measured, &mut history);
                if self.selection.holds(unit) {
                    let mut part = Part::of(unit, &measured, &judgement);
                    if let Some(absent) = pair.units.iter().position(Option::is_none) {
                        part =
                            part.of_lone_unit(&format!("steps or ranks in the {} only", SIDE_NAMES[1 - absent]), unit);
                    }
                    share.add(Share::of_unit(unit, &measured, part));
                    sheet.add(unit, pair.units, || Table::new(&measured, &judgement, unit.step))?;
                }
                progress.inc(1);
            }
        }
        share.reports.extend(sheet.finish()?);
        Ok(share)
    }

    fn load(&self, pair: Pair, noise: Option<&Noise>, ahead: &ReadAhead) -> Result<Measured> {
        if let Some(ranks) = pair.ranks {
            let good = self.noise.map(|noise| pairing::ranks_like(noise, ranks[TARGET]));
            return self.load_layouts([&ahead.read_all(ranks[TARGET])?, &ahead.read_all(ranks[GOLDEN])?], good);
        }
        let read = |unit: Option<&Unit>| unit.map_or_else(|| Ok(Trace::default()), |unit| ahead.read(unit));
        let (target, golden) = rayon::join(|| read(pair.units[TARGET]), || read(pair.units[GOLDEN]));
        let traces = [target?, golden?];
        let good = noise.map(|noise| noise_of(noise, &pair).and_then(|good| good.units[TARGET]));
        if pair.units.iter().all(Option::is_some)
            && layout::differs_within_a_rank(traces.each_ref(), &self.mappings.layouts)
        {
            let good = good.map(|good| good.map_or(&[][..], std::slice::from_ref));
            return self.load_layouts(traces.each_ref().map(std::slice::from_ref), good);
        }
        let Some(good) = good else { return Ok(self.measure(Comparable::as_recorded(traces))) };
        Ok(Measured::with_noise(traces, read(good)?, self.mappings))
    }

    fn measure(&self, comparable: Comparable) -> Measured {
        Measured::of(comparable, self.mappings, self.sheets.columns())
    }

    /// Nothing unless the pair is one of passes.
    fn measure_passes(&self, pair: Pair, noise: Option<&Noise>, held: &Held) -> Option<Measured> {
        let of_passes = |pair: &Pair| {
            let (passes, [Some(own), Some(golden)]) = (pair.passes?, pair.units) else { return None };
            let traces = [own, golden].map(|unit| &held[unit.path.as_path()]);
            Some(self.measure(atb::comparable(traces, passes, &self.mappings.types)))
        };
        let measured = of_passes(&pair)?;
        let Some(noise) = noise else { return Some(measured) };
        Some(measured.with_noise_of(noise_of(noise, &pair).and_then(of_passes).as_ref()))
    }

    /// `good` holds the noise run's ranks, which must be laid out as the target's are.
    fn load_layouts(&self, sides: [&[Trace]; 2], good: Option<&[Unit]>) -> Result<Measured> {
        let measure =
            |own: &[Trace]| layout::comparable([own, sides[GOLDEN]], self.mappings).map(|it| self.measure(it));
        let measured = measure(sides[TARGET])?;
        let Some(good) = good else { return Ok(measured) };
        let reference = (!good.is_empty()).then(|| measure(&ReadAhead::default().read_all(good)?)).transpose()?;
        let count = |own: &Measured| own.traces[GOLDEN].values.len();
        let reference = reference.filter(|reference| count(reference) == count(&measured));
        Ok(measured.with_noise_of(reference.as_ref()))
    }

    /// One pair for each step in place of those of its ranks, if the runs spread the model over ranks differently.
    fn join_ranks(&self, pairs: Vec<Pair<'a>>) -> Result<(Vec<Pair<'a>>, ReadAhead)> {
        let read = ReadAhead::default();
        let both = || {
            pairs
                .iter()
                .filter(|pair| pair.passes.is_none())
                .filter_map(|pair| pair.units[TARGET].zip(pair.units[GOLDEN]))
        };
        let first = both().find(|(target, _)| self.selection.holds(target)).or_else(|| both().next()).map(Into::into);
        let joins =
            first.map(|first| joining::is_needed(self.dumps, first, &self.mappings.layouts, &read)).transpose()?;
        if joins != Some(true) {
            return Ok((pairs, read));
        }
        Ok((pairing::of_joined_steps(self.dumps), read))
    }

    /// Also says what became of the passes that have no partner.
    fn pair<'b>(&self, dumps: [&'b Dump; 2], remarks: &mut Part) -> Result<Vec<Pair<'b>>> {
        if !self.dumps.iter().any(|dump| dump.is_atb()) {
            return Ok(pairing::of_units(dumps));
        }
        let Schedule { pairs, missing, notes } = Schedule::of(dumps)?;
        let is_selected = |(_, pass): &&(String, Scheduled)| self.selection.holds(pass.unit);
        missing.iter().filter(is_selected).for_each(|(kind, pass)| remarks.add_missing(kind, pass.to_string()));
        notes.iter().filter(is_selected).for_each(|(kind, pass)| remarks.add_note_on(kind, pass.to_string()));
        let as_pair = |passes: [Scheduled<'b>; 2]| Pair {
            units: passes.map(|pass| Some(pass.unit)),
            passes: Some(passes.map(|pass| pass.number)),
            ranks: None,
        };
        Ok(pairs.into_iter().map(as_pair).collect())
    }
}

fn noise_of<'a, 'b>(noise: &'b Noise<'a>, pair: &Pair) -> Option<&'b Pair<'a>> {
    noise.get(&pair.golden_place()?)
}

/// Keeps what the batch shares with the one before, so that a unit is not read again for each of its passes.
fn hold<'a>(held: &mut Held<'a>, batch: &[Pair<'a>], noise: Option<&Noise<'a>>) -> Result<()> {
    let pairs = batch.iter().chain(batch.iter().filter_map(|pair| noise_of(noise?, pair)));
    let units = pairs.filter(|pair| pair.passes.is_some()).flat_map(|pair| pair.units).flatten();
    let mut wanted = BTreeSet::new();
    let new: Vec<_> = units.filter(|unit| wanted.insert(&*unit.path) && !held.contains_key(&*unit.path)).collect();
    held.retain(|path, _| wanted.contains(path));
    let traces: Vec<_> = new.par_iter().map(|unit| unit.read().map(Passes::of)).collect();
    for (unit, trace) in new.into_iter().zip(traces) {
        held.insert(&unit.path, trace?);
    }
    Ok(())
}
