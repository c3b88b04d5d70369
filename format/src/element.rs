//! Loading each dtype's bytes as SIMD vectors of floats.

use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x16, f64x8, u8x32, u8x64, u16x32, u32x16};

use crate::DType;

pub(crate) const CACHE_LINE: usize = 64;

/// The float type in which a dtype's arithmetic is done: `f32` where that holds every value, else `f64`.
pub trait Float: fearless_simd::SimdFloatElement + From<f32> + Into<f64> {
    type Vector<S: Simd>: SimdFloat<S, Element = Self>;
    /// Magnitudes within `2^±SAFE_EXPONENT` can be squared and summed over a block.
    const SAFE_EXPONENT: i32;

    fn narrow(wide: f64) -> Self;
}

impl Float for f32 {
    type Vector<S: Simd> = f32x16<S>;
    const SAFE_EXPONENT: i32 = 50;

    #[inline(always)]
    fn narrow(wide: f64) -> Self {
        wide as f32
    }
}

impl Float for f64 {
    type Vector<S: Simd> = f64x8<S>;
    const SAFE_EXPONENT: i32 = 450;

    #[inline(always)]
    fn narrow(wide: f64) -> Self {
        wide
    }
}

pub type Vector<N, S> = <<N as Number>::Float as Float>::Vector<S>;

/// One real number of a dtype.
pub trait Number {
    type Float: Float;
    const SIZE: usize;

    /// Reads two vectors' worth of numbers from the start of `bytes`.
    fn load<S: Simd>(simd: S, bytes: &[u8]) -> [Vector<Self, S>; 2];
}

/// Something to do for any [`Number`]; see [`for_dtype`].
pub trait NumberJob {
    type Output;

    fn run<N: Number, S: Simd>(self, simd: S) -> Self::Output;
}

/// Runs `job` compiled for the real numbers of `dtype` and for this CPU.
pub fn for_dtype<J: NumberJob>(dtype: DType, job: J) -> J::Output {
    #[inline(never)]
    fn run<N: Number, J: NumberJob>(job: J) -> J::Output {
        dispatch!(Level::new(), simd => job.run::<N, _>(simd))
    }
    match dtype {
        DType::Bool | DType::U8 => run::<u8, J>(job),
        DType::I8 => run::<i8, J>(job),
        DType::U16 => run::<u16, J>(job),
        DType::I16 => run::<i16, J>(job),
        DType::U32 => run::<u32, J>(job),
        DType::I32 => run::<i32, J>(job),
        DType::U64 => run::<u64, J>(job),
        DType::I64 => run::<i64, J>(job),
        DType::F8E4M3 => run::<E4m3, J>(job),
        DType::F8E5M2 => run::<E5m2, J>(job),
        DType::F16 | DType::Complex32 => run::<half::f16, J>(job),
        DType::BF16 => run::<half::bf16, J>(job),
        DType::F32 | DType::Complex64 => run::<f32, J>(job),
        DType::F64 | DType::Complex128 => run::<f64, J>(job),
    }
}

/// Visits `bytes` two vectors at a time. The last pair is padded with zeros.
#[inline(always)]
pub fn for_each_pair<N: Number, S: Simd>(simd: S, bytes: &[u8], mut visit: impl FnMut([Vector<N, S>; 2])) {
    let mut pairs = bytes.chunks_exact(2 * Vector::<N, S>::LEN * N::SIZE);
    for pair in &mut pairs {
        visit(N::load(simd, pair));
    }
    if let rest @ [_, ..] = pairs.remainder() {
        let mut padded = [0; 128];
        padded[..rest.len()].copy_from_slice(rest);
        visit(N::load(simd, &padded));
    }
}

/// Replaces the contents of `out` with the real numbers in `bytes`.
pub fn decode(dtype: DType, bytes: &[u8], out: &mut Vec<f64>) {
    struct Decode<'a>(&'a [u8], &'a mut Vec<f64>);
    impl NumberJob for Decode<'_> {
        type Output = ();

        #[inline(always)]
        fn run<N: Number, S: Simd>(self, simd: S) {
            let Self(bytes, out) = self;
            out.clear();
            for_each_pair::<N, S>(
                simd,
                bytes,
                #[inline(always)]
                |pair| {
                    for vector in pair {
                        out.extend(vector.as_slice().iter().map(|&number| number.into()));
                    }
                },
            );
            out.truncate(bytes.len() / N::SIZE);
        }
    }
    for_dtype(dtype, Decode(bytes, out));
}

macro_rules! number {
    ($type:ty, $size:expr, $float:ty, |$simd:ident, $bytes:ident| $load:expr) => {
        impl Number for $type {
            type Float = $float;
            const SIZE: usize = $size;

            #[inline(always)]
            fn load<S: Simd>($simd: S, $bytes: &[u8]) -> [Vector<Self, S>; 2] {
                $load
            }
        }
    };
}

macro_rules! integers {
    ($($type:ty => $float:ty),*) => {$(
        number!($type, size_of::<$type>(), $float, |simd, bytes| {
            let mut floats = [0.0; 128 / size_of::<$float>()];
            let integers = &bytes.as_chunks().0[..floats.len()];
            for (float, &integer) in floats.iter_mut().zip(integers) {
                *float = <$type>::from_le_bytes(integer) as $float;
            }
            let (low, high) = floats.split_at(floats.len() / 2);
            [SimdBase::from_slice(simd, low), SimdBase::from_slice(simd, high)]
        });
    )*};
}

struct E4m3;
struct E5m2;

