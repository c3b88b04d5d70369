//! Ruling on results that are judged by their own call's arguments: updates and operators.

use tensortap_format::entry::Role;

use super::Judge;
use crate::metrics::{Difference, Relation};
use crate::model::ValueIx;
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
    pub(super) fn rule_on_operator(&mut self, value: ValueIx, difference: &Difference, roundoff: f64) -> Ruling {
        let (item, call) = (&self.target[value], &self.target[self.target[value].call]);
        let incoming = self.levels.usual().max(self.levels.given(call.parent, call.phase)).max(self.levels.fault());
        let mut ruling =
            Ruling { standing: Standing::NotCompared, roundoff, incoming, allowed: tolerance(incoming.max(roundoff)) };
        let stands_alone = !call.recomputed && call.parent.is_none_or(|parent| !self.target[parent].selected);
        let (mut cause, differs) = (None, item.tensor().is_some() && difference.relation != Relation::Identical);
        if differs && item.role == Role::Output {
            let evidence = &operators::Evidence::of(self.measured, value, incoming.max(roundoff));
            ruling.allowed = evidence.allowed;
            let is_unexplained = difference.relative() > ruling.allowed
                || (difference.relation == Relation::Unequal && !self.has_parted)
                || (difference.relation == Relation::NonFinite && evidence.inputs_are_finite);
            cause = match () {
                () if !evidence.is_reliable => self.follow_indices_and_chance(value, evidence, is_unexplained),
                () if !is_unexplained => None,
                () if evidence.has_other_setting => Some(Cause::Computation),
                () if difference.relation == Relation::NonFinite => stands_alone.then_some(Cause::NonFinite),
                () => stands_alone.then_some(Cause::Computation),
            };
        } else if differs {
            cause = self.judge_argument(value, difference, &ruling);
        }
        let maker = self.maker_of_operator(value);
        self.conclude(value, difference, maker, cause, &mut ruling);
        self.remember_operand(value, difference, ruling);
        ruling
    }

    /// The code that called it.
    pub(super) fn maker_of_operator(&self, value: ValueIx) -> Maker {
        let parent = self.target[self.target[value].call].parent;
        Maker { call: parent.map(|parent| self.original(parent)), phase: self.target.phase_of(value) }
    }
}
