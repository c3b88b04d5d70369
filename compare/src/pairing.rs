//! Which step and rank of one dump stands for which of the other. An ATB model's passes are left to `align::atb`.

use std::collections::BTreeMap;

use tensortap_format::entry::Step;
use tensortap_format::layout::RankFolder;

use crate::align::{GOLDEN, TARGET};
use crate::read::{Dump, Extent, Unit};

/// What is compared in one go.
#[derive(Clone, Copy, Default)]
pub struct Pair<'a> {
    pub units: [Option<&'a Unit>; 2],
    /// If a side is an ATB model, which forward pass of each unit.
    pub passes: Option<[usize; 2]>,
    /// All ranks of the step, if they are joined. `units` are then the first of them.
    pub ranks: Option<[&'a [Unit]; 2]>,
}

impl<'a> Pair<'a> {
    pub fn unit(&self) -> &'a Unit {
        self.units[TARGET].or(self.units[GOLDEN]).expect("a pair has a side")
    }

    pub fn golden_place(&self) -> Option<(Step, RankFolder, Option<usize>)> {
        self.units[GOLDEN].map(|golden| (golden.step, golden.folder, self.passes.map(|passes| passes[GOLDEN])))
    }
}

/// By step and rank. What the user named on both sides is paired whatever its number, and what was
/// named on one side picks its like from the other.
pub fn of_units(dumps: [&Dump; 2]) -> Vec<Pair<'_>> {
    let names_step = dumps.map(|dump| dump.extent != Extent::Run);
    let names_rank = dumps.map(|dump| dump.extent == Extent::Rank);
    let mut pairs = BTreeMap::<(Option<Step>, Option<RankFolder>), Pair>::new();
    for side in [TARGET, GOLDEN] {
        let named = dumps[1 - side].units.first();
        for unit in &dumps[side].units {
            let is_picked = (names_step != [side == GOLDEN, side == TARGET]
                || named.is_some_and(|named| named.step == unit.step))
                && (names_rank != [side == GOLDEN, side == TARGET]
                    || named.is_some_and(|named| named.folder == unit.folder));
            if is_picked {
                let key =
                    ((names_step != [true; 2]).then_some(unit.step), (names_rank != [true; 2]).then_some(unit.folder));
                pairs.entry(key).or_default().units[side] = Some(unit);
            }
        }
    }
    pairs.into_values().collect()
}

/// One pair for each step, with all its ranks.
pub fn of_joined_steps<'a>(dumps: [&'a Dump; 2]) -> Vec<Pair<'a>> {
    let as_pair = |ranks: [&'a [Unit]; 2]| Pair {
        units: ranks.map(<[Unit]>::first),
        passes: None,
        ranks: Some(ranks).filter(|ranks| ranks.iter().all(|units| !units.is_empty())),
    };
    ranks_of_steps(dumps).into_iter().map(as_pair).collect()
}

/// Steps pair as they do for twins.
fn ranks_of_steps(dumps: [&Dump; 2]) -> Vec<[&[Unit]; 2]> {
    match dumps.map(|dump| dump.extent != Extent::Run) {
        [true, true] => vec![dumps.map(|dump| &dump.units[..])],
        [true, false] => vec![[&dumps[TARGET].units, ranks_like(dumps[GOLDEN], &dumps[TARGET].units)]],
        [false, true] => vec![[ranks_like(dumps[TARGET], &dumps[GOLDEN].units), &dumps[GOLDEN].units]],
        [false, false] => {
            let by_step: BTreeMap<_, _> =
                dumps.iter().flat_map(|dump| &dump.units).map(|unit| (unit.step, unit)).collect();
            by_step.into_values().map(|unit| dumps.map(|dump| ranks_like(dump, std::slice::from_ref(unit)))).collect()
        }
    }
}

/// The dump's ranks in the step of `units`, or in the only step that was named.
pub fn ranks_like<'a>(dump: &'a Dump, units: &[Unit]) -> &'a [Unit] {
    let step = if dump.extent == Extent::Run { units.first() } else { dump.units.first() }.map(|unit| unit.step);
    let rest = &dump.units[dump.units.partition_point(|unit| Some(unit.step) < step)..];
    &rest[..rest.partition_point(|unit| Some(unit.step) == step)]
}
