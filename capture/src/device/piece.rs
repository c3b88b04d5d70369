//! Waiting for one piece to land, and handing the whole to its reader.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::time::Duration;

use super::runtime::Event;
use super::{DeviceError, Pool, Runtime};

const MARK_NAP: Duration = Duration::from_micros(200);

pub type Reader = Box<dyn FnOnce(Result<&[u8], DeviceError>) + Send>;

/// How the worker knows that a piece has landed.
pub(super) enum Arrival {
    Already,
    Event(&'static Runtime, Event),
    /// The address of a byte of the piece's room, which stays 0 until then.
    Mark(usize),
}

/// A part of a tensor or parcel, on its way into a pool.
pub(super) struct Piece {
    pub pool: &'static Pool,
    pub address: usize,
    pub length: usize,
    pub ring_end: usize,
    pub arrival: Arrival,
    pub is_first: bool,
    pub tensor_length: usize,
    /// Comes with the last piece.
    pub reader: Option<Reader>,
}

impl Piece {
    /// `joined` holds the earlier pieces of a tensor that is too large for one.
    pub fn collect(self, joined: &mut Result<Vec<u8>, DeviceError>, awaits_device: &AtomicBool) {
        awaits_device.store(true, Release);
        let arrived = self.arrival.wait();
        awaits_device.store(false, Release);
        // SAFETY: the copy has landed, and the place is not used again before `freed` has passed it.
        let bytes = arrived.map(|()| unsafe { std::slice::from_raw_parts(self.address as *const u8, self.length) });
        if self.is_first {
            if let Some(reader) = self.reader {
                return reader(bytes);
            }
            let mut whole = Vec::new();
            let reserved = whole.try_reserve_exact(self.tensor_length).map(|()| whole);
            *joined = reserved.map_err(|_| DeviceError::Other("the host has too little memory for a tensor".into()));
        }
        match (bytes, &mut *joined) {
            (Ok(bytes), Ok(whole)) => whole.extend_from_slice(bytes),
            (Err(error), _) => *joined = Err(error),
            (_, Err(_)) => {}
        }
        if let Some(reader) = self.reader {
            reader(std::mem::replace(joined, Ok(Vec::new())).as_deref().map_err(Clone::clone));
        }
    }
}

impl Arrival {
    fn wait(self) -> Result<(), DeviceError> {
        match self {
            Self::Already => {}
            Self::Event(runtime, event) => runtime.wait(event)?,
            Self::Mark(address) => {
                // SAFETY: the room is this piece's until it has been collected.
                while unsafe { mark_at(address) }.load(Acquire) == 0 {
                    std::thread::sleep(MARK_NAP);
                }
            }
        }
        Ok(())
    }
}

/// # Safety
/// The address is inside a pool.
pub unsafe fn mark_at(address: usize) -> &'static AtomicU8 {
    // SAFETY: a pool is never freed.
    unsafe { AtomicU8::from_ptr(address as *mut u8) }
}
