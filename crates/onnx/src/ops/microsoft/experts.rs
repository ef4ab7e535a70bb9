//! Mixtures of experts: each token passes through the few small networks that its router picks.

use tremula_ir::ops::TopK;
use tremula_ir::{Expr, Result, Span, Unary, ensure};

use super::blocks::unpacked;
use super::microsoft;
use crate::node::Node;
use crate::ops::Operator;
use crate::ops::activation::swish;
use crate::ops::util::{
    dims, iota_along, merged, plus, repeated, require_float, resized, shape_of_min_rank, to_size,
    unsqueezed,
};

/// The attributes of a mixture, after its own.
macro_rules! attributes {
    ($own:literal) => {
        concat!(
            $own,
            " activation_alpha activation_beta activation_type=relu|gelu|silu|swiglu|identity k \
             normalize_routing_weights swiglu_fusion=0|1 swiglu_limit \
             swiglu_limit_after_activation=0 use_sparse_mixer=0"
        )
    };
}

pub(in crate::ops) const OPERATORS: &[Operator] = &[
    microsoft("MoE", 6, |node| {
        let layer = |first| Layer::new(node, node.input(first)?, first + 1);
        mixture(node, [layer(2)?, layer(4)?])
    })
    .with(attributes!(""))
    .widened(),
    microsoft("QMoE", 13, quantised_mixture)
        .with(attributes!(
            "accuracy_level block_size expert_weight_bits=2|4|8 quant_type=int weights_prepacked=0"
        ))
        .widened(),
];

/// One layer of every expert.
#[derive(Clone, Copy)]
struct Layer<'p> {
    /// `[experts, outputs, inputs]`
    weights: Expr<'p>,
    /// `[experts, outputs]`
    bias: Option<Expr<'p>>,
}

impl<'p> Layer<'p> {
    fn new(node: Node<'p>, weights: Expr<'p>, bias: usize) -> Result<Self> {
        let ([experts, outputs, _], bias) = (dims(weights)?, node.optional(bias)?);
        let fits = bias.is_none_or(|bias| bias.shape()[..] == [experts, outputs]);
        ensure!(fits, "the biases do not fit the weights {}", weights.ty());
        Ok(Self { weights, bias })
    }

    /// Those of some `experts`, in that order.
    fn picked(self, experts: Expr<'p>) -> Result<Self> {
        let bias = self.bias.map(|bias| bias.gather(0, experts)).transpose()?;
        Ok(Self { weights: self.weights.gather(0, experts)?, bias })
    }

    /// `x` has some rows for each expert, or the same rows for all.
    fn apply(self, x: Expr<'p>) -> Result<Expr<'p>> {
        let bias = self.bias.map(|bias| unsqueezed(bias, 1)).transpose()?;
        plus(x.matmul(self.weights.transpose_matrices()?)?, bias)
    }
}

fn quantised_mixture(node: Node<'_>) -> Result<Expr<'_>> {
    ensure!(!(8..11).any(|index| node.has_input(index)), "a third layer is not supported");
    let layer = |first, zeros| Layer::new(node, expanded(node, first, zeros)?, first + 2);
    mixture(node, [layer(2, 11)?, layer(5, 12)?])
}

/// The weights whose codes are input `first`, with their scales next and their `zeros` elsewhere.
fn expanded(node: Node<'_>, first: usize, zeros: usize) -> Result<Expr<'_>> {
    let (bits, scales) = (node.count("expert_weight_bits", Some(4))?, node.input(first + 1)?);
    let codes = unpacked(node.input(first)?, bits)?.cast(require_float(scales)?.dtype())?;
    let ([experts, outputs, inputs], last) =
        (dims(codes)?, shape_of_min_rank(scales, 2)?.len() - 1);
    let block = match to_size(node.int_or("block_size", 0)?)? {
        block @ 1.. if last == 2 => block,
        _ => inputs.max(1),
    };
    let spread = |x| repeated(Expr::reshape(x, &[experts, outputs, inputs / block])?, 2, block);
    let zeros = match node.optional(zeros)? {
        Some(zeros) => {
            ensure!(zeros.rank() == scales.rank(), "{} does not fit {}", zeros.ty(), scales.ty());
            spread(
                resized(unpacked(zeros, bits)?, last, scales.shape()[last])?.cast(codes.dtype())?,
            )
        }
        None => node.builder().scalar(codes.dtype(), 1i64 << (bits - 1)),
    };
    (codes - zeros)? * spread(scales)
}

fn mixture<'p>(node: Node<'p>, layers: [Layer<'p>; 2]) -> Result<Expr<'p>> {
    let (input, scores) = (require_float(node.input(0)?)?, node.input(1)?);
    let x = merged(input, 0, shape_of_min_rank(input, 2)?.len() - 2)?;
    let ([tokens, width], [own_tokens, experts]) = (dims(x)?, dims(scores)?);
    let fits = own_tokens == tokens && layers.iter().all(|x| x.weights.shape()[0] == experts);
    ensure!(fits, "the scores {} do not fit {} and its experts", scores.ty(), input.ty());
    let k = node.count("k", Some(1))?;
    let (mut shares, chosen) = scores.softmax(1)?.top_k(TopK { axis: 1, k, largest: true })?;
    if node.flag("normalize_routing_weights")? {
        shares = (shares / shares.sum(&[1]))?;
    }
    let through = |x, [up, down]: [Layer<'p>; 2]| down.apply(activated(node, up.apply(x)?)?);
    // Few tokens fetch their experts. For more, it is cheaper to let every expert see them all.
    let answers = if chosen.count() < experts {
        let [up, down] = layers.map(|layer| layer.picked(merged(chosen, 0, 1)?));
        through(unsqueezed(repeated(x, 0, k)?, 1)?, [up?, down?])?
    } else {
        let rows = ((chosen * tokens as i64)? + iota_along(node.builder(), tokens, 0, 2))?;
        merged(through(unsqueezed(x, 0)?, layers)?, 0, 1)?.gather(0, rows)?
    };
    let weighted = (answers.reshape(&[tokens, k, width])? * unsqueezed(shares, 2))?;
    weighted.sum(&[1])?.reshape(&input.shape())
}

fn activated<'p>(node: Node<'p>, x: Expr<'p>) -> Result<Expr<'p>> {
    match node.text_or("activation_type", "relu")? {
        "relu" => x.max(0),
        "gelu" => x.unary(Unary::GeluTanh),
        "silu" => x.unary(Unary::Silu),
        "swiglu" => gated(node, x),
        _ => Ok(x),
    }
}

/// Gates and values take turns in each row.
fn gated<'p>(node: Node<'p>, x: Expr<'p>) -> Result<Expr<'p>> {
    let [_, _, width] = dims(x)?;
    let has_pairs = node.flag("swiglu_fusion")? && width.is_multiple_of(2);
    ensure!(has_pairs, "swiglu needs swiglu_fusion=1, and a gate for each value");
    let part = |start| x.narrow(2, Span { start, step: 2, len: width / 2 });
    let limit = node.float_or("swiglu_limit", f32::INFINITY)?;
    let gate = swish(part(0)?.min(limit)?, node.float_or("activation_alpha", 1.0)?)?;
    gate * (part(1)?.max(-limit)?.min(limit)? + node.float_or("activation_beta", 0.0)?)
}
