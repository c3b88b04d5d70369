//! What can be told of an ATB trace from its own names and tensors.

use foldhash::HashSet;
use tensortap_format::entry::Role;
use tensortap_format::{DType, Section};

use super::QUANTISED;
use super::names::{Slot, is_conversion, is_layer, is_quantised, mentions};
use crate::model::{Call, CallIx, Trace, Value, ValueIx};

/// Records go by their folders, and values by msprobe's keys: `40_Decoder_layer/0_Attention/input.0`.
pub fn spell(trace: &mut Trace) {
    let place = |trace: &Trace, call| match &trace[call] {
        Call { name, ordinal: 0, .. } => name.to_string(),
        again => format!("{}#{}", again.name, again.ordinal),
    };
    for call in trace.call_indices() {
        trace.spell_record(call, Section::Call, &place(trace, call));
    }
    for value in trace.value_indices() {
        trace.spell_value(value, &format!("{}/{}", place(trace, trace[value].call), trace.slot_name(value)));
    }
}

/// Caches hold what earlier tokens left, and garbage where they are unused. So do outputs before they are written,
/// and an input afterwards may have been written over. All these become buffers, which are not results.
pub fn mark_roles(trace: &mut Trace) {
    let identity = |value: &Value| value.content().map(|content| (content.dtype, content.shape.clone()));
    let holds_blocks = |value: &&Value| {
        let class = &trace[value.call].class;
        let is_four_dimensional = value.content().is_some_and(|content| content.shape.len() == 4);
        value.role != Role::Parameter
            && is_four_dimensional
            && (value.role == Role::Buffer
                || (mentions(class, &["cache"]) && value.role == Role::Output)
                || (is_layer(class) && value.role == Role::Input))
    };
    let caches: HashSet<_> = trace.values.iter().filter(holds_blocks).filter_map(identity).collect();
    for value in &mut trace.values {
        let Some(slot) = Slot::of(value) else { continue };
        let is_cache = value.role != Role::Parameter && identity(value).is_some_and(|own| caches.contains(&own));
        if is_cache && slot.is_usual() && slot.is_output {
            value.slot = format!("written.{}", slot.index).into();
        }
        if is_cache || !slot.is_usual() {
            value.role = Role::Buffer;
        }
    }
}

/// An operation computes in int8 if its type or a tensor says so, or if one inside it does.
pub fn mark_quantised(trace: &mut Trace) {
    for index in trace.call_indices().rev() {
        let call = &trace[index];
        let is_int8 =
            |&value: &ValueIx| trace[value].content().is_some_and(|c| c.dtype == DType::I8 && c.elements() > 1);
        if is_quantised(&call.class)
            || call.values.iter().any(is_int8)
            || call.children.iter().any(|&child| trace[child].compute == Some(DType::I8))
        {
            trace.calls[index.0 as usize].compute = Some(DType::I8);
        }
    }
    let computes_in_int8 =
        |&root: &CallIx| trace[root].compute == Some(DType::I8) && !is_conversion(&trace[root].class);
    if trace.roots.iter().any(computes_in_int8) {
        trace.facts.insert(QUANTISED.into(), "int8".into());
    }
}
