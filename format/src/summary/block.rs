//! The inner loops: statistics and sketch of one block.
//!
//! Everything is inlined into one function per dtype and instruction set, or it would lose that set.

use std::marker::PhantomData;

use fearless_simd::prelude::*;
use fearless_simd::{f64x8, mask64x8};
use prefetch_index::prefetch_index;

use super::keys::{RUN_ROTATIONS, SIGNS, Stream, random};
use super::{BLOCK, BUCKETS, RUN, Totals};
use crate::element::{CACHE_LINE, Float, Number, Vector, for_each_pair};

const PREFETCH_DISTANCE: usize = 4096;

pub struct Moments<F> {
    pub min: f64,
    pub max: f64,
    pub sum: f64,
    pub squares: f64,
    /// Bucket `i` is the sum of entries `i` and `i + BUCKETS`, so that a rotation is an offset.
    pub unwrapped: [F; 2 * BUCKETS],
}

/// Adds the block with the given index, which may be short if it is the last, to `totals`.
#[inline(always)]
pub fn add<N: Number, S: Simd>(simd: S, totals: &mut Totals, index: usize, bytes: &[u8]) {
    if bytes.len().is_multiple_of(RUN * N::SIZE) {
        let moments = moments(simd, Encoded::<N>(bytes, PhantomData), bytes.len() / N::SIZE / RUN);
        if moments.squares.is_finite() && safe_scale::<N::Float>(moments.max.max(-moments.min)) == 1.0 {
            totals.widen(moments.min, moments.max);
            return accumulate(simd, totals, index, &moments, 1.0);
        }
    }
    add_carefully::<N, S>(simd, totals, index, bytes);
}

/// For a block that is ragged, or holds numbers that are not finite or cannot be squared.
#[inline(always)]
fn add_carefully<N: Number, S: Simd>(simd: S, totals: &mut Totals, index: usize, bytes: &[u8]) {
    let (count, width) = (bytes.len() / N::SIZE, Vector::<N, S>::LEN);
    // Clearing a whole block would be most of what a tiny tensor costs.
    let zero = N::Float::from(0.0);
    let scratch: &mut [_] = if count <= RUN { &mut [zero; RUN] } else { &mut [zero; BLOCK] };
    let mut slots = scratch.chunks_exact_mut(width);
    for_each_pair::<N, S>(
        simd,
        bytes,
        #[inline(always)]
        |[low, high]| {
            low.store_slice(slots.next().expect("a block fits"));
            high.store_slice(slots.next().expect("a block fits"));
        },
    );
    let numbers = &mut scratch[..count.next_multiple_of(RUN)];
    // Padding that is not finite stays out of the minimum and maximum, and becomes zero below.
    numbers[count..].fill(f32::NAN.into());

    let (zero, one) = (splat::<N::Float, S>(simd, 0.0), splat::<N::Float, S>(simd, 1.0));
    let infinity = splat::<N::Float, S>(simd, f32::INFINITY);
    let (mut min, mut max, mut finite, mut pos_inf, mut neg_inf) = (infinity, -infinity, zero, zero, zero);
    for slot in numbers.chunks_exact_mut(width) {
        let vector = Vector::<N, S>::from_slice(simd, slot);
        let is_finite = vector.is_finite();
        min = min.min(is_finite.select(vector, infinity));
        max = max.max(is_finite.select(vector, -infinity));
        finite += is_finite.select(one, zero);
        pos_inf += vector.simd_eq(infinity).select(one, zero);
        neg_inf += vector.simd_eq(-infinity).select(one, zero);
        is_finite.select(vector, zero).store_slice(slot);
    }
    let (finite, pos_inf, neg_inf): (f64, f64, f64) =
        (finite.reduce_sum().into(), pos_inf.reduce_sum().into(), neg_inf.reduce_sum().into());
    totals.pos_inf += pos_inf as u64;
    totals.neg_inf += neg_inf as u64;
    totals.nan += count as u64 - (finite + pos_inf + neg_inf) as u64;
    if finite == 0.0 {
        return;
    }

    let (min, max): (f64, f64) = (min.reduce_min().into(), max.reduce_max().into());
    totals.widen(min, max);
    let scale = safe_scale::<N::Float>(max.max(-min));
    let moments = moments(simd, Scaled(numbers, N::Float::narrow(scale)), numbers.len() / RUN);
    accumulate(simd, totals, index, &moments, 1.0 / scale);
}

/// A power of two that brings `magnitude` to where it can be squared.
#[inline(always)]
fn safe_scale<F: Float>(magnitude: f64) -> f64 {
    let limit = 2f64.powi(F::SAFE_EXPONENT);
    if magnitude > limit {
        2f64.powi(-F::SAFE_EXPONENT * 8 / 5)
    } else if magnitude < 1.0 / limit && magnitude > 0.0 {
        limit * limit
    } else {
        1.0
    }
}

/// Where [`moments`] gets its numbers.
trait Source {
    type Float: Float;

