//! Following bad values through one rank's step.
//!
//! Each bad value has one cause, an earlier bad value, or else is a [`Source`]. Only the sources are kept.

mod badness;
mod cause;
mod harm;
mod outcome;
mod scopes;
mod source;

use foldhash::HashMap;
use tensortap_format::entry::{Kind, Role};

use super::exchange::{Message, RECEIVED};
use super::place::is_weight;
use super::sizes::{Excess, size_of};
use crate::model::{CallIx, Trace, ValueIx};
pub use badness::Badness;
pub use harm::Harm;
use scopes::Scopes;
pub use source::{Entrance, Source};

/// Once a spike is found, values of this many times their usual size are followed back.
const FOLLOWED_EXCESS: f32 = 8.0;

#[derive(Clone, Copy)]
struct Mark {
    badness: Badness,
    source: u32,
    cause: Option<ValueIx>,
    excess: f32,
    /// A later call read it and gave a finite result.
    was_absorbed: bool,
}

struct Follower<'a> {
    trace: &'a Trace,
    excesses: &'a [Option<Excess>],
    scopes: Scopes<'a>,
    marks: Vec<Option<Mark>>,
    sources: Vec<Source>,
    received: HashMap<CallIx, u32>,
    /// The results of communications, by storage. DDP reads its own before they are recorded.
    deliveries: HashMap<u64, Vec<ValueIx>>,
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
    let mut deliveries = HashMap::<u64, Vec<ValueIx>>::default();
    for &value in messages.iter().flat_map(|message| &message.values[RECEIVED]) {
        let storage = trace[value].storage();
        storage.inspect(|&storage| deliveries.entry(storage).or_default().push(value));
    }
    deliveries.values_mut().for_each(|values| values.sort());
    let (scopes, marks, (sources, received)) = (Scopes::new(trace), vec![None; trace.values.len()], Default::default());
    let mut follower = Follower { trace, excesses, scopes, marks, sources, received, deliveries };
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

    fn excess(&self, value: ValueIx) -> Option<Excess> {
        *self.excesses.get(value.0 as usize)?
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
        let delivery = self.delivery(value);
        let (cause, mask) = if delivery.is_some() { (None, None) } else { self.cause(value, badness, excess) };
        let is_scalar_result =
            role.is_result() && trace[value].content().is_some_and(|content| content.elements() == 1);
        let is_mask = badness == Badness::NegativeInf
            && cause.is_none()
            && if mask.is_some() { !is_scalar_result } else { badness::looks_like_a_mask(trace, value) };
        let (badness, cause) = match mask {
            _ if is_mask => (Badness::Mask, mask),
            Some(mask) if cause.is_none() && badness.is_non_finite() && self.was_no_mask(mask, value) => {
                (badness, Some(mask))
            }
            _ => (badness, cause),
        };

        let source = match cause.and_then(|cause| self.mark(cause)) {
            Some(cause) => cause.source,
            None if is_mask => self.add_source(value, Entrance::Mask, badness, None),
            None if delivery.is_some() => self.add_received(delivery.unwrap_or(value), badness),
            None if role.is_result() && trace[call].kind != Kind::Saved => {
                self.add_source(value, Entrance::Computed, badness, mask)
            }
            None if is_weight(trace, value) || role == Role::Buffer => {
                self.add_source(value, Entrance::Weight, badness, None)
            }
            None => self.add_source(value, Entrance::Appeared, badness, mask),
        };
        self.marks[value.0 as usize] = Some(Mark { badness, source, cause, excess, was_absorbed: false });
        self.scopes.add_bad(value, source, badness);
        self.sources[source as usize].note(trace, value, badness);
        let is_absorbed = role == Role::Input && badness != Badness::Large && scopes::has_sound_result(trace, call);
        if let Some(mark) = cause.filter(|_| is_absorbed).and_then(|cause| self.marks[cause.0 as usize].as_mut()) {
            mark.was_absorbed = true;
            self.sources[source as usize].was_absorbed = true;
        }
    }

    /// The result of a communication that the value is, or that has arrived in its memory and is recorded later.
    fn delivery(&self, value: ValueIx) -> Option<ValueIx> {
        let trace = self.trace;
        if trace[trace[value].call].kind == Kind::Collective {
            return (trace[value].role == Role::Output).then_some(value);
        }
        let deliveries =
            self.deliveries.get(&trace[value].tensor().filter(|_| !trace[value].role.is_result())?.storage)?;
        let next = *deliveries.get(deliveries.partition_point(|&delivery| delivery < value))?;
        (trace[trace[next].call].began <= value && self.badness(next).is_some()).then_some(next)
    }

    /// One source stands for all that a call receives.
    fn add_received(&mut self, value: ValueIx, badness: Badness) -> u32 {
        let source = *self.received.entry(self.trace[value].call).or_insert(self.sources.len() as u32);
        if source as usize == self.sources.len() {
            self.add_source(value, Entrance::Received, badness, None);
        }
        source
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

    fn add_source(&mut self, value: ValueIx, entrance: Entrance, badness: Badness, mask: Option<ValueIx>) -> u32 {
        let source = Source::new(self.trace, value, entrance, badness);
        self.sources.push(Source { excess: self.excess(value), preceded_by: mask, ..source });
        self.sources.len() as u32 - 1
    }
}
