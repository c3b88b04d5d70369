//! Pairing the tensors of two ATB operations, and bringing two tensors to one layout and size.

use std::collections::BTreeMap;

use tensortap_format::DType;
use tensortap_format::acl::AclFormat;
use tensortap_format::entry::Role;

use crate::align::comparable::Pairs;
use crate::align::sequence::align;
use crate::model::{CallIx, Datum, Tensor, Trace, Value, ValueIx};
use crate::read::atb::names::Slot;
use crate::read::atb::{UNTILED, is_atb};

/// No tile is larger than this either way.
const MAX_PADDING: u64 = 32;

/// A call's first output that is a tensor.
pub fn result(trace: &Trace, call: CallIx) -> Option<(ValueIx, &Tensor)> {
    trace.values_of(call, Role::Output).find_map(|value| Some((value, trace[value].tensor()?)))
}

/// What `calls` were given, and what `makers` made.
pub fn pair(traces: [&Trace; 2], calls: [CallIx; 2], makers: [CallIx; 2], pairs: &mut Pairs) {
    let select = |calls: [CallIx; 2], is_wanted: &dyn Fn(&Value) -> bool| {
        [0, 1].map(|side| {
            Vec::from_iter(traces[side][calls[side]].values.iter().copied().filter(|&v| is_wanted(&traces[side][v])))
        })
    };
    let is_output = |value: &Value| Slot::of(value).is_some_and(|slot| slot.is_output);
    let mut found = Vec::new();

    let outputs = select(makers, &is_output);
    found.extend(if outputs[0].len() == outputs[1].len() {
        by_slot(traces, &outputs)
    } else {
        by_shape(traces, &outputs)
    });

    let [target, golden] = [0, 1].map(|side| &traces[side][calls[side]]);
    if target.compute == golden.compute && target.class == golden.class && calls == makers {
        found.extend(by_slot(traces, &select(calls, &|value| !is_output(value))));
    } else {
        // Weights, scales and placeholders stand in each other's slots here, and no two of them mean the same.
        let flows = |value: &Value| {
            let content = value.content().filter(|_| value.role != Role::Parameter && !is_output(value));
            content.is_some_and(|c| c.dtype != DType::I8 && (c.shape.len() > 1 || !c.dtype.is_float()))
        };
        found.extend(by_shape(traces, &select(calls, &flows)));
        found.extend(by_slot(traces, &select(calls, &|value| matches!(value.datum, Datum::Int(_)))));
    }
    // Against a float, int8 stays paired, and is reported as not comparable.
    let has_one_scale =
        |pair: &[ValueIx; 2]| match [0, 1].map(|side| traces[side][pair[side]].content().map(|c| c.dtype)) {
            [Some(DType::I8), Some(other)] | [Some(other), Some(DType::I8)] => other == DType::I8 || other.is_float(),
            _ => true,
        };
    pairs.values.extend(found.into_iter().filter(has_one_scale));
}

fn by_slot(traces: [&Trace; 2], [targets, goldens]: &[Vec<ValueIx>; 2]) -> Vec<[ValueIx; 2]> {
    let key = |side: usize, value: ValueIx| Slot::of(&traces[side][value]).ok_or(&traces[side][value].slot);
    let goldens: BTreeMap<_, _> = goldens.iter().map(|&value| (key(1, value), value)).collect();
    targets.iter().filter_map(|&value| Some([value, *goldens.get(&key(0, value))?])).collect()
}

fn by_shape(traces: [&Trace; 2], [targets, goldens]: &[Vec<ValueIx>; 2]) -> Vec<[ValueIx; 2]> {
    let key = |_, side: usize, value: ValueIx| {
        let value = &traces[side][value];
        (value.role == Role::Buffer, value.content().map(|content| (content.dtype.is_float(), &content.shape)))
    };
    let mut found = Vec::new();
    align([targets, goldens], 0..1, &key, &mut |target, golden| found.push([target, golden]));
    found
}

/// Cuts off padding, and the rows that only PyTorch computes. What cannot be brought to one order is not compared.
pub fn make_alike(traces: &mut [Trace; 2], pair: [ValueIx; 2]) {
    for side in 0..2 {
        let (value, other) = (&traces[side][pair[side]], &traces[1 - side][pair[1 - side]]);
        let Some((own, theirs)) = value.tensor().zip(other.tensor()) else { return };
        let (rows, width) = (theirs.numbers.rows(), theirs.numbers.width());
        let pads = |own: u64, theirs: u64| (theirs..theirs + MAX_PADDING).contains(&own);
        let cropped = match (own.numbers.rows(), own.numbers.width()) {
            _ if is_atb(&traces[side]) && !is_row_major(own) && own.layout != theirs.layout => {
                let why =
                    format!("it is in the format {}, which only a stored fractal_nz is converted from", own.layout);
                traces[side].values[pair[side].0 as usize].datum = Datum::Unreadable(why.into());
                return;
            }
            _ if own.numbers.content.elements() <= theirs.numbers.content.elements() => continue,
            (more_rows, wider) if &*own.layout == UNTILED && pads(more_rows, rows) && pads(wider, width) => {
                own.numbers.cropped(0..rows, width)
            }
            // ATB goes on with a prompt's last token alone.
            (all, same) if !is_atb(&traces[side]) && rows == 1 && same == width => {
                own.numbers.cropped(all - 1..all, width)
            }
            _ => continue,
        };
        match cropped.map(|numbers| numbers.map(|numbers| Tensor { numbers: numbers.into(), ..own.clone() })) {
            Some(Ok(tensor)) => traces[side].values[pair[side].0 as usize].datum = Datum::Tensor(tensor),
            Some(Err(error)) => traces[side].add_damage(error),
            None => {}
        }
    }
}

fn is_row_major(tensor: &Tensor) -> bool {
    matches!(&*tensor.layout, "" | UNTILED) || AclFormat::named(&tensor.layout).is_some_and(AclFormat::is_plain)
}
