//! The copies that are under way, whatever was recorded after them, and the worker that takes it all in order.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::ReentrantMutex;

use super::ring::Ring;
use super::runtime::Event;
use super::tensor::Memory;
use super::{DeviceError, PerProcess, Runtime};
use crate::config::Config;

/// Each may hold an event, of which some devices have only about a thousand.
const MAX_JOBS: usize = 256;
const NAP: Duration = Duration::from_millis(1);

static BACKLOG: PerProcess<OnceLock<Result<Backlog, DeviceError>>> = PerProcess::new();

type Reader = Box<dyn FnOnce(Result<&[u8], DeviceError>) + Send>;

enum Job {
    Run(Box<dyn FnOnce() + Send>),
    Collect(Piece),
}

/// A part of a tensor, on its way into the pool.
struct Piece {
    address: usize,
    length: usize,
    ring_end: usize,
    event: Option<Event>,
    is_first: bool,
    tensor_length: usize,
    /// Comes with the last piece.
    reader: Option<Reader>,
}

/// One serves the whole process, with the limits of the first config that needs it.
pub struct Backlog {
    runtime: &'static Runtime,
    pool: usize,
    ring: Ring,
    patience: Duration,
    /// The ring's position. Held for a whole tensor, which keeps its pieces together.
    /// Reentrant, since a signal handler may call `exit` meanwhile.
    taken: ReentrantMutex<Cell<usize>>,
    freed: AtomicUsize,
    jobs: Sender<Job>,
    sent: AtomicUsize,
    done: AtomicUsize,
    progress: (Sender<()>, Receiver<()>),
    /// The value of `done` at which someone gave up, so that a hung device costs one wait and not one for each tensor.
    stalled_at: AtomicUsize,
    closed: AtomicBool,
}

/// The backlog, if anything is in it. Whatever is recorded then must queue behind it.
pub fn busy() -> Option<&'static Backlog> {
    existing().filter(|backlog| backlog.done.load(Acquire) < backlog.sent.load(Acquire))
}

/// Waits until all that is in the backlog now has been recorded.
pub fn settle() -> Result<(), DeviceError> {
    let Some(backlog) = busy() else { return Ok(()) };
    let sent = backlog.sent.load(Acquire);
    backlog.wait_until(|| backlog.done.load(Acquire) >= sent)
}

pub fn start(config: &Config) -> Result<&'static Backlog, DeviceError> {
    let runtime = Runtime::loaded()?;
    BACKLOG.get_or_default().get_or_init(|| Backlog::new(runtime, config)).as_ref().map_err(Clone::clone)
}

fn existing() -> Option<&'static Backlog> {
    BACKLOG.get()?.get()?.as_ref().ok()
}

impl Backlog {
    fn new(runtime: &'static Runtime, config: &Config) -> Result<Self, DeviceError> {
        extern "C" fn close() {
            if let Some(backlog) = existing() {
                backlog.closed.store(true, Release);
                // A copy that another thread has begun gets into the backlog first.
                drop(backlog.taken.lock());
            }
            _ = settle();
        }
        let ring = Ring::new(config.pinned_bytes);
        let pool = runtime.pin(ring.capacity())? as usize;
        let (jobs, waiting) = crossbeam_channel::unbounded();
        let worker = std::thread::Builder::new().name("tensortap-copy".into()).spawn(move || serve(waiting));
        worker.map_err(|error| DeviceError::Other(format!("no thread could be started: {error}")))?;
        runtime.settle_before_resets();
        // SAFETY: the handler does not unwind, and the library is never unloaded. Registered this late, it runs
        // before the runtime's own destructors do.
        unsafe { libc::atexit(close) };
        Ok(Self {
            runtime,
            pool,
            ring,
            patience: config.device_timeout,
            taken: ReentrantMutex::default(),
            freed: AtomicUsize::new(0),
            jobs,
            sent: AtomicUsize::new(0),
            done: AtomicUsize::new(0),
            progress: crossbeam_channel::bounded(1),
            stalled_at: AtomicUsize::new(usize::MAX),
            closed: AtomicBool::new(false),
        })
    }

    /// Runs `job` on the worker, after all that came before.
    pub fn then(&self, job: impl FnOnce() + Send + 'static) {
        self.send(Job::Run(Box::new(job)));
    }

