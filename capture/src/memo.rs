//! Sparing the summary of memory that has not changed.
//!
//! Weights, and each tensor that passes from one call to the next, are met many times. Where it lies is
//! only a hint that a tensor is the same: the memory is always read, and its hash decides. The hash
//! alone is faster than the summary, and several times faster for a transposed tensor.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tensortap_format::TensorView;
use tensortap_format::entry::{Content, Payload};
use tensortap_format::summary::hash_bytes;

use crate::config::SummaryMode;
use crate::{content, workers};

/// Smaller tensors are summarised as fast as they are looked up.
const MIN_BYTES: usize = 4 << 10;
/// For each of the two generations; about 4 MiB in all.
const MAX_ENTRIES: usize = 4096;

/// From a hash of a tensor's place and layout, to the hash of its memory and its content.
type Generation = HashMap<u64, (u64, Arc<Content>)>;

#[derive(Default)]
pub struct Memo {
    generations: Mutex<[Generation; 2]>,
    hasher: foldhash::quality::RandomState,
}

impl Memo {
    /// `storage` is 0 if unknown. `is_new` says that the memory has just been written.
    pub fn describe(&self, view: &TensorView, mode: SummaryMode, storage: u64, is_new: bool) -> Arc<Content> {
        let memory = view.memory();
        if storage == 0 || view.byte_len() < MIN_BYTES || memory.len() > 2 * view.byte_len() {
            return Arc::new(content::describe(view, mode));
        }
        let key = self.hasher.hash_one((storage, memory.as_ptr(), view.dtype(), view.shape(), view.strides(), mode));
        let hash_memory = || hash_bytes(memory, |job| workers::share(memory.len(), job));
        let known = if is_new { None } else { self.look_up(key) }.map(|known| (hash_memory(), known));
        let hash = match known {
            Some((hash, (known_hash, content))) if hash == known_hash => return content,
            known => known.map(|(hash, _)| hash),
        };
        let content = Arc::new(content::describe(view, mode));
        let hash = hash.or(content.summary.hash.filter(|_| view.contiguous().is_some())).unwrap_or_else(hash_memory);
        Self::insert(&mut self.generations.lock(), key, (hash, content.clone()));
        content
    }

    /// For memory that has no identity, such as a copy from a device. Its digest tells that it was met before.
    pub fn describe_stored(&self, view: &TensorView, mode: SummaryMode, payload: Payload) -> Arc<Content> {
        let describe = || Arc::new(Content { payload: Some(payload), ..content::describe(view, mode) });
        if view.byte_len() < MIN_BYTES {
            return describe();
        }
        let key = self.hasher.hash_one((payload, view.dtype(), view.shape(), mode));
        let known = self.look_up(key).map(|(_, content)| content).filter(|content| content.payload == Some(payload));
        known.unwrap_or_else(|| {
            let content = describe();
            Self::insert(&mut self.generations.lock(), key, (0, content.clone()));
            content
        })
    }

    fn look_up(&self, key: u64) -> Option<(u64, Arc<Content>)> {
        let generations = &mut *self.generations.lock();
        if let Some(old) = generations[1].remove(&key) {
            Self::insert(generations, key, old);
        }
        generations[0].get(&key).cloned()
    }

    fn insert(generations: &mut [Generation; 2], key: u64, entry: (u64, Arc<Content>)) {
        if generations[0].len() == MAX_ENTRIES {
            generations.swap(0, 1);
            generations[0].clear();
        }
        generations[1].remove(&key);
        generations[0].insert(key, entry);
    }
}
