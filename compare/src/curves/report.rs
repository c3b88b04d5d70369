//! The analysis as a CSV, and for a terminal.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::analysis::{Analysis, Metric, Verdict};
use super::pair::{Agreement, Pair};
use super::series::at;
use crate::Result;
use crate::logs::{Literal, Sheet, write_file};
use crate::report::cells::Cell;
use crate::report::percent;
use crate::report::terminal::{plain, write_list};

const MAX_METRICS: usize = 20;

pub fn save(folder: &Path, analysis: &Analysis) -> Result<PathBuf> {
    let mut sheet =
        Sheet::new(&format!("metric,{},target,golden,difference,relative_difference,result", analysis.axis));
    for metric in &analysis.metrics {
        let mut pairs = metric.pairs.iter().peekable();
        for step in metric.target.iter().chain(&metric.golden).map(|point| point.step).collect::<BTreeSet<_>>() {
            let (numbers, result) = match pairs.next_if(|pair| pair.step == step) {
                Some(pair) => {
                    ([pair.target, pair.golden, pair.difference, pair.relative].map(Some), result(metric, pair))
                }
                None => {
                    let [target, golden] = [&metric.target, &metric.golden].map(|points| Some(at(points, step)?.value));
                    ([target, golden, None, None], "not_compared")
                }
            };
            sheet.cell(Cell::Text(metric.name[..].into()));
            sheet.cell(Cell::Number(step as f64));
            numbers.into_iter().for_each(|number| sheet.cell(number.map_or(Cell::Word(""), Cell::Number)));
            sheet.end_row(result);
        }
    }
    write_file(folder, "curves.csv", &sheet.bytes)
}

fn result(metric: &Metric, pair: &Pair) -> &'static str {
    match pair.agreement {
        _ if !metric.judged => "not_judged",
        Agreement::Same => "same",
        Agreement::WithinTolerance => "within_tolerance",
        Agreement::Parted => "parted",
    }
}

pub fn write_answer(out: &mut dyn Write, analysis: &Analysis) -> io::Result<()> {
    let (axis, tolerance) = (analysis.axis, percent(analysis.tolerance.relative));
    let judged = analysis.metrics.iter().filter(|metric| metric.judged && metric.compared_steps > 0);
    let (parted, close): (Vec<_>, Vec<_>) = judged.partition(|metric| metric.parts.is_some());
    match (analysis.first_step, analysis.verdict) {
        (Some(step), _) => writeln!(out, "The curves part at {axis} {step}, by more than {tolerance}")?,
        (_, Verdict::Identical) => writeln!(out, "The curves are identical, as far as the logs print them")?,
        (_, Verdict::WithinTolerance) => writeln!(out, "The curves stay within {tolerance}")?,
        _ => writeln!(
            out,
            "Undetermined: nothing that both logs hold parts, but data is missing. See --metric and --steps"
        )?,
    }
    let unjudged = analysis.metrics.iter().filter(|metric| !metric.judged).count();
    writeln!(
        out,
        "Metrics: {} part, {} do not, {unjudged} of speed and memory are not judged",
        parted.len(),
        close.len()
    )?;

    let mut differing: Vec<_> = close.into_iter().filter(|metric| metric.first_difference.is_some()).collect();
    differing.sort_by_key(|metric| metric.first_difference.map(|pair| pair.step));
    for (title, metrics) in [("Parted", parted), ("Different, within the tolerance", differing)] {
        if !metrics.is_empty() {
            writeln!(out, "\n{title} (target | golden):")?;
        }
        metrics.iter().take(MAX_METRICS).try_for_each(|metric| write_metric(out, metric, axis))?;
        if metrics.len() > MAX_METRICS {
            writeln!(out, "  and {} more; see the CSV", metrics.len() - MAX_METRICS)?;
        }
    }
    let first_not_finite = analysis.metrics.iter().filter(|metric| metric.judged).filter_map(|metric| {
        let pair = metric.pairs.iter().find(|pair| pair.target.is_finite() != pair.golden.is_finite())?;
        Some((pair.step, &metric.name))
    });
    if let Some((step, name)) = first_not_finite.min() {
        let name = plain(name);
        writeln!(
            out,
            "\n{name} is NaN or Inf in one log at {axis} {step}. Dump that run there, and use tensortap advisor"
        )?;
    }
    write_list(out, "Not compared", &analysis.gaps)
}

fn write_metric(out: &mut dyn Write, metric: &Metric, axis: &str) -> io::Result<()> {
    let (Some(first), Some(largest)) = (metric.first_difference, metric.largest_difference) else { return Ok(()) };
    let pair = metric.parts.unwrap_or(first);
    let (target, golden) = (Literal::Float(pair.target), Literal::Float(pair.golden));
    write!(out, "  {} at {axis} {}: {target} | {golden}", plain(&metric.name), pair.step)?;
    if pair.relative.is_finite() {
        write!(out, ", off by {}", percent(pair.relative))?;
    }
    if first.step < pair.step {
        write!(out, "; differs from {axis} {}", first.step)?;
    }
    if largest.step != pair.step {
        let both = || format!("{} | {}", Literal::Float(largest.target), Literal::Float(largest.golden));
        let size = if largest.relative.is_finite() { percent(largest.relative) } else { both() };
        write!(out, "; worst at {axis} {} ({size})", largest.step)?;
    }
    writeln!(out)
}
