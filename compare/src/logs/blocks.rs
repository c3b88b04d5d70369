//! One pass over a file or a pipe of any length, in constant memory.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::{Error, Result};

/// Small enough to be searched while it is still in the cache.
const BLOCK_BYTES: usize = 512 << 10;
/// Blocks of a longer line overlap by this much, so that anything shorter is whole in one of them.
const OVERLAP_BYTES: usize = 64 << 10;
const COMPRESSED: [&[u8]; 4] = [b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"PK\x03\x04"];

pub struct Block<'a> {
    /// Whole lines, unless one is longer than a block.
    pub bytes: &'a [u8],
    /// Counted from 1.
    pub first_line: usize,
    /// The block holds no line's end, and the next repeats its last bytes.
    pub is_inside_a_line: bool,
}

pub fn read_blocks(path: &Path, mut visit: impl FnMut(&Block) -> Result<()>) -> Result<()> {
    let file = File::open(path).map_err(Error::at(path))?;
    let mut text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
    let (mut buffer, mut filled, mut first_line) = (vec![0; BLOCK_BYTES], 0, 1);
    loop {
        let is_first = first_line == 1 && filled == 0;
        while let count @ 1.. = text.read(&mut buffer[filled..]).map_err(Error::at(path))? {
            filled += count;
        }
        if is_first && COMPRESSED.iter().any(|magic| buffer.starts_with(magic)) {
            return Err(Error::malformed(path, "is compressed; unpack it, or pass it as <(zcat FILE)"));
        }
        if filled < BLOCK_BYTES {
            return visit(&Block { bytes: &buffer[..filled], first_line, is_inside_a_line: false });
        }
        let end = memchr::memrchr(b'\n', &buffer).map(|newline| newline + 1);
        let bytes = &buffer[..end.unwrap_or(filled)];
        visit(&Block { bytes, first_line, is_inside_a_line: end.is_none() })?;
        first_line += memchr::memchr_iter(b'\n', bytes).count();
        let kept = end.unwrap_or(filled - OVERLAP_BYTES)..filled;
        filled = kept.len();
        buffer.copy_within(kept, 0);
    }
}
