//! The parts that every language model has, in ATB and in PyTorch.

use foldhash::HashMap;
use tensortap_format::entry::Kind;

use crate::model::{CallIx, Datum, Trace};
use crate::read::atb::names::{is_layer, mentions};
use crate::read::atb::{POSITION, is_atb};

/// The repeated layers of one pass, in order.
pub fn layers(trace: &Trace) -> Vec<CallIx> {
    if !is_atb(trace) {
        let is_numbered = |call: CallIx| trace[call].kind == Kind::Module && position(trace, call).is_some();
        let is_outermost = |&call: &CallIx| is_numbered(call) && !trace.lineage(call).skip(1).any(is_numbered);
        return trace.call_indices().filter(is_outermost).collect();
    }
    let mut counts = HashMap::<&str, usize>::default();
    trace.roots.iter().for_each(|&root| *counts.entry(&trace[root].class).or_default() += 1);
    let is_named = counts.keys().any(|class| is_layer(class));
    let is_one =
        |class: &str| if is_named { is_layer(class) } else { counts[class] > 1 && !class.ends_with("Operation") };
    trace.roots.iter().copied().filter(|&root| is_one(&trace[root].class)).collect()
}

/// Which of the model's layers this is, from 0, if the dump tells.
pub fn position(trace: &Trace, layer: CallIx) -> Option<i64> {
    if !is_atb(trace) {
        return trace[layer].name.rsplit('.').next()?.parse().ok();
    }
    if let Datum::Int(position) = trace.attribute(layer, POSITION)? { Some(*position) } else { None }
}

/// Whether an outermost ATB operation makes the logits.
pub fn is_head(class: &str) -> bool {
    mentions(class, &["head", "logits"])
}
