//! The config that the environment names, and when a program that never calls us gets a session from it.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use serde_json::Value as Json;
use tensortap_capture::Session;
use tensortap_capture::config::{ConfigSource, Level};
use tensortap_capture::device::PerProcess;
use tensortap_capture::device::library::RUNTIME;
use tensortap_format::layout::parse_step_folder;

use crate::boundary::guard;
use crate::logging;
use crate::session::{started_default, tensortap_default_session};

static HAS_MET_CANN: PerProcess<AtomicBool> = PerProcess::new();
static PROGRAM_HAS_OWN_SESSION: AtomicBool = AtomicBool::new(false);

/// What `tensortap dump` was told, if it preloaded the library.
fn launch() -> Option<Json> {
    let launch: Json = serde_json::from_str(&std::env::var("TENSORTAP_LAUNCH").ok()?).ok()?;
    (launch["preloaded"] == true).then_some(launch)
}

fn named_file() -> Option<ConfigSource> {
    let file = std::env::var_os("TENSORTAP_CONFIG").filter(|file| !file.is_empty())?;
    Some(ConfigSource { file: Some(file.into()), ..ConfigSource::default() })
}

fn source() -> Option<ConfigSource> {
    named_file().or_else(|| {
        let launch = launch()?;
        let overrides = launch["overrides"].as_object()?.clone();
        Some(ConfigSource { file: launch["config"].as_str().map(Into::into), overrides })
    })
}

/// A session that is never started, for the default one to be made from.
pub fn template() -> Option<&'static Session> {
    static OPENED: OnceLock<Option<Session>> = OnceLock::new();
    let open = || {
        let source = source()?;
        logging::start();
        let tell = |error: &_| tracing::error!("{error}. The program goes on, and nothing is recorded");
        Session::open(source).inspect_err(tell).ok()
    };
    OPENED.get_or_init(open).as_ref()
}

pub fn is_level_l2() -> bool {
    template().is_some_and(|template| template.config().level == Level::L2)
}

/// Whether `source` is just the file that TENSORTAP_CONFIG names, at level L2.
pub fn is_named_l2_file(source: &ConfigSource) -> bool {
    let path = |source: &ConfigSource| source.file.as_ref()?.canonicalize().ok();
    let is_named = named_file().and_then(|named| path(&named)).is_some_and(|named| Some(named) == path(source));
    is_named && source.overrides.is_empty() && is_level_l2()
}

/// From now on no hook starts the default session.
pub fn leave_to_the_program() {
    PROGRAM_HAS_OWN_SESSION.store(true, Relaxed);
}

/// Capture at level L2 begins when CANN first calls, so a process that runs no operator leaves no files.
pub fn start_level_l2() {
    let has_met_cann = HAS_MET_CANN.get_or_default();
    if !has_met_cann.load(Acquire) {
        if !PROGRAM_HAS_OWN_SESSION.load(Relaxed) && is_level_l2() {
            tensortap_default_session();
        }
        // A thread that skips this block must find the seam open, or its operator would be lost.
        has_met_cann.store(true, Release);
    }
}

/// Only on stderr: a launcher that merely loaded CANN must not touch the dump that its workers wrote.
#[used]
#[unsafe(link_section = ".fini_array")]
static WARN_AT_EXIT: extern "C" fn() = {
    extern "C" fn warn() {
        if guard(|| Ok(was_expected_to_fire()), |_| false) {
            tracing::warn!(
                "the CANN hook never fired in process {}: it ran no aclnn operator, or its CANN cannot be interposed. \
                 For the latter, call tensortap_default_session after aclInit, or use PrecisionDebugger",
                std::process::id()
            );
        }
    }
    warn
};

fn was_expected_to_fire() -> bool {
    let has_runtime = || std::fs::read_to_string("/proc/self/maps").is_ok_and(|maps| maps.contains(RUNTIME[0]));
    let is_command_without_dump = || {
        let launch = launch().filter(|launch| launch["pid"] == std::process::id())?;
        let mut entries = std::fs::read_dir(launch["overrides"]["dump_path"].as_str()?).ok()?.flatten();
        Some(!entries.any(|entry| entry.file_name().to_str().and_then(parse_step_folder).is_some()))
    };
    started_default().is_none()
        && !PROGRAM_HAS_OWN_SESSION.load(Relaxed)
        && source().is_some()
        && (has_runtime() || is_command_without_dump() == Some(true))
        && is_level_l2()
}
