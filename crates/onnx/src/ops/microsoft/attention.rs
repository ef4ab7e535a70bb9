//! Attention with padding masks, as encoders and older decoders have it.

use tremula_ir::{Binary, Compare, Error, Expr, Result, Span, ensure};

use super::{several, with_bias};
use crate::node::Node;
use crate::ops::attention::{Problem, joined_heads, split_heads};
use crate::ops::util::{
    aligned_at, choose, dims, iota_along, plus, require_float, select, stack, to_shape, unsqueezed,
};
use crate::ops::{Operator, Outputs, outputs};

pub(in crate::ops) const OPERATORS: &[Operator] = &[
    several("Attention", 6, self_attention).with(
        "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 qkv_hidden_sizes \
         rotary_embedding_dim scale unidirectional",
    ),
    several("MultiHeadAttention", 8, multi_head_attention)
        .with("mask_filter_value num_heads scale unidirectional"),
];

/// The optional inputs that shape the scores.
pub(super) struct Masks<'p> {
    pub padding: Option<Expr<'p>>,
    pub bias: Option<Expr<'p>>,
}

/// The node's scale. Zero stands for the default.
pub(super) fn scale(node: Node<'_>) -> Result<Option<f64>> {
    Ok(node.float("scale")?.filter(|&scale| scale != 0.0))
}

/// Which keys are real, by any of the forms that a padding mask has, as `[batch, 1, rows, keys]`.
fn real_keys(mask: Expr<'_>, batch: usize, keys: usize) -> Result<Expr<'_>> {
    let bound = |index| aligned_at(mask.narrow(0, Span::new(index * batch, batch))?, 0, 4);
    let key = mask.builder().iota(keys)?.cast(mask.dtype())?;
    match mask.shape()[..] {
        [len] if len == batch => key.less(bound(0)),
        [len] if len == 2 * batch => {
            key.less(bound(0))?.binary(Binary::And, bound(1)?.compare(Compare::LessOrEqual, key))
        }
        // Exporters give one column in place of no mask.
        [rows, 1] if keys > 1 => mask.equal(mask)?.reshape(&[rows, 1, 1, 1]),
        [rows, len] => mask.greater(0)?.reshape(&[rows, 1, 1, len]),
        [_, _, _] => unsqueezed(mask.greater(0)?, 1),
        _ => {
            Err(Error::unsupported(format!("a mask cannot be {} in a batch of {batch}", mask.ty())))
        }
    }
}

/// Attends from `q` to the `past` and the new keys and values, and gives those too.
fn attend<'p>(
    node: Node<'p>,
    [q, mut k, mut v]: [Expr<'p>; 3],
    past: Option<[Expr<'p>; 2]>,
    masks: Masks<'p>,
) -> Result<[Expr<'p>; 3]> {
    let (builder, new_keys) = (node.builder(), dims::<4>(k)?[2]);
    if let Some([keys, values]) = past {
        k = builder.concat(&[keys.widen()?, k], 2)?;
        v = builder.concat(&[values.widen()?, v], 2)?;
    }
    let ([batch, _, queries, _], keys) = (dims(q)?, k.shape()[2]);
    let mut keep = None;
    if node.flag("unidirectional")? && queries > 1 {
        if queries != new_keys {
            let problem = format!("{queries} queries have no defined order among {new_keys} keys");
            return Err(Error::unsupported(problem));
        }
        let positions = (iota_along(builder, queries, 0, 2)? + (keys - new_keys) as i64)?;
        keep = Some(builder.iota(keys)?.compare(Compare::LessOrEqual, positions)?);
    }
    let mut bias = masks.bias.map(Expr::widen).transpose()?;
    if let Some(mask) = masks.padding {
        ensure!(mask.dtype().is_int(), "the mask should be integers, not {}", mask.ty());
        let penalty = node.float_or("mask_filter_value", -10_000.0)?;
        bias = Some(plus(choose(real_keys(mask, batch, keys)?, 0.0, penalty, q)?, bias)?);
    }
    let y = Problem::new([q, k, v], keep, bias, scale(node)?)?.fused(false)?;
    Ok([joined_heads(y)?, k, v])
}

/// The queries, keys and values that lie side by side in `x`, and are `widths` wide.
pub(super) fn side_by_side<'p>(x: Expr<'p>, widths: [usize; 3]) -> Result<[Expr<'p>; 3]> {
    let total = widths.into_iter().fold(0, usize::saturating_add);
    ensure!(x.shape().last() == Some(&total), "{} has not the parts {widths:?}", x.ty());
    let part = |index: usize| {
        x.narrow(x.rank() - 1, Span::new(widths[..index].iter().sum(), widths[index]))
    };
    Ok([part(0)?, part(1)?, part(2)?])
}

/// The result and the present state of self-attention on `projected`, whose past is one tensor.
pub(super) fn attend_to_itself<'p>(
    node: Node<'p>,
    projected: Expr<'p>,
    past: Option<Expr<'p>>,
    masks: Masks<'p>,
) -> Result<[Expr<'p>; 2]> {
    let (heads, [_, _, width]) = (node.count("num_heads", None)?, dims(projected)?);
    let widths = match to_shape(node.ints("qkv_hidden_sizes")?.unwrap_or_default())?[..] {
        [] => [width / 3; 3],
        [queries, keys, values] => [queries, keys, values],
        _ => return Err(Error::invalid("qkv_hidden_sizes should have three elements")),
    };
    let [q, k, v] = side_by_side(projected, widths)?.map(|x| split_heads(x, heads));
    let halves = |past: Expr<'p>| {
        ensure!(dims::<5>(past)?[0] == 2, "the past {} is not keys and values", past.ty());
        Ok([select(past, 0, 0)?, select(past, 0, 1)?])
    };
    let [y, k, v] = attend(node, [q?, k?, v?], past.map(halves).transpose()?, masks)?;
    // Keys and values need be alike only if they are asked for.
    Ok([y, if node.has_output(1) { stack(&[k, v], 0)? } else { k }])
}

