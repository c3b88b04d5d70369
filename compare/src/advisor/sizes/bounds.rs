//! How large a result can be by its own call's arguments, for places that no other rank or step shows.

use foldhash::HashMap;
use tensortap_format::entry::{Kind, Role};

use super::{Basis, Usual, size_of};
use crate::model::{CallIx, Trace, ValueIx};

/// Weights that begin at zero soon reach this.
const LEAST_WEIGHT: f32 = 0.01;

pub struct Bounds<'a> {
    trace: &'a Trace,
    /// By storage.
    weights: HashMap<u64, f32>,
    /// The largest value that each call has been given so far, in forward and in backward.
    given: HashMap<CallIx, [f32; 2]>,
}

impl<'a> Bounds<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        Self { trace, weights: HashMap::default(), given: HashMap::default() }
    }

    /// To be asked of each value with a size, in the order of time.
    pub fn of(&mut self, index: ValueIx, size: f32) -> Option<Usual> {
        let (value, call) = (&self.trace[index], &self.trace[self.trace[index].call]);
        let storage = value.tensor()?.storage;
        if value.role == Role::Parameter && storage != 0 {
            self.weights.insert(storage, size);
        }
        if call.kind == Kind::Optimizer && value.role == Role::Output {
            return Some(Usual::of_one(self.weights.get(&storage)?.max(LEAST_WEIGHT), Basis::WeightBefore));
        }
        let given = call.is_boundary().then(|| self.given.entry(value.call).or_default())?;
        match value.role {
            Role::Input | Role::GradOutput => {
                let pass = &mut given[usize::from(value.role == Role::GradOutput)];
                *pass = pass.max(size);
                None
            }
            Role::Output | Role::GradInput => {
                let given = Some(given[usize::from(value.role == Role::GradInput)]).filter(|&given| given > 0.0)?;
                let of_any_module =
                    (value.role == Role::Output).then(|| Usual::of_one(given.max(1.0), Basis::Arguments));
                self.of_a_product(value.call, given).or(of_any_module)
            }
            _ => None,
        }
    }

    /// No sum of products is larger than their count times the largest of each factor.
    fn of_a_product(&self, call: CallIx, given: f32) -> Option<Usual> {
        let trace = self.trace;
        let parameter = |name| trace[trace.value_at(call, Role::Parameter, name)?].content();
        let weight = trace[call].class.contains("Linear").then(|| parameter("weight"))??;
        let [rows, columns] = weight.shape[..] else { return None };
        let bias = parameter("bias").and_then(size_of).unwrap_or_default();
        Some(Usual::of_one(given * size_of(weight)? * rows.max(columns) as f32 + bias, Basis::Product))
    }
}
