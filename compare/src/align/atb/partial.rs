//! Under tensor parallelism a rank holds only its term of some sums, in the shape of the whole. Ranks are not joined, so
//! such a term is compared only with that of a model which is split alike.

use foldhash::HashSet;
use tensortap_format::entry::Role;

use super::passes::within;
use crate::align::comparable::Pairs;
use crate::model::{CallIx, Trace, ValueIx, outline};
use crate::read::atb::names::{is_linear, mentions};

pub fn leave_out(traces: [&Trace; 2], pairs: &mut Pairs) {
    let width = |side: usize, call| {
        let first = traces[side].values_of(call, Role::Input).next()?;
        Some(traces[side][first].tensor()?.numbers.width())
    };
    let is_cut = |calls: &&[CallIx; 2]| {
        let widths = width(0, calls[0]).zip(width(1, calls[1]));
        [0, 1].iter().all(|&side| is_linear(&traces[side][calls[side]].class))
            && widths.is_some_and(|(a, b)| a != b && (a.is_multiple_of(b) || b.is_multiple_of(a)))
    };
    let cut: Vec<_> = pairs.calls.iter().filter(is_cut).collect();
    let reductions = traces.map(|trace| Vec::from_iter(trace.call_indices().filter(|&call| reduces(trace, call))));
    if cut.is_empty() && reductions[0].is_empty() == reductions[1].is_empty() {
        return;
    }
    let terms = [0, 1].map(|side| {
        let trace = traces[side];
        let sent = reductions[side].iter().filter(|&&call| !is_linear(&trace[call].class));
        let sent = sent.filter_map(|&call| trace.values_of(call, Role::Input).next());
        let is_unreduced = |&call: &CallIx| !within(trace, call).iter().any(|&inner| reduces(trace, inner));
        let is_a_shard = |calls: &&&[CallIx; 2]| {
            !reductions[side].is_empty() || width(side, calls[side]) < width(1 - side, calls[1 - side])
        };
        let made = cut.iter().filter(is_a_shard).map(|calls| calls[side]).filter(is_unreduced);
        let made = made.filter_map(|call| trace.values_of(call, Role::Output).next());
        sent.chain(made).filter_map(|value| trace[value].content().map(outline)).collect::<HashSet<_>>()
    });
    let is_a_term = |pair: &mut [ValueIx; 2]| {
        [0, 1]
            .iter()
            .any(|&side| traces[side][pair[side]].content().is_some_and(|own| terms[side].contains(&outline(own))))
    };
    let left_out: Vec<_> = pairs.values.extract_if(.., is_a_term).collect();
    let kind = "the models are split over other numbers of devices, and partial sums were not compared";
    pairs.inferred.said.notes.extend(left_out.iter().map(|pair| (kind.into(), traces[0].value_name(pair[0]))));
}

/// `LinearParallel` sums over the ranks itself.
fn reduces(trace: &Trace, call: CallIx) -> bool {
    mentions(&trace[call].class, &["allreduce", "reducescatter", "linearparallel"])
}
