//! What decoders use: attention over a cache or a state, and rotary embeddings.

use tremula_ir::{Binary, Compare, DType, Error, Expr, Result, ensure};

use super::attention::{scale, side_by_side};
use super::{microsoft, several};
use crate::node::Node;
use crate::ops::attention::{Problem, joined_heads, rotated, split_heads};
use crate::ops::conv::causal_conv;
use crate::ops::indexing::{checked, unwrapped, written_at};
use crate::ops::linear_attention::linear_attention;
use crate::ops::util::{
    aligned_at, dims, iota_along, merged, pad_axis, product, require_float, resized, to_size,
    unsqueezed,
};
use crate::ops::{Operator, Outputs, outputs};

pub(in crate::ops) const OPERATORS: &[Operator] = &[
    microsoft("RotaryEmbedding", 4, rotary_embedding)
        .with("interleaved is_packed_batching=0 num_heads rotary_embedding_dim scale")
        .widened(),
    // `qk_norm_epsilon` concerns only inputs that are refused.
    several("GroupQueryAttention", 12, group_query_attention).with(
        "causal do_rotary k_quant_type=NONE kv_cache_bit_width=0 kv_num_heads local_window_size \
         num_heads qk_norm_epsilon qk_output=0 rotary_interleaved scale sliding_window_cache=0|1 \
         smooth_softmax softcap v_quant_type=NONE",
    ),
    several("CausalConvWithState", 4, causal_conv)
        .with("activation=none|silu|swish channels_last=0 dilation ndim=1 state_window=0"),
    several("LinearAttention", 6, linear_attention).with(
        "chunk_size kv_num_heads q_num_heads scale state_window=0 \
         update_rule=linear|gated|delta|gated_delta",
    ),
];

const PAST_KEYS: usize = 3;
const PAST_VALUES: usize = 4;
const LAST_POSITIONS: usize = 5;
const TOTAL_LENGTH: usize = 6;
const COSINES: usize = 7;
const POSITIONS: usize = 9;
const BIAS: usize = 10;
const SINKS: usize = 11;

/// The rows at `positions` of the cosines in input `index` and of the sines after them.
fn angles<'p>(node: Node<'p>, index: usize, positions: Expr<'p>) -> Result<[Expr<'p>; 2]> {
    let rows = |index| {
        let table = node.input(index)?;
        table.gather(0, unwrapped(positions, dims::<2>(table)?[0])?)?.widen()
    };
    Ok([rows(index)?, rows(index + 1)?])
}

