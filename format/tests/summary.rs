use half::{bf16, f16};
use proptest::prelude::*;
use tensortap_format::summary::{Summary, hash_bytes};
use tensortap_format::{DType, TensorView, ViewError};

fn bytes_of(numbers: &[f32]) -> Vec<u8> {
    numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
}

fn summary_of(dtype: DType, bytes: &[u8]) -> Summary {
    Summary::of(&TensorView::row_major(bytes, dtype, &[(bytes.len() / dtype.size()) as u64]).unwrap())
}

fn of_f32(numbers: &[f32]) -> Summary {
    summary_of(DType::F32, &bytes_of(numbers))
}

fn noise(count: usize, seed: u64) -> Vec<f32> {
    let mut state = seed;
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..count).map(|_| next()).collect()
}

fn sketch_distance(a: &Summary, b: &Summary) -> f64 {
    let (a, b) = (a.sketch.as_ref().unwrap().buckets(), b.sketch.as_ref().unwrap().buckets());
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
}

fn any_number() -> impl Strategy<Value = f32> {
    let special = prop::sample::select(vec![f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MIN, 1e-30, 1e-42, 0.0]);
    prop_oneof![2000 => -100f32..100.0, 1 => special]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: prop::test_runner::RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn statistics_equal_a_plain_loop(numbers in prop::collection::vec(any_number(), 1..10_000)) {
        let (summary, count) = (of_f32(&numbers), |kind: fn(&f32) -> bool| numbers.iter().filter(|n| kind(n)).count() as u64);
        let finite: Vec<f64> = numbers.iter().filter(|number| number.is_finite()).map(|&number| number.into()).collect();
        prop_assume!(!finite.is_empty());
        let norm = finite.iter().map(|number| number * number).sum::<f64>().sqrt();
        prop_assert_eq!([summary.nan, summary.pos_inf, summary.neg_inf], [count(|n| n.is_nan()), count(|n| *n == f32::INFINITY), count(|n| *n == f32::NEG_INFINITY)]);
        prop_assert_eq!(summary.min, finite.iter().copied().fold(f64::INFINITY, f64::min));
        prop_assert_eq!(summary.max, finite.iter().copied().fold(f64::NEG_INFINITY, f64::max));
        prop_assert!((summary.norm - norm).abs() <= 1e-6 * norm);
        prop_assert!((summary.mean * finite.len() as f64 - finite.iter().sum::<f64>()).abs() <= 1e-5 * norm);
    }

    #[test]
    fn strides_do_not_change_the_summary(
        dtype in prop::sample::select(vec![DType::U8, DType::I16, DType::I32, DType::I64, DType::Complex128]),
        axes in prop::collection::vec((1u64..40, prop_oneof![Just(1i64), Just(0), Just(41), -50i64..50]), 0..4),
    ) {
        let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        let span = TensorView::span(dtype, &shape, &strides).unwrap();
        let memory: Vec<u8> = noise(span.len(), 1).iter().map(|number| (number.abs() * 60.0) as u8).collect();
        let mut offsets = vec![-span.start];
        for (&length, &stride) in shape.iter().zip(&strides) {
            let step = stride as isize * dtype.size() as isize;
            offsets = offsets.iter().flat_map(|offset| (0..length as isize).map(move |index| offset + index * step)).collect();
        }
        let copied: Vec<u8> = offsets.iter().flat_map(|&offset| &memory[offset as usize..][..dtype.size()]).copied().collect();
        prop_assert_eq!(Summary::of(&TensorView::strided(&memory, dtype, &shape, &strides).unwrap()), summary_of(dtype, &copied));
    }
}

#[test]
fn channels_last_is_read_in_order_however_thin() {
    for dtype in [DType::U8, DType::I16, DType::I32, DType::I64] {
        for (channels, pixels) in [2, 3, 9, 16, 17].into_iter().flat_map(|a| [2, 9, 15, 16, 33].map(|b| (a, b))) {
            let (shape, size) = ([2, channels, pixels], dtype.size());
            let memory: Vec<u8> = (0..2 * channels * pixels * size).map(|at| (at % 251) as u8).collect();
            let strides = [channels * pixels, 1, channels].map(|stride| stride as i64);
            let view = TensorView::strided(&memory, dtype, &shape.map(|length| length as u64), &strides).unwrap();
            let place =
                |at| at / (channels * pixels) * channels * pixels + at / pixels % channels + at % pixels * channels;
            let expected: Vec<u8> =
                (0..memory.len() / size).flat_map(|at| &memory[place(at) * size..][..size]).copied().collect();
            for range in [0..memory.len(), size..memory.len() - size] {
                assert_eq!(view.bytes(range.clone(), &mut Vec::new()), &expected[range], "{dtype} {shape:?}");
            }
        }
    }
}

