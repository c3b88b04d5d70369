use std::fmt;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use crate::TensorView;

/// XXH3-128 of a tensor's row-major bytes: the name under which they are stored, once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest([u8; 16]);

impl Digest {
    pub fn of_bytes(bytes: &[u8]) -> Self {
        Self(XxHash3_128::oneshot(bytes).to_be_bytes())
    }

    pub fn of(view: &TensorView) -> Self {
        if let Some(bytes) = view.contiguous() {
            return Self::of_bytes(bytes);
        }
        let mut hasher = XxHash3_128::new();
        view.for_each_chunk(|chunk| hasher.write(chunk));
        Self(hasher.finish_128().to_be_bytes())
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}", u128::from_be_bytes(self.0))
    }
}
