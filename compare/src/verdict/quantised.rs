//! What int8 arithmetic may cost, and the one fault that stands out from it even when small: a wrong scale.

use foldhash::HashMap;
use tensortap_format::DType;
use tensortap_format::entry::{Content, Kind, Role};

use super::allowance::peak_of;
use crate::align::TARGET;
use crate::metrics::{Difference, Evidence, Measured, Relation};
use crate::model::{Call, CallIx, Outline, Trace, ValueIx, outline};
use crate::read::atb::QUANTISED;
use crate::read::atb::names::{is_linear, is_norm};

/// The error of well-spread weights and activations together, where a dump does not show them.
const USUAL_ROUNDOFF: f64 = 0.012;
/// Calibration leaves room for larger inputs. A range that is used less than this is a fault, and explains nothing.
const HEADROOM: f64 = 4.0;
/// A graph whose operations were not recorded rounds several times, and attention amplifies that.
const UNRECORDED_ROUNDINGS: f64 = 2.0;
/// The level that a quantised model may have reached in the operations that were left out.
const UNRECORDED_LEVEL: f64 = 0.1;
/// The share of a result's noise that may change its norm. A trained model's activations lie in few directions.
const NOISE_IN_NORM: f64 = 0.5;
/// That share is larger where a few elements make up the norm: this many times the largest one's part in it.
const NOISE_BY_PEAK: f64 = 2.0;
/// Four statistics hide most of the noise, so a norm may then change this many times as much as any did before.
const STATISTICS_SPREAD: f64 = 6.0;

/// `None` unless a side is quantised.
pub fn unrecorded_level(measured: &Measured) -> Option<f64> {
    measured.traces.iter().any(|trace| trace.facts.contains_key(QUANTISED)).then_some(UNRECORDED_LEVEL)
}

/// For each call, the relative error of its int8 arithmetic, or 0.
pub fn roundoffs(trace: &Trace) -> Vec<f64> {
    let mut roundoffs = vec![0.0; trace.calls.len()];
    for index in trace.call_indices().rev().filter(|&call| trace[call].compute == Some(DType::I8)) {
        let call = &trace[index];
        let own = call.values.iter().filter_map(|&value| trace[value].content()).map(step_roundoff);
        let inner = call.children.iter().map(|child| roundoffs[child.0 as usize]);
        roundoffs[index.0 as usize] =
            own.chain(inner).fold(USUAL_ROUNDOFF, f64::max) * if is_opaque(call) { UNRECORDED_ROUNDINGS } else { 1.0 };
    }
    roundoffs
}

/// Whether this is a quantised graph whose operations were not recorded.
pub fn is_opaque(call: &Call) -> bool {
    let is_graph = call.kind == Kind::Module && !call.class.ends_with("Operation") && !is_linear(&call.class);
    call.compute == Some(DType::I8) && is_graph && call.children.is_empty()
}

/// Rounding to whole steps errs by 1/√12 of a step, and the integers' spread says how many steps a number is.
fn step_roundoff(content: &Content) -> f64 {
    let summary = &content.summary;
    let spread = (summary.norm.powi(2) / content.elements() as f64 - summary.mean.powi(2)).sqrt();
    let in_use = (HEADROOM * (summary.max - summary.min) / 255.0).min(1.0);
    let roundoff = in_use / (12f64.sqrt() * spread);
    if content.dtype == DType::I8 && roundoff.is_finite() { roundoff } else { 0.0 }
}

/// How a quantised linear operation scaled its input, beside how the golden one did.
#[derive(Clone, Copy)]
pub struct Gain {
    /// 1 if they did alike.
    pub factor: f64,
    /// How far from 1 noise may take it.
    pub allowed: f64,
}

impl Gain {
    pub fn is_wrong(self) -> bool {
        (self.factor - 1.0).abs() > self.allowed
    }
}

