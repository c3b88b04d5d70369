//! The advisor's answer for a terminal and its log, and in the shape of msprobe's `overflow_check`.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::ranges;
use super::terminal::{module_name, plain, write_list};
use crate::advisor::{Advice, Dismissed, Finding};

pub fn write_advice(out: &mut dyn Write, advice: &Advice) -> io::Result<()> {
    match (advice.findings.len(), advice.missing.is_empty()) {
        (0, true) => writeln!(out, "Nothing found: no NaN, Inf or spike does harm, and no ranks disagree.")?,
        (0, false) => writeln!(out, "undetermined: nothing was found, but data is missing")?,
        _ => {}
    }
    for (finding, number) in advice.findings.iter().zip(1..) {
        write_finding(out, finding, number)?;
    }
    write_list(out, "Missing", &advice.missing)?;
    write_list(out, "Dismissed", &advice.dismissed.iter().map(dismissal).collect::<Vec<_>>())?;
    write_list(out, "Notes", &advice.notes)?;
    let counted = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    writeln!(
        out,
        "\nLooked at {} in {} of {}.",
        counted(advice.tensors, "tensor"),
        counted(advice.steps, "step"),
        counted(advice.ranks, "rank")
    )
}

fn write_finding(out: &mut dyn Write, finding: &Finding, number: usize) -> io::Result<()> {
    let spot = &finding.spot;
    let host = if spot.host.is_empty() { String::new() } else { format!(" on {}", spot.host) };
    let host = host + &spot.stage.map(|stage| format!(", in {stage}")).unwrap_or_default();
    let title =
        format!("{}, {}, step {}, rank {}{host}", module_name(&spot.module), spot.phase.name(), spot.step, spot.rank);
    writeln!(
        out,
        "{}{number}. {} (confidence {})\n",
        if number > 1 { "\n" } else { "" },
        plain(&title),
        finding.confidence
    )?;

    let (ranks, steps) = (finding.ranks.iter().map(|rank| rank.0.into()), finding.steps.iter().map(|step| step.0));
    let repeats =
        (ranks.len() + steps.len() > 2).then(|| format!("{} in {}", ranges("rank", ranks), ranges("step", steps)));
    let story = finding
        .story
        .iter()
        .map(|event| format!("step {} rank {}  {}  {}", event.step, event.rank, event.name, event.what));
    let sections = [
        ("record", vec![spot.name.clone()]),
        ("source", vec![spot.source.clone(), spot.code.clone()]),
        ("why", vec![finding.reason.clone()]),
        ("in", finding.inputs.clone()),
        ("out", finding.outputs.clone()),
        ("same on", repeats.into_iter().collect()),
        ("story", story.collect()),
        ("missing", finding.missing.clone()),
    ];
    for (label, lines) in sections {
        for (line, label) in
            lines.iter().filter(|line| !line.is_empty()).zip([label].into_iter().chain(std::iter::repeat("")))
        {
            writeln!(out, "  {label:<8} {}", plain(line))?;
        }
    }
    Ok(())
}

fn dismissal(Dismissed { spot, reason, count }: &Dismissed) -> String {
    let more = if *count > 1 { format!(" and {} like it", count - 1) } else { String::new() };
    format!("step {} rank {} {}{more}: {reason}", spot.step, spot.rank, spot.name)
}

/// What `anomaly_analyze_<time>.json` holds.
pub fn anomalies(advice: &Advice) -> Value {
    let mut by_rank = serde_json::Map::new();
    for finding in &advice.findings {
        let chain: Vec<_> = finding.within.iter().chain([&finding.spot.name]).collect();
        let entry = json!({
            "op_name": finding.spot.name,
            "data_info": { "input": finding.inputs, "output": finding.outputs },
            "construct_info": chain,
            "stack_info": finding.stack,
            "confidence": finding.confidence,
            "reason": finding.reason,
        });
        by_rank
            .entry(format!("rank_{}", finding.spot.rank))
            .or_insert(json!([]))
            .as_array_mut()
            .map(|entries| entries.push(entry));
    }
    by_rank.into()
}
