//! The thread that turns queued messages into files, and the producers' handle on it.

mod budget;
mod file;
mod log;
pub mod private;
mod segment;
mod signals;
mod store;
mod thread;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use crossbeam_channel::Sender;
use tensortap_format::entry::{CallId, Content, Entry, Header, Outcome, Value};
use tensortap_format::{DType, Digest, Shape};

use crate::claim::Claim;
use crate::config::Config;
use crate::course::Course;
use crate::queue::{Producer, queue};
use crate::symbols::Symbols;
pub use signals::block_signals;

/// Most calls hand over one or two at a time, which then need no allocation.
pub type Values = smallvec::SmallVec<[Value<Arc<Content>>; 2]>;

pub enum Message {
    BeginStep(Box<Header>, Arc<Claim>),
    Entry(Entry),
    Values(CallId, Values, Option<Outcome>),
    /// Its bytes follow, with no other payload in between.
    BeginPayload(PayloadHead),
    PayloadBytes(Vec<u8>),
    /// An earlier step stored this payload.
    LinkPayload(Digest),
    /// With the number of texts that end with it.
    EndStep(usize),
    /// Dropped once everything before it is in the files.
    Flush(Sender<()>),
    Exit,
}

pub struct PayloadHead {
    pub digest: Digest,
    pub dtype: DType,
    pub shape: Shape,
    pub length: usize,
    pub lifetime: Lifetime,
}

/// Payloads that live equally long share a segment, so that a later step links to little that it does not need.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    Step,
    Weight,
    UpdatedWeight,
}

/// What the writer tells producers, so that they stop doing work that would be thrown away.
#[derive(Default)]
struct Troubles {
    refusing_payloads: AtomicBool,
    lost_payloads: AtomicBool,
    out_of_budget: AtomicBool,
}

/// Dropping it waits for the files.
pub struct Writer {
    queue: Producer<Message>,
    troubles: Arc<Troubles>,
    thread: Option<JoinHandle<()>>,
}

impl Writer {
    pub fn spawn(config: &Config, course: &Course, symbols: Arc<Symbols>) -> io::Result<Self> {
        let (end, consumer) = queue(config.queue_bytes);
        let troubles = Arc::new(Troubles::default());
        let files = thread::Files::new(config, course, symbols, troubles.clone());
        let thread = std::thread::Builder::new().name("tensortap".into()).spawn(move || files.serve(consumer))?;
        Ok(Self { queue: end.attach(thread.thread().clone()), troubles, thread: Some(thread) })
    }

    pub fn send(&self, message: Message) {
        self.queue.send(message);
    }

    pub fn send_now(&self, message: Message) {
        self.queue.send_now(message);
    }

    pub fn send_bytes(&self, bytes: &[u8]) {
        self.queue.reserve(bytes.len());
        self.queue.send(Message::PayloadBytes(bytes.to_vec()));
    }

    pub fn flush(&self) {
        let (done, wait) = crossbeam_channel::bounded(0);
        self.send_now(Message::Flush(done));
        _ = wait.recv();
    }

    pub fn takes_payloads(&self) -> bool {
        !self.troubles.refusing_payloads.load(Ordering::Relaxed)
    }

    /// Whether payloads were lost since the last call, so that none can be assumed to be on the disk.
    pub fn take_payload_loss(&self) -> bool {
        self.troubles.lost_payloads.swap(false, Ordering::Relaxed)
    }

    pub fn is_out_of_budget(&self) -> bool {
        self.troubles.out_of_budget.load(Ordering::Relaxed)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.send_now(Message::Exit);
        _ = self.thread.take().map(JoinHandle::join);
    }
}
