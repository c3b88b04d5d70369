//! Enough of some tensors to tell whether another rank holds the same.

use tensortap_format::entry::Content;

use super::place::hashed;
use crate::model::{likeness, magnitude};

/// Kernels that add in a changing order differ by this much at least.
const LEAST_TOLERANCE: f64 = 1e-5;

#[derive(Clone, Copy, Default)]
pub struct Fingerprint {
    /// Equal for equal tensors. Without a hash in the dump, it is of the sketch or the statistics.
    pub identity: u64,
    pub is_exact: bool,
    pub elements: u64,
    pub non_finite: u64,
    pub size: f32,
    /// A sum of the elements, in which a change to any one of them shows.
    projection: f64,
    norm: f64,
    tolerance: f64,
}

impl Fingerprint {
    pub fn of<'a>(contents: impl IntoIterator<Item = &'a Content>) -> Self {
        contents.into_iter().fold(Self::default(), |all, content| {
            let (summary, elements) = (&content.summary, content.elements());
            let known = |number: f64| if number.is_nan() { 0.0 } else { number };
            let sum =
                summary.sketch.as_ref().map_or(summary.mean * elements as f64, |sketch| sketch.buckets().iter().sum());
            let roundoff = content.dtype.float_limits().map(|limits| limits.unit_roundoff);
            Self {
                identity: hashed((all.identity, identity(content))),
                is_exact: summary.hash.is_some() && (all.is_exact || all.elements == 0),
                elements: all.elements.saturating_add(elements),
                non_finite: all.non_finite.saturating_add(summary.non_finite()),
                size: all.size.max(known(magnitude(summary)) as f32),
                projection: all.projection + known(sum),
                norm: all.norm.hypot(known(summary.norm)),
                tolerance: all.tolerance.max(roundoff.map_or(0.0, |roundoff| (4.0 * roundoff).max(LEAST_TOLERANCE))),
            }
        })
    }

    /// Whether they differ by more than rounding.
    pub fn is_far_from(&self, other: &Self) -> bool {
        let allowed = self.tolerance * self.norm.min(other.norm).max(self.projection.abs());
        self.identity != other.identity
            && (self.tolerance == 0.0
                || self.non_finite != other.non_finite
                || (self.projection - other.projection).abs() > allowed
                || (self.norm - other.norm).abs() > allowed
                || f64::from((self.size - other.size).abs()) > allowed)
    }
}

pub fn identity(content: &Content) -> u64 {
    let summary = &content.summary;
    likeness(summary).unwrap_or_else(|| {
        let statistics = [summary.min, summary.max, summary.mean, summary.norm].map(f64::to_bits);
        hashed((statistics, summary.nan, summary.pos_inf, summary.neg_inf, content.checksum))
    })
}
