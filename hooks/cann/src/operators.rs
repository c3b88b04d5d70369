//! Putting an operator together from what CANN hands over: its inputs under one label, and later its outputs.

use std::sync::Arc;
use std::thread::ThreadId;

use tensortap_capture::device::{DeviceError, Located, Source};
use tensortap_capture::{CallHandle, CallSpec, Session};
use tensortap_format::entry::{Kind, Role};

use crate::plans::Views;

/// The layout of a tensor whose view is unknown.
const RAW: &str = "raw storage";
const UNSEEN_VIEWS: &str =
    "the views of some CANN tensors: those marked \"raw storage\" may be flat, and hold bytes that are not theirs";

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// One aclnn call, of any number of kernels.
    Aclnn,
    /// An operator of one kernel that was built without the aclnn framework, as custom ones are.
    StandAlone,
    /// Someone else's, with inputs and outputs together.
    Whole,
}

/// What the two names on one of CANN's handovers say.
#[derive(Clone, Copy)]
pub struct Label<'a> {
    pub style: Style,
    pub name: &'a str,
    /// The same for an operator's inputs and its outputs.
    pub key: &'a str,
}

impl<'a> Label<'a> {
    /// `None` for the kernels inside an aclnn call.
    pub fn parse(first: &'a str, second: &'a str) -> Option<Self> {
        let (style, name, key) = match second.strip_prefix("_L0") {
            Some(name) => (Style::StandAlone, name, second),
            None if first.ends_with("_L2") => (Style::Aclnn, second, first),
            None if second.ends_with("_L2") => (Style::Aclnn, first, second),
            None if first.ends_with("_L0") || second.ends_with("_L0") => return None,
            None => (Style::Whole, first, first),
        };
        Some(Self { style, name, key })
    }
}

pub struct Operator {
    serial: u64,
    key: String,
    thread: Option<ThreadId>,
    call: CallHandle,
    pub views: Views,
}

/// Those that have had their inputs and wait for their outputs.
#[derive(Default)]
pub struct Operators {
    running: Vec<Operator>,
    begun: u64,
    told_of_raw: bool,
}

/// The tensors of one handover.
pub trait Tensors {
    fn roles(&self) -> impl Iterator<Item = Option<Role>>;

    /// Called once, when an operator begins.
    fn views(&mut self) -> Views {
        Views::default()
    }

    /// The `index`th tensor, which is the `position`th of its role.
    fn source(&self, index: usize, position: usize, views: &Views) -> Result<Source<'_>, DeviceError>;
}

impl Operators {
    pub fn begun(&self) -> u64 {
        self.begun
    }

    /// How many of the first `mark` have not ended.
    pub fn running(&self, mark: u64) -> usize {
        self.running.iter().filter(|operator| operator.serial <= mark).count()
    }

    /// Their outputs would come too late for this step. Says whether any was being recorded.
    pub fn end_step(&mut self) -> bool {
        self.told_of_raw = false;
        let calls: Vec<_> = self.running.drain(..).map(|operator| operator.call).collect();
        calls.iter().any(|call| call.wants_any())
    }

    /// `thread` is `None` where an operator's two halves may come on different ones.
    pub fn hand_over(
        &mut self,
        session: &Arc<Session>,
        label: Label,
        thread: Option<ThreadId>,
        mut tensors: impl Tensors,
    ) {
        let has = |role| tensors.roles().any(|other| other == Some(role));
        let (has_inputs, has_outputs) = (has(Role::Input), has(Role::Output));
        let begun = self.running.iter().position(|operator| operator.key == label.key && operator.thread == thread);
        let begun = begun.filter(|_| !has_inputs).map(|index| self.running.remove(index));
        let ends = begun.is_some() || has_outputs || label.style == Style::Whole;
        let operator = begun.unwrap_or_else(|| {
            self.begun += 1;
            let name = session.symbols().map(|symbols| symbols.intern(&format!("Cann.{}", label.name)));
            let spec = CallSpec { kind: Kind::Operator, name: name.unwrap_or_default(), ..CallSpec::default() };
            let call = session.begin_in_order(spec);
            Operator { serial: self.begun, key: label.key.into(), thread, call, views: tensors.views() }
        });
        for role in [Role::Input, Role::Output].into_iter().filter(|&role| operator.call.wants(role)) {
            let indices = tensors.roles().enumerate().filter(|(_, other)| *other == Some(role));
            for (position, (index, _)) in indices.enumerate() {
                let slot = position.to_string();
                let recorded = tensors.source(index, position, &operator.views).and_then(|source| {
                    if source.layout().starts_with(RAW) && !std::mem::replace(&mut self.told_of_raw, true) {
                        session.add_unseen(UNSEEN_VIEWS);
                    }
                    session.record_in_order(operator.call, role, &slot, source)
                });
                recorded.unwrap_or_else(|why| session.record_loss_in_order(operator.call, role, &slot, why));
            }
        }
        if ends { session.end_in_order(operator.call) } else { self.running.push(operator) }
    }
}

pub fn raw(mut tensor: Located) -> Located {
    tensor.layout = if tensor.layout.is_empty() { RAW.into() } else { format!("{RAW}, {}", tensor.layout) };
    tensor
}
