//! Finding the part of the autograd graph that one call made, and the edges that lead out of it.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tensortap_format::entry::TextId;

use crate::gradients::{EdgeListeners, OutputListeners};
use crate::tap::Tap;

/// The sequence number of every node that accumulates into a leaf.
pub const LEAF: u64 = u64::MAX;

/// A node, by the address of its Python object, and one of its arguments or results. The address is the
/// node's own for as long as that object is held.
pub type Port = (usize, u32);

/// Where a tensor's gradient arrives.
pub struct Arrival<'py> {
    pub node: Bound<'py, PyAny>,
    pub argument: u32,
}

impl<'py> Arrival<'py> {
    /// `None` for a leaf.
    pub fn of(tensor: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        let node = tensor.getattr(intern!(tensor.py(), "grad_fn"))?;
        if node.is_none() {
            return Ok(None);
        }
        Ok(Some(Self { node, argument: tensor.getattr(intern!(tensor.py(), "output_nr"))?.extract()? }))
    }

    /// That of the tensor which this one merely reshapes, if it does.
    pub fn of_base(tap: &Tap, view: &Bound<'py, PyAny>) -> PyResult<Option<Self>> {
        let base = view.getattr(intern!(view.py(), "_base"))?;
        let is_reshape = !base.is_none()
            && tap.uncommon(view.py()).call_method1(intern!(view.py(), "is_reshape"), (view, &base))?.is_truthy()?;
        if is_reshape { Self::of(&base) } else { Ok(None) }
    }

    pub fn port(&self) -> Port {
        (self.node.as_ptr() as usize, self.argument)
    }

    pub fn sequence(&self) -> PyResult<u64> {
        self.node.call_method0(intern!(self.node.py(), "_sequence_nr"))?.extract()
    }
}

pub struct Edge {
    pub source: Py<PyAny>,
    pub result: u32,
    pub target: Py<PyAny>,
    pub port: Port,
    pub sequence: u64,
    pub listeners: EdgeListeners,
}

/// What an inner call leaves for the call around it.
pub struct Inner {
    pub exits: Vec<Arc<Edge>>,
    pub outputs: Vec<(Port, OutputListeners)>,
}

/// An input that is a view. Changing it in place moves its gradient to its base's port.
pub struct View {
    pub slot: TextId,
    pub tensor: Py<PyAny>,
    pub version: u64,
    pub base: Port,
}

/// One call's part of the graph. It is made as the call begins, since an in-place call moves its inputs.
#[pyclass]
#[derive(Default)]
pub struct Region {
    /// The sequence number of the first node that the call can make.
    pub first: u64,
    pub inputs: Vec<(Port, TextId)>,
    /// By the tensor's address, since a leaf's node may not exist yet.
    pub leaves: Vec<(usize, TextId)>,
    pub views: Vec<View>,
    /// Whether this call or one around it has a leaf as an input.
    needs_leaves: bool,
    /// By the address of each node that an inner call returned.
    pub inner: HashMap<usize, Arc<Inner>>,
    pub held: Vec<Py<PyAny>>,
}

pub struct Walk {
    pub exits: Vec<Arc<Edge>>,
    /// The ports that edges within the call lead to.
    pub inside: HashSet<Port>,
    /// The names of the call's own nodes whose gradient can jump.
    pub kinks: Vec<String>,
}

impl Region {
    pub fn new(tap: &Tap, py: Python, inputs: Vec<(TextId, Bound<PyAny>)>, outer: Option<&Self>) -> PyResult<Self> {
        let mut region = Self::default();
        for (slot, tensor) in inputs {
            let Some(arrival) = Arrival::of(&tensor)? else {
                region.leaves.push((tensor.as_ptr() as usize, slot));
                continue;
            };
            region.inputs.push((arrival.port(), slot));
            region.held.push(arrival.node.unbind());
            if let Some(base) = Arrival::of_base(tap, &tensor)? {
                region.views.push(View {
                    slot,
                    version: version(&tensor)?,
                    tensor: tensor.unbind(),
                    base: base.port(),
                });
                region.held.push(base.node.unbind());
            }
        }
        region.needs_leaves = !region.leaves.is_empty() || outer.is_some_and(|outer| outer.needs_leaves);
        region.first = tap.next_sequence.call0(py)?.extract(py)?;
        Ok(region)
    }

    /// From the outputs' nodes back to the inputs. An inner call's part is crossed in one stride, so each
    /// node is opened once however deep it is nested.
    pub fn walk<'py>(&self, tap: &Tap, mut nodes: Vec<Bound<'py, PyAny>>) -> PyResult<Walk> {
        let mut walk = Walk { exits: Vec::new(), inside: HashSet::default(), kinks: Vec::new() };
        let (mut seen, mut exit_sources) = (HashSet::<usize>::default(), HashSet::<Port>::default());
        // Each thread counts its own nodes, so an input made on another is known only by its port.
        let is_outside = |port: Port, sequence| {
            sequence < self.first || sequence == LEAF || self.inputs.iter().any(|input| input.0 == port)
        };
        // Nodes stay in the list, which keeps their addresses their own.
        let mut next = 0;
        while let Some(node) = nodes.get(next).cloned() {
            let (py, address) = (node.py(), node.as_ptr() as usize);
            next += 1;
            if !seen.insert(address) {
                continue;
            }
            let mut leave_by = |edge: Arc<Edge>| {
                if exit_sources.insert((edge.source.as_ptr() as usize, edge.result)) {
                    walk.exits.push(edge);
                }
            };
            if let Some(inner) = self.inner.get(&address) {
                for edge in &inner.exits {
                    if is_outside(edge.port, edge.sequence) {
                        leave_by(edge.clone());
                    } else {
                        walk.inside.insert(edge.port);
                        nodes.push(edge.target.bind(py).clone());
                    }
                }
                continue;
            }
            walk.kinks.extend(tap.kink(&node)?);
            for (result, pair) in (0..).zip(node.getattr(intern!(py, "next_functions"))?.cast::<PyTuple>()?) {
                let (target, argument): (Bound<PyAny>, u32) = pair.extract()?;
                if target.is_none() {
                    continue;
                }
                let arrival = Arrival { node: target, argument };
                let (port, sequence) = (arrival.port(), arrival.sequence()?);
                if !is_outside(port, sequence) {
                    walk.inside.insert(port);
                    nodes.push(arrival.node);
                } else if sequence != LEAF || self.needs_leaves {
                    let (source, target) = (node.clone().unbind(), arrival.node.unbind());
                    leave_by(Arc::new(Edge {
                        source,
                        result,
                        target,
                        port,
                        sequence,
                        listeners: EdgeListeners::default(),
                    }));
                }
            }
        }
        walk.kinks.sort();
        walk.kinks.dedup();
        Ok(walk)
    }
}

pub fn version(tensor: &Bound<PyAny>) -> PyResult<u64> {
    tensor.getattr(intern!(tensor.py(), "_version"))?.extract()
}
