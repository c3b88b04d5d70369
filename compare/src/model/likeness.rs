//! Telling the tensors of one run apart where a device left their hashes out.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use tensortap_format::DType;
use tensortap_format::entry::Content;
use tensortap_format::summary::Summary;

/// The hash, or else one of the sketch. That is equal for equal tensors only if one kind of device summed both, and
/// may miss a change in the last bits, so it can pair calls and never proves that two tensors are identical.
pub fn likeness(summary: &Summary) -> Option<u64> {
    summary.hash.or_else(|| {
        let buckets = summary.sketch.as_ref()?.buckets().map(f64::to_bits);
        Some(FixedState::default().hash_one((buckets, summary.nan, summary.pos_inf, summary.neg_inf)))
    })
}

pub type Outline = (DType, u64, [u64; 3]);

/// What a tensor keeps as it is handed on and reshaped, in any tool's dump.
pub fn outline(content: &Content) -> Outline {
    let summary = &content.summary;
    (content.dtype, content.elements(), [summary.max, summary.min, summary.norm].map(f64::to_bits))
}
