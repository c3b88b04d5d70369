//! The passes of a trace, and what each was fed.

use std::sync::Arc;

use tensortap_format::entry::{Kind, Role};

use super::cuts::distance;
use crate::model::{Call, CallIx, Numbers, Trace, ValueIx};

const ID_SLOTS: [&str; 3] = ["input_ids", "tokens", "idx"];
const MOST_ROUNDING: f64 = 0.1;

#[derive(Clone)]
pub struct Feed {
    /// Token ids, or else samples along the first axis.
    pub data: Arc<Numbers>,
    pub mask: Option<Arc<Numbers>>,
    pub positions: Option<Arc<Numbers>>,
}

/// The first call of each pass: the outermost module that the trace begins with, each time that it is called.
pub fn pass_starts(trace: &Trace) -> Vec<CallIx> {
    let mut roots = trace
        .roots
        .iter()
        .copied()
        .filter(|&root| trace[root].kind == Kind::Module && !trace[root].recomputed && !is_rehearsal(&trace[root]));
    let Some(first) = roots.next() else { return Vec::new() };
    std::iter::once(first).chain(roots.filter(|&root| trace[root].name == trace[first].name)).collect()
}

/// torch's pipeline first runs each stage on made-up data, to learn its shapes.
pub fn is_rehearsal(call: &Call) -> bool {
    call.kind == Kind::Module
        && call.stack.frames().any(|frame| frame.function.ends_with("_inference") && frame.file.contains("pipelining"))
}

pub fn is_position_slot(slot: &str) -> bool {
    matches!(slot, "position_ids" | "positions")
}

/// The main input of a pass.
pub fn data_of(trace: &Trace, start: CallIx) -> Option<&Arc<Numbers>> {
    let inputs =
        || trace.values_of(start, Role::Input).filter_map(|value| Some((&*trace[value].slot, trace[value].tensor()?)));
    let is_main = |slot: &str| !["mask", "position", "label"].iter().any(|word| slot.contains(word));
    let named = inputs().find(|(slot, _)| ID_SLOTS.contains(slot));
    named.or_else(|| inputs().find(|(slot, _)| is_main(slot))).map(|(_, tensor)| &tensor.numbers)
}

impl Feed {
    /// Empty unless every pass has an input.
    pub fn all_of(trace: &Trace) -> Vec<Self> {
        let starts = pass_starts(trace);
        let feed = |(number, &start): (usize, &CallIx)| {
            let end = starts.get(number + 1).map_or(trace.values.len() as u32, |&next| trace[next].began.0);
            let inputs = || {
                let values = (trace[start].began.0..end).map(|value| &trace[ValueIx(value)]);
                values
                    .filter(|value| value.role == Role::Input)
                    .filter_map(|value| Some((value, &value.tensor()?.numbers)))
            };
            let data = data_of(trace, start)?.clone();
            let [rows, columns] = grid(&data);
            let mask = inputs().find(|(value, mask)| {
                value.slot.ends_with("mask")
                    && matches!(mask.content.shape[..], [own, width] if own == rows && width >= columns)
            });
            let positions = inputs().find(|(value, positions)| {
                is_position_slot(&value.slot) && [columns, rows * columns].contains(&positions.content.elements())
            });
            let [mask, positions] = [mask, positions].map(|found| found.map(|(_, numbers)| numbers.clone()));
            Some(Self { data, mask, positions })
        };
        starts.iter().enumerate().map(feed).collect::<Option<_>>().unwrap_or_default()
    }

    pub fn grid(&self) -> [u64; 2] {
        grid(&self.data)
    }

    /// Whether it is one token of each sequence, and not the first.
    pub fn is_a_decode_step(&self) -> bool {
        let follows_others = self.mask.as_ref().is_some_and(|mask| mask.width() > 1)
            || self.positions.as_ref().is_some_and(|positions| positions.content.summary.min > 0.0);
        holds_tokens(&self.data) && self.grid()[1] == 1 && follows_others
    }

    pub fn is_stored(&self) -> bool {
        [Some(&self.data), self.mask.as_ref(), self.positions.as_ref()]
            .into_iter()
            .flatten()
            .all(|own| own.stored.is_some())
    }
}

pub fn holds_tokens(data: &Numbers) -> bool {
    !data.content.dtype.is_float() && matches!(data.content.shape.len(), 1 | 2)
}

/// Rows and columns of tokens. A sample counts as a row of one token.
pub fn grid(data: &Numbers) -> [u64; 2] {
    if holds_tokens(data) { [data.rows(), data.width()] } else { [data.content.shape.first().copied().unwrap_or(1), 1] }
}

/// Whether some pass was given other data than the other run's, beyond rounding.
pub fn differ<'a>(passes: impl IntoIterator<Item = (&'a Arc<Numbers>, &'a Arc<Numbers>)>) -> bool {
    passes.into_iter().any(|(a, b)| distance(a, b) > if a.content.dtype.is_float() { MOST_ROUNDING } else { 0.0 })
}
