//! Weights in the block formats of GGUF files. Those that need a large codebook are refused.

use tremula_ir::{Binary, DType, Error, Expr, Result, Span, Type, ensure};

use super::bits::{fields, from_digits, looked_up};
use super::util::{choose, product, repeated, to_shape};
use super::{Operator, op};
use crate::node::{Node, required};

pub(super) const OPERATORS: &[Operator] = &[op("DequantizePacked", 29, 1, dequantize).with(
    "output_dtype=1|10|11|16 shape format=gguf:q4_0|gguf:q4_1|gguf:q5_0|gguf:q5_1|gguf:q8_0|\
     gguf:q8_1|gguf:q2_k|gguf:q3_k|gguf:q4_k|gguf:q5_k|gguf:q6_k|gguf:q8_k|gguf:iq4_nl|\
     gguf:iq4_xs|gguf:tq1_0|gguf:tq2_0|gguf:mxfp4|gguf:nvfp4|gguf:q1_0|gguf:q2_0",
)];

/// Gives the float32 elements of each block.
type Decoder = fn(Blocks<'_>) -> Result<Expr<'_>>;

/// Each format's name, its elements and bytes in a block, and its decoder.
const FORMATS: &[(&str, usize, usize, Decoder)] = &[
    ("q4_0", 32, 18, |b| (b.codes(2..18, 4, 16)? - 8)? * b.half(0)),
    ("q4_1", 32, 20, |b| (b.codes(4..20, 4, 16)? * b.half(0))? + b.half(2)),
    ("q5_0", 32, 22, |b| (b.five_bit_codes(2)? - 16)? * b.half(0)),
    ("q5_1", 32, 24, |b| (b.five_bit_codes(4)? * b.half(0))? + b.half(2)),
    ("q8_0", 32, 34, |b| b.signed(2..34)? * b.half(0)),
    ("q8_1", 32, 36, |b| b.signed(4..36)? * b.half(0)),
    ("q2_k", 256, 84, q2_k),
    ("q3_k", 256, 110, q3_k),
    ("q4_k", 256, 144, |b| b.in_eight_ranges(b.codes(16..144, 4, 32)?)),
    ("q5_k", 256, 176, |b| {
        b.in_eight_ranges((b.codes(48..176, 4, 32)? + b.codes(16..48, 1, 32)? * 16)?)
    }),
    ("q6_k", 256, 210, q6_k),
    ("q8_k", 256, 292, |b| b.signed(4..260)? * b.float(0..4, 23)),
    ("iq4_nl", 32, 18, |b| looked_up(b.codes(2..18, 4, 16)?, &NONLINEAR)? * b.half(0)),
    ("iq4_xs", 256, 136, iq4_xs),
    ("tq1_0", 256, 54, tq1_0),
    ("tq2_0", 256, 66, |b| (b.codes(0..64, 2, 32)? - 1)? * b.half(64)),
    ("mxfp4", 32, 17, |b| {
        let scale = power_of_two((b.bytes(0..1)?.cast(DType::F64)? - 128)?)?.cast(DType::F32);
        looked_up(b.codes(1..17, 4, 16)?, &TWICE_FLOAT4)? * scale
    }),
    ("nvfp4", 64, 36, nvfp4),
    ("q1_0", 128, 18, |b| ((b.codes(2..18, 1, 1)? * 2)? - 1)? * b.half(0)),
    ("q2_0", 64, 18, |b| (b.codes(2..18, 2, 1)? - 1)? * b.half(0)),
];

const NONLINEAR: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
const TWICE_FLOAT4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

fn dequantize(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, name) = (node.input(0)?, node.text_or("format", "")?);
    let format = FORMATS.iter().find(|format| name.strip_prefix("gguf:") == Some(format.0));
    let &(_, elements, bytes, decode) = required(format, "format")?;
    let shape = to_shape(required(node.ints("shape")?, "shape")?)?;
    let blocks = Type::new(DType::F32, &shape).checked()?.count() / elements;
    let is_whole = shape.last().is_some_and(|size| size.is_multiple_of(elements));
    ensure!(is_whole, "the rows of {shape:?} are not whole blocks of {elements}");
    let expected = Type::new(DType::U8, &[product([blocks, bytes])]);
    if x.ty() != expected {
        return Err(Error::invalid(format!("{shape:?} in {name} is {expected}, not {}", x.ty())));
    }
    let values = decode(Blocks(x.reshape(&[blocks, bytes])?))?;
    values.reshape(&shape)?.cast(node.dtype("output_dtype")?.unwrap_or(DType::F32))
}

type Offsets = std::ops::Range<usize>;

/// A row of bytes for each block.
#[derive(Clone, Copy)]
struct Blocks<'p>(Expr<'p>);

