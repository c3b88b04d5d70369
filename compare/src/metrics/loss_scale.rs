//! Training in fp16 multiplies the loss, and so every gradient, by a large power of two.

use tensortap_format::DType;
use tensortap_format::entry::{Phase, Role};

use crate::align::{Alignment, GOLDEN, TARGET};
use crate::model::Trace;

/// Smaller factors come from counting micro-batches or ranks, where a difference is a fault.
const LEAST_SCALE: f64 = 128.0;

/// The target's loss scale over the golden run's, told from the first gradient of both.
pub fn find(traces: [&Trace; 2], alignment: &Alignment) -> f64 {
    let target = traces[TARGET];
    let first = target.value_indices().filter(|&value| target[value].role == Role::GradOutput).find_map(|value| {
        let golden = &traces[GOLDEN][alignment.values.of(TARGET, value)?];
        Some(target[value].content()?.summary.norm / golden.content()?.summary.norm)
    });
    let Some(exponent) = first.map(f64::log2).filter(|exponent| (exponent - exponent.round()).abs() < 0.1) else {
        return 1.0;
    };
    let larger_side = if exponent > 0.0 { TARGET } else { GOLDEN };
    if exponent.round().abs().exp2() >= LEAST_SCALE && uses_f16(traces[larger_side]) {
        exponent.round().exp2()
    } else {
        1.0
    }
}

/// Whether a run scales its loss, by its scaler's record or else by its first gradient.
pub fn is_used(trace: &Trace) -> bool {
    trace.facts.contains_key("loss_scaler") || (first_gradient(trace) >= LEAST_SCALE && uses_f16(trace))
}

/// The gradient of the loss, which is the loss scale if there is one. 1 if it was not recorded.
pub fn first_gradient(trace: &Trace) -> f64 {
    let gradients = trace.value_indices().filter(|&value| trace.phase_of(value) == Phase::Backward);
    let contents =
        gradients.filter(|&value| trace[value].role != Role::Input).filter_map(|value| trace[value].content());
    let scalars = contents.take_while(|content| content.elements() == 1).filter(|content| content.dtype.is_float());
    scalars.map(|content| content.summary.max.abs()).filter(|&size| size > 0.0).take(2).fold(1.0, f64::max)
}

pub fn uses_f16(trace: &Trace) -> bool {
    trace.values.iter().any(|value| value.content().is_some_and(|content| content.dtype == DType::F16))
}
