//! The whole gradient of a value that the program saved by name.

use parking_lot::Mutex;
use pyo3::prelude::*;
use tensortap_capture::CallHandle;
use tensortap_format::entry::{Role, TextId};

use super::record;
use crate::tap::Tap;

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
            record(tap, self.call, Role::GradOutput, self.slot, grad.clone(), None, TextId(0))
        })
    }
}
