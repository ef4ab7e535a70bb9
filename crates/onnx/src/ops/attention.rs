//! Attention and rotary position embeddings.

use tremula_ir::ops::Attention;
use tremula_ir::{Binary, Compare, DType, Expr, Real, Result, Span, Unary, ensure};

use super::indexing::unwrapped;
use super::util::{
    aligned_at, dims, iota_along, merged, pad_axis, plus, repeated, require_float, stack, to_size,
    unsqueezed,
};
use super::{Domain, Operator, Outputs, general, op, outputs};
use crate::node::Node;

pub(super) const OPERATORS: &[Operator] = &[
    general("Attention", 23, 7, attention).with(
        "is_causal kv_num_heads q_num_heads left_window_size right_window_size scale softcap \
         qk_matmul_output_mode=0|1|2|3 softmax_precision:type",
    ),
    op("RotaryEmbedding", 23, 4, rotary_embedding)
        .with("interleaved num_heads rotary_embedding_dim")
        .widened(),
    op("FlexAttention", 1, 3, flexible)
        .in_domain(Domain::Preview)
        .with("prob_mod scale score_mod softmax_precision:type"),
];

const MASK: usize = 3;
const PAST_KEYS: usize = 4;
const PAST_VALUES: usize = 5;
const KEY_COUNTS: usize = 6;

/// An input as `[batch, heads, sequence, size]`. One of rank 3 has as many heads as `count` says.
fn by_heads<'p>(node: Node<'p>, index: usize, count: &str) -> Result<Expr<'p>> {
    let x = require_float(node.input(index)?)?;
    if let [_, heads, _, _] = x.shape()[..] {
        let declared = node.int_or(count, 0)?;
        ensure!(declared == 0 || declared == heads as i64, "{} has not {declared} heads", x.ty());
        return Ok(x);
    }
    split_heads(x, node.count(count, None)?)
}

