//! What is known of a call without its results: the keys by which calls are paired.

use std::hash::{BuildHasher, Hash, Hasher};

use foldhash::fast::FixedState;
use tensortap_format::entry::Role;

use crate::model::{CallIx, Datum, Trace, likeness};

/// Which traits of a call go into its key.
#[derive(Clone, Copy, Default)]
pub struct Traits {
    pub shapes: bool,
    pub input_hashes: bool,
    pub scalars: bool,
    pub source: bool,
    pub has_gradients: bool,
}

pub fn signature(trace: &Trace, index: CallIx, name: &str, traits: Traits) -> u64 {
    let (call, mut hasher) = (&trace[index], FixedState::default().build_hasher());
    (call.kind, name).hash(&mut hasher);
    for value in trace.values_of(index, Role::Input) {
        match &trace[value].datum {
            Datum::Tensor(tensor) => {
                let content = &tensor.numbers.content;
                traits.shapes.then_some(&content.shape).hash(&mut hasher);
                traits.input_hashes.then(|| likeness(&content.summary)).hash(&mut hasher);
            }
            Datum::Int(number) if traits.scalars => number.hash(&mut hasher),
            Datum::Float(number) if traits.scalars => number.to_bits().hash(&mut hasher),
            _ => {}
        }
    }
    // The text of the line and not its number, which any edit above it would change.
    call.stack.source().filter(|_| traits.source).map(|frame| &frame.code).hash(&mut hasher);
    (traits.has_gradients && has_gradients(trace, index)).hash(&mut hasher);
    hasher.finish()
}

pub fn has_gradients(trace: &Trace, call: CallIx) -> bool {
    trace.values_of(call, Role::GradOutput).next().is_some()
}
