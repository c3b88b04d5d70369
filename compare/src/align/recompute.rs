//! Tying each call that activation checkpointing ran again to the call that it repeats.

use foldhash::HashMap;
use tensortap_format::entry::{Kind, Phase, Role};

use super::operators::pair_in_order;
use crate::model::{CallIx, Trace, likeness};

pub struct Originals(HashMap<CallIx, CallIx>);

impl Originals {
    pub fn find(trace: &Trace) -> Self {
        let mut originals = HashMap::default();
        if !trace.calls.iter().any(|call| call.recomputed) {
            return Self(originals);
        }
        let first_input =
            |call| trace.values_of(call, Role::Input).find_map(|value| likeness(&trace[value].content()?.summary));
        let (mut by_input, mut by_name) = (HashMap::default(), HashMap::default());
        for index in trace.call_indices().filter(|&call| trace[call].is_boundary()) {
            let name = (&trace[index].name, &trace[index].class);
            if !trace[index].recomputed {
                by_input.insert((name, first_input(index)), index);
                by_name.insert(name, index);
            } else if let Some(&original) = by_input.get(&(name, first_input(index))).or(by_name.get(&name)) {
                originals.insert(index, original);
                let sequences = [index, original].map(|call| forward_operators(trace, call));
                pair_in_order([trace; 2], [&sequences[0], &sequences[1]], &|_, _| None, &mut |again, first| {
                    originals.insert(again, first);
                });
            }
        }
        Self(originals)
    }

    /// The call itself, unless it repeats another.
    pub fn of(&self, call: CallIx) -> CallIx {
        self.0.get(&call).copied().unwrap_or(call)
    }
}

fn forward_operators(trace: &Trace, module: CallIx) -> Vec<CallIx> {
    let is_forward_operator =
        |call: &CallIx| trace[*call].kind == Kind::Operator && trace[*call].phase == Phase::Forward;
    trace[module].children.iter().copied().filter(is_forward_operator).collect()
}
