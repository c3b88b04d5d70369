//! What readers refuse, far above real use. `docs/input.md` has the table.

/// It bounds the recursion of everything that walks the tree of calls.
pub const MAX_DEPTH: usize = 512;
/// Of a call stack. Python's own default is 1,000.
pub const MAX_FRAMES: usize = 4096;
/// Of a name that is put together from nested keys or folders, and so is copied once for each leaf below it.
pub const MAX_NAME_BYTES: usize = 1024;
/// NumPy's limit.
const MAX_AXES: usize = 64;
/// Leaves room in 64 bits for the size in bytes, and for sums over ranks.
const MAX_ELEMENTS: u64 = 1 << 48;
const MAX_RATIO: u64 = 100;

/// The memory for a log's entries is some multiple of this.
pub const LOG_ALLOWANCE: u64 = allowance(8 << 20);
/// Zeros pack to nearly nothing, and a broadcast tensor takes no room.
pub const TENSOR_ALLOWANCE: u64 = allowance(16 << 30);

/// A fuzzer would take the work that is allowed for a hang.
const fn allowance(bytes: u64) -> u64 {
    if cfg!(feature = "fuzzing") { 1 << 20 } else { bytes }
}

/// How many bytes a file of this length may stand for, by packing or by sharing.
pub fn max_expansion(length: u64, allowance: u64) -> u64 {
    length.saturating_mul(MAX_RATIO).saturating_add(allowance)
}

/// An empty tensor's other axes count too, since they are multiplied as well.
pub fn check_shape(shape: &[u64]) -> Result<(), String> {
    if shape.len() > MAX_AXES {
        return Err(format!("a tensor has {} dimensions, and the limit is {MAX_AXES}", shape.len()));
    }
    match shape.iter().try_fold(1u64, |count, &length| count.checked_mul(length.max(1))) {
        Some(..MAX_ELEMENTS) => Ok(()),
        _ => Err(format!("a tensor has the shape {shape:?}, and the limit is 2^48 elements")),
    }
}
