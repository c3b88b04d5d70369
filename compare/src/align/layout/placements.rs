//! Joining DTensors as their recorded placements say. Each rank gets the whole as it sees it, so replicas stay apart.

use std::sync::Arc;

use foldhash::HashMap;
use rayon::prelude::*;
use serde_json::Value as Json;

use super::table::{Entry, Piece, Table};
use super::{NEEDS_TENSORS, Said};
use crate::Result;
use crate::model::{Datum, Numbers};

#[derive(Clone, Copy, PartialEq)]
enum Placement {
    Replicate,
    /// A strided shard was cut from what a later axis of the mesh had cut before.
    Shard {
        axis: usize,
        is_strided: bool,
    },
    Partial {
        is_mean: bool,
    },
}

struct Mesh {
    /// For each axis, with its length.
    placements: Vec<(Placement, usize)>,
    /// Row-major.
    ranks: Vec<u64>,
}

pub fn join(table: &mut Table, said: &mut Said) -> Result<()> {
    let entries: Vec<_> = table.entries.values_mut().collect();
    let outcomes = entries.into_par_iter().map(join_entry).collect::<Result<Vec<_>>>()?;
    for ((site, entry), outcome) in table.entries.iter().zip(&outcomes) {
        match outcome {
            Some(true) if entry.first().is_some_and(|whole| whole.content.summary.sketch.is_none()) => {
                said.note(
                    format!("DTensors were joined by their statistics; to see more, {NEEDS_TENSORS}"),
                    table.name(site),
                );
            }
            Some(true) => said.note("DTensors were joined by their placements", table.name(site)),
            Some(false) => {
                let kind = "DTensors could not be joined, as a rank is not in the dump or a placement is unknown";
                said.miss(kind, table.name(site));
            }
            None => {}
        }
    }
    let mut outcomes = outcomes.into_iter();
    table.entries.retain(|_, _| outcomes.next() != Some(Some(false)));
    Ok(())
}

/// `None` if it holds no DTensor, and otherwise whether that could be joined.
fn join_entry(entry: &mut Entry) -> Result<Option<bool>> {
    let (mut joined, mut known) = (Vec::new(), HashMap::default());
    for piece in &entry.pieces {
        let Datum::Tensor(tensor) = &piece.datum else { return Ok(None) };
        let Some(text) = tensor.layout.strip_prefix("DTensor ") else { return Ok(None) };
        let whole = Mesh::parse(text).map(|mesh| mesh.whole(piece, &entry.pieces, &mut known)).transpose()?;
        let Some(whole) = whole.flatten() else { return Ok(Some(false)) };
        joined.push(Piece { is_whole: true, ..piece.with(whole) });
    }
    entry.pieces = joined;
    Ok(Some(true))
}

impl Mesh {
    /// From `[8, 4] [Shard(dim=0), Replicate()] [[0, 1], [2, 3]]`.
    fn parse(text: &str) -> Option<Self> {
        let (placements, ranks) = text.split_once("] [")?.1.split_once(")] ")?;
        let (mut level, mut lengths) = (vec![serde_json::from_str::<Json>(ranks).ok()?], Vec::new());
        while let Some(first) = level.first()?.as_array() {
            lengths.push(first.len());
            level = level.iter().filter_map(Json::as_array).flatten().cloned().collect();
        }
        let placements: Vec<_> = placements.split("), ").map(Placement::parse).collect::<Option<_>>()?;
        let ranks: Vec<_> = level.iter().map(Json::as_u64).collect::<Option<_>>()?;
        let is_sound = placements.len() == lengths.len()
            && lengths.iter().try_fold(1usize, |count, &length| count.checked_mul(length)) == Some(ranks.len());
        is_sound.then(|| Self { placements: placements.into_iter().zip(lengths).collect(), ranks })
    }

    /// `known` holds the wholes that were made, by the first rank that has a part in them.
    fn whole(
        &self,
        own: &Piece,
        pieces: &[Piece],
        known: &mut HashMap<u64, Arc<Numbers>>,
    ) -> Result<Option<Arc<Numbers>>> {
        let Some(place) = self.ranks.iter().position(|&rank| rank == u64::from(own.rank.0)) else { return Ok(None) };
        let mut axes: Vec<_> =
            (0..self.placements.len()).filter(|&axis| self.placements[axis].0 != Placement::Replicate).collect();
        axes.sort_by_key(|&axis| matches!(self.placements[axis].0, Placement::Shard { is_strided: true, .. }));
        let along = |axis: usize| place / self.stride(axis) % self.placements[axis].1 * self.stride(axis);
        let first = place - axes.iter().map(|&axis| along(axis)).sum::<usize>();
        if let Some(whole) = known.get(&self.ranks[first]) {
            return Ok(Some(whole.clone()));
        }
        let whole = self.joined(first, &axes, pieces)?;
        known.extend(whole.clone().map(|whole| (self.ranks[first], whole)));
        Ok(whole)
    }

    fn joined(&self, first: usize, axes: &[usize], pieces: &[Piece]) -> Result<Option<Arc<Numbers>>> {
        let Some((&axis, inner)) = axes.split_first() else {
            let piece = pieces.iter().find(|piece| u64::from(piece.rank.0) == self.ranks[first]);
            return Ok(piece.and_then(Piece::numbers).cloned());
        };
        let (placement, length) = self.placements[axis];
        let parts = (0..length).map(|step| self.joined(first + step * self.stride(axis), inner, pieces));
        let Some(parts) = parts.collect::<Result<Option<Vec<_>>>>()? else { return Ok(None) };
        let whole = match placement {
            Placement::Shard { axis: cut, is_strided } => {
                let is_cut_again =
                    |&(other, _): &(Placement, usize)| other == Placement::Shard { axis: cut, is_strided: false };
                Numbers::concatenated(parts, cut)
                    .filter(|_| !is_strided || self.placements[axis..].iter().any(is_cut_again))
            }
            Placement::Partial { is_mean } => Numbers::summed(parts, if is_mean { 1.0 / length as f64 } else { 1.0 }),
            Placement::Replicate => unreachable!("such axes are not joined"),
        };
        whole.transpose()
    }

    fn stride(&self, axis: usize) -> usize {
        self.placements[axis + 1..].iter().map(|(_, length)| length).product()
    }
}

impl Placement {
    fn parse(text: &str) -> Option<Self> {
        let (name, arguments) = text.split_once('(')?;
        let axis = || arguments.trim_start_matches("dim=").split(',').next()?.parse().ok();
        Some(match name.trim_start_matches('_') {
            "Replicate" => Self::Replicate,
            "Shard" => Self::Shard { axis: axis()?, is_strided: false },
            "StridedShard" => Self::Shard { axis: axis()?, is_strided: true },
            "Partial" | "MaskPartial" if arguments.contains("sum") => Self::Partial { is_mean: false },
            "Partial" if arguments.contains("avg") => Self::Partial { is_mean: true },
            _ => return None,
        })
    }
}
