//! Finishing a summary whose blocks were reduced on a device, in f32.
//!
//! The device sends one row of 32-bit words for each whole block, and then the numbers of the last, short block:
//!
//! | Words | Meaning |
//! |---|---|
//! | 3 | The least and the greatest finite number, and a power of two by which all below were divided |
//! | 2 | The sum of the finite numbers, and of their squares |
//! | 64 | The block's buckets, before its own signs and rotation |
//! | 32 | For each [`COUNTED_TOGETHER`] numbers, the sum of their [`NON_FINITE_CODES`] |
//! | 2 for each page | If it is hashed: the page's keyed sum |

use fearless_simd::{Level, Simd, dispatch};
use serde::{Deserialize, Serialize};

use super::block::{Moments, accumulate};
use super::keys::{HASH_KEYS, PAGE, RUN_ROTATIONS, SIGNS};
use super::{BLOCK, BUCKETS, Piece, Summary, Totals, hash};
use crate::DType;
use crate::element::for_dtype;

/// Few enough that each count has a byte to itself in a sum that f32 holds exactly.
pub const COUNTED_TOGETHER: usize = 128;
/// What NaN, +Inf and -Inf count as.
pub const NON_FINITE_CODES: [u32; 3] = [1, 1 << 8, 1 << 16];
const MOMENTS: usize = 5;
const FLOATS: usize = MOMENTS + BUCKETS + BLOCK / COUNTED_TOGETHER;

/// The sign of each number of a block.
pub fn signs() -> Vec<f32> {
    SIGNS.0.to_vec()
}

/// For each run of a block and each bucket, which of the runs' column sums goes there.
pub fn columns() -> Vec<usize> {
    let of_run =
        |(run, &rotation)| (0..BUCKETS).map(move |bucket| run * BUCKETS + (bucket + BUCKETS - rotation) % BUCKETS);
    RUN_ROTATIONS.iter().enumerate().flat_map(of_run).collect()
}

/// The key of each word of a page.
pub fn hash_keys() -> Vec<u32> {
    HASH_KEYS.0.iter().flat_map(|&pair| [pair as u32, (pair >> 32) as u32]).collect()
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reduction {
    dtype: DType,
    numbers: usize,
    pub is_hashed: bool,
}

impl Reduction {
    /// `None` without a whole block, and for a dtype that f32 cannot hold or that devices do not compute in.
    pub fn new(dtype: DType, numbers: usize, is_hashed: bool) -> Option<Self> {
        use DType::*;
        let is_narrow = matches!(dtype, Bool | U8 | I8 | I16 | F8E4M3 | F8E5M2 | F16 | BF16 | F32);
        (is_narrow && numbers >= BLOCK).then_some(Self { dtype, numbers, is_hashed })
    }

    /// How much the device sends.
    pub fn byte_len(&self) -> usize {
        self.numbers / BLOCK * self.row_bytes() + self.numbers % BLOCK * self.dtype.size()
    }

    /// `sent` has [`byte_len`](Self::byte_len) bytes.
    pub fn finish(&self, sent: &[u8]) -> Summary {
        let blocks = self.numbers / BLOCK;
        let (rows, rest) = sent.split_at(blocks * self.row_bytes());
        let mut totals = for_dtype(self.dtype, Piece { bytes: rest, first_block: blocks });
        for (index, row) in rows.chunks_exact(self.row_bytes()).enumerate() {
            let (floats, pages) = row.split_at(4 * FLOATS);
            dispatch!(Level::new(), simd => add_block(simd, &mut totals, index, floats.as_chunks().0));
            for (page, &sum) in (index * self.pages_per_block()..).zip(pages.as_chunks().0) {
                totals.hash = totals.hash.wrapping_add(hash::of_page(u64::from_le_bytes(sum), page));
            }
        }
        let summary = totals.finish(self.dtype, self.numbers as u64);
        Summary { hash: summary.hash.filter(|_| self.is_hashed), ..summary }
    }

    fn pages_per_block(&self) -> usize {
        BLOCK * self.dtype.size() / PAGE
    }

    fn row_bytes(&self) -> usize {
        4 * FLOATS + if self.is_hashed { 8 * self.pages_per_block() } else { 0 }
    }
}

#[inline(always)]
fn add_block<S: Simd>(simd: S, totals: &mut Totals, index: usize, words: &[[u8; 4]]) {
    let float = |at: usize| f64::from(f32::from_le_bytes(words[at]));
    let [min, max, scale, sum, squares] = std::array::from_fn::<_, MOMENTS, _>(float);
    let before = totals.nan + totals.pos_inf + totals.neg_inf;
    for at in MOMENTS + BUCKETS..FLOATS {
        let [nan, pos_inf, neg_inf, _] = (float(at) as u32).to_le_bytes().map(u64::from);
        totals.nan += nan;
        totals.pos_inf += pos_inf;
        totals.neg_inf += neg_inf;
    }
    if totals.nan + totals.pos_inf + totals.neg_inf - before < BLOCK as u64 {
        totals.widen(min, max);
        let unwrapped = std::array::from_fn(|at| if at < BUCKETS { float(MOMENTS + at) * scale } else { 0.0 });
        let moments = Moments { min, max, sum: sum * scale, squares: squares * scale * scale, unwrapped };
        accumulate(simd, totals, index, &moments, 1.0);
    }
}
