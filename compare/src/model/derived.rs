//! Tensors that are made from recorded ones: reordered, cut or joined. Their bytes exist only while they are read.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use tensortap_format::entry::Content;
use tensortap_format::summary::Summary;
use tensortap_format::{DType, Shape, TensorView};

use super::statistics::joined_statistics;
use super::stored::Recipe;
use super::{Numbers, Stored, StoredFile};
use crate::{Error, Result};

impl Numbers {
    /// Summarises `view`, whose bytes `stored` leads to. The result does not keep them mapped.
    pub fn of(view: &TensorView, stored: &Stored) -> Self {
        let _sweeper = stored.sweeper(view);
        let summary = Summary::with_workers(view, |job| {
            rayon::scope(|scope| (0..rayon::current_num_threads()).for_each(|_| scope.spawn(|_| job())));
        });
        Self { stored: Some(stored.briefly()), ..Self::described(view.dtype(), view.shape().clone(), summary) }
    }

    pub fn described(dtype: DType, shape: Shape, summary: Summary) -> Self {
        Self { content: Content { dtype, shape, summary, checksum: None, payload: None }, stored: None }
    }

    /// The length of the last axis.
    pub fn width(&self) -> u64 {
        self.content.shape.last().copied().unwrap_or(1)
    }

    /// How many rows of that width there are.
    pub fn rows(&self) -> u64 {
        self.content.elements() / self.width().max(1)
    }

    /// Walks the row-major elements from `first` on by `lengths` and `strides`, and gives what it meets the shape
    /// `shape`. `None` if the tensor was not stored.
    pub fn gathered(
        self: &Arc<Self>,
        first: u64,
        lengths: Shape,
        strides: Vec<i64>,
        shape: Shape,
    ) -> Option<Result<Self>> {
        let (source, path) = (self.clone(), self.stored.as_ref()?.file.path());
        let (dtype, place) = (self.content.dtype, path.to_owned());
        let recipe = move |mut out: &mut [u8]| {
            source.with_bytes(|bytes| {
                let memory = bytes.get(first as usize * dtype.size()..).unwrap_or_default();
                let view = TensorView::strided(memory, dtype, &lengths, &strides);
                view.map_err(|error| Error::malformed(&place, error))?.for_each_chunk(|chunk| {
                    out.split_off_mut(..chunk.len()).expect("the shapes hold equally many").copy_from_slice(chunk);
                });
                Ok(())
            })
        };
        Some(Self::made(path, dtype, &shape, Arc::new(recipe)))
    }

    /// The first `width` columns of some rows.
    pub fn cropped(self: &Arc<Self>, rows: Range<u64>, width: u64) -> Option<Result<Self>> {
        let shape = Shape::from_slice(&[rows.end - rows.start, width]);
        self.gathered(rows.start * self.width(), shape.clone(), vec![self.width() as i64, 1], shape)
    }

    /// Tensors of one dtype and equally many rows, side by side. Statistics will do, but give no sketch.
    pub fn joined(parts: Vec<Arc<Self>>) -> Result<Self> {
        let (dtype, rows) = (parts[0].content.dtype, parts[0].rows());
        let shape = Shape::from_slice(&[rows, parts.iter().map(|part| part.width()).sum()]);
        if parts.iter().any(|part| part.stored.is_none() || part.content.dtype != dtype) {
            return Ok(Self::described(dtype, shape, joined_statistics(&parts)));
        }
        Self::side_by_side(parts, rows, &shape).expect("they are stored, and of one dtype")
    }

    pub(super) fn made(path: &Path, dtype: DType, shape: &[u64], recipe: Arc<Recipe>) -> Result<Self> {
        let length = shape.iter().product::<u64>() as usize * dtype.size();
        let file = StoredFile::made_by(path.into(), Some((recipe, length)));
        let stored = Stored { file, offset: 0, strides: None, digest: None };
        let view = TensorView::row_major(stored.file.bytes()?, dtype, shape);
        Ok(Self::of(&view.map_err(|error| Error::malformed(path, error))?, &stored))
    }

    pub(super) fn with_bytes(&self, visit: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        let visited = self.read(|view| visit(view.bytes(0..view.byte_len(), &mut Vec::new())))?;
        assert!(visited.is_some(), "only stored tensors are ingredients");
        Ok(())
    }
}
