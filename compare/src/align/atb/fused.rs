//! Linear layers, which one side may fuse with their neighbours or split from their bias.

use tensortap_format::entry::Role;

use super::passes::within;
use super::tensors::result;
use crate::Result;
use crate::model::{CallIx, Datum, Numbers, Tensor, Trace, ValueIx};
use crate::read::atb::names::{is_linear, is_norm, mentions};

/// The operation right after a linear one, if it adds a vector to its result.
pub fn bias_add(trace: &Trace, linear: CallIx) -> Option<CallIx> {
    let width = result(trace, linear).filter(|_| is_linear(&trace[linear].class))?.1.numbers.width();
    let siblings = trace[linear].parent.map_or(&trace.roots, |parent| &trace[parent].children);
    let next = *siblings.get(siblings.partition_point(|&other| other <= linear))?;
    let is_bias =
        |&value: &ValueIx| trace[value].content().is_some_and(|c| c.shape[..] == [width] && c.dtype.is_float());
    let makes_floats = result(trace, next).is_some_and(|(_, made)| made.numbers.content.dtype.is_float());
    (mentions(&trace[next].class, &["elewise"]) && makes_floats && trace[next].values.iter().any(is_bias))
        .then_some(next)
}

/// The outermost calls within `layer` that are one linear layer and nothing else, apart from quantising and summing.
pub fn linears(trace: &Trace, layer: CallIx) -> Vec<CallIx> {
    let is_pure = |call: CallIx| {
        let inner = within(trace, call);
        let does_more =
            |&inner: &CallIx| is_norm(&trace[inner].class) || mentions(&trace[inner].class, &["split", "qkv"]);
        let is_innermost =
            |&&own: &&CallIx| within(trace, own).iter().filter(|&&c| is_linear(&trace[c].class)).count() == 1;
        is_linear(&trace[call].class) && !inner.iter().any(does_more) && inner.iter().filter(is_innermost).count() == 1
    };
    let mut found = within(trace, layer);
    found.retain(|&call| is_pure(call) && !trace.lineage(call).skip(1).any(is_pure));
    found
}

/// The first of `linears`, and those after it, that together make `width` columns from one input, as q, k and v do.
pub fn making<'a>(trace: &Trace, linears: &'a [CallIx], width: u64) -> Option<&'a [CallIx]> {
    let given =
        |call| trace.values_of(call, Role::Input).find_map(|value| trace[value].content()).map(std::ptr::from_ref);
    let first = result(trace, *linears.first()?)?.1;
    let mut made = 0;
    for (count, &linear) in (1..).zip(linears) {
        let numbers = &result(trace, linear)?.1.numbers;
        made += numbers.width();
        let is_alike = numbers.rows() == first.numbers.rows() && numbers.content.dtype == first.numbers.content.dtype;
        if made > width || !is_alike || given(linear) != given(linears[0]) {
            break;
        }
        if made == width {
            return Some(&linears[..count]);
        }
    }
    None
}

/// Puts the results of `parts` side by side, in the place of the last one's.
pub fn join(trace: &mut Trace, parts: &[CallIx]) -> Result<()> {
    let results: Vec<_> = parts.iter().filter_map(|&part| result(trace, part)).collect();
    let [_, .., (value, last)] = results[..] else { return Ok(()) };
    let numbers = Numbers::joined(results.iter().map(|(_, tensor)| tensor.numbers.clone()).collect())?.into();
    let name = results.iter().map(|(value, _)| trace.value_name(*value)).collect::<Vec<_>>().join(" + ");
    trace.values[value.0 as usize].datum = Datum::Tensor(Tensor { numbers, ..last.clone() });
    trace.spell_value(value, &name);
    Ok(())
}
