//! Measuring every pair of an alignment, each distinct pair of tensors once.

pub mod agreement;
mod difference;
mod elementwise;
pub mod loss_scale;
pub mod mask;
mod msit;

use std::sync::Arc;

use foldhash::HashMap;
use rayon::prelude::*;
use tensortap_format::entry::{Kind, Phase, Role};

use crate::align::{Alignment, Comparable, GOLDEN, Mappings, TARGET};
use crate::model::{Trace, Value, ValueIx};
pub use difference::{Difference, Evidence, Relation};
pub use elementwise::Elementwise;

/// Whose columns the pass over the elements serves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Columns {
    Usual,
    WithMsit,
}

/// Two traces, aligned and measured.
pub struct Measured {
    pub traces: [Trace; 2],
    pub alignment: Alignment,
    /// For each of the target's values, its place in `differences`. Equal places mean equal numbers.
    places: Vec<Option<u32>>,
    differences: Vec<Difference>,
    /// The factor by which a loss scaler made the target's gradients larger than the golden run's.
    pub loss_scale: f64,
    /// Why some stored tensors could not be used.
    pub damage: Vec<String>,
    /// For each of the golden run's values, its relative error in a run that is known to be good. May be empty.
    noise: Vec<Option<f64>>,
}

impl Measured {
    pub fn of(comparable: Comparable, mappings: &Mappings, columns: Columns) -> Self {
        let (traces, alignment) = comparable.align(mappings);
        let [target, golden] = &traces;
        let loss_scale = loss_scale::find([target, golden], &alignment);
        let (mut distinct, mut known) = (Vec::new(), HashMap::default());
        let places = target.value_indices().map(|value| {
            let pair = [&target[value], &golden[alignment.values.of(TARGET, value)?]];
            let may_be_scaled = loss_scale != 1.0
                && (target.phase_of(value) != Phase::Forward || !target[pair[0].call].is_boundary())
                && (target[pair[0].call].kind != Kind::Optimizer || !pair[0].role.is_result());
            let mut add = || {
                distinct.push((pair, may_be_scaled));
                distinct.len() as u32 - 1
            };
            Some(match pair[0].tensor().zip(pair[1].tensor()) {
                Some((a, b)) => {
                    *known.entry((Arc::as_ptr(&a.numbers), Arc::as_ptr(&b.numbers), may_be_scaled)).or_insert_with(add)
                }
                None => add(),
            })
        });
        let places = places.collect();
        let measured = distinct
            .into_par_iter()
            .map(|(pair, may_be_scaled)| measure(pair, may_be_scaled.then_some(loss_scale), columns));
        let (differences, damage): (Vec<_>, Vec<_>) = measured.unzip();
        let mut damage: Vec<_> = damage.into_iter().flatten().collect();
        damage.sort();
        damage.dedup();
        Self { traces, alignment, places, differences, loss_scale, damage, noise: Vec::new() }
    }

    /// `good` is a run that is known to be right, at the target's precision and with its names.
    pub fn with_noise([target, golden]: [Trace; 2], good: Trace, mappings: &Mappings) -> Self {
        let measure = |traces| Self::of(Comparable::as_recorded(traces), mappings, Columns::Usual);
        let reference = measure([good, golden]);
        let noise = reference.errors_by_golden();
        let [_, golden] = reference.traces;
        Self { noise, ..measure([target, golden]) }
    }

    /// `reference` has a run that is known to be right in the target's place, and a golden trace with the same values.
    pub fn with_noise_of(self, reference: Option<&Self>) -> Self {
        let unknown = || vec![None; self.traces[GOLDEN].values.len()];
        Self { noise: reference.map_or_else(unknown, Self::errors_by_golden), ..self }
    }

    fn errors_by_golden(&self) -> Vec<Option<f64>> {
        let error = |golden| {
            let difference = self.difference(self.alignment.values.of(GOLDEN, golden)?)?;
            matches!(difference.relation, Relation::Measured | Relation::Identical).then(|| difference.relative())
        };
        self.traces[GOLDEN].value_indices().map(error).collect()
    }

    pub fn lacks_given_noise(&self) -> bool {
        !self.noise.is_empty() && self.noise.iter().all(Option::is_none)
    }

    pub fn known_noise(&self, value: ValueIx) -> Option<f64> {
        *self.noise.get(self.alignment.values.of(TARGET, value)?.0 as usize)?
    }

    pub fn target(&self) -> &Trace {
        &self.traces[TARGET]
    }

    /// Of a value of the target, as are the methods below.
    pub fn difference(&self, value: ValueIx) -> Option<&Difference> {
        self.place(value).map(|place| &self.differences[place])
    }

    pub fn place(&self, value: ValueIx) -> Option<usize> {
        self.places[value.0 as usize].map(|place| place as usize)
    }

    pub fn place_count(&self) -> usize {
        self.differences.len()
    }

    pub fn golden_value(&self, value: ValueIx) -> Option<&Value> {
        self.alignment.values.of(TARGET, value).map(|golden| &self.traces[GOLDEN][golden])
    }
}

fn measure(pair: [&Value; 2], loss_scale: Option<f64>, columns: Columns) -> (Difference, Option<String>) {
    let Some((target, golden)) = pair[0].tensor().zip(pair[1].tensor()) else {
        return (Difference::of_scalars(&pair[0].datum, &pair[1].datum), None);
    };
    let contents = [&target.numbers.content, &golden.numbers.content];
    // msit has no rows for weights, which are most of a dump.
    let columns = if pair[0].role == Role::Parameter { Columns::Usual } else { columns };
    let (plain, damage) = match Difference::of_tensors([&target.numbers, &golden.numbers], columns) {
        Ok(difference) => (difference, None),
        Err(error) => (Difference::of_summaries(contents, 1.0), Some(error.to_string())),
    };
    // An operator's arguments do not say which of them are gradients.
    let unscaled = loss_scale.map(|scale| Difference::of_summaries(contents, scale));
    (unscaled.filter(|unscaled| unscaled.relative() < plain.relative()).unwrap_or(plain), damage)
}
