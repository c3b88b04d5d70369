//! One run as pieces: for each place in the whole model, what each rank and pass recorded there.

use std::sync::Arc;

use indexmap::IndexMap;
use tensortap_format::Section;
use tensortap_format::entry::{Kind, Rank, Role};

use super::Token;
use crate::model::{CallIx, Datum, Numbers, Tensor, Text};

/// Equal for calls of the two runs that stand for each other.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct CallKey {
    pub kind: Kind,
    pub path: Text,
    pub pass: u32,
    /// How often the pass had called it before.
    pub repeat: u32,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Site {
    pub call: CallKey,
    pub role: Role,
    pub slot: Text,
}

#[derive(Clone)]
pub struct Node {
    /// As its own run names it.
    pub name: Text,
    pub class: Text,
    pub parent: Option<CallKey>,
    pub is_leaf: bool,
    /// A position among the side's traces, and the call there.
    pub source: (usize, CallIx),
}

#[derive(Clone)]
pub struct Piece {
    pub rank: Rank,
    /// Ranks with the same number were given the same data.
    pub batch: usize,
    /// Tells apart the ranks of one stage and batch.
    pub lane: usize,
    pub pass: u32,
    pub datum: Datum,
    /// How many reducing collectives the rank had begun.
    pub reductions: usize,
    /// Whether a later collective may have reduced it.
    pub is_reduced: bool,
    /// Whether placements have made it the whole tensor.
    pub is_whole: bool,
}

#[derive(Clone)]
pub struct Entry {
    /// The slot, as its own run names it.
    pub label: Text,
    pub stage: usize,
    /// Sorts the entries into the order in which one process would have made them.
    pub order: (u8, i64, u32),
    pub pieces: Vec<Piece>,
    pub tokens: Option<Arc<[Token]>>,
    pub replicas_differ: bool,
    pub unreduced: Option<Site>,
}

#[derive(Default)]
pub struct Table {
    pub calls: IndexMap<CallKey, Node>,
    pub entries: IndexMap<Site, Entry>,
    pub is_megatrons: bool,
}

impl Site {
    pub fn is_update(&self) -> bool {
        self.call.kind == Kind::Optimizer
    }

    pub fn is_backward(&self) -> bool {
        self.role.section() != Section::Call
    }

    /// Whether it is made anew for each token or sample.
    pub fn is_activation(&self) -> bool {
        !self.is_update() && matches!(self.role, Role::Input | Role::Output | Role::GradOutput | Role::GradInput)
    }

    pub fn weight_name(&self) -> String {
        super::names::child(&self.call.path, &self.slot)
    }
}

impl Piece {
    pub fn numbers(&self) -> Option<&Arc<Numbers>> {
        if let Datum::Tensor(tensor) = &self.datum { Some(&tensor.numbers) } else { None }
    }

    pub fn with(&self, numbers: impl Into<Arc<Numbers>>) -> Self {
        let requires_grad = matches!(&self.datum, Datum::Tensor(tensor) if tensor.requires_grad);
        let tensor = Tensor { numbers: numbers.into(), storage: 0, requires_grad, layout: Text::default() };
        Self { datum: Datum::Tensor(tensor), ..self.clone() }
    }
}

impl Entry {
    pub fn first(&self) -> Option<&Arc<Numbers>> {
        self.pieces.first()?.numbers()
    }

    /// `None` unless every piece is a tensor.
    pub fn tensors(&self) -> Option<Vec<Arc<Numbers>>> {
        self.pieces.iter().map(|piece| piece.numbers().cloned()).collect()
    }

    pub fn is_float(&self) -> bool {
        self.first().is_some_and(|numbers| numbers.content.dtype.is_float())
    }
}

impl Table {
    /// For messages and for the user's patterns.
    pub fn name(&self, site: &Site) -> String {
        let role = match site.role {
            Role::Input if site.is_update() => "gradient",
            Role::Output if site.is_update() => "updated",
            Role::Input => "input",
            Role::Parameter => "parameters",
            Role::Buffer => "buffers",
            Role::Output => "output",
            Role::GradOutput => "grad_output",
            Role::GradInput => "grad_input",
            Role::ParameterGrad => "parameters_grad",
            Role::Attribute => "attributes",
        };
        let label = self.entries.get(site).map_or(&site.slot, |entry| &entry.label);
        super::names::child(&self.calls[&site.call].name, &format!("{role}.{label}"))
    }

    /// A parameter of the first call of a module.
    pub fn parameter(&self, path: &str, slot: &str) -> Option<&Arc<Numbers>> {
        self.value(path, Role::Parameter, slot)
    }

    pub fn value(&self, path: &str, role: Role, slot: &str) -> Option<&Arc<Numbers>> {
        let call = CallKey { kind: Kind::Module, path: path.into(), pass: 0, repeat: 0 };
        self.entries.get(&Site { call, role, slot: slot.into() })?.first()
    }

    pub fn has_gradients(&self) -> bool {
        self.entries.keys().any(Site::is_backward)
    }
}
