//! Linear quantisation.

use tremula_ir::{DType, Expr, Result, Span, Unary, ensure, tiny};

use super::cast::{converted, holds_integers};
use super::util::{aligned_at, plus, repeated, saturated, to_size};
use super::{Operator, general, op, outputs};
use crate::node::Node;

pub(super) const OPERATORS: &[Operator] = &[
    op("QuantizeLinear", 10, 3, quantize)
        .with("axis block_size output_dtype:type precision:type saturate"),
    op("DequantizeLinear", 10, 3, dequantize).with("axis block_size output_dtype:type"),
    general("DynamicQuantizeLinear", 11, 1, |node| outputs(node.input(0)?.quantise()?)),
];

/// A scale or a zero point for the whole of `x`, for each slice or for each block, spread over it.
fn spread<'p>(node: Node<'p>, parameter: Expr<'p>, x: Expr<'p>) -> Result<Expr<'p>> {
    if parameter.count() == 1 {
        return parameter.reshape(&[]);
    }
    let (axis, block) = (node.axis(1, x.rank())?, to_size(node.int_or("block_size", 0)?)?);
    if block == 0 {
        return aligned_at(parameter.reshape(&[x.shape()[axis]])?, axis, x.rank());
    }
    let mut blocks = x.shape();
    blocks[axis] = blocks[axis].div_ceil(block);
    ensure!(
        parameter.shape() == blocks,
        "{} does not fit blocks of {block} in {}",
        parameter.ty(),
        x.ty()
    );
    repeated(parameter, axis, block)?.narrow(axis, Span::new(0, x.shape()[axis]))
}

/// The number of steps `ratio`, rounded and moved by `zero`, in the range of `dtype`.
pub(super) fn quantized<'p>(
    node: Node<'p>,
    ratio: Expr<'p>,
    zero: Option<Expr<'p>>,
    dtype: DType,
) -> Result<Expr<'p>> {
    let fits = dtype.is_tiny() || (dtype.is_int() && dtype.size() <= 2);
    ensure!(fits, "cannot quantise to {dtype}");
    let ratio = ratio.widen()?;
    let zero = zero.map(|zero| zero.cast(ratio.dtype())).transpose()?;
    if !holds_integers(dtype) {
        return converted(node, plus(ratio, zero)?, dtype);
    }
    let steps = plus(ratio.unary(Unary::Round)?, zero)?;
    if !dtype.is_tiny() {
        return saturated(steps, dtype);
    }
    let (least, greatest) = tiny::finite_range(dtype);
    steps.max(least)?.min(greatest)?.cast(dtype)
}

/// `(x - zero) · scale`, in the type that `scale` is computed in. The two must broadcast over `x`.
pub(super) fn dequantized<'p>(
    x: Expr<'p>,
    scale: Expr<'p>,
    zero: Option<Expr<'p>>,
) -> Result<Expr<'p>> {
    let scale = if scale.dtype().is_tiny() { scale.cast(DType::F32)? } else { scale.widen()? };
    ensure!(scale.dtype().is_float(), "a scale cannot be {}", scale.ty());
    let steps = x.cast(scale.dtype())?;
    zero.map_or(Ok(steps), |zero| steps - zero.cast(scale.dtype()))? * scale
}

pub(super) fn quantize(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, scale, zero) = (node.input(0)?, node.input(1)?, node.optional(2)?);
    let dtype = zero.map(Expr::dtype).or(node.dtype("output_dtype")?).unwrap_or(DType::U8);
    let precision = node.dtype("precision")?.unwrap_or(match scale.dtype() {
        dtype if dtype.is_float() => dtype,
        dtype if dtype.is_tiny() => DType::F32,
        _ => DType::F64,
    });
    let ratio = (x.cast(precision)? / spread(node, scale.cast(precision)?, x))?;
    quantized(node, ratio, zero.map(|zero| spread(node, zero, x)).transpose()?, dtype)
}

pub(super) fn dequantize(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, scale) = (node.input(0)?, node.input(1)?);
    let zero = node.optional(2)?.map(|zero| spread(node, zero, x)).transpose()?;
    let dtype = node.dtype("output_dtype")?.unwrap_or(scale.dtype());
    ensure!(dtype.is_float(), "cannot dequantise to {dtype}");
    dequantized(x, spread(node, scale, x)?, zero)?.cast(dtype)
}
