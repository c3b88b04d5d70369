//! One device's executions, rebuilt from the paths of its tensors.
//!
//! ATB never says that an operation begins or ends. But within one execution of a top-level operation, what it
//! hands over comes in a fixed order, so anything that is not later than the last thing begins another.

use std::sync::Arc;

use foldhash::HashMap;
use tensortap_capture::config::Config;
use tensortap_capture::{CallHandle, CallSpec, Session, Symbols};
use tensortap_format::TensorView;
use tensortap_format::entry::{Data, Kind, Outcome, Role, Step, Value};

use crate::path::{Folder, Operation, Phase, Slot};
use crate::selection::Selection;
use crate::settings::Settings;
use crate::tensor::HostTensor;

/// Some programs create operations without end.
const MAX_TOP_LEVEL: usize = 4096;
/// ATB allows an operation no more.
const MAX_TENSORS: u64 = 256;
const NOT_COPIED: &str = "ATB did not copy it from the device";

pub struct Executions {
    session: Arc<Session>,
    config: Arc<Config>,
    /// By top-level id, since several threads may each be executing one.
    latest: HashMap<u64, Execution>,
}

#[derive(Default)]
struct Execution {
    token: u64,
    /// From the top-level operation down to where the last thing came from.
    calls: Vec<Call>,
    last: Vec<Event>,
}

struct Call {
    handle: CallHandle,
    has_run: bool,
    has_returned: bool,
}

/// In the order in which they happen to an operation.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Before { is_output: bool, index: u64 },
    Child(u64),
    After { is_output: bool, index: u64 },
    Parameters,
}

impl Executions {
    pub fn new(session: Arc<Session>, settings: &Settings) -> Self {
        Self { session, config: settings.config.clone(), latest: HashMap::default() }
    }

    pub fn add_tensor(&mut self, settings: &Settings, folder: Folder, slot: Slot, tensor: &HostTensor) {
        let Slot { phase, is_output, index } = slot;
        let event = |index| match phase {
            Phase::Before => Event::Before { is_output, index },
            Phase::After => Event::After { is_output, index },
        };
        let (session, selection) = (self.session.clone(), &settings.selection);
        let (call, previous) = self.reach(settings, folder, event(index));
        if let Some(symbols) = session.symbols().filter(|_| selection.wants_tensor(phase, is_output)) {
            // ATB passes over a tensor that it fails to copy.
            let skipped = (0..index.min(MAX_TENSORS)).rev().take_while(|&index| previous < Some(event(index)));
            let lost = |index| value(Slot { index, ..slot }, Data::Unreadable(symbols.intern(NOT_COPIED)), symbols);
            let data = if selection.wants_bytes() {
                tensor.data(symbols)
            } else {
                tensor.without_numbers("only its description was asked for", symbols)
            };
            session.record(call.handle, skipped.map(lost).chain([value(slot, data, symbols)]), None);
        }
        call.has_run |= phase == Phase::After;
        if call.has_run && is_output {
            call.finish(&session);
        }
    }

    pub fn add_parameters(&mut self, settings: &Settings, folder: Folder, json: &str) {
        let session = self.session.clone();
        let (call, _) = self.reach(settings, folder, Event::Parameters);
        let parameters = session.symbols().map(|symbols| Value {
            role: Role::Attribute,
            slot: symbols.intern("param"),
            data: Data::Text(symbols.intern(json)),
        });
        session.record(call.handle, parameters, None);
        call.finish(&session);
    }

    /// Goes to the call in `folder`, ending and beginning calls on the way. Also gives that call's previous event.
    fn reach(&mut self, settings: &Settings, folder: Folder, event: Event) -> (&mut Call, Option<Event>) {
        if !Arc::ptr_eq(&self.config, &settings.config) {
            self.config = settings.config.clone();
            self.session.set_config(self.config.clone());
        }
        if self.latest.len() >= MAX_TOP_LEVEL {
            self.latest.retain(|_, execution| execution.calls.iter().any(|call| !call.has_returned));
        }
        let mut ids = folder.operation.ids();
        let execution = self.latest.entry(ids.next().unwrap_or(0)).or_default();
        let now: Vec<_> = ids.map(Event::Child).chain([event]).collect();
        let goes_on = execution.token == folder.token && now > execution.last;
        let shared = now.iter().zip(&execution.last).take_while(|(now, last)| now == last).count();
        let kept = if goes_on { execution.calls.len().min(shared + 1) } else { 0 };

        // A call that ATB never came back to stays without an end, which marks its token as incomplete.
        for mut call in execution.calls.drain(kept..).rev().filter(|call| call.has_run && !call.has_returned) {
            self.session.go_to(Step(execution.token));
            call.finish(&self.session);
        }
        self.session.go_to(Step(folder.token));
        for (depth, operation) in folder.operation.lineage().enumerate().skip(kept) {
            let parent = execution.calls.last().map(|call| call.handle).unwrap_or_default();
            let is_wanted = depth + 1 == now.len() || settings.selection.wants_operation(operation);
            execution.calls.push(Call::begin(&self.session, operation, parent, is_wanted, &settings.selection));
        }
        let previous = execution.last.get(now.len() - 1).copied().filter(|_| kept == now.len());
        (execution.token, execution.last) = (folder.token, now);
        (execution.calls.last_mut().expect("a path has a level"), previous)
    }
}

impl Call {
    fn begin(
        session: &Session,
        operation: Operation,
        parent: CallHandle,
        is_wanted: bool,
        selection: &Selection,
    ) -> Self {
        let intern = |text| session.symbols().map(|symbols| symbols.intern(&String::from_utf8_lossy(text)));
        let spec = CallSpec {
            kind: if operation.is_kernel() { Kind::Operator } else { Kind::Module },
            name: intern(operation.0).unwrap_or_default(),
            class: intern(operation.class()).unwrap_or_default(),
            parent,
            left_out: !is_wanted,
            ..CallSpec::default()
        };
        let mut call = Self { handle: session.begin(spec), has_run: false, has_returned: false };
        // Nothing will tell when such a call is over.
        if !is_wanted || !selection.wants_after() {
            call.finish(session);
        }
        call
    }

    fn finish(&mut self, session: &Session) {
        if !std::mem::replace(&mut self.has_returned, true) {
            session.record(self.handle, [], Some(Outcome::Returned));
        }
    }
}

fn value<'a>(slot: Slot, data: Data<TensorView<'a>>, symbols: &Symbols) -> Value<TensorView<'a>> {
    let unusual_phase = match (slot.phase, slot.is_output) {
        (Phase::Before, true) => "before.",
        (Phase::After, false) => "after.",
        _ => "",
    };
    let role = if slot.is_output { Role::Output } else { Role::Input };
    Value { role, slot: symbols.intern(&format!("{unusual_phase}{}", slot.index)), data }
}
