//! The advisor's answer, as it is printed.

mod numbers;
mod profile;
mod reason;
mod story;

use std::collections::BTreeSet;
use std::rc::Rc;

use foldhash::HashMap;
use serde::Serialize;
use tensortap_format::entry::{Kind, Phase, Rank, Role, Step};

use super::origins::Arrival;
use super::spread::Entrance;
use super::suspects::{Dismissal, Excuse, Suspect};
use super::{Examination, MAX_LISTED, Ref, UnitIx, survey};
use crate::Result;
use crate::model::{CallIx, Frame, Trace, ValueIx};
use crate::read::{Dump, Unit};
use crate::verdict::maker;
pub use profile::Profile;
use reason::Cause;
use story::Event;

const MAX_VALUES_SHOWN: usize = 6;
const MAX_TRACES_KEPT: usize = 4;

#[derive(Default, Serialize)]
pub struct Advice {
    pub findings: Vec<Finding>,
    pub dismissed: Vec<Dismissed>,
    /// What is missing that could hide a fault.
    pub missing: Vec<String>,
    pub notes: Vec<String>,
    pub steps: usize,
    pub ranks: usize,
    pub tensors: usize,
    /// The dump whose magnitudes the page draws, with its stage.
    #[serde(skip)]
    pub shown: Option<(Option<&'static str>, Dump)>,
}

#[derive(Serialize)]
pub struct Spot {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stage: Option<&'static str>,
    pub step: Step,
    pub rank: Rank,
    pub host: String,
    pub module: String,
    pub phase: Phase,
    pub name: String,
    pub operator: Option<String>,
    /// `file:line`, or empty.
    pub source: String,
    /// The text of the source line.
    pub code: String,
}

#[derive(Serialize)]
pub struct Finding {
    #[serde(flatten)]
    pub spot: Spot,
    pub confidence: f64,
    pub cause: Cause,
    pub reason: String,
    /// The value in which it first shows.
    pub value: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    /// Why the confidence is below 1.
    pub missing: Vec<String>,
    /// All in which the same code did the same.
    pub ranks: BTreeSet<Rank>,
    pub steps: BTreeSet<Step>,
    pub story: Vec<Event>,
    /// The calls around it, from the outermost.
    pub within: Vec<String>,
    /// Innermost first.
    pub stack: Vec<String>,
}

#[derive(Serialize)]
pub struct Dismissed {
    #[serde(flatten)]
    pub spot: Spot,
    pub reason: String,
    /// Of values like it, in all ranks and steps.
    pub count: usize,
}

/// Reads units again, since a survey keeps no names.
struct Traces<'a> {
    dump: &'a Dump,
    kept: HashMap<UnitIx, Rc<Trace>>,
}

impl<'a> Traces<'a> {
    fn unit(&self, unit: UnitIx) -> &'a Unit {
        &self.dump.units[unit.0 as usize]
    }

    fn read(&mut self, unit: UnitIx) -> Result<Rc<Trace>> {
        if !self.kept.contains_key(&unit) {
            if self.kept.len() == MAX_TRACES_KEPT {
                self.kept.clear();
            }
            self.kept.insert(unit, Rc::new(survey::read(self.unit(unit))?));
        }
        Ok(self.kept[&unit].clone())
    }

    /// The trace that holds the value, unless a running job has since replaced it.
    fn holding(&mut self, at: Ref) -> Result<Rc<Trace>> {
        let changed = crate::Error::malformed(&self.unit(at.unit).path, "it changed while it was read");
        Some(self.read(at.unit)?).filter(|trace| (at.value.0 as usize) < trace.values.len()).ok_or(changed)
    }

    /// The same rank's units of earlier steps, from the latest back.
    fn before(&self, unit: UnitIx) -> impl Iterator<Item = UnitIx> + use<'a> {
        let (units, folder) = (&self.dump.units, self.unit(unit).folder);
        (0..unit.0).rev().filter(move |&earlier| units[earlier as usize].folder == folder).map(UnitIx)
    }
}

impl Advice {
    pub(super) fn of(dump: &Dump, examination: Examination) -> Result<Self> {
        let Examination { suspects, dismissals, missing, notes, tensors } = examination;
        let mut traces = Traces { dump, kept: HashMap::default() };
        let mut dismissals: Vec<_> = dismissals.into_values().collect();
        dismissals.sort_by_key(|dismissal| dismissal.excuse != Excuse::SkippedByScaler);
        Ok(Self {
            findings: suspects.iter().map(|suspect| Finding::of(suspect, &mut traces)).collect::<Result<_>>()?,
            dismissed: dismissals
                .iter()
                .take(2 * MAX_LISTED)
                .map(|one| Dismissed::of(one, &mut traces))
                .collect::<Result<_>>()?,
            missing,
            notes,
            steps: dump.units.chunk_by(|a, b| a.step == b.step).count(),
            ranks: dump.units.iter().map(|unit| unit.folder).collect::<BTreeSet<_>>().len(),
            tensors,
            shown: None,
        })
    }
}

