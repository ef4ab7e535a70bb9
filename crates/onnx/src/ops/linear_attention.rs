//! Attention that keeps a matrix for each head, and updates it token by token.

use tremula_ir::{DType, Expr, Result, Type, Unary, ensure};

use super::attention::split_heads;
use super::looping::{Iteration, is_long, rolled};
use super::util::{
    dims, merged, product, repeated, require_unrollable, select, stack, to_size, unsqueezed,
};
use super::{Operator, Outputs, general, outputs};
use crate::node::Node;

pub(super) const OPERATORS: &[Operator] = &[general("LinearAttention", 27, 6, linear_attention)
    .with(
        "chunk_size kv_num_heads q_num_heads scale v_num_heads \
         update_rule=linear|gated|delta|gated_delta",
    )];

const PAST_STATE: usize = 3;
const DECAY: usize = 4;
const RATE: usize = 5;

/// The inputs of a token, each `[batch, heads of the state, rows, columns]`, or with time first.
#[derive(Clone, Copy)]
struct Token<'p> {
    /// A row for each head of the result that reads this state.
    query: Expr<'p>,
    /// A column.
    key: Expr<'p>,
    /// A row.
    value: Expr<'p>,
    /// A column or a number: the share of the state that is kept.
    retention: Option<Expr<'p>>,
    /// The share of the error that the delta rule corrects.
    rate: Option<Expr<'p>>,
}

impl<'p> Token<'p> {
    /// Those of all tokens.
    fn all(node: Node<'p>) -> Result<Self> {
        let (query_heads, key_heads) =
            (node.count("q_num_heads", None)?, node.count("kv_num_heads", None)?);
        let declared = to_size(node.int_or("v_num_heads", 0)?)?;
        let heads = if declared == 0 { key_heads } else { declared };
        let shares = match declared {
            0 => query_heads.is_multiple_of(key_heads),
            _ => query_heads == key_heads && heads.is_multiple_of(key_heads),
        };
        ensure!(shares, "{query_heads}, {key_heads} and {heads} heads do not fit together");
        let [batch, length, _] = dims(node.input(0)?)?;
        let by_time = |index, heads| {
            let x = node.input(index)?.widen()?;
            ensure!(dims::<3>(x)?[..2] == [batch, length], "{} differs from the queries", x.ty());
            split_heads(x, heads)?.move_axis(2, 0)
        };
        let (query, key) = (by_time(0, query_heads)?, by_time(1, key_heads)?);
        let (size, readers) = (key.shape()[3], query_heads / key_heads);
        ensure!(query.shape()[3] == size, "the heads of the queries and the keys differ in size");
        let query = repeated(query, 2, heads / key_heads)?;
        let rule = node.text_or("update_rule", "gated_delta")?;
        let gate = |index, is_used: bool, name: &str, widths: [usize; 2]| {
            ensure!(node.has_input(index) == is_used, "the rule {rule:?} disagrees about {name}");
            let Some(x) = node.optional(index)? else { return Ok(None) };
            let [_, _, width] = dims(x)?;
            ensure!(widths.contains(&width), "{name} cannot be {} for {heads} heads", x.ty());
            unsqueezed(by_time(index, heads.min(width))?, 4).map(Some)
        };
        let decay = gate(DECAY, rule.contains("gated"), "decay", [heads, product([heads, size])])?;
        Ok(Self {
            query: query.reshape(&[length, batch, heads, readers, size])?,
            key: unsqueezed(repeated(key, 2, heads / key_heads)?, 4)?,
            value: unsqueezed(by_time(2, heads)?, 3)?,
            retention: decay.map(|decay| decay.unary(Unary::Exp)).transpose()?,
            rate: gate(RATE, rule.contains("delta"), "beta", [heads, 1])?,
        })
    }

    fn parts(self) -> Vec<Expr<'p>> {
        [self.query, self.key, self.value]
            .into_iter()
            .chain(self.retention)
            .chain(self.rate)
            .collect()
    }

    /// A token of the same rule, from what stands for each of these [`parts`](Self::parts).
    fn with_parts(self, parts: impl Iterator<Item = Result<Expr<'p>>>) -> Result<Self> {
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let (retention, rate) =
            (self.retention.map(|_| parts[3]), self.rate.and(parts.last().copied()));
        Ok(Self { query: parts[0], key: parts[1], value: parts[2], retention, rate })
    }

    /// The next state, what the queries read from it, and the state again if it is to be `kept`.
    fn step(self, state: Expr<'p>, kept: bool) -> Result<Vec<Expr<'p>>> {
        let state = self.retention.map_or(Ok(state), |retention| state * retention)?;
        let error = |rate| (self.value - self.key.transpose_matrices()?.matmul(state))? * rate;
        let state = (state + self.key * self.rate.map_or(Ok(self.value), error))?;
        Ok([state, self.query.matmul(state)?].into_iter().chain(kept.then_some(state)).collect())
    }

    /// The last state, then the other results of every [`step`](Self::step), with time first.
    fn over_time(self, node: Node<'p>, mut state: Expr<'p>) -> Result<Vec<Expr<'p>>> {
        let (length, kept, parts) = (self.query.shape()[0], node.has_output(2), self.parts());
        if length == 0 {
            let states =
                unsqueezed(state, 0)?.broadcast_to(&[&[0], &state.shape()[..]].concat())?;
            return Ok(vec![state, self.query.matmul(states)?, states]);
        }
        if is_long(node, length) {
            return rolled(node.builder(), length, (&[state], &parts), |iteration| {
                let Iteration { index, carried, fixed, .. } = iteration;
                self.with_parts(fixed.iter().map(|x| x.gather(0, index)))?.step(carried[0], kept)
            });
        }
        require_unrollable(length, "time steps")?;
        let mut steps = Vec::new();
        for index in 0..length {
            let token = self.with_parts(parts.iter().map(|&x| select(x, 0, index)))?;
            steps.push(token.step(state, kept)?);
            state = steps[index][0];
        }
        let collected = |at| stack(&steps.iter().map(|step| step[at]).collect::<Vec<_>>(), 0);
        std::iter::once(Ok(state)).chain((1..steps[0].len()).map(collected)).collect()
    }
}

pub(super) fn linear_attention(node: Node<'_>) -> Result<Outputs> {
    let (tokens, dtype) = (Token::all(node)?, node.input_type(0)?.dtype);
    let [_, batch, heads, size, _] = dims(tokens.key)?;
    let ty = Type::new(DType::F32, &[batch, heads, size, tokens.value.shape()[4]]);
    let zeros = || node.builder().full(&ty.with_dtype(dtype), 0);
    let past = node.optional(PAST_STATE)?.map_or_else(zeros, Ok)?;
    ensure!(past.shape() == ty.shape, "the past state should be {ty}, not {}", past.ty());
    let results = tokens.over_time(node, past.cast(tokens.key.dtype())?)?;
    let scale = node.float("scale")?.filter(|&scale| scale != 0.0);
    let y = (results[1] * scale.unwrap_or(1.0 / (size as f64).sqrt()))?;
    let states = results.get(2).map(|states| states.move_axis(0, 1)?.cast(past.dtype()));
    let first = [merged(y.move_axis(0, 1)?, 2, 4)?.cast(dtype)?, results[0].cast(past.dtype())?];
    outputs(first.into_iter().chain(states.transpose()?))
}
