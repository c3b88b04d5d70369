//! The copies that are under way, whatever was recorded after them, and the worker that takes it all in order.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::{Mutex, ReentrantMutex};

use super::parcel::{Launched, Order};
use super::piece::{Arrival, Piece, Reader, mark_at};
use super::ring::ALIGNMENT;
use super::tensor::DeviceMemory;
use super::{DeviceError, PerProcess, Pool, Runtime};
use crate::config::Config;

/// Each may hold an event, of which some devices have only about a thousand.
const MAX_JOBS_WITH_EVENTS: usize = 256;
/// Bounds the host's memory.
const MAX_JOBS: usize = 1 << 16;
const NAP: Duration = Duration::from_millis(1);

static BACKLOG: PerProcess<OnceLock<Result<Backlog, DeviceError>>> = PerProcess::new();

enum Job {
    Run(Box<dyn FnOnce() + Send>),
    Collect(Piece),
}

/// One serves the whole process.
pub struct Backlog {
    /// With the size of the first config that needs it.
    cann_pool: OnceLock<Result<Pool, DeviceError>>,
    /// That of the latest config to need the backlog.
    limits: Mutex<Limits>,
    /// Held for a whole tensor, which keeps its pieces together.
    /// Reentrant, since a signal handler may call `exit` meanwhile.
    launching: ReentrantMutex<()>,
    jobs: Sender<Job>,
    sent: AtomicUsize,
    done: AtomicUsize,
    progress: (Sender<()>, Receiver<()>),
    /// The value of `done` at which someone gave up, so that a hung device costs one wait and not one for each tensor.
    stalled_at: AtomicUsize,
    /// Whether the worker waits for the device. A slow disk also holds it up, and is waited for.
    awaits_device: AtomicBool,
    closed: AtomicBool,
}

#[derive(Clone, Copy, Default)]
struct Limits {
    pinned_bytes: usize,
    patience: Duration,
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
    let backlog = BACKLOG.get_or_default().get_or_init(Backlog::new).as_ref().map_err(Clone::clone)?;
    *backlog.limits.lock() = Limits { pinned_bytes: config.pinned_bytes, patience: config.device_timeout };
    Ok(backlog)
}

fn existing() -> Option<&'static Backlog> {
    BACKLOG.get()?.get()?.as_ref().ok()
}

impl Backlog {
    fn new() -> Result<Self, DeviceError> {
        let (jobs, waiting) = crossbeam_channel::unbounded();
        let worker = std::thread::Builder::new().name("tensortap-copy".into()).spawn(move || serve(waiting));
        worker.map_err(|error| DeviceError::Other(format!("no thread could be started: {error}")))?;
        Ok(Self {
            cann_pool: OnceLock::new(),
            limits: Mutex::default(),
            launching: ReentrantMutex::default(),
            jobs,
            sent: AtomicUsize::new(0),
            done: AtomicUsize::new(0),
            progress: crossbeam_channel::bounded(1),
            stalled_at: AtomicUsize::new(usize::MAX),
            awaits_device: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        })
    }

    /// Runs `job` on the worker, after all that came before.
    pub fn then(&self, job: impl FnOnce() + Send + 'static) -> Result<(), DeviceError> {
        self.wait_until(|| self.jobs.len() < MAX_JOBS)?;
        self.send(Job::Run(Box::new(job)));
        Ok(())
    }

    /// Gives the bytes of this moment to `reader`, later and on the worker. It waits only while the pool is full.
    pub fn copy(
        &'static self,
        DeviceMemory { start, length, stream }: DeviceMemory,
        reader: Reader,
    ) -> Result<(), DeviceError> {
        let runtime = Runtime::loaded()?;
        let pool = self.cann_pool.get_or_init(|| self.pin(runtime)).as_ref().map_err(Clone::clone)?;
        let _launching = self.begin_launching()?;
        if runtime.is_capturing(stream) {
            return Err(DeviceError::Capturing);
        }
        if runtime.is_known_to_overrun(start, length) {
            return Err(DeviceError::Overrun);
        }
        self.in_pieces(pool, length, false, reader, |offset, address, length| {
            // SAFETY: the place is inside the pool and free, and a `DeviceMemory` is readable.
            let event = unsafe { runtime.copy(address as *mut u8, start + offset, length, stream) };
            event.map(|event| Arrival::Event(runtime, event)).map_err(|error| (error, Arrival::Already))
        })
    }

    /// As [`copy`](Self::copy), for a parcel that `launch` sends.
    pub fn receive(
        &self,
        pool: &'static Pool,
        length: usize,
        mut launch: impl FnMut(Order) -> Launched,
        reader: Reader,
    ) -> Result<(), DeviceError> {
        let _launching = self.begin_launching()?;
        self.in_pieces(pool, length, true, reader, |_, address, length| {
            // SAFETY: the place has room for a mark, and is free.
            unsafe { mark_at(address + length) }.store(0, Release);
            let start = address - pool.address;
            let launched = launch(Order { start, length, mark: start + length });
            let arrival = if launched.mark { Arrival::Mark(address + length) } else { Arrival::Already };
            if launched.bytes && launched.mark { Ok(arrival) } else { Err((DeviceError::Refused, arrival)) }
        })
    }

