//! Nesting operations into a trace, with their tensors in the order in which ATB handed them over.

use std::sync::Arc;

use foldhash::HashMap;
use tensortap_format::entry::{Kind, Outcome, Role};
use tensortap_format::{DType, Shape};

use super::files::{Operation, Operations};
use super::names::{Ids, split_operation};
use crate::model::{Call, CallIx, Datum, Numbers, Trace, Value};

/// All that is known of a tensor's numbers, with the statistics as bits.
type Identity = (DType, Shape, Option<u64>, [u64; 4], bool);

/// Tensors that are equal share their numbers, which is how one is followed from call to call.
#[derive(Default)]
pub struct SharedNumbers(HashMap<Identity, Arc<Numbers>>);

impl SharedNumbers {
    pub fn share(&mut self, mut datum: Datum) -> Datum {
        if let Datum::Tensor(tensor) = &mut datum {
            let (content, summary) = (&tensor.numbers.content, &tensor.numbers.content.summary);
            let statistics = [summary.max, summary.min, summary.mean, summary.norm].map(f64::to_bits);
            let key = (content.dtype, content.shape.clone(), summary.hash, statistics, tensor.numbers.stored.is_some());
            tensor.numbers = self.0.entry(key).or_insert_with(|| tensor.numbers.clone()).clone();
        }
        datum
    }
}

pub fn build(operations: Operations, trace: &mut Trace) {
    let mut builder = Builder { trace, shared: SharedNumbers::default() };
    let mut pending: Vec<_> = operations.iter().collect();
    // An operation that ran again without a new Setup appended to its files.
    for run in 0.. {
        let has_run = |operation: &Operation| operation.tensors.values().any(|records| records.len() > run);
        let mut next_kept: Option<&Ids> = None;
        pending.reverse();
        pending.retain(|&(ids, operation)| {
            let is_kept = has_run(operation) || next_kept.is_some_and(|inner| inner.starts_with(ids));
            next_kept = Some(ids).filter(|_| is_kept).or(next_kept);
            is_kept
        });
        pending.reverse();
        if pending.is_empty() {
            return;
        }
        builder.add(&pending, None, run);
    }
}

struct Builder<'a> {
    trace: &'a mut Trace,
    shared: SharedNumbers,
}

impl Builder<'_> {
    fn add(&mut self, mut operations: &[(&Ids, &Operation)], parent: Option<CallIx>, run: usize) {
        while let Some(((ids, operation), rest)) = operations.split_first() {
            let inner;
            (inner, operations) = rest.split_at(rest.partition_point(|(other, _)| other.starts_with(ids)));
            let class = operation.path.rsplit('/').next().and_then(split_operation).map_or("", |(_, class)| class);
            let is_kernel = parent.is_some() && inner.is_empty() && class.ends_with("Kernel");
            let call = self.trace.add_call(Call {
                kind: if is_kernel { Kind::Operator } else { Kind::Module },
                name: operation.path.as_str().into(),
                class: class.into(),
                ordinal: run as u32,
                parent,
                selected: !operation.tensors.is_empty(),
                outcome: Some(Outcome::Returned),
                ..Call::default()
            });
            self.add_tensors(call, operation, run, false);
            self.add(inner, Some(call), run);
            self.add_tensors(call, operation, run, true);
            if let Some(param) = &operation.param {
                let datum = Datum::Text(param.as_str().into());
                self.trace.add_value(Value { call, role: Role::Attribute, slot: "param".into(), datum });
            }
        }
    }

    fn add_tensors(&mut self, call: CallIx, operation: &Operation, run: usize, is_after: bool) {
        let tensors = operation.tensors.iter().filter(|(slot, _)| slot.is_after == is_after);
        for (slot, record) in tensors.filter_map(|(slot, records)| Some((slot, records.get(run)?))) {
            let role = if slot.is_output { Role::Output } else { Role::Input };
            let datum = self.shared.share(record.datum.clone());
            self.trace.add_value(Value { call, role, slot: slot.name().into(), datum });
        }
    }
}
