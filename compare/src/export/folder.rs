//! A folder that an export fills. Its files hold training data, and their names come from a dump.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use foldhash::HashMap;

use crate::{Error, Result};

/// Leaves room for a count and an extension within the 255 bytes of a file name.
const MAX_STEM_BYTES: usize = 230;

/// It is made when its first file is.
pub struct Folder {
    path: PathBuf,
    stems: UniqueNames,
}

impl Folder {
    pub fn new(path: PathBuf) -> Self {
        Self { path, stems: UniqueNames::default() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes a new file whose name is as near to `stem` as is safe, and returns that name.
    pub(super) fn add(
        &mut self,
        stem: &str,
        extension: &str,
        fill: impl FnOnce(&mut BufWriter<File>) -> Result<()>,
    ) -> Result<String> {
        let name = format!("{}.{extension}", self.stems.claim(plain(stem)));
        let path = self.path.join(&name);
        DirBuilder::new().recursive(true).mode(0o750).create(&self.path).map_err(Error::at(&self.path))?;
        let file = OpenOptions::new().write(true).create_new(true).mode(0o640).open(&path).map_err(Error::at(&path))?;
        let mut out = BufWriter::new(file);
        fill(&mut out).and_then(|()| Ok(out.flush()?)).map_err(|error| {
            // Half a file would pass for an export of less data.
            _ = std::fs::remove_file(&path);
            if let Error::Output(cause) = error { Error::File { path, cause } } else { error }
        })?;
        Ok(name)
    }
}

/// A name stands more than once after several backward passes. The second gets `-2`, and so on.
#[derive(Default)]
pub struct UniqueNames(HashMap<String, u32>);

impl UniqueNames {
    pub fn claim(&mut self, mut name: String) -> String {
        while let Some(count) = self.0.get_mut(&name) {
            *count += 1;
            name = format!("{name}-{count}");
        }
        self.0.insert(name.clone(), 1);
        name
    }
}

/// Of the characters that msprobe allows in a path, and neither hidden nor like a flag.
pub(super) fn plain(stem: &str) -> String {
    let keeps = |position, c: char| c.is_ascii_alphanumeric() || (position > 0 && matches!(c, '.' | '-'));
    stem.chars()
        .take(MAX_STEM_BYTES)
        .enumerate()
        .map(|(position, c)| if keeps(position, c) { c } else { '_' })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_that_would_leave_the_folder() {
        assert_eq!(plain("../../a b/é"), "_._.._a_b__");
    }

    #[test]
    fn name_too_long_for_a_file() {
        assert_eq!(plain(&"x".repeat(1000)).len(), MAX_STEM_BYTES);
    }

    #[test]
    fn names_that_collide() {
        let mut names = UniqueNames::default();
        assert_eq!(["a", "a-2", "a", "a"].map(|name| names.claim(name.into())), ["a", "a-2", "a-2-2", "a-3"]);
    }
}
