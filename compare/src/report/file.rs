//! Reports hold training data or credentials, so they are not world-readable.

use std::fs::{self, File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::{Error, Result};

/// Makes its folder too, and replaces an earlier file.
pub fn create(path: &Path) -> Result<File> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder).map_err(Error::at(folder))?;
    }
    OpenOptions::new().write(true).create(true).truncate(true).mode(0o640).open(path).map_err(Error::at(path))
}

pub fn save(path: &Path, bytes: &[u8]) -> Result<()> {
    create(path)?.write_all(bytes).map_err(Error::at(path))
}