/// `[batch, sequence, heads · size]` as `[batch, heads, sequence, size]`.
pub(super) fn split_heads(x: Expr<'_>, heads: usize) -> Result<Expr<'_>> {
    let [batch, length, width] = dims(x)?;
    ensure!(heads > 0 && width.is_multiple_of(heads), "{} has not {heads} heads", x.ty());
    x.reshape(&[batch, length, heads, width / heads])?.move_axis(2, 1)
}

/// Undoes [`split_heads`].
pub(super) fn joined_heads(y: Expr<'_>) -> Result<Expr<'_>> {
    merged(y.move_axis(1, 2)?, 2, 3)
}

/// Undoes [`by_heads`] for the node's first input.
fn like_input<'p>(node: Node<'p>, y: Expr<'p>) -> Result<Expr<'p>> {
    if node.input_type(0)?.rank() == 4 { Ok(y) } else { joined_heads(y) }
}

fn attention(node: Node<'_>) -> Result<Outputs> {
    let q = by_heads(node, 0, "q_num_heads")?;
    let with_past = |index, past| {
        let new = by_heads(node, index, "kv_num_heads")?;
        node.optional(past)?.map_or(Ok(new), |past| node.builder().concat(&[past, new], 2))
    };
    let (k, v) = (with_past(1, PAST_KEYS)?, with_past(2, PAST_VALUES)?);
    let (keep, bias) = masks(node, q, k.shape()[2])?;
    let problem = Problem::new([q, k, v], keep, bias, node.float("scale")?)?;
    let precision = node.dtype("softmax_precision")?.unwrap_or(q.dtype().computed_as());
    let cap = node.float_or("softcap", 0.0)?;
    if node.has_output(3) || cap > 0.0 || precision != q.dtype().computed_as() {
        let (y, stages) = problem.step_by_step(cap, precision)?;
        let mode = node.int_or("qk_matmul_output_mode", 0)?;
        return outputs([like_input(node, y)?, k, v, stages[mode as usize].cast(q.dtype())?]);
    }
    // The causal mask alone leaves every query a key.
    let may_mask_a_row = node.has_input(MASK)
        || node.has_input(KEY_COUNTS)
        || window(node, "left_window_size")?.is_some();
    outputs([like_input(node, problem.fused(may_mask_a_row)?)?, k, v])
}

fn window(node: Node<'_>, name: &str) -> Result<Option<i64>> {
    let size = node.int_or(name, -1)?;
    ensure!(size >= -1, "attribute {name:?} cannot be {size}");
    Ok((size >= 0).then_some(size))
}

/// Which scores are kept, and what is added to them.
fn masks<'p>(
    node: Node<'p>,
    q: Expr<'p>,
    keys: usize,
) -> Result<(Option<Expr<'p>>, Option<Expr<'p>>)> {
    let (mut conditions, mut bias) = (position_conditions(node, q.shape()[2], keys)?, None);
    if let Some(mask) = node.optional(MASK)? {
        let is_bool = mask.dtype() == DType::Bool;
        let mut mask = if is_bool { mask } else { mask.cast(q.dtype())? };
        // PyTorch's exporter means one column to broadcast, and ONNX's reference pads it.
        let is_column = mask.shape().last() == Some(&1) && keys > 1;
        ensure!(
            !is_column || node.opset() < 24 || node.has_input(KEY_COUNTS),
            "it is ambiguous whether the mask {} is broadcast or padded to {keys} keys",
            mask.ty()
        );
        // From opset 24 on, a short mask hides the keys past its end.
        if let Some(&len) =
            mask.shape().last().filter(|&&len| len < keys && (len > 1 || node.opset() >= 24))
        {
            let hidden = if is_bool { 0.0 } else { f64::NEG_INFINITY };
            mask = pad_axis(mask, mask.rank() - 1, (0, keys - len), hidden)?;
        }
        if is_bool { conditions.push(mask) } else { bias = Some(mask) }
    }
    let both = |a: Result<Expr<'p>>, b| a?.binary(Binary::And, b);
    Ok((conditions.into_iter().map(Ok).reduce(both).transpose()?, bias))
}

/// What causality, the window and the number of real keys ask of a key's position.
fn position_conditions(node: Node<'_>, queries: usize, keys: usize) -> Result<Vec<Expr<'_>>> {
    let (builder, mut conditions) = (node.builder(), Vec::new());
    let left = window(node, "left_window_size")?;
    let right = if node.flag("is_causal")? { Some(0) } else { window(node, "right_window_size")? };
    if left.or(right).is_none() && !node.has_input(KEY_COUNTS) {
        return Ok(conditions);
    }
    let (key, mut query) = (builder.iota(keys)?, iota_along(builder, queries, 0, 2)?);
    if let Some(counts) = node.optional(KEY_COUNTS)? {
        ensure!(!node.has_input(PAST_KEYS), "it has both past keys and a count of real keys");
        let counts = aligned_at(counts, 0, 4)?;
        conditions.push(key.less(counts)?);
        query = (query + (counts - queries as i64))?;
    } else if let Some(past) = node.optional(PAST_KEYS)? {
        query = (query + dims::<4>(past)?[2] as i64)?;
    }
    for (bound, from, to) in [(left, key, query), (right, query, key)] {
        if let Some(bound) = bound {
            conditions.push((to - from)?.compare(Compare::LessOrEqual, bound)?);
        }
    }
    Ok(conditions)
}

/// Operands of rank 4, where several heads of queries may share one of keys and values.
#[derive(Clone, Copy)]
pub(super) struct Problem<'p> {
    q: Expr<'p>,
    k: Expr<'p>,
    v: Expr<'p>,
    keep: Option<Expr<'p>>,
    bias: Option<Expr<'p>>,
    scale: f64,
}

impl<'p> Problem<'p> {
    /// The masks broadcast over the scores. The scale defaults to `1 / √size`.
    pub fn new(
        [q, k, v]: [Expr<'p>; 3],
        keep: Option<Expr<'p>>,
        bias: Option<Expr<'p>>,
        scale: Option<f64>,
    ) -> Result<Self> {
        let ([batch, heads, queries, size], [_, key_heads, keys, _]) = (dims(q)?, dims(k)?);
        ensure!(
            k.shape()[..3] == dims::<4>(v)?[..3]
                && (k.shape()[0], k.shape()[3]) == (batch, size)
                && heads > 0
                && heads.is_multiple_of(key_heads),
            "the queries {}, keys {} and values {} do not fit together",
            q.ty(),
            k.ty(),
            v.ty()
        );
        let spread = |x: Option<Expr<'p>>| {
            x.map(|x| x.broadcast_to(&[batch, heads, queries, keys])).transpose()
        };
        let (v, scale) = (v.cast(q.dtype())?, scale.unwrap_or(1.0 / (size as f64).sqrt()));
        Ok(Self { q, k, v, keep: spread(keep)?, bias: spread(bias)?, scale })
    }

    pub fn fused(self, nan_to_zero: bool) -> Result<Expr<'p>> {
        let Self { q, k, v, keep, bias, scale } = self;
        let fill = keep.map(|_| Real(f64::NEG_INFINITY));
        let op = Attention {
            scale: Real(scale),
            fill,
            biased: bias.is_some(),
            nan_to_zero,
            boost: None,
        };
        let operands: Vec<_> = [q, k, v].into_iter().chain(keep).chain(bias).collect();
        let (key_heads, sharing) = (k.shape()[1], q.shape()[1] / k.shape()[1]);
        if sharing == 1 {
            return q.builder().apply_one(op, &operands);
        }
        // The heads that share keys get an axis of their own, so that no key is copied.
        let grouped = |x: Expr<'p>| {
            let [batch, heads, rows, columns] = dims(x)?;
            let split = x.reshape(&[batch, key_heads, heads / key_heads, rows, columns])?;
            split.broadcast_to(&[batch, key_heads, sharing, rows, columns])
        };
        let operands = operands.into_iter().map(grouped).collect::<Result<Vec<_>>>()?;
        merged(q.builder().apply_one(op, &operands)?, 1, 2)
    }

    /// Keys or values, widened, with a copy for each head of the queries.
    fn for_each_head(&self, x: Expr<'p>) -> Result<Expr<'p>> {
        repeated(x.widen()?, 1, self.q.shape()[1] / self.k.shape()[1])
    }

    fn scores(&self) -> Result<Expr<'p>> {
        self.q.widen()?.matmul(self.for_each_head(self.k)?.transpose_matrices()?)? * self.scale
    }

    fn blend(&self, weights: Expr<'p>) -> Result<Expr<'p>> {
        let values = self.for_each_head(self.v)?;
        weights.cast(values.dtype())?.matmul(values)?.cast(self.q.dtype())
    }

    /// The result, and the scores as they are at first, capped, masked and as weights.
    pub fn step_by_step(self, cap: f64, precision: DType) -> Result<(Expr<'p>, [Expr<'p>; 4])> {
        let (Self { keep, bias, .. }, raw) = (self, self.scores()?);
        let capped = if cap > 0.0 { ((raw / cap)?.unary(Unary::Tanh)? * cap)? } else { raw };
        let kept = keep.map_or(Ok(capped), |keep| capped.where_else(keep, f64::NEG_INFINITY))?;
        let masked = plus(kept, bias.map(Expr::widen).transpose()?)?;
        let has_keys =
            masked.reduce(Binary::Max, &[3])?.compare(Compare::NotEqual, f64::NEG_INFINITY)?;
        // The softmax of a row with no keys is NaN, which would spoil the gradient.
        let scores = masked.where_else(has_keys, 0)?.cast(precision)?;
        let weights = scores.softmax(3)?.cast(raw.dtype())?.where_else(has_keys, 0)?;
        Ok((self.blend(weights)?, [raw, capped, masked, weights]))
    }
}

