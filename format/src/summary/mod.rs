//! The one-pass summary of a tensor: statistics, counts, a content hash and a sketch.
//!
//! The result depends on the values in logical order alone: not on strides, threads or instruction set.

mod block;
mod hash;
mod keys;
pub mod reduction;
mod sketch;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use fearless_simd::Simd;
use serde::{Deserialize, Serialize};

use crate::element::{Number, NumberJob, for_dtype};
use crate::{DType, TensorView};
pub use hash::hash_bytes;
pub use sketch::Sketch;

pub const BUCKETS: usize = 64;
/// Numbers whose buckets are rotated together. Short, so that one column of a matrix reaches many buckets.
const RUN: usize = 4 * BUCKETS;
/// Numbers summed in the narrow float type before the sums go on in f64.
const BLOCK: usize = 16 * RUN;
/// Numbers that one thread takes at a time.
const PIECE: usize = 32 * BLOCK;
/// Pieces whose totals are held at once, which bounds the memory that a huge tensor needs.
const PIECES_AT_ONCE: usize = 1024;

/// Statistics cover the finite numbers, and are NaN if there are none. A complex element is two numbers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub min: f64,
    pub max: f64,
    pub mean: f64,
    /// L2; 0 if there are no finite numbers.
    pub norm: f64,
    pub nan: u64,
    pub pos_inf: u64,
    pub neg_inf: u64,
    pub hash: Option<u64>,
    pub sketch: Option<Sketch>,
}

impl Summary {
    /// Works on the calling thread alone.
    pub fn of(view: &TensorView) -> Self {
        Self::with_workers(view, |work| work())
    }

    /// For a large tensor, `share` is given a job to run on any number of threads at once, and at least on one.
    pub fn with_workers(view: &TensorView, share: impl Fn(&(dyn Fn() + Sync))) -> Self {
        let number_size = view.dtype().component().size();
        let piece_bytes = PIECE * number_size;
        let pieces = view.byte_len().div_ceil(piece_bytes);
        let pieces_per_read = view.efficient_read().div_ceil(piece_bytes).max(1);
        let mut totals = Totals::EMPTY;
        if pieces <= pieces_per_read {
            for_each_piece(view, 0..pieces, |_, piece| totals.merge(&piece));
        } else {
            for first in (0..pieces).step_by(PIECES_AT_ONCE) {
                let end = pieces.min(first + PIECES_AT_ONCE);
                let (results, next) = (vec![OnceLock::new(); end - first], AtomicUsize::new(first));
                share(&|| {
                    while let start = next.fetch_add(pieces_per_read, Ordering::Relaxed)
                        && start < end
                    {
                        for_each_piece(view, start..end.min(start + pieces_per_read), |index, piece| {
                            results[index - first].get_or_init(|| piece);
                        });
                    }
                });
                results.iter().for_each(|result| totals.merge(result.get().expect("the job was run")));
            }
        }
        totals.finish(view.dtype(), (view.byte_len() / number_size) as u64)
    }

    pub fn non_finite(&self) -> u64 {
        self.nan.saturating_add(self.pos_inf).saturating_add(self.neg_inf)
    }
}

#[derive(Clone)]
struct Totals {
    min: f64,
    max: f64,
    sum: f64,
    squares: f64,
    /// The norm of the blocks whose squares would overflow or vanish.
    extreme_norm: f64,
    nan: u64,
    pos_inf: u64,
    neg_inf: u64,
    hash: u64,
    /// Bucket `i` is the sum of entries `i` and `i + BUCKETS`.
    unwrapped: [f64; 2 * BUCKETS],
}

impl Totals {
    const EMPTY: Self = Self {
        min: f64::INFINITY,
        max: f64::NEG_INFINITY,
        sum: 0.0,
        squares: 0.0,
        extreme_norm: 0.0,
        nan: 0,
        pos_inf: 0,
        neg_inf: 0,
        hash: 0,
        unwrapped: [0.0; 2 * BUCKETS],
    };

    #[inline(always)]
    fn widen(&mut self, min: f64, max: f64) {
        self.min = self.min.min(min);
        self.max = self.max.max(max);
    }

    fn merge(&mut self, other: &Self) {
        self.widen(other.min, other.max);
        self.sum += other.sum;
        self.squares += other.squares;
        self.extreme_norm = hypot(self.extreme_norm, other.extreme_norm);
        self.nan += other.nan;
        self.pos_inf += other.pos_inf;
        self.neg_inf += other.neg_inf;
        self.hash = self.hash.wrapping_add(other.hash);
        self.unwrapped.iter_mut().zip(&other.unwrapped).for_each(|(total, part)| *total += part);
    }

    fn finish(&self, dtype: DType, numbers: u64) -> Summary {
        let finite = numbers - self.nan - self.pos_inf - self.neg_inf;
        let if_any = |value: f64| if finite > 0 { value } else { f64::NAN };
        let buckets = std::array::from_fn(|i| self.unwrapped[i] + self.unwrapped[i + BUCKETS]);
        Summary {
            min: if_any(self.min),
            max: if_any(self.max),
            mean: self.sum / finite as f64,
            norm: hypot(self.squares.sqrt(), self.extreme_norm),
            nan: self.nan,
            pos_inf: self.pos_inf,
            neg_inf: self.neg_inf,
            hash: Some(self.hash),
            sketch: Some(Sketch::new(buckets, dtype.is_float() && dtype.component() != DType::F64)),
        }
    }
}

/// Of two norms. The C library's `hypot` rounds differently on each architecture.
fn hypot(a: f64, b: f64) -> f64 {
    let (small, large) = if a < b { (a, b) } else { (b, a) };
    let ratio = if small == large { 1.0 } else { small / large };
    large * (1.0 + ratio * ratio).sqrt()
}

fn for_each_piece(view: &TensorView, pieces: Range<usize>, mut visit: impl FnMut(usize, Totals)) {
    thread_local! {
        static GATHERED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    }
    let piece_bytes = PIECE * view.dtype().component().size();
    let range = pieces.start * piece_bytes..view.byte_len().min(pieces.end * piece_bytes);
    let mut work = |scratch: &mut Vec<u8>| {
        for (index, bytes) in pieces.clone().zip(view.bytes(range.clone(), scratch).chunks(piece_bytes)) {
            visit(index, for_dtype(view.dtype(), Piece { bytes, first_block: index * PIECE / BLOCK }));
        }
    };
    // A host may record from a destructor that runs after this thread's locals are gone.
    GATHERED.try_with(|scratch| work(&mut scratch.borrow_mut())).unwrap_or_else(|_| work(&mut Vec::new()));
}

struct Piece<'a> {
    bytes: &'a [u8],
    first_block: usize,
}

impl NumberJob for Piece<'_> {
    type Output = Totals;

    #[inline(always)]
    fn run<N: Number, S: Simd>(self, simd: S) -> Totals {
        let mut totals = Totals::EMPTY;
        for (index, bytes) in (self.first_block..).zip(self.bytes.chunks(BLOCK * N::SIZE)) {
            block::add::<N, S>(simd, &mut totals, index, bytes);
            totals.hash = totals.hash.wrapping_add(hash::share(bytes, index * BLOCK * N::SIZE));
        }
        totals
    }
}
