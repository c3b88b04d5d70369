//! Which forward pass of one dump stands for which of the other.
//!
//! ATB counts prefill and decode apart, and a warm-up shifts either count. So passes pair by the tokens that they
//! were fed, and by their folders' numbers only where the dumps do not show the tokens.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rayon::prelude::*;
use tensortap_format::entry::Step;
use tensortap_format::layout::RankFolder;

use super::passes::{self, Tokens, is_prefill};
use crate::Result;
use crate::align::sequence::align;
use crate::align::{GOLDEN, SIDE_NAMES, TARGET};
use crate::read::atb::is_atb;
use crate::read::{Detail, Dump, Extent, Unit};

/// A pass, by its unit and its number there.
#[derive(Clone, Copy)]
pub struct Scheduled<'a> {
    pub unit: &'a Unit,
    pub number: usize,
    tokens: Option<Tokens>,
    is_prefill: bool,
}

#[derive(Default)]
pub struct Schedule<'a> {
    pub pairs: Vec<[Scheduled<'a>; 2]>,
    /// What is said of the passes that have no partner. These could hide a fault.
    pub missing: Vec<(String, Scheduled<'a>)>,
    pub notes: Vec<(String, Scheduled<'a>)>,
}

impl std::fmt::Display for Scheduled<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}{}", self.unit, if self.is_prefill { " (prefill)" } else { "" })
    }
}

impl<'a> Schedule<'a> {
    pub fn of(dumps: [&'a Dump; 2]) -> Result<Self> {
        let mut schedule = Self::default();
        for units in processes(dumps) {
            schedule.add(dumps, [&outline(&units[TARGET])?, &outline(&units[GOLDEN])?]);
        }
        Ok(schedule)
    }

    fn add(&mut self, dumps: [&Dump; 2], passes: [&[Scheduled<'a>]; 2]) {
        let names_step = dumps.map(|dump| dump.extent != Extent::Run);
        let (mut pairs, parted) = by_tokens(passes);
        let is_by_tokens = !pairs.is_empty() && !prompts_differ(passes, &pairs);
        if !is_by_tokens {
            pairs = by_folders(passes, names_step == [true; 2]);
        }
        pairs.sort();
        for side in [TARGET, GOLDEN] {
            let paired: BTreeSet<_> = pairs.iter().map(|pair| pair[side]).collect();
            // A token that is named on one side picks its like from a run, or from a PyTorch step of many passes.
            let was_not_picked =
                names_step[1 - side] && (!names_step[side] || !dumps[side].is_atb()) && !pairs.is_empty();
            for (index, &pass) in passes[side].iter().enumerate().filter(|(index, _)| !paired.contains(index)) {
                let name = SIDE_NAMES[side];
                match () {
                    () if was_not_picked => {}
                    () if is_by_tokens && is_warm_up(passes[side], index, &paired) => {
                        self.notes.push((format!("warm-up passes in the {name} were left out"), pass));
                    }
                    () if is_by_tokens && parted[side].contains(&index) => {
                        let why = "the runs were fed different tokens, so these passes were not compared";
                        self.missing.extend((side == TARGET).then(|| (why.into(), pass)));
                    }
                    () => self.missing.push((format!("passes in the {name} only"), pass)),
                }
            }
        }
        self.pairs.extend(pairs.iter().map(|pair| [TARGET, GOLDEN].map(|side| passes[side][pair[side]])));
    }
}

/// Whether the last prompts of both runs are known and have no partner. Tokens that agree after them do so by chance.
fn prompts_differ(passes: [&[Scheduled]; 2], pairs: &[[usize; 2]]) -> bool {
    [TARGET, GOLDEN].into_iter().all(|side| {
        let last =
            passes[side].iter().rposition(|pass| pass.tokens.is_some_and(|tokens| tokens.count > 1 && pass.is_prefill));
        last.is_some_and(|last| pairs.iter().all(|pair| pair[side] != last))
    })
}

/// A model's first pass, if the same model ran again in a pass that has a partner.
fn is_warm_up(passes: &[Scheduled], index: usize, paired: &BTreeSet<usize>) -> bool {
    let pass = &passes[index];
    pass.unit.step == Step(0) && paired.range(index..).any(|&later| passes[later].is_prefill == pass.is_prefill)
}

/// Two runs are often on different devices, so equally many processes pair in order.
fn processes(dumps: [&Dump; 2]) -> Vec<[Vec<&Unit>; 2]> {
    let folders = dumps.map(|dump| Vec::from_iter(BTreeSet::from_iter(dump.units.iter().map(|unit| unit.folder))));
    let names_process = dumps.map(|dump| dump.extent == Extent::Rank);
    let mut processes = BTreeMap::<RankFolder, [Vec<&Unit>; 2]>::new();
    for side in [TARGET, GOLDEN] {
        for unit in &dumps[side].units {
            let position = folders[side].binary_search(&unit.folder).expect("it was collected");
            let folder = if folders[0].len() == folders[1].len() { folders[TARGET][position] } else { unit.folder };
            if !names_process[1 - side] || folders[side].len() == 1 || folders[1 - side].contains(&folder) {
                processes.entry(folder).or_default()[side].push(unit);
            }
        }
    }
    processes.into_values().collect()
}

fn outline<'a>(units: &[&'a Unit]) -> Result<Vec<Scheduled<'a>>> {
    let of_unit = |&unit: &&'a Unit| {
        let trace = unit.read_as_recorded(Detail::Outline)?;
        let describe = |(number, roots): (usize, &Vec<_>)| {
            let tokens = passes::tokens(&trace, roots);
            let is_prefill = match is_atb(&trace) {
                true => roots.iter().any(|&root| is_prefill(&trace[root].class)),
                false => tokens.is_some_and(|tokens| tokens.count > 1),
            };
            Scheduled { unit, number, tokens, is_prefill }
        };
        let mut found: Vec<_> = passes::of(&trace).iter().enumerate().map(describe).collect();
        // A damaged unit must still be heard of.
        if found.is_empty() && !trace.gaps.is_empty() {
            found.push(Scheduled { unit, number: 0, tokens: None, is_prefill: false });
        }
        Ok(found)
    };
    let outlines: Vec<Result<_>> = units.par_iter().map(of_unit).collect();
    Ok(outlines.into_iter().collect::<Result<Vec<_>>>()?.concat())
}

