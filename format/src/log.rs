//! The framing of a record log: a preamble, then entries, each with its length and checksum.

use std::io::{self, Read};

use crate::entry::Entry;

const MAGIC: [u8; 8] = *b"TENSRTAP";
pub const VERSION: u32 = 1;
const FRAME_HEAD: usize = 8;
/// Far above any real entry.
const MAX_ENTRY_BYTES: usize = 64 << 20;
/// The buffer grows only as bytes arrive, so that a damaged length sizes no allocation.
const GROWTH_BYTES: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error("it is not a tensortap record log")]
    NotALog,
    #[error("it has format version {0}, and this tensortap reads version {VERSION}: upgrade tensortap")]
    Version(u32),
    #[error("it is cut short at byte {0}")]
    Cut(u64),
    #[error("it is corrupt at byte {offset}: {cause}")]
    Corrupt { offset: u64, cause: String },
}

pub fn write_preamble(out: &mut Vec<u8>) {
    out.extend(MAGIC);
    out.extend(VERSION.to_le_bytes());
}

pub fn write_entry(entry: &Entry, out: &mut Vec<u8>) {
    let start = out.len();
    out.extend([0; FRAME_HEAD]);
    postcard::to_io(entry, &mut *out).expect("entries serialise, and a Vec takes any write");
    let (head, body) = out[start..].split_at_mut(FRAME_HEAD);
    head[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
    head[4..].copy_from_slice(&crc32fast::hash(body).to_le_bytes());
}

pub struct LogReader<R> {
    source: R,
    offset: u64,
    buffer: Vec<u8>,
}

impl<R: Read> LogReader<R> {
    pub fn new(source: R) -> Result<Self, LogError> {
        let mut reader = Self { source, offset: 0, buffer: Vec::new() };
        match reader.take(MAGIC.len())? {
            magic if magic == MAGIC => {}
            // The writer died between reserving the file and its first write.
            magic if magic == [0; 8] => return Err(LogError::Cut(0)),
            _ => return Err(LogError::NotALog),
        }
        match reader.take_u32()? {
            VERSION => Ok(reader),
            0 => Err(LogError::Cut(MAGIC.len() as u64)),
            version => Err(LogError::Version(version)),
        }
    }

    /// The next entry. There is none after [`Entry::End`], and a log that stops before that is an error.
    pub fn read_entry(&mut self) -> Result<Entry, LogError> {
        let offset = self.offset;
        let corrupt = |cause: String| LogError::Corrupt { offset, cause };
        let (length, checksum) = (self.take_u32()? as usize, self.take_u32()?);
        if length == 0 {
            return Err(LogError::Cut(offset));
        }
        if length > MAX_ENTRY_BYTES {
            return Err(corrupt(format!(
                "an entry claims {length} bytes, and the limit is {} MiB",
                MAX_ENTRY_BYTES >> 20
            )));
        }
        let body = self.take(length)?;
        if crc32fast::hash(body) != checksum {
            return Err(corrupt("an entry fails its checksum".into()));
        }
        postcard::from_bytes(body).map_err(|error| corrupt(error.to_string()))
    }

    /// An error for an entry that was whole and yet made no sense.
    pub fn corrupt(&self, cause: &str) -> LogError {
        LogError::Corrupt { offset: self.offset, cause: cause.into() }
    }

    fn take_u32(&mut self) -> Result<u32, LogError> {
        Ok(u32::from_le_bytes(self.take(4)?.try_into().expect("four bytes were taken")))
    }

    fn take(&mut self, length: usize) -> Result<&[u8], LogError> {
        self.buffer.clear();
        while self.buffer.len() < length {
            let filled = self.buffer.len();
            self.buffer.resize(length.min(filled + GROWTH_BYTES), 0);
            self.source.read_exact(&mut self.buffer[filled..]).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => LogError::Cut(self.offset),
                _ => LogError::Corrupt { offset: self.offset, cause: error.to_string() },
            })?;
        }
        self.offset += length as u64;
        Ok(&self.buffer)
    }
}
