//! The calls that the Python package makes. They change with the package and are no part of the documented API.

use std::ffi::{c_char, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use tensortap_cann::window::Change;
use tensortap_capture::config::spelling;
use tensortap_capture::device::Pool;
use tensortap_capture::device::parcel::Policy;
use tensortap_capture::wire::{self, Entries, Launcher, RawTensor};
use tensortap_capture::{CallHandle, Session, Symbols};
use tensortap_format::TensorView;
use tensortap_format::entry::{Data, Frame, FrameId, Outcome, Role, TextId, Value};

use crate::boundary::{answer, guard, run_in, tensortap_text};
use crate::session::{change, hand_out, tensortap_session};
use crate::tensor::host_view;

/// cbindgen:ignore
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_binding_reopen(session: &tensortap_session) -> *mut tensortap_session {
    guard(|| Ok(hand_out(session.0.reopen())), |_| null_mut())
}

/// Unlike closing, this is safe while other threads still hold the session.
/// cbindgen:ignore
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_binding_finish(session: Option<&tensortap_session>) {
    change(session, Change::Finish, Session::finish);
}

/// cbindgen:ignore
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_binding_is_step_selected(session: Option<&tensortap_session>) -> bool {
    run_in(session, Session::is_step_selected)
}

/// The part of the config that decides which hooks are needed, as JSON.
/// cbindgen:ignore
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_binding_settings(session: Option<&tensortap_session>) -> *const c_char {
    run_in(session, |session| {
        let config = session.config();
        let names: Vec<_> =
            config.list.iter().chain(&config.tensor_list).chain(config.scope.iter().flatten()).collect();
        let settings = serde_json::json!({
            "level": spelling(config.level),
            "enable_dataloader": config.enable_dataloader,
            "names": names,
            "device_route": spelling(config.device_route),
            "pinned_bytes": config.pinned_bytes,
        });
        answer(settings.to_string())
    })
}

/// cbindgen:ignore
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_binding_text(session: Option<&tensortap_session>, text: tensortap_text) -> u32 {
    run_in(session, |session| session.symbols().map_or(0, |symbols| symbols.intern(&text.read()).0))
}

/// cbindgen:ignore
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_binding_frame(
    session: Option<&tensortap_session>,
    caller: u32,
    file: u32,
    line: u32,
    function: u32,
    code: u32,
    internal: bool,
) -> u32 {
    let (caller, file, function, code) = (FrameId(caller), TextId(file), TextId(function), TextId(code));
    let frame = Frame { caller, file, line, function, code, internal };
    run_in(session, |session| session.symbols().map_or(0, |symbols| symbols.intern_frame(frame).0))
}

/// `kind` is 0 for a fact, 1 for something unseen, 2 for a gap, and 3 for a warning that is only logged.
/// cbindgen:ignore
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_binding_note(
    session: Option<&tensortap_session>,
    kind: u32,
    key: tensortap_text,
    text: tensortap_text,
) {
    run_in(session, |session| match kind {
        0 => session.add_fact(&key.read(), &text.read()),
        1 => session.add_unseen(&text.read()),
        2 => session.add_gap(&text.read()),
        _ => tracing::warn!("{}", text.read()),
    });
}

/// cbindgen:ignore
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_binding_entries() -> &'static Entries {
    &Entries { intern, begin, record, device_policy, new_pool, record_from_device }
}

/// # Safety
/// `session` is a live session, and the other two describe a slice.
unsafe fn with_bytes<T: Default>(
    session: *const c_void,
    bytes: *const u8,
    length: usize,
    work: impl FnOnce(&Arc<Session>, &Symbols, &[u8]) -> T,
) -> T {
    // SAFETY: the caller's promise.
    let (session, bytes) =
        unsafe { (session.cast::<tensortap_session>().as_ref(), std::slice::from_raw_parts(bytes, length)) };
    let work = |tensortap_session(shared): &tensortap_session| Some(work(shared, shared.symbols()?, bytes));
    run_in(session, |_| session.and_then(work).unwrap_or_default())
}

unsafe extern "C" fn intern(session: *const c_void, text: *const u8, length: usize) -> u32 {
    // SAFETY: see `Entries`.
    unsafe {
        with_bytes(session, text, length, |_, symbols, text| symbols.intern_for_step(&String::from_utf8_lossy(text)).0)
    }
}

unsafe extern "C" fn begin(session: *const c_void, call: *const u8, length: usize) -> u64 {
    // SAFETY: see `Entries`.
    unsafe { with_bytes(session, call, length, |session, _, call| session.begin_in_order(wire::take_call(call)).0) }
}

unsafe extern "C" fn record(session: *const c_void, values: *const u8, length: usize, call: u64, outcome: u32) {
    let work = |session: &Arc<Session>, symbols: &Symbols, bytes: &[u8]| {
        // SAFETY: the hook holds each tensor that it describes until this call returns.
        let values = wire::take_values(bytes).map(|value| unsafe { viewed(value, symbols) });
        session.record_host_in_order(
            CallHandle(call),
            values,
            [None, Some(Outcome::Returned), Some(Outcome::Raised)][outcome as usize],
        );
    };
    // SAFETY: see `Entries`.
    unsafe { with_bytes(session, values, length, work) }
}

unsafe extern "C" fn device_policy(session: *const c_void, call: u64, role: u32) -> Policy {
    // SAFETY: see `Entries`.
    let session = unsafe { session.cast::<tensortap_session>().as_ref() };
    run_in(session, |session| session.device_policy(CallHandle(call), Role::ALL[role as usize]))
}

unsafe extern "C" fn new_pool(address: usize, bytes: usize) -> usize {
    // SAFETY: see `Entries`.
    Box::into_raw(Box::new(unsafe { Pool::new(address, bytes) })) as usize
}

unsafe extern "C" fn record_from_device(
    session: *const c_void,
    values: *const u8,
    length: usize,
    call: u64,
    pool: usize,
    Launcher { context, launch }: Launcher,
) {
    // SAFETY: see `Entries`. A pool is never freed, and the launcher is good until this call returns.
    unsafe {
        with_bytes(session, values, length, |session, _, bytes| {
            let (values, pool) = (wire::take_values(bytes).collect(), &*(pool as *const Pool));
            session.record_from_device(CallHandle(call), values, pool, |order| launch(context, order));
        });
    }
}

/// # Safety
/// The tensor's allocation stays alive while the view is in use.
unsafe fn viewed<'a>(Value { role, slot, data }: Value<RawTensor>, symbols: &Symbols) -> Value<TensorView<'a>> {
    let data =
        data.map_content(|RawTensor { allocation_start: start, allocation_bytes, offset, dtype, shape, strides }| {
            let allocation = if start == 0 { 0..0 } else { start..start + allocation_bytes };
            // SAFETY: the caller's promise.
            unsafe { host_view(start + offset * dtype.size(), allocation, dtype, &shape, &strides) }
        });
    let data = match data {
        Data::Tensor(Err(error), _) => Data::Unreadable(symbols.intern(&error.to_string())),
        data => data.map_content(|view| view.expect("the error is handled above")),
    };
    Value { role, slot, data }
}
