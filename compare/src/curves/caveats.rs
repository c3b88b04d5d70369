//! What could not be compared, and what else a reader should know.

use std::collections::BTreeSet;

use super::analysis::Metric;
use super::pair::{missing, usual_interval};
use super::read::Logs;
use super::series::{Point, at};

const NAMES_IN_A_NOTE: usize = 4;

pub fn gaps(judged: &[&Metric], logs: &Logs) -> Vec<String> {
    let mut gaps = Vec::new();
    type Side = fn(&Metric) -> [&[Point]; 2];
    let sides: [(_, Side); 2] = [("target", |it| [&it.target, &it.golden]), ("golden", |it| [&it.golden, &it.target])];
    for (log, side) in sides {
        let absent = names_where(judged, |metric| side(metric)[0].is_empty());
        gaps.extend(absent.map(|names| format!("the {log} log has no {names}")));
        let present = judged.iter().filter(|metric| !side(metric)[0].is_empty());
        let holes = present.map(|metric| (&metric.name[..], missing(side(metric)[0], side(metric)[1])));
        let holes: Vec<_> = holes.filter(|(_, steps)| !steps.is_empty()).collect();
        let steps: BTreeSet<_> = holes.iter().flat_map(|(_, steps)| steps).collect();
        if let (Some(first), Some(last), Some(names)) =
            (steps.first(), steps.last(), some_of(holes.iter().map(|hole| hole.0)))
        {
            let span = if first == last {
                format!("step {first}")
            } else {
                format!("{} steps from {first} to {last}", steps.len())
            };
            gaps.push(format!("the {log} log lacks {span} of {names}"));
        }
    }
    let shared = |it: &Metric| it.target.iter().filter(|point| at(&it.golden, point.step).is_some()).count();
    let apart = names_where(judged, |it| shared(it) == 0 && !it.target.is_empty() && !it.golden.is_empty());
    gaps.extend(apart.map(|names| format!("the logs share no step of {names}")));
    let uncovered = names_where(judged, |it| it.pairs.len() < shared(it));
    gaps.extend(uncovered.map(|names| format!("one log gives a mean over steps that the other lacks: {names}")));
    if logs.unplaced > 0 {
        gaps.push(format!(
            "{} printed entries match no epoch of the other log; pass trainer_state.json",
            logs.unplaced
        ));
    }
    if judged.is_empty() {
        gaps.push("these steps hold no metrics, or only those of speed and memory".into());
    }
    gaps
}

pub fn notes(judged: &[&Metric], logs: &Logs) -> Vec<String> {
    let mut notes = Vec::new();
    if logs.counts_entries {
        notes.push(
            "neither log names its steps, so logged entries are counted; trainer_state.json has the steps".into(),
        );
    }
    for (log, curves) in [("target", &logs.target), ("golden", &logs.golden)] {
        notes.extend(
            curves.redone_from.map(|step| format!("the {log} log repeats steps from {step} on; the last values count")),
        );
    }
    let mut note = |text: &str, test: fn(&Metric) -> bool| {
        notes.extend(names_where(judged, test).map(|names| format!("{text}: {names}")))
    };
    note("NaN or infinite in both logs", |it| {
        it.pairs.iter().any(|pair| !pair.target.is_finite() && !pair.golden.is_finite())
    });
    note("logged at different intervals, so compared at shared steps only", |it| {
        usual_interval(&it.target).zip(usual_interval(&it.golden)).is_some_and(|(a, b)| a != b)
    });
    note("printed with too few digits to show a difference of the tolerance's size", |it| {
        it.parts.is_none() && !it.pairs.is_empty() && it.pairs.iter().all(|pair| pair.is_coarse)
    });
    notes
}

fn names_where(metrics: &[&Metric], test: impl Fn(&Metric) -> bool) -> Option<String> {
    some_of(metrics.iter().filter(|metric| test(metric)).map(|metric| &metric.name[..]))
}

pub fn some_of<'a>(mut names: impl Iterator<Item = &'a str>) -> Option<String> {
    let first = names.by_ref().take(NAMES_IN_A_NOTE).collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => (!first.is_empty()).then_some(first),
        more => Some(format!("{first} and {more} more")),
    }
}
