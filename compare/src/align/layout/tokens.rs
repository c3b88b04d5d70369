//! Joining all passes and batches of each run into one pass, with a row for each token that both runs have.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use tensortap_format::entry::Role;

use super::feeds::{Feed, differ, is_position_slot};
use super::ranks::Ranks;
use super::rows::{Common, gather};
use super::sequences::{self, Sequence};
use super::table::{CallKey, Site, Table};
use super::{Said, Token, gradients};
use crate::Result;
use crate::align::{GOLDEN, SIDE_NAMES, TARGET};
use crate::model::Datum;

pub fn join(tables: &mut [Table; 2], ranks: &[Ranks; 2], are_foreign: bool, said: &mut Said) -> Result<()> {
    let feeds = ranks.each_ref().map(|ranks| &ranks.feeds[..]);
    let shapes = feeds.map(|batches| batches.iter().flatten().map(|feed| &feed.data.content.shape).collect::<Vec<_>>());
    let all = || feeds.iter().copied().flatten().flatten();
    let is_transposed =
        tables[TARGET].is_megatrons != tables[GOLDEN].is_megatrons && all().any(|feed| feed.grid()[0] > 1);
    let is_one_batch = feeds.iter().all(|batches| batches.len() == 1);
    let data = |side: usize| feeds[side].iter().flatten().map(|feed| &feed.data);
    let is_shuffled =
        shapes[TARGET] == shapes[GOLDEN] && differ(data(TARGET).zip(data(GOLDEN))) && sequences::are_the_same(feeds);
    if is_shuffled {
        said.note("the runs were given the same data in another order, or padded otherwise", "");
    }
    let are_alike =
        is_one_batch && !is_transposed && !is_shuffled && (shapes[TARGET] == shapes[GOLDEN] || is_sharded(feeds));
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
    gradients::join(tables, ranks, said)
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
        let firsts = [ours, theirs].map(|own| own.places[0].pass);
        common.extend(places.map(|(position, (&a, &b))| {
            let decode_step = Some((a.pass - firsts[TARGET]).max(b.pass - firsts[GOLDEN])).filter(|&step| step > 0);
            (Token { sequence, position, decode_step }, [a, b])
        }));
    }
    said.note(
        "sequences were matched by their contents, without padding",
        format!("({} tokens in {})", common.len(), pairs.len()),
    );
    for (side, name) in SIDE_NAMES.into_iter().enumerate() {
        let partners: HashMap<_, _> = pairs.iter().map(|pair| (pair[side], pair[1 - side])).collect();
        for (number, sequence) in sequences[side].iter().enumerate() {
            let length = sequence.ids.len();
            match partners.get(&number).map(|&other| sequences[1 - side][other].ids.len()) {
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
        None => entry.pieces.iter().any(|piece| matches!(piece.datum, Datum::Unreadable(_))),
    });
}
