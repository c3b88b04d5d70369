//! Joining all passes and batches of each run into one pass, with a row for each token that both runs have.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;
use rayon::prelude::*;
use tensortap_format::entry::Role;

use super::axes::Axes;
use super::feeds::{Feed, is_position_slot};
use super::ranks::Ranks;
use super::sequences::{self, Place, Sequence};
use super::table::{CallKey, Entry, Piece, Site, Table};
use super::{Said, Token, gradients};
use crate::Result;
use crate::align::{GOLDEN, SIDE_NAMES, TARGET};
use crate::model::Numbers;

/// The tokens that both runs have, and where each run has them.
type Common = Vec<(Token, [Place; 2])>;
/// One lane's pieces, by batch and pass.
type Lane<'a> = BTreeMap<(usize, u32), (&'a Piece, &'a Arc<Numbers>, Axes)>;

pub fn join(tables: &mut [Table; 2], ranks: &[Ranks; 2], are_foreign: bool, said: &mut Said) -> Result<()> {
    let feeds = ranks.each_ref().map(|ranks| &ranks.feeds[..]);
    let shapes = feeds.map(|batches| batches.iter().flatten().map(|feed| &feed.data.content.shape).collect::<Vec<_>>());
    let all = || feeds.iter().copied().flatten().flatten();
    let is_transposed =
        tables[TARGET].is_megatrons != tables[GOLDEN].is_megatrons && all().any(|feed| feed.grid()[0] > 1);
    let is_one_batch = feeds.iter().all(|batches| batches.len() == 1);
    let are_alike = is_one_batch && !is_transposed && (shapes[TARGET] == shapes[GOLDEN] || is_sharded(feeds));
    let found =
        feeds.map(|batches| if are_alike && !are_foreign { Err(String::new()) } else { sequences::of(batches) });
    let sequences = match found {
        [Ok(ours), Ok(theirs)] if !are_alike || !sequences::matches([&ours, &theirs]).is_empty() => [ours, theirs],
        [Err(why), _] | [_, Err(why)] if !are_alike => {
            said.miss("the runs pass over their data differently, and only weights were compared", format!("({why})"));
            tables.iter_mut().for_each(merge_passes);
            tables.iter_mut().for_each(|table| table.entries.retain(|site, _| site.role == Role::Parameter));
            return Ok(());
        }
        _ => return Ok(()),
    };
    let (common, is_shifted) = common_tokens(&sequences, said);
    tables.iter_mut().for_each(merge_passes);
    let totals = sequences.each_ref().map(|own| own.iter().map(|sequence| sequence.ids.len()).sum::<usize>());
    let is_inference = [TARGET, GOLDEN].into_iter().any(|side| {
        !tables[side].has_gradients() && (are_foreign || sequences[side].iter().any(|sequence| sequence.is_decoded))
    });
    if tables.iter().any(Table::has_gradients) && (is_inference || totals != [common.len(); 2]) {
        if is_inference {
            said.note("only forward was compared, as one run is inference", "");
        } else {
            said.miss("gradients were not compared, as the runs were not given all the same tokens", "");
        }
        tables.iter_mut().for_each(|table| table.entries.retain(|site, _| !site.is_backward() && !site.is_update()));
    }
    if is_shifted {
        said.note(
            "the runs count a sequence's positions from different starts, so rotary tables were not compared",
            "",
        );
    }
    tables.iter_mut().zip(feeds).for_each(|(table, feeds)| drop_bookkeeping(table, feeds, is_shifted));
    gather(tables, feeds, &common, said)?;
    gradients::join(tables, feeds, said)
}

/// Whether the model's own input is cut along another axis than that of its samples.
fn is_sharded(feeds: [&[Vec<Feed>]; 2]) -> bool {
    let [Some(ours), Some(theirs)] = feeds.map(|batches| batches[0].first()) else { return true };
    ours.data.content.dtype.is_float()
        && ours.grid() == theirs.grid()
        && feeds[TARGET][0].len() == feeds[GOLDEN][0].len()
}

