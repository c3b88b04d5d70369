//! The sequences of tokens in a run, however it batched, padded, packed or decoded them, and their matches in the other run.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;

use foldhash::HashSet;
use foldhash::fast::FixedState;

use super::NEEDS_TENSORS;
use super::feeds::{Feed, holds_tokens};
use crate::model::Numbers;

#[derive(Clone, Copy)]
pub struct Place {
    pub batch: usize,
    pub pass: u32,
    pub row: u64,
    pub column: u64,
}

#[derive(Default)]
pub struct Sequence {
    pub ids: Vec<u64>,
    pub places: Vec<Place>,
    /// As the model was told.
    pub first_position: Option<u64>,
    pub is_decoded: bool,
}

struct Fed {
    id: u64,
    position: Option<u64>,
    place: Place,
}

/// `batches` holds the passes of each batch. Fails with the reason why the sequences cannot be known.
pub fn of(batches: &[Vec<Feed>]) -> Result<Vec<Sequence>, String> {
    if batches.iter().any(Vec::is_empty) {
        return Err("a pass has no recorded input".into());
    }
    if !batches.iter().flatten().all(Feed::is_stored) {
        return Err(NEEDS_TENSORS.into());
    }
    let mut sequences = Vec::<Sequence>::new();
    for (batch, feeds) in batches.iter().enumerate() {
        // Those of the pass before, in its order.
        let (mut active, oldest) = (Vec::new(), sequences.len());
        for (pass, feed) in feeds.iter().enumerate() {
            let lengths: HashSet<_> = sequences[oldest..].iter().map(|own| own.ids.len() as u64).collect();
            let runs = runs(feed, batch, pass as u32, &lengths).map_err(|error| error.to_string())?;
            let (count, mut extended) = (runs.len(), Vec::new());
            for (number, run) in runs.into_iter().enumerate() {
                let in_order = active.get(number).copied().filter(|_| count == active.len());
                let fits =
                    |own: &usize| Some(sequences[*own].ids.len() as u64) == run[0].position && !extended.contains(own);
                let own = match () {
                    () if !continues(feed, &run, pass) => Some(sequences.len()),
                    // A row keeps its sequence, whatever position it claims.
                    () if feed.data.content.shape.len() == 2
                        && feed.grid()[0] == count as u64
                        && in_order.is_some() =>
                    {
                        in_order
                    }
                    () => active.iter().copied().chain(oldest..sequences.len()).find(fits).or(in_order),
                };
                let own = own.ok_or("a pass continues a sequence whose beginning was not recorded")?;
                if own == sequences.len() {
                    sequences.push(Sequence { first_position: run[0].position, ..Sequence::default() });
                }
                let sequence = &mut sequences[own];
                sequence.is_decoded |= !sequence.ids.is_empty();
                sequence.ids.extend(run.iter().map(|token| token.id));
                sequence.places.extend(run.iter().map(|token| token.place));
                extended.push(own);
            }
            active = extended;
        }
    }
    Ok(sequences)
}

/// Whether the tokens follow ones that a cache holds.
fn continues(feed: &Feed, run: &[Fed], pass: usize) -> bool {
    let columns = feed.grid()[1];
    match (&feed.mask, run[0].position) {
        _ if !holds_tokens(&feed.data) => false,
        (Some(mask), _) => mask.width() > columns,
        (None, Some(position)) => position > 0 && (pass > 0 || columns == 1),
        (None, None) => columns == 1 && pass > 0,
    }
}

