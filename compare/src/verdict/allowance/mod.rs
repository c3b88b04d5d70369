//! Places where healthy runs part by more than usual, and by how much. None of these rules knows a model.

mod kinks;
mod losses;
mod sums;

use tensortap_format::DType;
use tensortap_format::entry::{Content, Phase, Role};

use super::blame::Maker;
use super::levels::Levels;
use super::noise::{measured_tolerance, tolerance};
use crate::metrics::{Difference, Evidence, Measured};
use crate::model::{CallIx, Trace, ValueIx, magnitude};
pub use kinks::kinks;

const RESCALING: f64 = 1.3;
/// A gradient depends on forward's error as well as on that of the gradient before it.
const BACKWARD: f64 = 1.2;
/// Attention lies between modules, and a softmax's gradient is a difference of nearly equal terms.
const BETWEEN_MODULES_IN_BACKWARD: f64 = 1.8;
/// Four numbers tell an error far less steadily than a sketch does.
const STATISTICS_SCATTER: f64 = 4.0;
const CHANCY_PEAK: f64 = 0.25;
/// The level is the worst of what came in, and most results lie below it.
const USUAL_SHARE_OF_LEVEL: f64 = 0.7;
/// Above this level noise changes the norm too.
const NOISY_LEVEL: f64 = 0.1;
/// A number or a few scatter more than the norm of many does.
const FEW_ELEMENTS: f64 = 32.0;
/// Underflow pushes all small numbers the same way, so it adds up where rounding would cancel.
const UNDERFLOW_BIAS: f64 = 4.0;
/// The most that rounded rates, multiplied by positions, are allowed to cost, in their own round-offs.
const PHASE_GAIN: f64 = 16.0;

pub struct Place<'a> {
    pub measured: &'a Measured,
    pub levels: &'a Levels,
    pub value: ValueIx,
    pub difference: &'a Difference,
    pub maker: Maker,
    /// The harmless level, with this place's round-off.
    pub level: f64,
    pub roundoff: f64,
    pub gradients_underflow: bool,
}

impl Place<'_> {
    /// The relative error that the value may have. A measurement of the noise replaces the model, except
    /// where a few elements decide the error, and so one run says little of the next.
    pub fn allowed(&self) -> f64 {
        let (modelled, share) = (self.modelled(), self.norm_share());
        let known = self.measured.known_noise(self.value).filter(|&known| known > 0.0).map(measured_tolerance);
        let is_chancy = self.peak() > CHANCY_PEAK || self.kinks(1.0) > 0.0;
        let allowed = match known {
            Some(known) if is_chancy => known.max(modelled),
            Some(known) => known.max(measured_tolerance(self.level * USUAL_SHARE_OF_LEVEL)),
            None => modelled,
        };
        let norm_limit = share * modelled.max(allowed);
        if self.difference.relative_norm_change() > norm_limit { allowed.min(norm_limit) } else { allowed }
    }

    fn modelled(&self) -> f64 {
        let (item, elements) = (&self.target()[self.value], self.content().map_or(1, Content::elements) as f64);
        let scatter = 1.0 + (FEW_ELEMENTS / elements).sqrt().min(1.0) / 2.0 + 1.0 / elements;
        let scatter = scatter * if self.difference.evidence == Evidence::Statistics { STATISTICS_SCATTER } else { 1.0 };
        let level = self.level.max(self.rounded_rates()).max(self.long_sum()).max(self.drifted_vectors());
        let allowed = (tolerance(level) * scatter * self.cancellation()).max(self.sensitive_loss());
        if self.maker.phase != Phase::Backward {
            return allowed * if self.rescales() { RESCALING } else { 1.0 };
        }
        let gain = if item.role == Role::GradOutput { BETWEEN_MODULES_IN_BACKWARD } else { BACKWARD };
        (allowed * gain).max(self.kinks(elements)) * if self.gradients_underflow { UNDERFLOW_BIAS } else { 1.0 }
    }

    /// The share of the allowed error that may be a change of the norm. Noise is nearly at right angles to
    /// a tensor unless a few elements make up most of it, so a wrong scale shows sooner than other faults.
    fn norm_share(&self) -> f64 {
        let least = if self.maker.phase == Phase::Forward { 0.35 } else { 0.6 };
        let is_exposed =
            self.level < NOISY_LEVEL && self.difference.evidence != Evidence::Statistics && self.levels.fault() == 0.0;
        if is_exposed { (least + 3.0 * self.peak()).min(1.0) } else { 1.0 }
    }

    fn peak(&self) -> f64 {
        self.content().map_or(1.0, peak_of)
    }

    /// A layer whose weights are all vectors normalises. It lifts quiet channels or tokens, and their error with them.
    fn rescales(&self) -> bool {
        let ranks = self
            .maker
            .call
            .into_iter()
            .flat_map(|call| self.tensors(call, Role::Parameter))
            .map(|(_, weight)| weight.shape.len());
        ranks.max() == Some(1)
    }

    /// A bias that starts at zero can differ wholly after one update. What counts is its size beside the output.
    fn drifted_vectors(&self) -> f64 {
        let Some(call) = self.maker.call.filter(|_| self.maker.phase == Phase::Forward) else { return 0.0 };
        let per_element = |size: f64, content: &Content| size / (content.elements().max(1) as f64).sqrt();
        let vectors = self.tensors(call, Role::Parameter).filter(|(_, weight)| weight.shape.len() == 1);
        let errors =
            vectors.filter_map(|(value, weight)| Some(per_element(self.measured.difference(value)?.distance, weight)));
        errors.fold(0.0, f64::max) / self.content().map_or(1.0, |output| per_element(self.difference.norm(), output))
    }

    fn target(&self) -> &Trace {
        self.measured.target()
    }

    fn content(&self) -> Option<&Content> {
        self.target()[self.value].content()
    }

    fn tensors(&self, call: CallIx, role: Role) -> impl Iterator<Item = (ValueIx, &Content)> {
        let earlier = self.target().values_of(call, role).filter(|&value| value < self.value);
        earlier.filter_map(|value| Some((value, self.target()[value].content()?)))
    }

    /// A model cast to a shorter type rounds its table of rotary rates too, and each position multiplies that.
    fn rounded_rates(&self) -> f64 {
        let Some(call) = self.maker.call.filter(|_| self.maker.phase == Phase::Forward) else { return 0.0 };
        let is_rounded = |(value, content): &(ValueIx, &Content)| {
            self.measured
                .golden_value(*value)
                .and_then(|golden| golden.content())
                .is_some_and(|golden| golden.dtype != content.dtype)
        };
        let rates = self
            .tensors(call, Role::Buffer)
            .filter(is_rounded)
            .filter_map(|(value, _)| self.measured.difference(value));
        let positions = self
            .tensors(call, Role::Input)
            .filter(|(_, input)| !input.dtype.is_float())
            .map(|(_, input)| input.summary.max);
        rates.map(Difference::relative).fold(0.0, f64::max) * (positions.fold(0.0, f64::max) / 8.0).min(PHASE_GAIN)
    }
}

/// The largest element over the norm.
pub fn peak_of(content: &Content) -> f64 {
    (magnitude(&content.summary) / content.summary.norm).min(1.0)
}

/// Whether this is a gradient in f16 whose usual element is near the subnormal range.
pub fn underflows(content: &Content) -> bool {
    let typical = content.summary.norm / (content.elements() as f64).sqrt();
    content.dtype == DType::F16
        && content.dtype.float_limits().is_some_and(|limits| typical < 4.0 * limits.smallest_normal)
}
