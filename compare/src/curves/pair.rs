//! One metric of two logs, step by step.

use serde::Serialize;

use super::series::{Point, at, interval};
use crate::logs::serialize_float;

#[derive(Clone, Copy, Serialize)]
pub struct Tolerance {
    pub relative: f64,
    pub absolute: f64,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Agreement {
    /// As far as the printed digits tell.
    Same,
    WithinTolerance,
    Parted,
}

#[derive(Clone, Copy, Serialize)]
pub struct Pair {
    pub step: u64,
    #[serde(serialize_with = "serialize_float")]
    pub target: f64,
    #[serde(serialize_with = "serialize_float")]
    pub golden: f64,
    #[serde(serialize_with = "serialize_float")]
    pub difference: f64,
    #[serde(serialize_with = "serialize_float")]
    pub relative: f64,
    pub agreement: Agreement,
    /// The printed digits could hide a difference beyond the tolerance.
    #[serde(skip)]
    pub is_coarse: bool,
}

/// At the steps that both have. `are_means` says that a value may stand for all steps since the one before.
pub fn pairs(target: &[Point], golden: &[Point], tolerance: Tolerance, are_means: bool) -> Vec<Pair> {
    let least_size = size_if_around_zero(golden);
    let intervals = usual_interval(target).zip(usual_interval(golden)).filter(|(a, b)| are_means && a != b);
    let pair = |&ours: &Point| {
        let theirs = at(golden, ours.step)?;
        let plain = judge(ours, theirs, least_size, tolerance);
        let Some((a, b)) = intervals.filter(|_| ours.step > 1 && plain.agreement != Agreement::Same) else {
            return Some(plain);
        };
        let span = (a / greatest_common_divisor(a, b)).checked_mul(b)?;
        let Some((ours, theirs)) = mean(target, ours.step, a, span).zip(mean(golden, ours.step, b, span)) else {
            return (plain.agreement != Agreement::Parted || !plain.difference.is_finite()).then_some(plain);
        };
        // Some forks log the last value and not the mean, and a log does not say which.
        let averaged = judge(ours, theirs, least_size, tolerance);
        Some(if plain.relative < averaged.relative { plain } else { averaged })
    };
    target.iter().filter_map(pair).collect()
}

/// The steps of `other` at which `points` should have a value too, going by its own logging interval.
pub fn missing(points: &[Point], other: &[Point]) -> Vec<u64> {
    let every = usual_interval(points).unwrap_or(1);
    let phase = points.get(points.len() / 2).map_or(0, |point| point.step % every);
    other.iter().map(|point| point.step).filter(|&step| step % every == phase && at(points, step).is_none()).collect()
}

pub fn usual_interval(points: &[Point]) -> Option<u64> {
    interval(points.iter().map(|point| point.step))
}

fn judge(target: Point, golden: Point, least_size: f64, tolerance: Tolerance) -> Pair {
    let difference = if target.has_value_of(&golden) { 0.0 } else { target.value - golden.value };
    let size = golden.value.abs().max(least_size);
    let (rounding, allowed) = (target.rounding + golden.rounding, tolerance.absolute + tolerance.relative * size);
    // A little more, since decimal digits are not exact in binary.
    let beyond_rounding = difference.abs() - rounding * (1.0 + 1e-6);
    let (agreement, relative) = match difference {
        0.0 => (Agreement::Same, 0.0),
        _ if !difference.is_finite() => (Agreement::Parted, f64::INFINITY),
        _ if beyond_rounding > allowed => (Agreement::Parted, difference.abs() / size),
        _ if difference.abs() < target.rounding.max(golden.rounding) * (1.0 + 1e-6) => {
            (Agreement::Same, difference.abs() / size)
        }
        _ => (Agreement::WithinTolerance, difference.abs() / size),
    };
    let is_coarse = rounding > allowed;
    Pair { step: target.step, target: target.value, golden: golden.value, difference, relative, agreement, is_coarse }
}

/// A policy loss crosses zero, where any difference is large beside the value itself.
fn size_if_around_zero(points: &[Point]) -> f64 {
    let mut values: Vec<_> = points.iter().map(|point| point.value).filter(|value| value.is_finite()).collect();
    if !(values.iter().any(|&value| value < 0.0) && values.iter().any(|&value| value > 0.0)) {
        return 0.0;
    }
    let middle = values.len() / 2;
    values.select_nth_unstable_by(middle, |a, b| a.abs().total_cmp(&b.abs())).1.abs()
}

/// Over the `span` steps that end at `step`, if the log covers them all.
fn mean(points: &[Point], step: u64, every: u64, span: u64) -> Option<Point> {
    let count = span / every;
    (0..count).try_fold(Point { step, value: 0.0, rounding: 0.0 }, |sum, index| {
        let point = at(points, step.checked_sub(index * every)?)?;
        let (value, rounding) = (point.value / count as f64, point.rounding / count as f64);
        Some(Point { step, value: sum.value + value, rounding: sum.rounding + rounding })
    })
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
