//! Training in fp16 multiplies the loss, and so every gradient, by a large power of two.

use tensortap_format::DType;
use tensortap_format::entry::Role;

use crate::align::{Alignment, GOLDEN, TARGET};
use crate::model::Trace;

/// Smaller factors come from counting micro-batches or ranks, where a difference is a fault.
const LEAST_EXPONENT: f64 = 7.0;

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
    if exponent.round().abs() >= LEAST_EXPONENT && uses_f16(traces[larger_side]) {
        exponent.round().exp2()
    } else {
        1.0
    }
}

fn uses_f16(trace: &Trace) -> bool {
    trace.values.iter().any(|value| value.content().is_some_and(|content| content.dtype == DType::F16))
}
