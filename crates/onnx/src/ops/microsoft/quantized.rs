//! Layers on tensors of bytes, as ONNX Runtime's quantiser writes them.

use tremula_ir::{Binary, DType, Expr, Result, Unary, ensure};

use super::attention::{Masks, attend_to_itself};
use super::layers::{embeddings, normalised};
use super::{microsoft, several, with_bias};
use crate::node::{Node, required, resolve_axis};
use crate::ops::activation::{leaky, over_trailing_axes};
use crate::ops::integer::{Quantised, integer_product};
use crate::ops::pool::{average_pool, spatial_axes};
use crate::ops::quantize::{dequantize, dequantized, quantize, quantized};
use crate::ops::util::{dims, plus, require_float, scaled, shape_of_min_rank};
use crate::ops::window::window_attributes;
use crate::ops::{Operator, Outputs, VARIADIC, outputs};

pub(in crate::ops) const OPERATORS: &[Operator] = &[
    microsoft("QuantizeLinear", 3, quantize).with("axis"),
    microsoft("DequantizeLinear", 3, dequantize).with("axis"),
    microsoft("DynamicQuantizeMatMul", 5, dynamic_matmul),
    microsoft("MatMulIntegerToFloat", 7, |node| {
        let y = real_product(operand(node, [0, 2, 4])?, operand(node, [1, 3, 5])?)?;
        with_bias(node, y, 6)?.cast(node.input_type(2)?.dtype)
    }),
    microsoft("QGemm", 9, gemm).with("alpha transA transB"),
    several("QAttention", 9, attention).with(
        "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 scale unidirectional",
    ),
    several("QEmbedLayerNormalization", 18, embed).with("epsilon"),
    microsoft("QLinearAdd", 8, |node| arithmetic(node, Binary::Add)),
    microsoft("QLinearMul", 8, |node| arithmetic(node, Binary::Mul)),
    microsoft("QLinearSigmoid", 5, |node| function(node, |x| x.unary(Unary::Sigmoid))),
    microsoft("QLinearLeakyRelu", 5, |node| {
        function(node, |x| leaky(x, node.float_or("alpha", 0.01)?))
    })
    .with("alpha"),
    microsoft("QLinearSoftmax", 5, softmax).with("axis opset"),
    microsoft("QLinearAveragePool", 5, |node| pool(node, |x| average_pool(node, x)))
        .with(window_attributes!("ceil_mode channels_last count_include_pad")),
    microsoft("QLinearGlobalAveragePool", 5, |node| pool(node, |x| x.mean(&spatial_axes(x)?)))
        .with("channels_last"),
    microsoft("QLinearConcat", VARIADIC, concat).with("axis"),
    microsoft("QLinearWhere", 9, |node| {
        let chosen = real(node, 1)?.where_else(node.input(0)?, real(node, 4))?;
        requantized(node, chosen, 7, node.input_type(1)?.dtype)
    }),
];

/// Bytes with their zero points, and their scale.
type Scaled<'p> = (Quantised<'p>, Expr<'p>);

