//! A borrowed tensor with any strides, read in logical row-major order.

use std::ops::Range;

use smallvec::SmallVec;

use crate::DType;
use crate::transpose::transpose;

pub type Shape = SmallVec<[u64; 4]>;
pub type Strides = SmallVec<[i64; 4]>;

/// Broadcasting can describe far more elements than memory holds; reading this many already takes minutes.
const MAX_ELEMENTS: u64 = 1 << 40;
const CHUNK_BYTES: usize = 1 << 20;
/// Each column of a transposed matrix is on another page, so a few cache lines of it are read at a time.
const BYTES_OF_A_COLUMN: usize = 256;
const MAX_GATHER_BYTES: usize = 4 << 20;

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum ViewError {
    #[error("shape {0:?} has more than 2^40 elements")]
    TooLarge(Vec<u64>),
    #[error("the shape has {shape} dimensions and the strides have {strides}")]
    StrideCount { shape: usize, strides: usize },
    #[error("the tensor spans {needed} bytes of an allocation that has {available}")]
    OutOfBounds { needed: usize, available: usize },
}

#[derive(Clone, Copy, Debug)]
struct Axis {
    length: usize,
    stride: isize,
}

#[derive(Clone, Debug)]
pub struct TensorView<'a> {
    memory: &'a [u8],
    dtype: DType,
    shape: Shape,
    strides: Strides,
    /// The place in `memory` of the first logical element, in elements.
    first: usize,
    /// Axes of length 1 are dropped and neighbours merged where possible. Never empty.
    axes: SmallVec<[Axis; 4]>,
}

impl<'a> TensorView<'a> {
    /// The bytes that a tensor touches, relative to its first element. Strides count elements.
    pub fn span(dtype: DType, shape: &[u64], strides: &[i64]) -> Result<Range<isize>, ViewError> {
        if shape.len() != strides.len() {
            return Err(ViewError::StrideCount { shape: shape.len(), strides: strides.len() });
        }
        if shape.contains(&0) {
            return Ok(0..0);
        }
        let checked = || {
            let (mut elements, mut low, mut high) = (1u64, 0isize, 1isize);
            for (&length, &stride) in shape.iter().zip(strides) {
                elements = elements.checked_mul(length).filter(|&count| count <= MAX_ELEMENTS)?;
                let reach = (length as isize - 1).checked_mul(stride as isize)?;
                low = low.checked_add(reach.min(0))?;
                high = high.checked_add(reach.max(0))?;
            }
            let size = dtype.size() as isize;
            high.checked_sub(low)?.checked_mul(size)?;
            Some(low * size..high * size)
        };
        checked().ok_or_else(|| ViewError::TooLarge(shape.to_vec()))
    }

