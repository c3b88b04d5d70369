//! Places where healthy runs part by more than usual, and by how much. None of these rules knows a model.

use tensortap_format::DType;
use tensortap_format::entry::{Content, Phase, Role};

use super::blame::Maker;
use super::levels::Levels;
use super::noise::{measured_tolerance, tolerance};
use super::quantised::is_opaque;
use crate::metrics::{Difference, Evidence, Measured};
use crate::model::{CallIx, Datum, Trace, ValueIx};

const RESCALING: f64 = 1.3;
/// A gradient depends on forward's error as well as on that of the gradient before it.
const BACKWARD: f64 = 1.2;
/// Attention lies between modules, and a softmax's gradient is a difference of nearly equal terms.
const BETWEEN_MODULES_IN_BACKWARD: f64 = 1.8;
/// How many times the usual error of a logit that of the few which decide a loss may be.
const LOGIT_SPREAD: f64 = 4.0;
const MAX_EXPONENT: f64 = 20.0;
/// Four numbers tell an error far less steadily than a sketch does.
const STATISTICS_SCATTER: f64 = 4.0;
const CHANCY_PEAK: f64 = 0.25;
/// The level is the worst of what came in, and most results lie below it.
const USUAL_SHARE_OF_LEVEL: f64 = 0.7;
/// Above this level noise changes the norm too.
const NOISY_LEVEL: f64 = 0.1;
/// A sum over all tokens keeps whatever error they share, and cancels much of the rest.
const SUM_OVER_TOKENS: f64 = 2.0;
/// A number or a few scatter more than the norm of many does.
const FEW_ELEMENTS: f64 = 32.0;
/// Underflow pushes all small numbers the same way, so it adds up where rounding would cancel.
const UNDERFLOW_BIAS: f64 = 4.0;
/// The chance of a single flip at a kink below which it is not allowed for.
const NEGLIGIBLE_CHANCE: f64 = 1e-4;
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
        let is_exposed = self.level < NOISY_LEVEL && self.difference.evidence != Evidence::Statistics;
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

    /// A small cross-entropy, and its gradient, go as the exponential of the logits. So the logits' absolute
    /// error becomes their relative one.
    fn sensitive_loss(&self) -> f64 {
        let (target, item) = (self.target(), &self.target()[self.value]);
        let is_scalar = |(_, content): (ValueIx, &Content)| content.elements() == 1 && content.dtype.is_float();
        let logits = match self.maker.call {
            None if item.role == Role::GradOutput => Some((item.call, Role::Output)),
            Some(call)
                if self
                    .tensors(call, Role::Output)
                    .chain(self.content().map(|own| (self.value, own)))
                    .any(is_scalar) =>
            {
                match target[call].children.iter().copied().rfind(|&child| target[child].is_boundary()) {
                    Some(head) => (item.call == head || item.role == Role::Output).then_some((head, Role::Output)),
                    None => Some((call, Role::Input)),
                }
            }
            _ => None,
        };
        let is_loss_or_its_gradient =
            self.maker.phase == Phase::Backward || self.content().is_some_and(|own| own.elements() == 1);
        let logits =
            logits.filter(|_| is_loss_or_its_gradient).into_iter().flat_map(|(call, role)| self.tensors(call, role));
        // Training moves just the logits that decide the loss, so after an update a row's whole error may be theirs.
        let spread = |content: &Content| match content.shape.last() {
            Some(&width) if target.header.step.0 > 0 => (width as f64).sqrt().max(LOGIT_SPREAD),
            _ => LOGIT_SPREAD,
        };
        // A regression's loss and gradient are made of residuals, in which prediction and target cancel.
        let residual = match self.content() {
            Some(gradient) if self.maker.phase == Phase::Backward => {
                self.difference.norm() * (gradient.elements() as f64).sqrt() / 2.0
            }
            _ => self.difference.norm().sqrt(),
        };
        let allowances = logits.filter_map(|(value, content)| {
            let per_element = self.measured.difference(value)?.distance / (content.elements() as f64).sqrt();
            Some((spread(content) * per_element).min(MAX_EXPONENT).exp_m1().max(LOGIT_SPREAD * per_element / residual))
        });
        allowances.fold(0.0, f64::max)
    }

    /// Some kernels sum a bias's gradient over all rows in its own dtype.
    fn long_sum(&self) -> f64 {
        let item = &self.target()[self.value];
        let Some(vector) =
            self.content().filter(|content| item.role == Role::ParameterGrad && content.shape.len() == 1)
        else {
            return 0.0;
        };
        let rows = self
            .tensors(item.call, Role::GradOutput)
            .map(|(_, incoming)| incoming.elements() / vector.elements().max(1))
            .max();
        self.roundoff * (rows.unwrap_or(0) as f64).sqrt() / 2.0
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

    /// How many times larger the terms of a sum were than the sum. Their error stays when they cancel.
    fn cancellation(&self) -> f64 {
        let (Some(call), Some(content)) = (self.maker.call, self.content()) else { return 1.0 };
        let largest = |role| {
            self.tensors(call, role)
                .filter(|(_, c)| c.dtype.is_float())
                .max_by(|a, b| a.1.summary.norm.total_cmp(&b.1.summary.norm))
        };
        let terms = match self.target()[self.value].role {
            // Zero in theory, as for a key's bias or a bias before a batch norm.
            Role::ParameterGrad => {
                let Some((_, incoming)) = largest(Role::GradOutput) else { return f64::INFINITY };
                let rows =
                    |input: &Content| (input.elements() / input.shape.last().map_or(1, |&width| width.max(1))) as f64;
                let input = largest(Role::Input)
                    .filter(|_| content.shape.len() == 2)
                    .map(|(_, input)| input.summary.norm / rows(input).sqrt());
                // A norm layer's scale meets each channel's normalised value, and an outlier channel's is large.
                let outliers = largest(Role::Input).filter(|_| self.rescales()).map(|(_, input)| {
                    let in_typical_elements = peak_of(input) * (input.elements() as f64).sqrt();
                    in_typical_elements.min((content.elements() as f64).sqrt()).powf(0.75)
                });
                let input = input.or(outliers);
                return SUM_OVER_TOKENS
                    * (incoming.summary.norm * input.unwrap_or(1.0) / self.difference.norm()).max(1.0);
            }
            // One term alone does not cancel, so it is the second largest that counts.
            Role::Output | Role::GradInput => {
                let (given, returned) = if self.maker.phase == Phase::Forward {
                    (Role::Input, Role::Output)
                } else {
                    (Role::GradOutput, Role::GradInput)
                };
                let from_children = self.target()[call]
                    .children
                    .iter()
                    .filter(|&&child| self.target()[child].is_boundary())
                    .flat_map(|&child| self.tensors(child, returned));
                let alike = |terms: &mut dyn Iterator<Item = (ValueIx, &Content)>| {
                    terms
                        .filter(|(_, term)| term.shape == content.shape)
                        .map(|(_, term)| term.summary.norm)
                        .fold(0.0, f64::max)
                };
                let added = match &self.target()[call] {
                    // What a quantised layer added to its input was left out, with all its operations.
                    layer if is_opaque(layer) => f64::INFINITY,
                    // In ATB the residual sum is an operation of its own, and is given both terms.
                    sum if sum.class.starts_with("Elewise") => alike(&mut self.tensors(call, given).skip(1)),
                    _ => alike(&mut from_children.into_iter()),
                };
                alike(&mut self.tensors(call, given)).min(added)
            }
            _ => 0.0,
        };
        (terms / self.difference.norm()).max(1.0).sqrt()
    }

    /// Where a ReLU's input changes sign by rounding, a whole element of the gradient comes or goes. That
    /// happens to a share of the elements about equal to the input's error, so the gradient's error is its root.
    fn kinks(&self, elements: f64) -> f64 {
        let Some(call) = self.maker.call.filter(|&call| has_kinks(self.target(), call)) else { return 0.0 };
        let forward = self.levels.given(Some(call), Phase::Forward).max(self.levels.usual().min(self.level));
        let one_flip = if forward * elements > NEGLIGIBLE_CHANCE { self.peak() } else { 0.0 };
        (3.0 * forward.sqrt()).hypot(one_flip)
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
fn peak_of(content: &Content) -> f64 {
    (content.summary.max.max(-content.summary.min) / content.summary.norm).min(1.0)
}

/// The operations with a jump in their gradient that the call's own code ran, as capture named them.
pub fn kinks(trace: &Trace, call: CallIx) -> Option<&str> {
    trace.values_of(call, Role::Attribute).find_map(|value| match &trace[value].datum {
        Datum::Text(names) if &*trace[value].slot == "kinks" => Some(&**names),
        _ => None,
    })
}

fn has_kinks(trace: &Trace, call: CallIx) -> bool {
    kinks(trace, call).is_some() || ["ReLU", "MaxPool"].iter().any(|name| trace[call].class.contains(name))
}

/// Whether this is a gradient in f16 whose usual element is near the subnormal range.
pub fn underflows(content: &Content) -> bool {
    let typical = content.summary.norm / (content.elements() as f64).sqrt();
    content.dtype == DType::F16
        && content.dtype.float_limits().is_some_and(|limits| typical < 4.0 * limits.smallest_normal)
}
