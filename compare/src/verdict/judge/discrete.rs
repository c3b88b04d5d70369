//! Ruling on what rounding cannot move a little: integers, shapes and settings.

use tensortap_format::DType;
use tensortap_format::entry::{Kind, Phase, Role};

use super::Judge;
use crate::metrics::{Difference, Evidence, Relation};
use crate::model::{Datum, Value, ValueIx};
use crate::verdict::blame::Maker;
use crate::verdict::judgement::{Cause, Finding, Ruling};

/// Integers with this relative error have nothing to do with each other.
const UNRELATED_INTEGERS: f64 = 0.6;
/// Among fewer, one flip can make that error.
const FEW_INTEGERS: u64 = 16;
/// Below this level of error, flips are rare.
const QUIET_LEVEL: f64 = 1e-4;
/// The share of an error that must be one shift of all elements, for it to be no flip.
const MOSTLY_A_SHIFT: f64 = 0.6;

impl Judge<'_> {
    pub(super) fn judge_integers(
        &mut self,
        value: ValueIx,
        difference: &Difference,
        maker: Maker,
        ruling: &Ruling,
    ) -> Option<Cause> {
        if difference.distance == 0.0 && difference.relation != Relation::Unequal {
            return None;
        }
        // Quantised floats. The floats that are made from them show whether it matters.
        let call = &self.target[self.target[value].call];
        if call.compute == Some(DType::I8) && self.target[value].content().is_some_and(|c| c.dtype == DType::I8) {
            return None;
        }
        if maker.call.is_none()
            && self.target[value].role == Role::Input
            && self.target[self.target[value].call].is_boundary()
        {
            // Generation feeds each token back, and a token is an argmax of the call before.
            let follows_a_call = self.levels.given(None, Phase::Forward) > 0.0
                && self.target[value].content().is_some_and(|c| c.shape.last() == Some(&1));
            return Some(if follows_a_call { Cause::DiscreteFlip } else { Cause::Input });
        }
        if self.levels.fault() > 0.0 {
            return None;
        }
        let (ours, theirs) = (self.target[value].content()?, self.measured.golden_value(value)?.content()?);
        let (is_few, is_quiet) = (ours.elements() < FEW_INTEGERS, ruling.incoming <= QUIET_LEVEL);
        let shift = (ours.summary.mean - theirs.summary.mean).abs() * (ours.elements() as f64).sqrt();
        // Four statistics show only the part of an error that is a shift. Running totals shift after any flip.
        let is_shifted = shift > MOSTLY_A_SHIFT * difference.distance
            && difference.evidence != Evidence::Statistics
            && self.last_flip.is_none();
        let rounding_could_flip = ruling.incoming > 0.0
            && (difference.relative() < UNRELATED_INTEGERS || (is_few && !is_quiet))
            && !(is_shifted && is_quiet && !is_few);
        if !rounding_could_flip && self.target[self.target[value].call].kind != Kind::Collective {
            return Some(Cause::Computation);
        }
        self.note_flip(value, maker);
        None
    }

    /// Which tokens an expert gets decides the shape of its input.
    pub(super) fn note_other_shape(&mut self, value: ValueIx, difference: &Difference, maker: Maker) {
        let (item, call) = (&self.target[value], &self.target[self.target[value].call]);
        if difference.relation != Relation::ShapesDiffer
            || item.role != Role::Input
            || !call.is_boundary()
            || call.recomputed
        {
            return;
        }
        let trailing = |side: Option<&Value>| side.and_then(|side| Some(side.content()?.shape.get(1..)?.to_vec()));
        if maker.call.is_some()
            && self.levels.usual() > 0.0
            && trailing(Some(item)) == trailing(self.measured.golden_value(value))
        {
            self.note_flip(value, maker);
        } else if maker.call.is_none() && self.target.values_of(item.call, Role::Input).next() == Some(value) {
            self.report(Finding { value, maker, cause: Cause::Input });
        }
    }

    fn note_flip(&mut self, value: ValueIx, maker: Maker) {
        let returned = self.target[value].role == Role::Output;
        let scope = if returned { maker.call.and_then(|call| self.target[call].parent) } else { maker.call };
        let is_same_event = self.last_flip.is_some_and(|(_, known)| known.is_some() && known == scope);
        if !is_same_event {
            self.last_flip = Some((Finding { value, maker, cause: Cause::DiscreteFlip }, scope));
        }
        self.judgement.flips.push(value);
    }

    pub(super) fn judge_setting(&self, value: ValueIx, difference: &Difference) -> Option<Cause> {
        let (item, kind) = (&self.target[value], self.target[self.target[value].call].kind);
        let rounding = if matches!(item.datum, Datum::Int(_)) { 0.0 } else { 1e-6 };
        let differs = difference.relation == Relation::Unequal || difference.relative() > rounding;
        let counts = match (kind, item.role) {
            _ if !differs => false,
            (Kind::Optimizer, Role::Attribute) => self.updates.is_foreign_setting(self.measured, value),
            // A count of right answers may follow a flip, but not by half.
            (Kind::Module | Kind::Function, Role::Output) => {
                matches!(item.datum, Datum::Int(_)) && (self.levels.usual() == 0.0 || difference.relative() > 1.0)
            }
            _ => kind == Kind::Saved,
        };
        counts.then_some(Cause::Setting)
    }
}
