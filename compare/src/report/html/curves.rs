//! The page of two logs' curves.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Short;
use crate::Result;
use crate::curves::{Analysis, Metric, Pair, Point, Tolerance, Verdict};

const MAX_METRICS: usize = 300;
/// Of each of a metric's three lines, and of one line of all metrics together.
const MAX_POINTS: usize = 4000;
const MAX_POINTS_IN_ALL: usize = 90_000;

#[derive(Serialize)]
struct Page<'a> {
    command: &'static str,
    logs: [String; 2],
    csv: String,
    verdict: Verdict,
    first_step: Option<u64>,
    axis: &'static str,
    tolerance: Tolerance,
    gaps: &'a [String],
    notes: &'a [String],
    metrics: Vec<Lines<'a>>,
    metric_count: usize,
}

#[derive(Serialize)]
struct Lines<'a> {
    name: &'a str,
    judged: bool,
    compared_steps: usize,
    parts: Option<Pair>,
    first_difference: Option<Pair>,
    largest_difference: Option<Pair>,
    target: Vec<(u64, Short)>,
    golden: Vec<(u64, Short)>,
    /// As a share of the golden value, with its sign.
    difference: Vec<(u64, Short)>,
    is_thinned: bool,
}

pub fn save(folder: &Path, logs: [&Path; 2], analysis: &Analysis, csv: &Path) -> Result<PathBuf> {
    let metrics = &analysis.metrics[..analysis.metrics.len().min(MAX_METRICS)];
    let room = MAX_POINTS.min(MAX_POINTS_IN_ALL / metrics.len().max(1));
    let page = Page {
        command: "curves",
        logs: logs.map(|log| log.to_string_lossy().into()),
        csv: csv.to_string_lossy().into(),
        verdict: analysis.verdict,
        first_step: analysis.first_step,
        axis: analysis.axis,
        tolerance: analysis.tolerance,
        gaps: &analysis.gaps,
        notes: &analysis.notes,
        metrics: metrics.iter().map(|metric| Lines::of(metric, room)).collect(),
        metric_count: analysis.metrics.len(),
    };
    super::save(folder, &page)
}

impl<'a> Lines<'a> {
    fn of(metric: &'a Metric, room: usize) -> Self {
        let parting = metric.parts.map(|pair| pair.step);
        let line = |points: &[Point]| thinned(points.iter().map(|p| (p.step, p.value)).collect(), room, parting);
        let differences = metric.pairs.iter().map(|pair| (pair.step, pair.relative.copysign(pair.difference)));
        Self {
            name: &metric.name,
            judged: metric.judged,
            compared_steps: metric.compared_steps,
            parts: metric.parts,
            first_difference: metric.first_difference,
            largest_difference: metric.largest_difference,
            target: line(&metric.target),
            golden: line(&metric.golden),
            difference: thinned(differences.collect(), room, parting),
            is_thinned: metric.target.len().max(metric.golden.len()) > room,
        }
    }
}

/// Keeps the lowest and highest point of each stretch, so that no spike is lost, and the step of the parting.
fn thinned(points: Vec<(u64, f64)>, room: usize, parting: Option<u64>) -> Vec<(u64, Short)> {
    let mut steps = BTreeSet::from_iter(parting);
    for stretch in points.chunks((2 * points.len()).div_ceil(room).max(1)) {
        let ends =
            [stretch.iter().min_by(|a, b| a.1.total_cmp(&b.1)), stretch.iter().max_by(|a, b| a.1.total_cmp(&b.1))];
        steps.extend(ends.into_iter().flatten().map(|point| point.0));
    }
    points.into_iter().filter(|(step, _)| steps.contains(step)).map(|(step, value)| (step, Short(value))).collect()
}
