//! One element that changed in memory between a write and the next read, as a flipped bit does.

use tensortap_format::entry::Content;

use super::twins::Dissent;
use super::{Ref, UnitIx};
use crate::model::{Trace, ValueIx};

/// In a smaller tensor, a program may well set one element.
const LEAST_ELEMENTS: u64 = 16;
/// As a share of the norm.
const LEAST_CHANGE: f64 = 1e-6;

/// The first. Anything that is not recorded and is no fault, such as an in-place operator at L0, changes more.
pub fn find(unit: UnitIx, trace: &Trace, first_reads: &[[ValueIx; 2]]) -> Option<Dissent> {
    let is_flipped = |pair: &[ValueIx; 2]| match pair.map(|value| trace[value].content()) {
        [Some(written), Some(read)] => !std::ptr::eq(written, read) && differ_in_one_element(written, read),
        _ => false,
    };
    let [other, odd] = first_reads
        .iter()
        .copied()
        .filter(|_| !trace.header.filtered)
        .find(is_flipped)?
        .map(|value| Ref { unit, value });
    Some(Dissent { odd, other, agreeing: 2, is_pure: true })
}

/// Each element goes into one bucket of the sketch, and the other buckets are summed as before.
fn differ_in_one_element(written: &Content, read: &Content) -> bool {
    let (Some(before), Some(after)) = (&written.summary.sketch, &read.summary.sketch) else { return false };
    // Rows of a mask or a one-hot matrix differ in one element too.
    let is_varied = written.dtype.is_float() && written.summary.min < 0.0 && written.summary.max > 0.0;
    // A device may add in another order each time.
    let rounding = LEAST_CHANGE * written.summary.norm;
    let mut changes = before.buckets().into_iter().zip(after.buckets()).map(|(before, after)| (before - after).abs());
    let is_one = changes.by_ref().find(|&change| change > 0.0).is_some_and(|change| change > rounding)
        && changes.all(|change| change == 0.0);
    is_varied && written.elements() >= LEAST_ELEMENTS && is_one
}
