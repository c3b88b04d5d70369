//! Sorting the values of all ranks into a table. Operators and collectives stay out: each layout has its own.

use foldhash::{HashMap, HashSet};
use indexmap::map::Entry as Slot;
use tensortap_format::entry::{Kind, Role};

use super::feeds::{is_rehearsal, pass_starts};
use super::names::{Names, is_placeholder};
use super::ranks::{Ranks, Seat};
use super::reductions::Reductions;
use super::table::{CallKey, Entry, Node, Piece, Site, Table};
use crate::align::recompute::Originals;
use crate::align::unwrapped;
use crate::model::{Datum, Text, Trace, ValueIx};

pub fn table(traces: &[Trace], ranks: &Ranks, names: &Names) -> Table {
    let mut table = Table { is_megatrons: names.is_megatrons, ..Table::default() };
    let mut in_order: Vec<_> = (0..traces.len()).collect();
    in_order.sort_by_key(|&own| ranks.seats[own].stage);
    // The first and the last stage that run each module, or one inside it.
    let mut spans = HashMap::<Text, [usize; 2]>::default();
    let mut readers = Vec::new();
    for own in in_order {
        let reader =
            Reader { own, trace: &traces[own], seat: ranks.seats[own], names, is_staged: ranks.stage_count() > 1 };
        let keys = reader.add_calls(&mut table);
        for key in keys.iter().flatten() {
            for end in key.path.match_indices('.').map(|(end, _)| end).chain([0, key.path.len()]) {
                spans.entry(key.path[..end].into()).or_insert([reader.seat.stage; 2])[1] = reader.seat.stage;
            }
        }
        readers.push((reader, keys));
    }
    readers.iter().for_each(|(reader, keys)| reader.add_values(&mut table, keys, &spans));
    table.entries.sort_by(|_, a, _, b| a.order.cmp(&b.order));
    table
}

struct Reader<'a> {
    own: usize,
    trace: &'a Trace,
    seat: Seat,
    names: &'a Names,
    is_staged: bool,
}

