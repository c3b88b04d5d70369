//! Choosing one culprit among the ranks. A rank that only received an error is not where it was made.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tensortap_format::entry::{Kind, Role, Step};

use super::answer::Culprit;
use super::judgement::{Cause, Judgement};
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
    own: Option<Culprit>,
    /// The worst arrival that the receiver's own level of error does not explain. The sender's may.
    received: Option<Culprit>,
    after_receiving: Option<Culprit>,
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
        let describe = |finding| reason::culprit(unit, measured, judgement, &finding);
        let mut found = InStep { sent, received: arrivals.copied().map(describe).reduce(worse), ..InStep::default() };
        *if follows_an_arrival { &mut found.after_receiving } else { &mut found.own } = made_here.map(describe);
        Self([(unit.step, found)].into())
    }

    pub fn merge(&mut self, other: Self) {
        let of_lower_rank =
            |a: Option<Culprit>, b: Option<Culprit>| a.into_iter().chain(b).min_by_key(|culprit| culprit.rank);
        for (step, theirs) in other.0 {
            let ours = self.0.entry(step).or_default();
            ours.sent = ours.sent.max(theirs.sent);
            ours.own = of_lower_rank(ours.own.take(), theirs.own);
            ours.received = ours.received.take().into_iter().chain(theirs.received).reduce(worse);
            ours.after_receiving = of_lower_rank(ours.after_receiving.take(), theirs.after_receiving);
        }
        if let Some(&step) = self.0.iter().find_map(|(step, found)| found.own.as_ref().map(|_| step)) {
            self.0.retain(|other, _| *other <= step);
        }
    }

    pub fn culprit(self) -> Option<Culprit> {
        self.0.into_values().find_map(|InStep { sent, own, received, after_receiving }| {
            own.or(received.filter(|arrival| badness(arrival) > CANCELLATION * tolerance(sent))).or(after_receiving)
        })
    }
}

/// NaN where none was before is a finding with no distance to show for it.
fn badness(arrival: &Culprit) -> f64 {
    if arrival.relative_error > arrival.allowed_error { arrival.relative_error } else { 1e30 }
}

fn worse(a: Culprit, b: Culprit) -> Culprit {
    if (badness(&b), a.rank) > (badness(&a), b.rank) { b } else { a }
}
