//! CANN's internal functions that a preloaded library stands in for. Each goes on to the real one.
//!
//! The real one is called outside the panic boundary, so that its C++ exceptions pass as they always did.

use std::ffi::{CStr, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Once, OnceLock};

use tensortap_cann::route::{HANDOVERS, SWITCH};
use tensortap_cann::seam::{self, Handle, Record};
use tensortap_cann::{DUMP_LIBRARY, OPERATOR_LIBRARY, window};
use tensortap_capture::device::Stream;
use tensortap_capture::device::library::find_shadowed;
use tensortap_format::acl::{AclDType, AclFormat};
use tensortap_format::entry::Role;

use crate::boundary::{guard, tensortap_text};
use crate::cxx::{CxxString, CxxVector, NewString, OldString};
use crate::{environment, logging};

const OPERATOR_DUMP: i32 = 1;
const OVERFLOW_DUMP: i32 = 4;

/// `Adx::TensorInfoV2`.
#[repr(C)]
struct TensorInfo {
    direction: i32,
    bytes: usize,
    format: i32,
    dtype: i32,
    address: usize,
    address_type: i32,
    placement: i32,
    arguments_offset: std::mem::MaybeUninit<u32>,
    shape: CxxVector<i64>,
    origin_shape: CxxVector<i64>,
}

const _: () = assert!(size_of::<TensorInfo>() == 96);

impl TensorInfo {
    fn record(&self) -> Record<'_> {
        Record {
            role: [Role::Input, Role::Output].get(self.direction as usize).copied(),
            bytes: self.bytes,
            // The upper bytes hold a sub-format.
            format: AclFormat(self.format & 0xff),
            dtype: AclDType(self.dtype),
            address: self.address,
            is_direct: self.address_type == 0,
            is_on_host: matches!(self.placement, 1 | 2),
            dims: self.shape.items(),
        }
    }
}

fn hook(work: impl FnOnce()) {
    let work = || {
        work();
        Ok(())
    };
    guard(work, |error| _ = catch_unwind(AssertUnwindSafe(|| window::add_gap(&error.to_string()))));
}

fn missing<T: Default>(libraries: &[&str], symbol: &CStr) -> T {
    static TOLD: Once = Once::new();
    TOLD.call_once(|| {
        hook(|| {
            logging::start();
            tracing::error!("{symbol:?} is not in {}, so CANN's call is lost; run without the preload", libraries[0]);
        })
    });
    T::default()
}

/// Calls the real function. It is looked for until it is found.
macro_rules! forward {
    ($libraries:expr, $symbol:expr, fn($($argument:ident: $type:ty),*) $(-> $result:ty)?) => {{
        static REAL: OnceLock<unsafe extern "C-unwind" fn($($type),*) $(-> $result)?> = OnceLock::new();
        let (libraries, symbol): (&[&str], &CStr) = ($libraries, $symbol);
        // SAFETY: the symbol spells out this very type, and the arguments are the caller's own.
        unsafe {
            let find = || find_shadowed(libraries, symbol).map(|real| *REAL.get_or_init(|| real));
            REAL.get().copied().or_else(find).map_or_else(|| missing(libraries, symbol), |real| real($($argument),*))
        }
    }};
}

/// Exports a function of `libnnopbase.so` that does `$work` first.
macro_rules! watch {
    ($symbol:literal, fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $work:block) => {
        #[unsafe(export_name = $symbol)]
        extern "C-unwind" fn $name($($argument: $type),*) $(-> $result)? {
            hook(|| $work);
            let symbol = CStr::from_bytes_with_nul(concat!($symbol, "\0").as_bytes());
            forward!(OPERATOR_LIBRARY, symbol.unwrap_or_default(), fn($($argument: $type),*) $(-> $result)?)
        }
    };
}

fn real_switch(kind: i32) -> u64 {
    forward!(DUMP_LIBRARY, SWITCH, fn(kind: i32) -> u64)
}

