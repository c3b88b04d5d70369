//! Following bad values through one rank's step.
//!
//! Each bad value has one cause, an earlier bad value, or else is a [`Source`]. Only the sources are kept.

mod badness;
mod harm;
mod scopes;

use foldhash::HashMap;
use tensortap_format::entry::{Kind, Phase, Role};

use super::exchange::Message;
use super::place::{hashed, is_weight};
use super::sizes::{Excess, size_of};
use crate::model::{CallIx, Trace, ValueIx};
pub use badness::Badness;
pub use harm::Harm;
use harm::Harms;
use scopes::Scopes;

/// Once a spike is found, values of this many times their usual size are followed back.
const FOLLOWED_EXCESS: f32 = 8.0;
/// What a finite value's excess must be for it to be the cause of an overflow.
const OVERFLOWING_EXCESS: f32 = 32.0;
const MAX_PATH: usize = 6;

/// How a bad value came to be in a rank's step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Entrance {
    /// A call gave it for sound arguments.
    Computed,
    /// A call was given it, and no record shows it being made.
    Appeared,
    Weight,
    Received,
    Mask,
    /// Memory that was about to be overwritten.
    Unwritten,
}

#[derive(Clone)]
pub struct Source {
    pub value: ValueIx,
    pub entrance: Entrance,
    pub badness: Badness,
    pub phase: Phase,
    /// Equal for the sources that the same code makes in other ranks and steps.
    pub code: u64,
    /// Equal for those of the same operator, or class of module, anywhere.
    pub family: u64,
    pub excess: Option<Excess>,
    /// The mask that it was computed from, or the forward value that only its backward let out.
    pub preceded_by: Option<ValueIx>,
    pub first_inf: Option<ValueIx>,
    pub first_nan: Option<ValueIx>,
    /// Where it first shows at the boundary of a module.
    pub first_seen: Option<(ValueIx, Role)>,
    first_gradient: Option<ValueIx>,
    /// The first of each kind, in the order of time.
    pub harms: Vec<(Harm, ValueIx)>,
    /// Modules that it passes on the way to the first harm.
    pub path: Vec<ValueIx>,
    /// Another source whose values its own ran into.
    pub joins: Option<u32>,
    /// An argument of an operator that nothing is known to have written.
    pub may_be_garbage: bool,
}

#[derive(Clone, Copy)]
struct Mark {
    badness: Badness,
    source: u32,
    cause: Option<ValueIx>,
    excess: f32,
    /// A later call read it and gave a finite result.
    was_absorbed: bool,
    has_effects: bool,
}

struct Follower<'a> {
    trace: &'a Trace,
    excesses: &'a [Option<Excess>],
    scopes: Scopes<'a>,
    marks: Vec<Option<Mark>>,
    sources: Vec<Source>,
    received: HashMap<CallIx, u32>,
}

/// The sources in the order of time. Each message is told which of them it sends and receives.
/// `excesses` is empty unless the step has a spike.
pub fn follow(trace: &Trace, excesses: &[Option<Excess>], messages: &mut [Message]) -> Vec<Source> {
    if excesses.is_empty() && trace.values.iter().all(|value| Badness::of(value).is_none()) {
        return Vec::new();
    }
    let mut is_moved = vec![false; trace.values.len()];
    for value in messages.iter().flat_map(|message| message.values.iter().flatten()) {
        is_moved[value.0 as usize] = true;
    }
    let (scopes, marks) = (Scopes::new(trace), vec![None; trace.values.len()]);
    let mut follower = Follower { trace, excesses, scopes, marks, sources: Vec::new(), received: HashMap::default() };
    for value in trace.value_indices() {
        if trace[trace[value].call].kind != Kind::Collective || is_moved[value.0 as usize] {
            follower.see(value);
        }
    }
    for message in messages {
        let worst = |values: &Vec<ValueIx>| {
            let marks = values.iter().filter_map(|&value| follower.mark(value));
            marks.max_by_key(|mark| mark.badness).map(|mark| (mark.source, mark.badness))
        };
        message.bad = message.values.each_ref().map(worst);
    }
    follower.finish()
}

