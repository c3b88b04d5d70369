//! Which earlier bad values a bad value may have come from.
//!
//! The same memory is proof. Where a record is missing, as between modules at level L0, the candidates are
//! the bad values that the code in question had at hand.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tensortap_format::entry::{Kind, Phase, Role};

use super::Badness;
use crate::model::{CallIx, Numbers, Text, Trace, ValueIx};

const MAX_AT_HAND: usize = 8;

#[derive(Clone, Copy)]
pub struct Candidate {
    pub value: ValueIx,
    /// Its scope has since called a module with sound arguments, so it may have been left behind.
    pub is_stale: bool,
    /// Calls like its reader take such a value and give sound results.
    is_tolerated: bool,
    /// Candidates that are alike stand for each other.
    likeness: (u32, Badness),
}

/// A call, or the program outside all, and whether in backward.
type Scope = (Option<CallIx>, bool);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Memory {
    Storage(u64),
    /// Where no storage is recorded, tensors that are described alike pass for the same.
    Alike(*const Numbers),
}

pub struct Scopes<'a> {
    trace: &'a Trace,
    memories: HashMap<Memory, ValueIx>,
    at_hand: HashMap<Scope, Vec<Candidate>>,
    tolerated: HashSet<(&'a Text, Role, &'a Text, Badness)>,
    /// For values that travel outside the tree of calls: anything, gradients, and what other ranks sent.
    anything: Vec<Candidate>,
    gradients: Vec<Candidate>,
    received: Vec<Candidate>,
}