    pub fn row_major_strides(shape: &[u64]) -> Strides {
        let mut strides = Strides::from_elem(1, shape.len());
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis] as i64);
        }
        strides
    }

    pub fn row_major(memory: &'a [u8], dtype: DType, shape: &[u64]) -> Result<Self, ViewError> {
        Self::strided(memory, dtype, shape, &Self::row_major_strides(shape))
    }

    /// `memory` begins where the tensor's [`span`](Self::span) does.
    pub fn strided(memory: &'a [u8], dtype: DType, shape: &[u64], strides: &[i64]) -> Result<Self, ViewError> {
        let span = Self::span(dtype, shape, strides)?;
        let out_of_bounds = ViewError::OutOfBounds { needed: span.len(), available: memory.len() };
        let memory = memory.get(..span.len()).ok_or(out_of_bounds)?;
        let mut axes = SmallVec::<[Axis; 4]>::new();
        for (&length, &stride) in shape.iter().zip(strides).filter(|(length, _)| **length > 1 && !span.is_empty()) {
            let (length, stride) = (length as usize, stride as isize);
            match axes.last_mut() {
                Some(outer) if Some(outer.stride) == stride.checked_mul(length as isize) => {
                    *outer = Axis { length: outer.length * length, stride };
                }
                _ => axes.push(Axis { length, stride }),
            }
        }
        if axes.is_empty() {
            axes.push(Axis { length: usize::from(!span.is_empty()), stride: 1 });
        }
        let first = span.start.unsigned_abs() / dtype.size();
        Ok(Self { memory, dtype, shape: shape.into(), strides: strides.into(), first, axes })
    }

    /// The same memory with the last two axes swapped; `None` with fewer than two.
    pub fn transposed(&self) -> Option<Self> {
        let (mut shape, mut strides) = (self.shape.clone(), self.strides.clone());
        shape.last_chunk_mut::<2>()?.reverse();
        strides.last_chunk_mut::<2>()?.reverse();
        Self::strided(self.memory, self.dtype, &shape, &strides).ok()
    }

    /// The part within `range` along `axis`; `None` if either is out of bounds or the part is empty.
    pub fn narrowed(&self, axis: usize, range: Range<u64>) -> Option<Self> {
        if range.is_empty() || range.end > *self.shape.get(axis)? || self.memory.is_empty() {
            return None;
        }
        let mut shape = self.shape.clone();
        shape[axis] = range.end - range.start;
        let first = (self.first as i64 + range.start as i64 * self.strides[axis]) as isize * self.dtype.size() as isize;
        let start = first + Self::span(self.dtype, &shape, &self.strides).ok()?.start;
        Self::strided(&self.memory[start as usize..], self.dtype, &shape, &self.strides).ok()
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    pub fn strides(&self) -> &Strides {
        &self.strides
    }

    /// All bytes from the lowest element to the highest, as they lie.
    pub fn memory(&self) -> &'a [u8] {
        self.memory
    }

    /// The size of the tensor once laid out row-major.
    pub fn byte_len(&self) -> usize {
        self.axes.iter().map(|axis| axis.length).product::<usize>() * self.dtype.size()
    }

    pub fn contiguous(&self) -> Option<&'a [u8]> {
        matches!(self.axes[..], [Axis { stride: 1, .. }]).then_some(self.memory)
    }

    /// A range of the row-major bytes, on element boundaries: borrowed if possible, else gathered into `scratch`.
    pub fn bytes<'s>(&'s self, range: Range<usize>, scratch: &'s mut Vec<u8>) -> &'s [u8] {
        if let Some(bytes) = self.contiguous() {
            return &bytes[range];
        }
        if scratch.len() < range.len() {
            scratch.resize(range.len(), 0);
        }
        let (start, out) = (range.start / self.dtype.size(), &mut scratch[..range.len()]);
        match self.dtype.size() {
            1 => self.gather::<1>(start, out),
            2 => self.gather::<2>(start, out),
            4 => self.gather::<4>(start, out),
            8 => self.gather::<8>(start, out),
            _ => self.gather::<16>(start, out),
        }
        out
    }

    /// How much to ask of [`bytes`](Self::bytes) at once, at least: a transposed tensor is slow in few rows.
    pub(crate) fn efficient_read(&self) -> usize {
        match self.axes[..] {
            [.., Axis { stride: 1, .. }, row] => (BYTES_OF_A_COLUMN * row.length).min(MAX_GATHER_BYTES),
            _ => 0,
        }
    }

    /// Visits the row-major bytes in order, with bounded extra memory.
    pub fn for_each_chunk(&self, mut visit: impl FnMut(&[u8])) {
        let (length, mut scratch) = (self.byte_len(), Vec::new());
        let chunk = self.efficient_read().max(CHUNK_BYTES);
        for start in (0..length).step_by(chunk) {
            visit(self.bytes(start..length.min(start + chunk), &mut scratch));
        }
    }

    fn gather<const SIZE: usize>(&self, start: usize, out: &mut [u8]) {
        gather(self.memory.as_chunks::<SIZE>().0, self.first as isize, &self.axes, start, out.as_chunks_mut().0);
    }
}

/// Fills `out` with the logical elements from `start` on, of the tensor whose first element is `memory[first]`.
fn gather<const SIZE: usize>(
    memory: &[[u8; SIZE]],
    first: isize,
    axes: &[Axis],
    start: usize,
    mut out: &mut [[u8; SIZE]],
) {
    let (outer, inner) = axes.split_first().expect("a view has an axis");
    if inner.is_empty() {
        return gather_line(memory, first + start as isize * outer.stride, outer.stride, out);
    }
    let row_length: usize = inner.iter().map(|axis| axis.length).product();
    let (mut row, mut skipped) = (start / row_length, start % row_length);
    while !out.is_empty() {
        let row_first = first + row as isize * outer.stride;
        if let ([Axis { stride: stride @ 2.., .. }], 1, 0) = (inner, outer.stride, skipped)
            && let whole_rows = out.len() / row_length
            && let from = memory[row_first as usize..].as_flattened()
            && transpose::<SIZE>(from, *stride as usize, row_length, out[..whole_rows * row_length].as_flattened_mut())
        {
            out = &mut out[whole_rows * row_length..];
            row += whole_rows;
        } else {
            let done;
            (done, out) = out.split_at_mut(out.len().min(row_length - skipped));
            match inner {
                [line] => gather_line(memory, row_first + skipped as isize * line.stride, line.stride, done),
                _ => gather(memory, row_first, inner, skipped, done),
            }
            (row, skipped) = (row + 1, 0);
        }
    }
}

#[inline(always)]
fn gather_line<const SIZE: usize>(memory: &[[u8; SIZE]], first: isize, stride: isize, out: &mut [[u8; SIZE]]) {
    match stride {
        1 => out.copy_from_slice(&memory[first as usize..][..out.len()]),
        0 => out.fill(memory[first as usize]),
        _ => (0..).zip(out).for_each(|(index, slot)| *slot = memory[(first + index * stride) as usize]),
    }
}
