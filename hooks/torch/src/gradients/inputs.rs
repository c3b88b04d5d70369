//! A call's own share of the gradient of an input.
//!
//! A hook on the input tensor would see the sum over all its readers. So the share is taken from the edges that
//! lead from the call's nodes to that input.

use std::sync::Arc;

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use tensortap_capture::CallHandle;
use tensortap_format::entry::{Role, TextId};

use super::record;
use crate::graph::{Edge, LEAF, Region, version};
use crate::tap::Tap;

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

pub fn watch(tap: &Bound<Tap>, call: CallHandle, region: &Region, exits: &[Arc<Edge>]) -> PyResult<()> {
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
    let parts: Vec<_> = parts.into_iter().map(|part| part.into_bound(py)).filter(|part| !part.is_none()).collect();
    let (total, layout) = match (&parts[..], plain_sum(tap, &parts)?) {
        ([], _) => return Ok(()),
        (_, Some(total)) => (total, TextId(0)),
        ([only], None) => (only.clone(), TextId(0)),
        (_, None) => {
            let sum: Option<(Bound<PyAny>, String)> =
                tap.uncommon(py).call_method1("local_sum", (&parts,))?.extract()?;
            let Some((total, layout)) = sum else {
                return tap.note(
                    py,
                    "add_unseen",
                    "input gradients that are sums of tensors laid out in different ways",
                );
            };
            (total, tap.session.intern(&layout))
        }
    };
    record(tap, share.call, Role::GradInput, share.slot, total, share.shape.as_ref(), layout)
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
