//! What one operator's own arguments say of its result.

use tensortap_format::DType;
use tensortap_format::entry::Role;

use super::noise::tolerance;
use super::randomness::draws_random_numbers;
use crate::metrics::{Measured, Relation};
use crate::model::{Datum, ValueIx};

/// How much larger than the absolute error of its inputs that of a result may be.
const ABSOLUTE_GAIN: f64 = 4.0;

pub struct Evidence {
    pub allowed: f64,
    pub inputs_are_finite: bool,
    /// A float argument, such as an epsilon or a scale, differs by more than the noise.
    pub has_other_setting: bool,
    /// That, or a whole number or a flag differs.
    pub has_other_scalar: bool,
    pub tensors_may_differ: bool,
    /// False if the result may differ whatever the arguments, or some argument is unknown.
    pub is_reliable: bool,
}

impl Evidence {
    pub fn of(measured: &Measured, output: ValueIx, level: f64) -> Self {
        let target = measured.target();
        let (call, result) = (target[output].call, target[output].content());
        let norm = measured.difference(output).map_or(1.0, |difference| difference.norm());
        let elements = result.map_or(1.0, |content| content.elements() as f64);
        let mut evidence = Self {
            allowed: tolerance(level),
            inputs_are_finite: true,
            has_other_setting: false,
            has_other_scalar: false,
            tensors_may_differ: false,
            is_reliable: result.is_some_and(|content| content.dtype.is_float())
                && !draws_random_numbers(&target[call].name),
        };
        let mut has_tensors = false;
        for input in target.values_of(call, Role::Input) {
            match (&target[input].datum, measured.difference(input).filter(|difference| difference.was_compared())) {
                (Datum::Tensor(tensor), Some(difference)) => {
                    let content = &tensor.numbers.content;
                    has_tensors = true;
                    evidence.inputs_are_finite &= difference.relation != Relation::NonFinite;
                    evidence.tensors_may_differ |= difference.relation != Relation::Identical;
                    evidence.is_reliable &= content.dtype.is_float() || difference.distance == 0.0;
                    // The size of an index's error says nothing of what it picks. int8 stands for floats.
                    if !content.dtype.is_float() && content.dtype != DType::I8 {
                        continue;
                    }
                    // Cancellation keeps the absolute error; exp and cos turn it into a relative one.
                    let per_element = difference.distance / (content.elements() as f64).sqrt();
                    let summed = difference.distance
                        * (content.elements() as f64 / elements).max(elements / content.elements() as f64).sqrt();
                    let absolute = ABSOLUTE_GAIN * (summed / norm).max(per_element);
                    evidence.allowed = evidence.allowed.max(tolerance(difference.relative())).max(absolute);
                }
                (Datum::Tensor(_) | Datum::Unreadable(_), _) => {
                    (evidence.is_reliable, evidence.tensors_may_differ) = (false, true);
                }
                (Datum::Int(_) | Datum::Bool(_), Some(difference)) => {
                    evidence.has_other_scalar |= difference.relation != Relation::Identical;
                }
                // The ends of a dtype's range are masks or clamps, and follow the dtype.
                (Datum::Float(_), Some(difference)) if difference.norms.iter().all(|&size| size < 6e4) => {
                    evidence.has_other_setting |= difference.relative() > tolerance(level);
                }
                _ => {}
            }
        }
        evidence.has_other_scalar |= evidence.has_other_setting;
        // Such as a tensor made from the time of day.
        evidence.is_reliable &= has_tensors;
        // The loss scaler's own arithmetic has no true partner.
        evidence.is_reliable &= measured.loss_scale == 1.0 || elements > 1.0;
        evidence
    }
}
