//! Steps by ranks.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use tensortap_format::entry::{Rank, Step};

use crate::metrics::Measured;
use crate::read::Unit;
use crate::report::html::Short;
use crate::verdict::{Judgement, Standing};

/// Beyond these, a cell stands for a block of steps or ranks.
const MAX_STEPS: usize = 32;
const MAX_RANKS: usize = 64;

/// From the one that matters most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Introduced,
    /// An error was introduced, but only after one arrived from another rank.
    IntroducedLater,
    Received,
    Inherited,
    NotCompared,
    Rounding,
    Identical,
}

/// What is kept of every unit.
#[derive(Clone, Copy)]
pub struct Outline {
    step: Step,
    rank: Rank,
    pub state: State,
    worst: f64,
}

#[derive(Serialize)]
pub struct Heat {
    /// The first and last of each block.
    steps: Vec<[Step; 2]>,
    ranks: Vec<[Rank; 2]>,
    /// The blocks of steps and ranks, and the worst state and error in them.
    cells: Vec<(usize, usize, State, Short)>,
}

impl Outline {
    pub fn of(unit: &Unit, measured: &Measured, judgement: &Judgement) -> Self {
        let has = |standing| judgement.rulings.iter().any(|ruling| ruling.standing == standing);
        let state = match (judgement.culprit(), judgement.findings.first()) {
            (Some(made_here), _) if judgement.follows_an_arrival(&made_here) => State::IntroducedLater,
            (Some(_), _) => State::Introduced,
            (None, Some(_)) => State::Received,
            _ if has(Standing::Inherited) => State::Inherited,
            _ if has(Standing::Rounding) => State::Rounding,
            _ if has(Standing::Identical) => State::Identical,
            _ => State::NotCompared,
        };
        // A gradient that is zero in theory is all noise, and would colour every cell alike.
        let telling = measured.target().value_indices().filter(|&value| match judgement.ruling(value) {
            ruling if ruling.standing == Standing::Rounding => ruling.allowed < 1.0,
            ruling => matches!(ruling.standing, Standing::Introduced | Standing::Inherited),
        });
        let worst = telling.filter_map(|value| Some(measured.difference(value)?.severity())).fold(0.0, f64::max);
        Self { step: unit.step, rank: unit.folder.rank, state, worst }
    }
}

impl Heat {
    pub fn of(outlines: Vec<Outline>) -> Self {
        let steps = blocks(outlines.iter().map(|outline| outline.step), MAX_STEPS);
        let ranks = blocks(outlines.iter().map(|outline| outline.rank), MAX_RANKS);
        let mut cells = BTreeMap::new();
        for Outline { step, rank, state, worst } in outlines {
            let place =
                (steps.partition_point(|block| block[1] < step), ranks.partition_point(|block| block[1] < rank));
            let cell = cells.entry(place).or_insert((state, worst));
            *cell = (cell.0.min(state), cell.1.max(worst));
        }
        let cells = cells.into_iter().map(|((step, rank), (state, worst))| (step, rank, state, Short(worst)));
        Self { steps, ranks, cells: cells.collect() }
    }
}

fn blocks<T: Copy + Ord>(numbers: impl Iterator<Item = T>, most: usize) -> Vec<[T; 2]> {
    let numbers = Vec::from_iter(numbers.collect::<BTreeSet<_>>());
    numbers.chunks(numbers.len().div_ceil(most).max(1)).map(|block| [block[0], block[block.len() - 1]]).collect()
}