impl Reader<'_> {
    /// Gives the key of each call that is kept.
    fn add_calls(&self, table: &mut Table) -> Vec<Option<CallKey>> {
        let (trace, stage) = (self.trace, self.seat.stage);
        let (starts, mut repeats) = (pass_starts(trace), HashMap::default());
        let rehearsals: HashSet<_> = trace.roots.iter().copied().filter(|&root| is_rehearsal(&trace[root])).collect();
        let mut keys: Vec<Option<CallKey>> = Vec::with_capacity(trace.calls.len());
        for index in trace.call_indices() {
            let call = &trace[index];
            let inner = || call.children.iter().map(|&child| &trace[child]).filter(|child| child.kind == Kind::Module);
            if matches!(call.kind, Kind::Operator | Kind::Collective)
                || call.recomputed
                || trace.lineage(index).last().is_some_and(|root| rehearsals.contains(&root))
                || (self.is_staged && is_placeholder(&call.class))
                || inner().any(|child| unwrapped(&child.name) == unwrapped(&call.name))
            {
                keys.push(None);
                continue;
            }
            let pass = starts.partition_point(|&start| start <= index).saturating_sub(1) as u32;
            let (path, name, pass): (Text, Text, _) = match call.kind {
                Kind::Module => (
                    self.names.key(self.own, stage, &call.name).into(),
                    self.names.shown(stage, &call.name).into(),
                    pass,
                ),
                Kind::Optimizer => (Text::default(), call.name.clone(), 0),
                _ => (call.name.clone(), call.name.clone(), pass),
            };
            let parent = trace.lineage(index).skip(1).find_map(|outer| keys[outer.0 as usize].clone());
            // A function has no path, and is known by the module around it.
            let path = match &parent {
                Some(parent) if call.kind != Kind::Module => format!("{}/{path}", parent.path).into(),
                _ => path,
            };
            let repeat = *repeats.entry((call.kind, path.clone(), pass)).and_modify(|count| *count += 1).or_insert(0);
            let key = CallKey { kind: call.kind, path, pass, repeat };
            let node = Node {
                name,
                class: call.class.clone(),
                parent,
                is_leaf: inner().next().is_none(),
                source: (self.own, index),
            };
            table.calls.entry(key.clone()).or_insert(node);
            keys.push(Some(key));
        }
        keys
    }

    fn add_values(&self, table: &mut Table, keys: &[Option<CallKey>], spans: &HashMap<Text, [usize; 2]>) {
        let (trace, Seat { stage, batch, lane }) = (self.trace, self.seat);
        let (originals, reductions) = (Originals::find(trace), Reductions::of(trace));
        let gradients = Gradients::of(trace);
        for index in trace.value_indices() {
            let value = &trace[index];
            let Some(call) = keys[originals.of(value.call).0 as usize].clone() else { continue };
            let mut site = Site { call, role: value.role, slot: value.slot.clone() };
            let mut label = value.slot.clone();
            // A module that several stages run begins in the first and ends in the last.
            let [first, last] = spans[&site.call.path];
            let is_kept = match value.role {
                _ if trace[value.call].recomputed && !site.is_backward() => false,
                Role::ParameterGrad => gradients.counts(trace, index),
                Role::Attribute => stage == first,
                _ if site.is_update() => true,
                Role::Input | Role::GradInput => stage == first,
                Role::Output | Role::GradOutput => stage == last,
                Role::Parameter | Role::Buffer => true,
            };
            if !is_kept {
                continue;
            }
            if site.is_update() && value.role != Role::Attribute {
                site.slot = self.names.key(self.own, stage, &value.slot).into();
                label = self.names.shown(stage, &value.slot).into();
            }
            let order = match () {
                () if !self.is_staged => (0, 0, index.0),
                () if site.is_update() => (2, stage as i64, index.0),
                () if site.is_backward() => (1, -(stage as i64), index.0),
                () => (0, stage as i64, index.0),
            };
            let piece = Piece {
                rank: trace.header.rank,
                batch,
                lane,
                pass: site.call.pass,
                datum: reductions.awaited(trace, index).unwrap_or(&value.datum).clone(),
                reductions: reductions.before(index),
                is_reduced: reductions.may_reduce(trace, index),
                is_whole: false,
            };
            match table.entries.entry(site) {
                Slot::Vacant(slot) => {
                    let pieces = vec![piece];
                    slot.insert(Entry {
                        label,
                        stage,
                        order,
                        pieces,
                        tokens: None,
                        replicas_differ: false,
                        unreduced: None,
                    });
                }
                Slot::Occupied(known) => {
                    let entry = known.into_mut();
                    if entry.stage == stage {
                        entry.pieces.pop_if(|earlier| earlier.rank == piece.rank);
                        entry.pieces.push(piece);
                    }
                }
            }
        }
    }
}

/// A gradient accumulates, so its last value is the whole. Only FSDP takes it away after a pass, and begins anew.
struct Gradients(HashMap<(Text, Text, u64), ValueIx>);

impl Gradients {
    fn of(trace: &Trace) -> Self {
        let begins_anew = trace.calls.iter().any(|call| call.class.starts_with("FSDP"));
        let gradients = trace.value_indices().filter(|&value| trace[value].role == Role::ParameterGrad);
        let keyed = gradients.map(|index| {
            let value = &trace[index];
            let storage = match &value.datum {
                Datum::Tensor(tensor) if begins_anew && tensor.layout.is_empty() => tensor.storage,
                _ => 0,
            };
            ((trace[value.call].name.clone(), value.slot.clone(), storage), index)
        });
        Self(keyed.collect())
    }

    fn counts(&self, trace: &Trace, index: ValueIx) -> bool {
        let value = &trace[index];
        let storages = [0, value.tensor().map_or(0, |tensor| tensor.storage)];
        storages
            .iter()
            .any(|&storage| self.0.get(&(trace[value.call].name.clone(), value.slot.clone(), storage)) == Some(&index))
    }
}
