//! The values whose being bad matters: the loss, the model's result, gradients of weights, and weights.

use foldhash::HashSet;
use tensortap_format::DType;
use tensortap_format::entry::{Kind, Phase, Role};

use super::Badness;
use crate::model::{CallIx, Trace, ValueIx};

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
    with_backward: HashSet<CallIx>,
}

impl<'a> Harms<'a> {
    pub fn of(trace: &'a Trace) -> Self {
        let is_float_result = |&value: &ValueIx| trace[value].role.is_result() && trace[value].is_float();
        Self {
            trace,
            has_modules: trace.calls.iter().any(|call| call.is_boundary()),
            has_backward: trace.value_indices().any(|value| trace.phase_of(value) == Phase::Backward),
            has_parameter_grads: trace.values.iter().any(|value| value.role == Role::ParameterGrad),
            has_optimizer: trace.calls.iter().any(|call| call.kind == Kind::Optimizer),
            last_result: trace.value_indices().rfind(is_float_result),
            with_backward: (trace.calls.iter().filter_map(|call| call.origin))
                .chain(trace.values.iter().filter(|value| value.role == Role::GradOutput).map(|value| value.call))
                .collect(),
        }
    }

    /// The harm of a non-finite value, and whether it is undone if a later call reads the value and gives a finite result.
    pub fn of_value(&self, index: ValueIx, badness: Badness) -> Option<(Harm, bool)> {
        let trace = self.trace;
        let (value, call, tensor) = (&trace[index], &trace[trace[index].call], trace[index].tensor()?);
        match (call.kind, value.role, trace.phase_of(index)) {
            (Kind::Optimizer, Role::Output, _) => Some((Harm::Weight, false)),
            (Kind::Optimizer, Role::Input, _) | (_, Role::ParameterGrad, _) => Some((Harm::Gradient, false)),
            // Training does not read it, but inference will.
            (_, Role::Buffer, _) if value.slot.starts_with("running_") => Some((Harm::Weight, false)),
            (Kind::Saved, ..) if !self.has_modules && badness > Badness::NegativeInf => Some((Harm::Output, false)),
            (_, role, _) if !role.is_result() => self.is_chosen_from(index, badness).then_some((Harm::Output, false)),
            (_, _, Phase::Optimizer) => (!self.has_optimizer).then_some((Harm::Gradient, true)),
            (_, _, Phase::Backward) => (!self.has_parameter_grads).then_some((Harm::Gradient, true)),
            // With a filter, the outermost calls that were kept stand for the model.
            _ if call.parent.is_some_and(|parent| trace[parent].selected) || call.recomputed => None,
            _ if tensor.numbers.content.elements() == 1 && self.is_the_loss(index) => Some((Harm::Loss, true)),
            // The gradients will tell.
            _ if self.has_backward && !trace.header.filtered && (tensor.requires_grad || !call.is_boundary()) => None,
            _ if badness == Badness::NegativeInf && tensor.numbers.content.elements() > 1 => None,
            // A model's later results are caches and the like, with room that is not written yet.
            (Kind::Module | Kind::Function, ..) => {
                let first = trace.values_of(value.call, Role::Output).find(|&other| trace[other].tensor().is_some());
                (first == Some(index)).then_some((Harm::Output, true))
            }
            _ => (!self.has_modules && self.last_result == Some(index)).then_some((Harm::Output, false)),
        }
    }

    /// A metric that was not detached is differentiable too, but backward does not pass it.
    fn is_the_loss(&self, index: ValueIx) -> bool {
        let (trace, call) = (self.trace, self.trace[index].call);
        // A dispatch mode sees a result before autograd has marked it.
        let inputs = trace.values_of(call, Role::Input).filter(|_| trace[call].kind == Kind::Operator);
        let mut tensors = inputs.chain([index]).filter_map(|value| trace[value].tensor());
        // The backward of a sum runs no operator.
        let is_passed = self.with_backward.contains(&call) || trace[call].name.contains("add");
        tensors.any(|tensor| tensor.requires_grad) && (is_passed || !self.has_backward)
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
