//! The part that each rank plays: its pipeline stage, the batch that it was given, and its place among its peers.

use std::collections::BTreeSet;

use foldhash::HashSet;
use tensortap_format::entry::{Kind, Role};

use super::Said;
use super::feeds::{Feed, holds_tokens, pass_starts};
use super::names::{is_placeholder, layer_number};
use super::overrides::OfSide;
use super::table::Table;
use crate::align::{GOLDEN, SIDE_NAMES, TARGET, unwrapped};
use crate::model::{Datum, Trace, ValueIx};
use crate::report::ranges;

#[derive(Clone, Copy, Default)]
pub struct Seat {
    pub stage: usize,
    pub batch: usize,
    pub lane: usize,
}

pub struct Ranks {
    /// For each trace.
    pub seats: Vec<Seat>,
    /// For each batch, its passes.
    pub feeds: Vec<Vec<Feed>>,
    /// The ranks of each stage.
    stages: Vec<Vec<u64>>,
    is_complete: bool,
    is_regular: bool,
}

impl Ranks {
    pub fn of(traces: &[Trace], others: &[Trace], given: &OfSide) -> Self {
        let found = if given.stages.is_empty() { find_stages(traces) } else { given_stages(traces, given) };
        let is_regular = found.as_ref().is_some_and(|stages| stages.iter().all(|stage| stage.len() == stages[0].len()));
        let stages = found.filter(|_| is_regular).unwrap_or_else(|| vec![(0..traces.len()).collect()]);
        let other = others.first().map(Feed::all_of).unwrap_or_default();
        let (mut seats, mut feeds) = (vec![Seat::default(); traces.len()], Vec::<Vec<Feed>>::new());
        let mut lanes = Vec::new();
        for (place, &first) in stages[0].iter().enumerate() {
            let own = Feed::all_of(&traces[first]);
            let batch = feeds.iter().position(|known| is_same_batch(known, &own, &other)).unwrap_or(feeds.len());
            if batch == feeds.len() {
                feeds.push(own);
                lanes.push(0);
            }
            for (stage, members) in stages.iter().enumerate() {
                seats[members[place]] = Seat { stage, batch, lane: lanes[batch] };
            }
            lanes[batch] += 1;
        }
        let is_complete = traces.iter().all(|trace| trace.header.world_size as usize <= traces.len());
        let is_regular = is_regular
            && (is_complete || !traces.iter().any(is_a_stage))
            && (stages.len() == 1 || !traces.iter().any(is_interleaved));
        let numbers = |stage: &Vec<usize>| stage.iter().map(|&own| traces[own].header.rank.0.into()).collect();
        Self {
            seats,
            feeds,
            stages: stages.iter().map(numbers).collect(),
            is_complete,
            is_regular: is_regular && lanes.iter().all(|&count| count == lanes[0]),
        }
    }

    pub fn stage_count(&self) -> usize {
        self.stages.len()
    }

    pub fn describe(&self, side: usize, said: &mut Said) {
        if self.stages.len() > 1 {
            let stages: Vec<_> = self.stages.iter().map(|stage| ranges("rank", stage.iter().copied())).collect();
            said.note(format!("the {} is a pipeline: {}", SIDE_NAMES[side], stages.join(", then ")), "");
        }
        if self.feeds.len() > 1 {
            said.note(
                format!("the {}'s ranks share out the data in {} batches", SIDE_NAMES[side], self.feeds.len()),
                "",
            );
        }
    }

    /// A rank without its peers will do if it holds whole weights.
    pub fn can_be_joined(&self, tables: &[Table; 2]) -> bool {
        let shape = |side: usize, site| Some(&tables[side].entries.get(site)?.first()?.content.shape);
        let mut weights = tables[TARGET].entries.keys().filter(|site| site.role == Role::Parameter);
        self.is_regular
            && (self.is_complete
                || weights.all(|site| shape(GOLDEN, site).is_none_or(|own| Some(own) == shape(TARGET, site))))
    }
}

pub fn is_a_stage(trace: &Trace) -> bool {
    trace.calls.iter().any(|call| matches!(&*call.name, "Distributed.send" | "Distributed.recv"))
}

