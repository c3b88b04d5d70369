//! Finding the tensors and scalars in Python values, and handing them to the session.
//!
//! The common kinds are known here. The package's `uncommon.py` turns the others into those.

use std::fmt::Write;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use tensortap_capture::CallHandle;
use tensortap_capture::device::parcel::DeviceTensor;
use tensortap_capture::wire::{self, RawTensor};
use tensortap_format::DType;
use tensortap_format::entry::{Data, Outcome, Role, TensorTraits, TextId, Value};

use crate::parcel::Parcel;
use crate::tap::Tap;
use crate::tensor::{locate, requires_grad, shape_of, storage_number};

const MAX_DEPTH: usize = 16;
/// A longer list of numbers is data, and is recorded as a tensor.
const MAX_SPELLED_NUMBERS: usize = 16;
pub const INTERNED_POSITIONS: usize = 32;

#[derive(Clone, Copy)]
pub enum Slot<'a> {
    Position(usize),
    Name(&'a str),
}

impl std::fmt::Display for Slot<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Position(position) => position.fmt(f),
            Self::Name(name) => f.write_str(name),
        }
    }
}

/// Values of one call in one role, on their way to the session.
pub struct Batch<'a, 'py> {
    tap: &'a Tap,
    call: CallHandle,
    role: Role,
    bytes: Vec<u8>,
    /// The storages that `bytes` points into.
    held: Vec<Bound<'py, PyAny>>,
    /// Takes the place of `bytes` from a device tensor on, until a host tensor comes.
    parcel: Option<Parcel<'py>>,
    /// The containers that are being opened, to tell a cycle.
    within: Vec<usize>,
    /// If set, it collects the tensors that require a gradient.
    pub differentiable: Option<Vec<(TextId, Bound<'py, PyAny>)>>,
}

impl<'a, 'py> Batch<'a, 'py> {
    pub fn new(tap: &'a Tap, call: CallHandle, role: Role) -> Self {
        let (bytes, held, within) = Default::default();
        Self { tap, call, role, bytes, held, parcel: None, within, differentiable: None }
    }

    pub fn is_idle(&self) -> bool {
        !self.call.wants(self.role) && self.differentiable.is_none()
    }

    /// Returns once the tensors have been read, or their reading is on the device's stream.
    pub fn send(&mut self, outcome: Option<Outcome>) -> PyResult<()> {
        let sent = self.send_parcel();
        if outcome.is_some() || !self.bytes.is_empty() {
            // SAFETY: `held` keeps each allocation alive. Nothing has resized one since it was described:
            // the batch is sent before any Python code of ours or the program's could run.
            unsafe { self.tap.session.record(self.call, &self.bytes, outcome) };
        }
        self.bytes.clear();
        self.held.clear();
        sent
    }

    fn send_parcel(&mut self) -> PyResult<()> {
        self.parcel.take().map_or(Ok(()), |parcel| parcel.send(self.tap, self.call))
    }

    pub fn add_named(&mut self, named: &Bound<'py, PyDict>, is_left_out: impl Fn(&str) -> bool) -> PyResult<()> {
        // A copy of the items, since the program's other threads may change the dictionary.
        for (key, value) in named.iter().collect::<Vec<_>>() {
            let name = key.cast::<PyString>()?.to_string_lossy();
            if !is_left_out(&name) {
                self.add(Slot::Name(&name), &value)?;
            }
        }
        Ok(())
    }

    /// A tuple is several results, and anything else is one.
    pub fn add_results(&mut self, result: &Bound<'py, PyAny>) -> PyResult<()> {
        match result.cast_exact::<PyTuple>() {
            Ok(results) => {
                results.iter().enumerate().try_for_each(|(position, value)| self.add(Slot::Position(position), &value))
            }
            Err(_) => self.add(Slot::Position(0), result),
        }
    }

    pub fn add(&mut self, slot: Slot, value: &Bound<'py, PyAny>) -> PyResult<()> {
        if self.is_idle() || value.is_none() {
            return Ok(());
        }
        let tap = self.tap;
        let data = if tap.torch.is_plain(value) {
            return self.add_tensor(self.intern(slot), value, TextId(0));
        } else if let Ok(flag) = value.cast_exact::<PyBool>() {
            Data::Bool(flag.is_true())
        } else if value.is_exact_instance_of::<PyInt>() {
            value.extract().map_or_else(|_| Data::Text(tap.session.intern(&value.to_string())), Data::Int)
        } else if let Ok(number) = value.cast_exact::<PyFloat>() {
            Data::Float(number.value())
        } else if let Ok(text) = value.cast::<PyString>() {
            Data::Text(tap.session.intern(&text.to_string_lossy()))
        } else if let Some(dtype) = tap.torch.dtype(value) {
            Data::Text(tap.session.intern(&format!("torch.{dtype}")))
        } else if value.get_type().is_subclass(tap.torch.tensor.bind(value.py()))? {
            return self.add_tensor(self.intern(slot), value, TextId(0));
        } else {
            return self.add_container(slot, value);
        };
        self.put(self.intern(slot), data);
        Ok(())
    }