/// The inputs that hold a tensor, its scale and its zero point.
fn operand(node: Node<'_>, [x, scale, zero]: [usize; 3]) -> Result<Scaled<'_>> {
    Ok(((node.input(x)?, node.optional(zero)?), require_float(node.input(scale)?)?.widen()?))
}

/// The numbers that bytes with one scale and one zero point stand for.
fn numbers(((x, zero), scale): Scaled<'_>) -> Result<Expr<'_>> {
    dequantized(x, scale.reshape(&[])?, zero.map(|zero| zero.reshape(&[])).transpose()?)
}

/// The [`numbers`] of input `first`, whose scale and zero point follow it.
fn real(node: Node<'_>, first: usize) -> Result<Expr<'_>> {
    numbers(operand(node, [first, first + 1, first + 2])?)
}

/// `y` as bytes, by the scale in input `scale` and the zero point after it.
fn requantized<'p>(node: Node<'p>, y: Expr<'p>, scale: usize, dtype: DType) -> Result<Expr<'p>> {
    let steps = (y / node.input(scale)?.reshape(&[])?.widen())?;
    quantized(node, steps, node.optional_scalar(scale + 1)?, dtype)
}

fn single_or_as_given(parameter: Expr<'_>) -> Result<Expr<'_>> {
    if parameter.count() == 1 { parameter.reshape(&[]) } else { Ok(parameter) }
}

/// Int32 `sums` of products, in the unit of the two operands' scales.
fn in_units<'p>(sums: Expr<'p>, left: Expr<'p>, right: Expr<'p>) -> Result<Expr<'p>> {
    let unit = (single_or_as_given(left)? * single_or_as_given(right))?;
    sums.cast(unit.dtype())? * unit.broadcast_to(&sums.shape())
}

fn real_product<'p>(left: Scaled<'p>, right: Scaled<'p>) -> Result<Expr<'p>> {
    in_units(integer_product(left.0, right.0)?, left.1, right.1)
}

fn dynamic_matmul(node: Node<'_>) -> Result<Expr<'_>> {
    let [bytes, scale, zero] = node.input(0)?.quantise()?;
    with_bias(node, real_product(((bytes, Some(zero)), scale), operand(node, [1, 2, 3])?)?, 4)
}

/// The result is in floats unless it has a scale.
fn gemm(node: Node<'_>) -> Result<Expr<'_>> {
    let matrix = |first: usize, flag| -> Result<_> {
        let ((x, zero), scale) = operand(node, [first, first + 1, first + 2])?;
        dims::<2>(x)?;
        let x = if node.flag(flag)? { x.transpose_matrices()? } else { x };
        Ok(((x, zero), scale))
    };
    let (left, right) = (matrix(0, "transA")?, matrix(3, "transB")?);
    let sums = integer_product(left.0, right.0)?;
    let bias = node.optional(6)?.map(|bias| bias.broadcast_to(&sums.shape())).transpose()?;
    let y = in_units(plus(sums, bias)?, scaled(left.1, node.float_or("alpha", 1.0)?)?, right.1)?;
    if node.has_input(7) { requantized(node, y, 7, node.input_type(8)?.dtype) } else { Ok(y) }
}

fn attention(node: Node<'_>) -> Result<Outputs> {
    dims::<2>(node.input(1)?)?;
    let projected = real_product(operand(node, [0, 3, 6])?, operand(node, [1, 4, 7])?)?;
    let (masks, dtype) =
        (Masks { padding: node.optional(5)?, bias: None }, node.input_type(3)?.dtype);
    let [y, present] =
        attend_to_itself(node, with_bias(node, projected, 2)?, node.optional(8)?, masks)?;
    outputs([y.cast(dtype)?, present.cast(dtype)?])
}

/// The tables, the scale and the shift are inputs 2 to 6. Their own scales and zero points follow.
fn embed(node: Node<'_>) -> Result<Outputs> {
    let expanded = |index: usize, bytes| {
        let ((_, zero), scale) = operand(node, [index, index + 6, index + 11])?;
        numbers(((bytes, zero), scale))
    };
    let [sum, counts] = embeddings(node, None, expanded)?;
    let (scale, shift) = (expanded(5, node.input(5)?)?, expanded(6, node.input(6)?)?);
    outputs([normalised(node, sum, scale, Some(shift), true)?, counts])
}

fn arithmetic(node: Node<'_>, op: Binary) -> Result<Expr<'_>> {
    requantized(node, real(node, 0)?.binary(op, real(node, 3))?, 6, node.input_type(0)?.dtype)
}

fn function<'p>(node: Node<'p>, apply: impl Fn(Expr<'p>) -> Result<Expr<'p>>) -> Result<Expr<'p>> {
    requantized(node, apply(real(node, 0)?)?, 3, node.input_type(0)?.dtype)
}

fn softmax(node: Node<'_>) -> Result<Expr<'_>> {
    let is_early = required(node.int("opset")?, "opset")? < 13;
    function(node, |x| {
        let axis = node.axis(-1, x.rank())?;
        if is_early { over_trailing_axes(x, axis, Expr::softmax) } else { x.softmax(axis) }
    })
}

fn pool<'p>(node: Node<'p>, apply: impl Fn(Expr<'p>) -> Result<Expr<'p>>) -> Result<Expr<'p>> {
    function(node, |x| {
        let last = shape_of_min_rank(x, 3)?.len() - 1;
        let channels = if node.flag("channels_last")? { last } else { 1 };
        apply(x.move_axis(channels, 1)?)?.move_axis(1, channels)
    })
}

/// The result's scale and zero point come first.
fn concat(node: Node<'_>) -> Result<Expr<'_>> {
    let count = node.step.inputs.len();
    ensure!(count % 3 == 2 && count > 2, "each part needs a scale and a zero point");
    let parts = (2..count).step_by(3).map(|first| real(node, first)).collect::<Result<Vec<_>>>()?;
    let axis = resolve_axis(required(node.int("axis")?, "axis")?, parts[0].rank())?;
    requantized(node, node.builder().concat(&parts, axis)?, 0, node.input_type(1)?.dtype)
}
