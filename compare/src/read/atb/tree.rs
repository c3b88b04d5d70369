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
    let mut pending: Vec<_> = operations.into_iter().map(Pending::new).collect();
    // An operation that ran again without a new Setup appended to its files.
    for run in 0.. {
        let mut next_kept = Ids::new();
        pending.reverse();
        pending.retain_mut(|Pending { ids, operation, .. }| {
            operation.tensors.retain(|_, records| records.len() > run);
            let is_kept = !operation.tensors.is_empty() || next_kept.starts_with(ids);
            if is_kept {
                next_kept.clone_from(ids);
            }
            is_kept
        });
        pending.reverse();
        if pending.is_empty() {
            return;
        }
        builder.add(&pending, None, run);
    }
}

/// An operation with the tensors that have a record of the current run.
struct Pending {
    ids: Ids,
    operation: Operation,
    is_selected: bool,
}

impl Pending {
    fn new((ids, operation): (Ids, Operation)) -> Self {
        Self { ids, is_selected: !operation.tensors.is_empty(), operation }
    }
}

struct Builder<'a> {
    trace: &'a mut Trace,
    shared: SharedNumbers,
}

impl Builder<'_> {
    fn add(&mut self, mut operations: &[Pending], parent: Option<CallIx>, run: usize) {
        while let Some((Pending { ids, operation, is_selected }, rest)) = operations.split_first() {
            let inner;
            (inner, operations) = rest.split_at(rest.partition_point(|other| other.ids.starts_with(ids)));
            let class = operation.path.rsplit('/').next().and_then(split_operation).map_or("", |(_, class)| class);
            let is_kernel = parent.is_some() && inner.is_empty() && class.ends_with("Kernel");
            let call = self.trace.add_call(Call {
                kind: if is_kernel { Kind::Operator } else { Kind::Module },
                name: operation.path.as_str().into(),
                class: class.into(),
                ordinal: run as u32,
                parent,
                selected: *is_selected,
                outcome: Some(Outcome::Returned),
                ..Call::default()
            });
            self.add_tensors(call, operation, run, false);
            self.add(inner, Some(call), run);
            self.add_tensors(call, operation, run, true);
            if let Some(param) = &operation.param {
                let datum = Datum::Text(param.clone());
                self.trace.add_value(Value { call, role: Role::Attribute, slot: "param".into(), datum });
            }
        }
    }

    fn add_tensors(&mut self, call: CallIx, operation: &Operation, run: usize, is_after: bool) {
        for (slot, records) in operation.tensors.iter().filter(|(slot, _)| slot.is_after == is_after) {
            let role = if slot.is_output { Role::Output } else { Role::Input };
            let datum = self.shared.share(records[run].datum.clone());
            self.trace.add_value(Value { call, role, slot: slot.name().into(), datum });
        }
    }
}
