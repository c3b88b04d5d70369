//! Tensors as DLPack describes them, and the one place where a host's pointer becomes a slice.

use std::ffi::c_void;
use std::ops::Range;

use tensortap_capture::device::{Located, Source, Stream};
use tensortap_format::acl::{AclDType, AclFormat};
use tensortap_format::{DType, TensorView};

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

/// The values of tensortap_device.device_type that can be recorded. They equal DLPack's.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum tensortap_device_type {
    TENSORTAP_CPU = 1,
    TENSORTAP_CUDA_HOST = 3,
    TENSORTAP_ROCM_HOST = 11,
    /// An Ascend device, which DLPack calls kDLExtDev. Only tensortap_record_device reads it.
    TENSORTAP_ASCEND = 12,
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

/// A row-major tensor as ACL and ATB describe it.
#[repr(C)]
pub struct tensortap_acl_tensor {
    pub data: *const c_void,
    /// The size of the memory at `data`. A shape that needs more is refused.
    pub bytes: usize,
    pub on_device: bool,
    /// An aclDataType. One that tensortap does not have, such as int4, is recorded as bytes.
    pub dtype: i32,
    /// An aclFormat. A blocked one, such as FRACTAL_NZ, is recorded as it lies, and named.
    pub format: i32,
    pub ndim: i32,
    pub shape: *const i64,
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

/// # Safety
/// `start` is NULL or points to `ndim` numbers.
unsafe fn numbers<'a>(start: *const i64, ndim: i32) -> Result<&'a [i64], Error> {
    match ndim {
        0 => Ok(&[]),
        // SAFETY: the caller's promise.
        1..=MAX_DIMENSIONS if !start.is_null() => Ok(unsafe { std::slice::from_raw_parts(start, ndim as usize) }),
        _ => Err(Error::Argument(format!("ndim is {ndim}; it must be 0 to {MAX_DIMENSIONS}, with that many in shape"))),
    }
}

impl tensortap_tensor {
    /// Without a stream, only host memory is accepted.
    ///
    /// # Safety
    /// The fields describe memory as [`Located::source`] needs it.
    pub unsafe fn source(&self, stream: Option<Stream>) -> Result<Source<'_>, Error> {
        use tensortap_device_type::*;
        let wrong = |problem: String| Err(Error::Argument(problem));
        let device = self.device.device_type;
        let stream = stream.filter(|_| device == TENSORTAP_ASCEND as i32);
        let is_host =
            [TENSORTAP_CPU, TENSORTAP_CUDA_HOST, TENSORTAP_ROCM_HOST].iter().any(|&host| host as i32 == device);
        if !is_host && stream.is_none() {
            let instead = if device == TENSORTAP_ASCEND as i32 {
                "use tensortap_record_device"
            } else {
                "copy the tensor over first"
            };
            return wrong(format!("the host cannot read memory of device type {device}; {instead}"));
        }
        if self.dtype.lanes != 1 {
            return wrong(format!("dtype.lanes is {}, and must be 1", self.dtype.lanes));
        }
        let first = if self.data.is_null() { 0 } else { (self.data as usize).wrapping_add(self.byte_offset as usize) };
        // SAFETY: the caller's promise.
        unsafe {
            let shape = Located::shape_of(numbers(self.shape, self.ndim)?)?;
            let mut tensor = Located::row_major(first, dtype_of(self.dtype.code, self.dtype.bits)?, shape);
            if !self.strides.is_null() {
                tensor.strides = numbers(self.strides, self.ndim)?.into();
            }
            Ok(tensor.source(stream)?)
        }
    }
}

impl tensortap_acl_tensor {
    /// # Safety
    /// The fields describe memory as [`Located::source`] needs it.
    pub unsafe fn source(&self, stream: Stream) -> Result<Source<'_>, Error> {
        let (dtype, format) = (AclDType(self.dtype), AclFormat(self.format));
        // SAFETY: the caller's promise.
        unsafe {
            let tensor =
                Located::stored(self.data as usize, self.bytes, dtype, format, numbers(self.shape, self.ndim)?)?;
            Ok(tensor.source(self.on_device.then_some(stream))?)
        }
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
