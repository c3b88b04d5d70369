//! The entries of a record log. The order of variants and fields is part of the format.

use serde::{Deserialize, Serialize};

use crate::summary::Summary;
use crate::{DType, Digest, Section, Shape};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number!(Step(u64));
number!(Rank(u32));
number!(
    /// Names an [`Entry::Text`]. 0 is the empty text, and is never defined.
    TextId(u32)
);
number!(
    /// Names an [`Entry::Frame`], and through its callers a whole stack. 0 is no stack.
    FrameId(u32)
);
number!(
    /// Names an [`Entry::Call`]. Ids rise in the order in which calls begin. 0 is no call.
    CallId(u64)
);
number!(
    /// The position of an [`Entry::Content`] among those of its log.
    ContentId(u32)
);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    /// Always first.
    Header(Box<Header>),
    Text(TextId, String),
    Frame(FrameId, Frame),
    Content(Content),
    /// Where the bytes with this digest are. Written after them, so it never points at a hole.
    Payload(Digest, Location),
    Call(Call),
    /// May come long after the call has returned, as gradients do.
    Values(CallId, Vec<Value<ContentId>>),
    Return(CallId, Outcome),
    /// Something about the run that bears on its numbers, by name.
    Fact(String, String),
    /// A part of the program that ran out of sight.
    Unseen(String),
    /// Data that should be here and is not. The step is incomplete.
    Gap(String),
    /// The step was ended. A log without this was cut short.
    End,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Header {
    pub step: Step,
    pub rank: Rank,
    /// 0 if unknown.
    pub world_size: u32,
    pub host: String,
    pub pid: u32,
    /// When the session was opened, in nanoseconds since 1970. With the host and pid, it names the session.
    pub opened_at: u64,
    pub level: String,
    pub task: String,
    /// Whether the config left out some calls.
    pub filtered: bool,
    pub writer_version: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    pub caller: FrameId,
    pub file: TextId,
    pub line: u32,
    pub function: TextId,
    pub code: TextId,
    /// Part of the framework, not of the model: passed over when a source line is named.
    pub internal: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Content {
    pub dtype: DType,
    pub shape: Shape,
    pub summary: Summary,
    pub checksum: Option<Checksum>,
    pub payload: Option<Payload>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Payload {
    pub digest: Digest,
    /// The stored bytes have the last two axes swapped, so that a matrix and its transpose share them.
    pub transposed: bool,
}

impl Content {
    pub fn elements(&self) -> u64 {
        self.shape.iter().fold(1, |count, &length| count.saturating_mul(length))
    }
}

/// What msprobe's summary modes `md5` and `xor` give.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Checksum {
    Crc32(u32),
    Xor(u64),
}

impl std::fmt::Display for Checksum {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Crc32(sum) => write!(f, "{sum:08x}"),
            Self::Xor(sum) => write!(f, "{sum:#018x}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    pub segment: crate::layout::SegmentId,
    /// From the start of the unpacked file.
    pub offset: u64,
    pub length: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub id: CallId,
    /// The enclosing call. For a backward operator, the one that enclosed its forward.
    pub parent: CallId,
    /// For a backward operator, its forward.
    pub origin: CallId,
    pub kind: Kind,
    pub phase: Phase,
    /// A module's path, or the name of anything else.
    pub name: TextId,
    pub class: TextId,
    /// Counts from 0 for each name, phase and step.
    pub ordinal: u32,
    /// Where it was called from.
    pub stack: FrameId,
    /// Where its code is.
    pub definition: FrameId,
    /// The type that it may compute in whatever the types of its tensors, as under autocast.
    pub compute: Option<DType>,
    /// A forward that runs again during backward.
    pub recomputed: bool,
    /// False if the config left it out, and it is here only to keep the hierarchy whole.
    pub selected: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    #[default]
    Module,
    /// A function recorded at its boundary, as a module is.
    Function,
    Operator,
    Collective,
    Optimizer,
    /// A value that the program saved by name.
    Saved,
}

impl Kind {
    pub const ALL: [Self; 6] =
        [Self::Module, Self::Function, Self::Operator, Self::Collective, Self::Optimizer, Self::Saved];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Forward,
    Backward,
    Optimizer,
}

impl Phase {
    pub const ALL: [Self; 3] = [Self::Forward, Self::Backward, Self::Optimizer];

    pub fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::Backward => "backward",
            Self::Optimizer => "optimizer",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Returned,
    Raised,
}

/// What a value is to its call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Input,
    Parameter,
    Buffer,
    Output,
    /// The gradient of an output, which enters the call's backward.
    GradOutput,
    /// This call's own share of the gradient of an input.
    GradInput,
    /// A parameter's gradient, after accumulation.
    ParameterGrad,
    /// Describes the call, as the members of a process group do.
    Attribute,
}

impl Role {
    pub const ALL: [Self; 8] = [
        Self::Input,
        Self::Parameter,
        Self::Buffer,
        Self::Output,
        Self::GradOutput,
        Self::GradInput,
        Self::ParameterGrad,
        Self::Attribute,
    ];

    pub fn section(self) -> Section {
        match self {
            Self::GradOutput | Self::GradInput => Section::Backward,
            Self::ParameterGrad => Section::ParameterGrads,
            _ => Section::Call,
        }
    }

    /// Whether the call made the value, rather than was given it.
    pub fn is_result(self) -> bool {
        matches!(self, Self::Output | Self::GradInput | Self::ParameterGrad)
    }
}

/// `C` stands for a tensor's [`Content`]: the thing itself in memory, its id on disk.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Value<C> {
    pub role: Role,
    /// A position, keyword or parameter name, with `.` before each level of nesting.
    pub slot: TextId,
    pub data: Data<C>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Data<C> {
    Tensor(C, TensorTraits),
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(TextId),
    /// A tensor whose numbers could not be read, and why.
    Unreadable(TextId),
}

impl<C> Data<C> {
    /// A tensor's storage number, and otherwise 0.
    pub fn storage(&self) -> u64 {
        if let Self::Tensor(_, traits) = self { traits.storage } else { 0 }
    }

    pub fn map_content<D>(self, convert: impl FnOnce(C) -> D) -> Data<D> {
        match self {
            Self::Tensor(content, traits) => Data::Tensor(convert(content), traits),
            Self::Bool(value) => Data::Bool(value),
            Self::Int(value) => Data::Int(value),
            Self::Float(value) => Data::Float(value),
            Self::Text(text) => Data::Text(text),
            Self::Unreadable(why) => Data::Unreadable(why),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TensorTraits {
    /// Names the allocation, and is never reused within a session. 0 if unknown.
    pub storage: u64,
    pub requires_grad: bool,
    /// How the numbers relate to the program's tensor, if they are not simply it: a shard's placements, say.
    pub layout: TextId,
}
