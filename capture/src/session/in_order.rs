//! Recording for hooks that meet device tensors. While copies are under way, all else queues behind them, so the
//! log has the order in which the program made its calls. The filters still decide at once.

use std::sync::Arc;

use tensortap_format::TensorView;
use tensortap_format::entry::{Data, Outcome, Role, TensorTraits, Value};

use super::Session;
use crate::device::{DeviceError, Memory, Source, backlog};
use crate::{CallHandle, CallSpec};

impl Session {
    pub fn begin_in_order(self: &Arc<Self>, spec: CallSpec) -> CallHandle {
        if backlog::busy().is_none() || !self.is_recording() {
            return self.begin(spec);
        }
        let (handle, call) = self.in_step(|step| step.select(spec));
        call.inspect(|&call| self.in_order(move |session| session.in_step(|step| step.announce(call))));
        handle
    }

    pub fn end_in_order(self: &Arc<Self>, call: CallHandle) {
        self.in_step(|step| step.leave(call));
        self.in_order(move |session| session.record(call, [], Some(Outcome::Returned)));
    }

    /// As [`record`](Self::record). The tensors are read at once, and only the entry waits its turn.
    pub fn record_host_in_order<'a>(
        self: &Arc<Self>,
        call: CallHandle,
        values: impl IntoIterator<Item = Value<TensorView<'a>>>,
        outcome: Option<Outcome>,
    ) {
        if backlog::busy().is_none() {
            return self.record(call, values, outcome);
        }
        let values = self.in_step(|step| step.read(call, values, outcome));
        self.in_order(move |session| session.in_step(|step| step.deliver(call, values, outcome)));
    }

    /// The tensor may be changed or freed once this returns; on a device, by what comes later on its stream.
    pub fn record_in_order(
        self: &Arc<Self>,
        call: CallHandle,
        role: Role,
        slot: &str,
        source: Source,
    ) -> Result<(), DeviceError> {
        let Some(symbols) = self.symbols().filter(|_| call.wants(role)) else { return Ok(()) };
        let Source { tensor, memory } = source;
        let traits = TensorTraits { layout: symbols.intern(&tensor.layout), ..TensorTraits::default() };
        let slot = symbols.intern(slot);
        let value = move |view| [Value { role, slot, data: Data::Tensor(view, traits) }];
        let memory = match memory {
            Memory::Host(bytes) => {
                return tensor.view(bytes).map(|view| self.record_host_in_order(call, value(view), None));
            }
            Memory::Device(memory) => memory,
        };
        let session = self.clone();
        let read = move |bytes: Result<&[u8], DeviceError>| {
            let view = bytes.and_then(|bytes| tensor.view(bytes));
            let data = view.map_or_else(|error| session.lost(&error), |view| Data::Tensor(view, traits));
            session.record(call, [Value { role, slot, data }], None);
        };
        backlog::start(&self.config())?.copy(memory, Box::new(read))
    }

    /// Lists a tensor that could not be read, and marks the step as incomplete.
    pub fn record_loss_in_order(self: &Arc<Self>, call: CallHandle, role: Role, slot: &str, why: DeviceError) {
        let Some(slot) = self.symbols().map(|symbols| symbols.intern(slot)) else { return };
        let data = self.lost::<TensorView>(&why);
        self.in_order(move |session| session.record(call, [Value { role, slot, data }], None));
    }

    /// Waits for the copies that are under way, so that they land in the step that made them.
    pub(super) fn settle(&self) {
        if backlog::busy().is_some()
            && self.in_step(|_| true)
            && let Err(error) = backlog::settle()
        {
            self.tell_of_loss(&error);
        }
    }

    pub(super) fn tell_of_loss(&self, why: &DeviceError) {
        self.in_step(|step| step.add_gap_once(format!("tensors were not read: {why}")));
    }

    pub(super) fn lost<C>(&self, why: &DeviceError) -> Data<C> {
        self.tell_of_loss(why);
        Data::Unreadable(self.symbols.intern(&why.to_string()))
    }

    pub(super) fn in_order(self: &Arc<Self>, work: impl FnOnce(&Session) + Send + 'static) {
        match backlog::busy() {
            Some(backlog) => {
                let session = self.clone();
                if let Err(why) = backlog.then(move || work(&session)) {
                    self.tell_of_loss(&why);
                }
            }
            None => work(self),
        }
    }
}
