//! A tensor's full data, which is mapped only when it is needed.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use memmap2::{Mmap, MmapMut, UncheckedAdvice};
use tensortap_format::entry::Content;
use tensortap_format::{Digest, Strides, TensorView};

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

pub struct StoredBytes<'a> {
    pub view: TensorView<'a>,
    stored: &'a Stored,
    bytes: &'a [u8],
    _sweeper: Option<Sweeper>,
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
    pub fn briefly(&self) -> Self {
        let is_shared = self.file.is_packed || self.digest.is_some();
        let own = || StoredFile::made_by(self.file.path.clone(), self.file.recipe.clone());
        Self { file: if is_shared { self.file.clone() } else { own() }, ..self.clone() }
    }

    pub fn open(&self, content: &Content) -> Result<StoredBytes<'_>> {
        let bytes = self.file.bytes()?.get(self.offset as usize..).unwrap_or_default();
        let strides = self.strides.clone().unwrap_or_else(|| TensorView::row_major_strides(&content.shape));
        let view = TensorView::strided(bytes, content.dtype, &content.shape, &strides)
            .map_err(|error| Error::malformed(&self.file.path, format!("it is cut short or corrupt: {error}")))?;
        let (bytes, sweeper) = (&bytes[..view.byte_len().min(bytes.len())], self.sweeper(&view));
        Ok(StoredBytes { bytes, view, stored: self, _sweeper: sweeper })
    }

    pub(super) fn sweeper(&self, view: &TensorView) -> Option<Sweeper> {
        let start = self.offset as usize;
        Sweeper::new(&self.file, start..start.saturating_add(view.byte_len()), view.contiguous().is_some())
    }
}

impl StoredBytes<'_> {
    pub fn verify(&self) -> Result<()> {
        match self.stored.digest {
            Some(digest) if digest != Digest::of_bytes(self.bytes) => {
                Err(Error::malformed(&self.stored.file.path, "it is corrupt: a tensor fails its checksum"))
            }
            _ => Ok(()),
        }
    }
}
