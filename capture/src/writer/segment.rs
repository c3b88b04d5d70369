//! A file of payloads, which becomes valid safetensors when it is sealed.
//!
//! The header comes first and is known last, so room is kept for it and padded with spaces.

use std::fmt::Write;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use tensortap_format::entry::Location;
use tensortap_format::layout::SegmentId;

use super::PayloadHead;
use super::file::{FinishedFile, GrowingFile};

/// A new segment is begun past this size, so that files stay easy to copy and to unpack.
const MAX_BYTES: u64 = 2 << 30;
/// Enough for the header line of a tensor of a dozen dimensions.
const MAX_LINE_BYTES: usize = 400;

pub struct Segment {
    id: SegmentId,
    file: GrowingFile,
    header_room: usize,
    header: String,
    /// Where the last whole payload ends.
    whole_length: u64,
}

impl Segment {
    pub fn create(folder: &Path, id: SegmentId, header_room: usize) -> io::Result<Self> {
        let mut file = GrowingFile::create(folder.join(id.file_name()))?;
        let mut start = (header_room as u64).to_le_bytes().to_vec();
        start.resize(start.len() + header_room, b' ');
        file.append(&start)?;
        Ok(Self { id, whole_length: file.len(), file, header_room, header: String::new() })
    }

    pub fn id(&self) -> SegmentId {
        self.id
    }

    pub fn header_bytes(&self) -> usize {
        self.header.len()
    }

    pub fn has_room_for(&self, head: &PayloadHead) -> bool {
        self.header.len() + line_bytes_at_most(head) <= self.header_room && self.file.len() < MAX_BYTES
    }

    pub fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.append(bytes)
    }

    /// Declares that the bytes appended since the last payload are this one.
    pub fn commit(&mut self, head: &PayloadHead) -> Location {
        let offset = std::mem::replace(&mut self.whole_length, self.file.len());
        let start = offset as usize - size_of::<u64>() - self.header_room;
        let mut shape: Vec<usize> = head.shape.iter().map(|&length| length as usize).collect();
        shape.extend(head.dtype.is_complex().then_some(2));
        let (dtype, offsets) = (head.dtype.component().safetensors_name(), [start, start + head.length]);
        let info = serde_json::json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets });
        let separator = if self.header.is_empty() { "" } else { "," };
        _ = write!(self.header, "{separator}\"{}\":{info}", head.digest);
        Location { segment: self.id, offset, length: head.length as u64 }
    }

    pub fn seal(self) -> io::Result<FinishedFile> {
        let finished = self.file.finish(self.whole_length)?;
        finished.file.write_all_at(format!("{{{}}}", self.header).as_bytes(), size_of::<u64>() as u64)?;
        Ok(finished)
    }
}

pub fn line_bytes_at_most(head: &PayloadHead) -> usize {
    MAX_LINE_BYTES * (1 + head.shape.len() / 12)
}