impl<'p> Blocks<'p> {
    fn bytes(self, at: Offsets) -> Result<Expr<'p>> {
        self.0.narrow(1, Span::new(at.start, at.len()))
    }

    fn signed(self, at: Offsets) -> Result<Expr<'p>> {
        self.bytes(at)?.cast(DType::I8)?.cast(DType::F32)
    }

    /// The [`fields`] of some bytes, as floats.
    fn codes(self, at: Offsets, bits: usize, run: usize) -> Result<Expr<'p>> {
        fields(self.bytes(at)?, [8, bits], run)?.cast(DType::F32)
    }

    /// The fifth bits come first, in four bytes.
    fn five_bit_codes(self, at: usize) -> Result<Expr<'p>> {
        self.codes(at + 4..at + 20, 4, 16)? + self.codes(at..at + 4, 1, 1)? * 16
    }

    fn half(self, at: usize) -> Result<Expr<'p>> {
        self.float(at..at + 2, 10)
    }

    /// The IEEE number in some bytes, which has `fraction_bits` bits after the point.
    fn float(self, at: Offsets, fraction_bits: i64) -> Result<Expr<'p>> {
        let sign_bit = 1i64 << (8 * at.len() - 1);
        let word = from_digits(self.bytes(at.clone())?.cast(DType::I64)?, 256, at.len())?;
        let (bits, exponents) =
            (word.binary(Binary::And, sign_bit - 1)?, sign_bit >> fraction_bits);
        let finite = magnitude(bits, fraction_bits, exponents / 2 - 1)?;
        let infinity = sign_bit - (1 << fraction_bits);
        let special = choose(bits.equal(infinity)?, f64::INFINITY, f64::NAN, finite)?;
        finite.where_else(bits.less(infinity)?, special)?
            * choose(word.less(sign_bit)?, 1.0, -1.0, finite)
    }

    /// Each eighth of the `codes` has a scale and an offset of six bits, in twelve bytes.
    fn in_eight_ranges(self, codes: Expr<'p>) -> Result<Expr<'p>> {
        let low_bits = fields(self.bytes(12..16)?, [8, 4], 4)?;
        let factors = |which: usize| {
            let bytes = self.bytes(4 + 4 * which..8 + 4 * which)?;
            let high_bits = (bytes.binary(Binary::ShiftRight, 6)? * 16)?;
            let later = (high_bits + low_bits.narrow(1, Span::new(4 * which, 4)))?;
            let all = bytes.builder().concat(&[bytes.binary(Binary::And, 63)?, later], 1)?;
            repeated((all.cast(DType::F32)? * self.half(2 * which))?, 1, 32)
        };
        (codes * factors(0))? - factors(1)
    }
}

fn power_of_two(exponent: Expr<'_>) -> Result<Expr<'_>> {
    exponent.builder().scalar(DType::F64, 2)?.binary(Binary::Pow, exponent.cast(DType::F64))
}

/// The finite float whose exponent and fraction are the int64 `bits`, as a float32.
fn magnitude(bits: Expr<'_>, fraction_bits: i64, bias: i64) -> Result<Expr<'_>> {
    let exponent = bits.binary(Binary::ShiftRight, fraction_bits)?.max(1)?;
    let significand = (bits - (exponent - 1)?.binary(Binary::ShiftLeft, fraction_bits))?;
    let unit = power_of_two((exponent - (bias + fraction_bits))?);
    (significand.cast(DType::F64)? * unit)?.cast(DType::F32)
}

fn q2_k(b: Blocks<'_>) -> Result<Expr<'_>> {
    let nibbles = b.codes(0..16, 4, 16)?;
    let factors = |which: usize| {
        repeated((nibbles.narrow(1, Span::new(16 * which, 16))? * b.half(80 + 2 * which))?, 1, 16)
    };
    (b.codes(16..80, 2, 32)? * factors(0))? - factors(1)
}

fn q3_k(b: Blocks<'_>) -> Result<Expr<'_>> {
    let codes = ((b.codes(32..96, 2, 32)? + b.codes(0..32, 1, 32)? * 4)? - 4)?;
    let scales = ((b.codes(96..104, 4, 8)? + b.codes(104..108, 2, 4)? * 16)? - 32)?;
    codes * repeated((scales * b.half(108))?, 1, 16)
}

fn q6_k(b: Blocks<'_>) -> Result<Expr<'_>> {
    let codes = ((b.codes(0..128, 4, 64)? + b.codes(128..192, 2, 32)? * 16)? - 32)?;
    codes * repeated((b.signed(192..208)? * b.half(208))?, 1, 16)
}

fn iq4_xs(b: Blocks<'_>) -> Result<Expr<'_>> {
    let scales = ((b.codes(4..8, 4, 1)? + b.codes(2..4, 2, 1)? * 16)? - 32)?;
    looked_up(b.codes(8..136, 4, 16)?, &NONLINEAR)? * repeated((scales * b.half(0))?, 1, 32)
}

/// A byte is a fraction of 256, whose first digits in base 3 are the codes.
fn tq1_0(b: Blocks<'_>) -> Result<Expr<'_>> {
    let mut digits = Vec::new();
    for (at, count) in [(0..32, 5), (32..48, 5), (48..52, 4)] {
        let mut fraction = b.bytes(at)?.cast(DType::I32)?;
        for _ in 0..count {
            let tripled = (fraction * 3)?;
            digits.push(tripled.binary(Binary::ShiftRight, 8)?);
            fraction = tripled.binary(Binary::And, 255)?;
        }
    }
    (b.0.builder().concat(&digits, 1)?.cast(DType::F32)? - 1)? * b.half(52)
}

/// Each quarter has an unsigned 8-bit float for its scale, with 127 standing for zero.
fn nvfp4(b: Blocks<'_>) -> Result<Expr<'_>> {
    let bits = b.bytes(0..4)?.cast(DType::I64)?;
    let scales = magnitude(bits.binary(Binary::And, 127)?, 3, 8)?.zero_where(bits.equal(127)?)?;
    let values = looked_up(b.codes(4..36, 4, 8)?, &TWICE_FLOAT4)?;
    values * repeated(scales, 1, 16)
}
