//! Making one tensor of the ranks' pieces where no placement says how. Shapes tell shards from the rest, and numbers
//! tell partial sums from replicas. A sum counts only if the run goes on to reduce it.

use foldhash::{HashMap, HashSet};
use rayon::prelude::*;
use tensortap_format::entry::Role;

use super::cuts::{Tensors, distance, distinct, wholes};
use super::names::is_expert;
use super::overrides::Join;
use super::table::{CallKey, Entry, Piece, Site, Table};
use super::{NEEDS_TENSORS, Overrides, Said};
use crate::Result;
use crate::align::{GOLDEN, TARGET};
use crate::model::Numbers;

#[derive(Clone, Copy, PartialEq)]
enum How {
    Replicas,
    DifferingReplicas,
    Summed,
    /// They add up to the other run's tensor, but nothing adds them up.
    Unreduced,
}

/// A way to read a side's pieces.
struct Whole {
    piece: Piece,
    how: How,
    is_concatenated: bool,
}

enum Outcome {
    Joined(Box<[Whole; 2]>),
    /// Not tensors, or of shapes that nothing joins. The first pieces stand for the rest.
    Untouched,
    /// The layout mapping says so.
    Skipped,
    Dropped(String),
}

pub fn join(tables: &mut [Table; 2], overrides: &Overrides, said: &mut Said) -> Result<()> {
    let is_spread = |site: &&Site| {
        let counts = tables.each_ref().map(|table| table.entries.get(*site).map_or(0, |entry| entry.pieces.len()));
        !counts.contains(&0) && counts != [1; 2]
    };
    let sites: Vec<Site> = tables[TARGET].entries.keys().filter(is_spread).cloned().collect();
    let unsynced = tables.each_ref().map(unsynced_gradients);
    let outcomes =
        sites.par_iter().map(|site| join_site(tables, site, overrides, &unsynced)).collect::<Result<Vec<_>>>()?;
    for side in [TARGET, GOLDEN] {
        let is_used = |pattern: &&String| sites.iter().any(|site| tables[side].name(site).contains(*pattern));
        let unused = overrides.side(side).joins.keys().filter(|pattern| !is_used(pattern));
        unused.for_each(|pattern| said.note(format!("`{pattern}` in the layout mapping matches nothing"), ""));
    }
    let (mut dropped, mut partials) = (HashSet::default(), Partials::default());
    for (site, outcome) in sites.into_iter().zip(outcomes) {
        let name = tables[TARGET].name(&site);
        let wholes = match outcome {
            Outcome::Joined(wholes) => *wholes,
            Outcome::Untouched => continue,
            Outcome::Skipped => {
                said.note("left out by the layout mapping", name);
                dropped.insert(site);
                continue;
            }
            Outcome::Dropped(why) => {
                said.miss(why, name);
                dropped.insert(site);
                continue;
            }
        };
        wholes.iter().filter_map(Whole::remark).for_each(|kind| said.note(kind, &name));
        let unreduced = partials.follow(&site, &wholes[TARGET]);
        for (table, whole) in tables.iter_mut().zip(wholes) {
            let entry = &mut table.entries[&site];
            (entry.pieces, entry.replicas_differ) = (vec![whole.piece], whole.how == How::DifferingReplicas);
        }
        tables[TARGET].entries[&site].unreduced = unreduced;
    }
    tables.iter_mut().for_each(|table| table.entries.retain(|site, _| !dropped.contains(site)));
    Ok(())
}

/// Follows the target's partial sums from value to value, until a reduction.
#[derive(Default)]
struct Partials {
    first: Option<(Site, Piece)>,
    /// The calls that were handed one as the gradient of their output.
    receivers: HashSet<CallKey>,
}

impl Partials {
    /// Gives the unreduced sum that this value may have been made from.
    fn follow(&mut self, site: &Site, whole: &Whole) -> Option<Site> {
        if !site.is_activation() {
            let earlier = self.first.as_ref().filter(|_| self.receivers.contains(&site.call));
            return (whole.how == How::Unreduced).then(|| earlier.map_or(site, |(first, _)| first).clone());
        }
        let shape = |piece: &Piece| piece.numbers().map(|numbers| numbers.content.shape.clone());
        // Replicas that agree again were reduced out of sight.
        self.first.take_if(|(first, piece)| {
            piece.reductions != whole.piece.reductions
                || first.is_backward() != site.is_backward()
                || (whole.how == How::Replicas && !whole.is_concatenated && shape(piece) == shape(&whole.piece))
        });
        if matches!(whole.how, How::Summed | How::Unreduced) {
            self.first.get_or_insert_with(|| (site.clone(), whole.piece.clone()));
            self.receivers.extend((site.role == Role::GradOutput).then(|| site.call.clone()));
        }
        self.first.as_ref().filter(|_| whole.how != How::Summed).map(|(first, _)| first.clone())
    }
}

/// For each weight that was updated, whether the ranks gave the optimizer different gradients.
fn unsynced_gradients(table: &Table) -> HashMap<String, bool> {
    let given = table.entries.iter().filter(|(site, _)| site.is_update() && site.role == Role::Input);
    given.filter_map(|(site, entry)| Some((site.slot.to_string(), distinct(&entry.tensors()?) > 1))).collect()
}

