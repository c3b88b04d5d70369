//! The one model of a run that every reader yields, and that everything after the readers works on.

mod combined;
mod derived;
mod flow;
mod likeness;
mod record;
mod spelling;
mod stack;
mod statistics;
mod stored;
mod sweeper;

use std::collections::BTreeMap;
use std::ops::Index;
use std::sync::Arc;

use tensortap_format::entry::{Content, Header, Kind, Outcome, Phase, Role};
use tensortap_format::{DType, RecordName, Section};

pub use flow::Flow;
pub use likeness::{Outline, likeness, outline};
pub use record::Record;
use spelling::Spellings;
pub use stack::{Frame, Stack};
pub use statistics::{magnitude, plain_statistics};
pub use stored::{Stored, StoredFile, try_for_each_chunk};

pub type Text = Arc<str>;

/// A position in [`Trace::calls`], which are in the order in which they began.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallIx(pub u32);

/// A position in [`Trace::values`], which are in the order in which they were seen. So it is also a time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueIx(pub u32);

/// What one process recorded in one step.
#[derive(Default)]
pub struct Trace {
    pub header: Header,
    pub calls: Vec<Call>,
    pub values: Vec<Value>,
    /// The calls that have no parent.
    pub roots: Vec<CallIx>,
    pub facts: BTreeMap<String, String>,
    pub unseen: Vec<String>,
    /// Why the step is incomplete; empty if it is whole.
    pub gaps: Vec<String>,
    /// Whether a file was harmed after it was written.
    pub damaged: bool,
    pub spellings: Spellings,
}

/// See [`tensortap_format::entry::Call`].
#[derive(Default)]
pub struct Call {
    pub kind: Kind,
    pub phase: Phase,
    pub name: Text,
    pub class: Text,
    pub ordinal: u32,
    pub parent: Option<CallIx>,
    pub origin: Option<CallIx>,
    pub stack: Stack,
    pub definition: Stack,
    pub compute: Option<DType>,
    pub recomputed: bool,
    pub selected: bool,
    pub outcome: Option<Outcome>,
    pub began: ValueIx,
    pub children: Vec<CallIx>,
    pub values: Vec<ValueIx>,
}

pub struct Value {
    pub call: CallIx,
    pub role: Role,
    pub slot: Text,
    pub datum: Datum,
}

#[derive(Clone)]
pub enum Datum {
    Tensor(Tensor),
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(Text),
    Unreadable(Text),
}

#[derive(Clone)]
pub struct Tensor {
    /// Shared by all values of a trace that have the same numbers.
    pub numbers: Arc<Numbers>,
    /// 0 if unknown.
    pub storage: u64,
    pub requires_grad: bool,
    pub layout: Text,
}

pub struct Numbers {
    pub content: Content,
    pub stored: Option<Stored>,
}

impl Trace {
    /// The call's parent, if it has one, must have been added before it.
    pub fn add_call(&mut self, mut call: Call) -> CallIx {
        let index = CallIx(self.calls.len() as u32);
        call.began = ValueIx(self.values.len() as u32);
        match call.parent {
            Some(parent) => self.calls[parent.0 as usize].children.push(index),
            None => self.roots.push(index),
        }
        self.calls.push(call);
        index
    }

    pub fn add_value(&mut self, value: Value) {
        self.calls[value.call.0 as usize].values.push(ValueIx(self.values.len() as u32));
        self.values.push(value);
    }

    /// Notes that a file was harmed after it was written, once for each reason.
    pub fn add_damage(&mut self, why: impl ToString) {
        let why = why.to_string();
        self.damaged = true;
        if !self.gaps.contains(&why) {
            self.gaps.push(why);
        }
    }

    pub fn is_msprobes(&self) -> bool {
        self.header.writer_version == "msprobe"
    }

    pub fn call_indices(&self) -> impl DoubleEndedIterator<Item = CallIx> + use<> {
        (0..self.calls.len() as u32).map(CallIx)
    }

    pub fn value_indices(&self) -> impl DoubleEndedIterator<Item = ValueIx> + use<> {
        (0..self.values.len() as u32).map(ValueIx)
    }

    pub fn values_of(&self, call: CallIx, role: Role) -> impl Iterator<Item = ValueIx> {
        self[call].values.iter().copied().filter(move |&value| self[value].role == role)
    }