integers!(u8 => f32, i8 => f32, u16 => f32, i16 => f32, u32 => f64, i32 => f64, u64 => f64, i64 => f64);
number!(f32, 4, f32, |simd, bytes| [raw(simd, bytes).bitcast(), raw(simd, &bytes[64..]).bitcast()]);
number!(f64, 8, f64, |simd, bytes| [raw(simd, bytes).bitcast(), raw(simd, &bytes[64..]).bitcast()]);
number!(half::f16, 2, f32, |simd, bytes| from_f16(simd, raw(simd, bytes).bitcast()));
number!(half::bf16, 2, f32, |simd, bytes| {
    let (low, high) = raw(simd, bytes).bitcast::<u16x32<S>>().widen();
    [(low << 16).bitcast(), (high << 16).bitcast()]
});
number!(E5m2, 1, f32, |simd, bytes| from_f16(simd, widened_bytes(simd, bytes) << 8));
number!(E4m3, 1, f32, |simd, bytes| {
    let bits = widened_bytes(simd, bytes);
    let shifted = (bits & 0x80) << 8 | (bits & 0x7f) << 7;
    let [low, high] = from_f16(simd, (bits & 0x7f).simd_eq(0x7f).select(u16x32::splat(simd, 0x7e00), shifted));
    [low * 256.0, high * 256.0]
});

#[inline(always)]
fn raw<S: Simd>(simd: S, bytes: &[u8]) -> u8x64<S> {
    u8x64::from_slice(simd, &bytes[..64])
}

#[inline(always)]
fn widened_bytes<S: Simd>(simd: S, bytes: &[u8]) -> u16x32<S> {
    let (low, high) = u8x32::from_slice(simd, &bytes[..32]).widen();
    low.combine(high)
}

#[inline(always)]
fn from_f16<S: Simd>(simd: S, bits: u16x32<S>) -> [f32x16<S>; 2] {
    #[cfg(target_arch = "x86_64")]
    {
        use fearless_simd::u16x16;
        use std::arch::x86_64::{_mm256_cvtph_ps, _mm512_cvtph_ps};

        fearless_simd::kernel!(
            #[inline(always)]
            fn with_avx512(cpu: Avx512, bits: &[u16]) -> [f32; 16] {
                f32x16::simd_from(cpu, _mm512_cvtph_ps(u16x16::from_slice(cpu, bits).into())).to_array()
            }
        );
        fearless_simd::kernel!(
            #[inline(always)]
            fn with_avx2(cpu: Avx2, bits: &[u16]) -> [f32; 16] {
                let (low, high) = u16x16::from_slice(cpu, bits).split();
                let low = fearless_simd::f32x8::simd_from(cpu, _mm256_cvtph_ps(low.into()));
                low.combine(_mm256_cvtph_ps(high.into())).to_array()
            }
        );
        let (low, high) = bits.as_slice().split_at(16);
        if let Some(cpu) = simd.level().as_avx512() {
            return [with_avx512(cpu, low).simd_into(simd), with_avx512(cpu, high).simd_into(simd)];
        }
        if let Some(cpu) = simd.level().as_avx2() {
            return [with_avx2(cpu, low).simd_into(simd), with_avx2(cpu, high).simd_into(simd)];
        }
    }
    let (low, high) = bits.widen();
    [from_f16_portably(simd, low), from_f16_portably(simd, high)]
}

/// Avoids subnormal f32 values, which are slow on some CPUs and which a host may have set to be read as zero.
#[inline(always)]
fn from_f16_portably<S: Simd>(simd: S, bits: u32x16<S>) -> f32x16<S> {
    const REBIAS: u32 = (127 - 15) << 23;
    const SUBNORMAL_STEP: f32 = 1.0 / (1 << 24) as f32;
    let magnitude = bits & 0x7fff;
    let rebias = magnitude.simd_ge(0x7c00).select(u32x16::splat(simd, 2 * REBIAS), u32x16::splat(simd, REBIAS));
    let subnormal = magnitude.cast_signed().to_float::<f32x16<S>>() * SUBNORMAL_STEP;
    let unsigned = magnitude.simd_lt(0x400).select(subnormal.bitcast(), (magnitude << 13) + rebias);
    (unsigned | (bits & 0x8000) << 16).bitcast()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decoded(dtype: DType, bytes: &[u8]) -> Vec<f64> {
        let mut numbers = Vec::new();
        decode(dtype, bytes, &mut numbers);
        numbers
    }

    #[test]
    fn every_f16_decodes_as_half_does_with_and_without_the_cpus_help() {
        for bits in 0..=u16::MAX {
            let portable: f32 =
                dispatch!(Level::new(), simd => from_f16_portably(simd, u32x16::splat(simd, bits.into()))[0]);
            let expected = half::f16::from_bits(bits).to_f64();
            for ours in [decoded(DType::F16, &bits.to_le_bytes())[0], portable.into()] {
                assert!(ours.to_bits() == expected.to_bits() || (ours.is_nan() && expected.is_nan()), "{bits:#x}");
            }
        }
    }

    #[test]
    fn fp8_has_its_documented_ends() {
        assert_eq!(decoded(DType::F8E4M3, &[0x7e, 0xfe, 0x01, 0x38]), [448.0, -448.0, 2f64.powi(-9), 1.0]);
        assert!(decoded(DType::F8E4M3, &[0x7f, 0xff]).iter().all(|number| number.is_nan()));
        assert_eq!(decoded(DType::F8E5M2, &[0x7b, 0xfc, 0x01]), [57344.0, f64::NEG_INFINITY, 2f64.powi(-16)]);
    }
}
