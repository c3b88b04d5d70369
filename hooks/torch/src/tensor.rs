//! Asking a tensor where its numbers are.

use std::sync::atomic::{AtomicU64, Ordering};

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyType};
use tensortap_capture::wire::RawTensor;
use tensortap_format::{DType, Shape};

/// What is looked up in torch once.
pub struct Torch {
    pub tensor: Py<PyType>,
    parameter: Py<PyType>,
    dtypes: Vec<(Py<PyAny>, DType)>,
}

impl Torch {
    pub fn import(py: Python) -> PyResult<Self> {
        let torch = py.import("torch")?;
        let known =
            DType::ALL.into_iter().filter_map(|dtype| Some((torch.getattr(dtype.name()).ok()?.unbind(), dtype)));
        Ok(Self {
            tensor: torch.getattr("Tensor")?.extract()?,
            parameter: torch.getattr("nn")?.getattr("Parameter")?.extract()?,
            dtypes: known.collect(),
        })
    }

    /// Whether it is a tensor of no subclass that could keep its numbers elsewhere.
    pub fn is_plain(&self, value: &Bound<PyAny>) -> bool {
        let kind = value.get_type_ptr().cast();
        kind == self.tensor.as_ptr() || kind == self.parameter.as_ptr()
    }

    pub fn dtype(&self, dtype: &Bound<PyAny>) -> Option<DType> {
        self.dtypes.iter().find(|(known, _)| known.is(dtype)).map(|&(_, dtype)| dtype)
    }

    /// The dtype of a plain tensor whose memory can be read as it is.
    pub fn direct_dtype(&self, tensor: &Bound<PyAny>) -> PyResult<Option<DType>> {
        let py = tensor.py();
        // A complex tensor may be a lazy conjugate.
        let dtype = self.dtype(&tensor.getattr(intern!(py, "dtype"))?).filter(|dtype| !dtype.is_complex());
        let is_direct = tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && !tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?;
        Ok(dtype.filter(|_| is_direct))
    }
}

/// Also returns the storage, which keeps the memory alive. It fails for a tensor that is not strided.
pub fn locate<'py>(tensor: &Bound<'py, PyAny>, dtype: DType) -> PyResult<(RawTensor, Bound<'py, PyAny>)> {
    let py = tensor.py();
    let storage = tensor.call_method0(intern!(py, "untyped_storage"))?;
    let strides = tensor.call_method0(intern!(py, "stride"))?;
    let raw = RawTensor {
        allocation_start: storage.call_method0(intern!(py, "data_ptr"))?.extract()?,
        allocation_bytes: storage.call_method0(intern!(py, "nbytes"))?.extract()?,
        offset: tensor.call_method0(intern!(py, "storage_offset"))?.extract()?,
        dtype,
        shape: shape_of(tensor)?,
        strides: strides
            .cast::<PyTuple>()?
            .iter_borrowed()
            .map(|stride| stride.extract::<i64>())
            .collect::<PyResult<_>>()?,
    };
    Ok((raw, storage))
}

pub fn shape_of(tensor: &Bound<PyAny>) -> PyResult<Shape> {
    let shape = tensor.getattr(intern!(tensor.py(), "shape"))?;
    shape.cast::<PyTuple>()?.iter_borrowed().map(|length| length.extract::<u64>()).collect()
}

/// Names an allocation. Its address would not do, since addresses are reused. Torch keeps a storage's
/// Python object, and so the number on it, for as long as the memory.
pub fn storage_number(storage: &Bound<PyAny>) -> PyResult<u64> {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let (py, key) = (storage.py(), intern!(storage.py(), "_tensortap"));
    let attributes = storage.getattr(intern!(py, "__dict__"))?.cast_into::<PyDict>()?;
    if let Some(number) = attributes.get_item(key)? {
        return number.extract();
    }
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    attributes.set_item(key, number)?;
    Ok(number)
}

pub fn requires_grad(tensor: &Bound<PyAny>) -> PyResult<bool> {
    tensor.getattr(intern!(tensor.py(), "requires_grad"))?.is_truthy()
}
