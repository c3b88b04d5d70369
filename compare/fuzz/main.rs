//! The libFuzzer program behind `run.sh`. `TARGET` names what it fuzzes, and `WORK` an empty folder.

#![no_main]

mod targets;

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::LazyLock;

use targets::{TARGETS, Target};

static CHOSEN: LazyLock<(&Target, PathBuf)> = LazyLock::new(|| {
    let [name, work] = ["TARGET", "WORK"].map(|variable| env::var(variable).expect("run.sh sets it"));
    let target = TARGETS.iter().find(|target| target.name == name).expect("TARGET is a folder in seeds/");
    target.prepare(work.as_ref());
    (target, work.into())
});

fn run_in_this_process(arguments: &[OsString]) -> bool {
    tensortap_compare::cli::main(["tensortap".into()].into_iter().chain(arguments.iter().cloned())) != ExitCode::from(2)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    CHOSEN.0.run(input, &CHOSEN.1, run_in_this_process);
});