#[test]
fn threads_and_a_transposed_layout_give_the_same_bits() {
    let (rows, columns) = (301, 9001);
    let numbers = noise(rows * columns, 2);
    let swapped: Vec<f32> = (0..rows * columns).map(|at| numbers[at % rows * columns + at / rows]).collect();
    let memory = bytes_of(&swapped);
    let view = TensorView::strided(&memory, DType::F32, &[rows as u64, columns as u64], &[1, rows as i64]).unwrap();
    let on_three = |job: &(dyn Fn() + Sync)| std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(job))));
    let expected = of_f32(&numbers);
    assert_eq!(Summary::with_workers(&view, on_three), expected);
    assert_eq!(Some(hash_bytes(&bytes_of(&numbers), on_three)), expected.hash);
}

#[test]
fn the_sketch_does_not_depend_on_dtype() {
    let integers: Vec<i8> = noise(5000, 3).iter().map(|number| (number * 100.0) as i8).collect();
    let encoded = |encode: fn(i8) -> Vec<u8>| integers.iter().flat_map(|&number| encode(number)).collect::<Vec<_>>();
    let expected = summary_of(DType::I8, &encoded(|n| n.to_le_bytes().into()));
    for (dtype, bytes) in [
        (DType::BF16, encoded(|n| bf16::from(n).to_le_bytes().into())),
        (DType::F16, encoded(|n| f16::from(n).to_le_bytes().into())),
        (DType::F32, encoded(|n| f32::from(n).to_le_bytes().into())),
        (DType::F64, encoded(|n| f64::from(n).to_le_bytes().into())),
        (DType::I64, encoded(|n| i64::from(n).to_le_bytes().into())),
    ] {
        assert_eq!(sketch_distance(&summary_of(dtype, &bytes), &expected), 0.0, "{dtype}");
    }
}

#[test]
fn the_sketch_estimates_an_error_in_one_column_of_any_width() {
    for width in [61, 64, 128, 576, 4096] {
        let golden = noise(256 * width, 4);
        let target: Vec<f32> =
            golden.iter().enumerate().map(|(at, number)| number + f32::from(at % width == 7)).collect();
        let ratio = sketch_distance(&of_f32(&target), &of_f32(&golden)) / 16.0;
        assert!((0.65..1.35).contains(&ratio), "width {width}: {ratio}");
    }
}

#[test]
fn the_sketch_sees_f32_rounding_in_a_large_tensor() {
    let golden = noise(1 << 22, 5);
    let target: Vec<f32> = golden.iter().zip(noise(1 << 22, 6)).map(|(number, error)| number + 2e-6 * error).collect();
    let golden = of_f32(&golden);
    assert!((1.4e-6..2.6e-6).contains(&(sketch_distance(&of_f32(&target), &golden) / golden.norm)));
}

#[test]
fn the_hash_tells_swaps_sign_flips_and_large_integers_apart() {
    let golden = noise(3000, 7);
    let (mut swapped, mut pages_swapped, mut flipped) = (golden.clone(), golden.clone(), golden.clone());
    swapped.swap(3, 5);
    pages_swapped[..2048].rotate_left(1024);
    (flipped[1], flipped[3]) = (-flipped[1], -flipped[3]);
    assert!([swapped, pages_swapped, flipped].iter().all(|changed| of_f32(changed).hash != of_f32(&golden).hash));
    let large = |number: i64| summary_of(DType::I64, &number.to_le_bytes());
    assert_ne!(large(1 << 60).hash, large((1 << 60) + 1).hash);
    assert_eq!(large((1 << 24) + 1).max, 16_777_217.0);
}

#[test]
fn the_ends_of_the_range_keep_their_norm() {
    assert!((of_f32(&[f32::MIN; 4096]).norm / 64.0 / f64::from(f32::MAX) - 1.0).abs() < 1e-6);
    assert!((of_f32(&[1e-30; 4096]).norm / 64e-30 - 1.0).abs() < 1e-6);
    assert!((summary_of(DType::F64, &1e300f64.to_le_bytes().repeat(4)).norm / 2e300 - 1.0).abs() < 1e-12);
}

#[test]
fn an_empty_tensor_has_no_statistics() {
    let summary = Summary::of(&TensorView::row_major(&[], DType::F32, &[3, 0]).unwrap());
    assert!(summary.min.is_nan() && summary.mean.is_nan() && summary.norm == 0.0);
}

#[test]
fn a_view_that_does_not_fit_is_refused() {
    let error = |shape: &[u64], strides: &[i64]| TensorView::strided(&[0; 16], DType::F32, shape, strides).unwrap_err();
    assert_eq!(error(&[5], &[1]), ViewError::OutOfBounds { needed: 20, available: 16 });
    assert!(matches!(error(&[1 << 30, 1 << 30], &[0, 0]), ViewError::TooLarge(_)));
    assert!(matches!(error(&[3], &[i64::MAX]), ViewError::TooLarge(_)));
}
