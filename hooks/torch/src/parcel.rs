//! The device tensors of one call, on their way to the session. The package's `transfer.py` launches the operations.

use foldhash::HashMap;
use parking_lot::Mutex;
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tensortap_capture::device::parcel::{ALIGNMENT, DeviceTensor, Launched, Order};
use tensortap_capture::device::{PerProcess, Pool};
use tensortap_capture::{CallHandle, wire};
use tensortap_format::acl::AclFormat;
use tensortap_format::entry::{Data, Value};
use tensortap_format::summary::{BUCKETS, reduction};

use crate::tap::Tap;

/// A parcel takes no more tensors once it has this much, so that it seldom needs to be put together from pieces.
const FULL_BYTES: usize = 4 << 20;

/// A pool's memory, and the library's handle for it.
type Pinned = (&'static Py<PyAny>, usize);
/// By the type of device and the size. They last as long as the process, since a late copy may still land in one.
static POOLS: PerProcess<Mutex<HashMap<(String, usize), Pinned>>> = PerProcess::new();

pub struct Parcel<'py> {
    device: Bound<'py, PyAny>,
    values: Vec<u8>,
    /// Each with whether it is reduced and whether it is hashed.
    tensors: Vec<(Bound<'py, PyAny>, bool, bool)>,
    length: usize,
}

impl<'py> Parcel<'py> {
    pub fn new(device: Bound<'py, PyAny>) -> Self {
        Self { device, values: Vec::new(), tensors: Vec::new(), length: 0 }
    }

    pub fn takes(&self, device: &Bound<PyAny>, plan: &DeviceTensor) -> PyResult<bool> {
        Ok(self.length + plan.room() <= FULL_BYTES && self.device.eq(device)?)
    }

    /// `tensor` is given if the value is one.
    pub fn put(&mut self, value: &Value<DeviceTensor>, tensor: Option<Bound<'py, PyAny>>) {
        wire::put_value(value, &mut self.values);
        if let (Data::Tensor(plan, _), Some(tensor)) = (&value.data, tensor) {
            self.length += plan.room();
            let is_hashed = plan.reduction.is_some_and(|reduction| reduction.is_hashed);
            self.tensors.push((tensor, plan.reduction.is_some(), is_hashed));
        }
    }

    /// Returns once all is on the stream. Only an interrupt is an error; other failures are marked in the dump.
    pub fn send(self, tap: &Tap, call: CallHandle) -> PyResult<()> {
        let py = self.device.py();
        let (memory, pool) = pool_for(tap, &self.device)?;
        let transfer = tap.transfer.call_method1(py, intern!(py, "Transfer"), (memory, &self.device, self.tensors))?;
        let mut errors = Vec::new();
        let mut launch = |Order { start, length, mark }| {
            Python::attach(|py| {
                let mut succeeded = |result: PyResult<Py<PyAny>>| result.map_err(|error| errors.push(error)).is_ok();
                // Marked even after a failure, since the room is not free before what was launched has landed.
                Launched {
                    bytes: succeeded(transfer.call_method1(py, intern!(py, "send"), (start, length))),
                    mark: succeeded(transfer.call_method1(py, intern!(py, "mark"), (mark,))),
                }
            })
        };
        // Other threads must run while this one waits for room, as the device may be waiting for them.
        // SAFETY: the pool came from this library, and `transfer.py` writes only where it is told to.
        py.detach(|| unsafe { tap.session.record_from_device(call, &self.values, pool, &mut launch) });
        errors.into_iter().try_for_each(|error| {
            if !error.is_instance_of::<PyException>(py) {
                return Err(error);
            }
            let text = error.to_string();
            let cause = text.lines().next().unwrap_or_default();
            tap.note(py, "add_gap", &format!("an operation that reads a tensor failed on the device: {cause}"))
        })
    }
}

fn pool_for(tap: &Tap, device: &Bound<PyAny>) -> PyResult<Pinned> {
    let (py, pools) = (device.py(), POOLS.get_or_default());
    let key = (device.getattr(intern!(py, "type"))?.extract()?, Pool::size_for(tap.pinned_bytes));
    if let Some(&known) = pools.lock().get(&key) {
        return Ok(known);
    }
    let memory = tap.transfer.call_method1(py, "pinned", (device, key.1))?;
    let address = memory.call_method0(py, "data_ptr")?.extract(py)?;
    // SAFETY: it has that size, and is leaked here.
    let new = || (&*Box::leak(Box::new(memory)), unsafe { tap.session.new_pool(address, tap.pinned_bytes) });
    Ok(*pools.lock().entry(key.clone()).or_insert_with(new))
}

/// What `reduction.py` and `transfer.py` need of the format.
#[pyfunction]
pub fn device_constants(py: Python) -> PyResult<Bound<PyDict>> {
    let constants = PyDict::new(py);
    constants.set_item("alignment", ALIGNMENT)?;
    constants.set_item("buckets", BUCKETS)?;
    constants.set_item("signs", reduction::signs())?;
    constants.set_item("columns", reduction::columns())?;
    constants.set_item("hash_keys", reduction::hash_keys())?;
    constants.set_item("counted_together", reduction::COUNTED_TOGETHER)?;
    constants.set_item("non_finite_codes", reduction::NON_FINITE_CODES)?;
    Ok(constants)
}

#[pyfunction]
pub fn is_plain_npu_format(format: i32) -> bool {
    AclFormat(format).is_plain()
}
