//! How the ranks' pieces of a tensor were cut from the whole, by their shapes and the other run's.

use std::sync::Arc;

use foldhash::HashSet;

use crate::Result;
use crate::align::{GOLDEN, TARGET};
use crate::metrics::Difference;
use crate::model::Numbers;

/// With this relative error, two tensors have nothing to do with each other.
const UNRELATED: f64 = 0.5;
/// How many times nearer one reading of the pieces must be than another.
const CLEARLY: f64 = 8.0;

pub type Tensors = Vec<Arc<Numbers>>;
/// Each whole that a side's pieces make, with the place of its first piece.
pub type Copies = Vec<(usize, Arc<Numbers>)>;

/// Also gives the number of parts in each side's wholes. `None` if the shapes do not fit.
pub fn wholes(sides: &[Tensors; 2], is_whole: [bool; 2]) -> Result<Option<([Copies; 2], [usize; 2])>> {
    let Some((axis, counts)) = cut(sides, is_whole) else { return Ok(None) };
    let read = |blocks| -> Result<_> {
        let [ours, theirs] = [TARGET, GOLDEN].map(|side| copies(&sides[side], axis, counts[side], blocks));
        Ok(ours?.zip(theirs?).map(|(ours, theirs)| (distance(&ours[0].1, &theirs[0].1), [ours, theirs])))
    };
    let Some((plain, wholes)) = read(1)? else { return Ok(None) };
    // A fused layer of any name has two or three blocks, and each rank has its share of each.
    for blocks in (2..=3).filter(|_| plain > UNRELATED && counts[TARGET] != counts[GOLDEN]) {
        if let Some((_, wholes)) = read(blocks)?.filter(|(distance, _)| *distance < plain / CLEARLY) {
            return Ok(Some((wholes, counts)));
        }
    }
    Ok(Some((wholes, counts)))
}

/// The axis along which the sides are cut, and into how many parts each. `None` unless one axis explains their shapes.
fn cut(sides: &[Tensors; 2], is_whole: [bool; 2]) -> Option<(usize, [usize; 2])> {
    let [ours, theirs] = sides.each_ref().map(|tensors| &tensors[0].content);
    if ours.elements() == theirs.elements() {
        // Both may be cut alike.
        let counts = sides.each_ref().map(|tensors| distinct(tensors));
        let is_cut = counts[TARGET] == counts[GOLDEN]
            && is_whole == [false; 2]
            && ours.shape == theirs.shape
            && sides.iter().all(|tensors| tensors.len() % counts[TARGET] == 0);
        return Some(ours.shape.len().checked_sub(1).filter(|_| is_cut).map_or((0, [1; 2]), |last| (last, counts)));
    }
    let is_flat = ours.shape.len() != theirs.shape.len() && [ours, theirs].iter().any(|own| own.shape.len() == 1);
    let mut axes = (0..ours.shape.len()).filter(|&axis| ours.shape.get(axis) != theirs.shape.get(axis));
    let axis = if is_flat {
        0
    } else {
        axes.next().filter(|_| axes.next().is_none() && ours.shape.len() == theirs.shape.len())?
    };
    let counts = |side: usize| {
        let all = sides[side].len();
        (1..=if is_whole[side] { 1 } else { all }).rev().filter(move |count| all.is_multiple_of(*count))
    };
    let elements =
        |side: usize, count: usize| sides[side][..count].iter().map(|own| own.content.elements()).sum::<u64>();
    let mut pairs = counts(TARGET).flat_map(|a| counts(GOLDEN).map(move |b| [a, b]));
    pairs.find(|&[a, b]| elements(TARGET, a) == elements(GOLDEN, b)).map(|counts| (axis, counts))
}

/// Neighbours hold the same part where a key's head is copied, and whole groups of ranks do under data parallelism.
fn copies(tensors: &[Arc<Numbers>], axis: usize, parts: usize, blocks: u64) -> Result<Option<Copies>> {
    let copies = tensors.len() / parts;
    let from_first = |other: usize| distance(&tensors[0], &tensors[other]);
    let in_groups = copies > 1 && parts > 1 && from_first(parts) < from_first(1) / CLEARLY;
    let place = |copy: usize, part: usize| if in_groups { copy * parts + part } else { part * copies + copy };
    let block = |tensor: &Arc<Numbers>, block: u64| {
        if blocks == 1 {
            return Some(Ok(tensor.clone()));
        }
        let length = tensor.content.shape.get(axis).filter(|&length| length % blocks == 0)? / blocks;
        Some(tensor.selected(axis, std::slice::from_ref(&(block * length..(block + 1) * length)))?.map(Arc::new))
    };
    let whole = |copy| {
        let order = (0..blocks).flat_map(|block| (0..parts).map(move |part| (block, part)));
        let stretches: Option<Result<_>> = order.map(|(own, part)| block(&tensors[place(copy, part)], own)).collect();
        let whole =
            stretches?.map_or_else(|error| Some(Err(error)), |stretches| Numbers::concatenated(stretches, axis))?;
        Some(whole.map(|whole| (place(copy, 0), whole)))
    };
    (0..copies).map(whole).collect::<Option<Result<_>>>().transpose()
}

pub fn distinct(tensors: &[Arc<Numbers>]) -> usize {
    tensors.iter().map(|tensor| tensor.description()).collect::<HashSet<_>>().len()
}

pub fn distance(a: &Arc<Numbers>, b: &Arc<Numbers>) -> f64 {
    let [a, b] = Numbers::calibrated([a, b]);
    let difference = Difference::of_summaries([&a.content, &b.content], 1.0);
    if difference.was_compared() { difference.severity().min(f64::MAX) } else { f64::MAX }
}
