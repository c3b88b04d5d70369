//! Dumps hold training data, so nothing in them is readable by everyone.

use std::fs::{DirBuilder, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

pub fn create_folder(path: &Path) -> io::Result<()> {
    let create = || DirBuilder::new().recursive(true).mode(0o750).create(path);
    // Another rank that clears out an earlier run may remove the emptied parent in between.
    create().or_else(|_| create())
}

pub fn file_options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o640);
    options
}
