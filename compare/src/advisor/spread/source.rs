//! A bad value that no earlier one in its rank's step explains, and what became of it there.

use tensortap_format::entry::{Kind, Phase, Role};

use super::{Badness, Harm};
use crate::advisor::place::hashed;
use crate::advisor::sizes::Excess;
use crate::model::{Trace, ValueIx, magnitude};

/// The values before a source that stand for what it was made from.
const NEIGHBOURS: u32 = 8;
const NEAR_F16S_END: f64 = 1024.0;

/// How a bad value came to be in a rank's step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Entrance {
    /// A call gave it for sound arguments.
    Computed,
    /// A call was given it, and no record shows it being made.
    Appeared,
    Weight,
    Received,
    Mask,
    /// Memory that was about to be overwritten.
    Unwritten,
}

#[derive(Clone)]
pub struct Source {
    pub value: ValueIx,
    pub entrance: Entrance,
    pub badness: Badness,
    pub phase: Phase,
    /// Equal for the sources that the same code makes in other ranks and steps.
    pub code: u64,
    /// Equal for those of the same operator, or class of module, anywhere.
    pub family: u64,
    pub excess: Option<Excess>,
    /// The mask that it was computed from, or the forward value that only its backward let out.
    pub preceded_by: Option<ValueIx>,
    pub first_inf: Option<ValueIx>,
    pub first_nan: Option<ValueIx>,
    /// Where it first shows at the boundary of a module.
    pub first_seen: Option<(ValueIx, Role)>,
    pub first_gradient: Option<ValueIx>,
    /// The first of each kind, in the order of time.
    pub harms: Vec<(Harm, ValueIx)>,
    /// Modules that it passes on the way to the first harm.
    pub path: Vec<ValueIx>,
    /// Another source whose values its own ran into.
    pub joins: Option<u32>,
    /// An argument of an operator that nothing is known to have written.
    pub may_be_garbage: bool,
    /// Some call read one of its values and gave a finite result.
    pub was_absorbed: bool,
    /// Whether the finite numbers in it and just before it are large enough for fp16 to have overflowed.
    pub is_near_f16s_end: bool,
}

impl Source {
    pub fn new(trace: &Trace, value: ValueIx, entrance: Entrance, badness: Badness) -> Self {
        let (call, phase) = (&trace[trace[value].call], trace.phase_of(value));
        let weight = (entrance == Entrance::Weight).then_some(&trace[value].slot);
        // Outside any module, only its line tells one operator from another of its name.
        let line = call.stack.source().map(|frame| frame.line);
        Self {
            value,
            entrance,
            badness,
            phase,
            code: hashed((trace.module_path(trace[value].call), &call.name, line, phase, entrance, weight)),
            family: hashed((if call.is_boundary() { &call.class } else { &call.name }, phase, entrance)),
            excess: None,
            preceded_by: None,
            first_inf: None,
            first_nan: None,
            first_seen: None,
            first_gradient: None,
            harms: Vec::new(),
            path: Vec::new(),
            joins: None,
            was_absorbed: false,
            is_near_f16s_end: (value.0.saturating_sub(NEIGHBOURS)..=value.0)
                .filter_map(|near| trace[ValueIx(near)].content().filter(|content| content.dtype.is_float()))
                .any(|content| magnitude(&content.summary) > NEAR_F16S_END),
            may_be_garbage: entrance == Entrance::Appeared && call.kind == Kind::Operator && phase == Phase::Forward,
        }
    }

    /// Is told of each of its values, in the order of time.
    pub fn note(&mut self, trace: &Trace, value: ValueIx, badness: Badness) {
        match badness {
            Badness::NaN => _ = self.first_nan.get_or_insert(value),
            Badness::Inf | Badness::NegativeInf if self.first_nan.is_none() => _ = self.first_inf.get_or_insert(value),
            _ => {}
        }
        if trace[trace[value].call].is_boundary() {
            self.first_seen.get_or_insert((value, trace[value].role));
        }
        if trace.phase_of(value) == Phase::Backward && trace[value].role.is_result() {
            self.first_gradient.get_or_insert(value);
        }
    }

    /// If the forward hid it within its module, as `where` does, the fault is that the backward lets it out.
    pub fn move_to_backward_if_hidden(&mut self) {
        let harms_forward = self.harms.iter().any(|&(harm, _)| matches!(harm, Harm::Loss | Harm::Output));
        let is_hidden = |&gradient: &ValueIx| self.first_seen.is_none_or(|(seen, _)| seen > gradient) && !harms_forward;
        let is_computed_in_forward = self.entrance == Entrance::Computed && self.phase == Phase::Forward;
        if let Some(gradient) = self.first_gradient.filter(|gradient| is_computed_in_forward && is_hidden(gradient)) {
            (self.preceded_by, self.value, self.phase) = (Some(self.value), gradient, Phase::Backward);
        }
    }
}
