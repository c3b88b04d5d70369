//! What the interposed functions do besides forwarding. None of this is a stable interface of CANN's.

use tensortap_capture::device::{DeviceError, Located, Runtime, Source, Stream};
use tensortap_format::acl::{AclDType, AclFormat};
use tensortap_format::entry::Role;
use tensortap_format::{DType, Shape};

use crate::operators::{Label, Style, Tensors, raw};
use crate::plans::{Plans, Views};
use crate::route::Route;
pub use crate::view::Handle;
use crate::view::{self, View};
use crate::window::{self, Launch};

/// One tensor of a handover. Its address includes the view's offset, yet its size and dims are the whole storage's.
pub struct Record<'a> {
    /// `None` for a workspace.
    pub role: Option<Role>,
    pub bytes: usize,
    pub format: AclFormat,
    pub dtype: AclDType,
    pub address: usize,
    /// False if `address` leads to a table of addresses.
    pub is_direct: bool,
    pub is_on_host: bool,
    pub dims: &'a [i64],
}

/// The first phase of an aclnn call begins.
pub fn planning(name: &str) {
    window::retry();
    if window::is_seam_open() {
        window::with_state(|state| state.plans.begin(name));
    }
}

pub fn planning_tensor(role: Role, tensor: Handle) {
    if window::is_seam_open() {
        window::with_state(|state| state.plans.add(role, view::of_tensor(tensor)));
    }
}

pub fn planning_list(role: Role, list: Handle) {
    if window::is_seam_open() {
        window::with_state(|state| state.plans.add(role, view::of_list(list)));
    }
}

/// The second phase begins. A handover should follow on this thread.
pub fn launching(name: &str, executor: usize) {
    if window::is_seam_open() {
        window::with_state(|state| {
            let launch = Launch { name: name.into(), executor: Some(executor) };
            let earlier = state.launches.insert(std::thread::current().id(), launch);
            // An in-place call may go on to the second phase of its plain form.
            state.has_silent_launches |= earlier.is_some_and(|earlier| earlier.executor != Some(executor));
        });
    }
}

/// The second phase has come to its executor.
pub fn running() {
    if window::is_seam_open() {
        window::with_state(|state| {
            state.launches.entry(std::thread::current().id()).and_modify(|launch| launch.executor = None);
        });
    }
}

/// # Safety
/// The records describe tensors that an operator on `stream` is about to use, or has just been given.
pub unsafe fn hand_over(first: &str, second: &str, records: &[Record], stream: Stream) {
    let Some(label) = Label::parse(first, second) else { return };
    let thread = std::thread::current().id();
    window::with_state(|state| {
        // After an earlier session opened the seam, CANN's own dump comes this way too.
        let Some(session) = state.session.as_ref().filter(|_| !matches!(state.route, Route::Callback(_))) else {
            return;
        };
        if let Some(launch) = state.launches.remove(&thread).filter(|_| label.style != Style::Aclnn) {
            state.plans.skip_one_of(&launch.name);
        }
        let tensors = Handover { label, records, stream, plans: &mut state.plans };
        state.operators.hand_over(session, label, Some(thread), tensors);
    });
}

struct Handover<'a> {
    label: Label<'a>,
    records: &'a [Record<'a>],
    stream: Stream,
    plans: &'a mut Plans,
}

impl Tensors for Handover<'_> {
    fn roles(&self) -> impl Iterator<Item = Option<Role>> {
        self.records.iter().map(|record| record.role)
    }

    fn views(&mut self) -> Views {
        let Label { style, name, key } = self.label;
        let are_inputs = self.roles().all(|role| role == Some(Role::Input));
        if style == Style::Aclnn && are_inputs { self.plans.take(name, key, self.records) } else { Views::default() }
    }

    fn source(&self, index: usize, position: usize, views: &Views) -> Result<Source<'_>, DeviceError> {
        let record = &self.records[index];
        let views = record.role.map(|role| views.of(role)).filter(|views| views.len() == self.records.len());
        let view = views.and_then(|views| views[position].as_ref());
        let tensor = record.locate(view.filter(|view| record.is_at(view) || record.fits(view)))?;
        // SAFETY: `locate` keeps to the tensor's storage, or to an allocation that the runtime knows.
        unsafe { tensor.source((!record.is_on_host).then_some(self.stream)) }
    }
}

impl Record<'_> {
    pub(crate) fn is_at(&self, view: &View) -> bool {
        self.dtype == view.geometry.dtype && self.address == view.first()
    }

    pub(crate) fn fits(&self, view: &View) -> bool {
        self.dtype == view.geometry.dtype && view::elements(self.dims) == view.geometry.storage_elements
    }

    fn locate(&self, view: Option<&View>) -> Result<Located, DeviceError> {
        if !self.is_direct {
            return Err(DeviceError::Other("CANN gave a table of addresses in place of a tensor".into()));
        }
        let whole = || Located::stored(self.address, self.bytes, self.dtype, self.format, self.dims);
        let bytes_left = || Runtime::loaded().ok().filter(|_| !self.is_on_host)?.bytes_left(self.address);
        match (view.map(|view| &view.geometry), self.dtype.dtype().filter(|_| self.format.is_plain())) {
            // A program may understate its storage. Then the copy is checked against the allocation.
            (Some(view), Some(dtype)) if view.is_inside_storage() || bytes_left().is_some() => {
                let (shape, strides) = (Located::shape_of(&view.dims)?, view.strides.clone());
                Ok(Located { first: self.address, dtype, shape, strides, layout: String::new() })
            }
            (Some(_), Some(_)) => Err(DeviceError::Overrun),
            // Strides mean nothing in a blocked format.
            (Some(view), None) if view.offset == 0 => whole(),
            _ if self.bytes == 0 => whole(),
            _ => match bytes_left() {
                Some(left) if left >= self.bytes => whole().map(raw),
                Some(left) => {
                    let dtype = self.dtype.dtype().unwrap_or(DType::U8);
                    Ok(raw(Located::row_major(self.address, dtype, Shape::from_slice(&[(left / dtype.size()) as u64]))))
                }
                None => {
                    Err(DeviceError::Other("neither a tensor's view nor the end of its allocation is known".into()))
                }
            },
        }
    }
}