/// Also says whether the runs give the first token of some sequence different positions.
fn common_tokens(sequences: &[Vec<Sequence>; 2], said: &mut Said) -> (Common, bool) {
    let pairs = sequences::matches([&sequences[TARGET], &sequences[GOLDEN]]);
    let (mut common, mut is_shifted) = (Common::new(), false);
    for &[sequence, other] in &pairs {
        let (ours, theirs) = (&sequences[TARGET][sequence], &sequences[GOLDEN][other]);
        is_shifted |= ours.first_position.zip(theirs.first_position).is_some_and(|(a, b)| a != b);
        let places = ours.places.iter().zip(&theirs.places).enumerate();
        common.extend(places.map(|(position, (&a, &b))| (Token { sequence, position }, [a, b])));
    }
    said.note(
        "sequences were matched by their contents, without padding",
        format!("({} tokens in {})", common.len(), pairs.len()),
    );
    for (side, name) in SIDE_NAMES.into_iter().enumerate() {
        for (number, sequence) in sequences[side].iter().enumerate() {
            let length = sequence.ids.len();
            match pairs
                .iter()
                .find(|pair| pair[side] == number)
                .map(|pair| sequences[1 - side][pair[1 - side]].ids.len())
            {
                None => {
                    said.miss(format!("sequences in the {name} only"), format!("(number {number}, of {length} tokens)"))
                }
                Some(other) if other < length => {
                    said.note(
                        format!("sequences that go on in the {name}"),
                        format!("(number {number}, after {other} of {length} tokens)"),
                    );
                }
                Some(_) => {}
            }
        }
    }
    (common, is_shifted)
}

fn merge_passes(table: &mut Table) {
    let first = |call: &CallKey| CallKey { pass: 0, ..call.clone() };
    for (key, mut node) in std::mem::take(&mut table.calls) {
        node.parent = node.parent.as_ref().map(first);
        table.calls.entry(first(&key)).or_insert(node);
    }
    for (site, entry) in std::mem::take(&mut table.entries) {
        let is_per_pass = site.is_activation() || matches!(site.role, Role::ParameterGrad | Role::Buffer);
        match table.entries.entry(Site { call: first(&site.call), ..site }) {
            indexmap::map::Entry::Occupied(known) => {
                known.into_mut().pieces.extend(entry.pieces.into_iter().filter(|_| is_per_pass))
            }
            indexmap::map::Entry::Vacant(slot) => _ = slot.insert(entry),
        }
    }
}

/// Masks, caches, flags and running statistics describe a pass, and not its tokens.
fn drop_bookkeeping(table: &mut Table, feeds: &[Vec<Feed>], is_shifted: bool) {
    let is_rotary =
        |site: &Site| site.role == Role::Output && ["rotary", "rope"].iter().any(|word| site.call.path.contains(word));
    let tables = table.entries.iter().filter(|(site, _)| is_shifted && is_rotary(site));
    let tables: HashSet<_> = tables.filter_map(|(_, entry)| entry.first().map(Arc::as_ptr)).collect();
    let positions: HashSet<_> =
        feeds.iter().flatten().filter_map(|feed| feed.positions.as_ref().map(Arc::as_ptr)).collect();
    table.entries.retain(|site, entry| match entry.first() {
        Some(first) if site.role == Role::Buffer => {
            let is_constant = entry.tensors().is_some_and(|all| all.iter().all(|own| own.seems_equal(first)));
            entry.pieces.truncate(1);
            is_constant
        }
        _ if !site.is_activation() => true,
        Some(first) if entry.is_float() => {
            !tables.contains(&Arc::as_ptr(first))
                && !["mask", "past_key", "cache"].iter().any(|word| site.slot.contains(word))
        }
        Some(first) => {
            !is_shifted
                && (is_position_slot(&site.slot)
                    || (positions.contains(&Arc::as_ptr(first)) && !site.slot.contains("cache")))
        }
        None => false,
    });
}

