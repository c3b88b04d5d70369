//! The one pass over two full tensors. Every column that needs their elements comes from here.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f64x8};
use rayon::prelude::*;
use tensortap_format::element::decode;
use tensortap_format::{DType, TensorView};

use super::Columns;
use super::msit::MsitSums;

/// Numbers in one parallel task, and in one turn of the inner loop, which stays in the first-level cache.
const TASK: usize = 1 << 19;
const BLOCK: usize = 1024;
const LANES: usize = 8;

/// Places where the two sides are the same NaN, infinity or mask fill count as zeros.
#[derive(Clone, Copy, Default)]
pub struct Elementwise {
    pub count: u64,
    pub dot: f64,
    pub target_squares: f64,
    pub golden_squares: f64,
    pub error_squares: f64,
    pub max_absolute: f64,
    pub max_relative: f64,
    pub within_thousandth: u64,
    pub within_five_thousandths: u64,
    pub unequal: u64,
    /// Places where only one side is finite, or the two are not the same NaN or infinity.
    pub non_finite_mismatches: u64,
    /// Only if it was asked for.
    pub msit: MsitSums,
}

#[derive(Clone, Copy)]
struct Rules {
    /// msprobe adds this to both sides where the golden one is zero.
    epsilon: f64,
    /// On each side, numbers at or below this are a mask's fill.
    mask_limits: [f64; 2],
    columns: Columns,
}

impl Elementwise {
    /// The views hold equally many numbers.
    pub fn of(views: [&TensorView; 2], mask_limits: [f64; 2], columns: Columns) -> Self {
        let sizes = views.map(|view| view.dtype().component().size());
        let is_narrow = views.iter().all(|view| view.dtype().is_float() && view.dtype().component() != DType::F64);
        let rules = Rules { epsilon: if is_narrow { f32::EPSILON.into() } else { f64::EPSILON }, mask_limits, columns };
        let numbers = views[0].byte_len() / sizes[0];
        let task = |start: usize| {
            let end = numbers.min(start + TASK);
            let (mut gathered, mut decoded) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
            let [target_scratch, golden_scratch] = &mut gathered;
            let target = views[0].bytes(start * sizes[0]..end * sizes[0], target_scratch).chunks(BLOCK * sizes[0]);
            let golden = views[1].bytes(start * sizes[1]..end * sizes[1], golden_scratch).chunks(BLOCK * sizes[1]);
            target.zip(golden).fold(Self::default(), |total, (target, golden)| {
                decode(views[0].dtype(), target, &mut decoded[0]);
                decode(views[1].dtype(), golden, &mut decoded[1]);
                total.merged(Self::of_block(&mut decoded, rules))
            })
        };
        // Collected before they are merged, so that the sums do not depend on the number of threads.
        let parts: Vec<_> = (0..numbers.div_ceil(TASK)).into_par_iter().map(|index| task(index * TASK)).collect();
        parts.into_iter().fold(Self::default(), Self::merged)
    }

    fn of_block(sides: &mut [Vec<f64>; 2], rules: Rules) -> Self {
        let count = sides[0].len();
        let padding = count.next_multiple_of(LANES) - count;
        sides.iter_mut().for_each(|side| side.resize(count + padding, 0.0));
        let measure = |[target, golden]: &[Vec<f64>; 2]| dispatch!(Level::new(), simd => of_finite(simd, target, golden, rules.epsilon));
        let mut block = measure(sides);
        if !(block.target_squares + block.golden_squares).is_finite() || rules.mask_limits[0].is_finite() {
            let mismatches = clear_unmeasurable(sides, rules.mask_limits);
            block = Self { non_finite_mismatches: mismatches, ..measure(sides) };
        }
        if rules.columns == Columns::WithMsit {
            block.msit = MsitSums::of(&sides[0][..count], &sides[1][..count]);
        }
        block.within_thousandth -= padding as u64;
        block.within_five_thousandths -= padding as u64;
        Self { count: count as u64, ..block }
    }

    fn merged(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            dot: self.dot + other.dot,
            target_squares: self.target_squares + other.target_squares,
            golden_squares: self.golden_squares + other.golden_squares,
            error_squares: self.error_squares + other.error_squares,
            max_absolute: self.max_absolute.max(other.max_absolute),
            max_relative: self.max_relative.max(other.max_relative),
            within_thousandth: self.within_thousandth + other.within_thousandth,
            within_five_thousandths: self.within_five_thousandths + other.within_five_thousandths,
            unequal: self.unequal + other.unequal,
            non_finite_mismatches: self.non_finite_mismatches + other.non_finite_mismatches,
            msit: self.msit.merged(other.msit),
        }
    }
}

fn clear_unmeasurable([targets, goldens]: &mut [Vec<f64>; 2], mask_limits: [f64; 2]) -> u64 {
    let mut mismatches = 0;
    for (target, golden) in targets.iter_mut().zip(goldens) {
        let both_masked = *target <= mask_limits[0] && *golden <= mask_limits[1];
        if both_masked || !target.is_finite() || !golden.is_finite() {
            mismatches += u64::from(!(both_masked || target == golden || (target.is_nan() && golden.is_nan())));
            (*target, *golden) = (0.0, 0.0);
        }
    }
    mismatches
}

#[inline(always)]
fn of_finite<S: Simd>(simd: S, targets: &[f64], goldens: &[f64], epsilon: f64) -> Elementwise {
    let (zero, one, epsilon) = (f64x8::splat(simd, 0.0), f64x8::splat(simd, 1.0), f64x8::splat(simd, epsilon));
    let [mut dot, mut target_squares, mut golden_squares, mut error_squares, mut max_absolute, mut max_relative] =
        [zero; 6];
    let [mut within_thousandth, mut within_five_thousandths, mut unequal] = [zero; 3];
    for (target, golden) in targets.chunks_exact(LANES).zip(goldens.chunks_exact(LANES)) {
        let (target, golden) = (f64x8::from_slice(simd, target), f64x8::from_slice(simd, golden));
        let error = (target - golden).abs();
        let relative = error / golden.simd_eq(zero).select(epsilon, golden.abs());
        dot = target.mul_add(golden, dot);
        target_squares = target.mul_add(target, target_squares);
        golden_squares = golden.mul_add(golden, golden_squares);
        error_squares = error.mul_add(error, error_squares);
        max_absolute = max_absolute.max(error);
        max_relative = max_relative.max(relative);
        within_thousandth += relative.simd_lt(0.001).select(one, zero);
        within_five_thousandths += relative.simd_lt(0.005).select(one, zero);
        unequal += error.simd_gt(zero).select(one, zero);
    }
    Elementwise {
        dot: dot.reduce_sum(),
        target_squares: target_squares.reduce_sum(),
        golden_squares: golden_squares.reduce_sum(),
        error_squares: error_squares.reduce_sum(),
        max_absolute: max_absolute.reduce_max(),
        max_relative: max_relative.reduce_max(),
        within_thousandth: within_thousandth.reduce_sum() as u64,
        within_five_thousandths: within_five_thousandths.reduce_sum() as u64,
        unequal: unequal.reduce_sum() as u64,
        ..Elementwise::default()
    }
}
