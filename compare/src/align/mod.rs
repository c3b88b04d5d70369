//! Deciding which value of the golden run each value of the target stands for.
//!
//! Pairing goes by structure: never by call counter, and never by what a call returned.
//! Arrays of two hold the target's item first.

pub mod atb;
mod boundaries;
mod comparable;
mod keywords;
pub mod layout;
mod mapping;
mod operators;
mod path;
mod recompute;
mod renames;
mod rules;
mod sequence;
mod signature;

use std::borrow::Cow;
use std::collections::BTreeSet;

use foldhash::{HashMap, HashMapExt, HashSet};
use tensortap_format::Section;
use tensortap_format::entry::Role;

use crate::model::{CallIx, Trace, ValueIx};
pub use comparable::Comparable;
use comparable::Pairs;
pub use mapping::Mappings;
pub use path::unwrapped;
use recompute::Originals;
use renames::Renames;
pub use signature::has_gradients;

pub const TARGET: usize = 0;
pub const GOLDEN: usize = 1;
pub const SIDE_NAMES: [&str; 2] = ["target", "golden"];

pub trait Position: Copy + PartialEq {
    fn position(self) -> usize;
}

impl Position for CallIx {
    fn position(self) -> usize {
        self.0 as usize
    }
}

impl Position for ValueIx {
    fn position(self) -> usize {
        self.0 as usize
    }
}

pub struct Partners<I>([Vec<Option<I>>; 2]);

impl<I: Position> Partners<I> {
    fn new(lengths: [usize; 2]) -> Self {
        Self(lengths.map(|length| vec![None; length]))
    }

    fn join(&mut self, target: I, golden: I) {
        self.0[TARGET][target.position()] = Some(golden);
        self.0[GOLDEN][golden.position()].get_or_insert(target);
    }

    /// Gives these targets these partners, whichever they had.
    fn overrule(&mut self, pairs: &[[I; 2]]) {
        for &[target, _] in pairs {
            let former = self.of(TARGET, target);
            if let Some(former) = former.filter(|&former| self.of(GOLDEN, former) == Some(target)) {
                self.0[GOLDEN][former.position()] = None;
            }
        }
        pairs.iter().for_each(|&[target, golden]| self.join(target, golden));
    }

    /// The item on the other side.
    pub fn of(&self, side: usize, item: I) -> Option<I> {
        self.0[side][item.position()]
    }
}

/// The target's call, the role, the slot, and which backward pass it is.
type ValueKey<'a> = (CallIx, Role, Cow<'a, str>, u32);

pub struct Alignment {
    pub calls: Partners<CallIx>,
    pub values: Partners<ValueIx>,
    originals: [Originals; 2],
    renames: Renames,
    excused: [HashSet<CallIx>; 2],
    pub inferred: layout::Inferred,
}

impl Alignment {
    pub fn of(traces: [&Trace; 2], mappings: &Mappings) -> Self {
        let mut alignment = Self::from_pairs(traces, Pairs::default(), mappings);
        boundaries::pair(traces, &alignment.renames, &mut alignment.calls);
        operators::pair(traces, &alignment.originals, &mut alignment.calls);
        alignment.pair_values(traces);
        keywords::pair(traces, &alignment.calls, &mut alignment.values);
        alignment.pair_parameter_gradients(traces);
        alignment.values.overrule(&alignment.renames.rows);
        alignment
    }

    fn from_pairs(traces: [&Trace; 2], pairs: Pairs, mappings: &Mappings) -> Self {
        let mut calls = Partners::new(traces.map(|trace| trace.calls.len()));
        let mut values = Partners::new(traces.map(|trace| trace.values.len()));
        pairs.calls.iter().rev().for_each(|&[target, golden]| calls.join(target, golden));
        pairs.values.iter().for_each(|&[target, golden]| values.join(target, golden));
        let renames = Renames::of(traces, mappings);
        values.overrule(&renames.rows);
        Self {
            calls,
            values,
            originals: traces.map(Originals::find),
            renames,
            excused: pairs.excused,
            inferred: pairs.inferred,
        }
    }

    /// Whether the other kind of run never has such a call.
    pub fn is_excused(&self, side: usize, call: CallIx) -> bool {
        self.excused[side].contains(&call)
    }

    /// The entries of the mappings that led to something in both runs.
    pub fn matched_entries(&self) -> &BTreeSet<usize> {
        &self.renames.matched
    }

    /// A weight's name, spelled alike for both sides.
    pub fn weight_key(&self, side: usize, trace: &Trace, value: ValueIx) -> String {
        self.renames.key(side, &trace.weight_name(value)).into()
    }

    /// The call itself, unless it is a recomputation of another.
    pub fn original(&self, side: usize, call: CallIx) -> CallIx {
        self.originals[side].of(call)
    }

    fn pair_values(&mut self, traces: [&Trace; 2]) {
        let mut values = Partners::new(traces.map(|trace| trace.values.len()));
        let [targets, goldens] = [TARGET, GOLDEN].map(|side| self.keyed_values(traces[side], side));
        let mut by_key = HashMap::with_capacity(goldens.len());
        for (value, key) in &goldens {
            by_key.entry(key).or_insert(*value);
        }
        for (target, key) in &targets {
            if let Some(&golden) = by_key.get(key) {
                values.join(*target, golden);
            }
        }
        // The golden run's recomputed values repeat its own, which are paired.
        let mut repeats =
            goldens.iter().filter(|(value, _)| traces[GOLDEN][traces[GOLDEN][*value].call].recomputed).peekable();
        if repeats.peek().is_some() {
            let first_targets: HashMap<_, _> = targets.iter().rev().map(|(value, key)| (key, *value)).collect();
            repeats.for_each(|(golden, key)| values.0[GOLDEN][golden.position()] = first_targets.get(key).copied());
        }
        self.values = values;
    }

    fn keyed_values<'a>(&'a self, trace: &'a Trace, side: usize) -> Vec<(ValueIx, ValueKey<'a>)> {
        let mut passes = HashMap::default();
        let keyed = trace.value_indices().filter_map(|index| {
            let value = &trace[index];
            let own = self.original(side, value.call);
            let other = self.calls.of(side, own).filter(|_| value.role != Role::ParameterGrad)?;
            let slot = self.renames.slot(side, trace, index);
            let mut pass = 0;
            if value.role.section() == Section::Backward {
                pass = *passes.entry((own, value.role, &value.slot)).and_modify(|pass| *pass += 1).or_insert(0);
            }
            Some((index, (if side == TARGET { own } else { other }, value.role, slot, pass)))
        });
        keyed.collect()
    }

    /// These accumulate, and checkpointing changes how often. Only the last is then the same on both sides.
    fn pair_parameter_gradients(&mut self, traces: [&Trace; 2]) {
        let mut histories: HashMap<String, [Vec<ValueIx>; 2]> = HashMap::default();
        for (side, trace) in traces.into_iter().enumerate() {
            for value in trace.value_indices().filter(|&value| trace[value].role == Role::ParameterGrad) {
                histories.entry(self.weight_key(side, trace, value)).or_default()[side].push(value);
            }
        }
        for [targets, goldens] in histories.into_values() {
            let count = if targets.len() == goldens.len() { targets.len() } else { 1 };
            let pairs = targets.iter().rev().zip(goldens.iter().rev()).take(count);
            pairs.for_each(|(&target, &golden)| self.values.join(target, golden));
        }
    }
}
