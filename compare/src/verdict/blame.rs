//! From the first value that is wrong to the code that made it.

use tensortap_format::entry::{Kind, Phase, Role};

use crate::model::{CallIx, Trace, ValueIx};

/// The call whose own code made a value, and in which phase. `None` is the program outside every call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Maker {
    pub call: Option<CallIx>,
    pub phase: Phase,
}

/// `original` maps a recomputed call to the one that it repeats, which knows its parent.
pub fn maker(trace: &Trace, value: ValueIx, original: impl Fn(CallIx) -> CallIx) -> Maker {
    let own = original(trace[value].call);
    let (phase, parent) = (trace.phase_of(value), trace[own].parent);
    let call = match trace[value].role {
        _ if trace[own].kind == Kind::Optimizer => Some(own),
        Role::Input => parent,
        Role::GradOutput => {
            // A call that hands an inner output straight on did nothing to its gradient.
            let hands_it_on = |call: CallIx| {
                let content = trace[value].content().map(std::ptr::from_ref);
                trace
                    .values_of(call, Role::GradOutput)
                    .any(|other| trace[other].content().map(std::ptr::from_ref) == content)
            };
            trace.lineage(own).skip(1).find(|&call| !hands_it_on(call))
        }
        _ => Some(own),
    };
    Maker { call, phase }
}
