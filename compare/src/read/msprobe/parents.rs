//! construct.json: which module each entry ran in.

use std::path::Path;

use foldhash::{HashMap, HashSet};
use tensortap_format::Section;
use tensortap_format::entry::Kind;

use super::entries::Entry;
use super::json;
use super::name::{self, CallName};
use crate::model::Trace;

/// From an entry's name to its parent's.
pub struct Parents(HashMap<Box<str>, Option<Box<str>>>);

impl Parents {
    pub fn read(path: &Path, entries: &[Entry], trace: &mut Trace) -> Self {
        let mut parents = HashMap::<Box<str>, _>::default();
        json::for_each_in_optional_file(path, trace, |name, parser| {
            let value = parser.next_value()?;
            // Megatron's form is the parent and the micro step.
            let parent = json::items(&value).first().unwrap_or(&value);
            parents.insert(name.into(), json::text(parent).map(Box::from));
            Ok(())
        });
        if parents.is_empty() {
            return Self::by_path(entries);
        }
        let recorded: HashSet<_> = entries.iter().map(|entry| &entry.name).collect();
        trace.header.filtered = parents.keys().any(|name| module_forward(name).is_some() && !recorded.contains(name));
        Self(parents)
    }

    /// Without the file: a module's entry follows those of the modules inside it, whose paths continue its own.
    fn by_path(entries: &[Entry]) -> Self {
        let (mut parents, mut open) = (HashMap::default(), Vec::<(&str, &str)>::new());
        for (entry, call) in entries.iter().rev().filter_map(|entry| Some((entry, module_forward(&entry.name)?))) {
            let holds = |outer: &str| {
                let rest = call.name.strip_prefix(outer).unwrap_or_default();
                rest.starts_with('.') || (outer.is_empty() && !rest.is_empty())
            };
            while open.pop_if(|(_, path)| !holds(path)).is_some() {}
            parents.insert(entry.name.clone(), open.last().map(|&(name, _)| name.into()));
            open.push((&entry.name, call.name));
        }
        Self(parents)
    }

    /// The module that an entry ran in, in its forward or its backward, with that parent's entry name.
    pub fn module_of(&self, entry: &str) -> Option<(CallName<'_>, &str)> {
        let parent = self.of(entry)?;
        Some((name::parse(parent).0, parent)).filter(|(call, _)| call.kind == Kind::Module)
    }

    pub fn is_in_optimizer(&self, entry: &str) -> bool {
        matches!(self.of(entry), Some("optimizer" | "clip_grad"))
    }

    fn of(&self, entry: &str) -> Option<&str> {
        self.0.get(entry)?.as_deref()
    }
}

fn module_forward(entry: &str) -> Option<CallName<'_>> {
    let (call, section) = name::parse(entry);
    (call.kind == Kind::Module && section == Section::Call).then_some(call)
}
