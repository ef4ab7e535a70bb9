//! Activations, normalisations and products, each fused with its neighbours.

use tremula_ir::ops::LayerNorm;
use tremula_ir::{DType, Expr, Real, Result, Span, Unary, ensure};

use super::{microsoft, several, with_bias};
use crate::node::{Node, required};
use crate::ops::activation::{Activation, selu, swish};
use crate::ops::conv::conv;
use crate::ops::indexing::unwrapped;
use crate::ops::matmul::gemm;
use crate::ops::norm::statistics;
use crate::ops::util::{dims, plus, require_float, scaled, shape_of_min_rank};
use crate::ops::window::window_attributes;
use crate::ops::{Operator, Outputs, outputs};

pub(in crate::ops) const OPERATORS: &[Operator] = &[
    microsoft("Gelu", 1, |node| node.input(0)?.unary(Unary::Gelu)),
    microsoft("BiasGelu", 2, |node| with_bias(node, node.input(0)?, 1)?.unary(Unary::Gelu))
        .widened(),
    microsoft("FastGelu", 2, |node| with_bias(node, node.input(0)?, 1)?.unary(Unary::GeluTanh))
        .widened(),
    microsoft("QuickGelu", 1, |node| swish(node.input(0)?, node.float_or("alpha", 1.702)?))
        .with("alpha")
        .widened(),
    microsoft("BiasSplitGelu", 2, bias_split_gelu).widened(),
    microsoft("BiasAdd", 3, |node| with_bias(node, node.input(0)?, 1)? + node.input(2)).widened(),
    several("SkipLayerNormalization", 5, |node| skip_norm(node, true)).with("epsilon"),
    several("SkipSimplifiedLayerNormalization", 4, |node| skip_norm(node, false)).with("epsilon"),
    several("EmbedLayerNormalization", 9, embed).with("epsilon mask_index_type"),
    microsoft("FusedMatMul", 2, fused_matmul)
        .with("alpha transA transB transBatchA transBatchB")
        .widened(),
    microsoft("TransposeMatMul", 2, fused_matmul).with("alpha transA transB").widened(),
    microsoft("GemmFastGelu", 3, |node| {
        with_bias(node, node.input(0)?.matmul(node.input(1)?)?, 2)?.unary(Unary::GeluTanh)
    })
    .widened(),
    microsoft("FusedGemm", 3, fused_gemm)
        .with(
            "activation_alpha activation_beta activation_gamma alpha beta transA transB \
             activation=Relu|Tanh|Sigmoid|LeakyRelu|ThresholdedRelu|ScaledTanh|HardSigmoid|Elu|\
             Selu|Softsign|Softplus",
        )
        .widened(),
    microsoft("FusedConv", 4, fused_conv)
        .with(window_attributes!(
            "activation=Relu|Tanh|Sigmoid|LeakyRelu|HardSigmoid|Clip activation_params group"
        ))
        .widened(),
];

fn bias_split_gelu(node: Node<'_>) -> Result<Expr<'_>> {
    let x = with_bias(node, node.input(0)?, 1)?;
    let [_, _, width] = dims(x)?;
    ensure!(width.is_multiple_of(2), "the rows of {} have no halves", x.ty());
    let half = |index| x.narrow(2, Span::new(index * width / 2, width / 2));
    half(0)? * half(1)?.unary(Unary::Gelu)
}

fn epsilon(node: Node<'_>) -> Result<f64> {
    node.float_or("epsilon", 1e-12)
}

pub(super) fn normalised<'p>(
    node: Node<'p>,
    x: Expr<'p>,
    scale: Expr<'p>,
    shift: Option<Expr<'p>>,
    centre: bool,
) -> Result<Expr<'p>> {
    let op = LayerNorm { epsilon: Real(epsilon(node)?), centre };
    x.layer_norm(op, Some(scale.widen()?), shift.map(Expr::widen).transpose()?)
}

