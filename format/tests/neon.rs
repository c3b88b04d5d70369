#![cfg(target_arch = "aarch64")]

use fearless_simd::Simd;
use tensortap_format::DType;
use tensortap_format::element::{Number, NumberJob, for_dtype};

struct IsNeon;

impl NumberJob for IsNeon {
    type Output = bool;

    fn run<N: Number, S: Simd>(self, simd: S) -> bool {
        simd.level().as_neon().is_some()
    }
}

#[test]
fn every_dtypes_kernel_is_dispatched_to_neon() {
    for dtype in DType::ALL {
        assert!(for_dtype(dtype, IsNeon), "{dtype}");
    }
}
