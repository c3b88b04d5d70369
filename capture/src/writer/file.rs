//! A file that only grows, written through a sliding memory map.
//!
//! A store to a mapped page for which the disk has no room is a SIGBUS in the host. So space is reserved
//! before it is mapped, and where a reservation is no promise, plain writes are used.

use std::fs::{self, File};
use std::io::{self, BufReader, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use memmap2::{Advice, MmapMut, MmapOptions};
use rustix::fs::{FallocateFlags, fallocate, fstatfs};
use tensortap_format::layout;

use super::private::{self, file_options};

/// Mapped pages count as the host's memory, so the window stays small.
const MAX_WINDOW: u64 = 4 << 20;
const MIN_WINDOW: u64 = 128 << 10;
/// ext2 to ext4, XFS, tmpfs and overlayfs: not network, FUSE or copy-on-write file systems.
const KEEP_RESERVATIONS: [u32; 4] = [0xef53, 0x5846_5342, 0x0102_1994, 0x794c_7630];
/// Sketches and tensors barely shrink at any level, and `flush` waits for this.
const ZSTD_LEVEL: i32 = 1;
/// The length of a log's magic, and of an entry's head. Zeros in either mean that nothing more was written.
const HEAD_BYTES: usize = 8;

pub struct GrowingFile {
    file: File,
    path: PathBuf,
    length: u64,
    /// Mapped space that begins at `length - used`.
    window: Option<Window>,
    may_map: bool,
}

struct Window {
    map: MmapMut,
    used: usize,
}

impl GrowingFile {
    pub fn create(path: PathBuf) -> io::Result<Self> {
        Ok(Self::new(private::create_new(&path)?, path, 0))
    }

    /// Goes on with a finished file of this process, from `length`.
    pub fn reopen(path: PathBuf, length: u64) -> io::Result<Self> {
        let file = private::open(&file_options(), &path)?;
        file.set_len(length)?;
        Ok(Self::new(file, path, length))
    }

    fn new(file: File, path: PathBuf, length: u64) -> Self {
        let may_map = fstatfs(&file).is_ok_and(|system| KEEP_RESERVATIONS.contains(&(system.f_type as u32)));
        Self { file, path, length, window: None, may_map }
    }

    pub fn len(&self) -> u64 {
        self.length
    }

    pub fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            if self.window.as_ref().is_none_or(|window| window.used == window.map.len()) {
                self.window = None;
                self.window = self.may_map.then(|| self.next_window(bytes.len()).ok()).flatten();
                self.may_map = self.window.is_some();
            }
            let written = match &mut self.window {
                Some(Window { map, used }) => {
                    let count = bytes.len().min(map.len() - *used);
                    map[*used..][..count].copy_from_slice(&bytes[..count]);
                    *used += count;
                    count
                }
                // This also uses up the last of a disk that has no room for a whole window.
                None => self.file.write_all_at(bytes, self.length).map(|()| bytes.len())?,
            };
            self.length += written as u64;
            bytes = &bytes[written..];
        }
        Ok(())
    }

    /// Appends a log's entries. Their first bytes go in last, so that a kill leaves none of them torn.
    /// After a failure the file goes on from where it was, in the room that they were given.
    pub fn append_entries(&mut self, bytes: &[u8]) -> io::Result<()> {
        let start = self.length;
        let Some((head, rest)) = bytes.split_at_checked(HEAD_BYTES) else { return Ok(()) };
        let appended = self.append(&[0; HEAD_BYTES]).and_then(|()| self.append(rest));
        let written = appended.and_then(|()| self.file.write_all_at(head, start));
        written.inspect_err(|_| (self.length, self.window) = (start, None))
    }

    fn next_window(&self, needed: usize) -> io::Result<Window> {
        let size = self.length.max(needed as u64).clamp(MIN_WINDOW, MAX_WINDOW);
        fallocate(&self.file, FallocateFlags::empty(), self.length, size)?;
        // SAFETY: this process created the file and alone writes it, and the range was just reserved.
        let map = unsafe { MmapOptions::new().offset(self.length).len(size as usize).map_mut(&self.file)? };
        // One call in place of a fault for each page. Kernels before 5.14 do not know it.
        match map.advise(Advice::PopulateWrite) {
            Err(error) if error.kind() != io::ErrorKind::InvalidInput => Err(error),
            _ => Ok(Window { map, used: 0 }),
        }
    }

    /// Cuts the file to `length`, which gives back what was reserved.
    pub fn finish(mut self, length: u64) -> io::Result<FinishedFile> {
        self.window = None;
        self.file.set_len(length)?;
        Ok(FinishedFile { file: self.file, path: self.path, length })
    }
}

pub struct FinishedFile {
    pub file: File,
    pub path: PathBuf,
    pub length: u64,
}

impl FinishedFile {
    /// Replaces the file by a zstd-packed one. If that fails the file stays as it is, which readers accept.
    pub fn packed(self) -> Self {
        let partial = self.path.with_extension("partial");
        self.pack_through(&partial).unwrap_or_else(|error| {
            tracing::debug!("{} stays unpacked: {error}", self.path.display());
            _ = fs::remove_file(&partial);
            self
        })
    }

    fn pack_through(&self, partial: &Path) -> io::Result<Self> {
        let mut file = private::create_new(partial)?;
        let mut encoder = zstd::Encoder::new(&mut file, ZSTD_LEVEL)?;
        encoder.set_pledged_src_size(Some(self.length))?;
        io::copy(&mut BufReader::with_capacity(128 << 10, &self.file), &mut encoder)?;
        encoder.finish()?;
        let (path, length) = (layout::packed(&self.path), file.stream_position()?);
        fs::rename(partial, &path)?;
        fs::remove_file(&self.path)?;
        Ok(Self { file, path, length })
    }

    /// Makes the same file appear in `folder`. Returns how many more bytes that takes on the disk.
    pub fn share_into(&mut self, folder: &Path) -> io::Result<u64> {
        let path = folder.join(self.path.file_name().expect("a file has a name"));
        let mut added = 0;
        // A token that is returned to may have it already. The link fails if the earlier step was deleted,
        // or the file system has no links.
        if !path.exists() && fs::hard_link(&self.path, &path).is_err() {
            let mut copy = private::create_new(&path)?;
            self.file.rewind()?;
            added = io::copy(&mut self.file, &mut copy)?;
            self.file = copy;
        }
        self.path = path;
        Ok(added)
    }
}
