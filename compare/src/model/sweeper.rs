//! Pages of a mapped file count as the process's memory once they are read. This gives them back.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use super::StoredFile;

/// Less is not worth a system call.
const LEAST_BYTES: usize = 1 << 20;
/// A larger tensor is swept while it is read, too.
const MOST_BYTES_KEPT: usize = 64 << 20;
const INTERVAL: Duration = Duration::from_millis(10);

/// Lives as long as one tensor is read.
pub struct Sweeper {
    file: Arc<StoredFile>,
    bytes: Range<usize>,
    /// Dropping it ends the thread.
    _running: Option<Sender<()>>,
}

impl Sweeper {
    /// A reader that goes back and forth, as over a transposed tensor, would fetch each page many times.
    pub fn new(file: &Arc<StoredFile>, bytes: Range<usize>, is_read_in_order: bool) -> Option<Self> {
        let start = || {
            let ((running, ended), file, bytes) = (channel(), file.clone(), bytes.clone());
            let sweep = move || {
                while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    file.release(&bytes);
                }
            };
            std::thread::Builder::new().spawn(sweep).ok().map(|_| running)
        };
        let running = (is_read_in_order && bytes.len() > MOST_BYTES_KEPT).then(start).flatten();
        (bytes.len() >= LEAST_BYTES).then(|| Self { file: file.clone(), bytes, _running: running })
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        self.file.release(&self.bytes);
    }
}
