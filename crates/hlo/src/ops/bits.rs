//! Ops on the bits of numbers. The IR has no reinterpretation, so it is done by arithmetic.

use tremula_ir::{Binary, DType, Expr, Result, ensure};

use super::unsupported;
use crate::frame::Node;

/// The integer type of `size` bytes.
fn integer(size: usize, is_signed: bool) -> DType {
    let fits = |x: &DType| x.is_int() && x.size() == size && x.is_signed() == is_signed;
    DType::ALL.iter().copied().find(fits).expect("every size has its integer types")
}

pub(super) fn shift_right<'p>(x: Expr<'p>, by: Expr<'p>, keeps_sign: bool) -> Result<Expr<'p>> {
    let dtype = integer(x.dtype().size(), keeps_sign);
    x.cast(dtype)?.binary(Binary::ShiftRight, by.cast(dtype)?)?.cast(x.dtype())
}

pub(super) fn bitcast<'p>(node: &Node<'_, 'p>) -> Result<Expr<'p>> {
    let ([x], ty) = (node.arrays()?, node.ty()?);
    let (from, to) = (x.dtype(), ty.dtype);
    if from == to {
        return Ok(x);
    }
    if !from.is_int() || to == DType::Bool {
        return unsupported(format_args!("reading the bits of {from} as {to}"));
    }
    let (x, word) = (x.cast(integer(from.size(), false))?, integer(to.size(), false));
    // The narrower type has one more axis, which runs from the low bits to the high ones.
    let shifts = |wide: DType, narrow: DType| {
        (node.builder().iota(wide.size() / narrow.size())? * (8 * narrow.size() as i64))?.cast(wide)
    };
    let words = if from.size() > to.size() {
        let column = x.reshape(&[&x.shape()[..], &[1]].concat())?;
        column.binary(Binary::ShiftRight, shifts(x.dtype(), word)?)?.cast(word)?
    } else if from.size() < to.size() {
        ensure!(x.rank() > 0, "one {from} has too few bits for a {to}");
        let parts = x.cast(word)?.binary(Binary::ShiftLeft, shifts(word, from)?)?;
        parts.sum(&[x.rank() - 1])?.reshape(&ty.shape)?
    } else {
        x
    };
    if to.is_float() { float_of(words, to) } else { words.cast(to) }
}

/// The IEEE numbers whose bits are the unsigned `words`.
fn float_of(words: Expr<'_>, to: DType) -> Result<Expr<'_>> {
    let exponent_bits = match to {
        DType::F16 => 5,
        DType::F64 => 11,
        _ => 8,
    };
    let (builder, wide) = (words.builder(), to.computed_as());
    let (fraction_bits, top) = (8 * to.size() as i64 - 1 - exponent_bits, (1 << exponent_bits) - 1);
    let exponent = words.binary(Binary::ShiftRight, fraction_bits)?.binary(Binary::And, top)?;
    let fraction = words.binary(Binary::And, (1i64 << fraction_bits) - 1)?;
    let leading = exponent.min(1)?.cast(wide)?;
    let significand = ((fraction.cast(wide)? * 0.5f64.powi(fraction_bits as i32))? + leading)?;
    let power = |field: i64| match field == top {
        true => f64::INFINITY,
        false => 2f64.powi((field.max(1) - top / 2) as i32),
    };
    let powers = builder.vector(&(0..=top).map(power).collect::<Vec<_>>())?.cast(wide)?;
    let size = (significand * powers.gather(0, exponent)?)?;
    let is_nan = exponent.equal(top)?.binary(Binary::And, fraction.greater(0)?)?;
    let sign = words.binary(Binary::ShiftRight, fraction_bits + exponent_bits)?.cast(wide)?;
    builder.scalar(wide, f64::NAN)?.where_else(is_nan, size * (1.0 - (sign * 2.0)?))?.cast(to)
}
