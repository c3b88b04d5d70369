//! Running a command to its end, which `llm dump` must outlive to say what was recorded.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGCHLD, SIGINT, SIGTERM};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::WithRawSiginfo;

/// Returns the exit status as a shell would give it. A signal that asks this process to end is the command's.
pub fn run(mut command: Command) -> io::Result<i32> {
    let mut signals = SignalsInfo::<WithRawSiginfo>::new([SIGCHLD, SIGINT, SIGTERM])?;
    let mut child = command.spawn()?;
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
