//! What the package calls. `_tap.pyi` documents it for that side.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;
use parking_lot::Mutex;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use tensortap_capture::{CallHandle, CallSpec};
use tensortap_format::entry::{FrameId, Kind, Outcome, Phase, Role, TextId};

use crate::gradients::{self, Share};
use crate::graph::Region;
use crate::session::Session;
use crate::tensor::Torch;
use crate::values::{Batch, INTERNED_POSITIONS, Slot};

/// Nodes whose gradient jumps when their input moves by a rounding. CopySlices hides an in-place one.
const KINKED: [&str; 21] = [
    "Abs",
    "Amax",
    "Amin",
    "Clamp",
    "ClampMax",
    "ClampMin",
    "CopySlices",
    "CudnnRnn",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyRelu",
    "Max",
    "Maximum",
    "Min",
    "Minimum",
    "PreluKernel",
    "Relu",
    "Sort",
    "Threshold",
    "Topk",
];

/// By the address of a node's class, which is held too.
type Kinks = HashMap<usize, (Option<String>, Py<PyAny>)>;

#[pyclass(frozen)]
pub struct Tap {
    pub(crate) session: Session,
    pub(crate) torch: Torch,
    pub(crate) positions: [TextId; INTERNED_POSITIONS],
    pub(crate) next_sequence: Py<PyAny>,
    pub(crate) incomplete: Mutex<Vec<Arc<Share>>>,
    pub(crate) transfer: Py<PyModule>,
    pub(crate) pinned_bytes: usize,
    /// Whether the config sends host tensors the way of a device's.
    pub(crate) is_cpu_a_device: bool,
    uncommon: Py<PyModule>,
    active: AtomicBool,
    kinks: Mutex<Kinks>,
}

#[pymethods]
impl Tap {
    #[new]
    fn new(session: Bound<PyAny>) -> PyResult<Self> {
        let (py, settings) = (session.py(), session.call_method0("settings")?);
        let (texts, mut positions) = (session.getattr("texts")?, [TextId(0); INTERNED_POSITIONS]);
        for (position, id) in positions.iter_mut().enumerate() {
            *id = TextId(texts.get_item(position.to_string())?.extract()?);
        }
        Ok(Self {
            positions,
            session: Session::of(session)?,
            torch: Torch::import(py)?,
            next_sequence: py.import("torch._C._autograd")?.getattr("_get_sequence_nr")?.unbind(),
            incomplete: Mutex::default(),
            transfer: py.import("tensortap.pytorch.transfer")?.unbind(),
            pinned_bytes: settings.get_item("pinned_bytes")?.extract()?,
            is_cpu_a_device: settings.get_item("device_route")?.ne("auto")?,
            uncommon: py.import("tensortap.pytorch.uncommon")?.unbind(),
            active: AtomicBool::new(false),
            kinks: Mutex::default(),
        })
    }

    #[getter]
    fn active(&self) -> bool {
        self.active.load(Ordering::Relaxed)
    }

    #[setter]
    fn set_active(&self, active: bool) {
        self.active.store(active, Ordering::Relaxed);
    }

    #[pyo3(signature = (identity, phase, parent, stack, recomputed = false, origin = 0, compute = None))]
    #[allow(clippy::too_many_arguments, reason = "Python passes these faster than an object")]
    fn begin(
        &self,
        identity: (usize, u32, u32, u32),
        phase: usize,
        parent: u64,
        stack: u32,
        recomputed: bool,
        origin: u64,
        compute: Option<Bound<PyAny>>,
    ) -> u64 {
        let (kind, name, class, definition) = identity;
        let call = CallSpec {
            kind: Kind::ALL[kind],
            phase: Phase::ALL[phase],
            name: TextId(name),
            class: TextId(class),
            parent: CallHandle(parent),
            origin: CallHandle(origin),
            stack: FrameId(stack),
            definition: FrameId(definition),
            compute: compute.and_then(|dtype| self.torch.dtype(&dtype)),
            recomputed,
            left_out: false,
        };
        self.session.begin(&call).0
    }

    #[pyo3(signature = (call, role, named, outcome = 0))]
    fn send(&self, call: u64, role: usize, named: &Bound<PyAny>, outcome: usize) -> PyResult<()> {
        let mut batch = Batch::new(self, CallHandle(call), Role::ALL[role]);
        if !batch.is_idle() {
            match named.cast_exact::<PyDict>() {
                Ok(named) => batch.add_named(named, |_| false)?,
                Err(_) => batch.add_named(&PyDict::from_sequence(&named.call_method0("items")?)?, |_| false)?,
            }
        }
        batch.send([None, Some(Outcome::Returned), Some(Outcome::Raised)][outcome])
    }

