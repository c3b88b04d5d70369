//! A Python value, which compares and prints as Python's do.

use std::fmt::{self, Display, Write};

use indexmap::IndexMap;
use serde::{Serialize, Serializer};

use crate::report::cells::non_finite;

pub type Dict = IndexMap<String, Literal>;

#[derive(Clone, Serialize)]
#[serde(untagged)]
pub enum Literal {
    None,
    Bool(bool),
    Int(i128),
    Float(#[serde(serialize_with = "serialize_float")] f64),
    Text(String),
    /// Anything else, as it was printed.
    Object(String),
    List(Vec<Literal>),
    Dict(Dict),
}

/// JSON has no NaN or infinity, and `null` would read as a missing value.
pub fn serialize_float<S: Serializer>(number: &f64, out: S) -> Result<S::Ok, S::Error> {
    match non_finite(*number) {
        Some(word) => out.serialize_str(word),
        None => out.serialize_f64(*number),
    }
}

impl Literal {
    pub fn number(&self) -> Option<f64> {
        match *self {
            Self::Bool(truth) => Some(truth.into()),
            Self::Int(number) => Some(number as f64),
            Self::Float(number) => Some(number),
            _ => None,
        }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub(super) fn last_item(&mut self) -> Option<&mut Self> {
        match self {
            Self::List(items) => items.last_mut(),
            Self::Dict(items) => items.last_mut().map(|(_, item)| item),
            _ => None,
        }
    }
}

/// 1, 1.0 and True are equal. Unlike in Python, so are two NaNs.
impl PartialEq for Literal {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::None, Self::None) => true,
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Text(a), Self::Text(b)) | (Self::Object(a), Self::Object(b)) => a == b,
            (Self::List(a), Self::List(b)) => a == b,
            (Self::Dict(a), Self::Dict(b)) => a == b,
            _ => self.number().zip(other.number()).is_some_and(|(a, b)| a == b || (a.is_nan() && b.is_nan())),
        }
    }
}

/// Python's `repr`.
impl Display for Literal {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::None => out.write_str("None"),
            Self::Bool(truth) => out.write_str(if *truth { "True" } else { "False" }),
            Self::Int(number) => write!(out, "{number}"),
            Self::Float(number) => {
                // Rust turns to an exponent at the same sizes as Python, but gives it no sign or second digit.
                let digits = format!("{number:?}").to_lowercase();
                match digits.split_once('e').and_then(|(mantissa, power)| Some((mantissa, power.parse::<i32>().ok()?)))
                {
                    Some((mantissa, power)) => write!(out, "{mantissa}e{power:+03}"),
                    None => out.write_str(&digits),
                }
            }
            Self::Text(text) => out.write_str(&quoted(text)),
            Self::Object(text) => out.write_str(text),
            Self::List(items) => write!(out, "[{}]", items.iter().map(Self::to_string).collect::<Vec<_>>().join(", ")),
            Self::Dict(items) => {
                let items: Vec<_> = items.iter().map(|(key, item)| format!("{}: {item}", quoted(key))).collect();
                write!(out, "{{{}}}", items.join(", "))
            }
        }
    }
}

fn quoted(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for c in text.chars() {
        match c {
            '\n' | '\r' | '\t' | '\\' => out.extend(c.escape_default()),
            _ if c == quote => out.extend(['\\', c]),
            _ if c.is_control() => _ = write!(out, "\\x{:02x}", u32::from(c)),
            _ => out.push(c),
        }
    }
    out.push(quote);
    out
}
