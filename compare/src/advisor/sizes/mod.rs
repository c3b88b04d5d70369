//! The size of a value, and how far above the usual it must be to count as a spike.

mod baseline;
mod bounds;

use tensortap_format::entry::{Content, Kind, Role};

use super::place::{Place, Places};
use crate::metrics::mask;
use crate::model::{Trace, ValueIx, magnitude};
pub use baseline::{Baseline, Excess};
use bounds::Bounds;

/// A spike is this many times the largest usual value, and more where less is known of the place.
const LEAST_FACTOR: f32 = 50.0;
const FEW_REFERENCES: u32 = 3;
/// Shards and stages may share names, and some layers are built to give outliers.
const LOOSE_FACTOR: f32 = 1e6;
/// A few numbers may be near zero by chance.
const FEW_ELEMENTS: u64 = 16;
/// Smaller values harm nothing, however small their place usually is.
const LEAST_SPIKE: f32 = 1.0;
const PRODUCTS: [&str; 4] = ["linear", "matmul", "mm", "conv"];
const SUMS: [&str; 2] = ["__add__", "Distributed."];

/// The largest finite magnitude, leaving out the fill of a mask. `None` unless the tensor holds finite floats alone.
pub fn size_of(content: &Content) -> Option<f32> {
    let (summary, end) = (&content.summary, mask::end_of_range(content.dtype)?);
    let is_round = |size: f64| size >= 9e3 && (size.log10() - size.log10().round()).abs() < 0.01;
    let is_fill = summary.min <= end || is_round(-summary.min);
    let size = if is_fill && mask::is_dwarfed_by_its_least(summary) { summary.max } else { magnitude(summary) };
    let is_finite = summary.non_finite() == 0;
    (is_finite && size > 0.0).then_some((size as f32).min(f32::MAX))
}

/// What a value may raise an alarm for. Single operators square and exponentiate, and only serve to follow one back.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Voice {
    None,
    Faint,
    Full,
}

#[derive(Clone, Copy)]
pub struct Sample {
    value: ValueIx,
    place: Place,
    size: f32,
    voice: Voice,
    bound: Option<Usual>,
}

impl Sample {
    fn broken_bound(&self) -> Option<Usual> {
        self.bound.filter(|bound| self.voice == Voice::Full && bound.is_spike(self.size, self.voice))
    }
}

pub fn samples(trace: &Trace, places: &Places) -> Vec<Sample> {
    let has_modules = trace.calls.iter().any(|call| call.is_boundary());
    let mut bounds = Bounds::new(trace);
    let sample = |value: ValueIx| {
        let (content, call) = (trace[value].content()?, &trace[trace[value].call]);
        let is_any = |names: &[&str]| !has_modules && names.iter().any(|name| call.name.contains(name));
        let voice = match call.kind {
            Kind::Operator | Kind::Collective if is_any(&PRODUCTS) => Voice::Full,
            Kind::Operator | Kind::Collective if is_any(&SUMS) && content.elements() >= FEW_ELEMENTS => Voice::Faint,
            Kind::Operator | Kind::Collective => Voice::None,
            _ if trace[value].role == Role::Buffer => Voice::None,
            _ => Voice::Full,
        };
        let voice = if voice == Voice::Full && content.elements() < FEW_ELEMENTS { Voice::Faint } else { voice };
        let size = size_of(content)?;
        Some(Sample { value, place: places.at(value), size, voice, bound: bounds.of(value, size) })
    };
    trace.value_indices().filter_map(sample).collect()
}

/// Where a usual size comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Basis {
    /// The same place in earlier steps, or on ranks with the same weights.
    Place,
    /// The same name on ranks with other weights.
    Strangers,
    /// What the module was given.
    Arguments,
    /// The most that a linear layer can give.
    Product,
    WeightBefore,
}

/// What a place holds when all is well.
#[derive(Clone, Copy)]
pub struct Usual {
    pub largest: f32,
    smallest: f32,
    pub count: u32,
    pub basis: Basis,
}

impl Usual {
    pub fn of_one(size: f32, basis: Basis) -> Self {
        Self { largest: size, smallest: size, count: 1, basis }
    }

    pub fn has_few_references(&self) -> bool {
        self.count < FEW_REFERENCES && self.basis != Basis::Product
    }

    fn is_loose(&self) -> bool {
        matches!(self.basis, Basis::Strangers | Basis::Arguments)
    }

    fn is_spike(&self, size: f32, voice: Voice) -> bool {
        let factor = LEAST_FACTOR
            * (self.largest / self.smallest).sqrt().min(10.0)
            * if self.has_few_references() { 4.0 } else { 1.0 }
            * if voice == Voice::Faint { 100.0 } else { 1.0 };
        let factor = if self.is_loose() { factor.max(LOOSE_FACTOR) } else { factor };
        voice != Voice::None && size >= LEAST_SPIKE && size / self.largest >= factor
    }
}