impl Spot {
    /// The place of the code that made the value.
    fn of(unit: &Unit, trace: &Trace, value: ValueIx) -> Self {
        let (own, made) = (trace[value].call, maker(trace, value, |call| call));
        // DDP and FSDP reduce flat buckets of many modules' gradients, whenever one is full.
        let is_flat = trace[value].content().is_some_and(|content| content.shape.len() == 1);
        let is_a_bucket = trace[own].kind == Kind::Collective
            && made.phase == Phase::Backward
            && is_flat
            && trace[value].role.is_result();
        let call =
            if trace[own].kind == Kind::Collective && trace[value].role.is_result() { Some(own) } else { made.call };
        let frame = trace.lineage(own).find_map(|call| trace[call].stack.source());
        Self {
            stage: None,
            step: unit.step,
            rank: unit.folder.rank,
            host: trace.header.host.clone(),
            module: call.filter(|_| !is_a_bucket).map_or("", |call| trace.module_path(call)).into(),
            phase: made.phase,
            name: trace.record_name_of(value),
            operator: matches!(trace[own].kind, Kind::Operator | Kind::Collective).then(|| trace[own].name.to_string()),
            source: frame.map(Frame::place).unwrap_or_default(),
            code: frame.map(|frame| frame.code.to_string()).unwrap_or_default(),
        }
    }
}

impl Finding {
    fn of(suspect: &Suspect, traces: &mut Traces) -> Result<Self> {
        let trace = traces.holding(suspect.at)?;
        let gathered = suspect.reach.gathered_weight.filter(|_| suspect.entrance() == Some(Entrance::Appeared));
        let value = gathered.unwrap_or(suspect.at.value);
        let (unit, call) = (traces.unit(suspect.at.unit), trace[value].call);
        let mut spot = Spot::of(unit, &trace, value);
        let (cause, reason) = reason::of(suspect, &trace, value, traces)?;
        let nowhere = || (String::new(), None, String::new(), String::new());
        match (cause, suspect.arrival, traces.before(suspect.at.unit).next()) {
            (Cause::Update, _, Some(before)) => {
                (spot.module, spot.operator, spot.source, spot.code) = nowhere();
                (spot.step, spot.phase) = (traces.unit(before).step, Phase::Optimizer);
            }
            (_, Arrival::FromAbsent(rank), _) => {
                (spot.module, spot.operator, spot.source, spot.code) = nowhere();
                (spot.rank, spot.host) = (Rank(rank), String::new());
            }
            _ => {}
        }
        let repeats =
            || suspect.repeats.iter().map(|&unit| traces.unit(unit)).filter(|_| suspect.arrival == Arrival::Local);
        let mut within: Vec<_> = trace
            .lineage(call)
            .skip(1)
            .map(|outer| trace.record_name(outer, tensortap_format::Section::Call))
            .collect();
        within.reverse();
        Ok(Self {
            confidence: suspect.confidence(),
            cause,
            reason,
            value: trace.value_name(value),
            inputs: values_shown(&trace, call, value, false),
            outputs: values_shown(&trace, call, value, true),
            missing: suspect.doubts.iter().map(|doubt| doubt.words().into()).collect(),
            ranks: repeats().map(|unit| unit.folder.rank).chain([spot.rank]).collect(),
            steps: repeats().map(|unit| unit.step).chain([spot.step]).collect(),
            story: story::of(suspect, traces)?,
            within,
            stack: trace[call].stack.frames().map(Frame::to_string).collect(),
            spot,
        })
    }
}

/// The call's arguments or results, from the same pass as `value`. Of many, the bad ones are shown.
fn values_shown(trace: &Trace, call: CallIx, value: ValueIx, are_results: bool) -> Vec<String> {
    let is_shown = |&other: &ValueIx| {
        let role = trace[other].role;
        role != Role::Attribute
            && role.is_result() == are_results
            && (trace.phase_of(other) == trace.phase_of(value) || (!are_results && other < value))
    };
    let mut values: Vec<_> = trace[call].values.iter().copied().filter(is_shown).collect();
    let left_out = values.len().saturating_sub(MAX_VALUES_SHOWN);
    values.sort_by_key(|&other| {
        (trace[other].slot != trace[value].slot, super::spread::Badness::of(&trace[other]).is_none())
    });
    values.truncate(MAX_VALUES_SHOWN);
    values.sort();
    let lines = values
        .into_iter()
        .map(|other| format!("{}: {}", numbers::label(trace, other), numbers::described(trace, other)));
    lines.chain((left_out > 0).then(|| format!("and {left_out} more"))).collect()
}

impl Dismissed {
    fn of(dismissal: &Dismissal, traces: &mut Traces) -> Result<Self> {
        let (trace, value) = (traces.holding(dismissal.at)?, dismissal.at.value);
        let (what, is_written) = (numbers::faults(&trace, value), trace[value].role.is_result());
        let reason = match dismissal.excuse {
            Excuse::Mask => "-Inf in a mask".into(),
            Excuse::Unwritten => format!("{what} in a buffer that is not written yet, and is only overwritten here"),
            Excuse::ReachesNothing if is_written => format!("{what}, reaching no loss, output, gradient or weight"),
            Excuse::ReachesNothing => {
                format!(
                    "{what} that no record wrote, as in a buffer that is not written yet, reaching no loss, output, gradient or weight"
                )
            }
            Excuse::SkippedByScaler => {
                format!("{what} in scaled gradients: the loss scaler skipped this step, and no weight was harmed")
            }
        };
        Ok(Self { spot: Spot::of(traces.unit(dismissal.at.unit), &trace, value), reason, count: dismissal.count })
    }
}
