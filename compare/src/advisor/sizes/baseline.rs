//! How large the values at each place usually are, over ranks and steps.

use std::sync::Arc;

use foldhash::HashMap;
use tensortap_format::entry::{Content, Kind, Phase, Role};
use tensortap_format::layout::RankFolder;

use super::{Basis, LEAST_FACTOR, LOOSE_FACTOR, Sample, Usual, Voice};
use crate::advisor::place::{Place, Replica};
use crate::model::{Trace, ValueIx};

/// How many ranks may spike at one place and still be told from the rest, and one more.
const LARGEST_KEPT: usize = 4;

/// What several ranks hold at one place in one step.
#[derive(Clone, Copy)]
struct Held {
    /// Falling, and 0 past `count`.
    largest: [f32; LARGEST_KEPT],
    smallest: f32,
    count: u32,
    voice: Voice,
}

impl Held {
    const NOTHING: Self = Self { largest: [0.0; LARGEST_KEPT], smallest: f32::MAX, count: 0, voice: Voice::None };

    fn add(&mut self, size: f32, voice: Voice) {
        if let Some(position) = self.largest.iter().position(|&known| known < size) {
            self.largest[position..].rotate_right(1);
            self.largest[position] = size;
        }
        (self.smallest, self.count) = (self.smallest.min(size), self.count + 1);
        self.voice = if voice > self.voice { voice } else { self.voice };
    }

    fn without_largest(&self, left_out: usize, basis: Basis) -> Usual {
        let count = self.count - left_out as u32;
        Usual { largest: self.largest[left_out], smallest: self.smallest, count, basis }
    }

    /// Those below the widest gap that leaves at least half of the ranks on the usual side.
    fn majority(&self, basis: Basis) -> Option<Usual> {
        let most_left_out = (LARGEST_KEPT - 1).min(self.count as usize / 2);
        let rests = (1..=most_left_out).map(|left_out| (left_out, self.without_largest(left_out, basis)));
        let below_a_spike =
            rests.clone().rfind(|(left_out, rest)| rest.is_spike(self.largest[left_out - 1], self.voice));
        below_a_spike.or(rests.clone().next()).map(|(_, rest)| rest)
    }
}

type History = HashMap<Place, Usual>;

#[derive(Default)]
struct Replicas {
    members: Vec<RankFolder>,
    held: HashMap<Place, Held>,
    history: Arc<History>,
}

/// The sizes of the step that is being read, and of those before it.
#[derive(Default)]
pub struct Baseline {
    histories: HashMap<RankFolder, Arc<History>>,
    replicas: HashMap<Replica, Replicas>,
    everyone: HashMap<Place, Held>,
    /// Where a result is far above what its own arguments allow.
    broken_bounds: Vec<(Replica, Place)>,
}

/// How a value compares with its place's usual size.
#[derive(Clone, Copy)]
pub struct Excess {
    pub factor: f32,
    pub usual: Usual,
    pub is_spike: bool,
}

impl Baseline {
    pub fn add(&mut self, folder: RankFolder, replica: Replica, samples: &[Sample]) {
        let replicas = self.replicas.entry(replica).or_default();
        replicas.members.push(folder);
        if let Some(history) = self.histories.remove(&folder).filter(|_| replicas.history.is_empty()) {
            replicas.history = history;
        }
        for sample in samples {
            replicas.held.entry(sample.place).or_insert(Held::NOTHING).add(sample.size, sample.voice);
            self.broken_bounds.extend(sample.broken_bound().map(|_| (replica, sample.place)));
        }
    }

    /// To be asked once all units of the step are added.
    pub fn has_a_spike(&mut self) -> bool {
        if self.replicas.len() > 1 {
            for (&place, held) in self.replicas.values().flat_map(|replicas| &replicas.held) {
                self.everyone.entry(place).or_insert(Held::NOTHING).add(held.largest[0], held.voice);
            }
        }
        let is_new = |(replica, place): &(Replica, Place)| self.is_unknown(&self.replicas[replica], *place);
        self.broken_bounds.iter().any(is_new)
            || self.replicas.values().any(|replicas| {
                replicas.held.iter().any(|(&place, held)| {
                    self.usual(replicas, place).is_some_and(|usual| usual.is_spike(held.largest[0], held.voice))
                })
            })
    }

    /// Whether neither an earlier step nor a replica shows the place. An update is the same on all replicas.
    fn is_unknown(&self, replicas: &Replicas, place: Place) -> bool {
        let has_no_equal = |held: &Held| held.count == 1 || held.largest[0] == held.smallest;
        !replicas.history.contains_key(&place) && replicas.held.get(&place).is_none_or(has_no_equal)
    }

    fn usual(&self, replicas: &Replicas, place: Place) -> Option<Usual> {
        let of_ranks = || {
            replicas
                .held
                .get(&place)?
                .majority(Basis::Place)
                .or_else(|| self.everyone.get(&place)?.majority(Basis::Strangers))
        };
        replicas.history.get(&place).copied().or_else(of_ranks)
    }

