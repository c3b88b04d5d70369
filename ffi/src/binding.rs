//! The calls that the Python package makes. They take interned names and packed words, so that an
//! event costs one cheap call. They change with the package and are no part of the documented API.

use std::ffi::c_char;
use std::ptr::null_mut;

use tensortap_capture::config::spelling;
use tensortap_capture::{CallHandle, CallSpec, Session, Symbols};
use tensortap_format::entry::{Data, Frame, FrameId, Kind, Outcome, Phase, Role, TensorTraits, TextId, Value};
use tensortap_format::{DType, Shape, Strides, TensorView};

use crate::boundary::{Error, answer, guard, run_in, tensortap_text, try_in};
use crate::session::{hand_out, tensortap_session};
use crate::tensor::{dtype_of, host_view};

/// cbindgen:ignore
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_binding_reopen(session: &tensortap_session) -> *mut tensortap_session {
    guard(|| Ok(hand_out(session.0.reopen())), |_| null_mut())
}

/// Unlike closing, this is safe while other threads still hold the session.
/// cbindgen:ignore
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_binding_finish(session: Option<&tensortap_session>) {
    run_in(session, Session::finish);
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

/// The fields of a [`CallSpec`]. Enums are their positions, and a dtype is `code | bits << 8`.
/// cbindgen:ignore
#[repr(C, packed)]
#[derive(Clone, Copy)]
pub struct PackedCall {
    parent: u64,
    origin: u64,
    name: u32,
    class: u32,
    stack: u32,
    definition: u32,
    compute: u16,
    kind: u8,
    phase: u8,
    recomputed: u8,
}

/// Returns a [`CallHandle`].
/// cbindgen:ignore
#[unsafe(no_mangle)]
pub extern "C" fn tensortap_binding_begin(session: Option<&tensortap_session>, call: &PackedCall) -> u64 {
    run_in(session, |session| {
        session.begin(CallSpec {
            kind: Kind::ALL[usize::from(call.kind)],
            phase: Phase::ALL[usize::from(call.phase)],
            name: TextId(call.name),
            class: TextId(call.class),
            parent: CallHandle(call.parent),
            origin: CallHandle(call.origin),
            stack: FrameId(call.stack),
            definition: FrameId(call.definition),
            compute: (call.compute != 0).then(|| packed_dtype(call.compute.into()).ok()).flatten(),
            recomputed: call.recomputed != 0,
        })
    })
    .0
}

/// Records `count` words of values; see [`Words::value`]. `outcome` is 0 to go on, 1 if the call
/// returned and 2 if it raised.
/// cbindgen:ignore
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tensortap_binding_values(
    session: Option<&tensortap_session>,
    call: u64,
    words: *const [u8; 8],
    count: usize,
    outcome: u32,
) {
    try_in(session, |session| {
        let Some(symbols) = session.symbols() else { return Ok(()) };
        // SAFETY: the package passes a bytes object of that many words.
        let mut words = Words(unsafe { std::slice::from_raw_parts(words, count) }.iter());
        // SAFETY: the package holds each tensor that it describes until this call returns.
        let values = std::iter::from_fn(|| (words.0.len() > 0).then(|| unsafe { words.value(symbols) }));
        let outcome = [None, Some(Outcome::Returned), Some(Outcome::Raised)][outcome as usize];
        session.record(CallHandle(call), values, outcome);
        Ok(())
    });
}

fn packed_dtype(word: u64) -> Result<DType, Error> {
    dtype_of(word as u8, (word >> 8) as u8)
}

struct Words<'a>(std::slice::Iter<'a, [u8; 8]>);

impl<'a> Words<'a> {
    fn next(&mut self) -> u64 {
        u64::from_ne_bytes(*self.0.next().expect("a value is whole"))
    }

    /// A value is `tag | role << 8 | slot << 32` and one more word. For a tensor that word is
    /// `dtype | requires_grad << 16 | layout << 32`, and the rest of its description follows.
    unsafe fn value(&mut self, symbols: &Symbols) -> Value<TensorView<'a>> {
        let (head, word) = (self.next(), self.next());
        let data = match head as u8 {
            0 => {
                let traits = TensorTraits {
                    storage: self.next(),
                    requires_grad: word >> 16 & 1 != 0,
                    layout: TextId((word >> 32) as u32),
                };
                // SAFETY: the caller's promise.
                match unsafe { self.view(word) } {
                    Ok(view) => Data::Tensor(view, traits),
                    Err(error) => Data::Unreadable(symbols.intern(&error.to_string())),
                }
            }
            1 => Data::Bool(word != 0),
            2 => Data::Int(word as i64),
            3 => Data::Float(f64::from_bits(word)),
            4 => Data::Text(TextId(word as u32)),
            _ => Data::Unreadable(TextId(word as u32)),
        };
        Value { role: Role::ALL[usize::from((head >> 8) as u8)], slot: TextId((head >> 32) as u32), data }
    }

    unsafe fn view(&mut self, dtype: u64) -> Result<TensorView<'a>, Error> {
        let [start, bytes, offset, dimensions] = [(); 4].map(|()| self.next() as usize);
        let shape: Shape = (0..dimensions).map(|_| self.next()).collect();
        let strides: Strides = (0..dimensions).map(|_| self.next() as i64).collect();
        let dtype = packed_dtype(dtype)?;
        let allocation = if start == 0 { 0..0 } else { start..start + bytes };
        // SAFETY: the caller's promise.
        unsafe { host_view(start + offset * dtype.size(), allocation, dtype, &shape, &strides) }
    }
}
