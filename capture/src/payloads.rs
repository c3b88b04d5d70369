//! The producers' side of storing tensors: copy only what the dump does not hold yet.

use foldhash::{HashMap, HashSet};
use tensortap_format::entry::Payload;
use tensortap_format::{Digest, TensorView};

use crate::writer::{Lifetime, Message, PayloadHead, Writer};

/// Smaller tensors are written again in each step: linking to one would keep its whole segment alive.
const MIN_SHARED_BYTES: usize = 16 << 10;

/// What the writer has been sent. It mirrors the writer's own index, so that no producer waits for an answer.
#[derive(Default)]
pub struct SentPayloads {
    this_step: HashSet<Digest>,
    /// What a step can link to, and how many steps ago each was last met.
    linkable: HashMap<Digest, u32>,
}

impl SentPayloads {
    pub fn for_next_step(mut self, weight_memory: u32) -> Self {
        self.linkable.values_mut().for_each(|age| *age += 1);
        self.linkable.retain(|_, age| *age <= weight_memory);
        Self { linkable: self.linkable, ..Self::default() }
    }

    /// The caller holds a lock on `self` throughout, which keeps the chunks of two tensors apart in the queue.
    pub fn send(&mut self, writer: &Writer, view: &TensorView, digest: Digest, lifetime: Lifetime) {
        if !self.this_step.insert(digest) {
            return;
        }
        if let Some(age) = self.linkable.get_mut(&digest) {
            *age = 0;
            return writer.send(Message::LinkPayload(digest));
        }
        let lifetime = if view.byte_len() < MIN_SHARED_BYTES { Lifetime::Step } else { lifetime };
        if lifetime != Lifetime::Step {
            self.linkable.insert(digest, 0);
        }
        let (dtype, shape, length) = (view.dtype(), view.shape().clone(), view.byte_len());
        writer.send(Message::BeginPayload(PayloadHead { digest, dtype, shape, length, lifetime }));
        view.for_each_chunk(|chunk| writer.send_bytes(chunk));
    }
}

/// The bytes to store for `view`. With `may_transpose`, a transposed matrix is stored as it lies in memory.
pub fn stored_form<'a>(view: TensorView<'a>, may_transpose: bool) -> (TensorView<'a>, Payload) {
    let swapped = (may_transpose && view.contiguous().is_none()).then(|| view.transposed()).flatten();
    let swapped = swapped.filter(|swapped| swapped.contiguous().is_some());
    let transposed = swapped.is_some();
    let stored = swapped.unwrap_or(view);
    let digest = Digest::of(&stored);
    (stored, Payload { digest, transposed })
}
