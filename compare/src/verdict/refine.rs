//! Narrowing a finding from a module down to an operator, by following the data flow backwards.

use tensortap_format::entry::{Kind, Role};

use super::judgement::{Finding, Judgement};
use crate::align::TARGET;
use crate::metrics::{Measured, Relation};
use crate::model::{CallIx, Flow, Trace, ValueIx};

/// An input that carries less than this share of the output's error did not cause it.
const CARRIED_SHARE: f64 = 1.0 / 8.0;
/// With more unpaired operators than this in a row, the two sides compute in different ways altogether.
const MAX_UNPAIRED: usize = 4;
pub const COPIES: [&str; 4] = ["Aten._to_copy", "Aten.clone", "Aten.copy_", "Aten._unsafe_view"];

/// The operator in which the finding's error first shows, if operators were recorded and can tell.
pub fn operator(measured: &Measured, judgement: &Judgement, finding: &Finding) -> Option<CallIx> {
    let target = measured.target();
    if target[target[finding.value].call].kind == Kind::Operator {
        let written = Flow::of(target).writer(finding.value).filter(|_| target[finding.value].role == Role::Input);
        return Some(target[written.unwrap_or(finding.value)].call);
    }
    let search = Search { measured, target, flow: Flow::of(target), finding };
    let found = measured.difference(finding.value)?;
    let ruling = judgement.ruling(finding.value);
    let floor = ruling.allowed.max(found.relative() * CARRIED_SHARE).min(found.relative() / 2.0);
    let is_bad = |value: ValueIx| {
        let difference = measured.difference(value).filter(|difference| difference.was_compared())?;
        Some(match found.relation {
            Relation::NonFinite => difference.relation == Relation::NonFinite,
            _ => difference.relative() > floor,
        })
    };

    let (mut current, mut unpaired) = (search.writer(finding.value)?, Vec::new());
    // Each turn moves to an earlier write, so this ends.
    loop {
        let operator = target[current].call;
        let inputs = || target.values_of(operator, Role::Input).filter(|&input| target[input].tensor().is_some());
        if is_bad(current) == Some(false) {
            return among_unpaired(target, &unpaired).or_else(|| search.view_between(current, finding.value));
        }
        let next = if is_bad(current).is_none() {
            unpaired.push(operator);
            let writers: Vec<_> = inputs().filter_map(|input| search.writer(input)).collect();
            let is_suspect = |writer: &ValueIx| is_bad(*writer).is_none() && search.has_tensor_inputs(*writer);
            writers
                .iter()
                .copied()
                .find(|&writer| is_bad(writer) == Some(true))
                .or_else(|| writers.iter().copied().find(is_suspect))
        } else {
            unpaired.clear();
            let error = |input: &ValueIx| measured.difference(*input).map_or(0.0, |difference| difference.relative());
            let worst =
                inputs().filter(|&input| is_bad(input) == Some(true)).max_by(|a, b| error(a).total_cmp(&error(b)));
            let Some(input) = worst else { return Some(operator) };
            match search.writer(input) {
                Some(writer) if is_bad(writer) != Some(false) => Some(writer),
                writer => {
                    let since = writer.unwrap_or(finding.maker.call.map_or(ValueIx(0), |call| target[call].began));
                    return search.view_between(since, input).or(Some(operator));
                }
            }
        };
        match next {
            Some(writer) => current = writer,
            None => return among_unpaired(target, &unpaired),
        }
    }
}

/// `unpaired` runs from the last operator to the first.
fn among_unpaired(target: &Trace, unpaired: &[CallIx]) -> Option<CallIx> {
    let computing: Vec<_> = unpaired.iter().copied().filter(|&call| !COPIES.contains(&&*target[call].name)).collect();
    (computing.len() <= MAX_UNPAIRED).then(|| computing.first().or(unpaired.last()).copied()).flatten()
}

struct Search<'a> {
    measured: &'a Measured,
    target: &'a Trace,
    flow: Flow,
    finding: &'a Finding,
}

impl Search<'_> {
    fn is_makers(&self, call: CallIx) -> bool {
        let parent = self.target[call].parent.map(|parent| self.measured.alignment.original(TARGET, parent));
        self.target[call].kind == Kind::Operator
            && parent == self.finding.maker.call
            && self.target[call].phase == self.finding.maker.phase
    }

    /// The maker's own operator that wrote this value.
    fn writer(&self, value: ValueIx) -> Option<ValueIx> {
        // A gradient that is summed from several edges is made by no single operator.
        let latest_of_several = || {
            let own = (0..value.0)
                .rev()
                .map(ValueIx)
                .filter(|&other| self.target[other].role == Role::Output && self.is_makers(self.target[other].call));
            let shape = |value: ValueIx| self.target[value].content().map(|content| &content.shape);
            let error =
                |value: &ValueIx| self.measured.difference(*value).map_or(0.0, |difference| difference.distance);
            own.filter(|&other| shape(other) == shape(value)).max_by(|a, b| error(a).total_cmp(&error(b)))
        };
        match self.flow.writer(value) {
            None if self.target[value].role == Role::GradInput => latest_of_several(),
            writer => writer.filter(|&writer| self.is_makers(self.target[writer].call)),
        }
    }

    fn has_tensor_inputs(&self, output: ValueIx) -> bool {
        self.target.values_of(self.target[output].call, Role::Input).any(|input| self.target[input].tensor().is_some())
    }

    /// Right numbers were written and wrong ones read, so a view in between picked or ordered them wrongly.
    fn view_between(&self, written: ValueIx, read: ValueIx) -> Option<CallIx> {
        let (target, alignment) = (self.target, &self.measured.alignment);
        let is_view = |call: CallIx| {
            self.is_makers(call) && target[call].values.iter().all(|&value| target[value].tensor().is_none())
        };
        let differs = |call: CallIx| {
            let is_same =
                |value: &ValueIx| self.measured.difference(*value).is_some_and(|d| d.relation == Relation::Identical);
            alignment.calls.of(TARGET, call).is_none() || !target[call].values.iter().all(is_same)
        };
        target
            .call_indices()
            .filter(|&call| (written..=read).contains(&target[call].began))
            .find(|&call| is_view(call) && differs(call))
    }
}
