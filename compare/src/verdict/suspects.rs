//! Choosing one culprit among the ranks. A rank that only received an error is not where it was made.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tensortap_format::entry::{Kind, Role, Step};

use super::answer::Culprit;
use super::judgement::{Cause, Finding, Judgement};
use super::noise::tolerance;
use super::reason;
use crate::metrics::{Difference, Measured};
use crate::model::ValueIx;
use crate::read::Unit;

/// A sum over ranks may cancel.
const CANCELLATION: f64 = 2.0;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Suspects(BTreeMap<Step, InStep>);

#[derive(Clone, Default, Serialize, Deserialize)]
struct InStep {
    /// The worst relative error that any rank sent.
    sent: f64,
    /// Made on its rank before anything suspicious arrived there.
    own: Option<Box<Made>>,
    /// The worst arrival that the receiver's own level of error does not explain. The sender's may.
    received: Option<Box<Culprit>>,
    after_receiving: Option<Box<Made>>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Made {
    culprit: Culprit,
    /// Communication that is not recorded takes an error to other ranks, where it shows later. So the earliest counts:
    /// by phase, by whether it was handed to the model as to a pipeline stage, and by its place in the step.
    time: (u8, bool, u32),
}

impl Suspects {
    pub fn of(unit: &Unit, measured: &Measured, judgement: &Judgement) -> Self {
        let target = measured.target();
        let is_sent =
            |&value: &ValueIx| target[value].role == Role::Input && target[target[value].call].kind == Kind::Collective;
        let sent = target.value_indices().filter(is_sent).filter_map(|value| measured.difference(value));
        let sent = sent.map(Difference::severity).fold(0.0, f64::max);

        let arrivals = judgement.findings.iter().filter(|finding| finding.cause == Cause::Communication);
        let made_here = judgement.culprit();
        let follows_an_arrival = made_here.is_some_and(|made| judgement.follows_an_arrival(&made));
        let describe = |finding: &Finding| Box::new(reason::culprit(unit, measured, judgement, finding));
        let made = |finding: &Finding| {
            let item = &target[finding.value];
            let was_handed_in = finding.maker.call.is_none() && item.is_float() && !item.role.is_result();
            Box::new(Made {
                culprit: *describe(finding),
                time: (finding.maker.phase as u8, was_handed_in, finding.value.0),
            })
        };
        let mut found = InStep { sent, received: arrivals.map(describe).reduce(worse), ..InStep::default() };
        *if follows_an_arrival { &mut found.after_receiving } else { &mut found.own } = made_here.as_ref().map(made);
        Self([(unit.step, found)].into())
    }

    /// Keeps no step after the first in which a rank made an error.
    pub fn merge(&mut self, other: Self) {
        for (step, theirs) in other.0 {
            if self.0.last_key_value().is_some_and(|(last, found)| found.own.is_some() && *last < step) {
                break;
            }
            let ours = self.0.entry(step).or_default();
            ours.sent = ours.sent.max(theirs.sent);
            ours.own = ours.own.take().into_iter().chain(theirs.own).reduce(earlier);
            ours.received = ours.received.take().into_iter().chain(theirs.received).reduce(worse);
            ours.after_receiving =
                ours.after_receiving.take().into_iter().chain(theirs.after_receiving).reduce(earlier);
            if ours.own.is_some() {
                self.0.retain(|other, _| *other <= step);
            }
        }
    }

    pub fn culprit(self) -> Option<Culprit> {
        self.0.into_values().find_map(|InStep { sent, own, received, after_receiving }| {
            let received = received.filter(|arrival| badness(arrival) > CANCELLATION * tolerance(sent));
            own.map(|made| made.culprit)
                .or(received.map(|arrival| *arrival))
                .or(after_receiving.map(|made| made.culprit))
        })
    }
}

/// One rank's passes of an ATB model come in their order.
fn earlier(a: Box<Made>, b: Box<Made>) -> Box<Made> {
    if a.culprit.rank != b.culprit.rank && (b.time, b.culprit.rank) < (a.time, a.culprit.rank) { b } else { a }
}

/// NaN where none was before is a finding with no distance to show for it.
fn badness(arrival: &Culprit) -> f64 {
    if arrival.relative_error > arrival.allowed_error { arrival.relative_error } else { 1e30 }
}

fn worse(a: Box<Culprit>, b: Box<Culprit>) -> Box<Culprit> {
    if (badness(&b), a.rank) > (badness(&a), b.rank) { b } else { a }
}
