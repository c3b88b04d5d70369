use std::fmt;

use serde::{Deserialize, Serialize};

/// The type of a tensor's elements. The order of the variants is part of the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DType {
    Bool,
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    U64,
    I64,
    F8E4M3,
    F8E5M2,
    F16,
    BF16,
    F32,
    F64,
    Complex32,
    Complex64,
    Complex128,
}

impl DType {
    pub const ALL: [Self; 18] = {
        use DType::*;
        [
            Bool, U8, I8, U16, I16, U32, I32, U64, I64, F8E4M3, F8E5M2, F16, BF16, F32, F64, Complex32, Complex64,
            Complex128,
        ]
    };

    /// The type of one real number of an element: a complex element is two of them.
    pub fn component(self) -> Self {
        match self {
            Self::Complex32 => Self::F16,
            Self::Complex64 => Self::F32,
            Self::Complex128 => Self::F64,
            real => real,
        }
    }

    pub fn is_complex(self) -> bool {
        self.component() != self
    }

    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::I8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::U16 | Self::I16 | Self::F16 | Self::BF16 => 2,
            Self::U32 | Self::I32 | Self::F32 | Self::Complex32 => 4,
            Self::U64 | Self::I64 | Self::F64 | Self::Complex64 => 8,
            Self::Complex128 => 16,
        }
    }

    /// How a floating-point type rounds and where it ends; `None` for integers and bool.
    pub fn float_limits(self) -> Option<FloatLimits> {
        let (significand_bits, smallest_normal, largest) = match self.component() {
            Self::F8E4M3 => (4, 2f64.powi(-6), 448.0),
            Self::F8E5M2 => (3, 2f64.powi(-14), 57344.0),
            Self::F16 => (11, 2f64.powi(-14), 65504.0),
            Self::BF16 => (8, f32::MIN_POSITIVE.into(), half::bf16::MAX.into()),
            Self::F32 => (24, f32::MIN_POSITIVE.into(), f32::MAX.into()),
            Self::F64 => (53, f64::MIN_POSITIVE, f64::MAX),
            _ => return None,
        };
        Some(FloatLimits { unit_roundoff: 0.5f64.powi(significand_bits), smallest_normal, largest })
    }

    pub fn is_float(self) -> bool {
        self.float_limits().is_some()
    }

    /// The name that PyTorch gives it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::U8 => "uint8",
            Self::I8 => "int8",
            Self::U16 => "uint16",
            Self::I16 => "int16",
            Self::U32 => "uint32",
            Self::I32 => "int32",
            Self::U64 => "uint64",
            Self::I64 => "int64",
            Self::F8E4M3 => "float8_e4m3fn",
            Self::F8E5M2 => "float8_e5m2",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
            Self::Complex32 => "complex32",
            Self::Complex64 => "complex64",
            Self::Complex128 => "complex128",
        }
    }

    /// The name that safetensors gives it, if it has the type. It has every real one.
    pub fn safetensors_name(self) -> Option<&'static str> {
        Some(match self {
            Self::Bool => "BOOL",
            Self::U8 => "U8",
            Self::I8 => "I8",
            Self::U16 => "U16",
            Self::I16 => "I16",
            Self::U32 => "U32",
            Self::I32 => "I32",
            Self::U64 => "U64",
            Self::I64 => "I64",
            Self::F8E4M3 => "F8_E4M3",
            Self::F8E5M2 => "F8_E5M2",
            Self::F16 => "F16",
            Self::BF16 => "BF16",
            Self::F32 => "F32",
            Self::F64 => "F64",
            Self::Complex64 => "C64",
            Self::Complex32 | Self::Complex128 => return None,
        })
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct FloatLimits {
    /// The largest relative error of one rounding.
    pub unit_roundoff: f64,
    pub smallest_normal: f64,
    pub largest: f64,
}
