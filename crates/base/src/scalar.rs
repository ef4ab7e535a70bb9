//! Single numbers, and the definition of each elementwise operation on them.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::fmt::{self, Display};
use std::hash::{Hash, Hasher};

use bytemuck::pod_read_unaligned;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{DType, tiny};

/// A float that compares and hashes by its bits, for use in attributes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Real(pub f64);

impl PartialEq for Real {
    fn eq(&self, other: &Self) -> bool {
        self.0.to_bits() == other.0.to_bits()
    }
}

impl Eq for Real {}

impl Hash for Real {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_bits().hash(state);
    }
}

/// One element of any type, held exactly.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Scalar {
    /// An integer, or a Boolean as 0 or 1.
    Int(i128),
    /// A floating-point number.
    Float(f64),
}

impl Scalar {
    /// The element of `dtype` that `bytes` start with.
    #[inline]
    pub fn read(dtype: DType, bytes: &[u8]) -> Self {
        macro_rules! read {
            ($variant:ident, $rust:ty) => {
                Self::$variant(pod_read_unaligned::<$rust>(&bytes[..size_of::<$rust>()]).into())
            };
        }
        match dtype {
            DType::Bool => Self::from(bytes[0] != 0),
            DType::I8 => read!(Int, i8),
            DType::I16 => read!(Int, i16),
            DType::I32 => read!(Int, i32),
            DType::I64 => read!(Int, i64),
            DType::U8 => read!(Int, u8),
            DType::U16 => read!(Int, u16),
            DType::U32 => read!(Int, u32),
            DType::U64 => read!(Int, u64),
            DType::F16 => read!(Float, f16),
            DType::BF16 => read!(Float, bf16),
            DType::F32 => read!(Float, f32),
            DType::F64 => read!(Float, f64),
            _ => tiny::decode(dtype, bytes[0]),
        }
    }

    /// Stores the number in `bytes` as one element of `dtype`. This defines conversion.
    ///
    /// Integers wrap. A float becomes an integer by truncating to 64 bits with saturation (NaN
    /// gives 0), then wrapping. Narrow floats and tiny types are reached through float32.
    #[inline]
    pub fn write(self, dtype: DType, bytes: &mut [u8]) {
        macro_rules! write {
            ($value:expr) => {
                bytes.copy_from_slice(&$value.to_le_bytes())
            };
        }
        let single = || match self {
            Self::Int(x) => x as f32,
            Self::Float(x) => x as f32,
        };
        let int = || match self {
            Self::Int(x) => x as u64,
            Self::Float(x) if dtype == DType::U64 && x >= 0.0 => x as u64,
            Self::Float(x) => x as i64 as u64,
        };
        match dtype {
            DType::Bool => bytes[0] = u8::from(self.is_true()),
            DType::I8 | DType::U8 => write!(int() as u8),
            DType::I16 | DType::U16 => write!(int() as u16),
            DType::I32 | DType::U32 => write!(int() as u32),
            DType::I64 | DType::U64 => write!(int()),
            DType::F16 => write!(f16::from_f32(single())),
            DType::BF16 => write!(bf16::from_f32(single())),
            DType::F32 => write!(single()),
            DType::F64 => write!(self.to_f64()),
            _ => bytes[0] = tiny::encode(dtype, single().into()),
        }
    }

    /// The number as `dtype` holds it.
    #[inline]
    pub fn cast(self, dtype: DType) -> Self {
        let mut bytes = [0; 8];
        self.write(dtype, &mut bytes[..dtype.size()]);
        Self::read(dtype, &bytes)
    }

    /// The nearest `f64`.
    #[inline]
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Int(x) => x as f64,
            Self::Float(x) => x,
        }
    }

    /// The number truncated to an `i64`, with saturation.
    #[inline]
    pub fn to_i64(self) -> i64 {
        match self {
            Self::Int(x) => x.clamp(i64::MIN.into(), i64::MAX.into()) as i64,
            Self::Float(x) => x as i64,
        }
    }

    /// Whether the number is not zero.
    #[inline]
    pub fn is_true(self) -> bool {
        self != Self::Int(0) && self != Self::Float(0.0)
    }

    /// Whether the number is NaN.
    pub fn is_nan(self) -> bool {
        matches!(self, Self::Float(x) if x.is_nan())
    }

    /// The least and the greatest value of `dtype`; for floats, the infinities.
    pub fn range_of(dtype: DType) -> (Self, Self) {
        let bits = if dtype == DType::Bool { 1 } else { 8 * dtype.size() };
        if dtype.is_float() {
            (Self::Float(f64::NEG_INFINITY), Self::Float(f64::INFINITY))
        } else if dtype.is_signed() {
            (Self::Int(-(1 << (bits - 1))), Self::Int((1 << (bits - 1)) - 1))
        } else {
            (Self::Int(0), Self::Int((1 << bits) - 1))
        }
    }
}

