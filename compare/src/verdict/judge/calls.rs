//! Ruling on results that are judged by their own call's arguments: updates and operators.

use tensortap_format::entry::Role;

use super::{Judge, UNRECORDED_ROUNDINGS};
use crate::metrics::{Difference, Relation};
use crate::model::{Flow, ValueIx};
use crate::verdict::blame::Maker;
use crate::verdict::judgement::{Cause, Ruling, Standing};
use crate::verdict::noise::{measured_tolerance, tolerance};
use crate::verdict::operators;

impl Judge<'_> {
    pub(super) fn rule_on_update(
        &mut self,
        value: ValueIx,
        difference: &Difference,
        maker: Maker,
        roundoff: f64,
    ) -> Ruling {
        let (allowed, is_explained) = self.updates.judge(self.measured, value);
        let known = self.measured.known_noise(value).map_or(0.0, measured_tolerance);
        let is_explained = is_explained || (difference.relation == Relation::Measured && difference.relative() < known);
        self.judgement.weights.note_distance(self.measured, value);
        let mut ruling = Ruling { standing: Standing::NotCompared, roundoff, incoming: self.levels.usual(), allowed };
        let cause = if difference.relation == Relation::NonFinite { Cause::NonFinite } else { Cause::Update };
        self.conclude(value, difference, maker, (!is_explained && !self.has_parted).then_some(cause), &mut ruling);
        ruling
    }

    /// An operator inside a module that is recorded only narrows that module's finding: alone, many are ill-conditioned.
    pub(super) fn rule_on_operator(
        &mut self,
        value: ValueIx,
        difference: &Difference,
        maker: Maker,
        roundoff: f64,
    ) -> Ruling {
        let (item, call) = (&self.target[value], &self.target[self.target[value].call]);
        let incoming = self.levels.usual().max(self.levels.given(call.parent, call.phase));
        let mut ruling =
            Ruling { standing: Standing::NotCompared, roundoff, incoming, allowed: tolerance(incoming.max(roundoff)) };
        let stands_alone = !call.recomputed && call.parent.is_none_or(|parent| !self.target[parent].selected);
        let mut cause = None;
        if difference.relation != Relation::Identical && item.tensor().is_some() {
            if item.role == Role::Output {
                let evidence = operators::Evidence::of(self.measured, value, incoming.max(roundoff));
                ruling.allowed = evidence.allowed;
                let is_unexplained = difference.relative() > ruling.allowed
                    || (difference.relation == Relation::Unequal && !self.has_parted)
                    || (difference.relation == Relation::NonFinite && evidence.inputs_are_finite);
                cause = match () {
                    () if !is_unexplained || !evidence.is_reliable => None,
                    () if evidence.has_other_setting => Some(Cause::Computation),
                    () if difference.relation == Relation::NonFinite => stands_alone.then_some(Cause::NonFinite),
                    () => stands_alone.then_some(Cause::Computation),
                };
            } else if !self.has_boundaries
                && !self.has_parted
                && self.judged_places[self.measured.place(value).unwrap_or_default()].is_none()
            {
                let beyond = difference.relative() > tolerance(incoming.max(roundoff * UNRECORDED_ROUNDINGS));
                cause = beyond.then(|| match () {
                    () if self.target.header.filtered => Cause::Upstream,
                    () if Flow::of(self.target).writer(value).is_some() => Cause::Computation,
                    () => Cause::Input,
                });
            }
        }
        let maker = Maker { call: call.parent.map(|parent| self.original(parent)), phase: maker.phase };
        self.conclude(value, difference, maker, cause, &mut ruling);
        if !self.has_boundaries {
            self.judged_places[self.measured.place(value).unwrap_or_default()] = Some(ruling);
            if item.content().is_some_and(|content| content.dtype.is_float())
                && difference.relation == Relation::Measured
            {
                self.levels.observe(self.target, value, difference.relative());
            }
        }
        ruling
    }
}
