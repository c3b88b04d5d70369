//! Pairing operators by sequence alignment, inside calls that are paired already.

use foldhash::HashMap;
use tensortap_format::entry::{Kind, Phase};

use super::sequence::align;
use super::signature::{Traits, signature};
use super::{Originals, Partners};
use crate::model::{CallIx, Trace};

const EXACT: Traits = Traits { shapes: true, input_hashes: false, scalars: true, source: true, has_gradients: false };
const LEVELS: [Traits; 3] =
    [EXACT, Traits { scalars: false, ..EXACT }, Traits { scalars: false, source: false, ..EXACT }];

pub fn pair(traces: [&Trace; 2], originals: &[Originals; 2], partners: &mut Partners<CallIx>) {
    // Forward first: a backward operator is paired through its forward.
    for backward in [false, true] {
        let [targets, goldens] = [0, 1].map(|side| sequences(traces[side], &originals[side], partners, side, backward));
        for (owner, targets) in &targets {
            let Some(goldens) = goldens.get(owner) else { continue };
            let mut found = Vec::new();
            let landmark =
                |side: usize, call| partners.of(side, call).map(|other| if side == 0 { call } else { other });
            pair_in_order(traces, [targets, goldens], &landmark, &mut |target, golden| found.push((target, golden)));
            found.into_iter().for_each(|(target, golden)| partners.join(target, golden));
        }
    }
}

/// `landmark` gives the same answer for two calls that are paired already. Operators are not paired across those.
pub fn pair_in_order(
    traces: [&Trace; 2],
    sequences: [&[CallIx]; 2],
    landmark: &impl Fn(usize, CallIx) -> Option<CallIx>,
    pair: &mut impl FnMut(CallIx, CallIx),
) {
    let key = |level: usize, side: usize, call: CallIx| {
        let trace = traces[side];
        match (level.checked_sub(1), landmark(side, call)) {
            (_, Some(landmark)) => landmark.0.into(),
            (None, None) => u64::MAX - (2 * u64::from(call.0) + side as u64),
            (Some(level), None) => {
                // `add_` and `add` compute the same.
                signature(trace, call, trace[call].name.trim_end_matches('_'), LEVELS[level])
            }
        }
    };
    let landmarks = [0, 1]
        .map(|side| sequences[side].iter().copied().filter(|&call| landmark(side, call).is_some()).collect::<Vec<_>>());
    let mut rest = sequences;
    let mut stretches = Vec::new();
    align([&landmarks[0], &landmarks[1]], 0..1, &key, &mut |target, golden| {
        let ends = [(0, target), (1, golden)].map(|(side, call)| rest[side].partition_point(|&other| other < call));
        stretches.push([0, 1].map(|side| &rest[side][..ends[side]]));
        rest = [0, 1].map(|side| &rest[side][ends[side] + 1..]);
    });
    for stretch in stretches.into_iter().chain([rest]) {
        let operators = [0, 1].map(|side| {
            stretch[side].iter().copied().filter(|&call| traces[side][call].kind == Kind::Operator).collect::<Vec<_>>()
        });
        align([&operators[0], &operators[1]], 1..LEVELS.len() + 1, &key, pair);
    }
}

/// The calls directly under each paired call, keyed by the target's side of that pair.
fn sequences(
    trace: &Trace,
    originals: &Originals,
    partners: &Partners<CallIx>,
    side: usize,
    backward: bool,
) -> HashMap<Option<CallIx>, Vec<CallIx>> {
    let on_target = |call: CallIx| {
        partners.of(side, originals.of(call)).map(|other| if side == 0 { originals.of(call) } else { other })
    };
    let mut sequences: HashMap<_, Vec<_>> = HashMap::default();
    for index in trace.call_indices() {
        let call = &trace[index];
        if call.recomputed || (call.phase == Phase::Backward) != backward {
            continue;
        }
        let owner = match (call.origin, call.parent) {
            (Some(origin), _) => on_target(origin).map(Some),
            (None, Some(parent)) => trace.lineage(parent).find_map(on_target).map(Some),
            (None, None) => Some(None),
        };
        if let Some(owner) = owner {
            sequences.entry(owner).or_default().push(index);
        }
    }
    sequences
}