    /// Two vectors' worth of numbers, from position `at` within a run.
    fn load<S: Simd>(&self, simd: S, run: usize, at: usize) -> [<Self::Float as Float>::Vector<S>; 2];
}

struct Encoded<'a, N>(&'a [u8], PhantomData<N>);

impl<N: Number> Source for Encoded<'_, N> {
    type Float = N::Float;

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, run: usize, at: usize) -> [Vector<N, S>; 2] {
        // The CPU's own prefetcher falls behind while this much is computed for each line.
        for line in (0..2 * Vector::<N, S>::LEN * N::SIZE).step_by(CACHE_LINE) {
            prefetch_index(self.0, (run * RUN + at) * N::SIZE + line + PREFETCH_DISTANCE);
        }
        N::load(simd, &self.0[run * RUN * N::SIZE..][..RUN * N::SIZE][at * N::SIZE..])
    }
}

struct Scaled<'a, F>(&'a [F], F);

impl<F: Float> Source for Scaled<'_, F> {
    type Float = F;

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S, run: usize, at: usize) -> [F::Vector<S>; 2] {
        let (numbers, width) = (&self.0[run * RUN..][..RUN][at..], F::Vector::<S>::LEN);
        let scale = F::Vector::<S>::splat(simd, self.1);
        let low = F::Vector::<S>::from_slice(simd, &numbers[..width]);
        [low * scale, F::Vector::<S>::from_slice(simd, &numbers[width..2 * width]) * scale]
    }
}

#[inline(always)]
fn moments<F: Float, S: Simd>(simd: S, source: impl Source<Float = F>, runs: usize) -> Moments<F> {
    let width = F::Vector::<S>::LEN;
    let (zero, infinity) = (splat::<F, S>(simd, 0.0), splat::<F, S>(simd, f32::INFINITY));
    let (mut min, mut max, mut sum, mut squares) = (infinity, -infinity, zero, zero);
    let mut unwrapped = [F::from(0.0); 2 * BUCKETS];
    for (run, (signs, rotation)) in SIGNS.0.as_chunks::<RUN>().0.iter().zip(RUN_ROTATIONS).enumerate().take(runs) {
        for column in (0..BUCKETS).step_by(2 * width) {
            let rows = [
                source.load(simd, run, column),
                source.load(simd, run, column + BUCKETS),
                source.load(simd, run, column + 2 * BUCKETS),
                source.load(simd, run, column + 3 * BUCKETS),
            ];
            for half in [0, 1] {
                let (a, b, c, d) = (rows[0][half], rows[1][half], rows[2][half], rows[3][half]);
                min = min.min(a.min(b).min(c.min(d)));
                max = max.max(a.max(b).max(c.max(d)));
                sum += (a + b) + (c + d);
                squares += a.mul_add(a, b.mul_add(b, c.mul_add(c, d * d)));

                let at = column + half * width;
                let mut signed = zero;
                for (row, vector) in [a, b, c, d].into_iter().enumerate() {
                    signed = vector.mul_add(load_signs::<F, S>(simd, &signs[row * BUCKETS + at..]), signed);
                }
                let buckets = &mut unwrapped[rotation % BUCKETS + at..][..width];
                (F::Vector::<S>::from_slice(simd, buckets) + signed).store_slice(buckets);
            }
        }
    }
    Moments {
        min: min.reduce_min().into(),
        max: max.reduce_max().into(),
        sum: sum.reduce_sum().into(),
        squares: squares.reduce_sum().into(),
        unwrapped,
    }
}

#[inline(always)]
pub fn accumulate<F: Float, S: Simd>(simd: S, totals: &mut Totals, index: usize, moments: &Moments<F>, scale: f64) {
    totals.sum += moments.sum * scale;
    if scale == 1.0 {
        totals.squares += moments.squares;
    } else {
        totals.extreme_norm = super::hypot(totals.extreme_norm, moments.squares.sqrt() * scale);
    }
    let signs = random(Stream::BlockSigns, index);
    let rotation = random(Stream::BlockRotation, index) as usize % BUCKETS;
    for at in (0..BUCKETS).step_by(8) {
        let low = f64x8::from_fn(simd, |i| moments.unwrapped[at + i].into());
        let high = f64x8::from_fn(simd, |i| moments.unwrapped[BUCKETS + at + i].into());
        let buckets = (low + high) * scale;
        let signed = mask64x8::from_bitmask(simd, signs >> at).select(-buckets, buckets);
        let slot = &mut totals.unwrapped[rotation + at..][..8];
        (f64x8::from_slice(simd, slot) + signed).store_slice(slot);
    }
}

#[inline(always)]
fn splat<F: Float, S: Simd>(simd: S, number: f32) -> F::Vector<S> {
    F::Vector::<S>::splat(simd, F::from(number))
}

#[inline(always)]
fn load_signs<F: Float, S: Simd>(simd: S, signs: &[f32]) -> F::Vector<S> {
    F::Vector::<S>::from_fn(simd, |i| F::from(signs[i]))
}
