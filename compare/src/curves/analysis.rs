//! Where two runs' metrics part. The result holds both series, so that any report can be drawn from it alone.

use std::ops::RangeInclusive;

use indexmap::IndexSet;
use serde::Serialize;

use super::caveats::{gaps, notes, some_of};
use super::names;
use super::pair::{Agreement, Pair, Tolerance, pairs};
use super::read::Logs;
use super::series::{Curves, Format, Point};
use crate::{Error, Result};

pub struct Options {
    pub tolerance: Tolerance,
    pub steps: RangeInclusive<u64>,
    /// Parts of names. If there are any, only the metrics that hold one are read, and all of those are judged.
    pub metrics: Vec<String>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Identical,
    WithinTolerance,
    Diverged,
    Undetermined,
}

#[derive(Serialize)]
pub struct Analysis {
    pub verdict: Verdict,
    /// The earliest step at which a judged metric parts.
    pub first_step: Option<u64>,
    /// `step`, or `entry` where neither log names its steps.
    pub axis: &'static str,
    pub tolerance: Tolerance,
    pub target_format: Format,
    pub golden_format: Format,
    /// What could not be compared. Any of it keeps the verdict from being agreement.
    pub gaps: Vec<String>,
    pub notes: Vec<String>,
    /// Those that part come first, the earliest and then the widest leading.
    pub metrics: Vec<Metric>,
}

#[derive(Serialize)]
pub struct Metric {
    pub name: String,
    /// False for speed and memory.
    pub judged: bool,
    pub compared_steps: usize,
    pub parts: Option<Pair>,
    /// However small.
    pub first_difference: Option<Pair>,
    pub largest_difference: Option<Pair>,
    pub target: Vec<Point>,
    pub golden: Vec<Point>,
    #[serde(skip)]
    pub pairs: Vec<Pair>,
}

pub fn analyse(mut logs: Logs, options: &Options) -> Result<Analysis> {
    let mut metrics = metrics(&mut logs.target, &mut logs.golden, options)?;
    let order = |metric: &Metric| metric.parts.map_or((u64::MAX, 0.0), |pair| (pair.step, -pair.relative));
    metrics.sort_by(|a, b| {
        b.judged.cmp(&a.judged).then(order(a).0.cmp(&order(b).0)).then(order(a).1.total_cmp(&order(b).1))
    });
    let judged: Vec<_> = metrics.iter().filter(|metric| metric.judged).collect();
    let first_step = judged.iter().find_map(|metric| metric.parts).map(|pair| pair.step);
    let gaps = gaps(&judged, &logs);
    let verdict = match first_step {
        Some(_) => Verdict::Diverged,
        None if !gaps.is_empty() => Verdict::Undetermined,
        None if judged.iter().any(|metric| metric.first_difference.is_some()) => Verdict::WithinTolerance,
        None => Verdict::Identical,
    };
    Ok(Analysis {
        verdict,
        first_step,
        axis: if logs.counts_entries { "entry" } else { "step" },
        tolerance: options.tolerance,
        target_format: logs.target.format,
        golden_format: logs.golden.format,
        gaps,
        notes: notes(&judged, &logs),
        metrics,
    })
}

fn metrics(target: &mut Curves, golden: &mut Curves, options: &Options) -> Result<Vec<Metric>> {
    if target.format != golden.format {
        for curves in [&mut *target, &mut *golden] {
            curves.series = curves.series.drain(..).map(|(name, points)| (names::common(name), points)).collect();
        }
    }
    let mut all: IndexSet<_> = target.series.keys().chain(golden.series.keys()).cloned().collect();
    if let Some(part) = options.metrics.iter().find(|part| !all.iter().any(|name| name.contains(*part))) {
        let known = some_of(all.iter().map(|name| &name[..]));
        return Err(Error::Usage(format!(
            "no metric's name holds \"{part}\"; the logs have {}",
            known.unwrap_or_default()
        )));
    }
    all.retain(|name| options.metrics.is_empty() || options.metrics.iter().any(|part| name.contains(part)));
    let metric = |name: String| {
        let are_means =
            [target.format, golden.format].iter().all(|&format| names::is_mean_over_interval(format, &name));
        let [mut target, mut golden] =
            [&mut *target, &mut *golden].map(|curves| curves.series.swap_remove(&name).unwrap_or_default());
        target.retain(|point| options.steps.contains(&point.step));
        golden.retain(|point| options.steps.contains(&point.step));
        let absolute = if names::is_learning_rate(&name) { 0.0 } else { options.tolerance.absolute };
        let pairs = pairs(&target, &golden, Tolerance { absolute, ..options.tolerance }, are_means);
        let differing = pairs.iter().copied().filter(|pair| pair.agreement != Agreement::Same);
        Metric {
            judged: !options.metrics.is_empty() || !names::is_performance(&name),
            name,
            compared_steps: pairs.len(),
            parts: pairs.iter().copied().find(|pair| pair.agreement == Agreement::Parted),
            first_difference: differing.clone().next(),
            largest_difference: differing.rev().max_by(|a, b| a.relative.total_cmp(&b.relative)),
            target,
            golden,
            pairs,
        }
    };
    Ok(all.into_iter().map(metric).filter(|metric| metric.target.len() + metric.golden.len() > 0).collect())
}
