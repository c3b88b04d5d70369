//! Ranks that were given the same and gave different results, which right hardware does not do.

use foldhash::HashMap;
use tensortap_format::entry::{Kind, Phase, Role};

use super::fingerprint::{Fingerprint, identity};
use super::place::{Place, Places, Replica, hashed};
use super::{Ref, UnitIx};
use crate::model::{Call, Datum, Trace, ValueIx};
use crate::verdict::draws_random_numbers;

/// Ranks that share their inputs are near each other in number, so older inputs can be forgotten.
const INPUTS_KEPT: usize = 8;

/// One result, with all that went into it.
pub struct Trial {
    place: Place,
    given: u64,
    value: ValueIx,
    result: Fingerprint,
    /// Whether the code is known to depend on nothing else, so that two ranks are enough to tell.
    is_pure: bool,
}

pub fn trials(trace: &Trace, places: &Places, replica: Replica) -> Vec<Trial> {
    // `None` for a call whose result may depend on more than its record shows.
    let is_closed = |call: &Call| match call.kind {
        Kind::Operator => !draws_random_numbers(&call.name) && !call.name.contains("attention"),
        Kind::Optimizer => true,
        Kind::Module | Kind::Function => {
            !call.class.contains("Dropout") && call.children.iter().all(|&child| trace[child].kind == Kind::Operator)
        }
        Kind::Collective | Kind::Saved => false,
    };
    let mut given: Vec<Option<(u64, bool)>> =
        trace.calls.iter().map(|call| is_closed(call).then_some((0, false))).collect();
    let mut trials = Vec::new();
    for index in trace.value_indices() {
        let (value, call) = (&trace[index], &trace[trace[index].call]);
        let given = &mut given[value.call.0 as usize];
        let mut add = |given, is_pure| {
            let content = value.content().filter(|content| content.dtype.is_float());
            let trial = |content| Trial {
                place: places.at(index),
                given,
                value: index,
                result: Fingerprint::of([content]),
                is_pure,
            };
            trials.extend(content.map(trial));
        };
        if value.role == Role::Parameter && call.ordinal == 0 && call.kind == Kind::Module {
            add(hashed(replica), false);
        }
        match (&value.datum, *given) {
            (_, None) => {}
            (_, Some((arguments, true))) if matches!(value.role, Role::Output | Role::GradInput) => {
                // msprobe's backward entries lack the saved tensors, and later results may be scratch space.
                let is_whole = !trace.is_msprobes() || trace.phase_of(index) == Phase::Forward;
                if is_whole && (&*value.slot == "0" || call.kind == Kind::Optimizer) {
                    add(arguments, is_pure(call));
                }
            }
            _ if value.role.is_result() => {}
            (datum, Some((arguments, has_tensors))) => {
                let is_tensor = value.tensor().is_some();
                *given = argument(datum).map(|argument| (hashed((arguments, argument)), has_tensors || is_tensor));
            }
        }
    }
    trials
}

/// Torch's own operators, and those of its own layers that have no state.
fn is_pure(call: &Call) -> bool {
    let is_torchs = || call.definition.frames().next().is_some_and(|frame| frame.internal);
    call.name.starts_with("Aten.")
        || (matches!(&*call.class, "Linear" | "LayerNorm" | "RMSNorm" | "Conv2d") && is_torchs())
}

/// `None` if equal records do not mean equal values, as for token ids of which only the range is known.
fn argument(datum: &Datum) -> Option<u64> {
    match datum {
        Datum::Tensor(tensor) => {
            let content = &tensor.numbers.content;
            let is_told_apart =
                content.summary.hash.is_some() || content.checksum.is_some() || content.summary.norm.is_finite();
            is_told_apart.then(|| hashed((identity(content), &content.shape, content.dtype)))
        }
        Datum::Bool(flag) => Some(u64::from(*flag)),
        Datum::Int(number) => Some(*number as u64),
        Datum::Float(number) => Some(number.to_bits()),
        // Each rank has its own device.
        Datum::Text(text) => Some(hashed(text.split(':').next())),
        Datum::Unreadable(_) => None,
    }
}

struct Outcome {
    result: Fingerprint,
    first: Ref,
    ranks: u32,
}

struct Twins {
    given: u64,
    is_pure: bool,
    /// A third outcome shows that the code depends on the rank or on chance.
    outcomes: Vec<Outcome>,
}

/// A result that differs from that of ranks which were given the same.
#[derive(Clone, Copy)]
pub struct Dissent {
    pub odd: Ref,
    pub other: Ref,
    /// How many ranks agree with `other`.
    pub agreeing: u32,
}

#[derive(Default)]
pub struct TwinTable {
    places: HashMap<Place, Vec<Twins>>,
    dissents: Vec<Dissent>,
}

impl TwinTable {
    pub fn add(&mut self, unit: UnitIx, trials: Vec<Trial>) {
        for Trial { place, given, value, result, is_pure } in trials {
            let known = self.places.entry(place).or_default();
            let position = known.iter().rposition(|twins| twins.given == given).unwrap_or_else(|| {
                if known.len() == INPUTS_KEPT {
                    self.dissents.extend(known.remove(0).dissent());
                }
                known.push(Twins { given, is_pure, outcomes: Vec::new() });
                known.len() - 1
            });
            let outcomes = &mut known[position].outcomes;
            match outcomes.iter().position(|outcome| !outcome.result.is_far_from(&result)) {
                Some(same) => outcomes[same].ranks += 1,
                None if outcomes.len() < 3 => outcomes.push(Outcome { result, first: Ref { unit, value }, ranks: 1 }),
                None => {}
            }
        }
    }

    /// The first of each unit. Its later ones follow from that.
    pub fn dissents(mut self) -> Vec<Dissent> {
        self.dissents.extend(self.places.into_values().flatten().filter_map(Twins::dissent));
        self.dissents.sort_by_key(|dissent| dissent.odd);
        self.dissents.dedup_by_key(|dissent| dissent.odd.unit);
        self.dissents
    }
}

impl Twins {
    fn dissent(self) -> Option<Dissent> {
        let mut outcomes: [Outcome; 2] = self.outcomes.try_into().ok()?;
        // Of two ranks alone, the one with the worse numbers is taken.
        outcomes.sort_by(|a, b| {
            (a.ranks.cmp(&b.ranks))
                .then(b.result.non_finite.cmp(&a.result.non_finite))
                .then(b.result.size.total_cmp(&a.result.size))
        });
        let [odd, other] = outcomes;
        let is_comparable = odd.result.elements == other.result.elements;
        (odd.ranks == 1 && is_comparable && (other.ranks > 1 || self.is_pure)).then_some(Dissent {
            odd: odd.first,
            other: other.first,
            agreeing: other.ranks,
        })
    }
}
