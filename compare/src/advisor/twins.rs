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
    certainty: Certainty,
}

/// How sure it is that ranks which were given the same must agree.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Certainty {
    /// The code depends on nothing else, so two ranks are enough to tell.
    Pure,
    /// A replica's copy of something that the ranks share.
    Copy,
    Unknown,
}

pub fn trials(trace: &Trace, places: &Places, replica: Replica, first_reads: &[[ValueIx; 2]]) -> Vec<Trial> {
    let mut trials = Vec::new();
    let mut add = |index: ValueIx, given, certainty| {
        // Code that depends on the rank or on chance mostly gives zeros where it differs.
        let content = trace[index].content().filter(|content| content.dtype.is_float());
        let content = content
            .filter(|content| certainty == Certainty::Pure || content.summary.norm != 0.0 || content.summary.nan > 0);
        let result = content.map(|content| Fingerprint::of([content]));
        trials.extend(result.map(|result| Trial { place: places.at(index), given, value: index, result, certainty }));
    };
    // What each call was given so far, and whether a tensor is among it.
    let mut given: Vec<_> = trace.calls.iter().map(|call| is_closed(trace, call).then_some((0, false))).collect();
    let communicates = trace.calls.iter().any(|call| call.kind == Kind::Collective);
    for index in trace.value_indices() {
        let (value, call) = (&trace[index], &trace[trace[index].call]);
        match (call.kind, value.role) {
            (Kind::Module, Role::Parameter) if call.ordinal == 0 => {
                // Shards share a bias, or have none, though they are no replicas.
                let others = trace.values_of(value.call, Role::Parameter).filter(|&other| other != index).take(2);
                let others = Fingerprint::of(others.filter_map(|other| trace[other].content()));
                add(index, hashed((replica, others.identity)), Certainty::Copy);
            }
            (Kind::Optimizer, Role::Input) if communicates => add(index, hashed(replica), Certainty::Copy),
            _ => {}
        }
        let given = &mut given[value.call.0 as usize];
        match (&value.datum, *given) {
            (_, None) => {}
            (_, Some((arguments, true))) if matches!(value.role, Role::Output | Role::GradInput) => {
                // msprobe's backward entries lack the saved tensors, and later results may be scratch space.
                let is_whole = !trace.is_msprobes() || trace.phase_of(index) == Phase::Forward;
                match call.kind {
                    Kind::Optimizer => add(index, hashed((arguments, replica)), Certainty::Copy),
                    _ if !is_whole || &*value.slot != "0" => {}
                    _ => add(index, arguments, if is_pure(call) { Certainty::Pure } else { Certainty::Unknown }),
                }
            }
            _ if value.role.is_result() => {}
            (datum, Some((arguments, has_tensors))) => {
                let is_tensor = value.tensor().is_some();
                *given = argument(datum).map(|argument| (hashed((arguments, argument)), has_tensors || is_tensor));
            }
        }
    }
    for &[delivered, read] in
        first_reads.iter().filter(|&&[written, _]| trace[trace[written].call].name.contains("all_"))
    {
        add(read, Fingerprint::of(trace[delivered].content()).identity, Certainty::Copy);
    }
    trials
}

/// Whether the call's result may be taken to depend only on what its record shows.
fn is_closed(trace: &Trace, call: &Call) -> bool {
    match call.kind {
        Kind::Operator => !draws_random_numbers(&call.name) && !call.name.contains("attention"),
        Kind::Optimizer => true,
        // Where its operators are recorded, they speak for it.
        Kind::Module | Kind::Function if !call.children.is_empty() => {
            is_pure(call) && call.children.iter().all(|&child| trace[child].kind == Kind::Operator)
        }
        Kind::Module | Kind::Function => !call.class.contains("Drop"),
        Kind::Collective | Kind::Saved => false,
    }
}

/// Torch's own operators, and those of its own layers that have no state.
fn is_pure(call: &Call) -> bool {
    let is_torchs = || call.definition.frames().next().is_none_or(|frame| frame.internal);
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
    certainty: Certainty,
    /// A third outcome shows that the code depends on the rank or on chance.
    outcomes: Vec<Outcome>,
}

/// A result that differs from that of ranks which were given the same.
#[derive(Clone, Copy)]
pub struct Dissent {
    pub odd: Ref,
    pub other: Ref,
    /// How many ranks agree with `other`. 0 if it is only known that one of the ranks is wrong.
    pub agreeing: u32,
    /// False if the code may differ by rank or by chance.
    pub is_pure: bool,
}

#[derive(Default)]
pub struct TwinTable {
    places: HashMap<Place, Vec<Twins>>,
    dissents: Vec<Dissent>,
}

impl TwinTable {
    pub fn add(&mut self, unit: UnitIx, trials: Vec<Trial>) {
        for Trial { place, given, value, result, certainty } in trials {
            let known = self.places.entry(place).or_default();
            let position = known.iter().rposition(|twins| twins.given == given).unwrap_or_else(|| {
                if known.len() == INPUTS_KEPT {
                    self.dissents.extend(known.remove(0).dissent());
                }
                known.push(Twins { given, certainty, outcomes: Vec::new() });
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
        (odd.ranks == 1 && is_comparable && (other.ranks > 1 || self.certainty == Certainty::Pure)).then_some(Dissent {
            odd: odd.first,
            other: other.first,
            agreeing: other.ranks,
            is_pure: self.certainty != Certainty::Unknown,
        })
    }
}
