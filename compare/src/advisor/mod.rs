//! Where a NaN, an Inf or a spike was born. `docs/advisor.md` gives the rules and their reasons.
//!
//! Each rank's step is read once and reduced to a [`Survey`]: `spread` follows its bad values to their
//! sources, and `sizes` and `twins` compare it with other ranks and steps. `exchange` pairs the ranks'
//! communication, through which `origins` follows the sources back. `suspects`, `scaler` and `confidence`
//! decide what is reported, and `words` reads those few units again to say it.

mod confidence;
mod coverage;
mod exchange;
mod fingerprint;
mod flips;
mod origins;
mod place;
mod scaler;
mod sizes;
mod spread;
mod stages;
mod survey;
mod suspects;
mod twins;
mod words;

use std::path::Path;

use indexmap::{IndexMap, IndexSet};
use indicatif::ProgressBar;
use rayon::prelude::*;
use tensortap_format::entry::Step;

use crate::Result;
use crate::model::ValueIx;
use crate::read::collector::Root;
use crate::read::{Dump, Extent};
use crate::report::ranges;
use confidence::Doubt;
use coverage::Lacks;
use exchange::Exchanges;
use sizes::Baseline;
use spread::Harm;
use survey::{Measurements, Survey};
use suspects::{Dismissals, StepSuspects, Suspect};
use twins::TwinTable;
pub use words::{Advice, Dismissed, Finding, Profile};

/// Of findings, and of dismissals.
const MAX_LISTED: usize = 10;
/// Each thread holds one unit in memory whole.
const MAX_THREADS: usize = 8;
/// Units between two merges, which are in the order of rank so that the answer does not depend on timing.
const BATCH: usize = 16;

/// A position in [`Dump::units`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct UnitIx(u32);

/// One value of the dump.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Ref {
    unit: UnitIx,
    value: ValueIx,
}

struct Run<'a> {
    dump: &'a Dump,
    progress: ProgressBar,
    baseline: Baseline,
    dismissals: Dismissals,
    /// With the steps that lack it.
    missing: IndexMap<String, Vec<Step>>,
    unlinked: IndexMap<String, Vec<Step>>,
    unseen: IndexSet<String>,
    tensors: usize,
}

/// What was found in one dump, before it is put into words.
struct Examination {
    suspects: Vec<Suspect>,
    dismissals: Dismissals,
    missing: Vec<String>,
    notes: Vec<String>,
    tensors: usize,
}

pub fn advise(path: &Path) -> Result<Advice> {
    if let Some(root) = Root::open(path)? {
        return stages::advise(root);
    }
    let dump = Dump::open(path)?;
    let advice = Advice::of(&dump, examine(&dump)?)?;
    Ok(Advice { shown: Some((None, dump)), ..advice })
}

fn examine(dump: &Dump) -> Result<Examination> {
    let threads = rayon::ThreadPoolBuilder::new().num_threads(rayon::current_num_threads().min(MAX_THREADS)).build();
    Ok(threads.map_err(std::io::Error::other)?.install(|| Run::new(dump).examine()))
}

impl<'a> Run<'a> {
    fn new(dump: &'a Dump) -> Self {
        let (baseline, dismissals, missing, unlinked, unseen) = Default::default();
        Self {
            dump,
            progress: ProgressBar::new(dump.units.len() as u64),
            baseline,
            dismissals,
            missing,
            unlinked,
            unseen,
            tensors: 0,
        }
    }

    fn examine(mut self) -> Examination {
        let dump = self.dump;
        let units: Vec<_> = (0..dump.units.len() as u32).map(UnitIx).collect();
        let of_steps = units.chunk_by(|a, b| dump.units[a.0 as usize].step == dump.units[b.0 as usize].step);
        let mut steps: Vec<_> = of_steps.map(|of_step| self.step(of_step, of_step.last() == units.last())).collect();
        self.progress.finish_and_clear();
        let lacks_a_good_step = scaler::dismiss_skipped(&mut steps, &mut self.dismissals);

        let in_steps =
            |(what, steps): (String, Vec<Step>)| format!("{}: {what}", ranges("step", steps.iter().map(|step| step.0)));
        let mut missing: Vec<_> = self.missing.into_iter().map(in_steps).chain(lacks_a_good_step).collect();
        if self.tensors == 0 {
            missing.push(format!("{} holds no statistics of any tensor", dump.path.display()));
        }
        let unseen = self.unseen.into_iter().map(|what| format!("not seen: {what}"));
        let notes = dump.notes.iter().cloned().chain(self.unlinked.into_iter().map(in_steps)).chain(unseen).collect();
        Examination {
            suspects: confidence::ranked(steps),
            dismissals: self.dismissals,
            missing,
            notes,
            tensors: self.tensors,
        }
    }

    fn step(&mut self, units: &[UnitIx], is_last: bool) -> StepSuspects {
        let (mut surveys, mut twins) = (Vec::new(), TwinTable::default());
        for batch in units.chunks(BATCH) {
            for (survey, Measurements { samples, trials }) in self.survey(batch, None, units.len() > 1) {
                self.baseline.add(survey.folder, survey.replica, &samples);
                twins.add(survey.unit, trials);
                surveys.push(survey);
                self.progress.inc(1);
            }
        }
        // Only now is it known what is large, so such a step is read twice.
        if self.baseline.has_a_spike() {
            let batches = units.chunks(BATCH).flat_map(|batch| self.survey(batch, Some(&self.baseline), false));
            surveys = batches.map(|(survey, _)| survey).collect();
        }
        let overflows = surveys
            .iter()
            .flat_map(|survey| &survey.sources)
            .any(|source| source.harms.iter().any(|&(harm, _)| harm == Harm::Gradient));
        self.baseline.end_step(!is_last && !overflows);

        let (step, exchanges) = (self.dump.units[units[0].0 as usize].step, Exchanges::of(&surveys));
        let mut dissents = twins.dissents();
        dissents.extend(surveys.iter().filter_map(|survey| survey.flip));
        dissents.extend(
            exchanges
                .all
                .iter()
                .filter_map(|exchange| exchange.dissent(&surveys).or_else(|| exchange.imbalance(&surveys))),
        );
        let mut suspects = StepSuspects::of(step, &surveys, &exchanges, dissents, &mut self.dismissals);
        let Lacks { data, links } = Lacks::of(&surveys, &exchanges, self.dump.extent == Extent::Rank);
        for suspect in &mut suspects.suspects {
            suspect.doubts.extend(data.iter().chain(&links).cloned().map(Doubt::Incomplete));
        }
        data.into_iter().for_each(|what| self.missing.entry(what).or_default().push(step));
        links.into_iter().for_each(|what| self.unlinked.entry(what).or_default().push(step));
        self.tensors += surveys.iter().map(|survey| survey.tensors).sum::<usize>();
        self.unseen.extend(surveys.iter().flat_map(|survey| survey.unseen.iter().cloned()));
        self.unseen.truncate(MAX_LISTED);
        suspects
    }

    fn survey(&self, units: &[UnitIx], baseline: Option<&Baseline>, has_peers: bool) -> Vec<(Survey, Measurements)> {
        let survey = |&unit: &UnitIx| Survey::of(unit, &self.dump.units[unit.0 as usize], baseline, has_peers);
        units.par_iter().with_max_len(1).map(survey).collect()
    }
}