/// Attention whose scores and weights may each pass through a graph.
fn flexible(node: Node<'_>) -> Result<Expr<'_>> {
    let (q, k, v) = (require_float(node.input(0)?)?, node.input(1)?, node.input(2)?);
    let problem = Problem::new([q, k, v], None, None, node.float("scale")?)?;
    let precision = node.dtype("softmax_precision")?.unwrap_or(q.dtype().computed_as());
    if node.step.bodies().next().is_none() && precision == q.dtype().computed_as() {
        return problem.fused(false);
    }
    let scores = modified(node, "score_mod", problem.scores()?.cast(precision)?)?;
    problem.blend(modified(node, "prob_mod", scores.softmax(3)?)?)
}

/// `x` after the graph in the attribute `name`, if there is one.
fn modified<'p>(node: Node<'p>, name: &str, x: Expr<'p>) -> Result<Expr<'p>> {
    if node.step.attributes.iter().all(|(own, _)| *own != name) {
        return Ok(x);
    }
    let results = node.frame.call(node.graph(name)?, vec![x.into()])?;
    ensure!(results.len() == 1, "{name} should have one output");
    let y = results[0].to_tensor(node.builder())?;
    ensure!(y.ty() == x.ty(), "{name} should give {}, not {}", x.ty(), y.ty());
    Ok(y)
}

fn rotary_embedding(node: Node<'_>) -> Result<Expr<'_>> {
    let x = by_heads(node, 0, "num_heads")?;
    let declared = to_size(node.int_or("rotary_embedding_dim", 0)?)?;
    let turned = if declared == 0 { x.shape()[3] } else { declared };
    let table = |index| {
        let cache = node.input(index)?;
        let at = |positions| cache.gather(0, unwrapped(positions, dims::<2>(cache)?[0])?);
        let rows = node.optional(3)?.map_or(Ok(cache), at)?;
        ensure!(
            2 * dims::<3>(rows)?[2] == turned,
            "{} does not turn {turned} elements",
            cache.ty()
        );
        Ok(rows)
    };
    like_input(node, rotated(x, [table(1)?, table(2)?], node.flag("interleaved")?)?)
}

/// Turns the first elements of each head in pairs, by cosines and sines `[batch, sequence, pairs]`.
pub(super) fn rotated<'p>(
    x: Expr<'p>,
    angles: [Expr<'p>; 2],
    is_interleaved: bool,
) -> Result<Expr<'p>> {
    let ([batch, heads, length, size], [_, _, half]) = (dims(x)?, dims(angles[0])?);
    ensure!(2 * half <= size, "cannot rotate {half} pairs of {size} elements");
    let spread = |table| unsqueezed(table, 1)?.broadcast_to(&[batch, heads, length, half]);
    let (cos, sin) = (spread(angles[0])?, spread(angles[1])?);
    let (second, step) = if is_interleaved { (1, 2) } else { (half, 1) };
    let part = |start| x.narrow(3, Span { start, step, len: half });
    let (real, imaginary) = (part(0)?, part(second)?);
    let pairs = [((cos * real)? - sin * imaginary)?, ((sin * real)? + cos * imaginary)?];
    let y = merged(stack(&pairs, if is_interleaved { 4 } else { 3 })?, 3, 4)?;
    if 2 * half == size {
        return Ok(y);
    }
    x.builder().concat(&[y, x.narrow(3, Span::new(2 * half, size - 2 * half))?], 3)
}
