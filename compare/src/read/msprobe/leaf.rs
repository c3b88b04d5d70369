//! One tensor or scalar, as dump.json describes it.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use jiter::JsonValue;
use tensortap_format::entry::{Checksum, Content};
use tensortap_format::{DType, Shape};

use super::json::{self, member, spelled};
use crate::model::{Datum, Numbers, Tensor, Text};
use crate::read::files::torch::dtype_named;
use crate::read::limits::check_shape;
use crate::read::statistics::summary;

/// All that the file says of a tensor's numbers, with the statistics as bits.
type Description = (DType, Shape, [Option<u64>; 4], Option<Checksum>);

/// Tensors that are described alike share their numbers, which is how one is followed from call to call.
#[derive(Default)]
pub struct Leaves {
    texts: HashSet<Text>,
    numbers: HashMap<Description, Arc<Numbers>>,
}

impl Leaves {
    /// A program's own dictionary may have the key `type` too, but its values are never bare text.
    pub fn is_container(value: &JsonValue) -> bool {
        match value {
            JsonValue::Object(_) => member(value, "type").and_then(json::text).is_none(),
            other => matches!(other, JsonValue::Array(_)),
        }
    }

    pub fn intern(&mut self, text: &str) -> Text {
        self.texts.get(text).cloned().unwrap_or_else(|| {
            let text = Text::from(text);
            self.texts.insert(text.clone());
            text
        })
    }

    /// `None` if the description is corrupt.
    pub fn datum(&mut self, leaf: &JsonValue) -> Option<Datum> {
        if let Some(dtype) = member(leaf, "dtype") {
            return self.tensor(leaf, json::text(dtype)?);
        }
        let value = ["value", "format", "group_ranks"].into_iter().find_map(|key| member(leaf, key)).unwrap_or(leaf);
        Some(match *value {
            JsonValue::Bool(value) => Datum::Bool(value),
            JsonValue::Int(value) => Datum::Int(value),
            JsonValue::Float(value) => Datum::Float(value),
            _ => {
                let text = spelled(value);
                // The parser calls an integer big well before the end of i64.
                let integer = text.parse().ok().filter(|_| matches!(value, JsonValue::BigInt(_)));
                integer.map_or_else(|| Datum::Text(self.intern(&text)), Datum::Int)
            }
        })
    }

    fn tensor(&mut self, leaf: &JsonValue, dtype: &str) -> Option<Datum> {
        let keys = ["shape", "Max", "Min", "Mean", "Norm", "md5", "data_name", "placements", "requires_grad"];
        let [shape, max, min, mean, norm, md5, file, placements, requires_grad] = json::picked(leaf, keys);
        let JsonValue::Array(lengths) = shape? else { return None };
        let length =
            |value: &JsonValue| if let JsonValue::Int(length) = *value { length.try_into().ok() } else { None };
        let shape: Shape = lengths.iter().map(length).collect::<Option<_>>()?;
        if let Err(why) = check_shape(&shape) {
            return Some(Datum::Unreadable(self.intern(&why)));
        }
        let Some(dtype) = dtype_named(dtype) else {
            return Some(Datum::Unreadable(self.intern(&format!("its type is {dtype}"))));
        };
        let statistics = [max, min, mean, norm].map(|statistic| statistic.and_then(number));
        let checksum = md5.and_then(checksum);
        let is_empty = shape.contains(&0);
        if statistics == [None; 4] && checksum.is_none() && !is_empty && file.is_none() {
            return Some(Datum::Unreadable(self.intern(&format!("msprobe has no statistics of this {dtype} tensor"))));
        }
        let description = (dtype, shape.clone(), statistics.map(|number| number.map(f64::to_bits)), checksum);
        let numbers = self.numbers.entry(description).or_insert_with(|| {
            let summary = summary(if is_empty { [None, None, None, Some(0.0)] } else { statistics });
            Arc::new(Numbers { content: Content { dtype, shape, summary, checksum, payload: None }, stored: None })
        });
        let numbers = numbers.clone();
        let layout = placements.map(|placements| format!("DTensor {}", spelled(placements)));
        let requires_grad = matches!(requires_grad, Some(JsonValue::Bool(true)));
        Some(Datum::Tensor(Tensor {
            numbers,
            storage: 0,
            requires_grad,
            layout: self.intern(&layout.unwrap_or_default()),
        }))
    }
}

fn number(value: &JsonValue) -> Option<f64> {
    match *value {
        JsonValue::Bool(value) => Some(value.into()),
        JsonValue::Int(value) => Some(value as f64),
        JsonValue::Float(value) => Some(value),
        JsonValue::Null => None,
        _ => spelled(value).parse().ok(),
    }
}

fn checksum(value: &JsonValue) -> Option<Checksum> {
    match json::text(value).map(|text| (text, text.strip_prefix("0x"))) {
        Some((_, Some(digits))) => u64::from_str_radix(digits, 16).ok().map(Checksum::Xor),
        Some((digits, None)) if digits.len() == 8 => u32::from_str_radix(digits, 16).ok().map(Checksum::Crc32),
        // In `xor` mode, a tensor of no dimensions has its value here.
        _ => number(value).map(|number| Checksum::Xor(number.to_bits())),
    }
}
