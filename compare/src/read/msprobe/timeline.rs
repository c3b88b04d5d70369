//! Turning entries into calls and values in the order of time.
//!
//! msprobe writes a module's entry when the module ends. What the module was given is moved to before
//! the first thing that happened inside it, in forward and in backward.

use foldhash::{HashMap, HashSet};
use tensortap_format::Section;
use tensortap_format::entry::{Kind, Outcome, Phase, Role};

use super::entries::Entry;
use super::name::{self, CallName};
use super::parents::Parents;
use super::stacks::{self, Stacks};
use crate::model::{Call, CallIx, Trace, Value};
use crate::read::limits::MAX_DEPTH;

pub fn build(entries: &[Entry], parents: &Parents, stacks: &Stacks, trace: &mut Trace) {
    let named: Vec<_> = entries.iter().map(|entry| (name::parse(&entry.name), entry)).collect();
    let mut timeline = Timeline {
        trace,
        parents,
        stacks,
        entries: named.iter().copied().collect(),
        calls: HashMap::default(),
        latest: HashMap::default(),
        backwards: HashMap::default(),
        begun_backwards: HashSet::default(),
    };
    for ((name, section), entry) in named {
        match (name.kind, section) {
            (Kind::Module, _) => timeline.add_module_entry(name, section, entry),
            (Kind::Saved, _) => timeline.add_saved(name, entry),
            _ => timeline.add_operator(name, section, entry),
        }
    }
}

struct Timeline<'a> {
    trace: &'a mut Trace,
    parents: &'a Parents,
    stacks: &'a Stacks,
    entries: HashMap<(CallName<'a>, Section), &'a Entry>,
    /// The forward calls so far.
    calls: HashMap<CallName<'a>, CallIx>,
    /// Each module's most recent call, by path.
    latest: HashMap<&'a str, CallIx>,
    /// The backward entries of modules.
    backwards: HashMap<CallIx, &'a Entry>,
    begun_backwards: HashSet<CallIx>,
}

impl<'a> Timeline<'a> {
    fn add_module_entry(&mut self, name: CallName<'a>, section: Section, entry: &'a Entry) {
        // Parameter gradients are counted on their own, so a call of their number may have had no part in them.
        let is_of_another_call =
            section == Section::ParameterGrads && !self.entries.contains_key(&(name, Section::Backward));
        let latest = self.latest.get(name.name).copied().filter(|_| is_of_another_call);
        let call = latest.unwrap_or_else(|| self.module(name, &entry.name));
        self.trace.spell_record(call, section, &entry.name);
        if section != Section::Call {
            self.begin_backward(Some(call));
        }
        let result = if section == Section::Backward { Role::GradInput } else { Role::Output };
        self.add_values(call, entry, |role| match role {
            Role::Output => Some(result),
            role => role.is_result().then_some(role),
        });
    }

    /// The module's call. If it has not begun, it begins now, after the modules around it.
    fn module(&mut self, name: CallName<'a>, entry_name: &'a str) -> CallIx {
        let mut unbegun = Vec::new();
        let mut parent = None;
        let mut next = Some((name, entry_name));
        while let Some((name, entry_name)) = next {
            parent = self.calls.get(&name).copied();
            if parent.is_some() {
                break;
            }
            if unbegun.len() == MAX_DEPTH || unbegun.iter().any(|&(inner, _)| inner == name) {
                self.trace.add_damage("construct.json is corrupt: modules hold each other, or are nested too deep");
                break;
            }
            unbegun.push((name, entry_name));
            next = self.parents.module_of(entry_name);
        }
        for (name, entry_name) in unbegun.into_iter().rev() {
            parent = Some(self.begin_module(name, entry_name, parent));
        }
        parent.expect("the module had begun, or has now")
    }

    fn begin_module(&mut self, name: CallName<'a>, entry_name: &str, parent: Option<CallIx>) -> CallIx {
        let [forward, backward] =
            [Section::Call, Section::Backward].map(|part| self.entries.get(&(name, part)).copied());
        let mut call = self.new_call(name, forward.map_or(entry_name, |entry| &entry.name), parent);
        call.selected = forward.or(backward).is_some();
        call.recomputed |= self.latest.contains_key(name.name) && stacks::is_within_backward(&call.stack);
        let call = self.trace.add_call(call);
        self.calls.insert(name, call);
        self.latest.insert(name.name, call);
        self.backwards.extend(backward.map(|entry| (call, entry)));
        if let Some(entry) = forward {
            self.add_values(call, entry, |role| (!role.is_result()).then_some(role));
        }
        call
    }

