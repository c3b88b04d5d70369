//! A dump as msprobe writes it: dump.json, stack.json, construct.json, debug.json and the tensor files.

use std::fmt::{self, Display, Write as _};
use std::io::Write;

use indexmap::IndexMap;
use tensortap_format::entry::{Kind, Phase, Role};
use tensortap_format::{DType, Section};

use super::folder::UniqueNames;
use super::tree::{self, Tree, quoted};
use super::{Folder, torch};
use crate::Result;
use crate::model::{Datum, Record, Stack, Tensor, Trace, ValueIx, plain_statistics};

/// The members of a JSON object, as text.
#[derive(Default)]
struct Members {
    text: String,
    count: usize,
}

impl Members {
    fn push(&mut self, key: &str, value: impl Display) {
        _ = write!(self.text, "{}\n {}: {value}", if self.count == 0 { "" } else { "," }, quoted(key));
        self.count += 1;
    }
}

impl Display for Members {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{{{}\n}}", self.text)
    }
}

pub fn write(trace: &Trace, folder: &mut Folder) -> Result<usize> {
    let mut writer = Writer { trace, tensors: Folder::new(folder.path().join("dump_tensor_data")), count: 0 };
    let [mut entries, mut saved, mut parents]: [Members; 3] = Default::default();
    let mut stacks = IndexMap::<usize, (&Stack, Vec<String>)>::new();
    let mut names = UniqueNames::default();
    for record in in_msprobe_order(trace) {
        let call = &trace[record.call];
        let name = names.claim(entry_name(trace, &record));
        if call.kind == Kind::Saved {
            saved.push(&name, writer.saved(&name, &record)?);
            continue;
        }
        entries.push(&name, writer.entry(&name, &record)?);
        if record.section == Section::ParameterGrads {
            continue;
        }
        let is_backward = record.phase(trace) == Phase::Backward;
        let parent = call.parent.and_then(|parent| trace.module_of(parent));
        let section = if is_backward { Section::Backward } else { Section::Call };
        let parent = parent.map(|parent| trace.record_name(parent, section));
        let parent = parent.or((call.phase == Phase::Optimizer).then(|| "optimizer".into()));
        parents.push(&name, serde_json::json!(parent));
        if !is_backward {
            stacks.entry(call.stack.identity()).or_insert((&call.stack, Vec::new())).1.push(name);
        }
    }

    // With `tensor_list`, msprobe too says `statistics` and has files.
    let task = if trace.header.task == "tensor" { "tensor" } else { "statistics" };
    let mut add = |stem, json: &dyn Display| folder.add(stem, "json", |out| Ok(writeln!(out, "{json}")?));
    if saved.count > 0 {
        add("debug", &format_args!("{}{saved}}}", head(task, "debug")))?;
    }
    if entries.count > 0 || saved.count == 0 {
        add("dump", &format_args!("{}{entries}}}", head(task, &trace.header.level)))?;
        add("stack", &numbered(stacks.into_values()))?;
        add("construct", &parents)?;
    }
    Ok(writer.count)
}

/// Each stack stands once, after the names of the entries that have it.
fn numbered<'a>(stacks: impl Iterator<Item = (&'a Stack, Vec<String>)>) -> Members {
    let mut members = Members::default();
    for (number, (stack, names)) in stacks.enumerate() {
        let frames = stack
            .frames()
            .map(|frame| format!("File {}, line {}, in {}, \n {}", frame.file, frame.line, frame.function, frame.code));
        members.push(&number.to_string(), serde_json::json!([names, frames.collect::<Vec<_>>()]));
    }
    members
}

/// A module's entry stands where it ends, and any other where it begins.
fn in_msprobe_order(trace: &Trace) -> Vec<Record> {
    let mut records = trace.records();
    records.sort_by_key(|record| match (&trace[record.call], &record.values[..]) {
        (call, [.., last]) if call.kind == Kind::Module => *last,
        (_, [first, ..]) => *first,
        (call, []) => call.began,
    });
    records
}

/// msprobe knows no optimizer phase, and finds an entry's values by the direction in its name.
fn entry_name(trace: &Trace, record: &Record) -> String {
    let name = trace.record_name(record.call, record.section);
    match name.strip_suffix(".optimizer") {
        Some(stem) => format!("Optimizer.{}.forward", stem.strip_prefix("Optimizer.").unwrap_or(stem)),
        None if trace[record.call].kind == Kind::Saved && !name.ends_with(".debug") => format!("{name}.0.debug"),
        None => name,
    }
}

/// What stands before the data, which one more brace follows.
fn head(task: &str, level: &str) -> String {
    let (task, level) = (quoted(task), quoted(level));
    format!(r#"{{"task": {task}, "level": {level}, "framework": "pytorch", "dump_data_dir": null, "data": "#)
}

struct Writer<'a> {
    trace: &'a Trace,
    tensors: Folder,
    count: usize,
}

