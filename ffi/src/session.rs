//! Opening, stepping and closing a session.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Once, Weak};

use parking_lot::Mutex;
use tensortap_capture::Session;
use tensortap_capture::config::ConfigSource;
use tensortap_format::entry::{Rank, Step};

use crate::boundary::{Error, guard, run_in, tensortap_text};
use crate::logging;

/// One run's capture in one process.
pub struct tensortap_session(pub(crate) Arc<Session>);

static FINISH_AT_EXIT: Mutex<Vec<Weak<Session>>> = Mutex::new(Vec::new());

pub(crate) fn hand_out(session: Session) -> *mut tensortap_session {
    extern "C" fn finish_all() {
        let sessions: Vec<_> = FINISH_AT_EXIT.lock().iter().filter_map(Weak::upgrade).collect();
        for session in sessions {
            run_in(Some(&tensortap_session(session)), Session::finish_at_exit);
        }
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler does not unwind, and the library is linked so that it is never unloaded.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(finish_all) });

    let session = Arc::new(session);
    let mut sessions = FINISH_AT_EXIT.lock();
    sessions.retain(|session| session.strong_count() > 0);
    sessions.push(Arc::downgrade(&session));
    Box::into_raw(Box::new(tensortap_session(session)))
}

/// Opens a session from a config file, from a JSON object whose keys replace the file's, or from both.
/// Either may be NULL. Returns NULL if the config is wrong. Nothing is recorded before tensortap_start.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_open(config_path: tensortap_text, config_json: tensortap_text) -> *mut tensortap_session {
    let open = || {
        logging::start();
        let overrides = serde_json::from_slice(config_json.bytes().unwrap_or(b"{}"))
            .map_err(|error| Error::Argument(format!("config_json is not one JSON object: {error}")))?;
        let file = config_path.bytes().map(|path| OsStr::from_bytes(path).into());
        Ok(hand_out(Session::open(ConfigSource { file, overrides })?))
    };
    guard(open, |_| null_mut())
}

/// The session of the config file that the environment variable TENSORTAP_CONFIG names, already started.
/// NULL if there is none. It is finished at exit; do not close it. A forked child gets one of its own.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_default_session() -> *mut tensortap_session {
    static CURRENT: AtomicPtr<tensortap_session> = AtomicPtr::new(null_mut());
    static FIRST_USE: Once = Once::new();
    let get = || {
        FIRST_USE.call_once(|| {
            let Some(file) = std::env::var_os("TENSORTAP_CONFIG").filter(|file| !file.is_empty()) else { return };
            logging::start();
            match Session::open(ConfigSource { file: Some(file.into()), ..ConfigSource::default() }) {
                Ok(session) => {
                    session.start();
                    CURRENT.store(hand_out(session), Ordering::Release);
                }
                Err(error) => tracing::error!("{error}. The program goes on, and nothing is recorded"),
            }
        });
        let current = CURRENT.load(Ordering::Acquire);
        // SAFETY: it came from `hand_out`, and a default session is never freed.
        if let Some(tensortap_session(inherited)) = unsafe { current.as_ref() }.filter(|s| s.0.is_inherited()) {
            let own = hand_out(inherited.reopen());
            if CURRENT.compare_exchange(current, own, Ordering::AcqRel, Ordering::Acquire).is_ok() {
                // SAFETY: as above.
                unsafe { &*own }.0.start();
            }
        }
        Ok(CURRENT.load(Ordering::Acquire))
    };
    guard(get, |_| null_mut())
}

/// Ends the current step, waits until its files are whole, and frees the session.
/// A session that is still open at exit is finished then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tensortap_close(session: *mut tensortap_session) {
    if !session.is_null() {
        // SAFETY: it came from `hand_out`, and the caller will not use it again.
        let session = unsafe { Box::from_raw(session) };
        run_in(Some(&session), Session::finish);
    }
}

/// Says which rank this process is; a world_size of 0 is unknown. Call it before tensortap_start.
/// Without it, the environment variables RANK and WORLD_SIZE count, and then 0.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_set_rank(session: Option<&tensortap_session>, rank: u32, world_size: u32) {
    run_in(session, |session| session.set_rank(Rank(rank), world_size));
}

/// Records from now on, in each step that the config selects.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_start(session: Option<&tensortap_session>) {
    run_in(session, Session::start);
}

/// Pauses until the next tensortap_start. The step stays open.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_stop(session: Option<&tensortap_session>) {
    run_in(session, Session::stop);
}

/// Whether the session is started and this step and rank are selected.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_is_recording(session: Option<&tensortap_session>) -> bool {
    run_in(session, Session::is_recording)
}

/// Ends the current step and begins the next. Steps count from 0. It does not wait for the files.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_step(session: Option<&tensortap_session>) {
    run_in(session, |session| session.go_to(Step(session.step().0.wrapping_add(1))));
}

/// Sets the number of the current step, as after resuming from a checkpoint.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_set_step(session: Option<&tensortap_session>, step: u64) {
    run_in(session, |session| session.go_to(Step(step)));
}

/// Returns once all that was recorded so far can be read, even if the process is then killed.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_flush(session: Option<&tensortap_session>) {
    run_in(session, Session::flush);
}
