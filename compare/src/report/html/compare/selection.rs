//! Which of a unit's rows a page holds, if it cannot hold all.

use foldhash::HashMap;

use crate::align::{GOLDEN, TARGET};
use crate::metrics::{Difference, Measured};
use crate::model::ValueIx;
use crate::report::columns::Row;
use crate::verdict::{Judgement, Standing};

const MAX_ROWS: usize = 10_000;
/// On each side of the first finding.
const NEIGHBOURS: u32 = 250;
/// The worst row of each stretch is kept, so that the plot loses no peak.
const STRETCHES: usize = 2000;
/// Of the rows where an error was introduced, and of those that were not compared.
const MAX_OF_A_KIND: usize = 1000;

/// From the most wanted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claim {
    Culprit,
    Introduced,
    Neighbour,
    WorstOfStretch,
    WorstOfModule,
    NotCompared,
    ModuleResult,
    Other,
}

/// The value that the page opens at.
pub fn focus(judgement: &Judgement) -> Option<ValueIx> {
    judgement.culprit().or(judgement.findings.first().copied()).map(|finding| finding.value)
}

/// Positions in `rows`, which begin with the target's values in order. The most wanted come first.
pub fn most_wanted(rows: &[Row], measured: &Measured, judgement: &Judgement) -> Vec<usize> {
    let (target, focus) = (measured.target(), focus(judgement));
    let error = |value: ValueIx| measured.difference(value).map_or(0.0, Difference::severity);
    let (mut introduced, mut not_compared) = (0..MAX_OF_A_KIND, 0..MAX_OF_A_KIND);
    let mut claims = Vec::from_iter(rows.iter().map(|row| {
        let standing = row[TARGET].filter(|_| row[GOLDEN].is_some()).map(|value| judgement.ruling(value).standing);
        match (row[TARGET], standing.unwrap_or_default()) {
            (Some(value), _) if Some(value) == focus => Claim::Culprit,
            (_, Standing::Introduced) if introduced.next().is_some() => Claim::Introduced,
            (Some(value), _) if focus.is_some_and(|focus| focus.0.abs_diff(value.0) <= NEIGHBOURS) => Claim::Neighbour,
            (_, Standing::NotCompared) if not_compared.next().is_some() => Claim::NotCompared,
            (Some(value), _) if target[value].role.is_result() && target[target[value].call].is_boundary() => {
                Claim::ModuleResult
            }
            _ => Claim::Other,
        }
    }));

    let mut worst = HashMap::default();
    let stretch = target.values.len().div_ceil(STRETCHES);
    for value in target.value_indices().filter(|&value| target[value].role.is_result()) {
        let (call, own) = (&target[target[value].call], (error(value), value));
        let of_module = call.is_boundary().then_some((Some(&*call.name), 0));
        for group in [(None, value.0 as usize / stretch)].into_iter().chain(of_module) {
            let known = worst.entry(group).or_insert(own);
            *known = if own.0 > known.0 { own } else { *known };
        }
    }
    for ((module, _), (_, value)) in worst {
        let claim = &mut claims[value.0 as usize];
        *claim = (*claim).min(if module.is_some() { Claim::WorstOfModule } else { Claim::WorstOfStretch });
    }

    // Among equals, those near the culprit go first.
    let centre = focus.map_or(0, |focus| focus.0 as usize);
    let mut wanted =
        Vec::from_iter(claims.into_iter().zip(0usize..).map(|(claim, at)| (claim, at.abs_diff(centre), at)));
    if wanted.len() > MAX_ROWS {
        wanted.select_nth_unstable(MAX_ROWS);
        wanted.truncate(MAX_ROWS);
    }
    wanted.sort_unstable();
    wanted.into_iter().map(|(.., at)| at).collect()
}
