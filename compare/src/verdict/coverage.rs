//! What was not compared, and whether that could hide a fault. Missing data never passes as agreement.

use foldhash::HashSet;
use serde::{Deserialize, Serialize};
use tensortap_format::entry::{Kind, Phase, Role};
use tensortap_format::{DType, Section};

use super::refine::COPIES;
use super::remarks::Remarks;
use crate::align::{GOLDEN, SIDE_NAMES, TARGET, has_gradients};
use crate::metrics::{Measured, Relation};
use crate::model::{CallIx, Datum, Value, ValueIx};

/// Counts of values.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Coverage {
    pub paired: u64,
    pub target_only: u64,
    pub golden_only: u64,
    /// Paired, but of different shapes or kinds, or not read.
    pub incomparable: u64,
    /// The paired values that are tensors and were compared.
    pub tensors_compared: u64,
}

impl Coverage {
    pub fn add(&mut self, other: Self) {
        self.paired += other.paired;
        self.target_only += other.target_only;
        self.golden_only += other.golden_only;
        self.incomparable += other.incomparable;
        self.tensors_compared += other.tensors_compared;
    }

    pub fn is_total(&self) -> bool {
        self.target_only + self.golden_only + self.incomparable == 0
    }

    pub fn of(measured: &Measured, missing: &mut Remarks, notes: &mut Remarks) -> Self {
        let mut coverage = Self::default();
        let target = measured.target();
        for (value, difference) in target.value_indices().filter_map(|value| Some((value, measured.difference(value)?)))
        {
            coverage.paired += 1;
            if difference.was_compared() {
                coverage.tensors_compared += u64::from(target[value].tensor().is_some());
                continue;
            }
            coverage.incomparable += 1;
            let (item, golden) = (&target[value], measured.golden_value(value).expect("it is paired"));
            let call = &target[item.call];
            let differ_in_shape = difference.relation == Relation::ShapesDiffer;
            let matters = call.kind != Kind::Operator
                && match item.role {
                    Role::Output => call.parent.is_none() || (differ_in_shape && call.is_boundary()),
                    Role::Parameter => differ_in_shape,
                    Role::ParameterGrad => true,
                    _ => false,
                };
            let is_int8 = |value: &Value| value.content().is_some_and(|content| content.dtype == DType::I8);
            let kind = match () {
                () if differ_in_shape => "shapes differ",
                () if is_int8(item) != is_int8(golden) => "int8 and floats have no common scale, and were not compared",
                () => "values could not be compared",
            };
            let example = || format!("{} is {} against {}", target.value_name(value), item.datum, golden.datum);
            if matters { &mut *missing } else { &mut *notes }.add(kind, example);
        }
        for (side, count) in [(TARGET, &mut coverage.target_only), (GOLDEN, &mut coverage.golden_only)] {
            let trace = &measured.traces[side];
            *count = trace.value_indices().filter(|&value| measured.alignment.values.of(side, value).is_none()).count()
                as u64;
            lone_calls(measured, side, missing, notes);
            lone_values(measured, side, missing);
        }
        for &root in target.roots.iter().filter(|&&root| has_only_lone_results(measured, root)) {
            missing.add("outermost calls have no output in common", || target.record_name(root, Section::Call));
        }
        if let [Some(ours), Some(_)] = [TARGET, GOLDEN].map(|side| last_lone_result(measured, side)) {
            missing.add("the runs end in different operators, outside any module", || target.value_name(ours));
        }
        if target.header.task != "structure" && !target.values.is_empty() && coverage.tensors_compared == 0 {
            missing.add("no tensor could be compared", String::new);
        }
        coverage
    }
}

/// Whether a call of the target and its partner both return tensors, and none of those pair.
fn has_only_lone_results(measured: &Measured, call: CallIx) -> bool {
    let are_lone = |side: usize, call| {
        let trace = &measured.traces[side];
        let mut results =
            trace.values_of(call, Role::Output).filter(|&value| trace[value].tensor().is_some()).peekable();
        results.peek().is_some() && results.all(|value| measured.alignment.values.of(side, value).is_none())
    };
    // Joined runs are compared up to the last module that both have.
    let counts = measured.target()[call].is_boundary() && !measured.alignment.inferred.was_joined();
    let partner = measured.alignment.calls.of(TARGET, call).filter(|_| counts);
    partner.is_some_and(|partner| are_lone(TARGET, call) && are_lone(GOLDEN, partner))
}

/// A tensor that was computed outside every module after the last one that has a partner. Nothing covers it.
fn last_lone_result(measured: &Measured, side: usize) -> Option<ValueIx> {
    let trace = &measured.traces[side];
    let results =
        trace.value_indices().rev().filter(|&value| trace[value].role.is_result() && trace[value].tensor().is_some());
    results.take_while(|&value| measured.alignment.values.of(side, value).is_none()).find(|&value| {
        let call = &trace[trace[value].call];
        call.kind == Kind::Operator
            && call.parent.is_none()
            && call.phase == Phase::Forward
            && !COPIES.contains(&&*call.name)
    })
}

