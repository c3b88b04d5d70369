//! How far apart two values are, from the best evidence that both sides have.

use tensortap_format::TensorView;
use tensortap_format::entry::Content;
use tensortap_format::summary::Summary;

use super::elementwise::Elementwise;
use super::{Columns, mask};
use crate::Result;
use crate::model::{Datum, Numbers};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    /// The same dtype and the same bits.
    Identical,
    /// See [`Difference::distance`].
    Measured,
    /// NaN or Inf in different places.
    NonFinite,
    /// Texts that differ.
    Unequal,
    ShapesDiffer,
    /// Of different kinds, as an integer and a float tensor are, or not read.
    Incomparable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Evidence {
    /// Max, min, mean and norm only. The distance is a rough guess.
    Statistics,
    Sketches,
    Elements,
}

#[derive(Clone, Copy)]
pub struct Difference {
    pub relation: Relation,
    pub evidence: Evidence,
    /// `‖target - golden‖`.
    pub distance: f64,
    /// `‖target‖` and `‖golden‖`.
    pub norms: [f64; 2],
    pub elementwise: Option<Elementwise>,
}

impl Difference {
    pub fn relative(&self) -> f64 {
        if self.distance == 0.0 { 0.0 } else { self.distance / self.norm() }
    }

    /// The relative error, where a NaN or Inf on one side only is worse than any.
    pub fn severity(&self) -> f64 {
        if self.relation == Relation::NonFinite { f64::INFINITY } else { self.relative() }
    }

    pub fn relative_norm_change(&self) -> f64 {
        if self.distance == 0.0 { 0.0 } else { (self.norms[0] - self.norms[1]).abs() / self.norm() }
    }

    /// What the error is relative to.
    pub fn norm(&self) -> f64 {
        if self.norms[1] > 0.0 { self.norms[1] } else { self.norms[0] }
    }

    pub fn was_compared(&self) -> bool {
        !matches!(self.relation, Relation::ShapesDiffer | Relation::Incomparable)
    }

    fn of_kind(relation: Relation) -> Self {
        Self { relation, evidence: Evidence::Elements, distance: 0.0, norms: [0.0; 2], elementwise: None }
    }

    pub fn of_scalars(target: &Datum, golden: &Datum) -> Self {
        let number = |datum: &Datum| match *datum {
            Datum::Bool(value) => Some(f64::from(value)),
            Datum::Int(value) => Some(value as f64),
            Datum::Float(value) => Some(value),
            _ => None,
        };
        match (target, golden, number(target).zip(number(golden))) {
            (Datum::Text(a), Datum::Text(b), _) => {
                Self::of_kind(if a == b { Relation::Identical } else { Relation::Unequal })
            }
            (Datum::Int(a), Datum::Int(b), Some((x, y))) if a != b && x == y => Self::of_kind(Relation::Unequal),
            (.., Some((a, b))) => {
                let relation = match () {
                    () if a == b || (a.is_nan() && b.is_nan()) => Relation::Identical,
                    () if a.is_finite() && b.is_finite() => Relation::Measured,
                    () => Relation::NonFinite,
                };
                let distance = if relation == Relation::Measured { (a - b).abs() } else { 0.0 };
                Self { distance, norms: [a.abs(), b.abs()], ..Self::of_kind(relation) }
            }
            _ => Self::of_kind(Relation::Incomparable),
        }
    }

    /// Uses the full tensors if both sides have them.
    pub fn of_tensors(sides: [&Numbers; 2], columns: Columns) -> Result<Self> {
        let contents = sides.map(|side| &side.content);
        let estimate = Self::of_summaries(contents, 1.0);
        if !estimate.was_compared() {
            return Ok(estimate);
        }
        let measure = |views: [&TensorView; 2]| {
            Elementwise::of(views, mask::limits(contents).unwrap_or([f64::NEG_INFINITY; 2]), columns)
        };
        let Some(elementwise) = Numbers::read_both(sides, measure)? else { return Ok(estimate) };
        let mut exact = Self { evidence: Evidence::Elements, elementwise: Some(elementwise), ..estimate };
        let squares = [elementwise.target_squares, elementwise.golden_squares];
        // Squares of f64 numbers can overflow, and large integers can round to the same float.
        if squares.iter().all(|sum| sum.is_finite()) && (contents[0].dtype.is_float() || elementwise.unequal > 0) {
            (exact.distance, exact.norms) = (elementwise.error_squares.sqrt(), squares.map(f64::sqrt));
        }
        if estimate.relation != Relation::Identical {
            exact.relation =
                if elementwise.non_finite_mismatches > 0 { Relation::NonFinite } else { Relation::Measured };
        }
        Ok(exact)
    }

