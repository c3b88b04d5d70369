//! Opening, stepping and closing a session.

use std::cell::Cell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Once, Weak};

use parking_lot::{Mutex, ReentrantMutex};
use tensortap_cann::route;
use tensortap_cann::window::{self, Change};
use tensortap_capture::Session;
use tensortap_capture::config::{ConfigSource, Level};
use tensortap_capture::device::PerProcess;
use tensortap_format::entry::{Rank, Step};

use crate::boundary::{Error, guard, run_in, tensortap_text};
use crate::{environment, logging};

/// One run's capture in one process.
pub struct tensortap_session(pub(crate) Arc<Session>);

static FINISH_AT_EXIT: PerProcess<Mutex<Vec<Weak<Session>>>> = PerProcess::new();
static DEFAULT: AtomicPtr<tensortap_session> = AtomicPtr::new(null_mut());

/// Starting, pausing and stepping all come through here, as CANN's dump must follow them.
pub(crate) fn change(session: Option<&tensortap_session>, change: Change, work: impl FnOnce(&Session)) {
    if let Some(tensortap_session(shared)) = session {
        run_in(session, |_| window::change(shared, change, work));
    }
}

/// This process's default session, if it has been asked for.
pub(crate) fn started_default() -> Option<&'static tensortap_session> {
    any_default().filter(|session| !session.0.is_inherited())
}

fn any_default() -> Option<&'static tensortap_session> {
    // SAFETY: it came from `hand_out`, and a default session is never freed.
    unsafe { DEFAULT.load(Ordering::Acquire).as_ref() }
}

pub(crate) fn hand_out(session: Session) -> *mut tensortap_session {
    extern "C" fn finish_all() {
        let sessions: Vec<_> = FINISH_AT_EXIT.get_or_default().lock().iter().filter_map(Weak::upgrade).collect();
        for session in sessions {
            change(Some(&tensortap_session(session)), Change::Finish, Session::finish_at_exit);
        }
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the handler does not unwind, and the library is linked so that it is never unloaded.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(finish_all) });

    let session = Arc::new(session);
    let mut sessions = FINISH_AT_EXIT.get_or_default().lock();
    sessions.retain(|session| session.strong_count() > 0);
    sessions.push(Arc::downgrade(&session));
    Box::into_raw(Box::new(tensortap_session(session)))
}

/// Opens a session from a config file, from a JSON object whose keys replace the file's, or from both.
/// Either may be NULL. Returns NULL if the config is wrong. Nothing is recorded before tensortap_start.
///
/// At level L2 under LD_PRELOAD, the file that TENSORTAP_CONFIG names gives the default session,
/// which is already started. Any other config at that level ends that session.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_open(config_path: tensortap_text, config_json: tensortap_text) -> *mut tensortap_session {
    let open = || {
        logging::start();
        let overrides = serde_json::from_slice(config_json.bytes().unwrap_or(b"{}"))
            .map_err(|error| Error::Argument(format!("config_json is not one JSON object: {error}")))?;
        let file = config_path.bytes().map(|path| OsStr::from_bytes(path).into());
        let source = ConfigSource { file, overrides };
        if environment::is_named_l2_file(&source)
            && route::is_preloaded()
            && let Some(tensortap_session(default)) = default_session()
        {
            return Ok(Box::into_raw(Box::new(tensortap_session(default.clone()))));
        }
        let session = Session::open(source)?;
        if session.config().level == Level::L2 {
            environment::leave_to_the_program();
            change(started_default().filter(|_| environment::is_level_l2()), Change::Finish, Session::finish);
        }
        Ok(hand_out(session))
    };
    guard(open, |_| null_mut())
}

/// The session of the config file that the environment variable TENSORTAP_CONFIG names, already started.
/// NULL if there is none. It is finished at exit, and need not be closed. A forked child gets one of its own.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_default_session() -> *mut tensortap_session {
    guard(|| Ok(default_session().map_or(null_mut(), |session| std::ptr::from_ref(session).cast_mut())), |_| null_mut())
}

fn default_session() -> Option<&'static tensortap_session> {
    /// Reentrant, since starting may call CANN, whose hooks ask for the default session.
    static HAS_BEGUN: PerProcess<ReentrantMutex<Cell<bool>>> = PerProcess::new();
    started_default().or_else(|| {
        let origin = any_default().map(|inherited| &*inherited.0).or_else(environment::template)?;
        let has_begun = HAS_BEGUN.get_or_default().lock();
        if !has_begun.replace(true) {
            let own = hand_out(origin.reopen());
            // SAFETY: it has just come from `hand_out`.
            tensortap_start(unsafe { own.as_ref() });
            DEFAULT.store(own, Ordering::Release);
        }
        started_default()
    })
}

/// Ends the current step, waits until its files are whole, and frees the session.
/// A session that is still open at exit is finished then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tensortap_close(session: *mut tensortap_session) {
    // SAFETY: it came from `hand_out`, and the caller will not use it again. The hooks still use the default one.
    unsafe {
        change(session.as_ref(), Change::Finish, Session::finish);
        if !session.is_null() && session != DEFAULT.load(Ordering::Acquire) {
            drop(Box::from_raw(session));
        }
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
    change(session, Change::WithinStep, Session::start);
}

/// Pauses until the next tensortap_start. The step stays open.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_stop(session: Option<&tensortap_session>) {
    change(session, Change::WithinStep, Session::stop);
}

/// Whether the session is started and this step and rank are selected.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_is_recording(session: Option<&tensortap_session>) -> bool {
    run_in(session, Session::is_recording)
}

/// Ends the current step and begins the next. Steps count from 0. It waits for copies from a device,
/// and not for the files.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_step(session: Option<&tensortap_session>) {
    change(session, Change::Step, |session| session.go_to(Step(session.step().0.wrapping_add(1))));
}

/// Sets the number of the current step, as after resuming from a checkpoint.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_set_step(session: Option<&tensortap_session>, step: u64) {
    change(session, Change::Step, |session| session.go_to(Step(step)));
}

/// Returns once all that was recorded so far can be read, even if the process is then killed.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_flush(session: Option<&tensortap_session>) {
    change(session, Change::WithinStep, Session::flush);
}
