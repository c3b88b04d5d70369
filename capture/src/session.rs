//! One run's capture in one process: which step it is in, and whether that step is being recorded.

mod from_device;
mod in_order;
mod steps;

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use parking_lot::RwLock;
use tensortap_format::TensorView;
use tensortap_format::entry::{CallId, Entry, Outcome, Rank, Step, Value};

use crate::claim::Claim;
use crate::config::{Config, ConfigError, ConfigSource};
use crate::course::{Course, Tokens};
use crate::fork::Process;
use crate::memo::Memo;
use crate::payloads::SentPayloads;
use crate::select::CallHandle;
use crate::step::{CallSpec, OpenStep};
use crate::symbols::Symbols;
use crate::writer::{Message, Writer};

/// Opening one touches no file but the config and starts no thread. In a forked child every method does nothing.
pub struct Session {
    process: Process,
    source: ConfigSource,
    course: Course,
    first_config: Arc<Config>,
    opened_at: u64,
    symbols: Arc<Symbols>,
    step: AtomicU64,
    recording: AtomicBool,
    /// Recording holds this for reading, so a step cannot end in the middle of a call's values.
    state: ManuallyDrop<RwLock<State>>,
}

struct State {
    config: Arc<Config>,
    config_version: Option<(SystemTime, u64)>,
    rank: Rank,
    world_size: u32,
    started: bool,
    finished: bool,
    claim: Option<Arc<Claim>>,
    writer: Option<Arc<Writer>>,
    open: Option<OpenStep>,
    next_call: CallId,
    sent: SentPayloads,
    memo: Arc<Memo>,
    recorded_steps: u64,
    told_of_failure: bool,
}

impl Session {
    pub fn open(mut source: ConfigSource) -> Result<Self, ConfigError> {
        source.file = source.file.map(|file| std::path::absolute(&file).unwrap_or(file));
        let config = source.load()?;
        Ok(Self::with_config(source, Arc::new(config), 0))
    }

    /// A session whose steps are tokens. It may go back to an earlier one, where its calls' handles are still good.
    pub fn for_tokens(config: Arc<Config>, tokens: Tokens) -> Self {
        let mut session = Self::with_config(ConfigSource::default(), config, 0);
        session.course = Course::Tokens(tokens);
        session
    }

    /// For a session of tokens: the config from now on. The dump stays where it is.
    pub fn set_config(&self, config: Arc<Config>) {
        self.change(|state| {
            self.end_step(state);
            state.config = config;
        });
    }

    /// A new session with the same config and step number, for a forked child.
    pub fn reopen(&self) -> Self {
        Self::with_config(self.source.clone(), self.first_config.clone(), self.step().0)
    }

