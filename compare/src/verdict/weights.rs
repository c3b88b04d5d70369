//! How far the weights may differ before a step has computed anything.

use foldhash::{HashMap, HashSet};
use tensortap_format::entry::{Role, Step};

use super::noise::{measured_tolerance, storage_roundoff};
use crate::align::unwrapped;
use crate::metrics::{Measured, Relation};
use crate::model::{Datum, Trace, ValueIx};

/// One rounding gives a relative error of about 0.4 round-offs; the rest is room for a sketch's scatter.
const ROUNDINGS: f64 = 2.0;
const KNOWN_SCATTER: f64 = 1.5;
/// How far one weight may stand out from the drift of the others.
const DRIFT_SPREAD: f64 = 10.0;

/// Updates that were not recorded may have moved the usual matrix apart by this much, and no more.
const MAX_DRIFT: f64 = 0.02;
/// Matrices further apart than this are not one model at two precisions.
const MAX_RELATED_ERROR: f64 = 0.3;

/// A number for each weight, by name.
pub type Distances = HashMap<String, f64>;

pub struct Weights {
    /// The distance between each weight's two versions when it was last seen.
    pub known_distances: Distances,
    /// The error per element that unrecorded updates may have left in any weight.
    drift: f64,
    /// The same for a bias whose gradient is all noise, which Adam moves by the whole learning rate each step.
    blind_drift: f64,
    /// The relative error that all but a few of the matrices stay under.
    common_error: f64,
    pub matrices: usize,
    pub differing_matrices: usize,
    pub median_error: f64,
    /// Whether most matrices differ by more than rounding and recorded updates account for.
    pub differ_throughout: bool,
    /// Whether earlier steps could have done that.
    pub may_be_drift: bool,
}

impl Weights {
    pub fn survey(measured: &Measured, known_distances: Distances) -> Self {
        let target = measured.target();
        let mut seen = HashSet::default();
        let (mut per_element, mut matrix_errors, mut differing_matrices) = (Vec::new(), Vec::new(), 0);
        for value in target.value_indices().filter(|&value| target[value].role == Role::Parameter) {
            let (Some(difference), Some(content)) = (measured.difference(value), target[value].content()) else {
                continue;
            };
            let name = key(measured, value);
            let known = known_distances.get(&name).map_or(0.0, |distance| KNOWN_SCATTER * distance);
            if difference.was_compared() && seen.insert(name) {
                per_element.push(difference.distance / (content.elements().max(1) as f64).sqrt());
                if content.shape.len() > 1 {
                    matrix_errors.push(difference.relative());
                    differing_matrices +=
                        usize::from(Self::is_beyond_rounding(measured, value) && difference.distance > known);
                }
            }
        }
        let (matrices, median_error) = (matrix_errors.len(), quantile(&mut matrix_errors, 0.5));
        let differ_throughout = differing_matrices >= 2 && 2 * differing_matrices > matrices;
        let may_be_drift = target.header.step > Step(0) && median_error < MAX_DRIFT;
        Self {
            known_distances,
            drift: if may_be_drift || differ_throughout {
                DRIFT_SPREAD * quantile(&mut per_element, 0.75)
            } else {
                0.0
            },
            blind_drift: if may_be_drift { learning_rate(target) * target.header.step.0 as f64 } else { 0.0 },
            common_error: if differ_throughout { quantile(&mut matrix_errors, 0.75) } else { 0.0 },
            matrices,
            differing_matrices,
            median_error,
            differ_throughout,
            may_be_drift,
        }
    }

    pub fn is_beyond_rounding(measured: &Measured, value: ValueIx) -> bool {
        measured.difference(value).is_some_and(|difference| difference.relative() > rounding(measured, value))
    }

    /// Whether this is the output of a quantised layer. The rows that it used may be worse than its whole matrix.
    pub fn account_for(&self, measured: &Measured, value: ValueIx) -> bool {
        let target = measured.target();
        let mut own =
            target.values_of(target[value].call, Role::Parameter).filter_map(|weight| measured.difference(weight));
        let error = measured.difference(value).map_or(f64::INFINITY, |difference| difference.relative());
        self.differ_throughout
            && !self.may_be_drift
            && target[value].role == Role::Output
            && own.any(|weight| error < DRIFT_SPREAD * weight.relative())
    }

    pub fn are_related(&self) -> bool {
        self.median_error < MAX_RELATED_ERROR
    }

    /// The relative error that this weight may have.
    pub fn allowance(&self, measured: &Measured, value: ValueIx) -> f64 {
        let rounding = rounding(measured, value);
        let (Some(difference), Some(content)) = (measured.difference(value), measured.target()[value].content()) else {
            return rounding;
        };
        if difference.relation == Relation::Identical {
            return rounding;
        }
        let known = self.known_distances.get(&key(measured, value)).map_or(0.0, |distance| KNOWN_SCATTER * distance);
        let is_unknown_vector = content.shape.len() == 1 && !self.known_distances.contains_key(&key(measured, value));
        let drift =
            self.drift.max(if is_unknown_vector { self.blind_drift } else { 0.0 }) * (content.elements() as f64).sqrt();
        rounding + (known.max(drift) / difference.norm()).max(DRIFT_SPREAD * self.common_error)
    }

    pub fn note_distance(&mut self, measured: &Measured, value: ValueIx) {
        self.known_distances
            .extend(measured.difference(value).map(|difference| (key(measured, value), difference.distance)));
    }
}

fn rounding(measured: &Measured, value: ValueIx) -> f64 {
    (ROUNDINGS * storage_roundoff(measured, value)).max(measured.known_noise(value).map_or(0.0, measured_tolerance))
}

/// 0 if no update was recorded, as in inference.
fn learning_rate(trace: &Trace) -> f64 {
    let rates = trace.values.iter().filter_map(|value| match value.datum {
        Datum::Float(rate) if value.role == Role::Attribute && value.slot.ends_with(".lr") => Some(rate),
        _ => None,
    });
    rates.fold(0.0, f64::max)
}

pub fn key(measured: &Measured, value: ValueIx) -> String {
    unwrapped(&measured.target().weight_name(value)).into()
}

pub fn quantile(numbers: &mut [f64], share: f64) -> f64 {
    numbers.sort_by(f64::total_cmp);
    numbers.get((numbers.len() as f64 * share) as usize).copied().unwrap_or(0.0)
}