/// By the operations' outputs. Noise lies nearly at right angles to a tensor, so the norm shows a scale that is wrong
/// by less than the noise, and any dump has the norm.
pub fn gains(measured: &Measured, roundoffs: &[f64]) -> HashMap<ValueIx, Gain> {
    let target = measured.target();
    let mut gains = HashMap::default();
    if target.calls.iter().all(|call| call.compute != Some(DType::I8)) {
        return gains;
    }
    let (sources, mut worst_so_far) = (Sources::of(measured), 0f64);
    for index in target.call_indices().filter(|&call| is_quantised_linear(measured, call)) {
        let Some(output) = target.values_of(index, Role::Output).next() else { continue };
        let made = measured.difference(output).filter(|made| made.relation == Relation::Measured);
        let Some(((made, content), given)) = made.zip(target[output].content()).zip(sources.of_input(index)) else {
            continue;
        };
        let ratio = made.norms[0] / made.norms[1];
        // What is left of the error once the two norms are made equal.
        let noise = ((made.relative().powi(2) - (ratio - 1.0).powi(2)).max(0.0) / ratio).sqrt();
        let roundoff = roundoffs[index.0 as usize];
        let noise = noise.max(given.error).max(roundoff);
        let by_chance = NOISE_BY_PEAK * peak_of(content);
        let mut gain =
            Gain { factor: ratio / given.ratio, allowed: noise * by_chance.max(NOISE_IN_NORM) + noise * noise };
        if made.evidence == Evidence::Statistics {
            gain.allowed = gain.allowed.max(STATISTICS_SPREAD * worst_so_far.max(NOISE_IN_NORM * roundoff));
        }
        if gain.factor.is_finite() && gain.allowed.is_finite() {
            worst_so_far = worst_so_far.max((gain.factor - 1.0).abs());
            gains.insert(output, gain);
        }
    }
    gains
}

/// The innermost such call that has a partner.
fn is_quantised_linear(measured: &Measured, call: CallIx) -> bool {
    let target = measured.target();
    let is_paired =
        |call: CallIx| target[call].kind == Kind::Module && measured.alignment.calls.of(TARGET, call).is_some();
    target[call].compute == Some(DType::I8)
        && is_linear(&target[call].class)
        && is_paired(call)
        && !target[call].children.iter().any(|&child| is_paired(child))
}

/// The floats that a linear operation's input stands for, against the golden run's.
#[derive(Clone, Copy)]
pub struct Source {
    /// Of the norms.
    ratio: f64,
    pub error: f64,
}

/// Follows a tensor by its numbers, which a reshape keeps, to where it or the floats behind it were compared.
pub struct Sources<'a> {
    target: &'a Trace,
    compared: HashMap<Outline, &'a Difference>,
    makers: HashMap<Outline, CallIx>,
}

impl<'a> Sources<'a> {
    pub fn of(measured: &'a Measured) -> Self {
        let target = measured.target();
        let mut sources = Self { target, compared: HashMap::default(), makers: HashMap::default() };
        for (value, content) in target.value_indices().filter_map(|value| Some((value, target[value].content()?))) {
            let difference = measured.difference(value).filter(|d| d.was_compared() && content.dtype.is_float());
            sources.compared.extend(difference.map(|difference| (outline(content), difference)));
            if target[value].role == Role::Output && target[target[value].call].kind == Kind::Module {
                sources.makers.entry(outline(content)).or_insert(target[value].call);
            }
        }
        sources
    }

    pub fn of_input(&self, call: CallIx) -> Option<Source> {
        let first_input = |call| self.target.values_of(call, Role::Input).next().and_then(|v| self.target[v].content());
        let (mut input, mut reader) = (first_input(call)?, call);
        if input.dtype == DType::I8 {
            reader = *self.makers.get(&outline(input))?;
            input = first_input(reader).filter(|floats| floats.elements() == input.elements())?;
        }
        let difference = self.compared.get(&outline(input))?;
        // A norm forgets its input's size.
        let ratio = if is_norm(&self.target[reader].class) { 1.0 } else { difference.norms[0] / difference.norms[1] };
        Some(Source { ratio, error: difference.relative() })
    }
}
