//! `libtensortap.so`. Rust names here equal their C names, and the doc comments speak to the C reader.
//!
//! The rules for pointers, which are every function's safety contract, stand once in `cbindgen.toml`.

#![allow(non_camel_case_types, clippy::missing_safety_doc)]

/// cbindgen:ignore
mod atb;
mod binding;
mod boundary;
mod cxx;
mod logging;
mod scope;
mod session;
mod tensor;
