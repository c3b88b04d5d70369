//! A tensor's full data, which is mapped only when it is needed.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use memmap2::{Mmap, MmapMut, UncheckedAdvice};

use tensortap_format::{Digest, Strides, TensorView};

use super::Numbers;
use super::sweeper::Sweeper;
use crate::{Error, Result};

/// Fills a buffer with the row-major bytes of a tensor that is made from stored ones.
pub type Recipe = dyn Fn(&mut [u8]) -> Result<()> + Send + Sync;

pub struct StoredFile {
    path: PathBuf,
    is_packed: bool,
    /// With the length of what it makes. `path` is then only where its ingredients are.
    recipe: Option<(Arc<Recipe>, usize)>,
    map: OnceLock<io::Result<Mmap>>,
}

/// Where a tensor's bytes are.
#[derive(Clone)]
pub struct Stored {
    pub file: Arc<StoredFile>,
    pub offset: u64,
    /// `None` for row-major.
    pub strides: Option<Strides>,
    /// Of the bytes as they lie in the file.
    pub digest: Option<Digest>,
}

impl StoredFile {
    pub fn new(path: PathBuf, is_packed: bool) -> Arc<Self> {
        Arc::new(Self { path, is_packed, recipe: None, map: OnceLock::new() })
    }

    pub(super) fn made_by(path: PathBuf, recipe: Option<(Arc<Recipe>, usize)>) -> Arc<Self> {
        Arc::new(Self { path, is_packed: false, recipe, map: OnceLock::new() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn bytes(&self) -> Result<&[u8]> {
        let map = || {
            if let Some((recipe, length)) = &self.recipe {
                let mut made = MmapMut::map_anon(*length)?;
                recipe(&mut made).map_err(io::Error::other)?;
                return made.make_read_only();
            }
            let mut file = File::open(&self.path)?;
            if self.is_packed {
                let mut unpacked = tempfile::tempfile()?;
                crate::read::packed::unpack_segment(file, &mut unpacked)?;
                file = unpacked;
            }
            // SAFETY: a dump's bytes do not change once written. If someone else changes them anyway,
            // they are only ever read as numbers.
            unsafe { Mmap::map(&file) }
        };
        self.map.get_or_init(map).as_deref().map_err(|error| Error::malformed(&self.path, error))
    }

    pub(super) fn release(&self, bytes: &Range<usize>) {
        if let (None, Some(Ok(map))) = (&self.recipe, self.map.get()) {
            let length = bytes.len().min(map.len().saturating_sub(bytes.start));
            // SAFETY: with no recipe this is a read-only mapping of a file, so a page that is read again is the same.
            _ = unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, bytes.start.min(map.len()), length) };
        }
    }
}

impl Stored {
    /// The same bytes through a mapping of their own, which ends when the result is dropped. A dump with
    /// one file for each tensor can have more files than a process may keep mapped.
    pub(super) fn briefly(&self) -> Self {
        let is_shared = self.file.is_packed || self.digest.is_some();
        let own = || StoredFile::made_by(self.file.path.clone(), self.file.recipe.clone());
        Self { file: if is_shared { self.file.clone() } else { own() }, ..self.clone() }
    }

    pub(super) fn sweeper(&self, view: &TensorView) -> Option<Sweeper> {
        let start = self.offset as usize;
        Sweeper::new(&self.file, start..start.saturating_add(view.byte_len()), view.contiguous().is_some())
    }
}

impl Numbers {
    /// Visits the elements once they have passed their checksum, and keeps them mapped no longer.
    /// `None` if they were not stored.
    pub fn read<T>(&self, visit: impl FnOnce(&TensorView) -> Result<T>) -> Result<Option<T>> {
        let Some(stored) = self.stored.as_ref().map(Stored::briefly) else { return Ok(None) };
        let (content, path) = (&self.content, stored.file.path());
        let bytes = stored.file.bytes()?.get(stored.offset as usize..).unwrap_or_default();
        let strides = stored.strides.clone().unwrap_or_else(|| TensorView::row_major_strides(&content.shape));
        let view = TensorView::strided(bytes, content.dtype, &content.shape, &strides)
            .map_err(|error| Error::malformed(path, format!("it is cut short or corrupt: {error}")))?;
        let _sweeper = stored.sweeper(&view);
        if stored.digest.is_some_and(|digest| digest != Digest::of_bytes(&bytes[..view.byte_len().min(bytes.len())])) {
            return Err(Error::malformed(path, "it is corrupt: a tensor fails its checksum"));
        }
        visit(&view).map(Some)
    }

    /// `None` unless both were stored.
    pub fn read_both<T>([a, b]: [&Self; 2], visit: impl FnOnce([&TensorView; 2]) -> T) -> Result<Option<T>> {
        if b.stored.is_none() {
            return Ok(None);
        }
        Ok(a.read(|a| b.read(|b| Ok(visit([a, b]))))?.flatten())
    }
}

/// Visits the row-major bytes until that fails.
pub fn try_for_each_chunk(view: &TensorView, mut visit: impl FnMut(&[u8]) -> io::Result<()>) -> Result<()> {
    let mut outcome = Ok(());
    view.for_each_chunk(|chunk| {
        if outcome.is_ok() {
            outcome = visit(chunk);
        }
    });
    Ok(outcome?)
}
