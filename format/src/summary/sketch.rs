use serde::{Deserialize, Serialize};

use super::BUCKETS;

/// A random linear projection of a tensor. The distance between two sketches estimates the distance
/// between their tensors.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Sketch {
    /// For float types of 32 bits or fewer, whose own rounding is no finer than this.
    Narrow(Box<[[f32; 32]; 2]>),
    /// For f64, integers and magnitudes that f32 cannot hold.
    Wide(Box<[[f64; 32]; 2]>),
}

impl Sketch {
    pub(super) fn new(buckets: [f64; BUCKETS], may_narrow: bool) -> Self {
        let largest = buckets.iter().fold(0.0, |largest, bucket| bucket.abs().max(largest));
        let halves: [[f64; 32]; 2] = std::array::from_fn(|half| std::array::from_fn(|i| buckets[32 * half + i]));
        if may_narrow && (largest == 0.0 || (1e-30..1e38).contains(&largest)) {
            Self::Narrow(Box::new(halves.map(|half| half.map(|bucket| bucket as f32))))
        } else {
            Self::Wide(Box::new(halves))
        }
    }

    pub fn buckets(&self) -> [f64; BUCKETS] {
        match self {
            Self::Narrow(halves) => std::array::from_fn(|i| halves.as_flattened()[i].into()),
            Self::Wide(halves) => std::array::from_fn(|i| halves.as_flattened()[i]),
        }
    }
}
