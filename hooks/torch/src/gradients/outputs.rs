//! The gradient of a call's output, read as it arrives at the output's node.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use tensortap_capture::CallHandle;
use tensortap_format::entry::{Role, TextId};

use super::{flush, record};
use crate::graph::Arrival;
use crate::tap::Tap;

/// The calls that return one tensor, from the innermost out, each with its slot for it.
pub type OutputListeners = Arc<Mutex<Vec<(CallHandle, TextId)>>>;

pub fn hook(tap: &Bound<Tap>, tensor: &Bound<PyAny>, arrival: &Arrival, first: u64) -> PyResult<OutputListeners> {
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
            listeners
                .into_iter()
                .rev()
                .try_for_each(|(call, slot)| record(tap, call, Role::GradOutput, slot, grad.clone(), shape, TextId(0)))
        })
    }
}
