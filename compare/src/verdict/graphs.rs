//! What the answer adds for an ATB model: its layers by the error that they introduce, and what was not paired.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tensortap_format::DType;
use tensortap_format::entry::{Kind, Role};

use super::judgement::{Cause, Judgement};
use super::quantised::{Sources, is_opaque};
use super::ranking::{self, Ranked, USUAL_GAIN};
use crate::align::atb::{layers, position};
use crate::align::{GOLDEN, TARGET};
use crate::metrics::{Difference, Evidence, Measured, Relation};
use crate::model::{CallIx, Trace, ValueIx};
use crate::read::atb::is_atb;
use crate::read::atb::names::is_linear;

/// A gain within what is allowed still counts beyond this share of that.
const USUAL_SHARE_OF_ALLOWED: f64 = 0.4;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Graphs {
    pub layer_types: BTreeSet<Sides<String>>,
    /// The outermost operations and modules that have no partner.
    pub unpaired: Sides<BTreeSet<String>>,
}

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Sides<T> {
    pub target: T,
    pub golden: T,
}

impl Graphs {
    pub fn of(measured: &Measured) -> Self {
        let [target, golden] =
            measured.traces.each_ref().map(|trace| layers(trace).first().map(|&l| trace[l].class.to_string()));
        let layer_types = target.zip(golden).map(|(target, golden)| Sides { target, golden }).into_iter().collect();
        Self { layer_types, unpaired: Sides { target: unpaired(measured, TARGET), golden: unpaired(measured, GOLDEN) } }
    }

    pub fn merged(mut self, other: Self) -> Self {
        self.layer_types.extend(other.layer_types);
        self.unpaired.target.extend(other.unpaired.target);
        self.unpaired.golden.extend(other.unpaired.golden);
        self
    }
}

/// Without those whose result was compared as that of the call around them.
fn unpaired(measured: &Measured, side: usize) -> BTreeSet<String> {
    let (trace, alignment) = (&measured.traces[side], &measured.alignment);
    let holds_a_pair = super::coverage::holds_a_pair(measured, side);
    let address = |value: ValueIx| trace[value].content().map(std::ptr::from_ref);
    let compared: BTreeSet<_> = trace
        .value_indices()
        .filter(|&v| trace[v].role == Role::Output && alignment.values.of(side, v).is_some())
        .map(address)
        .collect();
    let is_listed = |&call: &CallIx| {
        trace[call].kind == Kind::Module
            && !holds_a_pair[call.0 as usize]
            && trace[call].parent.is_none_or(|parent| holds_a_pair[parent.0 as usize])
            && !trace
                .values_of(call, Role::Output)
                .any(|value| address(value).is_some() && compared.contains(&address(value)))
    };
    trace.call_indices().filter(is_listed).map(|call| trace[call].name.to_string()).collect()
}

/// Each layer, and each call outside the layers, by the worst of its operations.
pub fn ranking(measured: &Measured, judgement: &Judgement) -> Vec<Ranked> {
    // Every layer differs then, and none is to blame.
    if judgement.culprit().is_some_and(|culprit| culprit.cause == Cause::Input) {
        return Vec::new();
    }
    let (target, sources) = (measured.target(), Sources::of(measured));
    let (layers, mut seen) = (layers(target), vec![false; measured.place_count()]);
    let (mut ranked, mut latest) = (Vec::new(), 0.0);
    for (value, difference) in target.value_indices().filter_map(|value| Some((value, floats(measured, value)?))) {
        let call = target[value].call;
        if target[call].kind != Kind::Module || !matches!(target[value].role, Role::Input | Role::Output) {
            continue;
        }
        let is_new = !std::mem::replace(&mut seen[measured.place(value).expect("it was measured")], true);
        if is_new && target[value].role == Role::Output {
            let given = given(measured, value).or_else(|| Some(sources.of_input(call)?.error)).unwrap_or(latest);
            let introduced = introduced(target, judgement, value, difference, given);
            let outer = target.lineage(call).find(|outer| layers.contains(outer));
            let outer = outer.or(target.lineage(call).last().filter(|_| is_atb(target))).unwrap_or(call);
            ranked.extend((introduced > 0.0).then(|| Ranked {
                module: target[outer].name.to_string(),
                introduced,
                unexplained: is_culprit(judgement, call)
                    || judgement.gains.get(&value).is_some_and(|gain| gain.is_wrong()),
                layer: position(target, outer).filter(|_| layers.contains(&outer)),
                operation: Some(target[call].name.to_string()).filter(|_| outer != call),
            }));
        }
        latest = difference.severity();
    }
    ranking::merged(ranked)
}

fn is_culprit(judgement: &Judgement, call: CallIx) -> bool {
    judgement.culprit().is_some_and(|culprit| culprit.maker.call == Some(call))
}

fn floats(measured: &Measured, value: ValueIx) -> Option<&Difference> {
    let is_float = measured.target()[value].content()?.dtype.is_float();
    measured.difference(value).filter(|difference| is_float && difference.was_compared())
}

/// The worst error among what the output's call was given, and what the calls inside it made.
fn given(measured: &Measured, output: ValueIx) -> Option<f64> {
    let (target, call) = (measured.target(), measured.target()[output].call);
    let inner = (target[call].began.0..output.0).map(ValueIx).filter(|&value| {
        let item = &target[value];
        match item.role {
            Role::Output => item.call != call && target[item.call].kind == Kind::Module,
            role => item.call == call && role != Role::Parameter,
        }
    });
    // A layer may cancel much of its input, and the input's error stays.
    let norm = measured.difference(output)?.norm();
    let error = |value: ValueIx| {
        let cancels = is_opaque(&target[call]) && target[value].role == Role::Input;
        floats(measured, value).map(|given| given.severity().max(if cancels { given.distance / norm } else { 0.0 }))
    };
    inner.filter_map(error).reduce(f64::max)
}

/// Attention, norms and activations can amplify an error without bound, so what they add is told only where it is the
/// first fault. What a linear or quantised operation adds is told anywhere.
fn introduced(target: &Trace, judgement: &Judgement, value: ValueIx, difference: &Difference, given: f64) -> f64 {
    let call = &target[target[value].call];
    let is_culprit = is_culprit(judgement, target[value].call);
    if difference.relation == Relation::NonFinite {
        return if is_culprit { f64::INFINITY } else { 0.0 };
    }
    let beyond = |error: f64, explained: f64| (error.powi(2) - explained.powi(2)).max(0.0).sqrt();
    let by_gain = judgement.gains.get(&value).map_or(0.0, |gain| {
        beyond(gain.factor - 1.0, if gain.is_wrong() { 0.0 } else { USUAL_SHARE_OF_ALLOWED * gain.allowed })
    });
    let is_told = is_linear(&call.class) || call.compute == Some(DType::I8);
    if is_culprit || (is_told && difference.evidence != Evidence::Statistics) {
        return by_gain.max(beyond(difference.relative(), USUAL_GAIN * given));
    }
    by_gain
}
