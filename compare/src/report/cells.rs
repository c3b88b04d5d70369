//! The cells that describe one value, spelled as msprobe spells them.

use std::borrow::Cow;
use std::fmt::Write;

use tensortap_format::DType;
use tensortap_format::entry::Checksum;

use crate::model::{Datum, Frame, Stack, Value, plain_statistics};

pub const ABSENT: Cell = Cell::Word("N/A");
/// Whole stacks would be most of a report's bytes.
const MAX_FRAMES: usize = 4;

#[derive(Clone, PartialEq)]
pub enum Cell<'a> {
    /// From the dump, so it must never be taken for a formula.
    Text(Cow<'a, str>),
    Word(&'static str),
    Number(f64),
    Percent(f64),
}

impl Cell<'_> {
    pub fn truth(value: bool) -> Self {
        Self::Word(if value { "True" } else { "False" })
    }

    pub fn into_owned(self) -> Cell<'static> {
        match self {
            Self::Text(text) => Cell::Text(text.into_owned().into()),
            Self::Word(word) => Cell::Word(word),
            Self::Number(number) => Cell::Number(number),
            Self::Percent(number) => Cell::Percent(number),
        }
    }

    pub fn number(&self) -> Option<f64> {
        if let Self::Number(number) = self { Some(*number) } else { None }
    }
}

/// As Python prints a number that is not finite.
pub fn non_finite(number: f64) -> Option<&'static str> {
    match number {
        f64::INFINITY => Some("inf"),
        f64::NEG_INFINITY => Some("-inf"),
        _ => number.is_nan().then_some("nan"),
    }
}

pub fn dtype(value: &Value) -> Cell<'_> {
    match &value.datum {
        Datum::Tensor(tensor) => Cell::Text(["torch.", tensor.numbers.content.dtype.name()].concat().into()),
        Datum::Bool(_) => Cell::Word("<class 'bool'>"),
        Datum::Int(_) => Cell::Word("<class 'int'>"),
        Datum::Float(_) => Cell::Word("<class 'float'>"),
        Datum::Text(_) => Cell::Word("<class 'str'>"),
        Datum::Unreadable(_) => ABSENT,
    }
}

pub fn shape(value: &Value) -> Cell<'_> {
    let Some(content) = value.content() else {
        return if matches!(value.datum, Datum::Unreadable(_)) { ABSENT } else { Cell::Word("[]") };
    };
    let mut text = String::with_capacity(32);
    _ = write!(text, "{:?}", &content.shape[..]);
    Cell::Text(text.into())
}

pub fn requires_grad(value: &Value) -> Cell<'_> {
    value.tensor().map_or(ABSENT, |tensor| Cell::truth(tensor.requires_grad))
}

pub fn checksum(value: &Value) -> Cell<'_> {
    let checksum = match &value.datum {
        Datum::Tensor(tensor) => tensor.numbers.content.checksum,
        Datum::Unreadable(_) => None,
        scalar => Some(Checksum::Crc32(crc32fast::hash(scalar.to_string().as_bytes()))),
    };
    checksum.map_or(ABSENT, |checksum| Cell::Text(checksum.to_string().into()))
}

/// Max, min, mean and norm, where a NaN or Inf spoils the statistic. Anything but a tensor is itself four times.
pub fn statistics(value: &Value) -> [Cell<'_>; 4] {
    const NONE: Cell = Cell::Word("None");
    let scalar = match &value.datum {
        Datum::Tensor(tensor) => {
            let content = &tensor.numbers.content;
            let numbers = plain_statistics(&content.summary);
            if content.dtype == DType::Bool {
                let [any, all, ..] = numbers.map(|number| number.map_or(NONE, |number| Cell::truth(number != 0.0)));
                return [any, all, NONE, NONE];
            }
            return numbers.map(|number| number.map_or(NONE, Cell::Number));
        }
        Datum::Bool(value) => Cell::truth(*value),
        Datum::Int(number) => Cell::Number(*number as f64),
        Datum::Float(number) => Cell::Number(*number),
        Datum::Text(text) => Cell::Text(Cow::Borrowed(text)),
        unread => Cell::Text(unread.to_string().into()),
    };
    std::array::from_fn(|_| scalar.clone())
}

pub fn file_names(values: [Option<&Value>; 2]) -> Cell<'static> {
    fn file_name(value: &Value) -> Option<Cow<'_, str>> {
        Some(value.tensor()?.numbers.stored.as_ref()?.file.path().file_name()?.to_string_lossy())
    }
    let [target, golden] = values.map(|value| value.and_then(file_name).unwrap_or("-1".into()));
    Cell::Text(["['", &target, "', '", &golden, "']"].concat().into())
}

/// A Python list of the innermost frames outside the framework.
pub fn stack_text(stack: &Stack) -> String {
    let literal = |Frame { file, line, function, code, .. }: &Frame| {
        let text = format!("File {file}, line {line}, in {function}, \n {code}");
        format!("'{}'", text.replace('\\', r"\\").replace('\'', r"\'").replace('\n', r"\n"))
    };
    let frames = stack.own_frames().take(MAX_FRAMES);
    format!("[{}]", frames.map(literal).collect::<Vec<_>>().join(", "))
}
