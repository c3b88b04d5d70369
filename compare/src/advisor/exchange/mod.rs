//! Pairing each communication across the ranks of a step, and checking that what arrived is what was sent.

mod balance;
mod message;
mod msprobe;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;

use super::Ref;
use super::fingerprint::Fingerprint;
use super::survey::Survey;
use super::twins::Dissent;
use crate::model::Text;
use message::{Key, Route, members};
pub use message::{Message, RECEIVED, SENT};

/// Bounds the work that a damaged rank number can cause.
const MAX_RANKS: u32 = 1 << 20;

/// A position among the step's surveys, and one of that unit's messages.
pub type Party<'a> = (usize, &'a Message);

pub struct Exchange<'a> {
    /// In the order of rank.
    pub parties: Vec<Party<'a>>,
    /// The first rank that should have taken part and has no record of it.
    pub absent: Option<u32>,
    /// The records differ in name or in length, so they may not be of the same call.
    pub is_mismatched: bool,
    /// False for msprobe's default group, which may have ranks above those in the dump.
    pub has_known_members: bool,
}

pub struct Exchanges<'a> {
    pub all: Vec<Exchange<'a>>,
    pub missing_ranks: Vec<u32>,
    pub world_size: u32,
}

impl<'a> Exchanges<'a> {
    pub fn of(surveys: &'a [Survey]) -> Self {
        let mut paired = HashMap::<(u32, &Key), Vec<Party>>::default();
        for (position, survey) in surveys.iter().enumerate() {
            for message in &survey.messages {
                paired.entry((survey.folder.claimant, &message.key)).or_default().push((position, message));
            }
        }
        let mut paired: Vec<_> = paired.into_iter().map(|((_, key), parties)| (key, parties)).collect();
        paired.sort_by_key(|(_, parties)| (parties[0].0, parties[0].1.anchor));
        pair_receives_from_anyone(&mut paired);

        let mut groups = HashMap::<&Text, Arc<[u32]>>::default();
        let mut ranks_of = |key: &'a Key| match &key.route {
            Route::Group(text) => groups.entry(text).or_insert_with(|| members(text).collect()).clone(),
            Route::Direct { from, to, .. } => from.iter().chain([to]).copied().collect(),
        };
        let present: BTreeSet<u32> = surveys.iter().map(|survey| survey.folder.rank.0).collect();
        let named =
            paired.iter().filter_map(|(key, _)| ranks_of(key).iter().max().copied()).chain(present.last().copied());
        let sizes = named.map(|rank| rank.saturating_add(1)).chain(surveys.iter().map(|survey| survey.world_size));
        let world_size = sizes.max().unwrap_or_default().min(MAX_RANKS);
        let everyone: Arc<[u32]> = (0..world_size).collect();

        let exchange = |(key, parties): (&'a Key, Vec<Party<'a>>)| {
            let own = ranks_of(key);
            let ranks = if own.is_empty() { &everyone } else { &own };
            let takes_part =
                |rank: &u32| parties.binary_search_by_key(rank, |party| surveys[party.0].folder.rank.0).is_ok();
            let absent = ranks.iter().copied().find(|rank| !takes_part(rank));
            Exchange {
                absent,
                is_mismatched: is_mismatched(key, &parties),
                has_known_members: !own.is_empty(),
                parties,
            }
        };
        let all = paired.into_iter().map(exchange).collect();
        Self { all, missing_ranks: (0..world_size).filter(|rank| !present.contains(rank)).collect(), world_size }
    }
}