impl From<bool> for Scalar {
    fn from(value: bool) -> Self {
        Self::Int(value.into())
    }
}

impl From<i64> for Scalar {
    fn from(value: i64) -> Self {
        Self::Int(value.into())
    }
}

impl From<f64> for Scalar {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

impl Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Int(x) => write!(f, "{x}"),
            Self::Float(x) => write!(f, "{x:?}"),
        }
    }
}

/// An elementwise function of one operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Unary {
    Neg,
    Abs,
    /// -1, 0 or 1. NaN stays NaN.
    Sign,
    Floor,
    Ceil,
    /// To nearest, ties to even.
    Round,
    Sqrt,
    Exp,
    Expm1,
    Log,
    Log1p,
    Erf,
    Tanh,
    Sigmoid,
    /// `x · sigmoid(x)`
    Silu,
    /// `x · (1 + erf(x/√2)) / 2`
    Gelu,
    /// `x · (1 + tanh(√(2/π) · (x + 0.044715 x³))) / 2`
    GeluTanh,
    /// The derivative of [`Gelu`](Self::Gelu).
    GeluSlope,
    Sin,
    Cos,
    Tan,
    Asin,
    Acos,
    Atan,
    Sinh,
    Cosh,
    Asinh,
    Acosh,
    Atanh,
}

impl Unary {
    /// The factor of `x³` in [`GeluTanh`](Self::GeluTanh).
    pub const GELU_CUBIC: f64 = 0.044715;
    /// `√(2/π)`
    pub const GELU_SLOPE: f64 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

    /// Whether the function is defined on `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        dtype.is_float() || (dtype.is_int() && matches!(self, Self::Neg | Self::Abs | Self::Sign))
    }

    /// The result, before it is rounded or wrapped to the operand's type.
    #[inline]
    pub fn apply(self, x: Scalar) -> Scalar {
        match (self, x) {
            (Self::Neg, Scalar::Int(x)) => Scalar::Int(-x),
            (Self::Abs, Scalar::Int(x)) => Scalar::Int(x.abs()),
            (Self::Sign, Scalar::Int(x)) => Scalar::Int(x.signum()),
            _ => Scalar::Float(self.apply_float(x.to_f64())),
        }
    }

    /// The function on floats.
    #[inline]
    pub fn apply_float(self, x: f64) -> f64 {
        let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
        match self {
            Self::Neg => -x,
            Self::Abs => x.abs(),
            Self::Sign if x == 0.0 => 0.0,
            Self::Sign => x.signum(),
            Self::Floor => x.floor(),
            Self::Ceil => x.ceil(),
            Self::Round => x.round_ties_even(),
            Self::Sqrt => x.sqrt(),
            Self::Exp => x.exp(),
            Self::Expm1 => x.exp_m1(),
            Self::Log => x.ln(),
            Self::Log1p => x.ln_1p(),
            Self::Erf => libm::erf(x),
            Self::Tanh => x.tanh(),
            Self::Sigmoid => sigmoid(x),
            Self::Silu => x * sigmoid(x),
            Self::Gelu => 0.5 * x * libm::erfc(-x * FRAC_1_SQRT_2),
            Self::GeluTanh => {
                x * sigmoid(2.0 * Self::GELU_SLOPE * (x + Self::GELU_CUBIC * x * x * x))
            }
            Self::GeluSlope => {
                let finite = x.clamp(f64::MIN, f64::MAX);
                let twice = finite * Self::GELU_SLOPE * (-0.5 * x * x).exp();
                0.5 * (libm::erfc(-x * FRAC_1_SQRT_2) + twice)
            }
            Self::Sin => x.sin(),
            Self::Cos => x.cos(),
            Self::Tan => x.tan(),
            Self::Asin => x.asin(),
            Self::Acos => x.acos(),
            Self::Atan => x.atan(),
            Self::Sinh => x.sinh(),
            Self::Cosh => x.cosh(),
            Self::Asinh => libm::asinh(x),
            Self::Acosh => libm::acosh(x),
            Self::Atanh => libm::atanh(x),
        }
    }
}

/// An elementwise function of two operands of one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    /// Integers truncate towards zero.
    Div,
    /// The remainder, with the sign of the dividend.
    Rem,
    Pow,
    /// NaN if either operand is.
    Max,
    /// NaN if either operand is.
    Min,
    Atan2,
    And,
    Or,
    Xor,
    /// A shift by the width or more, or by a negative amount, shifts everything out.
    ShiftLeft,
    /// Arithmetic on signed types, logical on unsigned ones.
    ShiftRight,
}

