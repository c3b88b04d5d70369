//! The static members of `atb::Probe` and `atb_speed::SpeedProbe`, under their C++ names for both string ABIs.
//!
//! libatb has do-nothing versions, which these replace when the library is preloaded. With no capture asked for,
//! these answer as libatb's do.

use std::ffi::c_void;

use tensortap_atb::{HostTensor, Probe};

use crate::boundary::guard;
use crate::cxx::{CxxString, CxxVector, NewString, OldString};
use crate::logging;

#[inline]
fn ask<T: Default>(work: impl FnOnce(&Probe) -> T) -> T {
    let answer = || Ok(Probe::current(prepare).map(work).unwrap_or_default());
    guard(answer, |bug| {
        if_running(|probe| probe.add_gap(&bug.to_string()));
        T::default()
    })
}

fn if_running(work: impl FnOnce(&Probe)) {
    guard(|| Ok(Probe::running().map(work)), |_| None);
}

fn prepare() {
    extern "C" fn finish() {
        if_running(Probe::finish);
    }
    logging::start();
    // SAFETY: the handler does not unwind, and the library is linked so that it is never unloaded.
    unsafe { libc::atexit(finish) };
}

/// ATB's pointer to a host buffer, which is NULL or good until the call returns.
#[repr(transparent)]
struct Buffer(*const u8);

impl Buffer {
    fn bytes(&self, size: u64) -> &[u8] {
        // SAFETY: only ATB makes values of this type, and it passes the buffer's size with it.
        if self.0.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(self.0, size as usize) } }
    }
}

/// Functions with no string among their arguments have one name.
macro_rules! export {
    ($($name:literal ($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        const _: () = {
            #[unsafe(export_name = concat!("_ZN3atb5Probe", $name))]
            extern "C" fn exported($($argument: $type),*) $(-> $result)? $body
        };
    )*};
}

/// The others have two. Between the brackets is what follows the first string in each, and `Text` is that ABI's string.
macro_rules! export_for_both_abis {
    ($($name:literal [$old:literal, $new:literal] $arguments:tt $(-> $result:ty)? $body:block)*) => {$(
        const _: () = {
            type Text = OldString;
            #[unsafe(export_name = concat!($name, "RKSs", $old))]
            extern "C" fn exported $arguments $(-> $result)? $body
        };
        const _: () = {
            type Text = NewString;
            #[unsafe(export_name = concat!($name, "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE", $new))]
            extern "C" fn exported $arguments $(-> $result)? $body
        };
    )*};
}

export! {
    "21IsExecuteCountInRangeEm" (count: u64) -> bool { ask(|probe| probe.selection().wants_count(count)) }
    "18IsSaveTensorBeforeEv" () -> bool { ask(|probe| probe.selection().wants_before()) }
    "17IsSaveTensorAfterEv" () -> bool { ask(|probe| probe.selection().wants_after()) }
    "16IsSaveTensorDataEv" () -> bool { ask(|probe| probe.selection().wants_bytes()) }
    "11IsSaveParamEv" () -> bool { ask(|probe| probe.selection().wants_parameters()) }
    "12IsSaveTilingEv" () -> bool { ask(Probe::wants_tiling) }
    "26ReportOperationGraphEnableEv" () -> bool { ask(Probe::wants_graphs) }
    // Without this one, paths name no token.
    "16IsSaveTensorDescEv" () -> bool { ask(|_| true) }
    // No ATB since CANN 8.0 asks these three. The other gates filter anyway.
    "11IsSaveChildEv" () -> bool { ask(|_| true) }
    "14IsSaveIntensorEv" () -> bool { ask(|_| true) }
    "15IsSaveOuttensorEv" () -> bool { ask(|_| true) }
    // It comes in the middle of a pass, and only from CANN 8.3 on. `Probe::may_want` reads the config instead.
    "12UpdateConfigEv" () {}
    // Timings, test cases and ATB's own overflow check stay off.
    "30ReportOperationStatisticEnableEv" () -> bool { false }
    "29ReportOperationIOTensorEnableEv" () -> bool { false }
    "26ReportKernelIOTensorEnableEv" () -> bool { false }
    "15IsOverflowCheckEv" () -> bool { false }
    "14IsOverflowStopEv" () -> bool { false }
}

export_for_both_abis! {
    "_ZN3atb5Probe16IsTensorNeedSaveERKSt6vectorIlSaIlEE" ["", ""] (ids: &CxxVector<i64>, class: &Text) -> bool {
        ask(|probe| probe.may_want(ids.items(), class.bytes()))
    }
    "_ZN3atb5Probe25IsSaveTensorInSpecificDirE" ["", ""] (folder: &Text) -> bool {
        !ask(|probe| !probe.selection().wants_path(folder.bytes()))
    }
    "_ZN3atb5Probe10SaveTensorE" ["S2_S2_PKvmS2_", "S8_S8_PKvmS8_"]
    (format: &Text, dtype: &Text, dims: &Text, data: Buffer, size: u64, path: &Text) {
        ask(|probe| {
            let (format, dtype, dims) = (&format.text(), &dtype.text(), &dims.text());
            probe.save_tensor(path.bytes(), &HostTensor { format, dtype, dims, bytes: data.bytes(size) });
        })
    }
    "_ZN3atb5Probe9SaveParamE" ["S2_", "S8_"] (json: &Text, path: &Text) {
        ask(|probe| probe.save_parameters(path.bytes(), &json.text()))
    }
    "_ZN3atb5Probe10SaveTilingEPKhm" ["", ""] (data: Buffer, size: u64, path: &Text) {
        ask(|probe| probe.save_tiling(path.bytes(), data.bytes(size)))
    }
    "_ZN3atb5Probe20ReportOperationGraphE" ["S2_", "S8_"] (_name: &Text, json: &Text) {
        ask(|probe| probe.save_graph(json.bytes()))
    }
    "_ZN9atb_speed10SpeedProbe21IsReportModelTopoInfoE" ["", ""] (name: &Text) -> bool {
        ask(|probe| probe.wants_model(name.bytes()))
    }
    "_ZN9atb_speed10SpeedProbe19ReportModelTopoInfoE" ["S2_", "S8_"] (name: &Text, json: &Text) {
        ask(|probe| probe.save_model(&name.text(), json.bytes()))
    }
    // Behind gates that stay closed.
    "_ZN3atb5Probe29ReportOperationSetupStatisticEm" ["S2_", "S8_"] (_count: usize, _name: &Text, _times: &Text) {}
    "_ZN3atb5Probe31ReportOperationExecuteStatisticEm" ["S2_", "S8_"] (_count: usize, _name: &Text, _times: &Text) {}
    "_ZN3atb5Probe23ReportOperationIOTensorEm"
    ["S2_RKSt6vectorINS0_6TensorESaIS4_EES8_", "S8_RKSt6vectorINS0_6TensorESaISA_EESE_"]
    (_count: usize, _name: &Text, _param: &Text, _inputs: *const c_void, _outputs: *const c_void) {}
    "_ZN3atb5Probe20ReportKernelIOTensorEm"
    ["S2_RKSt6vectorINS0_6TensorESaIS4_EES8_", "S8_RKSt6vectorINS0_6TensorESaISA_EESE_"]
    (_count: usize, _name: &Text, _param: &Text, _inputs: *const c_void, _outputs: *const c_void) {}
    "_ZN3atb5Probe20ReportOverflowKernelE" ["", ""] (_path: &Text) {}
}
