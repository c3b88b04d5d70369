//! Pairing modules and everything else that has a name of its own: by path, from the outside in.

use std::borrow::Cow;
use std::collections::BTreeMap;

use foldhash::HashSet;
use tensortap_format::entry::{Kind, Phase, Role};

use super::Partners;
use super::renames::Renames;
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

pub fn pair(traces: [&Trace; 2], renames: &Renames, partners: &mut Partners<CallIx>) {
    pair_from(traces.map(|trace| trace.roots.clone()), traces, renames, partners);
    let moved = moved_modules(traces, renames, partners);
    pair_from(moved, traces, renames, partners);
}

/// The outermost of the modules that a mapping sends to another parent, where no partner was looked for.
fn moved_modules(traces: [&Trace; 2], renames: &Renames, partners: &Partners<CallIx>) -> [Vec<CallIx>; 2] {
    let is_lone =
        |side: usize, call: CallIx| traces[side][call].kind == Kind::Module && partners.of(side, call).is_none();
    let key = |side: usize, call: CallIx| renames.key(side, &traces[side][call].name);
    let renamed = traces[0].call_indices().filter(|&call| is_lone(0, call) && renames.changes(&traces[0][call].name));
    let names: HashSet<_> = renamed.map(|call| key(0, call)).collect();
    [0, 1].map(|side| {
        let is_moved = |call: CallIx| is_lone(side, call) && names.contains(&key(side, call));
        let is_outermost = |call: CallIx| !traces[side].lineage(call).skip(1).any(is_moved);
        traces[side].call_indices().filter(|&call| is_moved(call) && is_outermost(call)).collect()
    })
}

fn pair_from(outermost: [Vec<CallIx>; 2], traces: [&Trace; 2], renames: &Renames, partners: &mut Partners<CallIx>) {
    let mut pending = vec![outermost];
    while let Some(mut level) = pending.pop() {
        // A call with no partner, such as a wrapper, is replaced by its children, which may have some.
        while level.iter().all(|calls| !calls.is_empty()) {
            for calls in groups(traces, renames, &level).values() {
                pair_namesakes(traces, calls, &mut |target, golden| {
                    partners.join(target, golden);
                    pending.push([traces[0][target].children.clone(), traces[1][golden].children.clone()]);
                });
            }
            for (side, calls) in level.iter_mut().enumerate() {
                calls.retain(|&call| partners.of(side, call).is_none() && counts(traces[side], call));
            }
            let depth = |side: usize, call: CallIx| {
                let trace = traces[side];
                let opens = trace[call].children.iter().any(|&child| counts(trace, child));
                opens.then(|| super::path::unwrapped(&trace[call].name).split_terminator('.').count())
            };
            // Outermost first: where only one side has the root, its children are the other side's partners.
            let depths = (0..2).flat_map(|side| level[side].iter().filter_map(move |&call| depth(side, call)));
            let Some(outermost) = depths.min() else { break };
            level = [0, 1].map(|side| {
                let in_its_place = |&call: &CallIx| {
                    if depth(side, call) == Some(outermost) { traces[side][call].children.clone() } else { vec![call] }
                };
                level[side].iter().flat_map(in_its_place).collect()
            });
        }
    }
}

fn counts(trace: &Trace, call: CallIx) -> bool {
    trace[call].kind != Kind::Operator && !trace[call].recomputed
}

fn groups<'a>(traces: [&'a Trace; 2], renames: &'a Renames, level: &[Vec<CallIx>; 2]) -> Groups<'a> {
    let mut groups = Groups::new();
    for side in 0..2 {
        for &index in level[side].iter().filter(|&&call| counts(traces[side], call)) {
            let call = &traces[side][index];
            // An optimizer is known by what it updates, since one class may stand in for another.
            let updated =
                traces[side].values_of(index, Role::Output).map(|value| renames.key(side, &traces[side][value].slot));
            let name = if call.kind == Kind::Optimizer {
                updated.min().unwrap_or_default()
            } else {
                renames.key(side, &call.name)
            };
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