    /// Gives a module, and first the modules around it, the gradients of their outputs.
    fn begin_backward(&mut self, module: Option<CallIx>) {
        let lineage = module.into_iter().flat_map(|module| self.trace.lineage(module));
        let unbegun: Vec<_> = lineage.take_while(|&call| self.begun_backwards.insert(call)).collect();
        for call in unbegun.into_iter().rev() {
            if let Some(entry) = self.backwards.remove(&call) {
                self.trace.spell_record(call, Section::Backward, &entry.name);
                self.add_values(call, entry, |role| (role == Role::Input).then_some(Role::GradOutput));
            }
        }
    }

    fn add_operator(&mut self, name: CallName<'a>, section: Section, entry: &'a Entry) {
        let is_backward = section == Section::Backward;
        let origin = self.calls.get(&name).copied().filter(|_| is_backward);
        // construct.json often puts a backward operator in the wrong module, and its forward never.
        let parent = match origin {
            Some(origin) => self.trace[origin].parent,
            None => self.parents.module_of(&entry.name).map(|(module, entry_name)| self.module(module, entry_name)),
        };
        let mut call = self.new_call(name, &entry.name, parent);
        if is_backward {
            self.begin_backward(parent);
            (call.phase, call.origin, call.recomputed) = (Phase::Backward, origin, false);
            call.stack = origin.map_or(call.stack, |origin| self.trace[origin].stack.clone());
        } else if self.parents.is_in_optimizer(&entry.name) || stacks::is_within_optimizer(&call.stack) {
            call.phase = Phase::Optimizer;
        } else if stacks::is_in_a_custom_backward(&call.stack) {
            call.phase = Phase::Backward;
        }
        let call = self.trace.add_call(call);
        if !is_backward {
            self.calls.insert(name, call);
        }
        self.trace.spell_record(call, Section::Call, &entry.name);
        self.add_values(call, entry, Some);
    }

    fn add_saved(&mut self, name: CallName<'a>, entry: &Entry) {
        let forward = name.name.strip_suffix("_grad").and_then(|stem| self.calls.get(&CallName { name: stem, ..name }));
        let (call, role) = match forward {
            Some(&call) => (call, Role::GradOutput),
            None => (self.trace.add_call(self.new_call(name, &entry.name, None)), Role::Output),
        };
        if role == Role::Output {
            self.calls.insert(name, call);
        }
        for leaf in &entry.leaves {
            self.trace.add_value(Value { call, role, slot: leaf.slot.clone(), datum: leaf.datum.clone() });
            // Our slots begin with the position of the saved value, which is always 0.
            self.trace.spell_last_value(&format!("{}{}", entry.name, &leaf.slot[1..]));
        }
    }

    fn new_call(&self, name: CallName, entry_name: &str, parent: Option<CallIx>) -> Call {
        // Chains of parents that were each begun in turn are not bounded by the search for them.
        let parent = parent.filter(|&parent| self.trace.lineage(parent).nth(MAX_DEPTH - 2).is_none());
        Call {
            kind: name.kind,
            name: name.name.into(),
            class: name.class.into(),
            ordinal: name.ordinal,
            parent,
            stack: self.stacks.get(entry_name).cloned().unwrap_or_default(),
            recomputed: parent.is_some_and(|parent| self.trace[parent].recomputed),
            selected: true,
            outcome: Some(Outcome::Returned),
            ..Call::default()
        }
    }

    /// Adds the leaves to which `role_of` gives a role.
    fn add_values(&mut self, call: CallIx, entry: &Entry, role_of: impl Fn(Role) -> Option<Role>) {
        for leaf in &entry.leaves {
            let Some(role) = role_of(leaf.role) else { continue };
            self.trace.add_value(Value { call, role, slot: leaf.slot.clone(), datum: leaf.datum.clone() });
            // msprobe names a row after its file, which says `kwargs` for a keyword.
            let stem = leaf.file.as_deref().and_then(|file| Some(file.rsplit_once('.')?.0));
            if let Some(stem) = stem.filter(|stem| stem.starts_with(&*entry.name)) {
                self.trace.spell_last_value(stem);
            }
        }
    }
}
