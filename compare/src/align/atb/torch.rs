//! Pairing an ATB model with its PyTorch original. Their trees differ, so within each layer the parts of one kind
//! pair in order. Here the first of two is always ATB's.

use foldhash::HashSet;
use tensortap_format::entry::Role;

use super::fused::{self, bias_add, linears};
use super::layers::{is_head, layers, position};
use super::passes::{token_ids, within};
use super::tensors::result;
use super::type_mapping::TypeMapping;
use crate::align::comparable::Pairs;
use crate::model::{CallIx, Trace, ValueIx};
use crate::read::atb::names::{is_embedding, is_linear, is_norm, mentions};

const ATB: usize = 0;
const TORCH: usize = 1;

pub fn pair(traces: &mut [Trace; 2], types: &TypeMapping, pairs: &mut Pairs) {
    let all_layers = traces.each_ref().map(layers);
    let mut pairer = Pairer { traces, pairs, taken: Default::default() };
    pairer.pair_ends(&all_layers);
    for (order, &layer) in all_layers[ATB].iter().enumerate() {
        let [atb, torch] = &*pairer.traces;
        let partner = match position(atb, layer) {
            Some(own) => all_layers[TORCH].iter().find(|&&other| position(torch, other) == Some(own)),
            None => all_layers[TORCH].get(order).filter(|_| all_layers[ATB].len() == all_layers[TORCH].len()),
        };
        if let Some(&partner) = partner {
            pairer.pair_layer([layer, partner], types);
        }
    }
    for side in [ATB, TORCH] {
        // Nothing later covers what ATB does after the last pair.
        let last_paired = pairer.taken[side].iter().max().copied().filter(|_| side == ATB);
        let trace = &pairer.traces[side];
        let is_trailing = |call: CallIx| trace[call].parent.is_none() && last_paired.is_some_and(|last| call > last);
        let excused = trace.call_indices().filter(|&call| !all_layers[side].contains(&call) && !is_trailing(call));
        pairer.pairs.excused[side].extend(excused);
    }
}

struct Pairer<'a> {
    traces: &'a mut [Trace; 2],
    pairs: &'a mut Pairs,
    taken: [HashSet<CallIx>; 2],
}

