//! Recording a call's gradients with hooks on the autograd nodes that it made.
//!
//! No node is added to the graph, so gradients are summed in the same order as without capture, and
//! in-place modules work. A hook on an input tensor would see the sum over all its readers. So the call's
//! own share is taken from the edges that lead from its nodes to that input.
//!
//! Hooks never hold a node, which would be a cycle that nothing collects. No lock is held while Python
//! runs, since torch lets other threads in.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;
use tensortap_capture::CallHandle;
use tensortap_format::entry::{Role, TextId};

use crate::graph::{Arrival, Edge, Inner, LEAF, Region, version};
use crate::tap::Tap;
use crate::values::{Batch, Slot};

/// The calls that return one tensor, from the innermost out, each with its slot for it.
pub type OutputListeners = Arc<Mutex<Vec<(CallHandle, TextId)>>>;
pub type EdgeListeners = Arc<Mutex<Vec<Arc<Share>>>>;

/// One input's gradient, summed over the edges by which it leaves a call.
pub struct Share {
    call: CallHandle,
    slot: TextId,
    /// That of the call's [`Region`].
    first: u64,
    edges: usize,
    /// The input's, if the gradient comes in its base's.
    shape: Option<Py<PyAny>>,
    parts: Mutex<Vec<Py<PyAny>>>,
}

/// Hooks the nodes of a call that has just returned.
pub fn watch(
    tap: &Bound<Tap>,
    call: CallHandle,
    region: &Region,
    outer: Option<&mut Region>,
    outputs: Vec<(TextId, Bound<PyAny>)>,
) -> PyResult<()> {
    let mut made: Vec<(Arrival, TextId, Bound<PyAny>)> = Vec::new();
    for (slot, tensor) in outputs {
        // An output that is just an input has other readers, and its gradient is not this call's.
        if let Some(arrival) = Arrival::of(&tensor)?
            && arrival.sequence()? >= region.first
            && made.iter().all(|(known, ..)| known.port() != arrival.port())
        {
            made.push((arrival, slot, tensor));
        }
    }
    let walk = region.walk(tap.get(), made.iter().map(|(arrival, ..)| arrival.node.clone()).collect())?;
    if !walk.kinks.is_empty() {
        let mut batch = Batch::new(tap.get(), call, Role::Attribute);
        batch.add(Slot::Name("kinks"), &PyString::new(tap.py(), &walk.kinks.join(" ")))?;
        batch.send(None)?;
    }
    let mut hooked = Vec::new();
    // If the call reads its own output, that gradient is partly the call's own work.
    for (arrival, slot, tensor) in
        made.iter().filter(|(arrival, ..)| call.wants(Role::GradOutput) && !walk.inside.contains(&arrival.port()))
    {
        let port = arrival.port();
        let inner = region.inner.get(&port.0).and_then(|inner| inner.outputs.iter().find(|(known, _)| *known == port));
        let listeners = inner
            .map_or_else(|| hook_output(tap, tensor, arrival, region.first), |(_, listeners)| Ok(listeners.clone()))?;
        listeners.lock().push((call, *slot));
        hooked.push((port, listeners));
    }
    if call.wants(Role::GradInput) {
        watch_inputs(tap, call, region, &walk.exits)?;
    }
    if let Some(outer) = outer {
        let inner = Arc::new(Inner { exits: walk.exits, outputs: hooked });
        for (arrival, ..) in made {
            outer.inner.insert(arrival.port().0, inner.clone());
            outer.held.push(arrival.node.unbind());
        }
    }
    Ok(())
}

fn hook_output(tap: &Bound<Tap>, tensor: &Bound<PyAny>, arrival: &Arrival, first: u64) -> PyResult<OutputListeners> {
    let (py, listeners) = (tap.py(), OutputListeners::default());
    let register = |arrival: &Arrival, route| {
        let (tap, listeners) = (tap.clone().unbind(), listeners.clone());
        let hook = OutputHook { tap, listeners, argument: arrival.argument, sequence: arrival.sequence()?, route };
        arrival.node.call_method1(intern!(py, "register_prehook"), (hook,)).map(drop)
    };
    match Arrival::of_base(tap.get(), tensor)? {
        Some(base) if base.sequence()? >= first => {
            let passed = Arc::new(AtomicBool::new(false));
            register(arrival, Route::View(passed.clone()))?;
            register(&base, Route::Base(passed, tensor.getattr(intern!(py, "shape"))?.unbind()))?
        }
        _ => register(arrival, Route::Only)?,
    };
    Ok(listeners)
}

