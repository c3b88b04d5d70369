//! Gathering each value's pieces into one matrix, with a row for each token.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashSet;
use rayon::prelude::*;
use tensortap_format::entry::Role;

use super::axes::Axes;
use super::feeds::Feed;
use super::names::is_expert;
use super::sequences::Place;
use super::table::{Entry, Piece, Site, Table};
use super::{NEEDS_TENSORS, Said, Token};
use crate::Result;
use crate::align::{GOLDEN, TARGET};
use crate::model::Numbers;

/// The tokens that both runs have, and where each run has them.
pub type Common = Vec<(Token, [Place; 2])>;
/// One lane's pieces, by batch and pass.
type Lane<'a> = BTreeMap<(usize, u32), (&'a Piece, &'a Arc<Numbers>, Axes)>;

pub fn gather(tables: &mut [Table; 2], feeds: [&[Vec<Feed>]; 2], common: &Common, said: &mut Said) -> Result<()> {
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
    if !common.is_empty() && !outcomes().any(|(site, rows)| rows.is_some() && site.role == Role::Output) {
        said.miss(format!("no output could be compared token by token; {NEEDS_TENSORS}"), "");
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
    if is_expert(path) {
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
