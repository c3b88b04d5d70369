//! The model of rounding: how large a relative error a healthy pair of runs may show at a place.

use tensortap_format::DType;
use tensortap_format::entry::{Content, Role};

use super::quantised;
use crate::align::{GOLDEN, TARGET};
use crate::metrics::{Evidence, Measured};
use crate::model::{CallIx, Trace, ValueIx};

/// A sketch is summed in f32, and cannot see less than this.
const SKETCH_FLOOR: f64 = 2e-7;
/// TF32 and HF32 keep as many bits as f16.
const SHORT_FLOAT32_ROUNDOFF: f64 = 1.0 / 2048.0;

/// How far the error may rise in one move, from a level that is known to be harmless.
///
/// The factor grows as the level falls. Near bf16's round-off a fault is only a few times the noise.
/// Near f32's there is room to spare, and kernels that sum in another order differ by much more than one rounding.
pub fn tolerance(level: f64) -> f64 {
    1.6 * level.powf(0.8).max(level)
}

/// What may differ at a place where a run that is known to be good showed the relative error `known`.
pub fn measured_tolerance(known: f64) -> f64 {
    2.2 * known
}

/// The relative error of rounding this tensor once. It is larger where the numbers are subnormal.
fn roundoff_of(content: &Content, scale_of_numbers: f64) -> f64 {
    content.dtype.float_limits().map_or(0.0, |limits| {
        let typical = scale_of_numbers / (content.elements() as f64).sqrt();
        (limits.unit_roundoff * (limits.smallest_normal / typical).max(1.0)).min(1.0)
    })
}

/// The round-off of storing a value, on the coarser side.
pub fn storage_roundoff(measured: &Measured, value: ValueIx) -> f64 {
    let contents =
        [measured.target()[value].content(), measured.golden_value(value).and_then(|golden| golden.content())];
    let norm = contents.iter().flatten().map(|content| content.summary.norm).fold(0.0, f64::max);
    let scale_for = |content: &Content| {
        if content.summary.norm > 0.0 {
            content.summary.norm
        } else if norm > 0.0 {
            norm
        } else {
            f64::INFINITY
        }
    };
    let roundoff =
        contents.into_iter().flatten().map(|content| roundoff_of(content, scale_for(content))).fold(0.0, f64::max);
    let is_estimate = measured.difference(value).is_some_and(|difference| difference.evidence != Evidence::Elements);
    let is_narrow = contents.iter().flatten().any(|content| content.dtype != DType::F64 && content.dtype.is_float());
    if is_estimate && is_narrow { roundoff.max(SKETCH_FLOOR) } else { roundoff }
}

/// For each of the target's calls, the round-off of the coarsest arithmetic that it shows on either side.
pub fn call_roundoffs(measured: &Measured) -> Vec<f64> {
    let in_int8 = measured.traces.each_ref().map(quantised::roundoffs);
    let on = |side: usize, call: CallIx| {
        arithmetic_roundoff(&measured.traces[side], call).max(in_int8[side][call.0 as usize])
    };
    let of_call = |call| {
        let golden = measured.alignment.calls.of(TARGET, measured.alignment.original(TARGET, call));
        on(TARGET, call).max(golden.map_or(0.0, |golden| on(GOLDEN, golden)))
    };
    measured.target().call_indices().map(of_call).collect()
}

fn arithmetic_roundoff(trace: &Trace, index: CallIx) -> f64 {
    let call = &trace[index];
    let dtypes = call.values.iter().filter_map(|&value| Some(trace[value].content()?.dtype)).chain(call.compute);
    let visible = dtypes.filter_map(DType::float_limits).map(|limits| limits.unit_roundoff).fold(0.0, f64::max);
    let convolves = call.name.contains("convolution")
        || trace
            .values_of(index, Role::Parameter)
            .any(|value| trace[value].content().is_some_and(|weight| weight.shape.len() > 2));
    let behind_float32 = |family: &str| match trace.facts.get(family).map(String::as_str) {
        Some("bf16") => DType::BF16.float_limits().map_or(0.0, |limits| limits.unit_roundoff),
        Some(_) => SHORT_FLOAT32_ROUNDOFF,
        None => 0.0,
    };
    visible.max(behind_float32("float32_matmul")).max(if convolves { behind_float32("float32_conv") } else { 0.0 })
}
