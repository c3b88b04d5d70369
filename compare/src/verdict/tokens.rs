//! The first token at which a finding shows, where the runs were matched token by token.

use serde::{Deserialize, Serialize};
use tensortap_format::entry::Role;

use super::judgement::{Finding, Judgement, Standing};
use crate::align::layout::layer_number;
use crate::metrics::Measured;

/// One token's error scatters more than that of all together.
const SCATTER: f64 = 2.0;
/// A token whose error is a smaller share of the worst one's has not parted.
const LEAST_SHARE: f64 = 0.01;

/// All count from 0, and padding does not count.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FirstToken {
    /// Among the target's.
    pub sequence: usize,
    pub position: usize,
    /// 1 for the first token after the prompt. `None` if no run decoded it.
    pub decode_step: Option<u32>,
    /// The first whose results part.
    pub layer: Option<u32>,
}

impl FirstToken {
    pub fn of(measured: &Measured, judgement: &Judgement, finding: &Finding) -> Option<Self> {
        let (target, value) = (measured.target(), finding.value);
        let tokens = measured.alignment.inferred.origins.get(&value)?.tokens.as_ref()?;
        let [ours, theirs] = [&target[value], measured.golden_value(value)?].map(|side| {
            side.tensor()
                .filter(|tensor| tensor.numbers.stored.is_some())
                .and_then(|tensor| tensor.numbers.decoded().ok())
        });
        let (ours, theirs) = (ours?, theirs?);
        let width = ours.len().checked_div(tokens.len()).filter(|&width| width > 0)?;
        let errors: Vec<_> = ours.chunks(width).zip(theirs.chunks(width)).map(|(a, b)| relative_error(a, b)).collect();
        let worst = errors.iter().copied().fold(0.0, f64::max);
        let is_float = target[value].content()?.dtype.is_float();
        let least = if is_float { (SCATTER * judgement.ruling(value).allowed).max(LEAST_SHARE * worst) } else { 0.0 };
        let parted = tokens.iter().zip(errors).filter(|&(_, error)| error > 0.0 && error >= least.min(worst));
        let (token, _) = parted.min_by_key(|(token, _)| token.position)?;

        let later = target.value_indices().skip(value.0 as usize).filter(|&later| {
            matches!(target[later].role, Role::Output | Role::GradInput)
                && matches!(judgement.ruling(later).standing, Standing::Introduced | Standing::Inherited)
        });
        let mut calls = finding.maker.call.into_iter().chain(later.map(|later| target[later].call));
        let layer = calls.find_map(|call| layer_number(target.module_path(call)));
        Some(Self { sequence: token.sequence, position: token.position, decode_step: token.decode_step, layer })
    }
}

impl std::fmt::Display for FirstToken {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "position {} of sequence {}", self.position, self.sequence)?;
        self.decode_step.map_or(Ok(()), |step| write!(f, " (decode step {step})"))?;
        self.layer.map_or(Ok(()), |layer| write!(f, ", from layer {layer} on"))
    }
}

/// Infinite where only one side is finite.
fn relative_error(ours: &[f64], theirs: &[f64]) -> f64 {
    let differing = ours.iter().zip(theirs).filter(|(a, b)| a != b && !(a.is_nan() && b.is_nan()));
    let distance = differing.map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
    let norm = theirs.iter().filter(|number| number.is_finite()).map(|number| number * number).sum::<f64>().sqrt();
    if distance.is_finite() { distance / norm.max(distance).max(f64::MIN_POSITIVE) } else { f64::INFINITY }
}