impl Binary {
    /// Whether the function is defined on `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            _ if dtype.is_tiny() => false,
            Self::Add | Self::Sub | Self::Mul | Self::Div | Self::Rem | Self::Pow => {
                dtype != DType::Bool
            }
            Self::Max | Self::Min => true,
            Self::Atan2 => dtype.is_float(),
            Self::And | Self::Or | Self::Xor => !dtype.is_float(),
            Self::ShiftLeft | Self::ShiftRight => dtype.is_int(),
        }
    }

    /// The result of reducing no elements, for the four functions that reductions take.
    pub fn identity(self, dtype: DType) -> Option<Scalar> {
        match self {
            Self::Add => Some(Scalar::Int(0).cast(dtype)),
            Self::Mul => Some(Scalar::Int(1).cast(dtype)),
            Self::Max => Some(Scalar::range_of(dtype).0),
            Self::Min => Some(Scalar::range_of(dtype).1),
            _ => None,
        }
    }

    /// The result before it is rounded or wrapped, or `None` for an integer division by zero.
    #[inline]
    pub fn apply(self, a: Scalar, b: Scalar) -> Option<Scalar> {
        match (a, b) {
            (Scalar::Int(a), Scalar::Int(b)) => self.apply_int(a, b).map(Scalar::Int),
            _ => Some(Scalar::Float(self.apply_float(a.to_f64(), b.to_f64()))),
        }
    }

    /// The function on floats; NaN where it is not defined on them.
    #[inline]
    pub fn apply_float(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Add => a + b,
            Self::Sub => a - b,
            Self::Mul => a * b,
            Self::Div => a / b,
            Self::Rem => a % b,
            Self::Pow => a.powf(b),
            Self::Max | Self::Min if a.is_nan() || b.is_nan() => f64::NAN,
            Self::Max => a.max(b),
            Self::Min => a.min(b),
            Self::Atan2 => a.atan2(b),
            Self::And | Self::Or | Self::Xor | Self::ShiftLeft | Self::ShiftRight => f64::NAN,
        }
    }

    /// The function on integers, exact in the low 64 bits; `None` where it has no value.
    #[inline]
    pub fn apply_int(self, a: i128, b: i128) -> Option<i128> {
        let shift = || if (0..64).contains(&b) { b as u32 } else { 64 };
        Some(match self {
            Self::Add => a.wrapping_add(b),
            Self::Sub => a.wrapping_sub(b),
            Self::Mul => a.wrapping_mul(b),
            Self::Div => a.checked_div(b)?,
            Self::Rem => a.checked_rem(b)?,
            Self::Pow if b < 0 => 1i128.checked_div(a)?.pow(2 - (b & 1) as u32),
            Self::Pow => wrapping_pow(a, b as u64),
            Self::Max => a.max(b),
            Self::Min => a.min(b),
            Self::Atan2 => return None,
            Self::And => a & b,
            Self::Or => a | b,
            Self::Xor => a ^ b,
            Self::ShiftLeft => a << shift(),
            Self::ShiftRight => a >> shift(),
        })
    }
}

fn wrapping_pow(base: i128, exponent: u64) -> i128 {
    let (high, low) = ((exponent >> 32) as u32, exponent as u32);
    let high_power = base.wrapping_pow(high).wrapping_pow(1 << 16).wrapping_pow(1 << 16);
    high_power.wrapping_mul(base.wrapping_pow(low))
}

/// A comparison. Only `NotEqual` holds for NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Compare {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
}

impl Compare {
    /// Whether the comparison holds.
    #[inline(always)]
    pub fn apply<T: PartialOrd>(self, a: T, b: T) -> bool {
        match self {
            Self::Equal => a == b,
            Self::NotEqual => a != b,
            Self::Less => a < b,
            Self::LessOrEqual => a <= b,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conversions_truncate_wrap_and_round() {
        assert_eq!(Scalar::Float(-2.9).cast(DType::I32), Scalar::Int(-2));
        assert_eq!(Scalar::Float(f64::NAN).cast(DType::I64), Scalar::Int(0));
        assert_eq!(Scalar::Int(300).cast(DType::U8), Scalar::Int(44));
        assert_eq!(Scalar::Int(256).cast(DType::Bool), Scalar::Int(1));
        assert_eq!(Scalar::Float(2049.0).cast(DType::F16), Scalar::Float(2048.0));
        assert_eq!(Scalar::Float(1e5).cast(DType::F16), Scalar::Float(f64::INFINITY));
    }

    #[test]
    fn integer_corners() {
        assert_eq!(Binary::Div.apply_int(-7, 2), Some(-3));
        assert_eq!(Binary::Rem.apply_int(7, 0), None);
        assert_eq!(Binary::Pow.apply_int(-3, 3), Some(-27));
        assert_eq!(Binary::Pow.apply_int(-1, -3), Some(-1));
        assert_eq!(Binary::Pow.apply_int(2, -1), Some(0));
        assert_eq!(Binary::ShiftRight.apply_int(-8, 200), Some(-1));
    }
}
