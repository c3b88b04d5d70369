//! A dump of operators alone. No module's result shows what indices, constants and random numbers did to the floats, so
//! they are followed here.

use foldhash::HashMap;
use tensortap_format::entry::Role;

use super::{Judge, UNRECORDED_ROUNDINGS};
use crate::metrics::{Difference, Relation};
use crate::model::{Flow, Trace, ValueIx};
use crate::verdict::judgement::{Cause, Finding, Ruling, Standing};
use crate::verdict::noise::tolerance;
use crate::verdict::operators::Evidence;
use crate::verdict::randomness::draws_random_numbers;

pub struct Moduleless {
    flow: Flow,
    /// For each result of integers that differ, the first such on the way to it.
    origins: HashMap<ValueIx, (ValueIx, Cause)>,
}

impl Moduleless {
    pub fn of(trace: &Trace) -> Option<Self> {
        let has_modules = trace.values.iter().any(|value| trace[value.call].is_boundary());
        (!has_modules).then(|| Self { flow: Flow::of(trace), origins: HashMap::default() })
    }
}

impl Judge<'_> {
    /// An argument that no paired operator returned.
    pub(super) fn judge_argument(&self, value: ValueIx, difference: &Difference, ruling: &Ruling) -> Option<Cause> {
        let flow = &self.moduleless.as_ref()?.flow;
        let is_new = !self.has_parted && self.judged_places[self.measured.place(value)?].is_none();
        let allowed = tolerance(ruling.incoming.max(ruling.roundoff * UNRECORDED_ROUNDINGS));
        (is_new && difference.relative() > allowed).then(|| match () {
            () if self.target.header.filtered => Cause::Upstream,
            () if flow.writer(value).is_some() => Cause::Computation,
            () => Cause::Input,
        })
    }

    pub(super) fn remember_operand(&mut self, value: ValueIx, difference: &Difference, ruling: Ruling) {
        let Some(place) = self.measured.place(value).filter(|_| self.moduleless.is_some()) else { return };
        self.judged_places[place] = Some(ruling);
        if self.target[value].is_float() && difference.relation == Relation::Measured {
            self.levels.observe(self.target, value, difference.relative());
        }
    }

    /// For a result that its float arguments do not decide. Integers count only once floats follow them.
    pub(super) fn follow_indices_and_chance(
        &mut self,
        value: ValueIx,
        evidence: &Evidence,
        is_unexplained: bool,
    ) -> Option<Cause> {
        let Moduleless { flow, origins } = self.moduleless.as_mut().filter(|_| !self.has_parted)?;
        let (target, call) = (self.target, self.target[value].call);
        let inherited =
            target.values_of(call, Role::Input).find_map(|input| origins.get(&flow.writer(input)?)).copied();
        let is_random = draws_random_numbers(&target[call].name);
        if !target[value].is_float() {
            let own = match () {
                () if is_random => Cause::Randomness,
                () if evidence.has_other_scalar || !evidence.tensors_may_differ => Cause::Computation,
                () => Cause::DiscreteFlip,
            };
            let differs = self.measured.difference(value).is_some_and(|difference| difference.distance > 0.0);
            origins.extend(differs.then(|| (value, inherited.unwrap_or((value, own)))));
            return None;
        }
        match inherited {
            _ if !is_unexplained => {}
            _ if is_random => return Some(Cause::Randomness),
            Some((origin, Cause::DiscreteFlip)) => self.judgement.flips.push(origin),
            Some((origin, cause)) => {
                self.report(Finding { value: origin, maker: self.maker_of_operator(origin), cause });
                self.judgement.rulings[origin.0 as usize].standing = Standing::Introduced;
            }
            // A single number may be the time of day.
            None if evidence.has_other_scalar && target[value].content()?.elements() > 1 => {
                return Some(Cause::Computation);
            }
            None => {}
        }
        None
    }
}
