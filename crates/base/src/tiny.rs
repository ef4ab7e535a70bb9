//! The [tiny](DType::is_tiny) types: the number that each code stands for, and the reverse.

use crate::{DType, Scalar};

/// Which codes of a float format are not numbers.
#[derive(Clone, Copy, PartialEq)]
enum Special {
    None,
    /// The greatest magnitude is NaN.
    Nan,
    /// What would be negative zero is NaN.
    UnsignedZero,
    /// The greatest exponent holds infinity and NaN.
    Ieee,
}

/// A sign, an exponent with subnormal numbers below it, and a mantissa.
#[derive(Clone, Copy)]
struct Format {
    sign: u8,
    mantissa_bits: i32,
    /// The exponent of the least normal number.
    least: i32,
    special: Special,
}

impl Format {
    fn of(dtype: DType) -> Option<Self> {
        let (mantissa_bits, least, special) = match dtype {
            DType::F8E4M3FN => (3, -6, Special::Nan),
            DType::F8E4M3FNUZ => (3, -7, Special::UnsignedZero),
            DType::F8E5M2 => (2, -14, Special::Ieee),
            DType::F8E5M2FNUZ => (2, -15, Special::UnsignedZero),
            DType::F6E2M3 => (3, 0, Special::None),
            DType::F6E3M2 => (2, -2, Special::None),
            DType::F4E2M1 => (1, 0, Special::None),
            _ => return None,
        };
        Some(Self { sign: 1 << (dtype.bits() - 1), mantissa_bits, least, special })
    }

    /// The code of the largest finite number.
    fn largest(self) -> u8 {
        match self.special {
            Special::None | Special::UnsignedZero => self.sign - 1,
            Special::Nan => self.sign - 2,
            Special::Ieee => self.sign - 1 - (1 << self.mantissa_bits),
        }
    }

    fn decode(self, code: u8) -> f64 {
        let (magnitude, bits) = (code & (self.sign - 1), self.mantissa_bits);
        let binade = ((i32::from(magnitude) >> bits) - 1).max(0);
        let steps = i32::from(magnitude) - (binade << bits);
        let value = match self.special {
            Special::UnsignedZero if code == self.sign => return f64::NAN,
            Special::Ieee if magnitude == self.largest() + 1 => f64::INFINITY,
            _ if magnitude > self.largest() => f64::NAN,
            _ => f64::from(steps) * power_of_two(self.least + binade - bits),
        };
        if code & self.sign == 0 { value } else { -value }
    }

    fn encode(self, x: f64) -> u8 {
        let (size, bits) = (x.abs(), self.mantissa_bits);
        let exponent = ((size.to_bits() >> 52) as i32 - 1023).clamp(self.least, 64);
        let steps = (size * power_of_two(bits - exponent)).round_ties_even();
        let code = f64::from((exponent - self.least) << bits) + steps;
        let magnitude = match self.special {
            _ if code <= self.largest().into() => code as u8,
            Special::None if x.is_nan() => return self.sign,
            Special::None => self.largest(),
            Special::UnsignedZero => return self.sign,
            Special::Ieee if x.is_nan() => self.sign - 2,
            Special::Nan | Special::Ieee => self.largest() + 1,
        };
        let has_sign = magnitude > 0 || self.special != Special::UnsignedZero;
        if x.is_sign_negative() && has_sign { magnitude | self.sign } else { magnitude }
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// The number that the low bits of `code` stand for.
pub fn decode(dtype: DType, code: u8) -> Scalar {
    let spare = 8 - dtype.bits();
    match (dtype, Format::of(dtype)) {
        (_, Some(format)) => Scalar::Float(format.decode(code & (u8::MAX >> spare))),
        (DType::F8E8M0, _) if code == u8::MAX => Scalar::Float(f64::NAN),
        (DType::F8E8M0, _) => Scalar::Float(power_of_two(i32::from(code) - 127)),
        _ if dtype.is_signed() => Scalar::Int(((code << spare) as i8 >> spare).into()),
        _ => Scalar::Int((code & (u8::MAX >> spare)).into()),
    }
}

/// The code for `x`. Integers truncate and wrap.
///
/// Floats round to nearest, ties to even. What is too large becomes infinity, or NaN in a format
/// without infinity, or the largest number in one without either, where NaN becomes negative zero.
/// Powers of two take the exponent of `x`.
pub fn encode(dtype: DType, x: f64) -> u8 {
    match (dtype, Format::of(dtype)) {
        (_, Some(format)) => format.encode(x),
        (DType::F8E8M0, _) => ((x as f32).to_bits() >> 23) as u8,
        _ => x as i64 as u8 & (u8::MAX >> (8 - dtype.bits())),
    }
}

/// The least and the greatest finite number.
pub fn finite_range(dtype: DType) -> (f64, f64) {
    let number = |code: u8| decode(dtype, code).to_f64();
    let top_bit = 1 << (dtype.bits() - 1);
    match (dtype, Format::of(dtype)) {
        (_, Some(format)) => (-number(format.largest()), number(format.largest())),
        (DType::F8E8M0, _) => (number(0), number(u8::MAX - 1)),
        _ if dtype.is_signed() => (number(top_bit), number(top_bit - 1)),
        _ => (0.0, number(u8::MAX)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_number_has_its_own_code() {
        for &dtype in DType::TINY {
            for code in 0..=u8::MAX >> (8 - dtype.bits()) {
                let number = decode(dtype, code).to_f64();
                assert!(number.is_nan() || encode(dtype, number) == code, "{dtype} {code}");
            }
        }
    }

    #[test]
    fn ranges_are_the_published_ones() {
        use DType::*;
        let largest = [F8E4M3FN, F8E4M3FNUZ, F8E5M2, F8E5M2FNUZ, F6E2M3, F6E3M2, F4E2M1, I4, U2]
            .map(|dtype| finite_range(dtype).1);
        assert_eq!(largest, [448.0, 240.0, 57344.0, 57344.0, 7.5, 28.0, 6.0, 7.0, 3.0]);
    }
}
