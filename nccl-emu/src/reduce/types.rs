//! NCCL's element types and operators, by name and number.

use std::fmt;

/// An `ncclDataType_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Type {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    BF16,
    F8E4M3,
    F8E5M2,
}

impl Type {
    /// The type that nccl.h gives this number.
    pub(crate) fn from_raw(raw: u32) -> Option<Self> {
        use Type::*;
        let numbered = [
            I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2,
        ];
        numbered.get(raw as usize).copied()
    }

    /// Bytes per element.
    pub(crate) fn size(self) -> usize {
        match self {
            Self::I8 | Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    pub(super) fn is_float(self) -> bool {
        use Type::*;
        !matches!(self, I8 | U8 | I32 | U32 | I64 | U64)
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::I8 => "i8",
            Self::U8 => "u8",
            Self::I32 => "i32",
            Self::U32 => "u32",
            Self::I64 => "i64",
            Self::U64 => "u64",
            Self::F16 => "f16",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::BF16 => "bf16",
            Self::F8E4M3 => "f8e4m3",
            Self::F8E5M2 => "f8e5m2",
        })
    }
}

/// What an `ncclRedOp_t` computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Sum,
    Prod,
    Max,
    Min,
    Avg,
    PreMulSum,
}

impl Operator {
    /// The built-in operator that nccl.h gives this number. `PreMulSum` has no fixed one.
    pub(crate) fn from_raw(raw: u32) -> Option<Self> {
        let numbered = [Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg];
        numbered.get(raw as usize).copied()
    }
}

impl fmt::Display for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}
