//! A session of `libtensortap.so`, reached through the C ABI.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pyo3::prelude::*;
use tensortap_capture::device::parcel::{Launched, Order, Policy};
use tensortap_capture::wire::{self, Entries, Launcher};
use tensortap_capture::{CallHandle, CallSpec};
use tensortap_format::entry::{Outcome, Role, TextId};

pub struct Session {
    /// The package's object, which frees the session when it is collected.
    pub owner: Py<PyAny>,
    address: usize,
    entries: &'static Entries,
}

impl Session {
    pub fn of(owner: Bound<PyAny>) -> PyResult<Self> {
        let (address, entries): (usize, usize) = owner.getattr("addresses")?.extract()?;
        // SAFETY: the package got this from a library of our version, which is never unloaded.
        Ok(Self { owner: owner.unbind(), address, entries: unsafe { &*(entries as *const Entries) } })
    }

    /// The id is for a value of a call that has begun, and must not be kept beyond its step.
    pub fn intern(&self, text: &str) -> TextId {
        // SAFETY: `owner` keeps the session alive, and the pointer and length are a slice's.
        TextId(unsafe { (self.entries.intern)(self.address as *const c_void, text.as_ptr(), text.len()) })
    }

    pub fn begin(&self, call: &CallSpec) -> CallHandle {
        let mut buffer = [0; 128];
        let bytes = wire::put_call(call, &mut buffer);
        // SAFETY: as in `intern`.
        CallHandle(unsafe { (self.entries.begin)(self.address as *const c_void, bytes.as_ptr(), bytes.len()) })
    }

    /// # Safety
    /// The allocation of each tensor in `values` is alive.
    pub unsafe fn record(&self, call: CallHandle, values: &[u8], outcome: Option<Outcome>) {
        let outcome = outcome.map_or(0, |outcome| 1 + outcome as u32);
        // SAFETY: as in `intern`, and the caller's promise.
        unsafe { (self.entries.record)(self.address as *const c_void, values.as_ptr(), values.len(), call.0, outcome) }
    }

    pub fn device_policy(&self, call: CallHandle, role: Role) -> Policy {
        // SAFETY: as in `intern`.
        unsafe { (self.entries.device_policy)(self.address as *const c_void, call.0, role as u32) }
    }

    /// # Safety
    /// As for `Pool::new`.
    pub unsafe fn new_pool(&self, address: usize, bytes: usize) -> usize {
        // SAFETY: the caller's promise.
        unsafe { (self.entries.new_pool)(address, bytes) }
    }

    /// # Safety
    /// `pool` came from [`new_pool`](Self::new_pool), and `launch` writes only where its order says.
    pub unsafe fn record_from_device<F: FnMut(Order) -> Launched>(
        &self,
        call: CallHandle,
        values: &[u8],
        pool: usize,
        launch: &mut F,
    ) {
        unsafe extern "C" fn run<F: FnMut(Order) -> Launched>(launch: *mut c_void, order: Order) -> Launched {
            // SAFETY: it is the `launch` below, which is borrowed for the whole call.
            catch_unwind(AssertUnwindSafe(|| unsafe { (*launch.cast::<F>())(order) })).unwrap_or_default()
        }
        let launcher = Launcher { context: std::ptr::from_mut(launch).cast(), launch: run::<F> };
        let session = self.address as *const c_void;
        // SAFETY: as in `intern`, and the caller's promise.
        unsafe { (self.entries.record_from_device)(session, values.as_ptr(), values.len(), call.0, pool, launcher) }
    }
}
