use std::io;

use super::file::FinishedFile;

/// Payloads may use this share of the budget. The rest keeps statistics coming after they stop.
const PAYLOAD_SHARE: f64 = 0.9;

/// How much of `max_size_mib` this process has used.
pub struct Budget {
    limit: Option<u64>,
    spent: u64,
}

impl Budget {
    pub fn new(limit: Option<u64>) -> Self {
        Self { limit, spent: 0 }
    }

    pub fn spend_on_log(&mut self, bytes: u64) -> io::Result<()> {
        self.spend(bytes, 1.0)
    }

    pub fn spend_on_payload(&mut self, bytes: u64) -> io::Result<()> {
        self.spend(bytes, PAYLOAD_SHARE)
    }

    /// Packs a file, and takes back what that saves.
    pub fn pack(&mut self, file: FinishedFile) -> FinishedFile {
        let before = file.length;
        let packed = file.packed();
        self.spent = (self.spent + packed.length).saturating_sub(before);
        packed
    }

    fn spend(&mut self, bytes: u64, share: f64) -> io::Result<()> {
        if self.limit.is_some_and(|limit| (self.spent + bytes) as f64 > limit as f64 * share) {
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, Spent));
        }
        self.spent += bytes;
        Ok(())
    }
}

#[derive(Debug, thiserror::Error)]
#[error("the size budget (max_size_mib) is spent")]
pub struct Spent;