fn rotary_embedding(node: Node<'_>) -> Result<Expr<'_>> {
    let scale = node.float_or("scale", 1.0)?;
    if scale != 1.0 {
        return Err(Error::unsupported(format!("a scale of {scale} has no defined meaning")));
    }
    let (input, mut positions) = (require_float(node.input(0)?)?, node.input(1)?);
    let turned = to_size(node.int_or("rotary_embedding_dim", 0)?)?;
    let tabulated = 2 * dims::<2>(node.input(2)?)?[1];
    let x = match (input.rank(), to_size(node.int_or("num_heads", 0)?)?) {
        (4, _) => input,
        (_, 0) => split_heads(input, dims::<3>(input)?[2] / tabulated.max(1))?,
        (_, heads) => split_heads(input, heads)?,
    };
    let [_, _, length, size] = dims(x)?;
    let turned = if turned == 0 { size } else { turned };
    ensure!(turned == tabulated, "the tables turn {tabulated} elements, not {turned}");
    if positions.rank() < 2 {
        let first = positions.reshape(&[1, 1])?.cast(DType::I64)?;
        positions = (first + node.builder().iota(length))?;
    }
    let y = rotated(x, angles(node, 2, positions)?, node.flag("interleaved")?)?;
    if input.rank() == 4 { Ok(y) } else { joined_heads(y) }
}

/// The new queries, keys and values as `[batch, heads, sequence, size]`.
fn projections(node: Node<'_>) -> Result<[Expr<'_>; 3]> {
    let (heads, key_heads) = (node.count("num_heads", None)?, node.count("kv_num_heads", None)?);
    let first = require_float(node.input(0)?)?;
    let [q, k, v] = if node.has_input(1) {
        [first, node.input(1)?, node.input(2)?]
    } else {
        let size = dims::<3>(first)?[2] / (heads + 2 * key_heads);
        side_by_side(first, [heads, key_heads, key_heads].map(|heads| product([heads, size])))?
    };
    let is_alike = |x| Ok::<_, Error>(dims::<3>(x)?[..2] == dims::<3>(q)?[..2]);
    ensure!(is_alike(k)? && is_alike(v)?, "{}, {} and {} differ in length", q.ty(), k.ty(), v.ty());
    Ok([split_heads(q, heads)?, split_heads(k, key_heads)?, split_heads(v, key_heads)?])
}

/// A cache of fixed size, which drops its oldest tokens a `batch` at a time.
#[derive(Clone, Copy)]
struct Window {
    size: usize,
    batch: i64,
}

impl Window {
    fn of(node: Node<'_>, size: usize) -> Result<Option<Self>> {
        if !node.flag("sliding_window_cache")? {
            return Ok(None);
        }
        let reach = node.count("local_window_size", None)?;
        ensure!(reach <= size, "a cache of {size} tokens cannot hold a window of {reach}");
        if node.has_input(BIAS) {
            return Err(Error::unsupported("a bias has no defined place in a sliding cache"));
        }
        Ok(Some(Self { size, batch: (size - reach + 1) as i64 }))
    }

    /// How many of the first `count` tokens it has dropped.
    fn evicted(self, count: Expr<'_>) -> Result<Expr<'_>> {
        let excess = (count - self.size as i64)?.max(0)?;
        ((excess + (self.batch - 1))? / self.batch)? * self.batch
    }
}

/// Where the tokens of each sequence lie in its cache. Sequences are padded on the right.
struct Cache<'p> {
    node: Node<'p>,
    /// The positions that there is room for, with the new tokens.
    capacity: usize,
    window: Option<Window>,
    /// How many tokens the window has dropped. The counts below leave them out.
    evicted: Expr<'p>,
    /// Whether the new tokens are the first, whatever the past holds.
    is_prompt: bool,
    /// How many tokens came before the new ones, as `[batch, 1, 1, 1]`.
    earlier: Expr<'p>,
    /// How many there are with them, without padding.
    counts: Expr<'p>,
}

impl<'p> Cache<'p> {
    fn new(node: Node<'p>, batch: usize, new: usize) -> Result<Self> {
        let total = to_size(node.known_scalar(TOTAL_LENGTH)?.to_i64())?;
        ensure!(new <= total, "the total length {total} is less than the {new} new tokens");
        let held = node.optional(PAST_KEYS)?.map(dims::<4>).transpose()?.map_or(0, |dims| dims[2]);
        let (window, is_prompt) = (Window::of(node, held)?, total == new);
        let capacity = if window.is_some() { held + new } else { total.max(held) };
        let below = |x, bound| checked(unwrapped(x, bound)?, bound);
        let last = node.input(LAST_POSITIONS)?.reshape(&[batch, 1, 1, 1])?;
        let counts = (below(last, total.max(held))? + 1)?;
        let earlier = if is_prompt { counts.zeros_like()? } else { (counts - new as i64)? };
        let evicted = window.map_or_else(|| counts.zeros_like(), |x| x.evicted(earlier))?;
        let (earlier, counts) = (below((earlier - evicted)?, held + 1)?, (counts - evicted)?);
        Ok(Self { node, capacity, window, evicted, is_prompt, earlier, counts })
    }

    /// The position of each of `new` tokens, as `[batch, 1, new, 1]`.
    fn positions(&self, new: usize) -> Result<Expr<'p>> {
        self.earlier + iota_along(self.node.builder(), new, 2, 4)
    }

    /// The earlier tokens of input `past`, then the `new` ones, then zeros.
    fn extended(&self, past: usize, new: Expr<'p>) -> Result<Expr<'p>> {
        let ([batch, heads, length, size], builder) = (dims(new)?, self.node.builder());
        let Some(past) = self.node.optional(past)?.filter(|_| !self.is_prompt) else {
            return resized(new, 2, self.capacity);
        };
        let [own_batch, own_heads, held, own_size] = dims(past)?;
        let fits = [own_batch, own_heads, own_size] == [batch, heads, size];
        ensure!(fits, "the past {} does not fit {}", past.ty(), new.ty());
        let kept = past.where_else(iota_along(builder, held, 2, 4)?.less(self.earlier)?, 0)?;
        let places = self.positions(length)?.reshape(&[batch, 1, length])?;
        written_at(resized(kept, 2, self.capacity)?, 2, places, new)
    }

    /// What is kept of an [`extended`](Self::extended) cache for the next run.
    fn present(&self, extended: Expr<'p>) -> Result<Expr<'p>> {
        let Some(window) = self.window else { return Ok(extended) };
        let ([batch, heads, _, _], builder) = (dims(extended)?, self.node.builder());
        let first = (window.evicted((self.counts + self.evicted)?)? - self.evicted)?;
        let places = (first.reshape(&[batch, 1, 1])? + builder.iota(window.size))?;
        let lanes = builder.iota(batch * heads)?.reshape(&[batch, heads, 1])?;
        let rows = ((lanes * self.capacity as i64)? + places.min(self.capacity as i64 - 1))?;
        let is_held = unsqueezed(places, 3)?.less(self.counts)?;
        merged(extended, 0, 2)?.gather(0, rows)?.where_else(is_held, 0)
    }

    /// Which keys each of `new` queries sees.
    fn visible(&self, new: usize) -> Result<Expr<'p>> {
        let (node, query) = (self.node, self.positions(new)?);
        let key = node.builder().iota(self.capacity)?;
        let is_causal = node.int_or("causal", 1)? != 0;
        let end = if is_causal { (query + 1)?.min(self.counts)? } else { self.counts };
        match node.int_or("local_window_size", -1)? {
            -1 => key.less(end),
            window => {
                ensure!(window > 0 && is_causal, "local_window_size cannot be {window} here");
                let is_near = (query - window)?.compare(Compare::Less, key);
                key.less(end)?.binary(Binary::And, is_near)
            }
        }
    }
}

fn group_query_attention(node: Node<'_>) -> Result<Outputs> {
    let [mut q, mut k, v] = projections(node)?;
    let ([batch, _, new, _], dtype) = (dims(q)?, q.dtype());
    let cache = Cache::new(node, batch, new)?;
    if node.flag("do_rotary")? {
        let counted = || (cache.positions(new)? + cache.evicted)?.reshape(&[batch, new]);
        let angles = angles(node, COSINES, node.optional(POSITIONS)?.map_or_else(counted, Ok)?)?;
        let is_interleaved = node.flag("rotary_interleaved")?;
        let turn = |x| rotated(Expr::widen(x)?, angles, is_interleaved)?.cast(dtype);
        (q, k) = (turn(q)?, turn(k)?);
    }
    let (k, v) = (cache.extended(PAST_KEYS, k)?, cache.extended(PAST_VALUES, v)?);
    let fitted = |bias| {
        let length = dims::<4>(bias)?[3];
        let total = node.known_scalar(TOTAL_LENGTH)?.to_i64();
        ensure!(length as i64 >= total, "the bias {} is shorter than {total}", Expr::ty(bias));
        resized(bias, 3, cache.capacity)
    };
    let bias = node.optional(BIAS)?.map(fitted).transpose()?;
    let (mut keys, mut keep, mut bias) = ([k, v], cache.visible(new)?, bias);
    if let Some(sinks) = sinks(node, q)? {
        // A sink is one more key, whose score is its bias and whose value is zero.
        keys = [pad_axis(k, 2, (0, 1), 0)?, pad_axis(v, 2, (0, 1), 0)?];
        keep = pad_axis(keep, 3, (0, 1), 1)?;
        let is_sink = node.builder().iota(cache.capacity + 1)?.equal(cache.capacity as i64)?;
        let others = bias.map_or_else(|| sinks.zeros_like(), |bias| pad_axis(bias, 3, (0, 1), 0));
        bias = Some(sinks.where_else(is_sink, others)?);
    }
    let problem = Problem::new([q, keys[0], keys[1]], Some(keep), bias, scale(node)?)?;
    // Only a padding token outside the window of every real one sees no key.
    let y = match node.float_or("softcap", 0.0)? {
        cap if cap > 0.0 => problem.step_by_step(cap, dtype.computed_as())?.0,
        _ => problem.fused(node.int_or("local_window_size", -1)? > 0)?,
    };
    outputs([joined_heads(y)?, cache.present(k)?, cache.present(v)?])
}

/// The score that each head of `q` adds to the denominator of its softmax, if there is one.
fn sinks<'p>(node: Node<'p>, q: Expr<'p>) -> Result<Option<Expr<'p>>> {
    match node.optional(SINKS)? {
        Some(sinks) => aligned_at(sinks.reshape(&q.shape()[1..2])?, 1, 4).map(Some),
        None if node.int_or("smooth_softmax", 0)? == 1 => {
            node.builder().scalar(q.dtype(), 0).map(Some)
        }
        None => Ok(None),
    }
}