    fn pin(&self, runtime: &Runtime) -> Result<Pool, DeviceError> {
        extern "C" fn close() {
            if let Some(backlog) = existing() {
                backlog.closed.store(true, Release);
                // A copy that another thread has begun gets into the backlog first.
                let patience = backlog.limits.lock().patience;
                drop(backlog.launching.try_lock_for(patience));
            }
            _ = settle();
        }
        let bytes = self.limits.lock().pinned_bytes;
        let address = runtime.pin(Pool::size_for(bytes))? as usize;
        runtime.settle_before_resets();
        // SAFETY: the handler does not unwind, and the library is never unloaded. Registered this late, it runs
        // before the runtime's own destructors do. The memory is new, and is never freed.
        unsafe {
            libc::atexit(close);
            Ok(Pool::new(address, bytes))
        }
    }

    fn begin_launching(&self) -> Result<impl Drop, DeviceError> {
        let launching = self.launching.lock();
        if self.closed.load(Acquire) { Err(DeviceError::Exited) } else { Ok(launching) }
    }

    /// `launch` is given a piece's offset, its address and its length. If it fails, it still says when the room is free.
    fn in_pieces(
        &self,
        pool: &'static Pool,
        tensor_length: usize,
        is_marked: bool,
        reader: Reader,
        mut launch: impl FnMut(usize, usize, usize) -> Result<Arrival, (DeviceError, Arrival)>,
    ) -> Result<(), DeviceError> {
        let (mark_room, max_jobs) = if is_marked { (ALIGNMENT, MAX_JOBS) } else { (0, MAX_JOBS_WITH_EVENTS) };
        let (mut reader, largest) = (Some(reader), pool.ring.largest_piece() - mark_room);
        for offset in (0..tensor_length.max(1)).step_by(largest) {
            let length = largest.min(tensor_length - offset);
            let place = pool.ring.place(pool.taken.load(Relaxed), length + mark_room);
            self.wait_until(|| self.jobs.len() < max_jobs && pool.ring.is_free(&place, pool.freed.load(Acquire)))?;
            pool.taken.store(place.end, Relaxed);
            let address = pool.address + pool.ring.offset(place.start);
            let (result, arrival) = match launch(offset, address, length) {
                Ok(arrival) => (Ok(()), arrival),
                Err((error, arrival)) => (Err(error), arrival),
            };
            let reader = reader.take_if(|_| result.is_ok() && offset + length == tensor_length);
            let (is_first, ring_end) = (offset == 0, place.end);
            self.send(Job::Collect(Piece {
                pool,
                address,
                length,
                ring_end,
                arrival,
                is_first,
                tensor_length,
                reader,
            }));
            result?;
        }
        Ok(())
    }

    fn send(&self, job: Job) {
        self.sent.fetch_add(1, Release);
        _ = self.jobs.send(job);
    }

    /// Gives up once nothing has arrived for too long: the device may be waiting for this very thread. At exit so may
    /// the worker, for a lock that a signal interrupted this thread with.
    fn wait_until(&self, is_ready: impl Fn() -> bool) -> Result<(), DeviceError> {
        let mut last_progress = None;
        loop {
            let done = self.done.load(Acquire);
            if is_ready() {
                return Ok(());
            }
            let may_hang = self.awaits_device.load(Acquire) || self.closed.load(Acquire);
            last_progress = last_progress.filter(|&(seen, _)| seen == done && may_hang);
            let (_, since) = *last_progress.get_or_insert_with(|| (done, Instant::now()));
            if may_hang && (self.stalled_at.load(Acquire) == done || since.elapsed() > self.limits.lock().patience) {
                self.stalled_at.store(done, Release);
                return Err(DeviceError::Stalled);
            }
            _ = self.progress.1.recv_timeout(NAP);
        }
    }
}

fn serve(jobs: Receiver<Job>) {
    crate::writer::block_signals();
    let mut joined = Ok(Vec::new());
    for job in jobs {
        let backlog = existing().expect("it sent the job");
        let room = if let Job::Collect(piece) = &job { Some((piece.pool, piece.ring_end)) } else { None };
        // A panic has been printed, and leaves a call without its value. The host must not wait for it for ever.
        _ = catch_unwind(AssertUnwindSafe(|| match job {
            Job::Run(job) => job(),
            Job::Collect(piece) => piece.collect(&mut joined, &backlog.awaits_device),
        }));
        room.inspect(|(pool, ring_end)| _ = pool.freed.fetch_max(*ring_end, Release));
        backlog.done.fetch_add(1, Release);
        _ = backlog.progress.0.try_send(());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::ConfigSource;

    #[test]
    fn a_worker_that_waits_for_the_disk_is_not_taken_for_a_hung_device() {
        let overrides = [("dump_path".into(), "unused".into())].into_iter().collect();
        let config =
            Config { device_timeout: Duration::ZERO, ..ConfigSource { file: None, overrides }.load().unwrap() };
        start(&config).unwrap().then(|| std::thread::sleep(50 * NAP)).unwrap();
        settle().unwrap();
        assert!(busy().is_none());
    }
}