    /// The target's numbers are divided by `scale` first.
    pub fn of_summaries(contents: [&Content; 2], scale: f64) -> Self {
        let [target, golden] = contents;
        if target.elements() != golden.elements() || !is_reshape(&target.shape, &golden.shape) {
            return Self::of_kind(Relation::ShapesDiffer);
        }
        if target.dtype.is_float() != golden.dtype.is_float() || target.dtype.is_complex() != golden.dtype.is_complex()
        {
            return Self::of_kind(Relation::Incomparable);
        }
        let summaries = contents.map(|content| &content.summary);
        let has_sketches = summaries.iter().all(|summary| summary.sketch.is_some());
        let mut difference = Self {
            evidence: if has_sketches { Evidence::Sketches } else { Evidence::Statistics },
            norms: [size(summaries[0]) / scale, size(summaries[1])],
            ..Self::of_kind(Relation::Measured)
        };
        let same_bits = same_bits(contents).filter(|_| scale == 1.0);
        if same_bits == Some(true) {
            return Self { relation: Relation::Identical, ..difference };
        }
        // Other tools say only whether there are any.
        let most = if has_sketches { u64::MAX } else { 1 };
        let counts = |summary: &Summary| [summary.nan, summary.pos_inf, summary.neg_inf].map(|count| count.min(most));
        let is_unknown =
            |summary: &&Summary| summary.max.is_nan() && summary.norm.is_nan() && summary.non_finite() == 0;
        if summaries.iter().any(is_unknown) {
            return Self { relation: same_bits.map_or(Relation::Incomparable, |_| Relation::Unequal), ..difference };
        }
        let fills = mask::limits(contents).map(|limits| (limits, limits.map(mask::finite_fill)));
        match fills {
            Some(_) if !has_sketches => {}
            Some((_, [Some(target_fill), Some(golden_fill)])) if counts(summaries[0]) == counts(summaries[1]) => {
                difference.norms[0] = summaries[0].norm / (target_fill / golden_fill);
                difference.distance = sketch_distance(summaries, target_fill / golden_fill).unwrap_or(0.0);
            }
            Some((limits, fills)) if fills != [None; 2] => {
                let filled = [0, 1].map(|side| mask::filled(contents[side], limits[side]));
                difference.norms = filled.map(f64::sqrt);
                // The count that a norm gives is only about as exact as f16.
                difference.distance = ((filled[0] - filled[1]).abs() - 2e-3 * filled[1]).max(0.0).round().sqrt();
            }
            _ if counts(summaries[0]) != counts(summaries[1]) => difference.relation = Relation::NonFinite,
            _ => {
                let bound = least_distance(contents, scale);
                let estimate = sketch_distance(summaries, scale)
                    .unwrap_or_else(|| by_extremes(summaries, scale) * difference.norm());
                difference.distance = estimate.max(bound);
                if !target.dtype.is_float() && same_bits == Some(false) {
                    difference.distance = difference.distance.max(1.0);
                }
            }
        }
        difference
    }
}

/// The norm, or where a dump has none, what it is at least.
fn size(summary: &Summary) -> f64 {
    if summary.norm.is_finite() { summary.norm } else { summary.max.abs().max(summary.min.abs()).max(0.0) }
}

/// The largest and smallest elements are samples of the error, though only two.
fn by_extremes([target, golden]: [&Summary; 2], scale: f64) -> f64 {
    let gap = (target.max / scale - golden.max).abs().max((target.min / scale - golden.min).abs());
    Some(gap / golden.max.abs().max(golden.min.abs())).filter(|share| share.is_finite()).unwrap_or(0.0)
}

/// `None` if the two cannot be told by their bits.
fn same_bits([target, golden]: [&Content; 2]) -> Option<bool> {
    let by_hash = target.summary.hash.zip(golden.summary.hash).map(|(a, b)| a == b);
    let by_checksum =
        target.checksum.zip(golden.checksum).filter(|(a, b)| std::mem::discriminant(a) == std::mem::discriminant(b));
    by_hash.or(by_checksum.map(|(a, b)| a == b)).filter(|_| target.dtype == golden.dtype)
}

/// Whether one shape only joins or splits the axes of the other. `[2, 8]` against `[8, 2]` does neither.
fn is_reshape(a: &[u64], b: &[u64]) -> bool {
    let edges = |shape: &[u64]| {
        let products = shape.iter().scan(1u64, |product, &length| {
            *product = product.saturating_mul(length);
            Some(*product)
        });
        products.filter(|&product| product != 1).collect::<Vec<_>>()
    };
    let is_within = |few: &[u64], many: &[u64]| edges(few).iter().all(|edge| edges(many).contains(edge));
    a == b || is_within(a, b) || is_within(b, a)
}

fn sketch_distance([target, golden]: [&Summary; 2], scale: f64) -> Option<f64> {
    let (target, golden) = (target.sketch.as_ref()?.buckets(), golden.sketch.as_ref()?.buckets());
    let distance =
        target.iter().zip(golden).map(|(target, golden)| (target / scale - golden).powi(2)).sum::<f64>().sqrt();
    distance.is_finite().then_some(distance)
}

/// No two tensors with these statistics are closer than this.
fn least_distance([target, golden]: [&Content; 2], scale: f64) -> f64 {
    let gap = |statistic: fn(&Summary) -> f64| (statistic(&target.summary) / scale - statistic(&golden.summary)).abs();
    let gaps = [gap(|s| s.max), gap(|s| s.min), gap(|s| s.norm), gap(|s| s.mean) * (golden.elements() as f64).sqrt()];
    gaps.into_iter().filter(|gap| gap.is_finite()).fold(0.0, f64::max)
}
