//! Conversions between element types.

use tremula_ir::{Binary, DType, Expr, Result, Unary, ensure, tiny};

use super::{Operator, op};
use crate::node::{Node, required};

pub(super) const OPERATORS: &[Operator] = &[
    op("Cast", 1, 1, |node| converted(node, node.input(0)?, required(node.dtype("to")?, "to")?))
        .with("to:type saturate round_mode=up|down|nearest"),
    op("CastLike", 15, 2, |node| converted(node, node.input(0)?, node.input_type(1)?.dtype))
        .with("saturate round_mode=up|down|nearest"),
    op("BitCast", 26, 1, bit_cast).with("to:type"),
];

/// Whether `dtype` is an integer type, tiny or not.
pub(super) fn holds_integers(dtype: DType) -> bool {
    dtype.is_int() || matches!(dtype, DType::I4 | DType::U4 | DType::I2 | DType::U2)
}

/// `x` as `to`, with the saturation and the rounding that the node asks for in 8-bit floats.
pub(super) fn converted<'p>(node: Node<'p>, x: Expr<'p>, to: DType) -> Result<Expr<'p>> {
    if !to.is_tiny() || x.dtype() == to {
        return x.cast(to);
    }
    if holds_integers(to) {
        return tiny_integers(x, to);
    }
    let (x, saturates) = (x.cast(DType::F32)?, node.int_or("saturate", 1)? != 0);
    if to == DType::F8E8M0 {
        return power_of_two(x, node.text_or("round_mode", "up")?, saturates);
    }
    let (least, greatest) = tiny::finite_range(to);
    if saturates { x.max(least)?.min(greatest)?.cast(to) } else { x.cast(to) }
}

/// Integers wrap. A float beyond the range has no defined result, and is zero as in ONNX's reference.
fn tiny_integers(x: Expr<'_>, to: DType) -> Result<Expr<'_>> {
    if holds_integers(x.dtype()) || x.dtype() == DType::Bool {
        // Tiny types are reached through float32, which would round a large integer.
        return if x.dtype().is_int() { x.cast(DType::U8)?.cast(to) } else { x.cast(to) };
    }
    let (x, (least, greatest)) = (x.cast(DType::F32)?, tiny::finite_range(to));
    let fits = x.greater(least - 1.0)?.binary(Binary::And, x.less(greatest + 1.0))?;
    x.where_else(fits, 0)?.cast(to)
}

/// Float32 rounded to a power of two, by letting its mantissa carry into its exponent.
fn power_of_two<'p>(x: Expr<'p>, mode: &str, saturates: bool) -> Result<Expr<'p>> {
    const MANTISSA: i64 = 1 << 23;
    const NAN: i64 = 0xFF;
    let (least, greatest) = tiny::finite_range(DType::F8E8M0);
    let size = x.unary(Unary::Abs)?;
    let within = size.max(least)?.min(greatest)?;
    let carry = match mode {
        "up" => MANTISSA - 1,
        "nearest" => MANTISSA / 2,
        _ => 0,
    };
    // The least power is subnormal, so the smallest numbers are doubled and counted one lower.
    let is_small = within.less(2.0 * least)?;
    let bits = (within * 2.0)?.where_else(is_small, within)?.bit_cast(DType::I32)?;
    let code = ((bits + carry)?.binary(Binary::ShiftRight, 23)? - is_small.cast(DType::I32))?;
    let is_number = if saturates { size.equal(size)? } else { size.equal(within)? };
    code.where_else(is_number, NAN)?.cast(DType::U8)?.bit_cast(DType::F8E8M0)
}

fn bit_cast(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, to) = (node.input(0)?, required(node.dtype("to")?, "to")?);
    ensure!(x.dtype().bits() == to.bits(), "{} and {to} differ in their number of bits", x.ty());
    if to == DType::Bool { x.bit_cast(DType::U8)?.cast(to) } else { x.bit_cast(to) }
}
