//! The IPU's 8-bit floats. They are stored as `uint8`, and are ONNX's formats without infinity.

use tremula_ir::{DType, Expr, Result, tiny};

/// A format of 8-bit floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fp8 {
    /// 4 bits of exponent and 3 of mantissa, up to 240.
    E4M3,
    /// 5 bits of exponent and 2 of mantissa, up to 57344.
    E5M2,
}

impl Fp8 {
    /// The name of the `popxl` dtype.
    pub fn name(self) -> &'static str {
        match self {
            Self::E4M3 => "float8_143",
            Self::E5M2 => "float8_152",
        }
    }

    /// The format with that name.
    pub fn from_name(name: &str) -> Option<Self> {
        [Self::E4M3, Self::E5M2].into_iter().find(|format| format.name() == name)
    }

    fn dtype(self) -> DType {
        match self {
            Self::E4M3 => DType::F8E4M3FNUZ,
            Self::E5M2 => DType::F8E5M2FNUZ,
        }
    }

    /// The number that `code` stands for.
    pub fn decode(self, code: u8) -> f64 {
        tiny::decode(self.dtype(), code).to_f64()
    }

    /// The code of the nearest number, or of the even one of two. What is too large becomes NaN,
    /// or else the largest number.
    pub fn encode(self, x: f64, nan_on_overflow: bool) -> u8 {
        let (least, greatest) = tiny::finite_range(self.dtype());
        tiny::encode(self.dtype(), if nan_on_overflow { x } else { x.clamp(least, greatest) })
    }

    /// [`decode`](Self::decode) of each element, as float32.
    pub(super) fn decoded(self, codes: Expr<'_>) -> Result<Expr<'_>> {
        codes.bit_cast(self.dtype())?.cast(DType::F32)
    }

    /// [`encode`](Self::encode) of each float32 element, saturating.
    pub(super) fn encoded(self, x: Expr<'_>) -> Result<Expr<'_>> {
        let (least, greatest) = tiny::finite_range(self.dtype());
        x.max(least)?.min(greatest)?.cast(self.dtype())?.bit_cast(DType::U8)
    }
}

/// Exactly 2 to the power of each int32 element, which is clamped to float32's normal range.
pub(super) fn power_of_two(exponent: Expr<'_>) -> Result<Expr<'_>> {
    let table: Vec<f32> = (-126..128).map(|exponent| 2f32.powi(exponent)).collect();
    exponent.builder().vector(&table)?.gather(0, (exponent.max(-126)?.min(127)? + 126)?)
}
