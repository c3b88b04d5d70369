use std::hash::Hash;

use similar::{Algorithm, DiffOp, capture_diff_slices};

/// Pairs items in order: first those with equal keys at level 0, then, between those, at level 1, and so on.
///
/// `key` is given the level, the side (0 or 1) and the item.
pub fn align<T: Copy, K: Hash + Ord>(
    sides: [&[T]; 2],
    levels: std::ops::Range<usize>,
    key: &impl Fn(usize, usize, T) -> K,
    pair: &mut impl FnMut(T, T),
) {
    if levels.is_empty() || sides.iter().any(|side| side.is_empty()) {
        return;
    }
    let keys = [0, 1].map(|side| sides[side].iter().map(|&item| key(levels.start, side, item)).collect::<Vec<_>>());
    let mut done = [0, 0];
    let equal_runs = capture_diff_slices(Algorithm::Myers, &keys[0], &keys[1]).into_iter().filter_map(|op| match op {
        DiffOp::Equal { old_index, new_index, len } => Some(([old_index, new_index], len)),
        _ => None,
    });
    for (starts, length) in equal_runs.chain([(sides.map(<[T]>::len), 0)]) {
        align([0, 1].map(|side| &sides[side][done[side]..starts[side]]), levels.start + 1..levels.end, key, pair);
        (0..length).for_each(|offset| pair(sides[0][starts[0] + offset], sides[1][starts[1] + offset]));
        done = starts.map(|start| start + length);
    }
}
