//! The one place where errors and panics stop, and where C's text comes in and goes out.

use std::borrow::Cow;
use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use tensortap_capture::Session;
use tensortap_capture::config::ConfigError;
use tensortap_capture::device::DeviceError;
use tensortap_format::ViewError;

use crate::session::tensortap_session;

#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum tensortap_status {
    #[default]
    TENSORTAP_OK = 0,
    TENSORTAP_ERROR = 1,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    View(#[from] ViewError),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error("{0}")]
    Argument(String),
    #[error("tensortap has a bug: {0}")]
    Panic(String),
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    static ANSWER: RefCell<CString> = RefCell::default();
}

/// Why this thread's last failed call failed, or "". Valid until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_last_error() -> *const c_char {
    LAST_ERROR.try_with(|error| error.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Runs `work`. A failure becomes the last error, and is given to `failed` for the result.
pub fn guard<T>(work: impl FnOnce() -> Result<T, Error>, failed: impl FnOnce(&Error) -> T) -> T {
    let result = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::Panic(message.unwrap_or_default().into()))
    });
    result.unwrap_or_else(|error| {
        let message = CString::new(error.to_string().replace('\0', "\\0")).unwrap_or_default();
        _ = LAST_ERROR.try_with(|last| last.replace(message));
        failed(&error)
    })
}

/// As [`guard`], for a session that may be NULL. A failure also marks the dump, since something was not recorded.
pub fn try_in<T: Default>(
    session: Option<&tensortap_session>,
    work: impl FnOnce(&Session) -> Result<T, Error>,
) -> Option<T> {
    let Some(tensortap_session(session)) = session else { return Some(T::default()) };
    let mark_dump = |error: &Error| {
        _ = catch_unwind(AssertUnwindSafe(|| session.add_gap(&error.to_string())));
        None
    };
    guard(|| work(session).map(Some), mark_dump)
}

/// For work that fails only by a bug.
pub fn run_in<T: Default>(session: Option<&tensortap_session>, work: impl FnOnce(&Session) -> T) -> T {
    try_in(session, |session| Ok(work(session))).unwrap_or_default()
}

pub fn status(result: Option<()>) -> tensortap_status {
    result.map_or(tensortap_status::TENSORTAP_ERROR, |()| tensortap_status::TENSORTAP_OK)
}

/// Text for C, valid until this thread's next answer.
pub fn answer(text: String) -> *const c_char {
    ANSWER.with_borrow_mut(|answer| {
        *answer = CString::new(text).unwrap_or_default();
        answer.as_ptr()
    })
}

/// A text argument, which the caller has promised is NULL or NUL-terminated.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct tensortap_text(*const c_char);

impl tensortap_text {
    pub fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: only C makes values of this type, under the header's rule for text.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_bytes())
    }

    /// NULL reads as "".
    pub fn read(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(self.bytes().unwrap_or_default())
    }
}
