//! How large one rank's values are from layer to layer, in a few steps, beside the end of their dtype.

use indexmap::IndexMap;
use rayon::prelude::*;
use serde::Serialize;
use tensortap_format::entry::{Content, Kind, Phase, Rank, Role, Step};
use tensortap_format::{DType, Section};

use super::Advice;
use crate::advisor::MAX_THREADS;
use crate::advisor::sizes::size_of;
use crate::model::{Trace, magnitude};
use crate::read::{Dump, Unit};
use crate::report::html::Short;

/// The steps up to the first finding's, and some that are spread over the run before those. All are read at once.
const LATEST_STEPS: usize = 5;
const EARLIER_STEPS: usize = MAX_THREADS - LATEST_STEPS;
const MAX_LAYERS: usize = 2000;

#[derive(Serialize)]
pub struct Profile {
    rank: Rank,
    steps: Vec<Step>,
    /// In the order of the last step.
    layers: Vec<Layer>,
    /// With those that are left out.
    layer_count: usize,
}

#[derive(Serialize)]
struct Layer {
    name: String,
    phase: Phase,
    dtype: &'static str,
    limit: Short,
    is_origin: bool,
    /// In each step, the largest finite magnitude, and whether there is a NaN or Inf too.
    sizes: Vec<Option<(Short, bool)>>,
}

#[derive(Clone, Copy)]
struct Size {
    largest: f64,
    is_bad: bool,
    dtype: DType,
    limit: f64,
}

type Sizes = IndexMap<(String, Phase), Size, foldhash::fast::RandomState>;

impl Profile {
    /// Of the first finding's rank, or else of the first rank.
    pub fn of(dump: &Dump, advice: &Advice) -> Option<Self> {
        let spot = advice.findings.first().map(|finding| &finding.spot);
        let is_origin = |unit: &&Unit| spot.is_some_and(|spot| (spot.step, spot.rank) == (unit.step, unit.folder.rank));
        let folder = dump.units.iter().find(is_origin).or(dump.units.first())?.folder;
        let is_shown = |unit: &&Unit| unit.folder == folder && spot.is_none_or(|spot| unit.step <= spot.step);
        let units: Vec<_> = dump.units.iter().filter(is_shown).collect();
        let (earlier, latest) = units.split_at(units.len().saturating_sub(LATEST_STEPS));
        let units: Vec<_> =
            earlier.iter().step_by(earlier.len().div_ceil(EARLIER_STEPS).max(1)).chain(latest).collect();
        // The advice already names a unit that cannot be read.
        let steps: Vec<_> = units.par_iter().map(|unit| unit.read().map(sizes).unwrap_or_default()).collect();

        let all: IndexMap<_, _> = steps.iter().rev().flatten().collect();
        let layer = |(key, size): (&&(String, Phase), &&Size)| Layer {
            name: key.0.clone(),
            phase: key.1,
            dtype: size.dtype.name(),
            limit: Short(size.limit),
            is_origin: spot.is_some_and(|spot| {
                spot.rank == folder.rank && spot.phase == key.1 && [&spot.module, &spot.name].contains(&&key.0)
            }),
            sizes: steps.iter().map(|step| step.get(*key).map(|size| (Short(size.largest), size.is_bad))).collect(),
        };
        let mut layers = Vec::new();
        let (mut each, stretch) = (all.iter().map(layer), all.len().div_ceil(MAX_LAYERS));
        while let Some(worst) = each.by_ref().take(stretch).max_by(|a, b| a.urgency().total_cmp(&b.urgency())) {
            layers.push(worst);
        }
        Some(Self {
            rank: folder.rank,
            steps: units.iter().map(|unit| unit.step).collect(),
            layers,
            layer_count: all.len(),
        })
    }
}

impl Layer {
    fn urgency(&self) -> f64 {
        let share = |&(size, is_bad): &(Short, bool)| size.0 / self.limit.0 + f64::from(is_bad);
        if self.is_origin { f64::INFINITY } else { self.sizes.iter().flatten().map(share).fold(0.0, f64::max) }
    }
}

/// Of each module's outputs and of the gradients that it hands back. In a dump without modules, of each operator's.
fn sizes(trace: Trace) -> Sizes {
    let has_modules = trace.calls.iter().any(|call| call.kind == Kind::Module);
    let mut sizes = Sizes::default();
    for value in trace.value_indices().filter(|&value| matches!(trace[value].role, Role::Output | Role::GradInput)) {
        let (call, Some(size)) = (trace[value].call, trace[value].content().and_then(Size::of)) else { continue };
        let name = match trace[call].kind {
            Kind::Module => trace[call].name.to_string(),
            Kind::Operator if !has_modules => trace.record_name(call, Section::Call),
            _ => continue,
        };
        let known = sizes.entry((name, trace.phase_of(value))).or_insert(size);
        let nearer = if size.largest / size.limit > known.largest / known.limit { size } else { *known };
        *known = Size { is_bad: known.is_bad || size.is_bad, ..nearer };
    }
    sizes
}

impl Size {
    fn of(content: &Content) -> Option<Self> {
        let (summary, limit) = (&content.summary, content.dtype.float_limits()?.largest);
        // -Inf alone is most often a mask.
        let is_bad = summary.nan + summary.pos_inf > 0;
        let largest = size_of(content).map_or(magnitude(summary), f64::from);
        Some(Self { largest: if largest.is_finite() { largest } else { 0.0 }, is_bad, dtype: content.dtype, limit })
    }
}