fn self_attention(node: Node<'_>) -> Result<Outputs> {
    let (x, weights) = (require_float(node.input(0)?)?, node.input(1)?);
    dims::<2>(weights)?;
    let projected = with_bias(node, x.widen()?.matmul(weights.widen()?)?, 2)?;
    let masks = Masks { padding: node.optional(3)?, bias: node.optional(5)? };
    let [y, present] = attend_to_itself(node, projected, node.optional(4)?, masks)?;
    outputs([y.cast(x.dtype())?, present.cast(x.dtype())?])
}

/// The first three inputs as `[batch, heads, sequence, size]`, with their biases.
fn projections(node: Node<'_>) -> Result<[Expr<'_>; 3]> {
    let heads = node.count("num_heads", None)?;
    let input = |index| require_float(node.input(index)?)?.widen();
    let packed = |index, part, parts| {
        let x = input(index)?;
        let [_, _, own_heads, own_parts, _] = dims(x)?;
        ensure!(
            [own_heads, own_parts] == [heads, parts],
            "{} is not {parts} packed inputs",
            x.ty()
        );
        select(x, 3, part)?.move_axis(2, 1)
    };
    // Keys and values that come by heads are an earlier run's, and have had their bias.
    let is_cached = node.has_input(1) && node.input_type(1)?.rank() == 4;
    let plain = |index| split_heads(input(index)?, heads);
    let mut parts = match (node.has_input(1), node.has_input(2)) {
        (false, _) => [packed(0, 0, 3)?, packed(0, 1, 3)?, packed(0, 2, 3)?],
        (true, false) => [plain(0)?, packed(1, 0, 2)?, packed(1, 1, 2)?],
        (true, true) if is_cached => [plain(0)?, input(1)?, input(2)?],
        (true, true) => [plain(0)?, plain(1)?, plain(2)?],
    };
    let Some(bias) = node.optional(3)? else { return Ok(parts) };
    let width = |index: usize| Ok::<_, Error>(heads.saturating_mul(dims::<4>(parts[index])?[3]));
    let biases = side_by_side(bias.widen()?, [width(0)?, width(1)?, width(2)?])?;
    for (part, bias) in parts.iter_mut().zip(biases).take(if is_cached { 1 } else { 3 }) {
        *part = (*part + bias.reshape(&[heads, 1, part.shape()[3]]))?;
    }
    Ok(parts)
}

fn multi_head_attention(node: Node<'_>) -> Result<Outputs> {
    let has_past = node.has_input(6) || node.has_input(7);
    let past = if has_past { Some([node.input(6)?, node.input(7)?]) } else { None };
    let masks = Masks { padding: node.optional(4)?, bias: node.optional(5)? };
    let (results, dtype) =
        (attend(node, projections(node)?, past, masks)?, node.input_type(0)?.dtype);
    results.into_iter().map(|x| Ok(x.cast(dtype)?.into())).collect()
}
