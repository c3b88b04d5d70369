//! Looking into a dump's folders. A dump may be someone else's, so no link in it leads the readers out of it.

use std::fs::{self, DirEntry};
use std::path::{Path, PathBuf};

use crate::{Error, Result};

pub fn entries(folder: &Path) -> Result<Vec<DirEntry>> {
    fs::read_dir(folder).and_then(Iterator::collect).map_err(Error::at(folder))
}

/// The folders in `path` whose names parse, sorted by what they parse to.
pub fn subfolders<T: Ord>(path: &Path, parse: impl Fn(&str) -> Option<T>) -> Result<Vec<(T, PathBuf)>> {
    let parsed = |entry: DirEntry| Some((parse(entry.file_name().to_str()?)?, entry.path()));
    let mut found: Vec<_> = entries(path)?.into_iter().filter_map(parsed).filter(|(_, path)| path.is_dir()).collect();
    found.sort();
    Ok(found)
}

/// What the name of the folder `levels` above `path` parses to.
pub fn parsed_ancestor<T>(path: &Path, levels: usize, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    parse(path.canonicalize().ok()?.ancestors().nth(levels)?.file_name()?.to_str()?)
}

/// The folder that holds a file.
pub fn parent(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Fails if a link leads `path` out of `folder`. The name of `folder` itself is trusted.
pub fn keep_within(folder: &Path, path: &Path) -> Result<()> {
    let Some(link) = path.ancestors().take_while(|&part| part != folder).find(|part| part.is_symlink()) else {
        return Ok(());
    };
    let (within, end) = (folder.canonicalize().map_err(Error::at(folder))?, path.canonicalize());
    if end.map_err(Error::at(path))?.starts_with(within) {
        return Ok(());
    }
    let problem = format!("it links out of {}, and is not read. If you trust it, copy with cp -rL", folder.display());
    Err(Error::malformed(link, problem))
}

/// Fails unless `path` is a plain file within `folder`. Opening a pipe would wait for ever.
pub fn plain_file(folder: &Path, path: &Path) -> Result<()> {
    match path.metadata() {
        Ok(metadata) if metadata.is_file() => keep_within(folder, path),
        Ok(_) => Err(Error::malformed(path, "it is not a plain file")),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Err(Error::malformed(path, "it is missing")),
        Err(error) => Err(Error::at(path)(error)),
    }
}
