//! What capture writes and compare reads: the folders, the record log and the tensor summary.
//!
//! `docs/format.md` specifies all of it. Once a version is released, any change here that alters the
//! bytes on disk needs a new [`log::VERSION`].

#![forbid(unsafe_code)]

pub mod acl;
mod digest;
mod dtype;
pub mod element;
pub mod entry;
pub mod layout;
pub mod log;
mod name;
pub mod summary;
mod transpose;
mod view;

pub use digest::Digest;
pub use dtype::DType;
pub use name::{RecordName, Section};
pub use view::{Shape, Strides, TensorView, ViewError};
