//! The short answer for a terminal.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use super::percent;
use crate::metrics::Evidence;
use crate::verdict::{Answer, Culprit, Graphs, Ranked, Verdict};

const MAX_REMARKS: usize = 8;
const MAX_RANKED: usize = 5;

/// Names and source lines come from a dump, and must not be able to steer the terminal.
pub fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn write_answer(out: &mut dyn Write, answer: &Answer) -> io::Result<()> {
    match (&answer.culprit, answer.verdict) {
        (Some(culprit), _) => write_culprit(out, culprit)?,
        (None, Verdict::Identical) => writeln!(out, "identical: every value has the same bits in both runs")?,
        (None, Verdict::WithinNoise) => {
            let noise = if answer.graphs.is_some() { "rounding or quantisation" } else { "rounding" };
            writeln!(out, "within_noise: {noise} explains every difference")?;
        }
        (None, _) => writeln!(out, "undetermined: no fault was found, but data is missing")?,
    }
    write_list(out, "Missing", &answer.missing)?;
    let ranked: Vec<_> = answer.ranking.iter().take(MAX_RANKED).map(ranked).collect();
    if let Some(Graphs { unpaired, .. }) = &answer.graphs {
        write_list(out, "Layers by the error that they introduce", &ranked)?;
        write_list(out, "Unpaired in the target", &grouped(&unpaired.target))?;
        write_list(out, "Unpaired in the golden run", &grouped(&unpaired.golden))?;
    } else if answer.culprit.is_some() && ranked.len() > 1 {
        write_list(out, "Most error added in forward", &ranked)?;
    }
    write_list(out, "Notes", &answer.notes)?;

    let coverage = &answer.coverage;
    let by = match answer.evidence {
        Some(Evidence::Elements) => " element by element",
        Some(Evidence::Sketches) => " by their summaries",
        Some(Evidence::Statistics) => " by max, min, mean and norm alone",
        None => "",
    };
    write!(out, "\nCompared {} values{by}", coverage.paired - coverage.incomparable)?;
    writeln!(
        out,
        "; {} are in the target only and {} in the golden run only.",
        coverage.target_only, coverage.golden_only
    )?;
    if let (Some(sensitivity), Verdict::WithinNoise) = (answer.sensitivity, answer.verdict) {
        let backward = sensitivity.backward.map(|error| format!(", or a gradient by less than {},", percent(error)));
        let scale =
            sensitivity.scale.map(|error| format!(", or a quantisation scale by less than {},", percent(error)));
        let forward = percent(sensitivity.forward);
        writeln!(
            out,
            "A fault that changes an output by less than {forward}{} could go unseen.",
            backward.or(scale).unwrap_or_default()
        )?;
    }
    match &answer.reports[..] {
        [] => Ok(()),
        [first, rest @ ..] if rest.len() > 2 => {
            writeln!(out, "Every row: {first} and {} more files", rest.len())
        }
        reports => reports.iter().try_for_each(|report| writeln!(out, "Every row: {report}")),
    }
}

/// The lines that msit logs.
pub fn write_layer_types(out: &mut dyn Write, answer: &Answer) -> io::Result<()> {
    answer.graphs.iter().flat_map(|graphs| &graphs.layer_types).try_for_each(|types| {
        writeln!(out, "golden_layer_type: {}\nmy_layer_type: {}\n", plain(&types.golden), plain(&types.target))
    })
}

fn ranked(Ranked { module, introduced, layer, operation, unexplained }: &Ranked) -> String {
    let layer = layer.map(|layer| format!(" (layer {layer})")).unwrap_or_default();
    let inner =
        operation.as_deref().map(|path| path.strip_prefix(module).unwrap_or(path).trim_start_matches(['/', '.']));
    let inner = inner.map(|path| format!(" in {path}")).unwrap_or_default();
    let mark = if *unexplained { ", unexplained" } else { "" };
    format!("{:>8}  {}{layer}{inner}{mark}", percent(*introduced), module_name(module))
}

/// One line for the paths that differ only in their numbers, as from layer to layer.
fn grouped(paths: &BTreeSet<String>) -> Vec<String> {
    let mut groups = BTreeMap::<String, (&str, usize)>::new();
    paths.iter().for_each(|path| groups.entry(path.replace(char::is_numeric, "")).or_insert((path, 0)).1 += 1);
    let line = |(first, count): (&str, usize)| {
        if count > 1 { format!("{first}, and {} like it", count - 1) } else { first.into() }
    };
    groups.into_values().map(line).collect()
}

fn write_culprit(out: &mut dyn Write, culprit: &Culprit) -> io::Result<()> {
    let Culprit { step, rank, .. } = culprit;
    writeln!(
        out,
        "diverged: {}, {}, step {step}, rank {rank}\n",
        plain(module_name(&culprit.module)),
        culprit.phase.name()
    )?;
    let token = culprit.token.map(|token| token.to_string()).unwrap_or_default();
    let lines = [
        ("record", culprit.name.as_str()),
        ("source", &culprit.source),
        ("", &culprit.code),
        ("defined", culprit.defined_at.as_deref().unwrap_or_default()),
        ("token", &token),
        ("why", &culprit.reason),
    ];
    lines
        .iter()
        .filter(|(_, text)| !text.is_empty())
        .try_for_each(|(label, text)| writeln!(out, "  {label:<8} {}", plain(text)))
}

pub fn module_name(path: &str) -> &str {
    if path.is_empty() { "outside any submodule" } else { path }
}

pub fn write_list(out: &mut dyn Write, title: &str, items: &[String]) -> io::Result<()> {
    if !items.is_empty() {
        writeln!(out, "\n{title}:")?;
    }
    items.iter().take(MAX_REMARKS).try_for_each(|item| writeln!(out, "  {}", plain(item)))?;
    if items.len() > MAX_REMARKS {
        writeln!(out, "  and {} more; see --json", items.len() - MAX_REMARKS)?;
    }
    Ok(())
}