/// For each call, whether it or one inside it has a partner.
pub fn holds_a_pair(measured: &Measured, side: usize) -> Vec<bool> {
    let trace = &measured.traces[side];
    let mut holds_a_pair: Vec<bool> =
        trace.call_indices().map(|call| measured.alignment.calls.of(side, call).is_some()).collect();
    for call in trace.call_indices().rev() {
        if let Some(parent) = trace[call].parent {
            holds_a_pair[parent.0 as usize] |= holds_a_pair[call.0 as usize];
        }
    }
    holds_a_pair
}

/// An inner call on one side only is covered by the results of the call around it. An outermost one is not.
fn lone_calls(measured: &Measured, side: usize, missing: &mut Remarks, notes: &mut Remarks) {
    let (trace, name) = (&measured.traces[side], SIDE_NAMES[side]);
    let is_paired = |call: CallIx| measured.alignment.calls.of(side, call).is_some();
    let holds_a_pair = holds_a_pair(measured, side);
    let last_paired =
        trace.roots.iter().copied().rfind(|&root| trace[root].is_boundary() && holds_a_pair[root.0 as usize]);
    let paired_names: HashSet<_> =
        trace.roots.iter().filter(|&&root| is_paired(root)).map(|&root| &trace[root].name).collect();
    for index in trace.call_indices().filter(|&call| !holds_a_pair[call.0 as usize] && !trace[call].recomputed) {
        let call = &trace[index];
        let example = || trace.record_name(index, Section::Call);
        let is_warm_up = Some(index) < last_paired && paired_names.contains(&call.name) && !has_gradients(trace, index);
        match (call.kind, call.parent) {
            (Kind::Operator, _) => {}
            _ if measured.alignment.is_excused(side, index) => {}
            (Kind::Optimizer, _) if measured.traces[1 - side].is_msprobes() => {
                notes.add("optimizer updates were not compared, as msprobe does not record them", String::new);
            }
            (Kind::Collective, _) => notes.add(&format!("collectives in the {name} only"), example),
            (Kind::Module | Kind::Function, None) if is_warm_up => {
                notes.add(&format!("warm-up passes in the {name} only"), example)
            }
            (_, None) => missing.add(&format!("calls in the {name} only"), example),
            (_, Some(parent)) if holds_a_pair[parent.0 as usize] => {
                let is_covered = trace.lineage(parent).any(|outer| is_paired(outer) && trace[outer].selected);
                let remarks = if is_covered || !call.selected { &mut *notes } else { &mut *missing };
                remarks.add(&format!("inner calls in the {name} only"), example);
            }
            _ => {}
        }
    }
}

/// Within paired calls, one side may have a tensor more, but not results or gradients where the other has none.
/// Nothing covers a tensor that was saved by name.
fn lone_values(measured: &Measured, side: usize, missing: &mut Remarks) {
    let (trace, other, name) = (&measured.traces[side], &measured.traces[1 - side], SIDE_NAMES[side]);
    let is_lone = |value: &ValueIx| measured.alignment.values.of(side, *value).is_none();
    let weight_key = |side: usize, value| measured.alignment.weight_key(side, &measured.traces[side], value);
    let others_weights = |role| -> HashSet<_> {
        other
            .value_indices()
            .filter(|&value| other[value].role == role)
            .map(|value| weight_key(1 - side, value))
            .collect()
    };
    let (mut weights, mut with_gradients) = (None, None);
    let others_roles: HashSet<_> = other.values.iter().map(|value| value.role).collect();
    for value in trace.value_indices().filter(is_lone).filter(|&value| matches!(trace[value].datum, Datum::Tensor(_))) {
        let (item, call) = (&trace[value], &trace[trace[value].call]);
        let Some(partner) = measured.alignment.calls.of(side, measured.alignment.original(side, item.call)) else {
            continue;
        };
        let kind = match item.role {
            Role::Output if call.kind == Kind::Optimizer => "updates of weights",
            Role::Output if call.kind == Kind::Saved => "saved tensors",
            _ if !call.is_boundary() && call.kind != Kind::Saved => continue,
            Role::ParameterGrad => {
                let key = weight_key(side, value);
                let other_has_weight = weights.get_or_insert_with(|| others_weights(Role::Parameter)).contains(&key);
                if with_gradients.get_or_insert_with(|| others_weights(Role::ParameterGrad)).contains(&key)
                    || !other_has_weight
                {
                    continue;
                }
                "parameter gradients"
            }
            Role::GradOutput if !others_roles.contains(&Role::GradOutput) => "gradients",
            Role::Output if other.values_of(partner, Role::Output).next().is_none() && !call.recomputed => "outputs",
            _ => continue,
        };
        missing.add(&format!("{kind} in the {name} only"), || trace.value_name(value));
    }
}
