//! The forward passes within a trace. One token's folder can hold both a prefill and a decode pass.

use foldhash::{HashMap, HashSet};
use tensortap_format::entry::{Kind, Phase, Role};
use tensortap_format::{DType, Section};

use crate::model::{Call, CallIx, Trace, Value, ValueIx};
use crate::read::atb::is_atb;
use crate::read::atb::names::{is_conversion, is_embedding, is_layer, mentions};

/// How many token ids a pass was fed, and their max, min, mean and norm. These are alike in any dump and dtype.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tokens {
    pub count: u64,
    statistics: [i64; 4],
}

pub fn is_prefill(class: &str) -> bool {
    mentions(class, &["prefill"])
}

/// The call and the operations or modules inside it, in the order in which they began.
pub fn within(trace: &Trace, call: CallIx) -> Vec<CallIx> {
    let (mut found, mut pending) = (Vec::new(), vec![call]);
    while let Some(call) = pending.pop() {
        found.push(call);
        pending.extend(trace[call].children.iter().rev().filter(|&&child| trace[child].kind == Kind::Module));
    }
    found
}

/// The outermost calls of each pass. Converting weights to another memory format belongs to none.
pub fn of(trace: &Trace) -> Vec<Vec<CallIx>> {
    let mut passes = Vec::<Vec<CallIx>>::new();
    let (mut names, mut has_begun, mut layers_prefill) = (HashSet::default(), false, None);
    for &root in &trace.roots {
        let call = &trace[root];
        if call.kind != Kind::Module || call.recomputed || is_conversion(&call.class) {
            continue;
        }
        let embeds = within(trace, root).iter().any(|&inner| is_embedding(&trace[inner].class));
        let prefills = is_layer(&call.class).then(|| is_prefill(&call.class));
        let changes_model = prefills.zip(layers_prefill).is_some_and(|(own, earlier)| own != earlier);
        if passes.is_empty() || names.contains(&call.name) || (embeds && has_begun) || changes_model {
            passes.push(Vec::new());
            (names, has_begun, layers_prefill) = Default::default();
        }
        names.insert(&call.name);
        (has_begun, layers_prefill) = (has_begun || embeds || prefills.is_some(), prefills.or(layers_prefill));
        passes.last_mut().expect("one was just begun").push(root);
    }
    passes
}

/// The ids that a call looks up, if it is the embedding.
pub fn token_ids(trace: &Trace, call: CallIx) -> Option<ValueIx> {
    let holds_ids =
        |&value: &ValueIx| trace[value].content().is_some_and(|c| matches!(c.dtype, DType::I32 | DType::I64));
    trace.values_of(call, Role::Input).find(holds_ids).filter(|_| is_embedding(&trace[call].class))
}

pub fn tokens(trace: &Trace, pass: &[CallIx]) -> Option<Tokens> {
    let ids = pass.iter().flat_map(|&root| within(trace, root)).find_map(|call| token_ids(trace, call))?;
    let content = trace[ids].content()?;
    let (count, summary) = (content.elements(), &content.summary);
    // Other tools print six decimals, or sum in float32.
    let roughly = |number: f64| (number.abs().ln_1p() * 1e5).round() as i64;
    Some(Tokens {
        count,
        statistics: [summary.max as i64, summary.min as i64, roughly(summary.mean), roughly(summary.norm)],
    })
}

/// A trace and its passes. One PyTorch step can hold a whole generation, so they are found once.
pub struct Passes {
    trace: Trace,
    roots: Vec<Vec<CallIx>>,
}

impl Passes {
    pub fn of(trace: Trace) -> Self {
        Self { roots: of(&trace), trace }
    }

    /// A trace of one pass's forward alone.
    pub(super) fn cut_out(&self, pass: usize) -> Trace {
        cut_out(&self.trace, self.roots.get(pass).map_or(&[], Vec::as_slice))
    }
}

fn cut_out(whole: &Trace, roots: &[CallIx]) -> Trace {
    let Trace { header, facts, unseen, gaps, damaged, .. } = whole;
    let mut trace = Trace { header: header.clone(), facts: facts.clone(), damaged: *damaged, ..Trace::default() };
    (trace.unseen, trace.gaps) = (unseen.clone(), gaps.clone());

    let (mut calls, mut pending) = (Vec::new(), roots.to_vec());
    while let Some(index) = pending.pop() {
        let call = &whole[index];
        if call.phase == Phase::Forward && !call.recomputed && (call.kind == Kind::Module || is_atb(whole)) {
            calls.push(index);
            pending.extend(&call.children);
        }
    }
    calls.sort();
    let values = calls.iter().flat_map(|&call| &whole[call].values);
    let mut values: Vec<_> = values.map(|&value| (time_of(whole, value), value)).collect();
    values.sort();
    let (mut calls, mut copies) = (calls.into_iter().peekable(), HashMap::<CallIx, CallIx>::default());
    for (time, value) in values.into_iter().map(|(time, value)| (time, Some(value))).chain([(ValueIx(u32::MAX), None)])
    {
        while let Some(index) = calls.next_if(|&call| whole[call].began <= time) {
            let call = &whole[index];
            let parent = call.parent.and_then(|parent| copies.get(&parent).copied());
            let copy = trace.add_call(copy_of(call, parent));
            trace.spell_record(copy, Section::Call, &whole.record_name(index, Section::Call));
            copies.insert(index, copy);
        }
        let Some((index, value)) = value.map(|index| (index, &whole[index])) else { break };
        let is_stale = value.slot.starts_with("before.");
        if let Some(&call) = copies.get(&value.call).filter(|_| value.role.section() == Section::Call && !is_stale) {
            trace.add_value(Value { call, role: value.role, slot: value.slot.clone(), datum: value.datum.clone() });
            trace.spell_last_value(&whole.value_name(index));
        }
    }
    trace
}

/// A graph is given all its operations' weights. They are moved behind those operations, so that a wrong one is
/// blamed on the operation that reads it.
fn time_of(trace: &Trace, value: ValueIx) -> ValueIx {
    let call = trace[value].call;
    let is_graph = trace[call].children.iter().any(|&child| trace[child].kind == Kind::Module);
    if is_graph && trace[value].role == Role::Parameter {
        return trace.values_of(call, Role::Output).next().unwrap_or(ValueIx(u32::MAX));
    }
    value
}

fn copy_of(call: &Call, parent: Option<CallIx>) -> Call {
    let Call { kind, ordinal, compute, selected, outcome, .. } = *call;
    let (name, class) = (call.name.clone(), call.class.clone());
    let (stack, definition) = (call.stack.clone(), call.definition.clone());
    Call { kind, name, class, ordinal, parent, stack, definition, compute, selected, outcome, ..Call::default() }
}