#[unsafe(export_name = "_ZN3Adx18AdumpGetDumpSwitchENS_8DumpTypeE")]
extern "C-unwind" fn dump_switch(kind: i32) -> u64 {
    if kind == OPERATOR_DUMP {
        hook(environment::start_level_l2);
    }
    real_switch(kind) | u64::from(kind == OPERATOR_DUMP && window::is_seam_open())
}

/// Says whether the real function is to have the tensors too: not if only we asked for them.
fn hand_over<S: CxxString>(first: &S, second: &S, tensors: &CxxVector<TensorInfo>, stream: Stream) -> bool {
    if !window::has_opened_seam() {
        return true;
    }
    hook(|| {
        let records: Vec<_> = tensors.items().iter().map(TensorInfo::record).collect();
        // SAFETY: CANN describes the tensors of the operator that it is launching.
        unsafe { seam::hand_over(&first.text(), &second.text(), &records, stream) }
    });
    real_switch(OPERATOR_DUMP) | real_switch(OVERFLOW_DUMP) != 0
}

macro_rules! handover {
    ($symbol:literal, $abi:literal, fn $name:ident($string:ty)) => {
        #[unsafe(export_name = $symbol)]
        extern "C-unwind" fn $name(a: &$string, b: &$string, tensors: &CxxVector<TensorInfo>, stream: Stream) -> i32 {
            if !hand_over(a, b, tensors, stream) {
                return 0;
            }
            forward!(
                DUMP_LIBRARY,
                HANDOVERS[$abi],
                fn(a: &$string, b: &$string, tensors: &CxxVector<TensorInfo>, stream: Stream) -> i32
            )
        }
    };
}

handover!("_ZN3Adx17AdumpDumpTensorV2ERKSsS1_RKSt6vectorINS_12TensorInfoV2ESaIS3_EEPv", 0, fn old_handover(OldString));
handover!(
    "_ZN3Adx17AdumpDumpTensorV2ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES7_RKSt6vectorINS_12TensorInfoV2ESaIS9_EEPv",
    1,
    fn new_handover(NewString)
);

watch!(
    "_Z19InitL2Phase1ContextPKcPP13aclOpExecutor",
    fn first_phase(name: tensortap_text, executor: *mut c_void) {
        environment::start_level_l2();
        seam::planning(&name.read());
    }
);
watch!(
    "_Z19InitL2Phase2ContextPKcP13aclOpExecutor",
    fn second_phase(name: tensortap_text, executor: usize) {
        seam::launching(&name.read(), executor);
    }
);
watch!(
    "_Z19CommonOpExecutorRunPvmP13aclOpExecutorS_",
    fn run(workspace: *mut c_void, workspace_bytes: u64, executor: usize, stream: Stream) -> i32 {
        seam::running();
    }
);

macro_rules! arguments {
    ($($symbol:literal $name:ident => $note:ident($role:ident);)*) => {
        $(watch!($symbol, fn $name(argument: Handle) { seam::$note(Role::$role, argument) });)*
    };
}

arguments! {
    "_ZN2op30AddInputTensorToThreadLocalCtxEPK9aclTensor" const_input => planning_tensor(Input);
    "_ZN2op30AddInputTensorToThreadLocalCtxEP9aclTensor" input => planning_tensor(Input);
    "_ZN2op30AddInputTensorToThreadLocalCtxEPK13aclTensorList" const_inputs => planning_list(Input);
    "_ZN2op30AddInputTensorToThreadLocalCtxEP13aclTensorList" inputs => planning_list(Input);
    "_ZN2op31AddOutputTensorToThreadLocalCtxEPK9aclTensor" const_output => planning_tensor(Output);
    "_ZN2op31AddOutputTensorToThreadLocalCtxEP9aclTensor" output => planning_tensor(Output);
    "_ZN2op31AddOutputTensorToThreadLocalCtxEPK13aclTensorList" const_outputs => planning_list(Output);
    "_ZN2op31AddOutputTensorToThreadLocalCtxEP13aclTensorList" outputs => planning_list(Output);
}
