//! Tensors as DLPack describes them, and the one place where a host's pointer becomes a slice.

use std::ffi::c_void;
use std::ops::Range;

use tensortap_format::{DType, Shape, Strides, TensorView};

use crate::boundary::Error;

const MAX_DIMENSIONS: i32 = 256;

/// Values for tensortap_dtype.code. They equal DLPack's.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum tensortap_dtype_code {
    TENSORTAP_INT = 0,
    TENSORTAP_UINT = 1,
    TENSORTAP_FLOAT = 2,
    TENSORTAP_BFLOAT = 4,
    TENSORTAP_COMPLEX = 5,
    TENSORTAP_BOOL = 6,
    TENSORTAP_FLOAT8_E4M3FN = 10,
    TENSORTAP_FLOAT8_E5M2 = 12,
}

/// The values of tensortap_device.device_type whose memory the host can read. They equal DLPack's.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum tensortap_device_type {
    TENSORTAP_CPU = 1,
    TENSORTAP_CUDA_HOST = 3,
    TENSORTAP_ROCM_HOST = 11,
}

#[repr(C)]
pub struct tensortap_dtype {
    pub code: u8,
    /// Of a whole element: 64 for a complex number of two floats, 8 for a bool.
    pub bits: u8,
    /// Must be 1.
    pub lanes: u16,
}

#[repr(C)]
pub struct tensortap_device {
    pub device_type: i32,
    pub device_id: i32,
}

/// Has the layout of DLPack's DLTensor, so a pointer to one may be cast to it.
#[repr(C)]
pub struct tensortap_tensor {
    pub data: *const c_void,
    pub device: tensortap_device,
    pub ndim: i32,
    pub dtype: tensortap_dtype,
    pub shape: *const i64,
    /// In elements, and may be 0 or negative. NULL means row-major.
    pub strides: *const i64,
    pub byte_offset: u64,
}

fn dtype_of(code: u8, bits: u8) -> Result<DType, Error> {
    use DType::*;
    use tensortap_dtype_code::*;
    const KNOWN: [(tensortap_dtype_code, &[DType]); 8] = [
        (TENSORTAP_FLOAT, &[F32, F16, F64]),
        (TENSORTAP_BFLOAT, &[BF16]),
        (TENSORTAP_INT, &[I64, I32, I16, I8]),
        (TENSORTAP_UINT, &[U8, U16, U32, U64]),
        (TENSORTAP_BOOL, &[Bool]),
        (TENSORTAP_COMPLEX, &[Complex32, Complex64, Complex128]),
        (TENSORTAP_FLOAT8_E4M3FN, &[F8E4M3]),
        (TENSORTAP_FLOAT8_E5M2, &[F8E5M2]),
    ];
    let family = KNOWN.iter().find(|(known, _)| *known as u8 == code).map_or(&[][..], |(_, family)| family);
    let dtype = family.iter().copied().find(|dtype| dtype.size() * 8 == usize::from(bits));
    dtype.ok_or_else(|| Error::Argument(format!("dtype code {code} with {bits} bits is not supported")))
}

impl tensortap_tensor {
    /// # Safety
    /// The fields describe memory that stays valid while the view is in use.
    pub unsafe fn view(&self) -> Result<TensorView<'_>, Error> {
        use tensortap_device_type::*;
        let wrong = |problem: String| Err(Error::Argument(problem));
        let device = self.device.device_type;
        if ![TENSORTAP_CPU, TENSORTAP_CUDA_HOST, TENSORTAP_ROCM_HOST].iter().any(|&host| host as i32 == device) {
            return wrong(format!("the host cannot read memory of device type {device}; copy the tensor over first"));
        }
        if self.dtype.lanes != 1 {
            return wrong(format!("dtype.lanes is {}, and must be 1", self.dtype.lanes));
        }
        if !(0..=MAX_DIMENSIONS).contains(&self.ndim) || (self.ndim > 0 && self.shape.is_null()) {
            return wrong(format!("ndim is {}; it must be 0 to {MAX_DIMENSIONS}, with that many in shape", self.ndim));
        }
        // SAFETY: the caller promises `ndim` numbers behind each of the two pointers that is not NULL.
        let numbers = |start: *const i64| (0..self.ndim as usize).map(move |axis| unsafe { start.add(axis).read() });
        let Ok(shape) = numbers(self.shape).map(u64::try_from).collect::<Result<Shape, _>>() else {
            return wrong("the shape has a negative length".into());
        };
        let strides: Strides = if self.strides.is_null() {
            TensorView::row_major_strides(&shape)
        } else {
            numbers(self.strides).collect()
        };
        let first = (self.data as usize).wrapping_add(self.byte_offset as usize);
        let allocation = if self.data.is_null() { 0..0 } else { 1..usize::MAX };
        // SAFETY: the caller's promise.
        unsafe { host_view(first, allocation, dtype_of(self.dtype.code, self.dtype.bits)?, &shape, &strides) }
    }
}

/// The tensor whose first element is at address `first`. It is refused if it reaches outside `allocation`.
///
/// # Safety
/// Whatever part of `allocation` the tensor covers is readable for as long as the view is in use.
pub unsafe fn host_view<'a>(
    first: usize,
    allocation: Range<usize>,
    dtype: DType,
    shape: &[u64],
    strides: &[i64],
) -> Result<TensorView<'a>, Error> {
    let span = TensorView::span(dtype, shape, strides)?;
    let inside = |address: Option<usize>| address.filter(|at| (allocation.start..=allocation.end).contains(at));
    let memory = match (inside(first.checked_add_signed(span.start)), inside(first.checked_add_signed(span.end))) {
        _ if span.is_empty() => &[],
        // SAFETY: the range is not empty, lies inside the allocation, and is readable by the caller's promise.
        (Some(start), Some(_)) => unsafe { std::slice::from_raw_parts(start as *const u8, span.len()) },
        _ => return Err(Error::Argument("it has no memory, or its memory was freed".into())),
    };
    Ok(TensorView::strided(memory, dtype, shape, strides)?)
}