impl Writer<'_> {
    fn entry(&mut self, name: &str, record: &Record) -> Result<Tree> {
        let trace = self.trace;
        let is_backward = name.ends_with(".backward") || record.section == Section::Backward;
        let mut entry = Tree::Object(IndexMap::new());
        if record.section != Section::ParameterGrads {
            entry.child(if is_backward { "input" } else { "input_args" });
            if !is_backward {
                *entry.child("input_kwargs") = Tree::Object(IndexMap::new());
            }
            entry.child("output");
        }
        for &index in &record.values {
            let (role, slot) = (trace[index].role, &*trace[index].slot);
            let is_positional = slot.split('.').next().and_then(tree::position).is_some();
            let (key, part) = match role {
                Role::Input | Role::GradOutput if is_backward => ("input", "input"),
                Role::Input if is_positional => ("input_args", "input"),
                Role::Input => ("input_kwargs", "kwargs"),
                Role::Output | Role::GradInput => ("output", "output"),
                Role::Parameter => ("parameters", "parameters"),
                Role::ParameterGrad => {
                    entry.child(slot).put("0", self.leaf(index, &format!("{name}.{slot}"))?);
                    continue;
                }
                Role::Buffer | Role::Attribute | Role::GradOutput => continue,
            };
            let values = entry.child(key);
            match key {
                // These must be lists, and msprobe has no place for the gradient of a keyword.
                "input" | "output" if !is_positional && is_backward => {}
                "output" if !is_positional => {
                    values.child("0").put(slot, self.leaf(index, &format!("{name}.{part}.0.{slot}"))?);
                }
                "parameters" => {
                    if let Tree::Nested(_) = values {
                        *values = Tree::Object(IndexMap::new());
                    }
                    *values.child(slot) = self.leaf(index, &format!("{name}.{part}.{slot}"))?;
                }
                _ => values.put(slot, self.leaf(index, &format!("{name}.{part}.{slot}"))?),
            }
        }
        Ok(entry)
    }

    fn saved(&mut self, name: &str, record: &Record) -> Result<Tree> {
        let mut values = Tree::Object(IndexMap::new());
        for &index in &record.values {
            let slot = &self.trace[index].slot;
            let nesting = slot.find('.').map_or("", |dot| &slot[dot..]);
            values.put(&format!("0{nesting}"), self.leaf(index, &format!("{name}{nesting}"))?);
        }
        Ok(std::mem::replace(values.child("0"), Tree::Object(IndexMap::new())))
    }

    fn leaf(&mut self, value: ValueIx, file_stem: &str) -> Result<Tree> {
        let scalar = |kind: &str, value: String| format!(r#"{{"type": "{kind}", "value": {value}}}"#);
        Ok(Tree::Leaf(match &self.trace[value].datum {
            Datum::Tensor(tensor) => self.tensor(tensor, file_stem)?,
            Datum::Bool(value) => scalar("bool", value.to_string()),
            Datum::Int(value) => scalar("int", value.to_string()),
            Datum::Float(value) => scalar("float", tree::float(*value)),
            Datum::Text(text) => scalar("str", quoted(text)),
            Datum::Unreadable(_) => "null".into(),
        }))
    }

    fn tensor(&mut self, tensor: &Tensor, file_stem: &str) -> Result<String> {
        let content = &tensor.numbers.content;
        let (dtype, shape) = (content.dtype, &content.shape[..]);
        let mut text = format!(r#"{{"type": "torch.Tensor", "dtype": "torch.{dtype}", "shape": {shape:?}"#);
        for (key, number) in ["Max", "Min", "Mean", "Norm"].into_iter().zip(plain_statistics(&content.summary)) {
            // What msprobe leaves out is left out, or its comparison would call a number against none a difference.
            let has_sums = dtype != DType::Bool && (shape.is_empty() || (dtype.is_float() && dtype != DType::F64));
            let number = match number.filter(|_| content.elements() > 0 && (has_sums || matches!(key, "Max" | "Min"))) {
                None => "null".into(),
                Some(number) if dtype == DType::Bool => (number != 0.0).to_string(),
                Some(number) if !dtype.is_float() && number.is_finite() => format!("{number:.0}"),
                Some(number) => tree::float(number),
            };
            text += &format!(r#", "{key}": {number}"#);
        }
        text += &format!(r#", "requires_grad": {}"#, tensor.requires_grad);
        if let Some(checksum) = content.checksum {
            text += &format!(r#", "md5": "{checksum}""#);
        }
        if tensor.numbers.stored.is_some() {
            let file = self.tensors.add(file_stem, "pt", |out| torch::write(&tensor.numbers, out))?;
            text += &format!(r#", "data_name": {}"#, quoted(&file));
            self.count += 1;
        }
        Ok(text + "}")
    }
}