    /// The first of the call's values with this role and slot.
    pub fn value_at(&self, call: CallIx, role: Role, slot: &str) -> Option<ValueIx> {
        self.values_of(call, role).find(|&value| &*self[value].slot == slot)
    }

    pub fn attribute(&self, call: CallIx, slot: &str) -> Option<&Datum> {
        self.value_at(call, Role::Attribute, slot).map(|value| &self[value].datum)
    }

    /// From the call itself outwards.
    pub fn lineage(&self, call: CallIx) -> impl Iterator<Item = CallIx> {
        std::iter::successors(Some(call), |&call| self[call].parent)
    }

    /// The innermost module that is or holds the call.
    pub fn module_of(&self, call: CallIx) -> Option<CallIx> {
        self.lineage(call).find(|&call| self[call].kind == Kind::Module)
    }

    pub fn module_path(&self, call: CallIx) -> &str {
        self.module_of(call).map_or("", |module| &self[module].name)
    }

    pub fn phase_of(&self, value: ValueIx) -> Phase {
        self[value].role.section().phase(self[self[value].call].phase)
    }

    pub fn record_name(&self, call: CallIx, section: Section) -> String {
        if let Some(name) = self.spellings.record(call, section) {
            return name.into();
        }
        let Call { kind, phase, ordinal, ref name, ref class, .. } = self[call];
        RecordName { kind, phase, name, class, ordinal, section }.to_string()
    }

    /// The name of the record that holds the value.
    pub fn record_name_of(&self, value: ValueIx) -> String {
        self.record_name(self[value].call, self[value].role.section())
    }

    /// A value's name within its record, as msprobe gives it.
    pub fn slot_name(&self, value: ValueIx) -> String {
        let Value { role, slot, .. } = &self[value];
        match role {
            Role::Input | Role::GradOutput => format!("input.{slot}"),
            Role::Output | Role::GradInput => format!("output.{slot}"),
            Role::Parameter => format!("parameters.{slot}"),
            Role::Buffer => format!("buffers.{slot}"),
            Role::Attribute => format!("attributes.{slot}"),
            Role::ParameterGrad => slot.to_string(),
        }
    }

    pub fn value_name(&self, value: ValueIx) -> String {
        if let Some(name) = self.spellings.value(value) {
            return name.into();
        }
        format!("{}.{}", self.record_name_of(value), self.slot_name(value))
    }

    /// A parameter's or buffer's name within the whole model.
    pub fn weight_name(&self, value: ValueIx) -> String {
        match &self[self[value].call] {
            call if call.kind == Kind::Module && !call.name.is_empty() => format!("{}.{}", call.name, self[value].slot),
            _ => self[value].slot.to_string(),
        }
    }
}

impl Index<CallIx> for Trace {
    type Output = Call;

    fn index(&self, call: CallIx) -> &Call {
        &self.calls[call.0 as usize]
    }
}

impl Index<ValueIx> for Trace {
    type Output = Value;

    fn index(&self, value: ValueIx) -> &Value {
        &self.values[value.0 as usize]
    }
}

impl Call {
    /// Whether it has a boundary that encloses other calls and has gradients.
    pub fn is_boundary(&self) -> bool {
        matches!(self.kind, Kind::Module | Kind::Function)
    }
}

impl Value {
    pub fn tensor(&self) -> Option<&Tensor> {
        if let Datum::Tensor(tensor) = &self.datum { Some(tensor) } else { None }
    }

    pub fn content(&self) -> Option<&Content> {
        self.tensor().map(|tensor| &tensor.numbers.content)
    }

    /// Whether it is a tensor of floats.
    pub fn is_float(&self) -> bool {
        self.content().is_some_and(|content| content.dtype.is_float())
    }

    /// `None` if its memory is unknown.
    pub fn storage(&self) -> Option<u64> {
        self.tensor().map(|tensor| tensor.storage).filter(|&storage| storage != 0)
    }
}

impl std::fmt::Display for Datum {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Tensor(tensor) => {
                write!(f, "{} {:?}", tensor.numbers.content.dtype, &tensor.numbers.content.shape[..])
            }
            Self::Bool(value) => f.write_str(if *value { "True" } else { "False" }),
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => write!(f, "{value:?}"),
            Self::Text(text) => f.write_str(text),
            Self::Unreadable(why) => write!(f, "not read: {why}"),
        }
    }
}
