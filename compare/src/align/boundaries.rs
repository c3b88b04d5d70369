//! Pairing modules and everything else that has a name of its own: by path, from the outside in.

use std::borrow::Cow;
use std::collections::BTreeMap;

use tensortap_format::entry::{Kind, Phase};

use super::Partners;
use super::path::unwrapped;
use super::sequence::align;
use super::signature::{Traits, signature};
use crate::model::{CallIx, Trace};

const SHAPES: Traits =
    Traits { shapes: true, input_hashes: false, scalars: false, source: false, has_gradients: false };
/// For when one side calls a module more often, as after a warm-up pass.
const LEVELS: [Traits; 4] = [
    Traits { input_hashes: true, has_gradients: true, ..SHAPES },
    Traits { has_gradients: true, ..SHAPES },
    SHAPES,
    Traits { shapes: false, ..SHAPES },
];

type Groups<'a> = BTreeMap<(u8, u8, Cow<'a, str>), [Vec<CallIx>; 2]>;

pub fn pair(traces: [&Trace; 2], partners: &mut Partners<CallIx>) {
    let mut pending = vec![traces.map(|trace| trace.roots.clone())];
    while let Some(mut level) = pending.pop() {
        // A call with no partner, such as a wrapper, is replaced by its children, which may have some.
        while level.iter().all(|calls| !calls.is_empty()) {
            for calls in groups(traces, &level).values() {
                pair_namesakes(traces, calls, &mut |target, golden| {
                    partners.join(target, golden);
                    pending.push([traces[0][target].children.clone(), traces[1][golden].children.clone()]);
                });
            }
            let mut opened = false;
            level = [0, 1].map(|side| {
                let unpaired =
                    level[side].iter().filter(|&&call| partners.of(side, call).is_none() && counts(traces[side], call));
                let in_its_place = |call: &CallIx| {
                    let children = &traces[side][*call].children;
                    let opens = children.iter().any(|&child| counts(traces[side], child));
                    opened |= opens;
                    if opens { children.clone() } else { vec![*call] }
                };
                unpaired.flat_map(in_its_place).collect()
            });
            if !opened {
                break;
            }
        }
    }
}

fn counts(trace: &Trace, call: CallIx) -> bool {
    trace[call].kind != Kind::Operator && !trace[call].recomputed
}

fn groups<'a>(traces: [&'a Trace; 2], level: &[Vec<CallIx>; 2]) -> Groups<'a> {
    let mut groups = Groups::new();
    for side in 0..2 {
        for &index in level[side].iter().filter(|&&call| counts(traces[side], call)) {
            let call = &traces[side][index];
            // One optimizer class may stand in for another.
            let name = if call.kind == Kind::Optimizer { "".into() } else { unwrapped(&call.name) };
            groups.entry((call.kind as u8, u8::from(call.phase == Phase::Backward), name)).or_default()[side]
                .push(index);
        }
    }
    groups
}

fn pair_namesakes(traces: [&Trace; 2], [targets, goldens]: &[Vec<CallIx>; 2], pair: &mut impl FnMut(CallIx, CallIx)) {
    if targets.len() == goldens.len() {
        return targets.iter().zip(goldens).for_each(|(&target, &golden)| pair(target, golden));
    }
    let key = |level: usize, side: usize, call| signature(traces[side], call, "", LEVELS[level]);
    align([targets, goldens], 0..LEVELS.len(), &key, pair);
}
