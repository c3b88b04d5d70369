//! Making runs comparable that are laid out differently: over ranks, in fused modules, or in passes over tokens.
//!
//! Each side's ranks go into one [`Table`] of pieces, the stages below join the pieces, and the tables become two
//! traces of one process each. `docs/layouts.md` gives the rules.

mod axes;
mod cuts;
mod detect;
mod feeds;
mod fused;
mod gradients;
mod names;
mod overrides;
mod pieces;
mod placements;
mod ranks;
mod reductions;
mod rows;
mod sequences;
mod shards;
mod signatures;
mod stages;
mod table;
mod tokens;
mod traces;

use std::sync::Arc;

use foldhash::HashMap;
use tensortap_format::entry::Rank;

use super::{Comparable, GOLDEN, Mappings, SIDE_NAMES, TARGET};
use crate::Result;
use crate::model::{Trace, ValueIx};
pub use detect::{differs_across_ranks, differs_within_a_rank};
use names::Names;
pub use names::layer_number;
pub use overrides::{Backend, Overrides};
use ranks::Ranks;
use table::Table;

const NEEDS_TENSORS: &str = "record both runs with task=\"tensor\"";

/// A token of the target: which of its sequences, and where in it. Padding does not count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Token {
    pub sequence: usize,
    pub position: usize,
    /// Which pass after the prompt's fed it, if a run decoded it.
    pub decode_step: Option<u32>,
}

/// Sentences, each with an example.
#[derive(Default)]
pub struct Said {
    pub notes: Vec<(String, String)>,
    /// What could not be joined, and could hide a fault.
    pub missing: Vec<(String, String)>,
}

impl Said {
    fn note(&mut self, kind: impl ToString, example: impl ToString) {
        self.notes.push((kind.to_string(), example.to_string()));
    }

    fn miss(&mut self, kind: impl ToString, example: impl ToString) {
        self.missing.push((kind.to_string(), example.to_string()));
    }
}

/// What was worked out about the layouts. Empty for twins.
#[derive(Default)]
pub struct Inferred {
    pub said: Said,
    /// By the target's values.
    pub origins: HashMap<ValueIx, Origin>,
}

impl Inferred {
    pub fn was_joined(&self) -> bool {
        !self.origins.is_empty()
    }
}

/// Where a joined value came from.
#[derive(Clone, Default)]
pub struct Origin {
    /// Of several, the first, or the replica that is furthest from the golden run.
    pub rank: Rank,
    pub replicas_differ: bool,
    /// The token of each row.
    pub tokens: Option<Arc<[Token]>>,
    /// A partial sum that no collective had reduced when this value was made.
    pub unreduced: Option<ValueIx>,
}

/// `sides` holds the traces of all ranks of one step, in order.
pub fn comparable(sides: [&[Trace]; 2], mappings: &Mappings) -> Result<Comparable> {
    let (overrides, mut said) = (&mappings.layouts, Said::default());
    let ranks = [TARGET, GOLDEN].map(|side| Ranks::of(sides[side], sides[1 - side], overrides.side(side)));
    let mut tables = [TARGET, GOLDEN].map(|side| {
        let names = Names::of(side, sides, &ranks[side], mappings, &mut said);
        pieces::table(sides[side], &ranks[side], &names)
    });
    for side in [TARGET, GOLDEN] {
        ranks[side].describe(side, &mut said);
        placements::join(&mut tables[side], &mut said)?;
        stages::join_tied_weights(&mut tables[side], &mut said)?;
    }
    let were_fused = fused::split(&mut tables, overrides, &mut said)?;
    let are_foreign = were_fused || overrides.is_forced || tables[TARGET].is_megatrons != tables[GOLDEN].is_megatrons;
    if are_foreign {
        signatures::reconcile(&mut tables, &mut said)?;
    }
    tokens::join(&mut tables, &ranks, are_foreign, &mut said)?;
    if are_foreign {
        signatures::drop_other_results(&mut tables, &mut said);
    }
    shards::join(&mut tables, overrides, &mut said)?;
    if let Some(side) = [TARGET, GOLDEN].into_iter().find(|&side| !ranks[side].can_be_joined(&tables)) {
        let kind = format!("the {}'s ranks cannot be joined", SIDE_NAMES[side]);
        said.miss(kind, "(some are not in the dump, or its stages are uneven or interleaved)");
        tables.iter_mut().for_each(|table: &mut Table| table.entries.clear());
    }
    Ok(traces::comparable(tables, sides, said))
}
