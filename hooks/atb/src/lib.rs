//! The probe that ATB, Ascend's inference library, calls around each operation and kernel.
//!
//! ATB first asks gates whether a tensor is wanted. If so it synchronises the stream, copies the tensor to the
//! host and hands it over with a path. A closed gate is the only way to spare that, and it is asked thousands of
//! times for each token, so gates take no lock and allocate nothing.

mod config_file;
mod devices;
mod executions;
mod graph;
mod latest;
mod path;
mod probe;
mod request;
mod selection;
mod settings;
mod tensor;
mod topology;

pub use probe::Probe;
pub use request::{Detail, Part, Request, RequestError, Time};
pub use selection::Selection;
pub use tensor::HostTensor;