    /// Gives the bytes of this moment to `reader`, later and on the worker. It waits only while the pool is full.
    pub fn copy(&self, memory: Memory, reader: Reader) -> Result<(), DeviceError> {
        let taken = self.taken.lock();
        if self.closed.load(Acquire) {
            return Err(DeviceError::Exited);
        }
        match memory {
            Memory::Device { stream, .. } if self.runtime.is_capturing(stream) => return Err(DeviceError::Capturing),
            Memory::Device { start, length, .. } if self.runtime.is_known_to_overrun(start, length) => {
                return Err(DeviceError::Overrun);
            }
            _ => {}
        }
        let (mut reader, tensor_length) = (Some(reader), memory.len());
        for offset in (0..tensor_length.max(1)).step_by(self.ring.largest_piece()) {
            let length = self.ring.largest_piece().min(tensor_length - offset);
            let place = self.ring.place(taken.get(), length);
            self.wait_until(|| self.jobs.len() < MAX_JOBS && self.ring.is_free(&place, self.freed.load(Acquire)))?;
            let address = self.pool + self.ring.offset(place.start);
            // SAFETY: the place is inside the pool and free, and a `Memory` is readable.
            let event = unsafe {
                match memory {
                    Memory::Host(bytes) => {
                        (address as *mut u8).copy_from_nonoverlapping(bytes[offset..].as_ptr(), length);
                        None
                    }
                    Memory::Device { start, stream, .. } => {
                        Some(self.runtime.copy(address as *mut u8, start + offset, length, stream)?)
                    }
                }
            };
            taken.set(place.end);
            let (is_first, reader) = (offset == 0, reader.take_if(|_| offset + length == tensor_length));
            let ring_end = place.end;
            self.send(Job::Collect(Piece { address, length, ring_end, event, is_first, tensor_length, reader }));
        }
        Ok(())
    }

    fn send(&self, job: Job) {
        self.sent.fetch_add(1, Release);
        _ = self.jobs.send(job);
    }

    /// Gives up once the worker has finished nothing for too long: the device may be waiting for this very thread.
    fn wait_until(&self, is_ready: impl Fn() -> bool) -> Result<(), DeviceError> {
        let mut last_progress = None;
        loop {
            let done = self.done.load(Acquire);
            if is_ready() {
                return Ok(());
            }
            let (_, since) = *last_progress
                .insert(last_progress.filter(|&(seen, _)| seen == done).unwrap_or_else(|| (done, Instant::now())));
            if self.stalled_at.load(Acquire) == done || since.elapsed() > self.patience {
                self.stalled_at.store(done, Release);
                return Err(DeviceError::Stalled);
            }
            _ = self.progress.1.recv_timeout(NAP);
        }
    }

    /// `joined` holds the earlier pieces of a tensor that is too large for one.
    fn collect(&self, piece: Piece, joined: &mut Result<Vec<u8>, DeviceError>) {
        let arrived = piece.event.map_or(Ok(()), |event| self.runtime.wait(event));
        // SAFETY: the copy has landed, and the place is not used again before `freed` has passed it.
        let bytes = arrived.map(|()| unsafe { std::slice::from_raw_parts(piece.address as *const u8, piece.length) });
        if piece.is_first {
            if let Some(reader) = piece.reader {
                return reader(bytes);
            }
            let mut whole = Vec::new();
            let reserved = whole.try_reserve_exact(piece.tensor_length).map(|()| whole);
            *joined = reserved.map_err(|_| DeviceError::Other("the host has too little memory for a tensor".into()));
        }
        match (bytes, &mut *joined) {
            (Ok(bytes), Ok(whole)) => whole.extend_from_slice(bytes),
            (Err(error), _) => *joined = Err(error),
            (_, Err(_)) => {}
        }
        if let Some(reader) = piece.reader {
            reader(std::mem::replace(joined, Ok(Vec::new())).as_deref().map_err(Clone::clone));
        }
    }
}

fn serve(jobs: Receiver<Job>) {
    crate::writer::block_signals();
    let mut joined = Ok(Vec::new());
    for job in jobs {
        let backlog = existing().expect("it sent the job");
        let ring_end = if let Job::Collect(piece) = &job { piece.ring_end } else { 0 };
        // A panic has been printed, and leaves a call without its value. The host must not wait for it for ever.
        _ = catch_unwind(AssertUnwindSafe(|| match job {
            Job::Run(job) => job(),
            Job::Collect(piece) => backlog.collect(piece, &mut joined),
        }));
        backlog.freed.fetch_max(ring_end, Release);
        backlog.done.fetch_add(1, Release);
        _ = backlog.progress.0.try_send(());
    }
}
