//! A tensor that is known by its address, on the host or on a device.

use tensortap_format::acl::{AclDType, AclFormat};
use tensortap_format::{DType, Shape, Strides, TensorView};

use super::{DeviceError, Stream};

#[derive(Clone)]
pub struct Located {
    /// The address of the first element.
    pub first: usize,
    pub dtype: DType,
    pub shape: Shape,
    pub strides: Strides,
    /// How the numbers relate to the program's tensor, if they are not simply it.
    pub layout: String,
}

/// A tensor whose memory is known to be readable.
pub struct Source<'a> {
    pub(crate) tensor: Located,
    pub(crate) memory: Memory<'a>,
}

/// From the tensor's lowest element to its highest.
#[derive(Clone, Copy)]
pub(crate) enum Memory<'a> {
    Host(&'a [u8]),
    Device(DeviceMemory),
}

#[derive(Clone, Copy)]
pub(crate) struct DeviceMemory {
    pub start: usize,
    pub length: usize,
    pub stream: Stream,
}

impl Located {
    pub fn row_major(first: usize, dtype: DType, shape: Shape) -> Self {
        Self { first, dtype, strides: TensorView::row_major_strides(&shape), shape, layout: String::new() }
    }

    /// `bytes` of memory as ACL describes them. A dtype that we do not have is read as bytes, and named in the layout.
    pub fn stored(
        first: usize,
        bytes: usize,
        dtype: AclDType,
        format: AclFormat,
        dims: &[i64],
    ) -> Result<Self, DeviceError> {
        let named = |name: Option<&str>, what, number| name.map_or_else(|| format!("{what} {number}"), str::to_owned);
        let mut layout = Vec::from_iter((!format.is_plain()).then(|| named(format.name(), "format", format.0)));
        let tensor = match dtype.dtype() {
            Some(dtype) => Self::row_major(first, dtype, Self::shape_of(dims)?),
            None => {
                layout.push(format!("bytes of {} {dims:?}", named(dtype.name(), "dtype", dtype.0)));
                Self::row_major(first, DType::U8, Shape::from_slice(&[bytes as u64]))
            }
        };
        if TensorView::span(tensor.dtype, &tensor.shape, &tensor.strides)?.len() > bytes {
            return Err(DeviceError::Overrun);
        }
        Ok(Self { layout: layout.join(", "), ..tensor })
    }

    /// `memory` begins at the lowest element.
    pub(crate) fn view<'a>(&self, memory: &'a [u8]) -> Result<TensorView<'a>, DeviceError> {
        Ok(TensorView::strided(memory, self.dtype, &self.shape, &self.strides)?)
    }

    pub fn shape_of(dims: &[i64]) -> Result<Shape, DeviceError> {
        let shape = dims.iter().map(|&length| u64::try_from(length)).collect::<Result<_, _>>();
        shape.map_err(|_| DeviceError::Other("the shape has a negative length".into()))
    }

    /// On the device that `stream` belongs to, or without one on the host.
    ///
    /// # Safety
    /// Every element lies in one allocation. Host memory stays valid while the result is in use, and device memory
    /// until what is now on the stream has run.
    pub unsafe fn source<'a>(self, stream: Option<Stream>) -> Result<Source<'a>, DeviceError> {
        let span = TensorView::span(self.dtype, &self.shape, &self.strides)?;
        let start = self.first.checked_add_signed(span.start);
        let start = start.filter(|&start| start > 0 && start.checked_add(span.len()).is_some());
        let memory = match (start, stream) {
            _ if span.is_empty() => Memory::Host(&[]),
            (None, _) => return Err(DeviceError::Other("it has no memory, or its memory was freed".into())),
            (Some(start), Some(stream)) => Memory::Device(DeviceMemory { start, length: span.len(), stream }),
            // SAFETY: the caller's promise.
            (Some(start), None) => Memory::Host(unsafe { std::slice::from_raw_parts(start as *const u8, span.len()) }),
        };
        Ok(Source { tensor: self, memory })
    }
}

impl<'a> Source<'a> {
    /// `None` if `memory` is too short for the tensor, whose address counts from the start of `memory`.
    pub fn in_bytes(tensor: Located, memory: &'a [u8]) -> Option<Self> {
        Some(Self { memory: Memory::Host(tensor.view(memory.get(tensor.first..)?).ok()?.memory()), tensor })
    }

    pub fn layout(&self) -> &str {
        &self.tensor.layout
    }
}