    /// `layout` replaces the tensor's own note.
    pub fn add_tensor(&mut self, slot: TextId, tensor: &Bound<'py, PyAny>, layout: TextId) -> PyResult<()> {
        let (tap, requires_grad) = (self.tap, requires_grad(tensor)?);
        if let Some(differentiable) = self.differentiable.as_mut().filter(|_| requires_grad) {
            differentiable.push((slot, tensor.clone()));
        }
        if !self.call.wants(self.role) {
            return Ok(());
        }
        let dtype =
            if tap.torch.is_plain(tensor) && !tap.is_cpu_a_device { tap.torch.direct_dtype(tensor)? } else { None };
        if dtype.is_some() {
            self.send_parcel()?;
        }
        if let Some(Ok((raw, storage))) = dtype.map(|dtype| locate(tensor, dtype)) {
            let traits = TensorTraits { storage: storage_number(&storage)?, requires_grad, layout };
            self.held.push(storage);
            self.put(slot, Data::Tensor(raw, traits));
            return Ok(());
        }
        if !self.bytes.is_empty() {
            self.send(None)?;
        }
        let py = tensor.py();
        let (dense, note, original): (Option<Bound<PyAny>>, String, Option<Bound<PyAny>>) =
            tap.uncommon(py).call_method1(intern!(py, "dense"), (tensor, &tap.session.owner))?.extract()?;
        let note = tap.session.intern(&note);
        let dtype = dense.as_ref().map(|dense| dense.getattr(intern!(py, "dtype"))).transpose()?;
        let Some((dense, dtype)) = dense.zip(dtype.and_then(|dtype| tap.torch.dtype(&dtype))) else {
            self.put(slot, Data::Unreadable(note));
            return Ok(());
        };
        let storage = original.as_ref().map_or(Ok(0), storage_number)?;
        let traits = TensorTraits { storage, requires_grad, layout: if layout == TextId(0) { note } else { layout } };
        if tap.is_cpu_a_device || !dense.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            let own_storage = dense.call_method0(intern!(py, "untyped_storage"))?;
            self.add_to_parcel(slot, dense, dtype, traits)?;
            if original.is_some_and(|original| original.is(own_storage)) {
                return Ok(());
            }
        } else {
            self.send_parcel()?;
            let (raw, held) = locate(&dense, dtype)?;
            self.held.push(held);
            self.put(slot, Data::Tensor(raw, traits));
        }
        // At once, so that only one copy is alive at a time.
        self.send(None)
    }

    fn add_to_parcel(
        &mut self,
        slot: TextId,
        tensor: Bound<'py, PyAny>,
        dtype: DType,
        traits: TensorTraits,
    ) -> PyResult<()> {
        let (py, policy) = (tensor.py(), self.tap.session.device_policy(self.call, self.role));
        let device = tensor.getattr(intern!(py, "device"))?;
        // The hash multiplies 64-bit integers, at which other devices may be slow.
        let hashes_cheaply = tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()?;
        let plan = DeviceTensor::planned(dtype, shape_of(&tensor)?, policy, hashes_cheaply);
        if !self.parcel.as_ref().map_or(Ok(true), |parcel| parcel.takes(&device, &plan))? {
            self.send_parcel()?;
        }
        let value = Value { role: self.role, slot, data: Data::Tensor(plan, traits) };
        self.parcel.get_or_insert_with(|| Parcel::new(device)).put(&value, Some(tensor));
        Ok(())
    }

    fn add_container(&mut self, slot: Slot, value: &Bound<'py, PyAny>) -> PyResult<()> {
        let address = value.as_ptr() as usize;
        if self.within.len() == MAX_DEPTH || self.within.contains(&address) {
            return Ok(());
        }
        let is_sequence = value.is_exact_instance_of::<PyList>() || value.is_exact_instance_of::<PyTuple>();
        let items: Option<Vec<_>> = is_sequence.then(|| value.try_iter()?.collect()).transpose()?;
        let is_number = |item: &Bound<PyAny>| item.is_instance_of::<PyInt>() || item.is_instance_of::<PyFloat>();
        let has_only_numbers = items.as_ref().is_some_and(|items| items.iter().all(is_number));
        self.within.push(address);
        match items {
            Some(items) if !has_only_numbers || items.is_empty() => {
                for (position, item) in items.iter().enumerate() {
                    self.add(Slot::Name(&format!("{slot}.{position}")), item)?;
                }
            }
            Some(items) if items.len() <= MAX_SPELLED_NUMBERS => {
                let mut text = String::new();
                for item in items {
                    text += if text.is_empty() { "[" } else { ", " };
                    _ = match item.is_instance_of::<PyInt>().then(|| item.extract::<i64>()) {
                        Some(Ok(number)) => write!(text, "{number}"),
                        _ => write!(text, "{item}"),
                    };
                }
                self.put(self.intern(slot), Data::Text(self.tap.session.intern(&(text + "]"))));
            }
            _ => {
                self.send(None)?;
                let opened: Vec<(String, Bound<PyAny>)> =
                    self.tap.uncommon(value.py()).call_method1("opened", (value,))?.extract()?;
                opened.iter().try_for_each(|(suffix, item)| self.add(Slot::Name(&format!("{slot}{suffix}")), item))?;
            }
        }
        self.within.pop();
        Ok(())
    }

    fn intern(&self, slot: Slot) -> TextId {
        match slot {
            Slot::Position(position) if position < INTERNED_POSITIONS => self.tap.positions[position],
            Slot::Position(position) => self.tap.session.intern(&position.to_string()),
            Slot::Name(name) => self.tap.session.intern(name),
        }
    }

    fn put(&mut self, slot: TextId, data: Data<RawTensor>) {
        if let Some(parcel) = &mut self.parcel {
            let data = data.map_content(|_| unreachable!("the parcel is sent before a host tensor is put"));
            return parcel.put(&Value { role: self.role, slot, data }, None);
        }
        self.bytes.reserve(128);
        wire::put_value(&Value { role: self.role, slot, data }, &mut self.bytes);
    }
}
