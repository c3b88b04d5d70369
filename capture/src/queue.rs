//! The bounded lock-free queue between the host's threads and the writer.
//!
//! It is bounded twice: in messages by the channel, and in payload bytes by a budget. A producer that
//! meets either bound waits; nothing is dropped.
//!
//! Waking a thread costs more than recording a small tensor, so the writer naps while the queue is
//! empty, and is woken only by a backlog or by someone who waits for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::Thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, TryRecvError, bounded};

const CAPACITY: usize = 4096;
const WAKING_BACKLOG: usize = 512;
const WAKING_BYTES: usize = 2 << 20;
const NAP: Duration = Duration::from_millis(20);

pub fn queue<M>(budget: usize) -> (Unattached<M>, Consumer<M>) {
    let ((sender, receiver), (freed_sender, freed)) = (bounded(CAPACITY), bounded(1));
    let bytes = Arc::new(AtomicUsize::new(0));
    (Unattached { sender, freed, bytes: bytes.clone(), budget }, Consumer { receiver, freed: freed_sender, bytes })
}

/// The sending end, before it knows which thread to wake.
pub struct Unattached<M> {
    sender: Sender<M>,
    freed: Receiver<()>,
    bytes: Arc<AtomicUsize>,
    budget: usize,
}

impl<M> Unattached<M> {
    pub fn attach(self, consumer: Thread) -> Producer<M> {
        Producer { end: self, consumer }
    }
}

pub struct Producer<M> {
    end: Unattached<M>,
    consumer: Thread,
}

impl<M> Producer<M> {
    /// If the consumer has died, it has said why, and the message is dropped.
    pub fn send(&self, message: M) {
        if self.end.sender.len() >= WAKING_BACKLOG {
            self.consumer.unpark();
        }
        _ = self.end.sender.send(message);
    }

    pub fn send_now(&self, message: M) {
        self.send(message);
        self.consumer.unpark();
    }

    /// Waits until `bytes` more fit in the budget, and takes them. An empty queue admits any size.
    pub fn reserve(&self, bytes: usize) {
        let admit = |held: usize| (held == 0 || held + bytes <= self.end.budget).then_some(held + bytes);
        loop {
            match self.end.bytes.fetch_update(Ordering::AcqRel, Ordering::Acquire, admit) {
                Ok(held) if held < WAKING_BYTES => return,
                Ok(_) => return self.consumer.unpark(),
                Err(_) => self.consumer.unpark(),
            }
            if self.end.freed.recv_timeout(NAP).is_err_and(|error| error.is_disconnected()) {
                return;
            }
        }
    }
}

pub struct Consumer<M> {
    receiver: Receiver<M>,
    freed: Sender<()>,
    bytes: Arc<AtomicUsize>,
}

impl<M> Consumer<M> {
    pub fn try_receive(&self) -> Result<M, TryRecvError> {
        self.receiver.try_recv()
    }

    /// Blocks with no naps, for when nothing is being recorded.
    pub fn receive(&self) -> Option<M> {
        self.receiver.recv().ok()
    }

    pub fn nap(&self) {
        std::thread::park_timeout(NAP);
    }

    /// Gives back bytes that a producer reserved.
    pub fn release(&self, bytes: usize) {
        self.bytes.fetch_sub(bytes, Ordering::AcqRel);
        _ = self.freed.try_send(());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eight_producers_against_a_stalled_consumer_lose_nothing_and_keep_to_the_budget() {
        const EACH: usize = 2 * CAPACITY;
        let (end, consumer) = queue::<usize>(1000);
        let producer = end.attach(std::thread::current());
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    for number in 0..EACH {
                        producer.reserve(100);
                        producer.send(number);
                    }
                });
            }
            std::thread::sleep(Duration::from_millis(100));
            let mut total = 0;
            for _ in 0..8 * EACH {
                total += consumer.receive().unwrap();
                assert!(consumer.bytes.load(Ordering::Acquire) <= 1000);
                consumer.release(100);
            }
            assert_eq!(total, 8 * (0..EACH).sum::<usize>());
        });
    }
}
