//! Reports hold training data or credentials, so they are not world-readable.

use std::fs::{self, File, OpenOptions, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use crate::{Error, Result};

const MODE: u32 = 0o640;

/// Makes its folder too, and replaces an earlier file.
pub fn create(path: &Path) -> Result<File> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder).map_err(Error::at(folder))?;
    }
    OpenOptions::new().write(true).create(true).truncate(true).mode(MODE).open(path).map_err(Error::at(path))
}

pub fn save(path: &Path, bytes: &[u8]) -> Result<()> {
    create(path)?.write_all(bytes).map_err(Error::at(path))
}

/// The file appears whole or not at all. Its folder must be there.
pub fn replace(path: &Path, parts: &[&str]) -> io::Result<()> {
    let mut file =
        tempfile::Builder::new().permissions(Permissions::from_mode(MODE)).tempfile_in(path.with_file_name(""))?;
    parts.iter().try_for_each(|part| file.write_all(part.as_bytes()))?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}
