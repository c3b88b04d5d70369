//! Keeping CANN's dump switched on for just as long as a session at level L2 records, and saying what was missed.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::ThreadId;
use std::time::{Duration, Instant};

use parking_lot::ReentrantMutex;
use tensortap_capture::Session;
use tensortap_capture::config::Level;
use tensortap_capture::device::{PerProcess, Runtime};

use crate::operators::Operators;
use crate::plans::Plans;
use crate::route::{self, Route};

/// How long a queue thread may launch nothing before what it holds is given up.
const QUEUE_PATIENCE: Duration = Duration::from_secs(10);

static TAP: PerProcess<Tap> = PerProcess::new();

#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    /// Starting, pausing or flushing.
    WithinStep,
    Step,
    Finish,
}

#[derive(Default)]
struct Tap {
    is_seam_open: AtomicBool,
    has_opened_seam: AtomicBool,
    may_retry: AtomicBool,
    /// Reentrant, since CANN may call a hook from inside a call of ours, and a signal handler may call `exit`.
    state: ReentrantMutex<RefCell<State>>,
}

#[derive(Default)]
pub(crate) struct State {
    pub session: Option<Arc<Session>>,
    pub plans: Plans,
    pub operators: Operators,
    /// Second phases that have handed nothing over yet.
    pub launches: HashMap<ThreadId, Launch>,
    pub has_silent_launches: bool,
    pub route: Route,
    has_fired: bool,
    /// What it would mean if nothing had come by the route that this step used.
    silence: Option<&'static str>,
}

pub(crate) struct Launch {
    pub name: String,
    /// `None` once it has run, since the next executor may get the same address.
    pub executor: Option<usize>,
}

/// Whether CANN should be told that dumping is on.
pub fn is_seam_open() -> bool {
    TAP.get().is_some_and(|tap| tap.is_seam_open.load(Acquire))
}

/// Whether CANN was ever told so, and may therefore hand over tensors that its own dump did not ask for.
pub fn has_opened_seam() -> bool {
    TAP.get().is_some_and(|tap| tap.has_opened_seam.load(Acquire))
}

/// Makes a change to a session, with CANN's operators on the right side of it.
pub fn change(session: &Arc<Session>, change: Change, work: impl FnOnce(&Session)) {
    let is_followed = |state: &mut State| state.session.as_ref().is_some_and(|own| Arc::ptr_eq(own, session));
    let mut work = Some(work);
    if with_state(is_followed) == Some(true) {
        let is_drained = drain(session.config().device_timeout.min(QUEUE_PATIENCE));
        with_state(|state| {
            if !is_drained {
                session.add_gap("CANN operators were planned and did not run before capture paused or the step ended");
            }
            state.close(session, change);
            if let Some(work) = work.take() {
                work(session);
            }
            state.open(session);
        });
    }
    if let Some(work) = work {
        work(session);
        if change != Change::Finish && session.is_recording() && session.config().level == Level::L2 {
            TAP.get_or_default();
            with_state(|state| state.follow(session));
        }
    }
}

/// Marks the step that is being recorded as incomplete.
pub fn add_gap(why: &str) {
    with_state(|state| state.session.iter().for_each(|session| session.add_gap(why)));
}

/// A session may start before CANN is loaded or initialised. By the first operator it is both.
pub(crate) fn retry() {
    if TAP.get().is_some_and(|tap| tap.may_retry.load(Acquire)) {
        with_state(|state| {
            if let (Route::Failed(_), Some(session)) = (&state.route, state.session.clone()) {
                state.open(&session);
            }
            TAP.get_or_default().may_retry.store(false, Release);
        });
    }
}

/// `None` if no session was ever at level L2, or if this thread is in here already.
pub(crate) fn with_state<T>(work: impl FnOnce(&mut State) -> T) -> Option<T> {
    let state = TAP.get()?.state.lock();
    state.try_borrow_mut().ok().map(|mut state| work(&mut state))
}

/// Waits for what torch_npu's queue thread has yet to launch, and then for the operator that it is in.
fn drain(patience: Duration) -> bool {
    let wait_for = |count: &dyn Fn(&State) -> usize| {
        let (mut fewest, mut since) = (usize::MAX, Instant::now());
        loop {
            match with_state(|state| count(state)).unwrap_or(0) {
                0 => return true,
                left if left < fewest => (fewest, since) = (left, Instant::now()),
                _ if since.elapsed() > patience => return false,
                _ => std::thread::sleep(Duration::from_micros(200)),
            }
        }
    };
    let planned = with_state(|state| state.plans.mark()).unwrap_or(0);
    let have_begun = wait_for(&|state| state.plans.queued(planned));
    let begun = with_state(|state| {
        state.plans.stop_expecting(planned);
        state.operators.begun()
    });
    wait_for(&|state| state.operators.running(begun.unwrap_or(0))) && have_begun
}

impl State {
    fn follow(&mut self, session: &Arc<Session>) {
        if let Some(other) = self.session.clone() {
            if other.is_recording() {
                other.add_gap("another capture at level L2 began in the same process, and took over");
            }
            self.close(&other, Change::Finish);
        }
        *self = Self { session: Some(session.clone()), plans: std::mem::take(&mut self.plans), ..Self::default() };
        self.open(session);
    }

    fn open(&mut self, session: &Arc<Session>) {
        let is_wanted = session.is_recording() && session.config().level == Level::L2;
        self.route = if is_wanted { route::choose(session).unwrap_or_else(Route::Failed) } else { Route::Closed };
        let (tap, is_seam) = (TAP.get_or_default(), matches!(self.route, Route::Seam));
        // Other threads read these with no lock, and whoever sees one must see those before it.
        tap.has_opened_seam.fetch_or(is_seam, Release);
        tap.is_seam_open.store(is_seam, Release);
        tap.may_retry.store(matches!(self.route, Route::Failed(_)), Release);
    }

    fn close(&mut self, session: &Session, change: Change) {
        let silence = match std::mem::take(&mut self.route) {
            Route::Closed => None,
            Route::Seam => Some("no aclnn operator ran, or this CANN does not pass them through the preloaded library"),
            Route::Callback(dump) => {
                self.has_fired |= dump.finish(change == Change::Finish);
                Some("no operator ran, or CANN's dump callback delivered none")
            }
            Route::Failed(_) if Runtime::loaded().is_err() => Some("no CANN runtime is loaded in this process"),
            Route::Failed(why) => {
                session.add_gap(&format!("the CANN hook never fired: {why}"));
                None
            }
        };
        self.has_fired |= self.operators.begun() > 0;
        self.silence = silence.or(self.silence);
        if std::mem::take(&mut self.has_silent_launches) | (self.launches.drain().count() > 0) {
            session.add_gap("some CANN operators handed nothing over, as those that were planned before capture do");
        }
        if change == Change::WithinStep {
            return;
        }
        // Once it has fired, a step without operators is the program's own doing.
        if let Some(why) = self.silence.take().filter(|_| !self.has_fired) {
            session.add_gap(&format!("the CANN hook never fired: {why}"));
        }
        if self.operators.end_step() {
            session.add_gap("a CANN operator was being launched when the step ended");
        }
        if change == Change::Finish {
            self.session = None;
        }
    }
}
