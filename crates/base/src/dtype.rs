//! Element types.

use std::fmt::{self, Display};

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum DType {
    /// One byte, 0 or 1.
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    BF16,
    F32,
    F64,
    F8E4M3FN,
    F8E4M3FNUZ,
    F8E5M2,
    F8E5M2FNUZ,
    /// A power of two.
    F8E8M0,
    F6E2M3,
    F6E3M2,
    F4E2M1,
    I4,
    U4,
    I2,
    U2,
}

impl DType {
    /// Every element type but the [tiny](Self::is_tiny) ones.
    pub const ALL: &[DType] = {
        use DType::*;
        &[Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64]
    };

    /// Every [tiny](Self::is_tiny) element type.
    #[doc(hidden)]
    pub const TINY: &[DType] = {
        use DType::*;
        &[F8E4M3FN, F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ, F8E8M0, F6E2M3, F6E3M2, F4E2M1, I4, U4, I2, U2]
    };

    /// Whether this is a float of at most 8 bits or an integer of at most 4.
    ///
    /// Each element takes the low bits of a byte. They are stored, moved and converted, but no
    /// arithmetic is done on them, so they count as neither floats nor integers.
    pub const fn is_tiny(self) -> bool {
        self as u8 > Self::F64 as u8
    }

    /// The bits that make up one element.
    #[doc(hidden)]
    pub const fn bits(self) -> usize {
        match self {
            Self::F6E2M3 | Self::F6E3M2 => 6,
            Self::F4E2M1 | Self::I4 | Self::U4 => 4,
            Self::I2 | Self::U2 => 2,
            _ => 8 * self.size(),
        }
    }

    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::I16 | Self::U16 | Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
            _ => 1,
        }
    }

    /// The name that NumPy or `ml_dtypes` has for the type, such as `float32`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::I8 => "int8",
            Self::I16 => "int16",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::U8 => "uint8",
            Self::U16 => "uint16",
            Self::U32 => "uint32",
            Self::U64 => "uint64",
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
            Self::F8E4M3FN => "float8_e4m3fn",
            Self::F8E4M3FNUZ => "float8_e4m3fnuz",
            Self::F8E5M2 => "float8_e5m2",
            Self::F8E5M2FNUZ => "float8_e5m2fnuz",
            Self::F8E8M0 => "float8_e8m0fnu",
            Self::F6E2M3 => "float6_e2m3fn",
            Self::F6E3M2 => "float6_e3m2fn",
            Self::F4E2M1 => "float4_e2m1fn",
            Self::I4 => "int4",
            Self::U4 => "uint4",
            Self::I2 => "int2",
            Self::U2 => "uint2",
        }
    }

    /// The type that [`name`](Self::name) calls `name`.
    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.iter().chain(Self::TINY).copied().find(|dtype| dtype.name() == name)
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether this is float16 or bfloat16.
    pub const fn is_narrow(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// Whether this is an integer type, which `Bool` is not.
    pub const fn is_int(self) -> bool {
        !self.is_float() && !self.is_tiny() && !matches!(self, Self::Bool)
    }

    /// Whether the type holds negative numbers.
    pub const fn is_signed(self) -> bool {
        use DType::*;
        !matches!(self, Bool | U2 | U4 | U8 | U16 | U32 | U64 | F8E8M0)
    }

    /// The type that arithmetic is done in: float32 for the narrow floats, otherwise itself.
    pub const fn computed_as(self) -> Self {
        if self.is_narrow() { Self::F32 } else { self }
    }
}

impl Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A Rust type that tensors hold.
pub trait Element: bytemuck::NoUninit + bytemuck::CheckedBitPattern + Send + Sync {
    /// The matching element type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {
        $(impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        })*
    };
}

elements!(bool => Bool, i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16,
    u32 => U32, u64 => U64, f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);
