//! The answer for one step of one rank, and for a whole run once those are merged.

use serde::{Deserialize, Serialize};
use tensortap_format::entry::{Phase, Rank, Step};

use super::Judgement;
use super::coverage::Coverage;
use super::graphs::{self, Graphs};
use super::judgement::{Cause, Sensitivity, Standing};
use super::notes;
use super::ranking::{self, Ranked};
use super::remarks::Remarks;
use super::suspects::Suspects;
use super::tokens::FirstToken;
use crate::align::SIDE_NAMES;
use crate::metrics::{Evidence, Measured};
use crate::read::Unit;
use crate::read::atb::is_atb;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Identical,
    WithinNoise,
    Diverged,
    Undetermined,
}

impl Verdict {
    pub fn of(has_culprit: bool, lacks_data: bool, differs: bool) -> Self {
        match () {
            () if has_culprit => Self::Diverged,
            () if lacks_data => Self::Undetermined,
            () if differs => Self::WithinNoise,
            () => Self::Identical,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Culprit {
    pub step: Step,
    pub rank: Rank,
    pub module: String,
    pub phase: Phase,
    pub name: String,
    /// `file:line`, or empty.
    pub source: String,
    pub reason: String,
    pub cause: Cause,
    /// The value in which the error first shows.
    pub value: String,
    pub operator: Option<String>,
    /// The text of the source line.
    pub code: String,
    /// Where the module's own code is.
    pub defined_at: Option<String>,
    pub relative_error: f64,
    pub allowed_error: f64,
    /// If the runs were matched token by token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<FirstToken>,
}

/// What is known from a share of the steps and ranks. Merging shares, in any order, gives the whole.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Part {
    suspects: Suspects,
    coverage: Coverage,
    missing: Remarks,
    notes: Remarks,
    differs: bool,
    evidence: Option<Evidence>,
    sensitivity: Option<Sensitivity>,
    ranking: Vec<Ranked>,
    graphs: Option<Graphs>,
}

#[derive(Serialize)]
pub struct Answer {
    pub verdict: Verdict,
    pub culprit: Option<Culprit>,
    pub coverage: Coverage,
    /// What is missing that could hide a fault. Anything here rules out a pass.
    pub missing: Vec<String>,
    pub notes: Vec<String>,
    /// The weakest kind of evidence that some tensor was compared by.
    pub evidence: Option<Evidence>,
    pub sensitivity: Option<Sensitivity>,
    pub ranking: Vec<Ranked>,
    /// If a side is an ATB model.
    #[serde(flatten)]
    pub graphs: Option<Graphs>,
    pub reports: Vec<String>,
}

impl Part {
    pub fn of(unit: &Unit, measured: &Measured, judgement: &Judgement) -> Self {
        let (mut missing, mut notes) = (Remarks::default(), Remarks::default());
        for (trace, side) in measured.traces.iter().zip(SIDE_NAMES) {
            trace.gaps.iter().for_each(|gap| missing.add(&format!("the {side} is incomplete"), || format!("({gap})")));
            trace.unseen.iter().for_each(|what| notes.add(&format!("not seen in the {side}: {what}"), String::new));
        }
        measured.damage.iter().for_each(|damage| missing.add("stored tensors are damaged", || format!("({damage})")));
        let said = &measured.alignment.inferred.said;
        said.missing.iter().for_each(|(kind, example)| missing.add(kind, || example.clone()));
        said.notes.iter().for_each(|(kind, example)| notes.add(kind, || example.clone()));
        let coverage = Coverage::of(measured, &mut missing, &mut notes);
        notes::add(measured, judgement, &mut notes);

        let (target, has_graphs) = (measured.target(), measured.traces.iter().any(is_atb));
        let tensors = || target.value_indices().filter(|&value| target[value].tensor().is_some());
        Self {
            suspects: Suspects::of(unit, measured, judgement),
            coverage,
            missing: missing.placed_in(unit),
            notes: notes.placed_in(unit),
            // What was joined has left out values, and padding.
            differs: measured.alignment.inferred.was_joined()
                || judgement
                    .rulings
                    .iter()
                    .any(|ruling| !matches!(ruling.standing, Standing::Identical | Standing::NotCompared)),
            evidence: tensors()
                .filter_map(|value| measured.difference(value))
                .filter(|d| d.was_compared())
                .map(|d| d.evidence)
                .min(),
            sensitivity: judgement.sensitivity(measured),
            ranking: if has_graphs { graphs::ranking(measured, judgement) } else { ranking::of(measured, judgement) },
            graphs: has_graphs.then(|| Graphs::of(measured)),
        }
    }

    /// For a unit that the other side lacks. That says it all, unless the unit is empty too.
    pub fn of_lone_unit(self, kind: &str, unit: &Unit) -> Self {
        let mut part = Self { coverage: self.coverage, ..Self::default() };
        if !part.coverage.is_total() || !self.missing.is_empty() {
            part.add_missing(kind, String::new());
            part.missing = part.missing.placed_in(unit);
        }
        part
    }

    pub fn add_missing(&mut self, kind: &str, example: String) {
        self.missing.add(kind, || example);
    }

    pub fn add_note(&mut self, note: &str) {
        self.add_note_on(note, String::new());
    }

    pub fn add_note_on(&mut self, kind: &str, example: String) {
        self.notes.add(kind, || example);
    }

    pub fn merge(&mut self, other: Self) {
        self.suspects.merge(other.suspects);
        self.coverage.add(other.coverage);
        self.missing.merge(other.missing);
        self.notes.merge(other.notes);
        self.differs |= other.differs;
        self.evidence = self.evidence.into_iter().chain(other.evidence).min();
        self.sensitivity = self.sensitivity.into_iter().chain(other.sensitivity).reduce(Sensitivity::worse);
        self.ranking = ranking::merged(std::mem::take(&mut self.ranking).into_iter().chain(other.ranking));
        self.graphs = self.graphs.take().into_iter().chain(other.graphs).reduce(Graphs::merged);
    }

    pub fn answer(mut self, reports: Vec<String>) -> Answer {
        if self.coverage.tensors_compared == 0 && self.missing.is_empty() {
            self.add_missing("no tensor was compared: the dumps are empty, or hold only structure", String::new());
        }
        let culprit = self.suspects.culprit();
        let differs = self.differs || !self.coverage.is_total();
        let verdict = Verdict::of(culprit.is_some(), !self.missing.is_empty(), differs);
        Answer {
            verdict,
            culprit,
            coverage: self.coverage,
            missing: self.missing.sentences(),
            notes: self.notes.sentences(),
            evidence: self.evidence,
            sensitivity: self.sensitivity,
            ranking: self.ranking,
            graphs: self.graphs,
            reports,
        }
    }
}