fn join_site(
    tables: &[Table; 2],
    site: &Site,
    overrides: &Overrides,
    unsynced: &[HashMap<String, bool>; 2],
) -> Result<Outcome> {
    let entries = tables.each_ref().map(|table| &table.entries[site]);
    let [Some(ours), Some(theirs)] = entries.map(Entry::tensors) else { return Ok(Outcome::Untouched) };
    let given = [TARGET, GOLDEN].map(|side| {
        let mut joins = overrides.side(side).joins.iter();
        joins.find(|(pattern, _)| tables[side].name(site).contains(*pattern)).map(|(_, join)| *join)
    });
    if given.contains(&Some(Join::Skip)) {
        return Ok(Outcome::Skipped);
    }
    let mut sides = [ours, theirs];
    for (tensors, join) in sides.iter_mut().zip(given) {
        let (count, axes) = (tensors.len() as f64, tensors[0].content.shape.len() as i32);
        let joined = match join {
            Some(Join::Sum) => Numbers::summed(tensors.clone(), 1.0),
            Some(Join::Mean) => Numbers::summed(tensors.clone(), 1.0 / count),
            Some(Join::Axis(axis)) => {
                Numbers::concatenated(tensors.clone(), if axis < 0 { axis + axes } else { axis } as usize)
            }
            _ => continue,
        };
        let Some(joined) = joined else { return Ok(Outcome::Dropped("the layout mapping's join does not fit".into())) };
        *tensors = vec![joined?];
    }
    let is_whole = [TARGET, GOLDEN].map(|side| given[side].is_some() || entries[side].pieces[0].is_whole);
    let Some((readings, counts)) = wholes(&sides, is_whole)? else { return Ok(Outcome::Untouched) };

    let tensors = |side: usize| -> Tensors { readings[side].iter().map(|(_, numbers)| numbers.clone()).collect() };
    let differ = [TARGET, GOLDEN].map(|side| distinct(&tensors(side)) > 1);
    let may_sum =
        |side: usize| differ[side] && !is_whole[side] && (site.is_activation() || site.role == Role::ParameterGrad);
    let mut sums = [None, None];
    for side in [TARGET, GOLDEN].into_iter().filter(|&side| may_sum(side) && entries[side].is_float()) {
        let Some(sum) = Numbers::summed(tensors(side), 1.0) else {
            return Ok(Outcome::Dropped(format!("to tell partial sums from replicas that differ, {NEEDS_TENSORS}")));
        };
        sums[side] = Some(sum?);
    }
    let options = |side: usize, is_sum: bool| if is_sum { Vec::from_iter(sums[side].clone()) } else { tensors(side) };
    let distances = |are_sums: [bool; 2]| {
        let [ours, theirs] = [TARGET, GOLDEN].map(|side| options(side, are_sums[side]));
        let pairs = (0..ours.len()).flat_map(|a| (0..theirs.len()).map(move |b| [a, b]));
        pairs.map(|[a, b]| (distance(&ours[a], &theirs[b]), [a, b])).collect::<Vec<_>>()
    };
    let nearest =
        |are_sums: &[bool; 2]| distances(*are_sums).iter().map(|(distance, _)| *distance).fold(f64::INFINITY, f64::min);
    let choices = [[false, false], [true, false], [false, true], [true, true]];
    let add_up = choices.into_iter().min_by(|a, b| nearest(a).total_cmp(&nearest(b))).unwrap_or_default();
    let are_sums = [TARGET, GOLDEN].map(|side| {
        let is_reduced = entries[side].pieces[0].is_reduced;
        add_up[side]
            && match site.role {
                Role::ParameterGrad => unsynced[side].get(&site.weight_name()).map_or(is_reduced, |unsynced| !unsynced),
                Role::Output => is_reduced || tables[side].calls[&site.call].parent.is_some(),
                _ => true,
            }
    });
    if (is_expert(&site.call.path) || is_expert(&site.slot)) && differ != are_sums {
        return Ok(Outcome::Dropped("ranks hold different experts under one name, which cannot be joined".into()));
    }
    let furthest =
        distances(are_sums).into_iter().rev().max_by(|a, b| a.0.total_cmp(&b.0)).map_or([0; 2], |(_, pair)| pair);
    let chosen = [TARGET, GOLDEN].map(|side| options(side, are_sums[side]).swap_remove(furthest[side]));
    Ok(Outcome::Joined(Box::new([TARGET, GOLDEN].map(|side| Whole {
        piece: entries[side].pieces[readings[side][furthest[side]].0].with(chosen[side].clone()),
        how: match () {
            () if are_sums[side] => How::Summed,
            () if add_up[side] => How::Unreduced,
            () if differ[side] => How::DifferingReplicas,
            () => How::Replicas,
        },
        is_concatenated: counts[side] > 1,
    }))))
}

impl Whole {
    fn remark(&self) -> Option<String> {
        let is_stored = self.piece.numbers().is_some_and(|numbers| numbers.stored.is_some());
        Some(match self.how {
            How::Summed => "partial results were summed over ranks".into(),
            How::DifferingReplicas | How::Unreduced => "replicas differ, and the furthest was compared".into(),
            How::Replicas if self.is_concatenated && is_stored => "shards were concatenated".into(),
            How::Replicas if self.is_concatenated => {
                format!("shards were joined by their statistics; to see more, {NEEDS_TENSORS}")
            }
            How::Replicas => return None,
        })
    }
}