/// Whether the rank holds several stretches of layers: with gaps in their numbers, or as a list of chunks.
fn is_interleaved(trace: &Trace) -> bool {
    let paths = || {
        trace
            .calls
            .iter()
            .filter(|call| call.kind == Kind::Module && !is_placeholder(&call.class))
            .map(|call| &*call.name)
    };
    let layers: BTreeSet<_> = paths().filter(|path| path.contains("layers.")).filter_map(layer_number).collect();
    layers.first().zip(layers.last()).is_some_and(|(first, last)| (last - first) as usize >= layers.len())
        || paths().any(|path| path.starts_with("1.") && path.contains(".layers."))
}

/// Floats that are cut along another axis than the first are shards of one batch, as under sequence parallelism.
fn is_same_batch(known: &[Feed], own: &[Feed], other_run: &[Feed]) -> bool {
    let is_shard = own.first().zip(other_run.first()).is_some_and(|(own, other)| {
        !holds_tokens(&own.data) && own.data.content.shape.get(1..) != other.data.content.shape.get(1..)
    });
    is_shard || (known.len() == own.len() && known.iter().zip(own).all(|(a, b)| a.data.seems_equal(&b.data)))
}

fn given_stages(traces: &[Trace], given: &OfSide) -> Option<Vec<Vec<usize>>> {
    let place = |&rank: &u32| traces.iter().position(|trace| trace.header.rank.0 == rank);
    let stages = given.stages.iter().map(|stage| stage.ranks.iter().map(place).collect());
    let stages: Vec<Vec<_>> = stages.collect::<Option<_>>()?;
    let named: Vec<_> = stages.iter().flatten().collect();
    (named.len() == traces.len() && named.iter().collect::<BTreeSet<_>>().len() == traces.len()).then_some(stages)
}

/// By the way that the activations take, or else by the layers that the ranks have. `None` if the way is a circle.
fn find_stages(traces: &[Trace]) -> Option<Vec<Vec<usize>>> {
    let results: Vec<HashSet<u64>> = traces.iter().map(results).collect();
    let before: Vec<_> = (0..traces.len()).map(|own| predecessor(traces, &results, own)).collect();
    let is_chained = before.iter().any(Option::is_some);
    let mut stages = Vec::<(_, Vec<usize>)>::new();
    for (own, trace) in traces.iter().enumerate() {
        let depth = std::iter::successors(before[own], |&earlier| before[earlier]).take(traces.len()).count();
        // Ranks of one stage may run different experts.
        let modules = trace.calls.iter().filter(|call| !is_chained && call.kind == Kind::Module);
        let layers: BTreeSet<_> = modules.filter_map(|call| layer_number(&unwrapped(&call.name))).collect();
        let key = (Some(depth).filter(|&depth| depth < traces.len())?, layers);
        match stages.iter_mut().find(|(known, _)| *known == key) {
            Some((_, members)) => members.push(own),
            None => stages.push((key, vec![own])),
        }
    }
    stages.sort_by_key(|((depth, layers), _)| (*depth, layers.first().copied()));
    Some(stages.into_iter().map(|(_, members)| members).collect())
}

fn results(trace: &Trace) -> HashSet<u64> {
    let outputs = trace.roots.iter().filter(|&&root| trace[root].kind == Kind::Module);
    let outputs = outputs.flat_map(|&root| trace.values_of(root, Role::Output));
    outputs.filter_map(|value| trace[value].content().filter(|own| own.summary.norm > 0.0)?.summary.hash).collect()
}

fn predecessor(traces: &[Trace], results: &[HashSet<u64>], own: usize) -> Option<usize> {
    let trace = &traces[own];
    let start = *pass_starts(trace).first()?;
    let receipts = trace.call_indices().take_while(|&call| call < start);
    // Stages also send each other flags and shapes, in both directions.
    let is_activation =
        |value: ValueIx| trace[value].content().is_some_and(|own| own.dtype.is_float() && own.shape.len() > 1);
    let receipts = receipts.filter(|&call| {
        &*trace[call].name == "Distributed.recv" && trace.values_of(call, Role::Output).any(is_activation)
    });
    let mut attributes = receipts.flat_map(|call| &trace[call].values).map(|&value| &trace[value]);
    let sender = attributes.find_map(|value| match value.datum {
        Datum::Int(peer) if &*value.slot == "peer" => {
            traces.iter().position(|other| i64::from(other.header.rank.0) == peer)
        }
        _ => None,
    });
    sender.or_else(|| {
        let mut inputs = trace.values_of(start, Role::Input).filter_map(|value| trace[value].content());
        let hash = inputs.find(|content| content.dtype.is_float())?.summary.hash?;
        (0..traces.len()).find(|&other| results[other].contains(&hash)).filter(|_| !results[own].contains(&hash))
    })
}
