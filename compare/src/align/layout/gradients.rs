//! The gradients of several batches as those of one. Each batch's loss may be a mean of its own, which scales them.

use std::collections::BTreeMap;
use std::sync::Arc;

use rayon::prelude::*;
use tensortap_format::entry::Role;

use super::Said;
use super::ranks::Ranks;
use super::table::{Entry, Piece, Site, Table};
use crate::Result;
use crate::align::{GOLDEN, SIDE_NAMES, TARGET};
use crate::model::Numbers;

pub fn join(tables: &mut [Table; 2], ranks: &[Ranks; 2], said: &mut Said) -> Result<()> {
    if !tables.iter().all(Table::has_gradients) {
        return Ok(());
    }
    let divisors = divisors(tables, ranks);
    for (side, table) in tables.iter_mut().enumerate() {
        if divisors[side] > 1 {
            let kind =
                format!("the {}'s gradients are of {} losses, and were averaged", SIDE_NAMES[side], divisors[side]);
            said.note(kind, "");
        }
        let entries: Vec<_> = table.entries.iter_mut().filter(|(site, _)| site.is_backward()).collect();
        entries.into_par_iter().try_for_each(|(site, entry)| join_entry(site, entry, divisors[side]))?;
    }
    Ok(())
}

/// Ranks average their gradients. That passes are averaged later is believed of a pipeline, or if the optimizer shows
/// the outcome.
fn divisors(tables: &[Table; 2], ranks: &[Ranks; 2]) -> [usize; 2] {
    let has_updates = tables.iter().all(|table| table.entries.keys().any(Site::is_update));
    let choices = ranks.each_ref().map(|ranks| {
        let is_checked = has_updates || ranks.stage_count() > 1;
        [ranks.feeds.len(), 1, if is_checked { ranks.feeds.iter().map(Vec::len).sum() } else { 1 }]
    });
    let mut first_gradients = tables[TARGET].entries.iter().filter(|(site, _)| site.role == Role::GradOutput);
    let ratio = first_gradients.find_map(|(site, entry)| {
        let [ours, theirs] = [&entry.first()?.content, &tables[GOLDEN].entries.get(site)?.first()?.content];
        Some(ours.summary.norm / theirs.summary.norm).filter(|ratio| ratio.is_normal() && ours.shape == theirs.shape)
    });
    let miss = |[a, b]: &[usize; 2]| ratio.map_or(0.0, |ratio| (ratio * *b as f64 / *a as f64).ln().abs());
    let pairs = choices[TARGET].into_iter().flat_map(|ours| choices[GOLDEN].map(|theirs| [ours, theirs]));
    pairs.min_by(|a, b| miss(a).total_cmp(&miss(b))).unwrap_or([1; 2])
}

fn join_entry(site: &Site, entry: &mut Entry, divisor: usize) -> Result<()> {
    let mut lanes = BTreeMap::<usize, Vec<&Piece>>::new();
    entry.pieces.iter().for_each(|piece| lanes.entry(piece.lane).or_default().push(piece));
    let mut joined = Vec::new();
    for pieces in lanes.values() {
        let Some(terms) = pieces.iter().map(|piece| piece.numbers().cloned()).collect::<Option<Vec<_>>>() else {
            return Ok(());
        };
        // A DTensor that lies across the batches has been reduced over them.
        let is_reduced = terms.len() > 1 && pieces[0].is_whole && Arc::ptr_eq(&terms[0], &terms[1]);
        let is_lone = site.role != Role::ParameterGrad && entry.tokens.is_none();
        let sum =
            if is_reduced || is_lone { None } else { Numbers::summed(terms, 1.0 / divisor as f64).transpose()? };
        joined.push(sum.map_or_else(|| pieces[0].clone(), |sum| pieces[0].with(sum)));
    }
    entry.pieces = joined;
    Ok(())
}
