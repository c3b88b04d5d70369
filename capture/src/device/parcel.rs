//! Device tensors that a framework sends itself, with operations of its own on the stream that they are used on.
//!
//! The tensors of one call travel together, as one parcel of bytes. After each piece of it the device copies one
//! more byte, the mark, which tells the worker that the piece has landed. So nobody asks the device anything.

use serde::{Deserialize, Serialize};
use tensortap_format::entry::Role;
use tensortap_format::summary::reduction::Reduction;
use tensortap_format::{DType, Shape};

use crate::CallHandle;
use crate::config::{Config, DeviceRoute, SummaryMode};

/// Up to here, copying a tensor should cost less than launching the operations that reduce it.
const MAX_COPIED_BYTES: usize = 1 << 20;
/// Each tensor begins at a multiple of this, so that the framework can view its place in any dtype.
pub const ALIGNMENT: usize = 16;

#[derive(Clone, Serialize, Deserialize)]
pub struct DeviceTensor {
    pub dtype: DType,
    pub shape: Shape,
    /// Without it, the device sends the row-major bytes.
    pub reduction: Option<Reduction>,
}

impl DeviceTensor {
    pub fn planned(dtype: DType, shape: Shape, policy: Policy, hashes_cheaply: bool) -> Self {
        let whole = Self { dtype, shape, reduction: None };
        // Integers are equal or they are not, which sums that round cannot tell.
        let is_hashed = policy.wants_hash || hashes_cheaply || !dtype.is_float();
        let reduction = Reduction::new(dtype, whole.byte_len() / dtype.size(), is_hashed);
        Self { reduction: reduction.filter(|_| whole.byte_len() > policy.max_copied_bytes), ..whole }
    }

    /// How much the device sends.
    pub fn byte_len(&self) -> usize {
        let whole =
            || self.shape.iter().fold(self.dtype.size(), |bytes, &length| bytes.saturating_mul(length as usize));
        self.reduction.map_or_else(whole, |reduction| reduction.byte_len())
    }

    /// How much of a parcel it takes.
    pub fn room(&self) -> usize {
        self.byte_len().next_multiple_of(ALIGNMENT)
    }
}

/// What the config asks of one call's tensors.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Policy {
    max_copied_bytes: usize,
    wants_hash: bool,
}

impl Policy {
    pub fn new(config: &Config, call: CallHandle, role: Role) -> Self {
        let needs_bytes = call.saves(role)
            || !config.slices.is_empty()
            || matches!(config.summary_mode, SummaryMode::Md5 | SummaryMode::Xor);
        let max_copied_bytes = match config.device_route {
            _ if needs_bytes => usize::MAX,
            DeviceRoute::Auto => MAX_COPIED_BYTES,
            DeviceRoute::Copy => usize::MAX,
            DeviceRoute::Reduce => 0,
        };
        Self { max_copied_bytes, wants_hash: config.summary_mode == SummaryMode::Hash }
    }
}

/// The next `length` bytes of a parcel are to go to `start`, and then anything but 0 to `mark`.
/// Both count from the beginning of the pool.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Order {
    pub start: usize,
    pub length: usize,
    pub mark: usize,
}

/// What the framework has put on the stream.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Launched {
    pub bytes: bool,
    pub mark: bool,
}