impl Pairer<'_> {
    /// The embedding before the layers, and the norm and the head behind them.
    fn pair_ends(&mut self, layers: &[Vec<CallIx>; 2]) {
        let find = |is_wanted: &dyn Fn(usize, &str) -> bool, is_last: bool| {
            let [atb, torch] = [ATB, TORCH].map(|side| {
                let trace = &self.traces[side];
                let mut outside = trace.call_indices().filter(|&call| {
                    let is_outer = side == TORCH || trace[call].parent.is_none();
                    let is_in_layer = || trace.lineage(call).any(|outer| layers[side].contains(&outer));
                    is_outer && is_wanted(side, &trace[call].class) && !is_in_layer()
                });
                if is_last { outside.rfind(|call| Some(call) > layers[side].last()) } else { outside.next() }
            });
            Some([atb?, torch?])
        };
        let embeddings = find(&|_, class| is_embedding(class), false);
        let norms = find(&|_, class| is_norm(class), true);
        let heads = find(&|side, class| is_linear(class) || (side == ATB && is_head(class)), true);
        if let Some(calls) = embeddings.filter(|&calls| self.add(calls)) {
            self.add_values([ATB, TORCH].map(|side| token_ids(&self.traces[side], calls[side])));
        }
        norms.into_iter().chain(heads).for_each(|calls| _ = self.add(calls));
    }

    fn pair_layer(&mut self, layers: [CallIx; 2], types: &TypeMapping) {
        let inner = [ATB, TORCH].map(|side| within(&self.traces[side], layers[side]));
        for (calls, outputs) in types.pairs(self.traces.each_ref(), &inner) {
            if self.claim(calls) {
                self.add_values(outputs);
            }
        }
        if self.add(layers) {
            self.add_inputs(layers);
        }
        for word in ["attention", "mlp"] {
            let is_block =
                |trace: &Trace, call: CallIx| mentions(&trace[call].class, &[word]) && ends_in_linear(trace, call);
            self.in_order(&inner, &is_block).into_iter().for_each(|calls| _ = self.add(calls));
        }
        let is_lone_norm = |trace: &Trace, call: CallIx| is_norm(&trace[call].class) && !is_linear(&trace[call].class);
        for calls in [self.in_order(&inner, &is_lone_norm), self.in_order(&inner, &is_activation)].concat() {
            if self.are_alike(calls) && self.add(calls) {
                self.add_inputs(calls);
            }
        }
        self.pair_linears(layers);
    }

    fn pair_linears(&mut self, layers: [CallIx; 2]) {
        let [own, theirs] = [ATB, TORCH].map(|side| linears(&self.traces[side], layers[side]));
        let (mut rest, mut groups) = (&theirs[..], Vec::new());
        for &linear in &own {
            let width = result(&self.traces[ATB], linear).map(|(_, made)| made.numbers.width());
            let Some(parts) = width.and_then(|width| fused::making(&self.traces[TORCH], rest, width)) else { return };
            groups.push((linear, parts));
            rest = &rest[parts.len()..];
        }
        // Unless all come out even, equal widths may have met by chance.
        for (linear, parts) in groups.into_iter().filter(|_| rest.is_empty()) {
            let calls = [linear, parts[parts.len() - 1]];
            if !self.claim(calls) {
                continue;
            }
            if let Err(error) = fused::join(&mut self.traces[TORCH], parts) {
                self.traces[TORCH].add_damage(error);
            }
            self.pairs.calls.extend(parts.iter().rev().skip(1).map(|&part| [linear, part]));
            self.add_results([bias_add(&self.traces[ATB], linear).unwrap_or(linear), calls[TORCH]]);
            self.add_inputs(calls);
        }
    }

    /// The outermost calls of a kind, if both sides have equally many.
    fn in_order(&self, inner: &[Vec<CallIx>; 2], is_wanted: &dyn Fn(&Trace, CallIx) -> bool) -> Vec<[CallIx; 2]> {
        let [own, theirs] = [ATB, TORCH].map(|side| {
            let trace = &self.traces[side];
            let is_outermost = |call: &CallIx| {
                is_wanted(trace, *call) && !trace.lineage(*call).skip(1).any(|outer| is_wanted(trace, outer))
            };
            Vec::from_iter(inner[side].iter().copied().skip(1).filter(is_outermost))
        });
        own.iter().zip(&theirs).map(|(&a, &b)| [a, b]).filter(|_| own.len() == theirs.len()).collect()
    }

    fn are_alike(&self, calls: [CallIx; 2]) -> bool {
        let [own, theirs] = [ATB, TORCH].map(|side| result(&self.traces[side], calls[side]).map(|(_, made)| made));
        own.zip(theirs).is_some_and(|(a, b)| a.numbers.content.elements() == b.numbers.content.elements())
    }

    fn claim(&mut self, calls: [CallIx; 2]) -> bool {
        let are_free = [ATB, TORCH].iter().all(|&side| !self.taken[side].contains(&calls[side]));
        if are_free {
            self.taken.iter_mut().zip(calls).for_each(|(taken, call)| _ = taken.insert(call));
            self.pairs.calls.push(calls);
        }
        are_free
    }

    fn add(&mut self, calls: [CallIx; 2]) -> bool {
        let are_free = self.claim(calls);
        if are_free {
            self.add_results(calls);
        }
        are_free
    }

    fn add_results(&mut self, calls: [CallIx; 2]) {
        self.add_values([ATB, TORCH].map(|side| self.traces[side].values_of(calls[side], Role::Output).next()));
    }

    fn add_inputs(&mut self, calls: [CallIx; 2]) {
        self.add_values([ATB, TORCH].map(|side| main_input(&self.traces[side], calls[side])));
    }

    fn add_values(&mut self, [own, theirs]: [Option<ValueIx>; 2]) {
        self.pairs.values.extend(own.zip(theirs).map(<[ValueIx; 2]>::from));
    }
}

/// The floats that a call works on, if there is no doubt which they are.
fn main_input(trace: &Trace, call: CallIx) -> Option<ValueIx> {
    let made = &result(trace, call)?.1.numbers.content;
    let mut inputs = trace.values_of(call, Role::Input);
    let is_float = |&value: &ValueIx| trace[value].is_float();
    if is_linear(&trace[call].class) {
        return inputs.next().filter(is_float);
    }
    let mut alike =
        inputs.filter(is_float).filter(|&value| trace[value].content().is_some_and(|c| c.shape == made.shape));
    alike.next().filter(|_| alike.next().is_none())
}

/// Not one that also multiplies by a gate, and so returns half of what it is given.
fn is_activation(trace: &Trace, call: CallIx) -> bool {
    mentions(&trace[call].class, &["activation", "silu", "gelu", "relu"]) && main_input(trace, call).is_some()
}

/// Some models add the residual inside the block, and then the two sides' blocks return different things.
fn ends_in_linear(trace: &Trace, block: CallIx) -> bool {
    let norm_of = |call| result(trace, call).map(|(_, made)| made.numbers.content.summary.norm.to_bits());
    match linears(trace, block).last() {
        Some(&last) => norm_of(bias_add(trace, last).unwrap_or(last)) == norm_of(block),
        None => false,
    }
}