fn watch_inputs(tap: &Bound<Tap>, call: CallHandle, region: &Region, exits: &[Arc<Edge>]) -> PyResult<()> {
    let py = tap.py();
    let mut moved = Vec::new();
    for view in &region.views {
        if version(view.tensor.bind(py))? != view.version {
            moved.push(view);
        }
    }
    let mut by_slot: Vec<(TextId, Vec<&Edge>)> = Vec::new();
    for edge in exits {
        let slot = if edge.sequence == LEAF && !region.leaves.is_empty() {
            let leaf = edge.target.bind(py).getattr_opt(intern!(py, "variable"))?.map(|leaf| leaf.as_ptr() as usize);
            region.leaves.iter().find(|(address, _)| Some(*address) == leaf).map(|&(_, slot)| slot)
        } else {
            let ports = region.inputs.iter().copied().chain(moved.iter().map(|view| (view.base, view.slot)));
            ports.into_iter().find(|&(port, _)| port == edge.port).map(|(_, slot)| slot)
        };
        match (slot, by_slot.iter_mut().find(|(known, _)| Some(*known) == slot)) {
            (_, Some((_, edges))) => edges.push(edge),
            (Some(slot), None) => by_slot.push((slot, vec![edge])),
            (None, None) => {}
        }
    }
    for (slot, edges) in by_slot {
        let shape = moved
            .iter()
            .find(|view| view.slot == slot)
            .map(|view| view.tensor.getattr(py, intern!(py, "shape")))
            .transpose()?;
        let share =
            Arc::new(Share { call, slot, first: region.first, edges: edges.len(), shape, parts: Mutex::default() });
        for edge in edges {
            if edge.listeners.lock().is_empty() {
                let hook =
                    EdgeHook { tap: tap.clone().unbind(), listeners: edge.listeners.clone(), result: edge.result };
                edge.source.call_method1(py, intern!(py, "register_hook"), (hook,))?;
            }
            edge.listeners.lock().push(share.clone());
        }
    }
    Ok(())
}

/// If a view is later changed in place, its node drops out of the graph and the gradient goes straight
/// to its base. Otherwise both run, the view's first, and it sets the flag.
enum Route {
    Only,
    View(Arc<AtomicBool>),
    Base(Arc<AtomicBool>, Py<PyAny>),
}

#[pyclass(frozen)]
struct OutputHook {
    tap: Py<Tap>,
    listeners: OutputListeners,
    argument: u32,
    sequence: u64,
    route: Route,
}

#[pymethods]
impl OutputHook {
    fn __call__(&self, grads: &Bound<PyAny>) -> PyResult<()> {
        let (py, tap) = (grads.py(), self.tap.get());
        let shape = match &self.route {
            Route::Only => None,
            Route::View(passed) => {
                passed.store(true, Ordering::Relaxed);
                None
            }
            Route::Base(passed, _) if passed.swap(false, Ordering::Relaxed) => return Ok(()),
            Route::Base(_, shape) => Some(shape),
        };
        tap.while_active(py, || {
            flush(tap, py, Some(self.sequence))?;
            let grad = grads.get_item(self.argument)?;
            let listeners = self.listeners.lock().clone();
            listeners.into_iter().rev().try_for_each(|(call, slot)| {
                record(tap, call, Role::GradOutput, slot, std::slice::from_ref(&grad), shape)
            })
        })
    }
}

#[pyclass(frozen)]
struct EdgeHook {
    tap: Py<Tap>,
    listeners: EdgeListeners,
    result: u32,
}

#[pymethods]
impl EdgeHook {
    fn __call__(&self, results: &Bound<PyAny>, _arguments: &Bound<PyAny>) -> PyResult<()> {
        let (py, tap) = (results.py(), self.tap.get());
        tap.while_active(py, || {
            let (grad, shares) = (results.get_item(self.result)?, self.listeners.lock().clone());
            for share in shares {
                let arrived = {
                    let mut parts = share.parts.lock();
                    parts.push(grad.clone().unbind());
                    parts.len()
                };
                if arrived >= share.edges {
                    complete(tap, py, &share)?;
                } else if arrived == 1 {
                    tap.incomplete.lock().push(share);
                } else {
                    share.merge_parts(tap, py)?;
                }
            }
            Ok(())
        })
    }
}

/// It records even while the tap is not active, as a saved value needs no start.
#[pyclass(frozen)]
struct TensorHook {
    tap: Py<Tap>,
    call: CallHandle,
    slot: TextId,
    /// A weight outlives the step, so the hook takes itself off.
    handle: Mutex<Option<Py<PyAny>>>,
}

