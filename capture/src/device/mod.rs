//! Reading tensors from a device without waiting for it.
//!
//! A copy goes onto the stream that the tensor is used on, so it sees the bytes of that moment whatever runs next.
//! It lands in a ring of pinned memory, and one worker collects the copies in the order in which they were made.
//! Hooks on CANN copy through its runtime. A framework launches the copies itself: see [`parcel`].

pub(crate) mod backlog;
pub mod library;
pub mod parcel;
mod per_process;
mod piece;
mod pool;
mod ring;
mod runtime;
mod tensor;

pub use per_process::PerProcess;
pub use pool::Pool;
pub use runtime::{Runtime, Stream};
pub(crate) use tensor::Memory;
pub use tensor::{Located, Source};

/// The texts hold no addresses or sizes, so that a dump names each kind of loss once.
#[derive(Clone, Debug, thiserror::Error)]
pub enum DeviceError {
    #[error("no CANN runtime (libascendcl.so) is loaded in this process")]
    NoRuntime,
    #[error("{0} failed with error {1}")]
    Failed(&'static str, i32),
    #[error("the stream was being captured into a graph; neither that nor its replays can be recorded, so run eagerly")]
    Capturing,
    #[error("a tensor reaches past the end of its allocation")]
    Overrun,
    #[error("copies from the device did not arrive within \"device_timeout_s\"")]
    Stalled,
    #[error("the device refused an operation")]
    Refused,
    #[error("the program exited while tensors were still being recorded")]
    Exited,
    #[error("{0}")]
    Other(String),
}

impl DeviceError {
    pub fn check(function: &'static str, status: i32) -> Result<(), Self> {
        if status == 0 { Ok(()) } else { Err(Self::Failed(function, status)) }
    }
}

impl From<tensortap_format::ViewError> for DeviceError {
    fn from(error: tensortap_format::ViewError) -> Self {
        Self::Other(error.to_string())
    }
}
