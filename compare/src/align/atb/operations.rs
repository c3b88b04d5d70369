//! Pairing the operations of two ATB models by their place in the graph. Ids differ between runs, and quantisation
//! renames some operations and adds others.

use tensortap_format::DType;
use tensortap_format::entry::{Kind, Role};

use super::fused::bias_add;
use super::layers::position;
use super::tensors;
use crate::align::comparable::Pairs;
use crate::align::sequence::align;
use crate::model::{CallIx, Trace};
use crate::read::atb::names::{id_of, is_linear};

/// What a type's name says only of its arithmetic or its library. Longer words come before those that they hold.
const INCIDENTAL_WORDS: [&str; 16] = [
    "noquant",
    "dequantonly",
    "dequant",
    "quant",
    "dynamic",
    "w8a8",
    "w8a16",
    "w4a16",
    "w4a8",
    "w16a16",
    "noadd",
    "andadd",
    "operation",
    "node",
    "aclnn",
    "_",
];
/// By type and shape, by type, and then graphs by shape alone.
const LEVELS: usize = 3;

pub fn pair(traces: [&Trace; 2], pairs: &mut Pairs) {
    for (trace, excused) in traces.into_iter().zip(&mut pairs.excused) {
        excused.extend(trace.call_indices().filter(|&call| only_quantises(trace, call)));
    }
    let numbering = Numbering::of(traces);
    let mut pending = vec![traces.map(|trace| &trace.roots)];
    while let Some([targets, goldens]) = pending.pop() {
        // One side's shard may have the shape of another projection of the other side.
        let linears =
            |side: usize, calls: &[CallIx]| calls.iter().filter(|&&call| is_linear(&traces[side][call].class)).count();
        let linears_go_by_order = linears(0, targets) == linears(1, goldens);
        let key = |level: usize, side: usize, call: CallIx| {
            let trace = traces[side];
            let is_graph = trace[call].kind == Kind::Module && !trace[call].class.ends_with("Operation");
            let shape = trace.values_of(call, Role::Output).find_map(|value| Some(&trace[value].content()?.shape));
            let goes_by_shape = level == 2 && is_graph && shape.is_some();
            let family = if goes_by_shape { String::new() } else { family(&trace[call].class) };
            let traits = (trace[call].kind as u8, only_quantises(trace, call), adds_bias(trace, call));
            let ignores_shape = level == 1 || (level == 0 && linears_go_by_order && is_linear(&trace[call].class));
            (family, traits, numbering.number(trace, call), shape.filter(|_| !ignores_shape))
        };
        align([targets, goldens], 0..LEVELS, &key, &mut |target, golden| {
            let calls = [target, golden];
            pairs.calls.push(calls);
            // A quantised linear adds its bias itself, where a float one may leave that to the next operation.
            let adds = [0, 1].map(|side| bias_add(traces[side], calls[side]));
            if adds[0].is_some() == adds[1].is_some() {
                tensors::pair(traces, calls, calls, pairs);
                pending.push([&traces[0][target].children, &traces[1][golden].children]);
            } else {
                tensors::pair(traces, calls, [0, 1].map(|side| adds[side].unwrap_or(calls[side])), pairs);
            }
        });
    }
}

/// What tells outermost operations of one type apart, since a dump may hold only some of them.
#[derive(Clone, Copy)]
enum Numbering {
    Position,
    Id,
    Order,
}

impl Numbering {
    fn of(traces: [&Trace; 2]) -> Self {
        let has_positions = |trace: &Trace| trace.roots.iter().all(|&root| position(trace, root).is_some());
        let [targets, goldens] = traces.map(|trace| super::layers(trace).len());
        match () {
            () if traces.into_iter().all(has_positions) => Self::Position,
            () if targets == goldens => Self::Order,
            () => Self::Id,
        }
    }

    fn number(self, trace: &Trace, call: CallIx) -> Option<i64> {
        match self {
            Self::Position => position(trace, call),
            Self::Id if trace[call].parent.is_none() => id_of(&trace[call].name).map(|id| id as i64),
            _ => None,
        }
    }
}

fn family(class: &str) -> String {
    let family = INCIDENTAL_WORDS.iter().fold(class.to_ascii_lowercase(), |class, word| class.replace(word, ""));
    if family == "matmul" { "linear".into() } else { family }
}

/// Whether all that an operation does is turn floats into int8. It has the type of an addition.
fn only_quantises(trace: &Trace, call: CallIx) -> bool {
    let class = &trace[call].class;
    trace[call].compute == Some(DType::I8)
        && trace[call].children.iter().all(|&inner| trace[inner].kind != Kind::Module)
        && matches!(&*family(class), "elewise" | "")
}

fn adds_bias(trace: &Trace, call: CallIx) -> bool {
    let siblings = trace[call].parent.map_or(&trace.roots, |parent| &trace[parent].children);
    let before = siblings.partition_point(|&other| other < call).checked_sub(1);
    before.is_some_and(|before| bias_add(trace, siblings[before]).is_some())
}