    /// For each value of the trace, if its place has a usual size.
    pub fn excesses(&self, trace: &Trace, replica: Replica, samples: &[Sample], seed: f32) -> Vec<Option<Excess>> {
        let (mut excesses, mut new_scale, mut harder_batch) = (vec![None; trace.values.len()], 1.0, None);
        let Some(replicas) = self.replicas.get(&replica) else { return excesses };
        for sample in samples {
            let bound = sample.broken_bound().filter(|_| self.is_unknown(replicas, sample.place));
            let Some(mut usual) = bound.or_else(|| self.usual(replicas, sample.place)) else { continue };
            let (value, growth) = (&trace[sample.value], sample.size / usual.largest);
            let is_after_forward = trace.phase_of(sample.value) != Phase::Forward;
            if value.content().is_some_and(|content| content.elements() == 1) {
                // The loss scale and the scaled loss are as large as the program chooses.
                if is_after_forward && sample.size == seed {
                    new_scale = growth.max(new_scale);
                }
                if seed > 1.0 && trace[value.call].kind == Kind::Operator {
                    continue;
                }
            }
            // A model that was sure and is wrong gives gradients that are many times larger, but bounded at the loss.
            if is_gradient_of_a_tensor(trace, sample.value) {
                harder_batch.get_or_insert(if sample.size <= seed { growth } else { 1.0 });
            }
            if is_after_forward && bound.is_none() {
                usual.largest *= harder_batch.unwrap_or(1.0).max(new_scale);
            }
            let (factor, is_spike) = (sample.size / usual.largest, usual.is_spike(sample.size, sample.voice));
            if is_spike || !usual.is_loose() || factor >= LOOSE_FACTOR.sqrt() {
                excesses[sample.value.0 as usize] = Some(Excess { factor, usual, is_spike });
            }
        }
        lend_backwards(trace, samples, &mut excesses);
        excesses
    }

    /// Adds the step's sizes, but for its spikes, to what later steps are judged by.
    pub fn end_step(&mut self, learns: bool) {
        self.everyone.clear();
        self.broken_bounds.clear();
        for (_, Replicas { members, held, mut history }) in self.replicas.drain() {
            for (place, held) in held.into_iter().filter(|_| learns) {
                let history = Arc::make_mut(&mut history);
                let known = history.get(&place).copied();
                let is_spike =
                    |size| known.or(held.majority(Basis::Place)).is_some_and(|usual| usual.is_spike(size, Voice::Full));
                let kept = &held.largest[..LARGEST_KEPT.min(held.count as usize)];
                let Some(spikes) = kept.iter().position(|&size| !is_spike(size)) else { continue };
                let mut usual = held.without_largest(spikes, Basis::Place);
                if let Some(known) = known {
                    (usual.largest, usual.smallest) =
                        (usual.largest.max(known.largest), usual.smallest.min(known.smallest));
                    usual.count += known.count;
                }
                history.insert(place, usual);
            }
            self.histories.extend(members.into_iter().map(|folder| (folder, history.clone())));
        }
    }
}

/// An operator that ran only in the faulty step has no usual size. It gets that of what it handed its size on to.
fn lend_backwards(trace: &Trace, samples: &[Sample], excesses: &mut [Option<Excess>]) {
    let (mut by_size, mut by_call) = (HashMap::default(), HashMap::default());
    for sample in samples.iter().rev() {
        let (value, excess) = (&trace[sample.value], &mut excesses[sample.value.0 as usize]);
        let is_of_an_operator = trace[value.call].kind == Kind::Operator;
        if excess.is_none() && is_of_an_operator {
            let of_result = by_call.get(&value.call).filter(|_| value.role == Role::Input);
            let keeps_size = |lent: &&Excess| sample.size / lent.usual.largest >= lent.factor.sqrt();
            let lent = by_size.get(&sample.size.to_bits()).or(of_result
                .filter(keeps_size)
                .filter(|_| trace[sample.value].content().is_some_and(|c| c.elements() > 1)));
            *excess =
                lent.map(|lent: &Excess| Excess { factor: sample.size / lent.usual.largest, is_spike: false, ..*lent });
        }
        if let Some(excess) = excess.filter(|excess| excess.factor >= LEAST_FACTOR) {
            by_size.insert(sample.size.to_bits(), excess);
            by_call.extend((is_of_an_operator && value.role == Role::Output).then_some((value.call, excess)));
        }
    }
}

fn is_gradient_of_a_tensor(trace: &Trace, value: ValueIx) -> bool {
    let summary = |content: &Content| content.summary.min < content.summary.max;
    let is_of_a_module = matches!(trace[value].role, Role::GradOutput | Role::GradInput);
    is_of_a_module && trace[value].content().is_some_and(summary)
}