fn skip_norm(node: Node<'_>, centre: bool) -> Result<Outputs> {
    let x = require_float(node.input(0)?)?;
    let shape = shape_of_min_rank(x, 1)?;
    // The bias comes first, so that both sums become the epilogue of the product before them.
    let biased = with_bias(node, x.widen()?, if centre { 4 } else { 3 })?;
    let sum = (biased + node.input(1)?.widen()?.broadcast_to(&shape))?;
    let shift = if centre { node.optional(3)? } else { None };
    let y = normalised(node, sum, node.input(2)?, shift, centre)?.cast(x.dtype())?;
    let [mean, factor] = statistics(sum, shape.len() - 1, centre, epsilon(node)?)?;
    outputs([y, mean.cast(DType::F32)?, factor.cast(DType::F32)?, sum.cast(x.dtype())?])
}

fn embed(node: Node<'_>) -> Result<Outputs> {
    let [sum, counts] = embeddings(node, node.optional(8)?, |_, rows| rows.widen())?;
    let y = normalised(node, sum, node.input(5)?, node.optional(6)?, true)?;
    let dtype = node.input_type(2)?.dtype;
    outputs([y.cast(dtype)?, counts, sum.cast(dtype)?])
}

/// The sum of each token's embeddings, and the number of real tokens in each sequence.
///
/// `expand` turns rows of the table in an input into the floats to add.
pub(super) fn embeddings<'p>(
    node: Node<'p>,
    positions: Option<Expr<'p>>,
    expand: impl Fn(usize, Expr<'p>) -> Result<Expr<'p>>,
) -> Result<[Expr<'p>; 2]> {
    let tokens = node.input(0)?;
    let [batch, length] = dims(tokens)?;
    let rows = |index, indices| {
        let table = node.input(index)?;
        let [count, width] = dims(table)?;
        let rows = table.gather(0, unwrapped(indices, count)?)?;
        expand(index, rows)?.broadcast_to(&[batch, length, width])
    };
    let positions = positions.map_or_else(|| node.builder().iota(length), Ok)?;
    let segments = node.optional(1)?.map(|segments| rows(4, segments)).transpose()?;
    let sum = plus((rows(2, tokens)? + rows(3, positions))?, segments)?;
    let mask = node.optional(7)?.map_or_else(|| tokens.zeros_like(), Ok)?;
    ensure!(dims(mask)? == [batch, length], "the mask {} does not fit {}", mask.ty(), tokens.ty());
    Ok([sum, mask.equal(1)?.cast(DType::I32)?.sum(&[1])?.reshape(&[batch])?])
}

fn fused_matmul(node: Node<'_>) -> Result<Expr<'_>> {
    let operand = |index, batch_flag, flag| {
        let mut x = require_float(node.input(index)?)?;
        if node.flag(batch_flag)? {
            x = x.move_axis(0, shape_of_min_rank(x, 3)?.len() - 2)?;
        }
        if node.flag(flag)? && x.rank() > 1 { x.transpose_matrices() } else { Ok(x) }
    };
    let (a, b) = (operand(0, "transBatchA", "transA")?, operand(1, "transBatchB", "transB")?);
    scaled(a.matmul(b)?, node.float_or("alpha", 1.0)?)
}

fn activation(node: Node<'_>) -> Result<&str> {
    required(Some(node.text_or("activation", "")?).filter(|name| !name.is_empty()), "activation")
}

fn fused_gemm(node: Node<'_>) -> Result<Expr<'_>> {
    let (y, name) = (gemm(node)?, activation(node)?);
    let (alpha, beta) = (node.float("activation_alpha")?, node.float("activation_beta")?);
    if name == "Selu" {
        return selu(y, alpha, node.float("activation_gamma")?);
    }
    Activation::new(name, || alpha, || beta).apply(y)
}

fn fused_conv(node: Node<'_>) -> Result<Expr<'_>> {
    let mut y = conv(node)?;
    if let Some(residual) = node.optional(3)? {
        y = (y + residual.broadcast_to(&y.shape()))?;
    }
    let parameters = node.floats("activation_params")?.unwrap_or_default();
    let parameter = |index: usize| parameters.get(index).map(|&value| f64::from(value));
    match node.text_or("activation", "")? {
        "" => Ok(y),
        "Clip" => {
            let bound = |index| required(parameter(index), "activation_params");
            y.max(bound(0)?)?.min(bound(1)?)
        }
        name => Activation::new(name, || parameter(0), || parameter(1)).apply(y),
    }
}
