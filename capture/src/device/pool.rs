//! Pinned host memory that copies land in.

use std::sync::atomic::AtomicUsize;

use super::ring::Ring;

pub struct Pool {
    pub(super) address: usize,
    pub(super) ring: Ring,
    /// The ring's position.
    pub(super) taken: AtomicUsize,
    pub(super) freed: AtomicUsize,
}

impl Pool {
    /// How much memory a pool needs that is to hold `bytes`.
    pub fn size_for(bytes: usize) -> usize {
        Ring::new(bytes).capacity()
    }

    /// # Safety
    /// [`size_for`](Self::size_for) `bytes` at `address` are never freed, and are used for nothing else.
    pub unsafe fn new(address: usize, bytes: usize) -> Self {
        Self { address, ring: Ring::new(bytes), taken: AtomicUsize::new(0), freed: AtomicUsize::new(0) }
    }
}
