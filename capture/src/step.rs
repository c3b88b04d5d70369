//! Recording within one selected step. Any number of threads may do it at once.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use tensortap_format::entry::{Call, CallId, Content, Entry, FrameId, Kind, Outcome, Phase, Role, TextId, Value};
use tensortap_format::{DType, Section, TensorView};

use crate::config::{Config, Level};
use crate::content;
use crate::course::Course;
use crate::memo::Memo;
use crate::payloads::{SentPayloads, stored_form};
use crate::select::{CallHandle, Selector};
use crate::symbols::Symbols;
use crate::writer::{Lifetime, Message, Values, Writer};

/// What a hook knows of a call that is beginning. See [`Call`] for the fields.
#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct CallSpec {
    pub kind: Kind,
    pub phase: Phase,
    pub name: TextId,
    pub class: TextId,
    pub parent: CallHandle,
    pub origin: CallHandle,
    pub stack: FrameId,
    pub definition: FrameId,
    pub compute: Option<DType>,
    pub recomputed: bool,
    /// The hook will record nothing of it, and begins it only to keep the hierarchy whole.
    pub left_out: bool,
}

pub struct OpenStep {
    pub config: Arc<Config>,
    pub writer: Arc<Writer>,
    symbols: Arc<Symbols>,
    memo: Arc<Memo>,
    first_call: CallId,
    calls: Mutex<Calls>,
    storing: Mutex<Storing>,
    gaps: Mutex<HashSet<String>>,
}

struct Calls {
    next: CallId,
    ordinals: HashMap<(TextId, TextId, Phase), u32>,
    selector: Selector,
    selected: u64,
    told_of_stale_gradients: bool,
}

struct Storing {
    sent: SentPayloads,
    parameter_storages: HashSet<u64>,
    /// Weights come as plain inputs. The other inputs were outputs first, and are stored as those.
    inputs_are_weights: bool,
}

/// What the session needs of a step that has ended.
pub struct EndedStep {
    pub next_call: CallId,
    pub sent: SentPayloads,
    pub unmatched: Vec<String>,
    pub selected_calls: u64,
}

impl OpenStep {
    pub fn new(
        config: Arc<Config>,
        course: &Course,
        writer: Arc<Writer>,
        symbols: Arc<Symbols>,
        memo: Arc<Memo>,
        next_call: CallId,
        sent: SentPayloads,
    ) -> Self {
        let selector = Selector::new(config.clone());
        let calls = Calls {
            next: next_call,
            ordinals: HashMap::default(),
            selector,
            selected: 0,
            told_of_stale_gradients: false,
        };
        let is_token = course.tokens().is_some();
        let storing = Storing { sent, parameter_storages: HashSet::default(), inputs_are_weights: is_token };
        let first_call = if is_token { CallId(1) } else { next_call };
        let (calls, storing) = (Mutex::new(calls), Mutex::new(storing));
        Self { config, writer, symbols, memo, first_call, calls, storing, gaps: Mutex::default() }
    }

    pub fn end(self) -> EndedStep {
        self.writer.send_now(Message::EndStep(self.symbols.end_step()));
        let calls = self.calls.into_inner();
        EndedStep {
            next_call: calls.next,
            sent: self.storing.into_inner().sent,
            unmatched: calls.selector.unmatched().to_vec(),
            selected_calls: calls.selected,
        }
    }

    pub fn would_keep(&self, parent: CallHandle, name: &str, class: &str) -> bool {
        let (name, class) = (self.symbols.intern(name), self.symbols.intern(class));
        let calls = self.calls.lock();
        let ordinal = calls.ordinals.get(&(name, class, Phase::Forward)).copied().unwrap_or(0);
        let mut call = Call { id: calls.next, name, class, ordinal, ..Call::default() };
        self.level_admits(call.kind) && calls.selector.clone().begin(&mut call, parent, &self.symbols).wants_any()
    }

    pub fn begin(&self, spec: CallSpec) -> CallHandle {
        let (handle, call) = self.select(spec);
        call.inspect(|&call| self.announce(call));
        handle
    }

    /// Runs the filters. The call, if it is to be in the log, must be announced before its values are recorded.
    pub fn select(&self, spec: CallSpec) -> (CallHandle, Option<Call>) {
        if !self.level_admits(spec.kind) {
            return Default::default();
        }
        let of_this_step = |handle: CallHandle| if handle.id() < self.first_call { CallId(0) } else { handle.id() };
        let frame = |id| if self.config.with_stacks { id } else { FrameId(0) };
        let mut guard = self.calls.lock();
        let calls = &mut *guard;
        let ordinal = calls.ordinals.entry((spec.name, spec.class, spec.phase)).or_default();
        let mut call = Call {
            id: calls.next,
            parent: of_this_step(spec.parent),
            origin: of_this_step(spec.origin),
            kind: spec.kind,
            phase: spec.phase,
            name: spec.name,
            class: spec.class,
            ordinal: *ordinal,
            stack: frame(spec.stack),
            definition: frame(spec.definition),
            compute: spec.compute,
            recomputed: spec.recomputed,
            selected: false,
        };
        *ordinal = ordinal.wrapping_add(1);
        calls.next.0 += 1;
        let handle = calls.selector.begin(&mut call, spec.parent, &self.symbols);
        call.selected &= !spec.left_out;
        calls.selected += u64::from(call.selected || handle.wants_any());
        if !call.selected && matches!(call.kind, Kind::Operator | Kind::Collective) {
            return Default::default();
        }
        (handle, Some(call))
    }

