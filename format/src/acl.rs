//! The numbers and names that ATB and CANN give to dtypes and memory formats.

use crate::DType;

/// `aclDataType`, its name in msprobe's `statistic.csv`, and our dtype where we have one.
const DTYPES: &[(i32, &str, Option<DType>)] = &[
    (0, "float", Some(DType::F32)),
    (1, "float16", Some(DType::F16)),
    (2, "int8", Some(DType::I8)),
    (3, "int32", Some(DType::I32)),
    (4, "uint8", Some(DType::U8)),
    (6, "int16", Some(DType::I16)),
    (7, "uint16", Some(DType::U16)),
    (8, "uint32", Some(DType::U32)),
    (9, "int64", Some(DType::I64)),
    (10, "uint64", Some(DType::U64)),
    (11, "double", Some(DType::F64)),
    (12, "bool", Some(DType::Bool)),
    (13, "string", None),
    (16, "complex64", Some(DType::Complex64)),
    (17, "complex128", Some(DType::Complex128)),
    (27, "bf16", Some(DType::BF16)),
    (29, "int4", None),
    (30, "uint1", None),
    (33, "complex32", Some(DType::Complex32)),
    (34, "hifloat8", None),
    (35, "float8_e5m2", Some(DType::F8E5M2)),
    (36, "float8_e4m3fn", Some(DType::F8E4M3)),
    (37, "float8_e8m0", None),
    (38, "float6_e3m2", None),
    (39, "float6_e2m3", None),
    (40, "float4_e2m1", None),
    (41, "float4_e1m2", None),
];

const FORMATS: &[(i32, &str)] = &[
    (0, "nchw"),
    (1, "nhwc"),
    (2, "nd"),
    (3, "nc1hwc0"),
    (4, "fractal_z"),
    (12, "nc1hwc0_c04"),
    (16, "hwcn"),
    (27, "ndhwc"),
    (29, "fractal_nz"),
    (30, "ncdhw"),
    (32, "ndc1hwc0"),
    (33, "fractal_z_3d"),
    (35, "nc"),
    (47, "ncl"),
    (50, "fractal_nz_c0_16"),
    (51, "fractal_nz_c0_32"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AclDType(pub i32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AclFormat(pub i32);

impl AclDType {
    pub fn named(name: &str) -> Option<Self> {
        DTYPES.iter().find(|row| row.1 == name).map(|row| Self(row.0))
    }

    pub fn of(dtype: DType) -> Option<Self> {
        DTYPES.iter().find(|row| row.2 == Some(dtype)).map(|row| Self(row.0))
    }

    pub fn name(self) -> Option<&'static str> {
        DTYPES.iter().find(|row| row.0 == self.0).map(|row| row.1)
    }

    pub fn dtype(self) -> Option<DType> {
        DTYPES.iter().find(|row| row.0 == self.0)?.2
    }
}

impl AclFormat {
    pub const ND: Self = Self(2);

    pub fn named(name: &str) -> Option<Self> {
        FORMATS.iter().find(|row| row.1 == name).map(|row| Self(row.0))
    }

    pub fn name(self) -> Option<&'static str> {
        FORMATS.iter().find(|row| row.0 == self.0).map(|row| row.1)
    }

    /// Whether the elements lie in row-major order over the dims given.
    pub fn is_plain(self) -> bool {
        matches!(self.0, 0 | 1 | 2 | 16 | 27 | 30 | 35 | 47)
    }
}
