//! Recording by name, for C and C++ programs. Each thread has its own stack of scopes.

use std::cell::RefCell;
use std::ffi::c_void;
use std::mem::ManuallyDrop;

use tensortap_capture::device::{Source, Stream};
use tensortap_capture::{CallHandle, CallSpec, Session};
use tensortap_format::entry::{Frame, Kind, Role};

use crate::boundary::{Error, run_in, status, tensortap_status, tensortap_text, try_in};
use crate::session::tensortap_session;
use crate::tensor::{tensortap_acl_tensor, tensortap_tensor};

/// What a tensor is to its scope.
#[repr(C)]
#[allow(dead_code, reason = "C passes these as numbers, which are checked")]
pub enum tensortap_role {
    TENSORTAP_INPUT = 0,
    TENSORTAP_PARAMETER = 1,
    TENSORTAP_BUFFER = 2,
    TENSORTAP_OUTPUT = 3,
    TENSORTAP_GRAD_OUTPUT = 4,
    TENSORTAP_GRAD_INPUT = 5,
    TENSORTAP_PARAMETER_GRAD = 6,
}

struct Scope {
    session: *const Session,
    call: CallHandle,
    path: String,
}

thread_local! {
    /// With no destructor, since the host's own destructors and exit handlers run later and may record.
    /// It holds no memory while it is empty.
    static SCOPES: RefCell<ManuallyDrop<Vec<Scope>>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// Gives `work` this thread's innermost scope of `session`, or a stand-in for none.
fn innermost<T>(session: &Session, work: impl FnOnce(CallHandle, &str) -> T) -> T {
    SCOPES.with_borrow(|scopes| match scopes.iter().rfind(|scope| std::ptr::eq(scope.session, session)) {
        Some(scope) => work(scope.call, &scope.path),
        None => work(CallHandle::default(), ""),
    })
}

fn child_path(parent: &str, name: &str) -> String {
    if parent.is_empty() { name.into() } else { format!("{parent}.{name}") }
}

/// Whether a scope of this name and type, begun now, would be recorded.
/// Ask before doing work that only capture needs, such as a copy from a device.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_wants(
    session: Option<&tensortap_session>,
    name: tensortap_text,
    type_name: tensortap_text,
) -> bool {
    run_in(session, |session| {
        session.is_recording()
            && innermost(session, |parent, path| {
                session.wants(parent, &child_path(path, &name.read()), &type_name.read())
            })
    })
}

/// Begins a scope: one call of a layer or an operator. Its path is the enclosing scope's, a dot, and `name`.
/// `type_name` and `file` may be NULL. Returns whether any of its tensors are wanted; end it either way.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_scope_begin(
    session: Option<&tensortap_session>,
    name: tensortap_text,
    type_name: tensortap_text,
    file: tensortap_text,
    line: u32,
) -> bool {
    let Some(tensortap_session(shared)) = session else { return false };
    run_in(session, |session| {
        let (parent, path) = innermost(session, |parent, path| (parent, child_path(path, &name.read())));
        let call = session.symbols().filter(|_| session.is_recording()).map(|symbols| {
            let site = |_| symbols.intern_frame(Frame { file: symbols.intern(&file.read()), line, ..Frame::default() });
            let (name, class) = (symbols.intern(&path), symbols.intern(&type_name.read()));
            shared.begin_in_order(CallSpec {
                name,
                class,
                parent,
                stack: file.bytes().map(site).unwrap_or_default(),
                ..CallSpec::default()
            })
        });
        let call = call.unwrap_or_default();
        SCOPES.with_borrow_mut(|scopes| scopes.push(Scope { session, call, path }));
        call.wants_any()
    })
}

/// Ends this thread's innermost scope.
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_scope_end(session: Option<&tensortap_session>) -> tensortap_status {
    let Some(tensortap_session(shared)) = session else { return tensortap_status::TENSORTAP_OK };
    status(try_in(session, |session| {
        let scope = SCOPES.with_borrow_mut(|scopes| {
            let index = scopes.iter().rposition(|scope| std::ptr::eq(scope.session, session))?;
            let scope = scopes.remove(index);
            if scopes.is_empty() {
                scopes.shrink_to_fit();
            }
            Some(scope)
        });
        let scope =
            scope.ok_or_else(|| Error::Argument("tensortap_scope_end found no open scope on this thread".into()))?;
        shared.end_in_order(scope.call);
        Ok(())
    }))
}

/// Records a tensor of this thread's innermost scope; outside any scope, it stands alone under `name`.
/// `role` is a tensortap_role. The memory is read before the call returns, and may then be changed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tensortap_record(
    session: Option<&tensortap_session>,
    role: u32,
    name: tensortap_text,
    tensor: Option<&tensortap_tensor>,
) -> tensortap_status {
    // SAFETY: the caller describes memory that it owns, and the source ends with this call.
    record(session, role, name, || tensor.map(|tensor| unsafe { tensor.source(None) }))
}

/// As tensortap_record, and the tensor may also be on an Ascend device. `stream` is the aclrtStream on which it was
/// written. A copy is put on that stream and the call does not wait for it, so only what comes later on the same
/// stream may change or reuse the memory. Call tensortap_flush before destroying the stream or resetting the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tensortap_record_device(
    session: Option<&tensortap_session>,
    role: u32,
    name: tensortap_text,
    tensor: Option<&tensortap_tensor>,
    stream: *mut c_void,
) -> tensortap_status {
    // SAFETY: the caller describes memory and a stream that it owns.
    record(session, role, name, || tensor.map(|tensor| unsafe { tensor.source(Some(Stream::new(stream))) }))
}

/// As tensortap_record_device, from ACL's numbers for dtype and format.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tensortap_record_acl(
    session: Option<&tensortap_session>,
    role: u32,
    name: tensortap_text,
    tensor: Option<&tensortap_acl_tensor>,
    stream: *mut c_void,
) -> tensortap_status {
    // SAFETY: the caller describes memory and a stream that it owns.
    record(session, role, name, || tensor.map(|tensor| unsafe { tensor.source(Stream::new(stream)) }))
}

fn record<'a>(
    session: Option<&tensortap_session>,
    role: u32,
    name: tensortap_text,
    source: impl FnOnce() -> Option<Result<Source<'a>, Error>>,
) -> tensortap_status {
    let Some(tensortap_session(shared)) = session else { return tensortap_status::TENSORTAP_OK };
    status(try_in(session, |session| {
        let Some(symbols) = session.symbols().filter(|_| session.is_recording()) else { return Ok(()) };
        let name = name.read();
        let wrong = |problem: &dyn std::fmt::Display| Error::Argument(format!("tensor \"{name}\": {problem}"));
        let role =
            *Role::ALL[..Role::Attribute as usize].get(role as usize).ok_or_else(|| wrong(&"its role is unknown"))?;
        let source = source().ok_or_else(|| wrong(&"it is NULL"))?.map_err(|error| wrong(&error))?;
        let recorded = match innermost(session, |call, _| call) {
            CallHandle(0) => {
                let spec = CallSpec { kind: Kind::Saved, name: symbols.intern(&name), ..CallSpec::default() };
                let call = shared.begin_in_order(spec);
                let recorded = shared.record_in_order(call, role, "0", source);
                shared.end_in_order(call);
                recorded
            }
            call => shared.record_in_order(call, role, &name, source),
        };
        recorded.map_err(|error| wrong(&error))
    }))
}
