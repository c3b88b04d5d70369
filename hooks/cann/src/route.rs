//! Choosing the way by which CANN's operators come.

use std::ffi::CStr;
use std::sync::Arc;

use tensortap_capture::Session;
use tensortap_capture::config::CannRoute;
use tensortap_capture::device::Runtime;
use tensortap_capture::device::library::{find, is_interposed};

use crate::DUMP_LIBRARY;
use crate::callback::{self, OfficialDump};

pub const SWITCH: &CStr = c"_ZN3Adx18AdumpGetDumpSwitchENS_8DumpTypeE";
/// `AdumpDumpTensorV2` in the old and the new string ABI.
pub const HANDOVERS: [&CStr; 2] = [
    c"_ZN3Adx17AdumpDumpTensorV2ERKSsS1_RKSt6vectorINS_12TensorInfoV2ESaIS3_EEPv",
    c"_ZN3Adx17AdumpDumpTensorV2ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEES7_RKSt6vectorINS_12TensorInfoV2ESaIS9_EEPv",
];

#[derive(Default)]
pub(crate) enum Route {
    #[default]
    Closed,
    Seam,
    Callback(OfficialDump),
    Failed(String),
}

pub fn is_preloaded() -> bool {
    is_interposed(DUMP_LIBRARY, SWITCH)
}

pub(crate) fn choose(session: &Arc<Session>) -> Result<Route, String> {
    // SAFETY: they are read as plain pointers.
    let has_handover = || HANDOVERS.iter().any(|name| unsafe { find::<*const ()>(DUMP_LIBRARY, name) }.is_some());
    let is_preloaded = is_preloaded();
    match session.config().cann_route {
        CannRoute::Preload if is_preloaded => Ok(Route::Seam),
        CannRoute::Preload => Err("libtensortap.so was not preloaded; use `tensortap dump --level L2`".into()),
        CannRoute::Auto if is_preloaded && has_handover() => Ok(Route::Seam),
        route => {
            Runtime::loaded().map_err(|error| error.to_string())?;
            let reason = match route {
                CannRoute::Callback => "\"cann_route\" asks for it",
                _ if has_handover() => "libtensortap.so was not preloaded, as `tensortap dump --level L2` would do",
                _ => "this CANN is too old for the preloaded hook",
            };
            callback::start(session, reason).map(Route::Callback).map_err(|error| error.to_string())
        }
    }
}
