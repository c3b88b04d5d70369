//! A dump's `.zst` files, of which a few bytes could stand for terabytes.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use super::limits::{LOG_ALLOWANCE, TENSOR_ALLOWANCE, max_expansion};

pub fn open_log(file: File) -> io::Result<impl Read> {
    open(file, LOG_ALLOWANCE)
}

pub fn unpack_segment(file: File, out: &mut File) -> io::Result<u64> {
    io::copy(&mut open(file, TENSOR_ALLOWANCE)?, out)
}

/// Gives no more than the frame says that it holds.
fn open(file: File, allowance: u64) -> io::Result<impl Read> {
    let length = file.metadata()?.len();
    let (mut file, limit) = (BufReader::with_capacity(128 << 10, file), max_expansion(length, allowance));
    let problem = match zstd::zstd_safe::get_frame_content_size(file.fill_buf()?) {
        Ok(Some(size)) if size <= limit => return Ok(zstd::Decoder::with_buffer(file)?.take(size)),
        Ok(Some(size)) => format!("its {length} bytes would unpack to {size}, and the limit is {limit}"),
        Ok(None) => "it does not state its unpacked size".into(),
        Err(_) => return Err(io::Error::other("it is cut short or corrupt")),
    };
    Err(io::Error::other(format!("{problem}. If you trust it, unpack it with zstd -d --rm")))
}
