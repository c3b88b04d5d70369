//! One element that changed in memory between a write and the next read, as a flipped bit does.

use foldhash::HashMap;
use tensortap_format::entry::{Content, Kind, Role};

use super::twins::Dissent;
use super::{Ref, UnitIx};
use crate::model::{Trace, ValueIx};

/// In a smaller tensor, a program may well set one element.
const LEAST_ELEMENTS: u64 = 16;

/// Each result of an operator or collective, with the next sight of its memory unless that is another write.
pub fn first_reads(trace: &Trace) -> impl Iterator<Item = [ValueIx; 2]> {
    let mut unread = HashMap::default();
    trace.value_indices().filter_map(move |index| {
        let (value, storage) =
            (&trace[index], trace[index].tensor().map(|tensor| tensor.storage).filter(|&storage| storage != 0)?);
        if value.role == Role::Output && matches!(trace[value.call].kind, Kind::Operator | Kind::Collective) {
            unread.insert(storage, index);
            return None;
        }
        let written = unread.remove(&storage)?;
        (trace[written].content()?.shape == value.content()?.shape).then_some([written, index])
    })
}

/// The first. Anything that is not recorded and is no fault, such as an in-place operator at L0, changes more.
pub fn find(unit: UnitIx, trace: &Trace) -> Option<Dissent> {
    let is_flipped = |pair: &[ValueIx; 2]| match pair.map(|value| trace[value].content()) {
        [Some(written), Some(read)] => !std::ptr::eq(written, read) && differ_in_one_element(written, read),
        _ => false,
    };
    let [other, odd] =
        first_reads(trace).filter(|_| !trace.header.filtered).find(is_flipped)?.map(|value| Ref { unit, value });
    Some(Dissent { odd, other, agreeing: 2, is_pure: true })
}

/// Each element goes into one bucket of the sketch, and the other buckets are summed as before.
fn differ_in_one_element(written: &Content, read: &Content) -> bool {
    let (Some(before), Some(after)) = (&written.summary.sketch, &read.summary.sketch) else { return false };
    // Rows of a mask or a one-hot matrix differ in one element too.
    let is_varied = written.dtype.is_float() && written.summary.min < 0.0 && written.summary.max > 0.0;
    let changed = before.buckets().into_iter().zip(after.buckets()).filter(|(before, after)| before != after);
    is_varied && written.elements() >= LEAST_ELEMENTS && changed.count() == 1
}
