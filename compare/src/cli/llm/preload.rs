//! Running a command with libtensortap.so preloaded.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGTERM};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

use crate::{Error, Result};

const LIBRARY: &str = "libtensortap";

/// Beside this binary, as cargo leaves it, or in the Python package that was installed with it.
pub fn find_library() -> Result<PathBuf> {
    let binary = env::current_exe().map_err(Error::at(Path::new("/proc/self/exe")))?;
    let (beside, prefix) = (binary.with_file_name(""), binary.with_file_name(".."));
    let pythons = ["lib", "lib64"].into_iter().flat_map(|lib| entries(&prefix.join(lib), "python"));
    let packages = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|folder| python.join(folder)));
    let folders = [beside].into_iter().chain(packages.chain([prefix.clone()]).map(|folder| folder.join("tensortap")));
    let mut candidates = folders.flat_map(|folder| entries(&folder, LIBRARY)).filter(|path| {
        // The wheel puts Python's own suffix on the name.
        path.extension().is_some_and(|end| end == "so") && path.file_prefix().is_some_and(|start| start == LIBRARY)
    });
    candidates.find_map(|path| path.canonicalize().ok()).ok_or_else(|| {
        let binary = binary.display();
        Error::Usage(format!("{LIBRARY}.so was not found; put it beside {binary}, or install the package again"))
    })
}

fn entries(folder: &Path, start: &str) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    all.filter(|entry| entry.file_name().to_string_lossy().starts_with(start)).map(|entry| entry.path()).collect()
}

/// Returns the exit status as a shell would give it. A signal that asks this process to end is the command's.
pub fn run(mut command: Command, library: &Path) -> io::Result<i32> {
    // The loader splits LD_PRELOAD at these, and has no quoting.
    let has_separator = library.to_string_lossy().contains([' ', ':']);
    let scratch = has_separator.then(tempfile::tempdir).transpose()?;
    let link = scratch.as_ref().map(|scratch| scratch.path().join(LIBRARY).with_extension("so"));
    link.as_ref().map(|link| std::os::unix::fs::symlink(library, link)).transpose()?;
    let mut preload = OsString::from(link.as_deref().unwrap_or(library));
    preload.extend(env::var_os("LD_PRELOAD").into_iter().flat_map(|others| [":".into(), others]));

    let mut signals = SignalsInfo::<WithRawSiginfo>::new([SIGCHLD, SIGINT, SIGTERM])?;
    let mut child = command.env("LD_PRELOAD", preload).spawn()?;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status.code().unwrap_or(128 + status.signal().unwrap_or(0)));
        }
        // A positive code means the kernel, and so Ctrl-C, which the command gets from the terminal itself.
        let sent = signals.wait().filter(|signal| signal.si_signo != SIGCHLD && signal.si_code <= 0);
        for signal in sent.filter_map(|signal| Signal::from_named_raw(signal.si_signo)) {
            _ = kill_process(Pid::from_child(&child), signal);
        }
    }
}