fn gather(tables: &mut [Table; 2], feeds: [&[Vec<Feed>]; 2], common: &Common, said: &mut Said) -> Result<()> {
    let shared =
        tables[TARGET].entries.keys().filter(|site| site.is_activation() && tables[GOLDEN].entries.contains_key(*site));
    let shared: Vec<Site> = shared.cloned().collect();
    let gathered =
        shared.par_iter().map(|site| gather_site(tables, site, feeds, common)).collect::<Result<Vec<_>>>()?;
    let is_result = |site: &Site| site.role == Role::Output && tables[TARGET].calls[&site.call].parent.is_none();
    let outcomes = || shared.iter().zip(&gathered);
    let is_covered = |lost: &Site| {
        outcomes().any(|(site, rows)| rows.is_some() && site.call == lost.call && site.role == Role::Output)
            || (tables.iter().all(Table::has_gradients) && !lost.call.path.contains('/'))
    };
    for (site, _) in outcomes().filter(|(_, rows)| rows.is_none()) {
        let kind = "values that are not stored token by token were not compared";
        if is_result(site) && !is_covered(site) {
            said.miss(kind, tables[TARGET].name(site))
        } else {
            said.note(kind, tables[TARGET].name(site))
        }
    }
    let mut lost = HashSet::default();
    for (site, entries) in shared.into_iter().zip(gathered) {
        match entries {
            Some(entries) => tables.iter_mut().zip(entries).for_each(|(table, entry)| table.entries[&site] = entry),
            None => _ = lost.insert(site),
        }
    }
    tables.iter_mut().for_each(|table| table.entries.retain(|site, _| !lost.contains(site)));
    Ok(())
}

fn gather_site(
    tables: &[Table; 2],
    site: &Site,
    feeds: [&[Vec<Feed>]; 2],
    common: &Common,
) -> Result<Option<[Entry; 2]>> {
    let [Some(ours), Some(theirs)] = [TARGET, GOLDEN].map(|side| lanes(&tables[side], site, feeds[side])) else {
        return Ok(None);
    };
    let sides = [ours, theirs];
    let holds =
        |lane: &Lane, place: &Place| lane.get(&(place.batch, place.pass)).is_some_and(|(.., axes)| axes.holds(place));
    let is_held = |(_, places): &&(Token, [Place; 2])| {
        sides.iter().zip(places).all(|(lanes, place)| lanes.iter().all(|lane| holds(lane, place)))
    };
    let held: Vec<_> = common.iter().filter(is_held).collect();
    let tokens: Arc<[Token]> = held.iter().map(|(token, _)| *token).collect();
    let mut entries = [TARGET, GOLDEN].map(|side| Entry {
        pieces: Vec::new(),
        tokens: Some(tokens.clone()),
        ..tables[side].entries[site].clone()
    });
    for side in [TARGET, GOLDEN] {
        for lane in &sides[side] {
            let mut spans: BTreeMap<_, Vec<_>> = BTreeMap::new();
            for (row, (_, places)) in held.iter().enumerate() {
                let (place, key) = (&places[side], (places[side].batch, places[side].pass));
                let axes = lane[&key].2;
                let mut at = row as u64 * axes.width();
                spans.entry(key).or_default().extend(axes.spans(place).map(|span| {
                    at += span.end - span.start;
                    (at - (span.end - span.start), span)
                }));
            }
            let Some((piece, _, axes)) = spans.keys().next().map(|key| lane[key]) else { return Ok(None) };
            let sources = spans.into_iter().map(|(key, spans)| (lane[&key].1.clone(), spans)).collect();
            let Some(rows) = Numbers::assembled(sources, &[held.len() as u64, axes.width()]) else { return Ok(None) };
            entries[side].pieces.push(piece.with(rows?));
        }
    }
    Ok(Some(entries))
}

fn lanes<'a>(table: &'a Table, site: &Site, feeds: &[Vec<Feed>]) -> Option<Vec<Lane<'a>>> {
    let path = &*site.call.path;
    // An expert is given some of the tokens, in an order of its own.
    if path.contains("experts.") && !path.contains("shared_experts.") {
        return None;
    }
    let is_sequence_first = table.is_megatrons && !path.is_empty() && !path.ends_with("embed_tokens");
    let mut lanes = BTreeMap::<usize, Lane>::new();
    for piece in &table.entries[site].pieces {
        let numbers = piece.numbers()?;
        let axes = Axes::of(numbers, feeds[piece.batch].get(piece.pass as usize)?, is_sequence_first)?;
        let lane = lanes.entry(piece.lane).or_default();
        lane.values().take(1).all(|(.., known)| known.width() == axes.width()).then_some(())?;
        lane.insert((piece.batch, piece.pass), (piece, numbers, axes));
    }
    Some(lanes.into_values().collect())
}