/// Also gives the passes from the first on for which the two runs had drawn different tokens. Later tokens may agree
/// again, but the caches do not.
fn by_tokens(passes: [&[Scheduled]; 2]) -> (Vec<[usize; 2]>, [BTreeSet<usize>; 2]) {
    let mut streams = BTreeMap::<u64, [Vec<usize>; 2]>::new();
    for side in [TARGET, GOLDEN] {
        for (index, pass) in passes[side].iter().enumerate() {
            pass.tokens.into_iter().for_each(|tokens| streams.entry(tokens.count).or_default()[side].push(index));
        }
    }
    let (mut pairs, mut parted) = (Vec::new(), <[BTreeSet<usize>; 2]>::default());
    for stream in streams.values() {
        let (start, length) =
            longest_agreement([0, 1].map(|side| stream[side].iter().map(|&at| passes[side][at]).collect()));
        pairs.extend((0..length).map(|offset| [0, 1].map(|side| stream[side][start[side] + offset])));
        let rest = [0, 1].map(|side| stream[side].get(start[side] + length..).unwrap_or_default());
        if rest.iter().all(|rest| !rest.is_empty()) {
            parted.iter_mut().zip(rest).for_each(|(parted, rest)| parted.extend(rest));
        }
    }
    (pairs, parted)
}

/// Where the two sides begin to be fed the same tokens, and for how many passes. One dump may begin later than the
/// other, and either may begin with a warm-up.
fn longest_agreement(sides: [Vec<Scheduled>; 2]) -> ([usize; 2], usize) {
    let length_from = |start: [usize; 2]| {
        let [targets, goldens] = [0, 1].map(|side| sides[side].iter().skip(start[side]));
        targets.zip(goldens).take_while(|(target, golden)| target.tokens == golden.tokens).count()
    };
    let warm = sides.each_ref().map(|side| usize::from(side.len() > 1 && side[0].unit.step == Step(0)));
    let later_target = (0..sides[0].len()).flat_map(|at| [[at, 0], [at, warm[1]]]);
    let later_golden = (0..sides[1].len()).flat_map(|at| [[0, at], [warm[0], at]]);
    let shift = |start: [usize; 2]| sides[0][start[0]].unit.step.0.abs_diff(sides[1][start[1]].unit.step.0);
    // One token that both runs drew, at places far apart, is chance.
    let is_sure = |&start: &[usize; 2]| match length_from(start) {
        1 => shift(start) <= 1 || sides.iter().any(|side| side.len() == 1),
        length => length > 1,
    };
    // A warm-up may be fed what the real pass is, so of equally long stretches that behind it is taken.
    let behind_warm_ups = |start: [usize; 2]| start[0].min(warm[0]) + start[1].min(warm[1]);
    let merit = |&start: &[usize; 2]| (length_from(start), behind_warm_ups(start), Reverse((shift(start), start)));
    let start = later_target.chain(later_golden).filter(is_sure).max_by_key(merit);
    start.map_or(([0; 2], 0), |start| (start, length_from(start)))
}

fn by_folders(passes: [&[Scheduled]; 2], is_any_number: bool) -> Vec<[usize; 2]> {
    let indices = passes.map(|passes| Vec::from_iter(0..passes.len()));
    let key = |level: usize, side: usize, index: usize| {
        let pass = &passes[side][index];
        ((!is_any_number).then_some(pass.unit.step), level == 0 && pass.is_prefill)
    };
    let mut pairs = Vec::new();
    align([&indices[TARGET], &indices[GOLDEN]], 0..2, &key, &mut |target, golden| pairs.push([target, golden]));
    pairs
}
