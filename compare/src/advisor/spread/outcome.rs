//! Once all of a step is seen: which harm each source did, and by which path.

use super::harm::Harms;
use super::{Follower, Harm, Source};
use crate::model::ValueIx;

const MAX_PATH: usize = 6;

impl Follower<'_> {
    pub fn finish(mut self) -> Vec<Source> {
        let harms = Harms::of(self.trace);
        for value in self.trace.value_indices() {
            let Some(mark) = self.mark(value) else { continue };
            let harm = if mark.badness.is_non_finite() {
                harms.of_value(value, mark.badness)
            } else {
                self.excess(value).filter(|excess| excess.is_spike).map(|_| (Harm::Spike, false))
            };
            let Some((harm, can_be_undone)) = harm else { continue };
            let known = &mut self.sources[mark.source as usize].harms;
            // Where the root module is not recorded, each of its children's results passes for the model's.
            known.retain(|&(other, _)| (other, harm) != (Harm::Output, Harm::Output));
            if !(can_be_undone && mark.was_absorbed) && known.iter().all(|&(other, _)| other != harm) {
                known.push((harm, value));
            }
        }
        for source in 0..self.sources.len() {
            let done = &self.sources[source].harms;
            let first = done.iter().find(|&&(harm, _)| harm != Harm::Spike).or(done.first());
            self.sources[source].path = first.map(|&(_, value)| self.path_to(value)).unwrap_or_default();
            if harms.has_modules {
                self.sources[source].move_to_backward_if_hidden();
            }
        }
        self.sources
    }

    fn path_to(&self, value: ValueIx) -> Vec<ValueIx> {
        let cause = |value: &ValueIx| self.mark(*value)?.cause;
        let is_of_a_module = |value: &ValueIx| self.trace[self.trace[*value].call].is_boundary();
        let mut path: Vec<_> =
            std::iter::successors(cause(&value), cause).filter(|&value| self.trace[value].role.is_result()).collect();
        if path.iter().any(is_of_a_module) {
            path.retain(is_of_a_module);
        }
        path.reverse();
        if path.len() > MAX_PATH {
            path.drain(MAX_PATH / 2..path.len() - MAX_PATH / 2);
        }
        path
    }
}
