//! Reading a transposed matrix in squares, so that whole cache lines and whole vectors are used.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, u8x16, u16x16, u32x16, u64x8};
use prefetch_index::prefetch_index;

const MAX_LINE_BYTES: usize = 64;
/// How many columns ahead of the square memory is asked for.
const PREFETCH_COLUMNS: usize = 16;

/// Sets `out[row][column] = memory[row + column * stride]`, for elements of `SIZE` bytes.
/// Returns false, having done nothing, for a single row or elements too wide.
pub fn transpose<const SIZE: usize>(memory: &[u8], stride: usize, columns: usize, out: &mut [u8]) -> bool {
    if SIZE > 8 || out.len() < 2 * columns * SIZE {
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

/// Of a matrix thinner than a square, whole lines are read and written all the same. What a line writes
/// beyond its row is written over by the next rows.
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
    let starts = |length: usize| (0..length).step_by(SIDE).map(move |start| start.min(length.saturating_sub(SIDE)));
    for column in starts(columns) {
        for row in starts(rows) {
            let mut square: [V; SIDE] = [V::ByteVector::splat(simd, 0).bitcast(); SIDE];
            for (i, line) in square.iter_mut().enumerate().take(columns) {
                let at = ((column + i) * stride + row) * SIZE;
                prefetch_index(memory, at + PREFETCH_COLUMNS * stride * SIZE);
                *line = match memory.get(at..at + SIDE * SIZE) {
                    Some(bytes) => V::ByteVector::from_slice(simd, bytes),
                    None => V::ByteVector::from_slice(simd, &padded(&memory[at..])[..SIDE * SIZE]),
                }
                .bitcast();
            }
            for _ in 0..SIDE.ilog2() {
                let before = square;
                for i in 0..SIDE / 2 {
                    (square[2 * i], square[2 * i + 1]) = before[i].interleave(before[i + SIDE / 2]);
                }
            }
            for (i, line) in square.iter().enumerate().take(rows) {
                let (at, line) = (((row + i) * columns + column) * SIZE, line.bitcast::<V::ByteVector>());
                match out.get_mut(at..at + SIDE * SIZE) {
                    Some(bytes) => line.store_slice(bytes),
                    None => out[at..].iter_mut().zip(line.as_slice()).for_each(|(slot, &byte)| *slot = byte),
                }
            }
        }
    }
}

#[cold]
fn padded(bytes: &[u8]) -> [u8; MAX_LINE_BYTES] {
    let mut line = [0; MAX_LINE_BYTES];
    line[..bytes.len()].copy_from_slice(bytes);
    line
}
