//! What the mappings make of one target's names: the golden run's name for each module and weight.

use std::borrow::Cow;
use std::collections::BTreeSet;

use foldhash::{HashMap, HashSet};
use tensortap_format::entry::{Kind, Role};

use super::mapping::{Entry, Mappings};
use super::path::unwrapped;
use super::rules::Rules;
use super::{GOLDEN, TARGET};
use crate::model::{Trace, ValueIx};

#[derive(Default)]
pub struct Renames {
    /// Only those that change.
    paths: HashMap<String, String>,
    /// The pairs that the data mapping names.
    pub rows: Vec<[ValueIx; 2]>,
    /// The entries that led to something in the golden run.
    pub matched: BTreeSet<usize>,
}

impl Renames {
    pub fn of(traces: [&Trace; 2], mappings: &Mappings) -> Self {
        let mut renames = Self::default();
        if mappings.labels.is_empty() {
            return renames;
        }
        renames.find_rows(traces, &mappings.rows);
        let paths = traces.map(paths);
        let known = paths.each_ref().map(|paths| paths.iter().map(|path| unwrapped(path)).collect::<HashSet<_>>());
        let mut rules = Rules::new(traces[TARGET], mappings);
        // A row of a module or weight that each run knows by another name brings the rest of it along.
        for [target, golden] in renames.rows.iter().flat_map(|&row| owners(traces, row)) {
            if !known[GOLDEN].contains(&*target) && !known[TARGET].contains(&*golden) {
                rules.implied.entry(target).or_insert(golden);
            }
        }
        for path in &paths[TARGET] {
            let (golden, used) = rules.apply(path);
            if known[GOLDEN].contains(&*golden) {
                renames.matched.extend(used);
            }
            if golden != unwrapped(path) {
                renames.paths.insert(path.clone(), golden);
            }
        }
        renames
    }

    /// The name under which a module or weight of this side is paired.
    pub fn key<'a>(&'a self, side: usize, path: &'a str) -> Cow<'a, str> {
        if side == TARGET && self.changes(path) { Cow::from(&self.paths[path]) } else { unwrapped(path) }
    }

    pub fn changes(&self, path: &str) -> bool {
        self.paths.contains_key(path)
    }

    /// The name under which a value is paired within its call.
    pub fn slot<'a>(&'a self, side: usize, trace: &'a Trace, value: ValueIx) -> Cow<'a, str> {
        let (slot, call) = (&*trace[value].slot, &trace[trace[value].call]);
        if call.kind == Kind::Optimizer {
            return self.key(side, slot);
        }
        let renamed = || {
            let (weight, module) = (self.paths.get(&trace.weight_name(value))?, self.key(side, &call.name));
            if module.is_empty() { Some(&**weight) } else { weight.strip_prefix(&*module)?.strip_prefix('.') }
        };
        let may_change = side == TARGET && !self.paths.is_empty() && is_weight(trace, value);
        may_change.then(renamed).flatten().unwrap_or(slot).into()
    }

    fn find_rows(&mut self, traces: [&Trace; 2], entries: &[Entry]) {
        if entries.is_empty() {
            return;
        }
        // msprobe spells a keyword argument in two ways, depending on the task.
        let spelled = |name: &str| name.replace(".kwargs.", ".input.");
        let by_name = traces.map(|trace| {
            let mut by_name = HashMap::<_, Vec<_>>::default();
            for value in trace.value_indices() {
                by_name.entry(spelled(&trace.value_name(value))).or_default().push(value);
            }
            by_name
        });
        for entry in entries {
            let sides = by_name[TARGET].get(&spelled(&entry.target)).zip(by_name[GOLDEN].get(&spelled(&entry.golden)));
            if let Some((targets, goldens)) = sides {
                // A gradient has the same name in each backward pass.
                self.rows.extend(targets.iter().rev().zip(goldens.iter().rev()).map(|(&a, &b)| [a, b]));
                self.matched.insert(entry.id);
            }
        }
    }
}

fn is_weight(trace: &Trace, value: ValueIx) -> bool {
    matches!(trace[value].role, Role::Parameter | Role::Buffer | Role::ParameterGrad)
        || trace[trace[value].call].kind == Kind::Optimizer
}

/// Those of all modules and weights.
fn paths(trace: &Trace) -> HashSet<String> {
    let modules = trace.calls.iter().filter(|call| call.kind == Kind::Module).map(|call| call.name.to_string());
    let weights = trace.value_indices().filter(|&value| is_weight(trace, value)).map(|value| trace.weight_name(value));
    modules.chain(weights).collect()
}

/// The modules, and the weights, that a pair of rows shows to be counterparts.
fn owners(traces: [&Trace; 2], row: [ValueIx; 2]) -> impl Iterator<Item = [String; 2]> {
    let values = [TARGET, GOLDEN].map(|side| &traces[side][row[side]]);
    let calls = [TARGET, GOLDEN].map(|side| &traces[side][values[side].call]);
    let are_alike = values[TARGET].role == values[GOLDEN].role && calls.iter().all(|call| call.kind == Kind::Module);
    let modules = are_alike.then(|| calls.map(|call| unwrapped(&call.name).into()));
    let weights = (are_alike && is_weight(traces[TARGET], row[TARGET]))
        .then(|| [TARGET, GOLDEN].map(|side| unwrapped(&traces[side].weight_name(row[side])).into()));
    modules.into_iter().chain(weights)
}
