//! CANN's official dump, with its files taken in memory. CANN copies every tensor itself, and knows no views.

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};
use std::fs::Permissions;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::panic::catch_unwind;
use std::sync::{Arc, Once};

use parking_lot::Mutex;
use tensortap_capture::Session;
use tensortap_capture::device::library::{RUNTIME, find};
use tensortap_capture::device::{DeviceError, PerProcess};

use crate::DUMP_LIBRARY;
use crate::dump_file::DumpFile;
use crate::operators::{Label, Operators};

const APPEND: i64 = -1;

static RECEIVER: PerProcess<Mutex<Option<Receiver>>> = PerProcess::new();

/// `acldumpChunk`. Its bytes begin at `data`, before the padding.
#[repr(C)]
struct Chunk {
    file_name: [u8; 4096],
    length: u32,
    is_last: u32,
    offset: i64,
    flag: i32,
    data: [u8; 0],
}

struct Receiver {
    session: Arc<Session>,
    /// By name. `None` for one that was given up.
    files: HashMap<String, Option<Vec<u8>>>,
    operators: Operators,
}

pub struct OfficialDump {
    finalize: extern "C" fn() -> i32,
    unregister: extern "C" fn(),
    synchronize_device: extern "C" fn() -> i32,
    /// Holds the config, and is where CANN believes that it writes.
    folder: tempfile::TempDir,
}

pub fn start(session: &Arc<Session>, reason: &str) -> Result<OfficialDump, DeviceError> {
    type Callback = unsafe extern "C" fn(*const Chunk, i32) -> i32;
    let (root, private) = (&session.config().dump_path, Permissions::from_mode(0o700));
    let folder = tempfile::Builder::new().prefix(".cann").permissions(private).tempdir_in(root).map_err(other)?;
    // SAFETY: these are the types that acl_mdl.h, acl_dump.h and acl_rt.h declare.
    let (init, register, set, dump) = unsafe {
        let dump = OfficialDump {
            finalize: function(c"aclmdlFinalizeDump")?,
            unregister: function(c"acldumpUnregCallback")?,
            synchronize_device: function(c"aclrtSynchronizeDevice")?,
            folder,
        };
        let init = function::<extern "C" fn() -> i32>(c"aclmdlInitDump")?;
        let register = function::<extern "C" fn(Callback, i32) -> i32>(c"acldumpRegCallback")?;
        (init, register, function::<unsafe extern "C" fn(*const c_char) -> i32>(c"aclmdlSetDump")?, dump)
    };
    let config = serde_json::json!({"dump": {
        "dump_list": [], "dump_path": dump.folder.path().to_string_lossy(), "dump_mode": "all",
        "dump_op_switch": "on", "dump_level": "op",
    }});
    let path = dump.folder.path().join("acl.json");
    std::fs::write(&path, config.to_string()).map_err(other)?;
    let path = CString::new(path.as_os_str().as_bytes()).map_err(other)?;

    DeviceError::check("aclmdlInitDump", init())
        .map_err(|error| other(format!("{error}; CANN must be initialised, and have no dump of its own")))?;
    let receiver = Receiver { session: session.clone(), files: HashMap::new(), operators: Operators::default() };
    *RECEIVER.get_or_default().lock() = Some(receiver);
    let started = DeviceError::check("acldumpRegCallback", register(receive, 0))
        // SAFETY: the path is NUL-terminated.
        .and_then(|()| DeviceError::check("aclmdlSetDump", unsafe { set(path.as_ptr()) }));
    if let Err(error) = started {
        dump.finish(true);
        return Err(error);
    }
    static TOLD: Once = Once::new();
    TOLD.call_once(|| tracing::warn!("using CANN's own dump, which is slower and shows no views: {reason}"));
    Ok(dump)
}

impl OfficialDump {
    /// Says whether any operator came. At the end of a run the device may be gone, and then has nothing left to send.
    pub fn finish(self, is_end_of_run: bool) -> bool {
        let waited = DeviceError::check("aclrtSynchronizeDevice", (self.synchronize_device)());
        (self.finalize)();
        (self.unregister)();
        let Some(mut receiver) = RECEIVER.get_or_default().lock().take() else { return false };
        if let Some(error) = waited.err().filter(|_| !is_end_of_run) {
            receiver.session.add_gap(&format!("CANN's dump may have ended early: {error}"));
        }
        if !receiver.files.is_empty() {
            receiver.session.add_gap("CANN's dump ended in the middle of an operator");
        }
        receiver.operators.end_step();
        receiver.operators.begun() > 0
    }
}

unsafe extern "C" fn receive(chunk: *const Chunk, _size: i32) -> i32 {
    let work = || {
        // SAFETY: CANN gives a chunk that is followed by `length` bytes. It may end with them, so no reference is made.
        let (name, offset, is_last, bytes) = unsafe {
            let bytes = std::slice::from_raw_parts((&raw const (*chunk).data).cast(), (*chunk).length as usize);
            (&(*chunk).file_name, (*chunk).offset, (*chunk).is_last != 0, bytes)
        };
        let name = CStr::from_bytes_until_nul(name).unwrap_or_default().to_string_lossy();
        if let Some(receiver) = &mut *RECEIVER.get_or_default().lock() {
            let taken = receiver.take(&name, offset, is_last, bytes);
            taken.unwrap_or_else(|why| receiver.session.add_gap(&format!("a file of CANN's dump was not read: {why}")));
        }
    };
    // A failure here must not fail the host's operator.
    if catch_unwind(work).is_err()
        && let Some(receiver) = &*RECEIVER.get_or_default().lock()
    {
        receiver.session.add_gap("a file of CANN's dump was not read, because of a bug in tensortap");
    }
    0
}

impl Receiver {
    fn take(&mut self, path: &str, offset: i64, is_last: bool, bytes: &[u8]) -> Result<(), &'static str> {
        let mut names = path.rsplit('/').next().unwrap_or_default().split('.');
        let Some(label) = Label::parse(names.next().unwrap_or_default(), names.next().unwrap_or_default()) else {
            return Ok(());
        };
        let earlier = self.files.remove(path).unwrap_or(Some(Vec::new()));
        if !is_last {
            self.files.insert(path.into(), None);
        }
        let Some(mut file) = earlier else { return Ok(()) };
        if offset != APPEND && offset != file.len() as i64 {
            return Err("its parts came out of order");
        }
        file.try_reserve(bytes.len()).map_err(|_| "the host has too little memory")?;
        file.extend_from_slice(bytes);
        if is_last {
            self.operators.hand_over(&self.session, label, None, DumpFile::parse(&file)?);
        } else {
            self.files.insert(path.into(), Some(file));
        }
        Ok(())
    }
}

/// # Safety
/// `F` is the function's type.
unsafe fn function<F: Copy>(name: &CStr) -> Result<F, DeviceError> {
    // SAFETY: the caller's promise.
    let found = unsafe { find(RUNTIME, name).or_else(|| find(DUMP_LIBRARY, name)) };
    found.ok_or_else(|| other(format!("this CANN has no {}", name.to_string_lossy())))
}

fn other(problem: impl ToString) -> DeviceError {
    DeviceError::Other(problem.to_string())
}
