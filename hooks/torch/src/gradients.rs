//! Recording a call's gradients with hooks on the autograd nodes that it made.
//!
//! No node is added to the graph, so gradients are summed in the same order as without capture, and
//! in-place modules work.
//!
//! Hooks never hold a node, which would be a cycle that nothing collects. No lock is held while Python
//! runs, since torch lets other threads in.

mod inputs;
mod outputs;
mod saved;

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyString;
use tensortap_capture::CallHandle;
use tensortap_format::entry::{Role, TextId};

use crate::graph::{Arrival, Inner, Region};
use crate::tap::Tap;
use crate::values::{Batch, Slot};
pub use inputs::{EdgeListeners, Share, flush};
pub use outputs::OutputListeners;
pub use saved::watch_tensor;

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
        let listeners = inner.map_or_else(
            || outputs::hook(tap, tensor, arrival, region.first),
            |(_, listeners)| Ok(listeners.clone()),
        )?;
        listeners.lock().push((call, *slot));
        hooked.push((port, listeners));
    }
    if call.wants(Role::GradInput) {
        inputs::watch(tap, call, region, &walk.exits)?;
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

/// `shape` is that of a view whose gradient came in its base's. `layout` replaces the tensor's own note.
fn record(
    tap: &Tap,
    call: CallHandle,
    role: Role,
    slot: TextId,
    mut grad: Bound<PyAny>,
    shape: Option<&Py<PyAny>>,
    layout: TextId,
) -> PyResult<()> {
    if grad.is_none() {
        return Ok(());
    }
    if let Some(shape) = shape {
        grad = tap.uncommon(grad.py()).call_method1("reshaped", (grad, shape))?;
    }
    let mut batch = Batch::new(tap, call, role);
    batch.add_tensor(slot, &grad, layout)?;
    batch.send(None)
}
