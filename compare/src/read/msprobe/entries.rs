//! The entries of dump.json or debug.json, in the file's order, each flattened to its leaves.

use std::fmt::Write;
use std::path::Path;

use jiter::JsonValue;
use tensortap_format::Section;
use tensortap_format::entry::{Kind, Role};

use super::json::{self, items, member, members};
use super::leaf::Leaves;
use super::name;
use crate::model::{Datum, Text, Trace};
use crate::read::limits::MAX_NAME_BYTES;
use crate::{Error, Result};

pub struct Entry {
    pub name: Box<str>,
    pub leaves: Vec<Leaf>,
}

pub struct Leaf {
    /// `Input`, `Parameter`, `Output` or `ParameterGrad`, also in a backward entry.
    pub role: Role,
    pub slot: Text,
    pub datum: Datum,
    /// The name of its tensor file.
    pub file: Option<Box<str>>,
}

pub fn read(path: &Path, trace: &mut Trace) -> Result<Vec<Entry>> {
    let mut reader = Reader::default();
    let mut has_data = false;
    let ending = json::for_each_in_file(path, |key, parser| {
        match key {
            "task" => trace.header.task = json::spelled(&parser.next_value()?),
            "level" => trace.header.level = json::spelled(&parser.next_value()?),
            "data" => {
                has_data = true;
                json::for_each_member(parser, |name, parser| parser.next_value().map(|body| reader.add(name, &body)))?;
            }
            _ => parser.next_skip()?,
        }
        Ok(())
    });
    match ending {
        Err(error) => trace.add_damage(error),
        Ok(()) if !has_data => return Err(Error::malformed(path, "it is not msprobe's dump.json: it has no \"data\"")),
        Ok(()) => {}
    }
    if let Some(name) = reader.first_corrupt {
        trace.add_damage(Error::malformed(
            path,
            format!("its entry {name:.MAX_NAME_BYTES$} is corrupt, or has a name of more than {MAX_NAME_BYTES} bytes"),
        ));
    }
    // The file has no mark of completion, but a call that never returned shows that the run died in it.
    if let Some(last) = reader.entries.last().filter(|_| reader.last_is_unfinished && reader.has_outputs) {
        trace.gaps.push(format!("the step ended while {} was running", last.name));
    }
    Ok(reader.entries)
}

#[derive(Default)]
struct Reader {
    entries: Vec<Entry>,
    leaves: Leaves,
    /// Of the entry that is being read.
    found: Vec<Leaf>,
    is_corrupt: bool,
    first_corrupt: Option<String>,
    last_is_unfinished: bool,
    /// False if `data_mode` left them out.
    has_outputs: bool,
}

impl Reader {
    fn add(&mut self, name: &str, body: &JsonValue) {
        if name.len() > MAX_NAME_BYTES {
            self.first_corrupt.get_or_insert_with(|| name.into());
            return;
        }
        let (call, section) = name::parse(name);
        self.is_corrupt = call.kind != Kind::Saved && !matches!(body, JsonValue::Object(_));
        if call.kind == Kind::Saved {
            self.flatten(Role::Output, &mut "0".into(), body);
        } else if section == Section::ParameterGrads {
            for (parameter, gradient) in members(body) {
                let gradient = if let [only] = items(gradient) { only } else { gradient };
                self.flatten(Role::ParameterGrad, &mut parameter.into(), gradient);
            }
        } else {
            for (key, values) in members(body) {
                let role = match key {
                    "input_args" | "input_kwargs" | "input" => Role::Input,
                    "parameters" => Role::Parameter,
                    "output" => Role::Output,
                    _ => continue,
                };
                self.is_corrupt |= !matches!(values, JsonValue::Array(_) | JsonValue::Object(_) | JsonValue::Null);
                self.flatten_inside(role, &mut String::new(), values);
            }
        }
        if self.is_corrupt {
            self.first_corrupt.get_or_insert_with(|| name.into());
        }
        let has_output = member(body, "output").is_some();
        self.has_outputs |= has_output;
        self.last_is_unfinished = !has_output && member(body, "input_args").is_some();
        self.found.sort_by_key(|leaf| leaf.role);
        self.entries.push(Entry { name: name.into(), leaves: self.found.drain(..).collect() });
    }

    /// The parser bounds the depth of this recursion.
    fn flatten(&mut self, role: Role, slot: &mut String, value: &JsonValue) {
        if slot.len() > MAX_NAME_BYTES {
            self.is_corrupt = true;
            return;
        }
        if Leaves::is_container(value) {
            slot.push('.');
            return self.flatten_inside(role, slot, value);
        }
        if matches!(value, JsonValue::Null) {
            return;
        }
        let Some(datum) = self.leaves.datum(value) else {
            self.is_corrupt = true;
            return;
        };
        let file = member(value, "data_name").and_then(json::text).map(Box::from);
        self.found.push(Leaf { role, slot: self.leaves.intern(slot), datum, file });
    }

    fn flatten_inside(&mut self, role: Role, prefix: &mut String, container: &JsonValue) {
        let length = prefix.len();
        let mut visit = |key: &dyn std::fmt::Display, value| {
            prefix.truncate(length);
            _ = write!(prefix, "{key}");
            self.flatten(role, prefix, value);
        };
        items(container).iter().enumerate().for_each(|(position, value)| visit(&position, value));
        members(container).for_each(|(key, value)| visit(&key, value));
    }
}
