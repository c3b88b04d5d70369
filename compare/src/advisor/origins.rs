//! Which of a step's sources are origins that do harm, across its ranks.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use tensortap_format::entry::{Phase, Role};

use super::exchange::{Exchange, Exchanges, Party, RECEIVED, SENT};
use super::spread::{Badness, Entrance, Harm, Source};
use super::survey::Survey;
use super::{Ref, UnitIx};
use crate::model::ValueIx;

/// A position among the step's surveys, and among that unit's sources.
pub type SourceIx = (usize, u32);

/// How a bad value came to be in the whole step.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arrival {
    /// See the source's own entrance.
    Local,
    /// All that was sent was finite, and its sum is not.
    SumOverflowed,
    /// All that was sent was sound, and what arrived is not.
    InTransit,
    /// It was received, and this rank, which has no record of the call, may have sent it.
    FromAbsent(u32),
}

/// One communication that took the value to ranks which did not have it yet.
#[derive(Clone)]
pub struct Hop {
    pub sent: Ref,
    pub to: Vec<UnitIx>,
}

/// Where the values of one origin went.
#[derive(Clone, Default)]
pub struct Reach {
    pub first_inf: Option<Ref>,
    pub first_nan: Option<Ref>,
    pub hops: Vec<Hop>,
    pub harms: Vec<(Harm, Ref)>,
    /// Where a shard that was gathered is first read as a weight.
    pub gathered_weight: Option<ValueIx>,
}

pub struct Origins<'a> {
    surveys: &'a [Survey],
    exchanges: &'a Exchanges<'a>,
    /// For each source, the exchanges that it was sent into, and the one that it was received from.
    sent_into: HashMap<SourceIx, Vec<(usize, ValueIx)>>,
    received_from: HashMap<SourceIx, usize>,
    /// For each exchange, the sources that explain what came out of it, and those that did.
    senders: Vec<Vec<SourceIx>>,
    receivers: Vec<Vec<SourceIx>>,
    harmful: HashSet<SourceIx>,
}

impl<'a> Origins<'a> {
    pub fn of(surveys: &'a [Survey], exchanges: &'a Exchanges<'a>) -> Self {
        let (sent_into, received_from, senders, receivers, harmful) = Default::default();
        let mut origins = Self { surveys, exchanges, sent_into, received_from, senders, receivers, harmful };
        for (position, exchange) in exchanges.all.iter().enumerate() {
            origins.link(position, exchange);
        }
        origins.find_harmful();
        origins
    }

