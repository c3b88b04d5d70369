//! Telling that two values, of other ranks or steps, stand at the same place in the program.

use std::hash::{BuildHasher, Hash};

use foldhash::HashMap;
use tensortap_format::entry::{Kind, Role};

use crate::model::{Trace, ValueIx};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place(u64);

/// Units with the same weights. Only those hold the same thing at the same place: shards and pipeline stages do not.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Replica(u64);

pub struct Places(Vec<Place>);

pub fn hashed(value: impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}

impl Places {
    /// Operators are counted within their module, so that one more of them moves no other module's.
    pub fn of(trace: &Trace) -> Self {
        let (mut calls, mut counts) = (Vec::<u64>::with_capacity(trace.calls.len()), HashMap::<u64, u32>::default());
        for call in &trace.calls {
            let own = hashed((&call.name, &call.class, call.phase));
            calls.push(if call.kind == Kind::Operator {
                let within = hashed((own, call.parent.map(|parent| calls[parent.0 as usize])));
                hashed((within, *counts.entry(within).and_modify(|count| *count += 1).or_default()))
            } else {
                hashed((own, call.ordinal))
            });
        }
        let place = |value: &crate::model::Value| {
            // DDP lays its buckets out anew after the first step.
            let length = value.content().filter(|_| trace[value.call].kind == Kind::Collective).map(|c| c.elements());
            Place(hashed((calls[value.call.0 as usize], value.role, &value.slot, length)))
        };
        Self(trace.values.iter().map(place).collect())
    }

    pub fn at(&self, value: ValueIx) -> Place {
        self.0[value.0 as usize]
    }

    pub fn find(&self, place: Place) -> Option<ValueIx> {
        self.0.iter().position(|&other| other == place).map(|index| ValueIx(index as u32))
    }
}

impl Replica {
    /// The least hash of any matrix, so that a replica with one damaged weight is most likely still taken for one.
    pub fn of(trace: &Trace) -> Self {
        let matrices = trace.value_indices().filter(|&value| is_weight(trace, value)).filter_map(|value| {
            let content = trace[value].content().filter(|content| content.shape.len() > 1)?;
            let summary = &content.summary;
            (summary.min < summary.max).then(|| hashed([summary.min, summary.max, summary.norm].map(f64::to_bits)))
        });
        Self(matrices.min().unwrap_or_default())
    }
}

/// A parameter, or what stands for one in a dump of msprobe's that has no modules.
pub fn is_weight(trace: &Trace, value: ValueIx) -> bool {
    let (value, call) = (&trace[value], &trace[trace[value].call]);
    value.role == Role::Parameter
        || (value.role == Role::Input
            && call.origin.is_none()
            && &*value.slot == "1"
            && matches!(&*call.name, "Functional.linear" | "Functional.embedding" | "Functional.conv2d"))
}
