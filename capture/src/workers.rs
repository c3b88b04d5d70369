//! Sharing the summary of a large tensor among threads.
//!
//! The threads last for one tensor. A pool would have to be rebuilt after each fork, and borrowing the
//! host's OpenMP pool could start one that makes the host's forked children hang.

use std::sync::OnceLock;

/// Reading memory stops getting faster at about this many threads, and a host runs one process per card.
const MAX_THREADS: usize = 8;
/// Several times what it costs to start a thread.
const BYTES_PER_THREAD: usize = 4 << 20;

/// Runs `job` on the calling thread, and at the same time on as many others as `bytes` of work can pay for.
pub fn share(bytes: usize, job: &(dyn Fn() + Sync)) {
    static CORES: OnceLock<usize> = OnceLock::new();
    let cores = *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from));
    std::thread::scope(|scope| {
        for _ in 1..(bytes / BYTES_PER_THREAD).min(cores).min(MAX_THREADS) {
            // If no thread can be had, this one does all the work.
            _ = std::thread::Builder::new().spawn_scoped(scope, job);
        }
        job();
    });
}