impl Follower<'_> {
    fn mark(&self, value: ValueIx) -> Option<Mark> {
        self.marks[value.0 as usize]
    }

    fn size(&self, value: ValueIx) -> Option<f32> {
        size_of(self.trace[value].content()?)
    }

    fn see(&mut self, value: ValueIx) {
        let trace = self.trace;
        let Some((badness, excess)) = self.badness(value) else { return self.scopes.add_sound(value) };
        if badness::is_never_read(trace, value) {
            self.add_source(value, Entrance::Unwritten, badness, None);
            return;
        }
        let (call, role) = (trace[value].call, trace[value].role);
        let is_received = trace[call].kind == Kind::Collective && role == Role::Output;
        let (cause, mask) = if is_received { (None, None) } else { self.cause(value, badness, excess) };
        let is_scalar_result =
            role.is_result() && trace[value].content().is_some_and(|content| content.elements() == 1);
        let is_mask = badness == Badness::NegativeInf
            && cause.is_none()
            && if mask.is_some() { !is_scalar_result } else { badness::looks_like_a_mask(trace, value) };
        let (badness, cause) = if is_mask { (Badness::Mask, mask) } else { (badness, cause) };

        let source = match cause.and_then(|cause| self.marks[cause.0 as usize].as_mut()) {
            Some(cause) => {
                cause.has_effects = true;
                cause.source
            }
            None if is_mask => self.add_source(value, Entrance::Mask, badness, None),
            None if is_received => match self.received.get(&call) {
                Some(&source) => source,
                None => {
                    self.received.insert(call, self.sources.len() as u32);
                    self.add_source(value, Entrance::Received, badness, None)
                }
            },
            None if role.is_result() && trace[call].kind != Kind::Saved => {
                self.add_source(value, Entrance::Computed, badness, mask)
            }
            None if is_weight(trace, value) || role == Role::Buffer => {
                self.add_source(value, Entrance::Weight, badness, None)
            }
            None => self.add_source(value, Entrance::Appeared, badness, mask),
        };
        self.marks[value.0 as usize] =
            Some(Mark { badness, source, cause, excess, was_absorbed: false, has_effects: false });
        self.scopes.add_bad(value, source, badness);
        self.note_milestones(value, source, badness);
        if role == Role::Input && badness.is_non_finite() && scopes::has_sound_result(trace, call) {
            cause
                .into_iter()
                .filter_map(|cause| self.marks[cause.0 as usize].as_mut().map(|mark| mark.was_absorbed = true))
                .count();
        }
    }

    /// With how many times its usual size it is.
    fn badness(&self, value: ValueIx) -> Option<(Badness, f32)> {
        if let Some(badness) = Badness::of(&self.trace[value]) {
            return Some((badness, f32::INFINITY));
        }
        if let Some(excess) = self.excesses.get(value.0 as usize)? {
            return (excess.factor >= FOLLOWED_EXCESS).then_some((Badness::Large, excess.factor));
        }
        // Nothing is known of this place, so it is large if it keeps the size of a large value before it.
        let size = self.size(value)?;
        let own_arguments =
            self.trace[value].role.is_result().then(|| self.scopes.candidates(value)).into_iter().flatten();
        let before =
            self.scopes.same_memory(value).into_iter().chain(own_arguments.filter(|c| !c.is_stale).map(|c| c.value));
        let excesses =
            before.filter_map(|before| Some(self.mark(before)?.excess * (size / self.size(before)?).min(1.0)));
        excesses.reduce(f32::max).filter(|&excess| excess >= FOLLOWED_EXCESS).map(|excess| (Badness::Large, excess))
    }

    /// The likeliest cause, and a mask that was at hand.
    fn cause(&mut self, value: ValueIx, badness: Badness, excess: f32) -> (Option<ValueIx>, Option<ValueIx>) {
        let explains = |mark: &Mark| match (mark.badness, badness) {
            (Badness::Mask, _) => false,
            // Products and squares multiply excesses, but nothing that is right makes a large one from a small one.
            (Badness::Large, Badness::Large) => mark.excess >= excess.cbrt(),
            (Badness::Large, _) => mark.excess >= OVERFLOWING_EXCESS,
            _ => true,
        };
        let same = self.scopes.same_memory(value).and_then(|same| Some((same, self.mark(same)?)));
        let has_storage = self.trace[value].tensor().is_some_and(|tensor| tensor.storage != 0);
        match same {
            Some((same, mark)) if mark.badness == Badness::Mask && badness == Badness::NegativeInf => {
                return (None, Some(same));
            }
            Some((same, mark)) if mark.badness >= badness && explains(&mark) => {
                if has_storage || !self.sources[mark.source as usize].may_be_garbage {
                    return (Some(same), None);
                }
            }
            _ => {}
        }
        let near = self.scopes.candidates(value).into_iter().map(|candidate| (candidate.value, candidate.is_stale));
        let marked = near
            .chain(same.map(|(same, _)| (same, false)))
            .filter_map(|(value, is_stale)| Some((value, is_stale, self.mark(value)?)));
        let (causes, others): (Vec<_>, Vec<_>) = marked.partition(|(.., mark)| explains(mark));
        let mask = others
            .iter()
            .rfind(|(_, is_stale, mark)| mark.badness == Badness::Mask && !is_stale)
            .map(|&(mask, ..)| mask);
        let is_live = |is_stale: bool, mark: &Mark| !is_stale && !self.sources[mark.source as usize].may_be_garbage;
        let best = causes.iter().max_by_key(|(value, is_stale, mark)| {
            (mark.badness.is_non_finite(), is_live(*is_stale, mark), mark.badness == Badness::NaN, *value)
        });
        let Some(&(cause, _, winner)) = best else { return (None, mask) };
        let is_rival = |mark: &Mark| {
            mark.source != winner.source && mark.badness.is_non_finite() == winner.badness.is_non_finite()
        };
        let rivals: Vec<_> = causes
            .iter()
            .filter(|(_, is_stale, mark)| is_live(*is_stale, mark) && !mark.was_absorbed && is_rival(mark))
            .collect();
        for (.., rival) in rivals {
            self.sources[rival.source as usize].joins.get_or_insert(winner.source);
        }
        (Some(cause), mask)
    }

    fn add_source(
        &mut self,
        value: ValueIx,
        entrance: Entrance,
        badness: Badness,
        preceded_by: Option<ValueIx>,
    ) -> u32 {
        let trace = self.trace;
        let (call, phase) = (&trace[trace[value].call], trace.phase_of(value));
        let weight = (entrance == Entrance::Weight).then_some(&trace[value].slot);
        self.sources.push(Source {
            value,
            entrance,
            badness,
            phase,
            code: hashed((trace.module_path(trace[value].call), &call.name, phase, entrance, weight)),
            family: hashed((if call.is_boundary() { &call.class } else { &call.name }, phase, entrance)),
            excess: self.excesses.get(value.0 as usize).copied().flatten(),
            preceded_by,
            first_inf: None,
            first_nan: None,
            first_seen: None,
            first_gradient: None,
            harms: Vec::new(),
            path: Vec::new(),
            joins: None,
            may_be_garbage: entrance == Entrance::Appeared && call.kind == Kind::Operator && phase == Phase::Forward,
        });
        self.sources.len() as u32 - 1
    }

    fn note_milestones(&mut self, value: ValueIx, source: u32, badness: Badness) {
        let (trace, source) = (self.trace, &mut self.sources[source as usize]);
        match badness {
            Badness::NaN => _ = source.first_nan.get_or_insert(value),
            Badness::Inf | Badness::NegativeInf if source.first_nan.is_none() => {
                _ = source.first_inf.get_or_insert(value)
            }
            _ => {}
        }
        if trace[trace[value].call].is_boundary() {
            source.first_seen.get_or_insert((value, trace[value].role));
        }
        if trace.phase_of(value) == Phase::Backward && trace[value].role.is_result() {
            source.first_gradient.get_or_insert(value);
        }
    }

    fn finish(mut self) -> Vec<Source> {
        let (trace, harms) = (self.trace, Harms::of(self.trace));
        for value in trace.value_indices() {
            let Some(mark) = self.mark(value) else { continue };
            let harm = if mark.badness.is_non_finite() {
                let was_undone = mark.was_absorbed;
                harms
                    .of_value(value, mark.badness)
                    .filter(|&(_, can_be_undone)| !(can_be_undone && was_undone))
                    .map(|(harm, _)| harm)
            } else {
                self.excesses
                    .get(value.0 as usize)
                    .copied()
                    .flatten()
                    .filter(|excess| excess.is_spike)
                    .map(|_| Harm::Spike)
            };
            let known = &self.sources[mark.source as usize].harms;
            let Some(harm) = harm.filter(|&harm| known.iter().all(|&(other, _)| other != harm)) else { continue };
            // A result that is passed on is not yet the model's.
            if harm == Harm::Output && mark.has_effects && trace[value].role.is_result() && trace.is_msprobes() {
                continue;
            }
            let path = (known.iter().all(|&(other, _)| other == Harm::Spike)).then(|| self.path_to(value));
            let source = &mut self.sources[mark.source as usize];
            source.harms.push((harm, value));
            source.path = path.unwrap_or(std::mem::take(&mut source.path));
        }
        for source in
            self.sources.iter_mut().filter(|source| source.entrance == Entrance::Computed && harms.has_modules)
        {
            // The forward hid it, as `where` does, so the fault is that the backward lets it out.
            let stays_inside = |gradient| source.first_seen.is_none_or(|(seen, _)| seen > gradient);
            let harms_forward = source.harms.iter().any(|&(harm, _)| matches!(harm, Harm::Loss | Harm::Output));
            if let Some(gradient) =
                source.first_gradient.filter(|&g| source.phase == Phase::Forward && stays_inside(g) && !harms_forward)
            {
                (source.preceded_by, source.value, source.phase) = (Some(source.value), gradient, Phase::Backward);
            }
        }
        self.sources
    }

    fn path_to(&self, value: ValueIx) -> Vec<ValueIx> {
        let chain =
            std::iter::successors(self.mark(value).and_then(|mark| mark.cause), |&value| self.mark(value)?.cause);
        let mut path: Vec<_> = chain.filter(|&value| self.trace[value].role.is_result()).collect();
        if path.iter().any(|&value| self.trace[self.trace[value].call].is_boundary()) {
            path.retain(|&value| self.trace[self.trace[value].call].is_boundary());
        }
        path.reverse();
        if path.len() > MAX_PATH {
            path.drain(MAX_PATH / 2..path.len() - MAX_PATH / 2);
        }
        path
    }
}
