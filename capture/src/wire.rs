//! How a hook in another shared object hands calls and values through the C ABI.
//!
//! Rust's own layouts may differ between two builds, so everything crosses as bytes.

use std::ffi::c_void;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tensortap_format::entry::Value;
use tensortap_format::{DType, Shape, Strides};

use crate::CallSpec;
use crate::device::parcel::{Launched, Order, Policy};

/// Hooks refuse a library that reports another version.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// A tensor in host memory, with the bounds of its allocation.
#[derive(Serialize, Deserialize)]
pub struct RawTensor {
    pub allocation_start: usize,
    pub allocation_bytes: usize,
    /// Of the first element from the start of the allocation, in elements.
    pub offset: usize,
    pub dtype: DType,
    pub shape: Shape,
    pub strides: Strides,
}

/// The library's entry points for hooks. Each takes a session first.
#[repr(C)]
pub struct Entries {
    /// UTF-8 in, a `TextId` for a value of this step out.
    pub intern: unsafe extern "C" fn(*const c_void, *const u8, usize) -> u32,
    /// What [`put_call`] wrote in, a `CallHandle` out.
    pub begin: unsafe extern "C" fn(*const c_void, *const u8, usize) -> u64,
    /// What [`put_value`] wrote, a `CallHandle`, and 0 to go on, 1 if the call returned or 2 if it raised.
    pub record: unsafe extern "C" fn(*const c_void, *const u8, usize, u64, u32),
    /// A `CallHandle` and a role's number in.
    pub device_policy: unsafe extern "C" fn(*const c_void, u64, u32) -> Policy,
    /// With no session: the arguments of `Pool::new` in, a handle out.
    pub new_pool: unsafe extern "C" fn(usize, usize) -> usize,
    /// What [`put_value`] wrote of `DeviceTensor`s, a `CallHandle`, a pool's handle, and who launches the parcel.
    pub record_from_device: unsafe extern "C" fn(*const c_void, *const u8, usize, u64, usize, Launcher),
}

#[repr(C)]
pub struct Launcher {
    pub context: *mut c_void,
    pub launch: unsafe extern "C" fn(*mut c_void, Order) -> Launched,
}

pub fn put_call<'a>(call: &CallSpec, buffer: &'a mut [u8; 128]) -> &'a [u8] {
    postcard::to_slice(call, buffer).expect("a call is a dozen numbers")
}

pub fn take_call(bytes: &[u8]) -> CallSpec {
    postcard::from_bytes(bytes).expect("a hook of the same version wrote it")
}

pub fn put_value(value: &Value<impl Serialize>, bytes: &mut Vec<u8>) {
    *bytes = postcard::to_extend(value, std::mem::take(bytes)).expect("a Vec takes any write");
}

pub fn take_values<T: DeserializeOwned>(mut bytes: &[u8]) -> impl Iterator<Item = Value<T>> {
    std::iter::from_fn(move || {
        let value;
        (value, bytes) = (!bytes.is_empty())
            .then(|| postcard::take_from_bytes(bytes))?
            .expect("a hook of the same version wrote it");
        Some(value)
    })
}
