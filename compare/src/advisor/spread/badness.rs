//! What is wrong with one value, taken alone.

use tensortap_format::entry::{Kind, Role};

use crate::model::{Datum, Trace, Value, ValueIx};

/// In rising order of what each can explain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Badness {
    /// Finite, and far above its place's usual size.
    Large,
    /// -inf that the program put there.
    Mask,
    NegativeInf,
    Inf,
    NaN,
}

/// msprobe records the memory that these are about to overwrite, or only take the shape of.
const UNREAD_FIRST: [&str; 8] = ["__setitem__", "copy_", "fill_", "zero_", "normal_", "uniform_", "_like", "new_"];

impl Badness {
    pub fn of(value: &Value) -> Option<Self> {
        match &value.datum {
            Datum::Tensor(tensor) => match &tensor.numbers.content.summary {
                summary if summary.nan > 0 => Some(Self::NaN),
                summary if summary.pos_inf > 0 => Some(Self::Inf),
                summary => (summary.neg_inf > 0).then_some(Self::NegativeInf),
            },
            // An infinite argument is a bound, a fill or the order of a norm.
            Datum::Float(number) => (number.is_nan() && value.role != Role::Attribute).then_some(Self::NaN),
            _ => None,
        }
    }

    pub fn is_non_finite(self) -> bool {
        self > Self::Mask
    }
}

/// Whether a tensor whose only fault is -inf shows by its numbers, name or making that it is a mask.
pub fn looks_like_a_mask(trace: &Trace, value: ValueIx) -> bool {
    let Some(content) = trace[value].content() else { return false };
    let is_fill = |input: ValueIx| matches!(trace[input].datum, Datum::Float(f64::NEG_INFINITY));
    let is_result = trace[value].role.is_result();
    let is_arithmetic = is_result
        && ["log", "div"]
            .iter()
            .any(|name| trace[trace[value].call].name.contains(name) && !trace[trace[value].call].is_boundary());
    (!is_arithmetic && content.summary.max == 0.0 && content.summary.min.min(0.0) == 0.0 && content.elements() > 1)
        || ["mask", "bias"].iter().any(|word| trace[value].role != Role::Parameter && trace[value].slot.contains(word))
        || (is_result && trace.values_of(trace[value].call, Role::Input).any(is_fill))
        || (!is_result && content.summary.max.is_nan())
}

pub fn is_never_read(trace: &Trace, value: ValueIx) -> bool {
    let (value, call) = (&trace[value], &trace[trace[value].call]);
    let is_overwritten = || &*value.slot == "0" && UNREAD_FIRST.iter().any(|name| overwrites(&call.name, name));
    call.kind == Kind::Operator
        && value.role == Role::Input
        && trace.is_msprobes()
        && call.origin.is_none()
        && (&*value.slot == "out" || is_overwritten())
}

fn overwrites(operator: &str, name: &str) -> bool {
    let short = operator.rsplit('.').next().unwrap_or_default();
    short == name || (name == "_like" && short.ends_with(name)) || (name == "new_" && short.starts_with(name))
}
