//! The content hash. It is a sum, so threads and devices can work on parts in any order.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use fearless_simd::{Level, dispatch};

use super::keys::{HASH_KEYS, PAGE, Stream, WORD_KEYS, mix, random};

const PIECE: usize = 256 * PAGE;

/// The hash that the summary of a tensor with these row-major bytes has. `workers` is as for
/// [`Summary::with_workers`](super::Summary::with_workers).
pub fn hash_bytes(bytes: &[u8], workers: impl Fn(&(dyn Fn() + Sync))) -> u64 {
    let (total, next) = (AtomicU64::new(0), AtomicUsize::new(0));
    let job = || {
        while let start = next.fetch_add(PIECE, Ordering::Relaxed)
            && start < bytes.len()
        {
            let piece = &bytes[start..bytes.len().min(start + PIECE)];
            total.fetch_add(dispatch!(Level::new(), _ => share(piece, start)), Ordering::Relaxed);
        }
    };
    if bytes.len() > PIECE {
        workers(&job)
    } else {
        job()
    }
    total.into_inner()
}

/// The share of `bytes`, which begin on the page boundary `offset`, in their tensor's hash.
#[inline(always)]
pub fn share(bytes: &[u8], offset: usize) -> u64 {
    let mut total = 0u64;
    for (index, page) in bytes.chunks(PAGE).enumerate() {
        let (pairs, rest) = page.as_chunks::<8>();
        let mut sum = 0u64;
        // The same sum. The compiler gives NEON only the first loop, and x86 needs no shuffles for the second.
        if cfg!(target_arch = "aarch64") {
            for (&word, &key) in pairs.as_flattened().as_chunks().0.iter().zip(&WORD_KEYS.0) {
                sum = sum.wrapping_add(u64::from(u32::from_le_bytes(word)) * u64::from(key));
            }
        } else {
            for (&pair, &keys) in pairs.iter().zip(&HASH_KEYS.0) {
                sum = sum.wrapping_add(keyed(pair, keys));
            }
        }
        if !rest.is_empty() {
            let mut padded = [0; 8];
            padded[..rest.len()].copy_from_slice(rest);
            sum = sum.wrapping_add(keyed(padded, HASH_KEYS.0[pairs.len()]));
        }
        total = total.wrapping_add(of_page(sum, offset / PAGE + index));
    }
    total
}

/// The share of the page with this keyed sum.
#[inline(always)]
pub fn of_page(sum: u64, index: usize) -> u64 {
    mix(sum ^ random(Stream::HashPage, index))
}

/// 32-bit words, not 64: modulo 2^64, two flipped top bits would cancel.
#[inline(always)]
fn keyed(pair: [u8; 8], keys: u64) -> u64 {
    const LOW: u64 = u32::MAX as u64;
    let words = u64::from_le_bytes(pair);
    ((words & LOW) * (keys & LOW)).wrapping_add((words >> 32) * (keys >> 32))
}
