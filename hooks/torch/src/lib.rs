//! `tensortap._tap`: the part of PyTorch capture that runs for every tensor and every autograd node.
//!
//! It reads them through Python attributes on CPython's stable ABI, so it links neither libtorch nor one
//! Python version. It records through the one `libtensortap.so` that the package has loaded.

mod gradients;
mod graph;
mod parcel;
mod session;
mod tap;
mod tensor;
mod values;

/// Many small, short-lived allocations would fragment the heap that torch's own operators use.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[pyo3::pymodule]
mod _tap {
    #[pymodule_export]
    use crate::{graph::Region, parcel::device_constants, parcel::is_plain_npu_format, tap::Tap};
    #[pymodule_export]
    const VERSION: &str = tensortap_capture::wire::VERSION;
}
