//! Choosing a bad value's cause among the candidates.

use tensortap_format::entry::Role;

use super::{Badness, Follower, Mark};
use crate::model::ValueIx;

/// What a finite value's excess must be for it to be the cause of an overflow.
const OVERFLOWING_EXCESS: f32 = 32.0;
/// What takes masks, as parts of an operator's name or a module's class in lower case.
const MASKED: [&str; 7] = ["softmax", "attention", "attn", "entropy", "loss", "layer", "block"];

impl Follower<'_> {
    /// The likeliest cause, and a mask that was at hand.
    pub fn cause(&mut self, value: ValueIx, badness: Badness, excess: f32) -> (Option<ValueIx>, Option<ValueIx>) {
        let explains = |mark: &Mark| match (mark.badness, badness) {
            (Badness::Mask, _) => false,
            // Products and squares multiply excesses, but nothing that is right makes a large one from a small one.
            (Badness::Large, Badness::Large) => mark.excess >= excess.cbrt(),
            (Badness::Large, _) => mark.excess >= OVERFLOWING_EXCESS,
            _ => true,
        };
        let same = self.scopes.same_memory(value).and_then(|same| Some((same, self.mark(same)?)));
        let has_storage = self.trace[value].storage().is_some();
        let is_surely_the_same = |mark: &Mark| has_storage || !self.sources[mark.source as usize].may_be_garbage;
        match same {
            Some((same, mark)) if mark.badness == Badness::Mask && badness == Badness::NegativeInf => {
                return (None, Some(same));
            }
            Some((same, mark)) if mark.badness >= badness && explains(&mark) && is_surely_the_same(&mark) => {
                return (Some(same), None);
            }
            _ => {}
        }
        let near = self.scopes.candidates(value).into_iter().map(|candidate| (candidate.value, candidate.is_stale));
        let marked = near
            .chain(same.map(|(same, _)| (same, false)))
            .filter_map(|(value, is_stale)| Some((value, is_stale, self.mark(value)?)));
        let (causes, others): (Vec<_>, Vec<_>) = marked.partition(|(.., mark)| explains(mark));
        let masks = others.iter().filter(|(.., mark)| mark.badness == Badness::Mask);
        let mask = masks.max_by_key(|(mask, is_stale, _)| (!is_stale, *mask)).map(|&(mask, ..)| mask);
        let is_live = |is_stale: bool, mark: &Mark| !is_stale && !self.sources[mark.source as usize].may_be_garbage;
        let best = causes.iter().max_by_key(|(value, is_stale, mark)| {
            (mark.badness.is_non_finite(), is_live(*is_stale, mark), mark.badness == Badness::NaN, *value)
        });
        let Some(&(cause, _, winner)) = best else { return (None, mask) };
        // What is merely at hand, as a logged metric is, does not flow into the value.
        let call = |value: ValueIx| &self.trace[self.trace[value].call];
        let is_computed = self.trace[value].role.is_result() && !call(value).is_boundary();
        let is_rival = |&&(rival, is_stale, mark): &&(ValueIx, bool, Mark)| {
            (is_computed || call(rival).is_boundary())
                && is_live(is_stale, &mark)
                && !mark.was_absorbed
                && mark.source != winner.source
                && mark.badness.is_non_finite() == winner.badness.is_non_finite()
        };
        let rivals: Vec<_> = causes.iter().filter(is_rival).collect();
        for (.., rival) in rivals {
            self.sources[rival.source as usize].joins.get_or_insert(winner.source);
        }
        (Some(cause), mask)
    }

    /// Whether a module returned the -inf, and the first code to use it is none that takes a mask.
    pub fn was_no_mask(&self, mask: ValueIx, effect: ValueIx) -> bool {
        let (trace, call) = (self.trace, &self.trace[self.trace[effect].call]);
        let user = if trace[effect].role.is_result() { Some(call) } else { call.parent.map(|parent| &trace[parent]) };
        let name = user.map(|user| if user.is_boundary() { &user.class } else { &user.name }.to_lowercase());
        let source = self.mark(mask).map(|mark| &self.sources[mark.source as usize]);
        source.is_some_and(|source| matches!(source.first_seen, Some((_, Role::Output))) && !source.was_absorbed)
            && !name.is_some_and(|name| MASKED.iter().any(|part| name.contains(part)))
    }
}