impl<'a> Scopes<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        let tolerance = |index: ValueIx| {
            let value = &trace[index];
            let badness = Badness::of(value).filter(|_| matches!(value.role, Role::Input | Role::Buffer))?;
            let call =
                Some(&trace[value.call]).filter(|call| call.is_boundary() && has_sound_result(trace, value.call))?;
            Some((&call.class, value.role, &value.slot, badness))
        };
        Self {
            trace,
            memories: HashMap::default(),
            at_hand: HashMap::default(),
            tolerated: trace.value_indices().filter_map(tolerance).collect(),
            anything: Vec::new(),
            gradients: Vec::new(),
            received: Vec::new(),
        }
    }

    fn memory(&self, value: ValueIx) -> Option<Memory> {
        let tensor = self.trace[value].tensor()?;
        Some(if tensor.storage == 0 {
            Memory::Alike(Arc::as_ptr(&tensor.numbers))
        } else {
            Memory::Storage(tensor.storage)
        })
    }

    /// The latest bad sight of the same memory, unless the value's own call has just written it.
    pub fn same_memory(&self, index: ValueIx) -> Option<ValueIx> {
        let (value, call, memory) = (&self.trace[index], &self.trace[self.trace[index].call], self.memory(index)?);
        let earlier = *self.memories.get(&memory)?;
        let is_handed_on = match (call.kind, memory) {
            _ if !value.role.is_result() => true,
            (Kind::Operator | Kind::Collective, _) => false,
            (_, Memory::Storage(_)) => true,
            (_, Memory::Alike(_)) => value.role == Role::Output && earlier >= call.began,
        };
        is_handed_on.then_some(earlier)
    }

    pub fn candidates(&self, index: ValueIx) -> Vec<Candidate> {
        let trace = self.trace;
        let (value, call) = (&trace[index], &trace[trace[index].call]);
        let is_backward = trace.phase_of(index) == Phase::Backward;
        let is_result = value.role.is_result() && call.kind != Kind::Saved;
        let scope = if is_result { Some(value.call) } else { call.parent };
        // A backward reads what its forward saved.
        let forward = if is_result { call.origin.filter(|_| trace.is_msprobes()).or(scope) } else { scope };
        let scopes = [(scope, is_backward), (forward, false)];
        let near = scopes[..1 + usize::from(is_backward)].iter().filter_map(|scope| self.at_hand.get(scope)).flatten();
        let near = near.copied().filter(|candidate| is_backward || !candidate.is_tolerated);

        let was_given_nothing = || {
            let given = if value.role == Role::GradInput { Role::GradOutput } else { Role::Input };
            !trace.values_of(value.call, given).any(|other| trace[other].tensor().is_some())
        };
        let far: &[Candidate] = match value.role {
            Role::Parameter | Role::Buffer => return self.received.clone(),
            Role::ParameterGrad => &self.gradients,
            Role::GradInput if was_given_nothing() => &self.gradients,
            Role::Output if trace.header.filtered && was_given_nothing() => &self.anything,
            _ if is_result => &[],
            _ if call.phase == Phase::Optimizer || is_backward => &self.gradients,
            _ if scope.is_none_or(|scope| !trace[scope].selected) => &self.anything,
            _ => &[],
        };
        near.chain(far.iter().map(|&candidate| Candidate { is_stale: true, ..candidate })).collect()
    }

    pub fn add_bad(&mut self, index: ValueIx, source: u32, badness: Badness) {
        let trace = self.trace;
        let (value, call) = (&trace[index], &trace[trace[index].call]);
        self.memories.extend(self.memory(index).map(|memory| (memory, index)));
        let is_backward = trace.phase_of(index) == Phase::Backward;
        let is_tolerated = Badness::of(value)
            .is_some_and(|plain| self.tolerated.contains(&(&call.class, value.role, &value.slot, plain)));
        let candidate = Candidate { value: index, is_stale: false, is_tolerated, likeness: (source, badness) };
        let is_result = value.role.is_result();
        // An operator's result is at hand in its own backward too.
        let is_saved = is_result && call.phase == Phase::Forward && !call.is_boundary() && trace.is_msprobes();
        if !is_result || is_saved {
            remember(self.at_hand.entry((Some(value.call), is_backward)).or_default(), candidate);
        }
        if !is_result {
            return;
        }
        if value.role != Role::ParameterGrad {
            remember(self.at_hand.entry((call.parent, is_backward)).or_default(), candidate);
        }
        if call.parent.is_none_or(|parent| !trace[parent].selected) || value.role == Role::ParameterGrad {
            remember(&mut self.anything, candidate);
        }
        if is_backward || call.kind == Kind::Collective {
            remember(&mut self.gradients, candidate);
        }
        if call.kind == Kind::Collective {
            remember(&mut self.received, candidate);
        }
    }

    pub fn add_sound(&mut self, index: ValueIx) {
        let (trace, value) = (self.trace, &self.trace[index]);
        let Some(content) = value.content().filter(|content| content.dtype.is_float() && !self.memories.is_empty())
        else {
            return;
        };
        if let Some(memory @ Memory::Storage(_)) = self.memory(index) {
            let covers = |&bad: &ValueIx| trace[bad].content().is_some_and(|bad| bad.elements() <= content.elements());
            if self.memories.get(&memory).is_some_and(covers) {
                self.memories.remove(&memory);
            }
        }
        if value.role == Role::Input && &*value.slot == "0" && trace[value.call].is_boundary() {
            let at_hand = self.at_hand.get_mut(&(trace[value.call].parent, false));
            at_hand.into_iter().flatten().for_each(|candidate| candidate.is_stale = true);
        }
    }
}

fn remember(candidates: &mut Vec<Candidate>, new: Candidate) {
    candidates.retain(|known| known.likeness != new.likeness);
    if candidates.len() == MAX_AT_HAND {
        let mildest = (0..MAX_AT_HAND).min_by_key(|&position| candidates[position].likeness.1);
        candidates.remove(mildest.unwrap_or_default());
    }
    candidates.push(new);
}

/// Whether the call's first float result is finite.
pub fn has_sound_result(trace: &Trace, call: CallIx) -> bool {
    let is_float = |&value: &ValueIx| trace[value].is_float();
    trace.values_of(call, Role::Output).find(is_float).is_some_and(|value| Badness::of(&trace[value]).is_none())
}
