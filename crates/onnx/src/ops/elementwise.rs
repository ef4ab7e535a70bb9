//! Arithmetic, comparisons, logic and conversions.

use tremula_ir::{Binary, Compare, DType, Expr, Result, Unary, ensure};

use super::roots::{radicand, takes_root};
use super::util::{aligned_at, choose};
use super::{Operator, VARIADIC, op};
use crate::node::Node;

/// Before opset 7, broadcasting was asked for by attributes.
const LEGACY: &str = "axis broadcast";

macro_rules! unary {
    ($name:ident, $first_opset:literal) => {
        op(stringify!($name), $first_opset, 1, |node| node.input(0)?.unary(Unary::$name))
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    unary!(Abs, 1),
    unary!(Acos, 7),
    unary!(Acosh, 9),
    unary!(Asin, 7),
    unary!(Asinh, 9),
    unary!(Atan, 7),
    unary!(Atanh, 9),
    unary!(Ceil, 1),
    unary!(Cos, 7),
    unary!(Cosh, 9),
    unary!(Erf, 9),
    unary!(Exp, 1),
    unary!(Expm1, 29),
    unary!(Floor, 1),
    unary!(Log, 1),
    unary!(Log1p, 29),
    unary!(Neg, 1),
    unary!(Round, 11),
    unary!(Sigmoid, 1),
    unary!(Sign, 9),
    unary!(Sin, 7),
    unary!(Sinh, 9),
    op("Sqrt", 1, 1, |node| radicand(node.input(0)?)?.unary(Unary::Sqrt)),
    unary!(Tan, 7),
    unary!(Tanh, 1),
    op("Reciprocal", 1, 1, |node| 1.0 / node.input(0)?),
    op("IsNaN", 9, 1, |node| node.input(0)?.is_nan()),
    op("IsInf", 10, 1, is_inf).with("detect_negative detect_positive"),
    op("Add", 1, 2, |node| binary(node, Binary::Add)).with(LEGACY),
    op("Sub", 1, 2, |node| binary(node, Binary::Sub)).with(LEGACY),
    op("Mul", 1, 2, |node| binary(node, Binary::Mul)).with(LEGACY),
    op("Div", 1, 2, |node| binary(node, Binary::Div)).with(LEGACY),
    op("Pow", 1, 2, pow).with(LEGACY),
    op("Mod", 10, 2, modulo).with("fmod=0|1"),
    op("Max", 1, VARIADIC, |node| fold(node, Binary::Max)),
    op("Min", 1, VARIADIC, |node| fold(node, Binary::Min)),
    op("Sum", 1, VARIADIC, |node| fold(node, Binary::Add)).widened(),
    op("Mean", 1, VARIADIC, |node| fold(node, Binary::Add)? / node.inputs()?.len() as f64)
        .widened(),
    op("Clip", 1, 3, clip).with("min max"),
    op("Equal", 1, 2, |node| operands(node).and_then(|(a, b)| a.equal(b))).with(LEGACY),
    op("Less", 1, 2, |node| operands(node).and_then(|(a, b)| a.less(b))).with(LEGACY),
    op("Greater", 1, 2, |node| operands(node).and_then(|(a, b)| a.greater(b))).with(LEGACY),
    op("LessOrEqual", 12, 2, |node| node.input(0)?.compare(Compare::LessOrEqual, node.input(1))),
    op("GreaterOrEqual", 12, 2, |node| node.input(1)?.compare(Compare::LessOrEqual, node.input(0))),
    op("Where", 9, 3, |node| node.input(1)?.where_else(node.input(0)?, node.input(2))),
    op("Not", 1, 1, |node| node.input(0)?.complement()),
    op("And", 1, 2, |node| binary(node, Binary::And)).with(LEGACY),
    op("Or", 1, 2, |node| binary(node, Binary::Or)).with(LEGACY),
    op("Xor", 1, 2, |node| binary(node, Binary::Xor)).with(LEGACY),
    op("BitwiseNot", 18, 1, |node| node.input(0)?.complement()),
    op("BitwiseAnd", 18, 2, |node| binary(node, Binary::And)),
    op("BitwiseOr", 18, 2, |node| binary(node, Binary::Or)),
    op("BitwiseXor", 18, 2, |node| binary(node, Binary::Xor)),
    op("BitShift", 11, 2, bit_shift).with("direction=LEFT|RIGHT"),
];

fn operands(node: Node<'_>) -> Result<(Expr<'_>, Expr<'_>)> {
    let (a, b) = (node.input(0)?, node.input(1)?);
    if node.flag("broadcast")? && node.int("axis")?.is_some() && b.count() != 1 {
        return Ok((a, aligned_at(b, node.axis(0, a.rank())?, a.rank())?));
    }
    Ok((a, b))
}

pub(super) fn binary(node: Node<'_>, op: Binary) -> Result<Expr<'_>> {
    let (a, b) = operands(node)?;
    a.binary(op, b)
}

fn fold(node: Node<'_>, op: Binary) -> Result<Expr<'_>> {
    let inputs = node.inputs()?;
    inputs[1..].iter().try_fold(inputs[0], |total, &input| total.binary(op, input))
}

fn is_inf(node: Node<'_>) -> Result<Expr<'_>> {
    let x = node.input(0)?;
    match (node.int_or("detect_negative", 1)? != 0, node.int_or("detect_positive", 1)? != 0) {
        (true, true) => x.unary(Unary::Abs)?.equal(f64::INFINITY),
        (true, false) => x.equal(f64::NEG_INFINITY),
        (false, true) => x.equal(f64::INFINITY),
        (false, false) => node.builder().full(&x.ty().with_dtype(DType::Bool), false),
    }
}

/// The exponent may be of another type than the base, whose type the result has.
fn pow(node: Node<'_>) -> Result<Expr<'_>> {
    let (base, exponent) = operands(node)?;
    let base = if takes_root(exponent) { radicand(base)? } else { base };
    let common = match (base.dtype(), exponent.dtype()) {
        (base, exponent) if base == exponent => base,
        (base, _) if base.is_float() => base.computed_as(),
        (_, exponent) if exponent.is_float() => DType::F64,
        _ => DType::I64,
    };
    base.cast(common)?.binary(Binary::Pow, exponent.cast(common))?.cast(base.dtype())
}

fn modulo(node: Node<'_>) -> Result<Expr<'_>> {
    let (a, b) = operands(node)?;
    if node.flag("fmod")? { a.binary(Binary::Rem, b) } else { floored_remainder(a, b) }
}

/// The remainder with the sign of the divisor.
pub fn floored_remainder<'p>(a: Expr<'p>, b: Expr<'p>) -> Result<Expr<'p>> {
    let remainder = a.binary(Binary::Rem, b)?;
    if !a.dtype().is_signed() {
        return Ok(remainder);
    }
    let is_negative = b.less(0)?;
    let signs_agree = remainder.less(0)?.equal(is_negative)?;
    let zero = choose(is_negative, -0.0, 0.0, a)?;
    zero.where_else(remainder.equal(0)?, remainder.where_else(signs_agree, remainder + b))
}

fn clip(node: Node<'_>) -> Result<Expr<'_>> {
    let mut x = node.input(0)?;
    for (index, name, op, default) in
        [(1, "min", Binary::Max, f32::MIN), (2, "max", Binary::Min, f32::MAX)]
    {
        if let Some(bound) = node.optional_scalar(index)? {
            x = x.binary(op, bound)?;
        }
        if (6..11).contains(&node.opset()) || node.float(name)?.is_some() {
            x = x.binary(op, node.float_or(name, default)?)?;
        }
    }
    Ok(x)
}

fn bit_shift(node: Node<'_>) -> Result<Expr<'_>> {
    let direction = node.text_or("direction", "")?;
    ensure!(!direction.is_empty(), "\"direction\" is missing");
    binary(node, if direction == "LEFT" { Binary::ShiftLeft } else { Binary::ShiftRight })
}
