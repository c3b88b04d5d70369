//! Ruling on the float tensors at a boundary: activations, gradients, buffers and weights.

use tensortap_format::entry::{Kind, Phase, Role};

use super::{Judge, UNRECORDED_ROUNDINGS};
use crate::metrics::{Difference, Relation};
use crate::model::{Datum, ValueIx};
use crate::verdict::allowance::Place;
use crate::verdict::blame::Maker;
use crate::verdict::judgement::{Cause, Ruling};
use crate::verdict::noise::tolerance;
use crate::verdict::quantised;
use crate::verdict::weights::Weights;

/// Gradients are summed over ranks in buckets, and one of them may have this many times its bucket's error.
const SHARE_OF_BUCKET: f64 = 4.0;
/// A buffer that differs by less shows in the outputs if it matters.
const LEAST_BUFFER_ERROR: f64 = 0.05;

impl Judge<'_> {
    pub(super) fn judge_floats(
        &mut self,
        value: ValueIx,
        difference: &Difference,
        maker: Maker,
        ruling: &mut Ruling,
    ) -> Option<Cause> {
        let (item, error) = (&self.target[value], difference.relative());
        let call = &self.target[item.call];
        let from_unrecorded = match maker.call {
            _ if self.is_partly_blind => true,
            Some(made_by) => !self.target[made_by].selected,
            None => {
                item.role != Role::Input
                    || self.measured.traces.iter().any(|trace| trace.header.filtered)
                    || self.levels.usual() > 0.0
            }
        };
        let received = call.kind == Kind::Collective && item.role == Role::Output;
        let roundoff = if matches!(item.datum, Datum::Float(_)) {
            ruling.roundoff.max(f32::EPSILON.into())
        } else {
            ruling.roundoff
        };
        let unrecorded = quantised::unrecorded_level(self.measured).unwrap_or(roundoff * UNRECORDED_ROUNDINGS);
        let level = ruling.incoming.max(roundoff).max(if from_unrecorded || received { unrecorded } else { 0.0 });
        let (measured, levels, gradients_underflow) = (self.measured, &self.levels, self.gradients_underflow);
        ruling.allowed = if call.kind == Kind::Optimizer {
            let level = levels.usual().max(levels.fault()).max(roundoff).max(SHARE_OF_BUCKET * self.received);
            self.updates.allowed_gradient_error(measured, value, level)
        } else {
            Place { measured, levels, value, difference, maker, level, roundoff, gradients_underflow }.allowed()
        };

        if received {
            self.received = self.received.max(difference.severity());
        }
        let is_sink = item.role == Role::ParameterGrad || call.kind == Kind::Optimizer;
        if is_sink {
            self.updates.note_gradient(self.measured, value);
        } else if difference.relation == Relation::Measured {
            self.levels.observe(self.target, value, error);
        }
        if self.judgement.gains.get(&value).is_some_and(|gain| gain.is_wrong()) {
            return Some(Cause::Scale);
        }
        let unexplained = match difference.relation {
            // An earlier NaN may explain it. That no bound on the error is known does not.
            Relation::NonFinite => ruling.allowed.is_finite() || !self.has_parted,
            Relation::Unequal => !self.has_parted,
            _ => error > ruling.allowed,
        };
        unexplained.then(|| match maker.call {
            _ if received => Cause::Communication,
            _ if self.is_partly_blind && call.is_boundary() => Cause::Upstream,
            None if item.role == Role::Input && self.target.header.filtered => Cause::Upstream,
            None if item.role == Role::Input && call.is_boundary() => Cause::Input,
            Some(made_by) if !self.target[made_by].selected && maker.phase == Phase::Forward => Cause::Upstream,
            _ if difference.relation == Relation::NonFinite => Cause::NonFinite,
            _ => Cause::Computation,
        })
    }

    /// Running statistics are judged. Larger buffers are often caches, which hold garbage where they are unused.
    pub(super) fn judge_buffer(&self, value: ValueIx, difference: &Difference, ruling: &mut Ruling) -> Option<Cause> {
        let item = &self.target[value];
        item.content().filter(|content| {
            content.dtype.is_float() && content.shape.len() == 1 && !self.target[item.call].recomputed
        })?;
        // A mean may be zero in theory, and is then measured against the variance beside it.
        let siblings = self.target.values_of(item.call, Role::Buffer).filter(|&other| self.target[other].is_float());
        let largest =
            siblings.filter_map(|other| self.measured.difference(other)).map(Difference::norm).fold(0.0, f64::max);
        let level = ruling.incoming.max(ruling.roundoff * UNRECORDED_ROUNDINGS);
        ruling.allowed = tolerance(level).max(LEAST_BUFFER_ERROR) * (largest / difference.norm()).max(1.0);
        let is_wrong = difference.relation == Relation::NonFinite || difference.relative() > ruling.allowed;
        (is_wrong && !self.has_parted).then_some(Cause::Weight)
    }

    pub(super) fn judge_weight(
        &mut self,
        value: ValueIx,
        difference: &Difference,
        ruling: &mut Ruling,
    ) -> Option<Cause> {
        let weights = &mut self.judgement.weights;
        ruling.allowed = weights.allowance(self.measured, value);
        let opens_the_case = weights.differ_throughout && !weights.may_be_drift && !self.has_parted;
        weights.note_distance(self.measured, value);
        if opens_the_case && Weights::is_beyond_rounding(self.measured, value) {
            return Some(Cause::WeightsThroughout);
        }
        (matches!(difference.relation, Relation::NonFinite | Relation::Unequal)
            || difference.relative() > ruling.allowed)
            .then_some(Cause::Weight)
    }
}
