//! The values whose being bad matters: the loss, the model's result, gradients of weights, and weights.

use tensortap_format::DType;
use tensortap_format::entry::{Kind, Phase, Role};

use super::Badness;
use crate::model::{Trace, ValueIx};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Harm {
    /// The value is itself far outside its place's usual size.
    Spike,
    Loss,
    Output,
    Gradient,
    Weight,
}

/// What a trace holds decides which of its values stand for the harm.
pub struct Harms<'a> {
    trace: &'a Trace,
    pub has_modules: bool,
    has_backward: bool,
    has_parameter_grads: bool,
    has_optimizer: bool,
    last_result: Option<ValueIx>,
}

impl<'a> Harms<'a> {
    pub fn of(trace: &'a Trace) -> Self {
        let is_float_result = |&value: &ValueIx| {
            trace[value].role.is_result() && trace[value].content().is_some_and(|content| content.dtype.is_float())
        };
        Self {
            trace,
            has_modules: trace.calls.iter().any(|call| call.is_boundary()),
            has_backward: trace.value_indices().any(|value| trace.phase_of(value) == Phase::Backward),
            has_parameter_grads: trace.values.iter().any(|value| value.role == Role::ParameterGrad),
            has_optimizer: trace.calls.iter().any(|call| call.kind == Kind::Optimizer),
            last_result: trace.value_indices().rfind(is_float_result),
        }
    }

    /// The harm of a non-finite value, and whether it is undone if a later call reads the value and gives a finite result.
    pub fn of_value(&self, index: ValueIx, badness: Badness) -> Option<(Harm, bool)> {
        let trace = self.trace;
        let (value, call, tensor) = (&trace[index], &trace[trace[index].call], trace[index].tensor()?);
        match (call.kind, value.role, trace.phase_of(index)) {
            (Kind::Optimizer, Role::Output, _) => Some((Harm::Weight, false)),
            (Kind::Optimizer, Role::Input, _) | (_, Role::ParameterGrad, _) => Some((Harm::Gradient, false)),
            (Kind::Saved, ..) if !self.has_modules && badness > Badness::NegativeInf => Some((Harm::Output, false)),
            (_, role, _) if !role.is_result() => self.is_chosen_from(index, badness).then_some((Harm::Output, false)),
            (_, _, Phase::Optimizer) => (!self.has_optimizer).then_some((Harm::Gradient, true)),
            (_, _, Phase::Backward) => (!self.has_parameter_grads).then_some((Harm::Gradient, true)),
            // With a filter, the outermost calls that were kept stand for the model.
            _ if call.parent.is_some_and(|parent| trace[parent].selected) || call.recomputed => None,
            _ if tensor.numbers.content.elements() == 1 && self.is_differentiable(index) => Some((Harm::Loss, true)),
            _ if self.has_backward && !trace.header.filtered => None,
            _ if badness == Badness::NegativeInf && tensor.numbers.content.elements() > 1 => None,
            // A model's later results are caches and the like, with room that is not written yet.
            (Kind::Module | Kind::Function, ..) => {
                let first = trace.values_of(value.call, Role::Output).find(|&other| trace[other].tensor().is_some());
                (first == Some(index)).then_some((Harm::Output, true))
            }
            _ => (!self.has_modules && self.last_result == Some(index)).then_some((Harm::Output, false)),
        }
    }

    /// A dispatch mode sees a result before autograd has marked it.
    fn is_differentiable(&self, index: ValueIx) -> bool {
        let (trace, call) = (self.trace, self.trace[index].call);
        let inputs = trace.values_of(call, Role::Input).filter(|_| trace[call].kind == Kind::Operator);
        inputs.chain([index]).any(|value| trace[value].tensor().is_some_and(|tensor| tensor.requires_grad))
    }

    /// Picking a token from bad logits gives an integer, in which nothing shows.
    fn is_chosen_from(&self, index: ValueIx, badness: Badness) -> bool {
        let (trace, call) = (self.trace, self.trace[index].call);
        let is_index = |value: ValueIx| trace[value].content().is_some_and(|content| content.dtype == DType::I64);
        let is_outside = trace[call].kind == Kind::Operator && trace[call].parent.is_none();
        !self.has_backward
            && badness > Badness::NegativeInf
            && is_outside
            && trace.values_of(call, Role::Output).any(is_index)
    }
}