    fn with_config(source: ConfigSource, config: Arc<Config>, step: u64) -> Self {
        let from_launcher = |name| std::env::var(name).ok().and_then(|text| text.parse().ok()).unwrap_or(0);
        let state = State {
            config: config.clone(),
            config_version: source.modified(),
            rank: Rank(from_launcher("RANK")),
            world_size: from_launcher("WORLD_SIZE"),
            started: false,
            finished: false,
            claim: None,
            writer: None,
            open: None,
            next_call: CallId(1),
            sent: SentPayloads::default(),
            memo: Arc::default(),
            recorded_steps: 0,
            told_of_failure: false,
        };
        Self {
            process: Process::current(),
            source,
            course: Course::Training,
            first_config: config,
            opened_at: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64),
            symbols: Arc::new(Symbols::new()),
            step: AtomicU64::new(step),
            recording: AtomicBool::new(false),
            state: ManuallyDrop::new(RwLock::new(state)),
        }
    }

    pub fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    pub fn is_recording(&self) -> bool {
        self.recording.load(Ordering::Relaxed) && !self.is_inherited()
    }

    /// Whether the config selects this step and rank, started or not.
    pub fn is_step_selected(&self) -> bool {
        !self.is_inherited() && self.state.read().selects(self.step())
    }

    pub fn config(&self) -> Arc<Config> {
        if self.is_inherited() { self.first_config.clone() } else { self.state.read().config.clone() }
    }

    pub fn symbols(&self) -> Option<&Symbols> {
        (!self.is_inherited()).then_some(&self.symbols)
    }

    pub fn step(&self) -> Step {
        Step(self.step.load(Ordering::Relaxed))
    }

    /// Takes effect with the next step that is opened. A `world_size` of 0 means that it is unknown.
    pub fn set_rank(&self, rank: Rank, world_size: u32) {
        self.change(|state| (state.rank, state.world_size) = (rank, world_size));
    }

    /// Records from now on, in each step that the config selects.
    pub fn start(&self) {
        self.change(|state| {
            state.started = true;
            self.open_step(state);
        });
    }

    /// Pauses. The step stays open.
    pub fn stop(&self) {
        self.change(|state| state.started = false);
    }

    /// Ends the current step and moves to `step`.
    pub fn go_to(&self, step: Step) {
        self.settle();
        self.change(|state| {
            if step != self.step() {
                self.end_step(state);
                self.step.store(step.0, Ordering::Relaxed);
            }
            if state.started {
                self.open_step(state);
            }
        });
    }

    /// Returns once everything recorded so far can be read by another process, even if this one is killed.
    pub fn flush(&self) {
        self.settle();
        let mut writer = None;
        self.change(|state| writer = state.writer.clone());
        writer.inspect(|writer| writer.flush());
    }

    /// Ends the step, waits for the files and gives up the folders. The session records nothing after this.
    pub fn finish(&self) {
        self.settle();
        self.change(|state| {
            self.end_step(state);
            if state.claim.is_some() && state.recorded_steps == 0 {
                steps::warn_of_nothing_recorded(state, self.step());
            }
            (state.started, state.finished) = (false, true);
            state.writer = None;
            state.claim = None;
            state.memo = Arc::default();
        });
    }

    /// As [`finish`](Self::finish), but it gives up rather than hang if `exit` interrupted this thread's own recording.
    pub fn finish_at_exit(&self) {
        if !self.is_inherited() && self.state.try_write_for(Duration::from_secs(10)).is_some() {
            self.finish();
        }
    }

    /// Whether a module of this name and class would be recorded if it began now.
    pub fn wants(&self, parent: CallHandle, name: &str, class: &str) -> bool {
        self.is_recording() && self.in_step(|step| step.would_keep(parent, name, class))
    }

    pub fn begin(&self, spec: CallSpec) -> CallHandle {
        if self.is_recording() { self.in_step(|step| step.begin(spec)) } else { CallHandle::default() }
    }

    /// Reads the values that `call` wants before it returns. With an outcome, the call ends.
    ///
    /// It works while paused too, so that a call that has begun is recorded whole.
    pub fn record<'a>(
        &self,
        call: CallHandle,
        values: impl IntoIterator<Item = Value<TensorView<'a>>>,
        outcome: Option<Outcome>,
    ) {
        self.in_step(|step| step.record(call, values, outcome));
    }

    /// Says something about the run that bears on its numbers.
    pub fn add_fact(&self, key: &str, value: &str) {
        self.add(Entry::Fact(key.into(), value.into()));
    }

    /// Says that a part of the program ran out of sight.
    pub fn add_unseen(&self, what: &str) {
        self.add(Entry::Unseen(what.into()));
    }

    /// Says that data was lost, which marks the step as incomplete.
    pub fn add_gap(&self, why: &str) {
        self.add(Entry::Gap(why.into()));
    }

    fn add(&self, entry: Entry) {
        self.in_step(|step| step.writer.send(Message::Entry(entry)));
    }

    fn in_step<T: Default>(&self, work: impl FnOnce(&OpenStep) -> T) -> T {
        if self.is_inherited() { T::default() } else { self.state.read().open.as_ref().map(work).unwrap_or_default() }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        if self.is_inherited() {
            return;
        }
        let mut state = self.state.write();
        if !state.finished {
            change(&mut state);
            let enabled = state.config.dump_enable != Some(false);
            self.recording.store(state.started && enabled && state.open.is_some(), Ordering::Relaxed);
        }
    }
}

impl State {
    fn selects(&self, step: Step) -> bool {
        let config = &self.config;
        !self.finished
            && config.dump_enable != Some(false)
            && config.steps.contains(step.0)
            && config.ranks.contains(self.rank.0.into())
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.finish();
        if !self.is_inherited() {
            // SAFETY: `self` is going away, so nothing uses the state again. An inherited state is leaked
            // instead, as dropping it would wait for a writer thread that exists only in the parent.
            unsafe { ManuallyDrop::drop(&mut self.state) };
        }
    }
}
