//! The stage before alignment, for runs that are not recorded alike. It rewrites both traces into a form in which
//! their tensors can be compared, and may say which belong together. All that follows is the same for every run.

use foldhash::HashSet;

use super::layout::Inferred;
use super::{Alignment, Mappings};
use crate::model::{CallIx, Trace, ValueIx};

pub struct Comparable {
    pub traces: [Trace; 2],
    /// `None` if calls pair by name.
    pub pairs: Option<Pairs>,
}

#[derive(Default)]
pub struct Pairs {
    pub calls: Vec<[CallIx; 2]>,
    pub values: Vec<[ValueIx; 2]>,
    /// Calls that the other kind of run never has, so that their lack hides nothing.
    pub excused: [HashSet<CallIx>; 2],
    pub inferred: Inferred,
}

impl Comparable {
    pub fn as_recorded(traces: [Trace; 2]) -> Self {
        Self { traces, pairs: None }
    }

    pub fn align(self, mappings: &Mappings) -> ([Trace; 2], Alignment) {
        let alignment = match self.pairs {
            Some(pairs) => Alignment::from_pairs(self.traces.each_ref(), pairs, mappings),
            None => Alignment::of(self.traces.each_ref(), mappings),
        };
        (self.traces, alignment)
    }
}
