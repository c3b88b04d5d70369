//! Reading a tensor's memory, while the host waits, into what the log says of it.

use tensortap_format::TensorView;
use tensortap_format::entry::{Checksum, Content};
use tensortap_format::summary::Summary;

use crate::config::{Slice, SummaryMode};
use crate::workers;

pub fn describe(view: &TensorView, mode: SummaryMode) -> Content {
    Content {
        dtype: view.dtype(),
        shape: view.shape().clone(),
        summary: Summary::with_workers(view, |job| workers::share(view.byte_len(), job)),
        checksum: match mode {
            SummaryMode::Statistics | SummaryMode::Hash => None,
            SummaryMode::Md5 => Some(crc32(view)),
            SummaryMode::Xor => Some(xor(view)),
        },
        payload: None,
    }
}

/// Applies each slice that fits the tensor. Negative numbers count from the end, as in Python.
pub fn sliced<'a>(view: TensorView<'a>, slices: &[Slice]) -> TensorView<'a> {
    let cut = |view: &TensorView<'a>, slice: &Slice| {
        let from_end = |index: i64, length: u64| if index < 0 { index + length as i64 } else { index };
        let axis = usize::try_from(from_end(slice.dim, view.shape().len() as u64)).ok()?;
        let length = *view.shape().get(axis).filter(|&&length| slice.size.is_none_or(|size| size == length))?;
        let bound = |index: i64| from_end(index, length).clamp(0, length as i64) as u64;
        view.narrowed(axis, bound(slice.begin)..slice.end.map_or(length, bound))
    };
    slices.iter().fold(view, |view, slice| cut(&view, slice).unwrap_or(view))
}

fn crc32(view: &TensorView) -> Checksum {
    let mut hasher = crc32fast::Hasher::new();
    view.for_each_chunk(|chunk| hasher.update(chunk));
    Checksum::Crc32(hasher.finalize())
}

fn xor(view: &TensorView) -> Checksum {
    let mut all = 0;
    view.for_each_chunk(|chunk| {
        let (words, rest) = chunk.as_chunks();
        all = words.iter().fold(all, |all, &word| all ^ u64::from_le_bytes(word));
        all ^= rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
    });
    Checksum::Xor(all)
}