pub fn watch_tensor(tap: &Bound<Tap>, call: CallHandle, slot: TextId, tensor: &Bound<PyAny>) -> PyResult<()> {
    let hook = Bound::new(tap.py(), TensorHook { tap: tap.clone().unbind(), call, slot, handle: Mutex::default() })?;
    let handle = tensor.call_method1("register_hook", (&hook,))?;
    *hook.get().handle.lock() = Some(handle.unbind());
    Ok(())
}

#[pymethods]
impl TensorHook {
    fn __call__(&self, grad: &Bound<PyAny>) -> PyResult<()> {
        let (py, tap, handle) = (grad.py(), self.tap.get(), self.handle.lock().take());
        tap.guard(py, || {
            handle.map(|handle| handle.call_method0(py, "remove")).transpose()?;
            record(tap, self.call, Role::GradOutput, self.slot, std::slice::from_ref(grad), None)
        })
    }
}

impl Share {
    /// Keeps one tensor alive and not one for each edge. `None` stands in for the parts that were added up.
    fn merge_parts(&self, tap: &Tap, py: Python) -> PyResult<()> {
        let parts: Vec<_> = self.parts.lock().iter().map(|part| part.bind(py).clone()).collect();
        if let Some(total) = plain_sum(tap, &parts)? {
            let merged: Vec<_> = [total.unbind()].into_iter().chain((1..parts.len()).map(|_| py.None())).collect();
            let replaced: Vec<_> = self.parts.lock().splice(..parts.len(), merged).collect();
            drop(replaced);
        }
        Ok(())
    }
}

/// Records the shares of calls that backward has passed, though some of their edges never fired.
pub fn flush(tap: &Tap, py: Python, reached: Option<u64>) -> PyResult<()> {
    let passed: Vec<_> = tap.incomplete.lock().iter().filter(|share| Some(share.first) > reached).cloned().collect();
    passed.iter().try_for_each(|share| complete(tap, py, share))
}

fn complete(tap: &Tap, py: Python, share: &Arc<Share>) -> PyResult<()> {
    tap.incomplete.lock().retain(|other| !Arc::ptr_eq(other, share));
    let parts = std::mem::take(&mut *share.parts.lock());
    let parts: Vec<_> = parts.into_iter().map(|part| part.into_bound(py)).collect();
    record(tap, share.call, Role::GradInput, share.slot, &parts, share.shape.as_ref())
}

/// `None` if there is no part, or one is not a plain tensor.
fn plain_sum<'py>(tap: &Tap, parts: &[Bound<'py, PyAny>]) -> PyResult<Option<Bound<'py, PyAny>>> {
    let parts = parts.iter().filter(|part| !part.is_none());
    if !parts.clone().all(|part| tap.torch.is_plain(part)) {
        return Ok(None);
    }
    let add = |total: PyResult<Bound<'py, PyAny>>, part: PyResult<Bound<'py, PyAny>>| {
        let total = total?;
        tap.uncommon(total.py()).call_method1(intern!(total.py(), "added"), (total, part?))
    };
    parts.cloned().map(Ok).reduce(add).transpose()
}

fn record(
    tap: &Tap,
    call: CallHandle,
    role: Role,
    slot: TextId,
    parts: &[Bound<PyAny>],
    shape: Option<&Py<PyAny>>,
) -> PyResult<()> {
    let present: Vec<_> = parts.iter().filter(|part| !part.is_none()).collect();
    let (mut grad, layout) = match (&present[..], plain_sum(tap, parts)?) {
        ([], _) => return Ok(()),
        (_, Some(total)) => (total, TextId(0)),
        (&[only], None) => (only.clone(), TextId(0)),
        ([first, ..], None) => {
            let sum: Option<(Bound<PyAny>, String)> =
                tap.uncommon(first.py()).call_method1("local_sum", (&present,))?.extract()?;
            let Some((total, layout)) = sum else {
                return tap.note(
                    first.py(),
                    "add_unseen",
                    "input gradients that are sums of tensors laid out in different ways",
                );
            };
            (total, tap.session.intern(&layout))
        }
    };
    if let Some(shape) = shape {
        grad = tap.uncommon(grad.py()).call_method1("reshaped", (grad, shape))?;
    }
    let mut batch = Batch::new(tap, call, role);
    batch.add_tensor(slot, &grad, layout)?;
    batch.send(None)
}
