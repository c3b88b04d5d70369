//! Python's JSON, with its bare `NaN` and `Infinity`, read one member at a time so that no file becomes a tree.

use std::path::Path;

use jiter::{Jiter, JiterError, JsonValue};

use crate::model::{StoredFile, Trace};
use crate::read::folders::{keep_within, parent};
use crate::{Error, Result};

pub type Parsed = std::result::Result<(), JiterError>;

/// Visits each member of the object that a file holds. `visit` must consume the member's value.
pub fn for_each_in_file(path: &Path, visit: impl FnMut(&str, &mut Jiter) -> Parsed) -> Result<()> {
    let file = StoredFile::new(path.into(), false);
    let mut parser = Jiter::new(file.bytes()?).with_allow_inf_nan();
    for_each_member(&mut parser, visit)
        .and_then(|()| parser.finish())
        .map_err(|error| Error::malformed(path, format!("it is cut short or corrupt: {}", error.description(&parser))))
}

/// The same for a file that a whole dump may lack.
pub fn for_each_in_optional_file(path: &Path, trace: &mut Trace, visit: impl FnMut(&str, &mut Jiter) -> Parsed) {
    if path.is_file()
        && let Err(error) = keep_within(parent(path), path).and_then(|()| for_each_in_file(path, visit))
    {
        trace.add_damage(error);
    }
}

pub fn for_each_member(parser: &mut Jiter, mut visit: impl FnMut(&str, &mut Jiter) -> Parsed) -> Parsed {
    let mut next = parser.next_object()?.map(str::to_owned);
    while let Some(key) = next {
        visit(&key, parser)?;
        next = parser.next_key()?.map(str::to_owned);
    }
    Ok(())
}

pub fn member<'a, 'j>(object: &'a JsonValue<'j>, key: &str) -> Option<&'a JsonValue<'j>> {
    members(object).find(|(name, _)| *name == key).map(|(_, value)| value)
}

/// The members of these names, in one pass.
#[inline(always)]
pub fn picked<'a, 'j, const N: usize>(object: &'a JsonValue<'j>, keys: [&str; N]) -> [Option<&'a JsonValue<'j>>; N] {
    let mut found = [None; N];
    for (name, value) in members(object) {
        keys.iter().position(|&key| key == name).inspect(|&position| found[position] = Some(value));
    }
    found
}

/// None, unless it is an object.
pub fn members<'a, 'j>(value: &'a JsonValue<'j>) -> impl Iterator<Item = (&'a str, &'a JsonValue<'j>)> {
    let members = if let JsonValue::Object(members) = value { &members[..] } else { &[] };
    members.iter().map(|(key, value)| (&**key, value))
}

/// Empty, unless it is an array.
pub fn items<'a, 'j>(value: &'a JsonValue<'j>) -> &'a [JsonValue<'j>] {
    if let JsonValue::Array(items) = value { items } else { &[] }
}

pub fn text<'a>(value: &'a JsonValue) -> Option<&'a str> {
    if let JsonValue::Str(text) = value { Some(text) } else { None }
}

/// As Python prints it, apart from the quotes around text.
pub fn spelled(value: &JsonValue) -> String {
    let joined = |parts: Vec<String>| parts.join(", ");
    match value {
        JsonValue::Null => "None".into(),
        JsonValue::Bool(value) => if *value { "True" } else { "False" }.into(),
        JsonValue::Int(value) => value.to_string(),
        JsonValue::BigInt(value) => value.to_string(),
        JsonValue::Float(value) => format!("{value:?}"),
        JsonValue::Str(text) => text.to_string(),
        JsonValue::Array(items) => format!("[{}]", joined(items.iter().map(spelled).collect())),
        JsonValue::Object(_) => {
            format!("{{{}}}", joined(members(value).map(|(key, value)| format!("{key}: {}", spelled(value))).collect()))
        }
    }
}