/// The stretches of a pass that belong to one sequence each. `lengths` are those of the earlier sequences.
fn runs(feed: &Feed, batch: usize, pass: u32, lengths: &HashSet<u64>) -> crate::Result<Vec<Vec<Fed>>> {
    let [rows, columns] = feed.grid();
    let ids = if holds_tokens(&feed.data) { integers(&feed.data)? } else { samples(&feed.data, rows)? };
    let [mask, positions] =
        [&feed.mask, &feed.positions].map(|own| own.as_deref().filter(|_| holds_tokens(&feed.data)));
    let (flags, positions) = (mask.map(integers).transpose()?, positions.map(integers).transpose()?);
    let (width, is_flat) = (mask.map_or(0, Numbers::width), feed.data.content.shape.len() == 1);
    let mut runs = Vec::<Vec<Fed>>::new();
    for (index, id) in ids.into_iter().enumerate() {
        let (row, column) = (index as u64 / columns, index as u64 % columns);
        if flags.as_ref().is_some_and(|flags| flags[((row + 1) * width - columns + column) as usize] == 0) {
            continue;
        }
        let position = positions.as_ref().map(|positions| positions[index % positions.len()]);
        let goes_on = |run: &&mut Vec<Fed>| {
            let last = &run[run.len() - 1];
            let Some((before, now)) = last.position.zip(position) else { return last.place.row == row };
            // In a flat batch, one decoded token may be followed by that of a sequence which is longer by one.
            let is_anothers = run.len() == 1 && before > 0 && lengths.contains(&now);
            last.place.row == row && now > 0 && (!is_flat || (now - 1 == before && !is_anothers))
        };
        let token = Fed { id, position, place: Place { batch, pass, row, column } };
        match runs.last_mut().filter(goes_on) {
            Some(run) => run.push(token),
            None => runs.push(vec![token]),
        }
    }
    Ok(runs)
}

fn integers(numbers: &Numbers) -> crate::Result<Vec<u64>> {
    Ok(numbers.decoded()?.into_iter().map(|number| number as u64).collect())
}

/// A sample is known by its numbers, rounded as the coarsest dtype would.
fn samples(data: &Numbers, rows: u64) -> crate::Result<Vec<u64>> {
    let coarse = |number: &f64| {
        let bits = (*number as f32).to_bits();
        bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16
    };
    let numbers: Vec<_> = data.decoded()?.iter().map(coarse).collect();
    let length = (numbers.len() / rows.max(1) as usize).max(1);
    Ok(numbers.chunks(length).map(|sample| FixedState::default().hash_one(sample)).collect())
}

/// Pairs sequences of which one begins the other: equal ones first, then the longest, each in order.
pub fn matches([targets, goldens]: [&[Sequence]; 2]) -> Vec<[usize; 2]> {
    let mut waiting = BTreeMap::<&[u64], VecDeque<usize>>::new();
    goldens.iter().zip(0..).for_each(|(golden, theirs)| waiting.entry(&golden.ids).or_default().push_back(theirs));
    let (mut pairs, mut lone) = (Vec::new(), Vec::new());
    for (ours, target) in targets.iter().enumerate() {
        match waiting.get_mut(&target.ids[..]).and_then(VecDeque::pop_front) {
            Some(theirs) => pairs.push([ours, theirs]),
            None => lone.push(ours),
        }
    }
    waiting.retain(|_, left| !left.is_empty());
    let mut candidates = Vec::new();
    for ours in lone {
        let ids = &targets[ours].ids[..];
        let shorter = (1..ids.len()).filter_map(|length| waiting.get_key_value(&ids[..length]));
        let longer = waiting.range(ids..).take_while(|(other, _)| other.starts_with(ids));
        candidates.extend(shorter.chain(longer).map(|(&other, _)| (Reverse(ids.len().min(other.len())), ours, other)));
    }
    candidates.sort_by_key(|&(length, ours, other)| (length, ours, waiting[other][0]));
    let mut is_taken = vec![false; targets.len()];
    for (_, ours, other) in candidates {
        if let Some(theirs) = waiting.get_mut(other).filter(|_| !is_taken[ours]).and_then(VecDeque::pop_front) {
            is_taken[ours] = true;
            pairs.push([ours, theirs]);
        }
    }
    pairs.sort();
    pairs
}

/// Whether the runs were fed the same sequences, however they ordered and padded them.
pub fn are_the_same(sides: [&[Vec<Feed>]; 2]) -> bool {
    let [ours, theirs] = sides.map(|batches| {
        let mut texts: Vec<_> = of(batches).ok()?.into_iter().map(|own| own.ids).collect();
        texts.sort();
        Some(texts)
    });
    ours.is_some() && ours == theirs
}
