//! What the topology adds to a trace: which tensors are the same memory, and which are weights and caches.

use std::path::Path;

use foldhash::HashMap;
use tensortap_format::DType;
use tensortap_format::entry::{Kind, Role};

use super::models::{Files, Node};
use super::names::{Slot, id_of};
use super::{MODELS, POSITION, QUANTISED};
use crate::Result;
use crate::model::{CallIx, Datum, Trace, Value};

/// The tensors still compare without it, so a topology that cannot be read is only noted.
pub fn apply(trace: &mut Trace, token: &Path) {
    if let Err(error) = try_to_apply(trace, token) {
        trace.unseen.push(format!("the topology ({error})"));
    }
}

fn try_to_apply(trace: &mut Trace, token: &Path) -> Result<()> {
    let files = Files::beside(token, trace.header.pid)?;
    let identify = |&root: &CallIx| Some((root, id_of(&trace[root].name)?, trace[root].class.clone()));
    let roots: Vec<_> = trace.roots.iter().filter_map(identify).collect();
    let placed = files.place(roots.iter().map(|(_, id, class)| (*id, &**class)).collect());
    if !files.models.is_empty() {
        trace.facts.insert(MODELS.into(), files.models.len().to_string());
    }
    if files.models.iter().any(Node::is_quantised) {
        trace.facts.insert(QUANTISED.into(), "int8".into());
    }
    let mut storages = HashMap::default();
    for &(root, id, _) in &roots {
        let (own, in_model) = (files.layer(id)?, placed.get(&id));
        let mut renames = HashMap::default();
        if let Some((own, (node, _))) = own.as_ref().zip(in_model) {
            renames.extend(own.in_tensors.iter().zip(&node.in_tensors));
            renames.extend(own.out_tensors.iter().zip(&node.out_tensors));
        }
        if let Some(node) = own.as_ref().or(in_model.map(|(node, _)| *node)) {
            Namer { trace, renames, storages: &mut storages }.visit(root, node);
        }
        if let Some(&(_, position)) = in_model.filter(|_| trace[root].selected) {
            let datum = Datum::Int(position);
            trace.add_value(Value { call: root, role: Role::Attribute, slot: POSITION.into(), datum });
        }
    }
    Ok(())
}

struct Namer<'a> {
    trace: &'a mut Trace,
    /// From an outermost operation's own names for its tensors to the model's.
    renames: HashMap<&'a String, &'a String>,
    storages: &'a mut HashMap<String, u64>,
}

impl Namer<'_> {
    fn visit(&mut self, call: CallIx, node: &Node) {
        if node.is_quantised() {
            self.trace.calls[call.0 as usize].compute = Some(DType::I8);
        }
        for index in self.trace[call].values.clone() {
            let value = &mut self.trace.values[index.0 as usize];
            let Some(slot) = Slot::of(value) else { continue };
            let names = if slot.is_output { &node.out_tensors } else { &node.in_tensors };
            let Some(name) = names.get(slot.index as usize) else { continue };
            let name = self.renames.get(name).copied().unwrap_or(name);
            match name.rsplit('_').nth(1).filter(|_| !slot.is_output) {
                Some("weight") => value.role = Role::Parameter,
                Some("kCache" | "vCache") => value.role = Role::Buffer,
                _ => {}
            }
            let next = self.storages.len() as u64 + 1;
            if let Datum::Tensor(tensor) = &mut value.datum {
                tensor.storage = *self.storages.entry(name.clone()).or_insert(next);
            }
        }
        for child in self.trace[call].children.clone() {
            match id_of(&self.trace[child].name).and_then(|id| node.nodes.get(id as usize)) {
                _ if self.trace[child].kind == Kind::Operator => self.inherit(child, call),
                Some(inner) => self.visit(child, inner),
                None => {}
            }
        }
    }

    /// The topology has no kernels, but their tensors are mostly those of their operation.
    fn inherit(&mut self, kernel: CallIx, operation: CallIx) {
        for index in self.trace[kernel].values.clone() {
            let own = &self.trace[index];
            let is_same = |other: &&Value| {
                other.role.is_result() == own.role.is_result()
                    && other.content().map(std::ptr::from_ref) == own.content().map(std::ptr::from_ref)
            };
            let mut others = self.trace[operation].values.iter().map(|&other| &self.trace[other]).filter(is_same);
            let found = others.find_map(|other| Some((other.role, other.tensor()?.storage)));
            let own = &mut self.trace.values[index.0 as usize];
            if let (Some(found), Datum::Tensor(tensor)) = (found, &mut own.datum) {
                (own.role, tensor.storage) = found;
            }
        }
    }
}