    pub fn announce(&self, call: Call) {
        if call.id >= self.first_call {
            self.writer.send(Message::Entry(Entry::Call(call)));
        }
    }

    /// Tells the filters that the call has ended.
    pub fn leave(&self, call: CallHandle) {
        if self.config.scope.is_some() {
            self.calls.lock().selector.end(call.id());
        }
    }

    pub fn record<'a>(
        &self,
        call: CallHandle,
        values: impl IntoIterator<Item = Value<TensorView<'a>>>,
        outcome: Option<Outcome>,
    ) {
        self.deliver(call, self.read(call, values, outcome), outcome);
    }

    /// The half of recording that cannot wait: the filters, and reading the memory.
    pub fn read<'a>(
        &self,
        call: CallHandle,
        values: impl IntoIterator<Item = Value<TensorView<'a>>>,
        outcome: Option<Outcome>,
    ) -> Values {
        if !self.is_open(call) {
            return Values::default();
        }
        let read = |Value { role, slot, data }: Value<TensorView>| {
            let storage = data.storage();
            Value { role, slot, data: data.map_content(|view| self.describe(call, role, view, storage, false)) }
        };
        let values = values.into_iter().filter(|value| self.admits(call, value.role)).map(read).collect();
        if outcome.is_some() {
            self.leave(call);
        }
        values
    }

    pub fn deliver(&self, call: CallHandle, values: Values, outcome: Option<Outcome>) {
        if (outcome.is_some() || !values.is_empty()) && self.is_open(call) {
            self.writer.send(Message::Values(call.id(), values, outcome));
        }
    }

    /// Whether the call began in this step. If not, the dump says that something of it went unseen.
    pub fn is_open(&self, call: CallHandle) -> bool {
        if call.id() < self.first_call {
            self.tell_of_stale_call(call);
        }
        call.id() >= self.first_call
    }

    pub fn admits(&self, call: CallHandle, role: Role) -> bool {
        call.wants(role)
            && (self.config.scope.is_none()
                || role.section() == Section::Call
                || self.calls.lock().selector.admits(call.id(), role.section()))
    }

    fn level_admits(&self, kind: Kind) -> bool {
        match self.config.level {
            Level::Debug => kind == Kind::Saved,
            Level::L0 => kind != Kind::Operator,
            Level::L1 | Level::L2 | Level::Mix => true,
        }
    }

    /// With `is_copy`, the view is not of the storage itself, so its place says nothing of what it holds.
    pub fn describe(
        &self,
        call: CallHandle,
        role: Role,
        view: TensorView,
        storage: u64,
        is_copy: bool,
    ) -> Arc<Content> {
        let view = content::sliced(view, &self.config.slices);
        let saves = call.saves(role) && self.writer.takes_payloads();
        let stored = saves.then(|| stored_form(view.clone(), call.is_operator()));
        let (mode, viewed) = (self.config.summary_mode, if is_copy { 0 } else { storage });
        let mut content = match &stored {
            Some((_, payload)) if viewed == 0 => self.memo.describe_stored(&view, mode, *payload),
            _ => self.memo.describe(&view, mode, viewed, role == Role::Output && call.writes()),
        };
        if let Some((stored, payload)) = stored {
            let mut storing = self.storing.lock();
            let lifetime = storing.lifetime(role, storage);
            storing.sent.send(&self.writer, &stored, payload.digest, lifetime);
            Arc::make_mut(&mut content).payload = Some(payload);
        }
        content
    }

    /// For a cause that may strike every tensor.
    pub fn add_gap_once(&self, why: String) {
        if self.gaps.lock().insert(why.clone()) {
            self.writer.send(Message::Entry(Entry::Gap(why)));
        }
    }

    fn tell_of_stale_call(&self, call: CallHandle) {
        if call.id() != CallId(0) && !std::mem::replace(&mut self.calls.lock().told_of_stale_gradients, true) {
            let what = "results or gradients of calls that began before this step";
            self.writer.send(Message::Entry(Entry::Unseen(what.into())));
        }
    }
}

impl Storing {
    fn lifetime(&mut self, role: Role, storage: u64) -> Lifetime {
        match role {
            Role::Parameter | Role::Buffer => {
                self.parameter_storages.insert(storage);
                Lifetime::Weight
            }
            Role::Input if self.inputs_are_weights => Lifetime::Weight,
            _ if storage == 0 || !self.parameter_storages.contains(&storage) => Lifetime::Step,
            Role::Output => Lifetime::UpdatedWeight,
            _ => Lifetime::Weight,
        }
    }
}
