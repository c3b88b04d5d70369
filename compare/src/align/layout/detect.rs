//! Telling another layout from a twin. A twin pays only for a look at names and shapes.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use tensortap_format::entry::{Kind, Role};

use super::feeds::{Feed, data_of, differ, grid, holds_tokens, pass_starts};
use super::ranks::is_a_stage;
use super::{Overrides, fused, names, sequences};
use crate::align::{GOLDEN, TARGET, unwrapped};
use crate::model::{Numbers, Trace};

/// Whether two ranks of equally large runs hold different parts of the model.
pub fn differs_across_ranks(traces: [&Trace; 2]) -> bool {
    let [ours, theirs] = traces.map(|trace| {
        let weights = trace.value_indices().filter(|&value| trace[value].role == Role::Parameter);
        let shaped = |value| Some((unwrapped(&trace.weight_name(value)).into_owned(), &trace[value].content()?.shape));
        weights.filter_map(shaped).collect::<HashMap<_, _>>()
    });
    let [our_stages, their_stages] = traces.map(is_a_stage);
    let layers = |weights: &HashMap<String, _>| weights.keys().filter_map(|name| names::layer_number(name)).max();
    ours.iter().any(|(name, shape)| theirs.get(name).is_some_and(|other| other != shape))
        || ((our_stages || their_stages) && layers(&ours) != layers(&theirs))
}

/// Whether they have other modules for the same work, or other passes over the same data.
pub fn differs_within_a_rank(traces: [&Trace; 2], overrides: &Overrides) -> bool {
    overrides.is_forced
        || overrides.is_given
        || passes_differ(traces)
        || is_a_lone_shard(traces)
        || is_fused_on_one_side(traces)
}

fn is_a_lone_shard(traces: [&Trace; 2]) -> bool {
    let [ours, theirs] = traces.map(|trace| trace.header.world_size.max(1));
    ours != theirs && differs_across_ranks(traces)
}

fn is_fused_on_one_side(traces: [&Trace; 2]) -> bool {
    let leaves = traces.map(|trace| {
        let modules = trace.calls.iter().filter(|call| call.kind == Kind::Module);
        modules.map(|call| names::leaf(&call.name)).filter(|leaf| fused::is_known(leaf)).collect::<BTreeSet<_>>()
    });
    let only_in = |side: usize| leaves[side].difference(&leaves[1 - side]).copied();
    let is_replaced = |side: usize, leaf: &str| only_in(1 - side).any(|other| fused::replaces(leaf, other));
    [TARGET, GOLDEN].into_iter().any(|side| only_in(side).any(|leaf| is_replaced(side, leaf)))
}

fn passes_differ(traces: [&Trace; 2]) -> bool {
    let data = traces
        .map(|trace| pass_starts(trace).into_iter().filter_map(|start| data_of(trace, start)).collect::<Vec<_>>());
    let shapes = data.each_ref().map(|data| data.iter().map(|data| &data.content.shape).collect::<BTreeSet<_>>());
    let feeds = LazyCell::new(|| traces.map(Feed::all_of));
    let have_the_same_sequences = || sequences::are_the_same(feeds.each_ref().map(std::slice::from_ref));
    // A warm-up, or a longer generation, only adds passes.
    if shapes[TARGET].is_subset(&shapes[GOLDEN]) || shapes[GOLDEN].is_subset(&shapes[TARGET]) {
        return data[TARGET].len() == data[GOLDEN].len()
            && differ(data[TARGET].iter().copied().zip(data[GOLDEN].iter().copied()))
            && have_the_same_sequences();
    }
    let are_tokens = data.iter().flatten().all(|data| holds_tokens(data));
    let rows = |data: &[&Arc<Numbers>]| data.iter().map(|data| grid(data)[0]).sum::<u64>();
    let decodes = |side: usize| {
        (are_tokens && data[side].iter().skip(1).any(|own| grid(own)[1] == 1))
            || feeds[side].first().is_some_and(Feed::is_a_decode_step)
    };
    let is_packed = |own: &Numbers, other: &Numbers| {
        let ([rows, columns], [other_rows, other_columns]) = (grid(own), grid(other));
        are_tokens
            && (own.content.shape.len() < other.content.shape.len()
                || (rows == 1 && other_rows > 1 && columns > other_columns))
    };
    let [ours, theirs] = &data;
    if decodes(TARGET) != decodes(GOLDEN)
        || (ours.len() != theirs.len() && rows(ours) == rows(theirs))
        || is_packed(ours[0], theirs[0])
        || is_packed(theirs[0], ours[0])
    {
        return true;
    }
    // Otherwise the data may simply differ, which is a fault.
    have_the_same_sequences()
}
