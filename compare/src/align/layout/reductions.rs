//! The collectives of one rank that sum over ranks. They tell a partial sum that is finished from one that is not.

use tensortap_format::entry::{Kind, Role};

use crate::model::{CallIx, Datum, Trace, ValueIx};

/// In order, each with the time at which it began.
pub struct Reductions(Vec<(ValueIx, CallIx)>);

impl Reductions {
    pub fn of(trace: &Trace) -> Self {
        let reduces = |&call: &CallIx| trace[call].kind == Kind::Collective && trace[call].name.contains("reduce");
        Self(trace.call_indices().filter(reduces).map(|call| (trace[call].began, call)).collect())
    }

    pub fn before(&self, value: ValueIx) -> usize {
        self.0.partition_point(|&(began, _)| began <= value)
    }

    /// A weight's gradient is reduced as it is, or in a flat bucket with others.
    pub fn may_reduce(&self, trace: &Trace, value: ValueIx) -> bool {
        let later = &self.0[self.before(value)..];
        let Some(own) = trace[value].content().filter(|_| trace[value].role == Role::ParameterGrad) else {
            return !later.is_empty();
        };
        let sent = later.iter().flat_map(|&(_, call)| trace.values_of(call, Role::Input));
        sent.filter_map(|sent| trace[sent].content())
            .any(|sent| sent.summary == own.summary || (sent.shape.len() == 1 && sent.elements() > own.elements()))
    }

    /// A DTensor layer returns before its all-reduce is done, so its output is known only from that collective.
    pub fn awaited<'a>(&self, trace: &'a Trace, value: ValueIx) -> Option<&'a Datum> {
        let item = &trace[value];
        if item.role != Role::Output || !matches!(&item.datum, Datum::Unreadable(why) if why.contains("collective")) {
            return None;
        }
        let &(_, call) = self.0[..self.before(value)].last()?;
        let is_its_last_act = trace.lineage(call).any(|outer| outer == item.call)
            && trace.values_of(item.call, Role::Output).count() == 1
            && trace.calls[call.0 as usize + 1..]
                .iter()
                .take_while(|later| later.began <= value)
                .all(|later| later.kind == Kind::Operator);
        trace.values_of(call, Role::Output).next().filter(|_| is_its_last_act).map(|result| &trace[result].datum)
    }
}