    /// Bit `n` of `unread` leaves out the `n`th argument.
    fn send_arguments(
        &self,
        call: u64,
        args: &Bound<PyTuple>,
        kwargs: Option<&Bound<PyDict>>,
        unread: u64,
        unread_keywords: Vec<String>,
        is_last: bool,
    ) -> PyResult<()> {
        let mut batch = Batch::new(self, CallHandle(call), Role::Input);
        for (position, value) in
            args.iter().enumerate().filter(|(position, _)| unread.unbounded_shr(*position as u32) & 1 == 0)
        {
            batch.add(Slot::Position(position), &value)?;
        }
        kwargs
            .map(|kwargs| batch.add_named(kwargs, |name| unread_keywords.iter().any(|unread| unread == name)))
            .transpose()?;
        batch.send(is_last.then_some(Outcome::Returned))
    }

    fn enter(
        &self,
        call: u64,
        args: &Bound<PyTuple>,
        kwargs: &Bound<PyDict>,
        builds_graph: bool,
        outer: Option<PyRef<Region>>,
    ) -> PyResult<Option<Region>> {
        let (call, py) = (CallHandle(call), args.py());
        let mut batch = Batch::new(self, call, Role::Input);
        batch.differentiable =
            (builds_graph && (call.wants(Role::GradOutput) || call.wants(Role::GradInput))).then(Vec::new);
        batch.add_results(args)?;
        batch.add_named(kwargs, |_| false)?;
        batch.send(None)?;
        batch.differentiable.map(|inputs| Region::new(self, py, inputs, outer.as_deref())).transpose()
    }

    #[pyo3(signature = (call, result, region = None, outer = None))]
    fn leave(
        this: &Bound<Self>,
        call: u64,
        result: &Bound<PyAny>,
        region: Option<PyRef<Region>>,
        mut outer: Option<PyRefMut<Region>>,
    ) -> PyResult<()> {
        let mut batch = Batch::new(this.get(), CallHandle(call), Role::Output);
        batch.differentiable = region.is_some().then(Vec::new);
        batch.add_results(result)?;
        batch.send(Some(Outcome::Returned))?;
        match (region, batch.differentiable) {
            (Some(region), Some(outputs)) => {
                gradients::watch(this, CallHandle(call), &region, outer.as_deref_mut(), outputs)
            }
            _ => Ok(()),
        }
    }

    fn watch_gradients(this: &Bound<Self>, call: u64, value: &Bound<PyAny>) -> PyResult<()> {
        let mut finder = Batch::new(this.get(), CallHandle::default(), Role::Output);
        finder.differentiable = Some(Vec::new());
        finder.add(Slot::Position(0), value)?;
        finder
            .differentiable
            .into_iter()
            .flatten()
            .try_for_each(|(slot, tensor)| gradients::watch_tensor(this, CallHandle(call), slot, &tensor))
    }

    fn flush_gradients(&self, py: Python) -> PyResult<()> {
        self.while_active(py, || gradients::flush(self, py, None))
    }
}

impl Tap {
    pub(crate) fn uncommon<'a, 'py>(&'a self, py: Python<'py>) -> &'a Bound<'py, PyModule> {
        self.uncommon.bind(py)
    }

    /// For hooks on the graph, which outlive a stop.
    pub(crate) fn while_active(&self, py: Python, work: impl FnOnce() -> PyResult<()>) -> PyResult<()> {
        if self.active() { self.guard(py, work) } else { Ok(()) }
    }

    /// Only an interrupt gets through to the program.
    pub(crate) fn guard(&self, py: Python, work: impl FnOnce() -> PyResult<()>) -> PyResult<()> {
        match work() {
            Err(error) if error.is_instance_of::<PyException>(py) => {
                self.note(py, "add_gap", &format!("a gradient could not be captured: {error}"))
            }
            result => result,
        }
    }

    pub(crate) fn note(&self, py: Python, method: &str, text: &str) -> PyResult<()> {
        self.session.owner.call_method1(py, method, (text,)).map(drop)
    }

    pub(crate) fn kink(&self, node: &Bound<PyAny>) -> PyResult<Option<String>> {
        let address = node.get_type_ptr() as usize;
        if let Some((kink, _)) = self.kinks.lock().get(&address) {
            return Ok(kink.clone());
        }
        let class = node.get_type();
        let name = class.name()?.to_string();
        let operation = name.split("Backward").next().unwrap_or_default();
        let kink = (KINKED.contains(&operation) || operation.contains("MaxPool")).then(|| operation.to_owned());
        self.kinks.lock().insert(address, (kink.clone(), class.into_any().unbind()));
        Ok(kink)
    }
}