    pub fn source(&self, (unit, source): SourceIx) -> &'a Source {
        &self.surveys[unit].sources[source as usize]
    }

    pub fn all(&self) -> impl Iterator<Item = SourceIx> + use<'a> {
        self.surveys
            .iter()
            .enumerate()
            .flat_map(|(unit, survey)| (0..survey.sources.len() as u32).map(move |source| (unit, source)))
    }

    pub fn is_harmful(&self, source: SourceIx) -> bool {
        self.harmful.contains(&source)
    }

    fn link(&mut self, position: usize, exchange: &Exchange) {
        let bad = |side: usize| {
            let parties = exchange.parties.iter();
            parties.filter_map(move |&(unit, message)| {
                message.bad[side].map(|(source, badness)| ((unit, source), badness, message.anchor))
            })
        };
        // Non-finite values before large ones, and those before what may be only the padding of a buffer.
        let weight =
            |source: SourceIx, badness: Badness| (badness.is_non_finite(), !self.source(source).may_be_garbage);
        let heaviest = bad(SENT).map(|(source, badness, _)| weight(source, badness)).max();
        let senders: Vec<_> =
            bad(SENT).filter(|&(source, badness, _)| Some(weight(source, badness)) == heaviest).collect();
        for &(source, _, anchor) in &senders {
            self.sent_into.entry(source).or_default().push((position, anchor));
        }
        let unread =
            exchange.parties.iter().filter(|_| !senders.is_empty()).filter_map(|&party| self.first_sight(party));
        let receivers: Vec<_> = bad(RECEIVED).map(|(source, ..)| source).chain(unread).collect();
        self.received_from.extend(receivers.iter().map(|&source| (source, position)));
        self.receivers.push(receivers);
        self.senders.push(senders.into_iter().map(|(source, ..)| source).collect());
    }

    /// For a receive whose result was not recorded, the first bad value that turns up after it.
    fn first_sight(&self, (unit, message): Party) -> Option<SourceIx> {
        let is_unread = &*message.name == "recv" && message.prints[RECEIVED].elements == 0;
        let is_next = |source: &Source| source.entrance == Entrance::Appeared && source.value > message.anchor;
        Some((unit, self.surveys[unit].sources.iter().filter(|_| is_unread).position(is_next)? as u32))
    }

    fn find_harmful(&mut self) {
        let mut joiners = HashMap::<SourceIx, Vec<SourceIx>>::default();
        for source in self.all() {
            self.source(source).joins.inspect(|&other| joiners.entry((source.0, other)).or_default().push(source));
        }
        let mut waiting: Vec<_> = self.all().filter(|&source| !self.source(source).harms.is_empty()).collect();
        // What a rank without a record made of it is unknown.
        for (exchange, senders) in
            self.exchanges.all.iter().zip(&self.senders).filter(|(exchange, _)| exchange.absent.is_some())
        {
            let has_no_receiver = exchange.parties.iter().all(|(_, message)| message.prints[RECEIVED].elements == 0);
            waiting.extend(
                senders.iter().filter(|&&source| has_no_receiver && self.source(source).badness.is_non_finite()),
            );
        }
        let mut followed = HashSet::default();
        while let Some(source) = waiting.pop() {
            if self.harmful.insert(source) {
                waiting.extend(joiners.get(&source).into_iter().flatten());
                let exchange = self.received_from.get(&source).filter(|&&exchange| followed.insert(exchange));
                waiting.extend(exchange.into_iter().flat_map(|&exchange| &self.senders[exchange]));
            }
        }
    }

    /// `None` for a value that another rank is known to have sent.
    pub fn arrival(&self, source: SourceIx) -> Option<Arrival> {
        let Some(&position) = self.received_from.get(&source) else { return Some(Arrival::Local) };
        let exchange = &self.exchanges.all[position];
        let (messages, first) = (exchange.parties.iter().map(|(_, message)| message), exchange.parties[0].1);
        let could_overflow = first.name.contains("reduce")
            && messages.clone().map(|message| message.prints[SENT].size).sum::<f32>() >= first.limit;
        let all_got_it =
            messages.clone().all(|message| message.bad[RECEIVED].is_some() || message.prints[RECEIVED].elements == 0);
        match exchange.absent {
            _ if !self.senders[position].is_empty() => None,
            _ if could_overflow => Some(Arrival::SumOverflowed),
            Some(rank) => Some(Arrival::FromAbsent(rank)),
            None if all_got_it && !exchange.has_known_members => Some(Arrival::FromAbsent(self.exchanges.world_size)),
            None => Some(Arrival::InTransit),
        }
    }

    pub fn reach(&self, origin: SourceIx) -> Reach {
        let at = |unit: usize, value| Ref { unit: self.surveys[unit].unit, value };
        let (mut reach, mut waiting) = (Reach::default(), VecDeque::from([origin]));
        let (mut seen, mut followed, mut units) =
            (HashSet::default(), HashSet::default(), HashSet::from_iter([origin.0]));
        while let Some(index) = waiting.pop_front() {
            if !seen.insert(index) {
                continue;
            }
            let source = self.source(index);
            reach.first_inf = reach
                .first_inf
                .or(source.first_inf.filter(|_| reach.first_nan.is_none()).map(|value| at(index.0, value)));
            reach.first_nan = reach.first_nan.or(source.first_nan.map(|value| at(index.0, value)));
            for &(harm, value) in &source.harms {
                if reach.harms.iter().all(|&(known, _)| known != harm) {
                    reach.harms.push((harm, at(index.0, value)));
                }
            }
            if let (Some((weight, Role::Parameter)), true) = (source.first_seen, index.0 == origin.0 && index != origin)
            {
                let is_a_shard =
                    self.source(origin).first_seen.is_none() && self.source(origin).phase == Phase::Forward;
                reach.gathered_weight = reach.gathered_weight.or(is_a_shard.then_some(weight));
            }
            waiting.extend(source.joins.map(|other| (index.0, other)));
            for &(position, anchor) in
                self.sent_into.get(&index).into_iter().flatten().filter(|(position, _)| followed.insert(*position))
            {
                let receivers = &self.receivers[position];
                let to: Vec<_> = receivers
                    .iter()
                    .filter(|(unit, _)| units.insert(*unit))
                    .map(|&(unit, _)| self.surveys[unit].unit)
                    .collect();
                reach.hops.extend((!to.is_empty()).then(|| Hop { sent: at(index.0, anchor), to }));
                // The origin's own rank first, so that its harm is told there.
                let (own, others): (Vec<SourceIx>, Vec<_>) = receivers.iter().partition(|(unit, _)| *unit == origin.0);
                waiting.extend(own.into_iter().chain(others));
            }
        }
        reach
    }
}
