//! Operations whose gradient jumps, as ReLU's does at zero.

use tensortap_format::entry::Phase;

use super::Place;
use crate::model::{CallIx, Datum, Trace};

/// The chance of a single flip at a kink below which it is not allowed for.
const NEGLIGIBLE_CHANCE: f64 = 1e-4;

impl Place<'_> {
    /// Where a ReLU's input changes sign by rounding, a whole element of the gradient comes or goes. That
    /// happens to a share of the elements about equal to the input's error, so the gradient's error is its root.
    pub(super) fn kinks(&self, elements: f64) -> f64 {
        let Some(call) = self.maker.call.filter(|&call| has_kinks(self.target(), call)) else { return 0.0 };
        let forward = self.levels.given(Some(call), Phase::Forward).max(self.levels.usual().min(self.level));
        let one_flip = if forward * elements > NEGLIGIBLE_CHANCE { self.peak() } else { 0.0 };
        (3.0 * forward.sqrt()).hypot(one_flip)
    }
}

/// The operations with a jump in their gradient that the call's own code ran, as capture named them.
pub fn kinks(trace: &Trace, call: CallIx) -> Option<&str> {
    if let Datum::Text(names) = trace.attribute(call, "kinks")? { Some(names) } else { None }
}

fn has_kinks(trace: &Trace, call: CallIx) -> bool {
    kinks(trace, call).is_some() || ["ReLU", "MaxPool"].iter().any(|name| trace[call].class.contains(name))
}