/// Gives each the first send to its rank that nobody else received.
fn pair_receives_from_anyone(paired: &mut Vec<(&Key, Vec<Party>)>) {
    let mut unreceived = BTreeMap::<u32, Vec<usize>>::new();
    for (position, (key, parties)) in paired.iter().enumerate().rev() {
        if let (Route::Direct { from: Some(_), to, .. }, [(_, only)]) = (&key.route, &parties[..])
            && &*only.name == "send"
        {
            unreceived.entry(*to).or_default().push(position);
        }
    }
    for position in 0..paired.len() {
        let (Route::Direct { from: None, to, .. }, Some(&receive)) =
            (&paired[position].0.route, paired[position].1.first())
        else {
            continue;
        };
        let Some(sends) = unreceived.get_mut(to) else { continue };
        let is_its = |&send: &usize| paired[send].1[0].1.prints[SENT].identity == receive.1.prints[RECEIVED].identity;
        let Some(chosen) = sends.iter().rposition(is_its).or(sends.len().checked_sub(1)) else { continue };
        let parties = &mut paired[sends.remove(chosen)].1;
        parties.push(receive);
        parties.sort_by_key(|party| party.0);
        paired[position].1.clear();
    }
    paired.retain(|(_, parties)| !parties.is_empty());
}

fn is_mismatched(key: &Key, parties: &[Party]) -> bool {
    let first = parties[0].1;
    let mut lengths = parties.iter().filter_map(|(_, message)| carried(message)).map(|print| print.elements);
    let length = lengths.next();
    (matches!(key.route, Route::Group(_)) && parties.iter().any(|(_, message)| message.name != first.name))
        || (first.replicates() && lengths.any(|other| Some(other) != length))
}

/// What should be the same for all parties of a communication that replicates.
fn carried(message: &Message) -> Option<&Fingerprint> {
    let side = if &*message.name == "send" { SENT } else { RECEIVED };
    // msprobe shows a reduction that nothing in Python waited for as it was before.
    let is_unreduced =
        message.name.contains("reduce") && message.prints[SENT].identity == message.prints[RECEIVED].identity;
    Some(&message.prints[side]).filter(|print| print.elements > 0 && (print.is_exact || !is_unreduced))
}

impl Exchange<'_> {
    /// The rank that got something other than the rest did, or than was sent.
    pub fn dissent(&self, surveys: &[Survey]) -> Option<Dissent> {
        let holders: Vec<_> = self.parties.iter().filter_map(|&party| Some((party, carried(party.1)?))).collect();
        let first = holders.first()?;
        if self.is_mismatched
            || !first.0.1.replicates()
            || holders.iter().all(|(_, print)| print.identity == first.1.identity)
        {
            return None;
        }
        let mut counts = HashMap::<u64, u32>::default();
        holders.iter().for_each(|(_, print)| *counts.entry(print.identity).or_default() += 1);
        // What a send or a broadcast's root holds is right by definition. Otherwise the most, or the mildest, are.
        let is_original = |message: &Message| {
            !message.name.starts_with("all_") && !message.name.starts_with('_') && message.prints[SENT].elements > 0
        };
        let &(reference, right) = holders.iter().max_by(|(a, a_print), (b, b_print)| {
            let standing = |(_, message): &Party, print: &Fingerprint| {
                (is_original(message), counts[&print.identity], std::cmp::Reverse(print.non_finite))
            };
            standing(a, a_print).cmp(&standing(b, b_print)).then(b_print.size.total_cmp(&a_print.size))
        })?;
        let agreeing = counts[&right.identity];
        // Some algorithms add in another order on each rank, but then no two ranks agree.
        let stands_alone = agreeing > 1 && agreeing as usize + 1 == holders.len() && right.is_exact;
        let is_exact = stands_alone || (is_original(reference.1) && right.is_exact);
        let &(odd, _) = holders
            .iter()
            .find(|(_, print)| if is_exact { print.identity != right.identity } else { print.is_far_from(right) })?;
        let at = |(position, message): Party| Ref { unit: surveys[position].unit, value: message.anchor };
        Some(Dissent {
            odd: at(odd),
            other: at(reference),
            agreeing: if is_original(reference.1) { agreeing.max(2) } else { agreeing },
            is_pure: true,
        })
    }
}
