//! Reading a transposed matrix in squares, so that whole cache lines and whole vectors are used.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x16, u16x16, u32x16, u64x8};
use prefetch_index::prefetch_index;

/// The side of the largest square.
pub const TILE: usize = 16;

/// Sets `out[row][column] = memory[row + column * stride]`, for elements of `SIZE` bytes.
/// Returns false, having done nothing, for a matrix too thin or elements too wide.
pub fn transpose<const SIZE: usize>(memory: &[u8], stride: usize, columns: usize, out: &mut [u8]) -> bool {
    if SIZE > 8 || columns < TILE || out.len() < TILE * columns * SIZE {
        return false;
    }
    dispatch!(Level::new(), simd => match SIZE {
        1 => in_squares::<_, u8x16<_>, 16, SIZE>(simd, memory, stride, columns, out),
        2 => in_squares::<_, u16x16<_>, 16, SIZE>(simd, memory, stride, columns, out),
        4 => in_squares::<_, u32x16<_>, 16, SIZE>(simd, memory, stride, columns, out),
        _ => in_squares::<_, u64x8<_>, 8, SIZE>(simd, memory, stride, columns, out),
    });
    true
}

#[inline(always)]
fn in_squares<S: Simd, V: SimdBase<S>, const SIDE: usize, const SIZE: usize>(
    simd: S,
    memory: &[u8],
    stride: usize,
    columns: usize,
    out: &mut [u8],
) {
    let rows = out.len() / SIZE / columns;
    // The last square of a ragged side overlaps the one before it.
    let starts = |length: usize| (0..length).step_by(SIDE).map(move |start| start.min(length - SIDE));
    for column in starts(columns) {
        for row in starts(rows) {
            let mut square: [V; SIDE] = [V::ByteVector::splat(simd, 0).bitcast(); SIDE];
            for (i, line) in square.iter_mut().enumerate() {
                prefetch_index(memory, ((column + i + 2 * SIDE) * stride + row) * SIZE);
                let bytes = &memory[((column + i) * stride + row) * SIZE..][..SIDE * SIZE];
                *line = V::ByteVector::from_slice(simd, bytes).bitcast();
            }
            for _ in 0..SIDE.ilog2() {
                let before = square;
                for i in 0..SIDE / 2 {
                    (square[2 * i], square[2 * i + 1]) = before[i].interleave(before[i + SIDE / 2]);
                }
            }
            for (i, line) in square.into_iter().enumerate() {
                let bytes = &mut out[((row + i) * columns + column) * SIZE..][..SIDE * SIZE];
                line.bitcast::<V::ByteVector>().store_slice(bytes);
            }
        }
    }
}
