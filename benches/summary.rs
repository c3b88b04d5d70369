//! The summary's speed on one core, beside a plain read of the same memory.

use std::hint::black_box;
use std::time::Instant;

use fearless_simd::{Level, dispatch, prelude::*, u8x64};
use half::{bf16, f16};
use tensortap_format::summary::Summary;
use tensortap_format::{DType, TensorView};

const BYTES: usize = 256 << 20;
const ROUNDS: usize = 9;

/// The widest loads that the CPU has, and nothing else.
fn plain_read(bytes: &[u8]) -> u8 {
    dispatch!(Level::new(), simd => {
        let mut all = u8x64::splat(simd, 0);
        for line in bytes.chunks_exact(64) {
            all ^= u8x64::from_slice(simd, line);
        }
        all.reduce_max()
    })
}

fn gigabytes_per_second<T>(work: impl Fn() -> T) -> f64 {
    let mut seconds = [0.0; ROUNDS].map(|_| {
        let start = Instant::now();
        black_box(work());
        start.elapsed().as_secs_f64()
    });
    seconds.sort_by(f64::total_cmp);
    BYTES as f64 / seconds[ROUNDS / 2] / 1e9
}

fn filled<const SIZE: usize>(encode: impl Fn(f32) -> [u8; SIZE]) -> Vec<u8> {
    let noise = |index: u32| (index.wrapping_mul(2_654_435_761) >> 8) as f32 / (1 << 23) as f32 - 1.0;
    (0..(BYTES / SIZE) as u32).flat_map(|index| encode(noise(index))).collect()
}

fn report(label: &str, dtype: DType, bytes: &[u8], transposed: bool) {
    let (rows, columns) = ((bytes.len() / dtype.size() / 1536) as u64, 1536);
    let strides = if transposed { [1, rows as i64] } else { [columns as i64, 1] };
    let view = TensorView::strided(bytes, dtype, &[rows, columns], &strides).unwrap();
    let read = gigabytes_per_second(|| plain_read(black_box(bytes)));
    let summary = gigabytes_per_second(|| Summary::of(black_box(&view)));
    println!("{label:<22} {summary:>8.1} {read:>11.1} {:>7.2}", summary / read);
}

fn main() {
    println!("256 MiB, one core      GB/s     read GB/s   share");
    let (floats, brains) = (filled(f32::to_le_bytes), filled(|x| bf16::from_f32(x).to_le_bytes()));
    report("float32", DType::F32, &floats, false);
    report("bfloat16", DType::BF16, &brains, false);
    report("float16", DType::F16, &filled(|x| f16::from_f32(x).to_le_bytes()), false);
    report("float64", DType::F64, &filled(|x| f64::from(x).to_le_bytes()), false);
    report("float8_e4m3fn", DType::F8E4M3, &filled(|x| [(x * 120.0).abs() as u8]), false);
    report("int64", DType::I64, &filled(|x| ((x * 1e9) as i64).to_le_bytes()), false);
    let hash = gigabytes_per_second(|| tensortap_format::summary::hash_bytes(black_box(&floats), |job| job()));
    println!("{:<22} {hash:>8.1}", "the hash alone");
    let masked = filled(|x| if x < 0.0 { f32::NEG_INFINITY } else { x }.to_le_bytes());
    report("float32, half -inf", DType::F32, &masked, false);
    report("float32, transposed", DType::F32, &floats, true);
    report("bfloat16, transposed", DType::BF16, &brains, true);
}
