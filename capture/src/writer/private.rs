//! Dumps hold training data, so nothing in them is readable by everyone.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use super::block_signals;

pub fn create_folder(path: &Path) -> io::Result<()> {
    let create = || DirBuilder::new().recursive(true).mode(0o750).create(path);
    // Another rank that clears out an earlier run may remove the emptied parent in between.
    create().or_else(|_| create())
}

/// Writes a small file whole or not at all. It takes a thread, so that a file size limit cannot kill the host.
pub fn write_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let partial = path.with_extension("partial");
    let write = || {
        block_signals();
        path.parent().map(create_folder).transpose()?;
        open(file_options().create(true).truncate(true), &partial)?.write_all(bytes)?;
        fs::rename(&partial, path)
    };
    let written = std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, write)?.join().expect("writing does not panic")
    });
    written.inspect_err(|_| _ = fs::remove_file(&partial))
}

pub fn create_new(path: &Path) -> io::Result<File> {
    open(file_options().create_new(true), path)
}

/// Never as a standard stream that the host has closed, or whatever it prints would land in the file.
pub fn open(options: &OpenOptions, path: &Path) -> io::Result<File> {
    options.open(path).and_then(|file| if file.as_raw_fd() > libc::STDERR_FILENO { Ok(file) } else { file.try_clone() })
}

pub fn file_options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o640);
    options
}
