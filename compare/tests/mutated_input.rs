//! The fuzzer's targets and seeds, mutated with a fixed seed and given to the real binary.

// An emulated test cannot start the binary.
#![cfg(target_arch = "x86_64")]

#[path = "../fuzz/targets.rs"]
mod targets;

use std::ffi::OsString;
use std::process::Command;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};
use targets::{TARGETS, Target};

const CASES: u32 = 24;
const WORDS: &[&[u8]] =
    &[b"", b"0", b"-1", b"99999999999999999999", b"4294967296", b"NaN", b"[[[[", b"\"", b"\n", b"../"];

/// Puts the bytes in place of as many, or of the one byte at that place.
type Edit = (Index, Vec<u8>, bool);

fn edits() -> impl Strategy<Value = Vec<Edit>> {
    let bytes = prop_oneof![any::<[u8; 1]>().prop_map(Vec::from), select(WORDS).prop_map(Vec::from)];
    prop::collection::vec((any::<Index>(), bytes, any::<bool>()), 1..3)
}

fn edited(seed: &[u8], edits: Vec<Edit>) -> Vec<u8> {
    let mut input = seed.to_vec();
    for (place, bytes, keeps_length) in edits {
        let start = place.index(input.len());
        let end = input.len().min(start + if keeps_length { bytes.len() } else { 1 });
        input.splice(start..end, bytes);
    }
    input
}

fn run_with_a_memory_cap(arguments: &[OsString]) -> bool {
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -d 500000 && exec "$@""#, "sh", env!("CARGO_BIN_EXE_tensortap")]);
    let done = command.args(arguments).env("RAYON_NUM_THREADS", "1").output().unwrap();
    let said = String::from_utf8_lossy(&done.stderr);
    assert!(matches!(done.status.code(), Some(0..=3)), "{arguments:?}: {}: {said}", done.status);
    done.status.code() != Some(2)
}

fn check(target: &Target) {
    let (work, seeds) = (tempfile::tempdir().unwrap(), target.seeds());
    target.prepare(work.path());
    let run = |input: &[u8]| target.run(input, work.path(), run_with_a_memory_cap);
    for (number, seed) in seeds.iter().enumerate() {
        assert!(run(seed), "seed {number} of {} is refused, and so reaches too little", target.name);
    }
    let config = Config { cases: CASES, failure_persistence: None, max_shrink_iters: 8, ..Config::default() };
    let mut runner = TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let result = runner.run(&(any::<Index>(), edits()), |(seed, edits)| {
        run(&edited(&seeds[seed.index(seeds.len())], edits));
        Ok(())
    });
    result.unwrap_or_else(|error| panic!("{}: {error}", target.name));
}

#[test]
fn each_seed_is_read_and_no_mutation_crashes() {
    TARGETS.iter().for_each(check);
}
