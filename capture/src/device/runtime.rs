//! The few calls of CANN's runtime that copying needs.

use std::ffi::{c_char, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use super::DeviceError;
use super::library::{RUNTIME, find};

const DEVICE_TO_HOST: i32 = 2;
const BEFORE_RESET: i32 = 2;

/// An `aclrtStream`. Null is the context's default stream.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Stream(*mut c_void);

impl Stream {
    /// # Safety
    /// It is null or a live stream.
    pub unsafe fn new(stream: *mut c_void) -> Self {
        Self(stream)
    }
}

/// Says when all that came before it on a stream has run.
pub(super) struct Event {
    event: usize,
    context: usize,
}

type StateCallback = extern "C" fn(i32, i32, *mut c_void);

/// Contexts and events are held as numbers: they are opaque, and cross to the worker.
pub struct Runtime {
    malloc_host: unsafe extern "C" fn(&mut *mut u8, usize) -> i32,
    memcpy_async: unsafe extern "C" fn(*mut u8, usize, usize, usize, i32, Stream) -> i32,
    get_context: extern "C" fn(&mut usize) -> i32,
    set_context: unsafe extern "C" fn(usize) -> i32,
    create_event: extern "C" fn(&mut usize) -> i32,
    record_event: unsafe extern "C" fn(usize, Stream) -> i32,
    synchronize_event: unsafe extern "C" fn(usize) -> i32,
    destroy_event: unsafe extern "C" fn(usize) -> i32,
    synchronize_stream: extern "C" fn(Stream) -> i32,
    capture_info: Option<extern "C" fn(Stream, &mut i32, &mut usize) -> i32>,
    address_range: Option<extern "C" fn(usize, &mut usize, &mut usize) -> i32>,
    on_device_state: Option<unsafe extern "C" fn(*const c_char, StateCallback, *mut c_void) -> i32>,
}

impl Runtime {
    pub fn loaded() -> Result<&'static Self, DeviceError> {
        static FOUND: OnceLock<Runtime> = OnceLock::new();
        FOUND.get().or_else(|| Self::find().map(|found| FOUND.get_or_init(|| found))).ok_or(DeviceError::NoRuntime)
    }

    fn find() -> Option<Self> {
        // SAFETY: the fields have the types that acl_rt.h declares.
        unsafe {
            Some(Self {
                malloc_host: find(RUNTIME, c"aclrtMallocHost")?,
                memcpy_async: find(RUNTIME, c"aclrtMemcpyAsync")?,
                get_context: find(RUNTIME, c"aclrtGetCurrentContext")?,
                set_context: find(RUNTIME, c"aclrtSetCurrentContext")?,
                create_event: find(RUNTIME, c"aclrtCreateEvent")?,
                record_event: find(RUNTIME, c"aclrtRecordEvent")?,
                synchronize_event: find(RUNTIME, c"aclrtSynchronizeEvent")?,
                destroy_event: find(RUNTIME, c"aclrtDestroyEvent")?,
                synchronize_stream: find(RUNTIME, c"aclrtSynchronizeStream")?,
                capture_info: find(RUNTIME, c"aclmdlRICaptureGetInfo"),
                address_range: find(RUNTIME, c"aclrtMemGetAddressRange"),
                on_device_state: find(RUNTIME, c"aclrtRegDeviceStateCallback"),
            })
        }
    }

    /// How much of its allocation lies from `address` on, if the runtime can tell.
    pub fn bytes_left(&self, address: usize) -> Option<usize> {
        let (mut start, mut length) = (0, 0);
        let is_known = self.address_range?(address, &mut start, &mut length) == 0;
        start.checked_add(length)?.checked_sub(address).filter(|&left| is_known && left > 0)
    }

    /// An expandable segment is several allocations side by side, so only a hole counts.
    pub(super) fn is_known_to_overrun(&self, address: usize, length: usize) -> bool {
        let Some(mut covered) = self.bytes_left(address) else { return false };
        while covered < length {
            let Some(more) = self.bytes_left(address + covered) else { return true };
            covered += more;
        }
        false
    }

    /// Anything put on such a stream would become part of the graph, and run at each replay.
    pub(super) fn is_capturing(&self, stream: Stream) -> bool {
        let mut status = 0;
        self.capture_info.is_some_and(|ask| ask(stream, &mut status, &mut 0) == 0 && status != 0)
    }

    pub(super) fn pin(&self, bytes: usize) -> Result<*mut u8, DeviceError> {
        let mut memory = null_mut();
        // SAFETY: it only writes the pointer.
        DeviceError::check("aclrtMallocHost", unsafe { (self.malloc_host)(&mut memory, bytes) }).map(|()| memory)
    }

    /// A reset destroys every event, so copies must be collected first.
    pub(super) fn settle_before_resets(&self) {
        extern "C" fn changed(_device: i32, state: i32, _argument: *mut c_void) {
            if state == BEFORE_RESET {
                _ = super::backlog::settle();
            }
        }
        if let Some(register) = self.on_device_state {
            // SAFETY: the name is static, and the library is never unloaded.
            unsafe { register(c"tensortap".as_ptr(), changed, null_mut()) };
        }
    }

    /// # Safety
    /// Both ranges hold `length` bytes, and nothing else uses `to` until the event has been waited for.
    pub(super) unsafe fn copy(
        &self,
        to: *mut u8,
        from: usize,
        length: usize,
        stream: Stream,
    ) -> Result<Event, DeviceError> {
        let (mut context, mut event) = (0, 0);
        DeviceError::check("aclrtGetCurrentContext", (self.get_context)(&mut context))?;
        DeviceError::check("aclrtCreateEvent", (self.create_event)(&mut event))?;
        // SAFETY: the caller's promise; the event was just made, and is destroyed only if it is not returned.
        unsafe {
            let copied = (self.memcpy_async)(to, length, from, length, DEVICE_TO_HOST, stream);
            DeviceError::check("aclrtMemcpyAsync", copied)
                .and_then(|()| DeviceError::check("aclrtRecordEvent", (self.record_event)(event, stream)))
                .inspect_err(|_| {
                    (self.destroy_event)(event);
                    // With no event to wait for, the copy must land before its room is given to another.
                    (self.synchronize_stream)(stream);
                })?;
        }
        Ok(Event { event, context })
    }

    /// Makes the event's context this thread's.
    pub(super) fn wait(&self, Event { event, context }: Event) -> Result<(), DeviceError> {
        // SAFETY: both came from the runtime, which refuses a context that is gone. The event is used this once.
        unsafe {
            DeviceError::check("aclrtSetCurrentContext", (self.set_context)(context))?;
            let waited = (self.synchronize_event)(event);
            (self.destroy_event)(event);
            DeviceError::check("aclrtSynchronizeEvent", waited)
        }
    }
}
