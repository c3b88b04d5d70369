//! The joined tables as two traces of one process each, with their pairs.

use std::sync::Arc;

use foldhash::HashMap;
use tensortap_format::DType;
use tensortap_format::entry::Header;

use super::table::{CallKey, Site, Table};
use super::{Inferred, Origin, Said};
use crate::align::comparable::{Comparable, Pairs};
use crate::align::{GOLDEN, TARGET};
use crate::model::{Call, CallIx, Datum, Numbers, Trace, Value, ValueIx};

pub fn comparable(mut tables: [Table; 2], sides: [&[Trace]; 2], said: Said) -> Comparable {
    let [target, golden] = &mut tables;
    for (site, ours) in &mut target.entries {
        let Some(theirs) = golden.entries.get_mut(site) else { continue };
        if let Some((a, b)) = ours.first().zip(theirs.first()) {
            let [a, b] = Numbers::calibrated([a, b]);
            (ours.pieces[0], theirs.pieces[0]) = (ours.pieces[0].with(a), theirs.pieces[0].with(b));
        }
    }
    let [ours, theirs] = [TARGET, GOLDEN].map(|side| Builder::build(&tables[side], sides[side]));
    let origins = tables[TARGET].entries.iter().map(|(site, entry)| {
        let unreduced = entry.unreduced.as_ref().and_then(|site| ours.values.get(site)).copied();
        let (rank, tokens) = (entry.pieces[0].rank, entry.tokens.clone());
        (ours.values[site], Origin { rank, replicas_differ: entry.replicas_differ, tokens, unreduced })
    });
    let pairs = Pairs {
        calls: ours.calls.iter().filter_map(|(key, &call)| Some([call, *theirs.calls.get(key)?])).collect(),
        values: ours.values.iter().filter_map(|(site, &value)| Some([value, *theirs.values.get(site)?])).collect(),
        inferred: Inferred { said, origins: origins.collect() },
        ..Pairs::default()
    };
    Comparable { traces: [ours.trace, theirs.trace], pairs: Some(pairs) }
}

struct Builder<'a> {
    table: &'a Table,
    ranks: &'a [Trace],
    trace: Trace,
    calls: HashMap<&'a CallKey, CallIx>,
    values: HashMap<&'a Site, ValueIx>,
}

impl<'a> Builder<'a> {
    fn build(table: &'a Table, ranks: &'a [Trace]) -> Self {
        let filtered = ranks.iter().any(|rank| rank.header.filtered);
        let header = Header { world_size: 1, filtered, ..ranks[0].header.clone() };
        let mut trace = Trace { header, facts: ranks[0].facts.clone(), ..Trace::default() };
        for rank in ranks {
            trace.gaps.extend(rank.gaps.iter().map(|gap| format!("rank {}: {gap}", rank.header.rank)));
            trace.unseen.extend(rank.unseen.iter().cloned());
            trace.damaged |= rank.damaged;
        }
        let mut builder = Self { table, ranks, trace, calls: HashMap::default(), values: HashMap::default() };
        // Equal numbers are shared, as in a trace that was read. That is how a tensor is known to be handed on.
        let mut known = HashMap::<u64, Vec<Arc<Numbers>>>::default();
        for (site, entry) in &table.entries {
            let mut datum = entry.pieces[0].datum.clone();
            // Without a hash, stored tensors may differ though their statistics do not.
            if let Datum::Tensor(tensor) = &mut datum
                && (tensor.numbers.content.summary.hash.is_some() || tensor.numbers.stored.is_none())
            {
                let alike = known.entry(tensor.numbers.content.summary.norm.to_bits()).or_default();
                match alike.iter().find(|earlier| earlier.seems_equal(&tensor.numbers)) {
                    Some(earlier) => tensor.numbers = earlier.clone(),
                    None => alike.push(tensor.numbers.clone()),
                }
            }
            let call = builder.call(&site.call);
            builder.values.insert(site, ValueIx(builder.trace.values.len() as u32));
            builder.trace.add_value(Value { call, role: site.role, slot: entry.label.clone(), datum });
        }
        builder
    }

    fn call(&mut self, key: &'a CallKey) -> CallIx {
        if let Some(&known) = self.calls.get(key) {
            return known;
        }
        let node = &self.table.calls[key];
        let parent = node.parent.as_ref().map(|parent| self.call(parent));
        let rank = &self.ranks[node.source.0];
        let source = &rank[node.source.1];
        // A sum is kept in f32, but was rounded as its terms were.
        let mut dtypes = source.values.iter().filter_map(|&value| Some(rank[value].content()?.dtype));
        let call = self.trace.add_call(Call {
            kind: source.kind,
            phase: source.phase,
            name: node.name.clone(),
            class: node.class.clone(),
            ordinal: source.ordinal,
            parent,
            stack: source.stack.clone(),
            definition: source.definition.clone(),
            compute: source.compute.or_else(|| dtypes.find(|dtype| matches!(dtype, DType::F16 | DType::BF16))),
            selected: source.selected,
            outcome: source.outcome,
            ..Call::default()
        });
        self.calls.insert(key, call);
        call
    }
}
