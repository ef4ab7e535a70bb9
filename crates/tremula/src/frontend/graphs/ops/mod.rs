//! The meaning of each op: one of ONNX through its importer, or one that only `popxl` has.
//!
//! Any op takes these attributes beside its own: `in_place` writes the result to the first operand,
//! `partials` is the type of a float16 product's running sums, `memory_proportion` is for the IPU
//! estimate, and `meta_shape` and `fp8` describe the result.

mod addons;
mod collectives;
mod imported;
mod indexing;
mod loss;
mod updates;

use tremula_ir::ops::LayerNorm;
use tremula_ir::{
    Binary, Builder, DType, Error, Expr, Real, RemoteId, Result, Span, StreamId, Type,
};

use super::Fp8;
use super::fp8::power_of_two;
use super::recipe::{Rule, copy};
use crate::frontend::{Attribute, Operation};

/// The domain of the ops that are defined here.
const OWN_DOMAIN: &str = "popxl";

/// The ops that only move elements, and so can move 8-bit floats, and the one that converts them.
const TAKE_FP8: &str = "Reshape Transpose Slice Concat Detach Gather DynamicSlice DynamicUpdate \
    Copy IpuCopy IoTileCopy Assign HostStore RemoteLoad RemoteStore Print AllGather ShardedSlice \
    ReplicatedSlice FromFp8";

pub(super) fn takes_fp8(op: &Operation) -> bool {
    op.domain == OWN_DOMAIN && TAKE_FP8.split(' ').any(|name| name == op.op_type)
}

/// Adds `op` to `graph` and returns its results.
pub(super) fn apply<'p>(
    graph: Builder<'p>,
    op: &Operation,
    operands: &[Expr<'p>],
) -> Result<Vec<Expr<'p>>> {
    let mut results = match op.domain.as_str() {
        OWN_DOMAIN => own(graph, op, operands)?,
        _ => vec![imported::apply(graph, op, operands)?],
    };
    if flag(op, "in_place") {
        results[0] = operands[0].write(results[0])?;
    }
    Ok(results)
}

/// How `op` is differentiated.
pub(super) fn rule(op: &Operation) -> Result<Rule> {
    let with = |changes: &[(&str, i64)]| {
        let mut op = op.clone();
        op.attributes.retain(|(name, _)| changes.iter().all(|change| change.0 != name));
        op.attributes.extend(changes.iter().map(|&(name, x)| (name.to_owned(), Attribute::Int(x))));
        Rule::Given(op)
    };
    let (inputs, gradients) = ("identical_inputs", "identical_gradients");
    Ok(match op.op_type.as_str() {
        "Detach" if op.domain == OWN_DOMAIN => Rule::Stopped,
        "Print" if op.int::<i64>("gradient_print")? >= 0 => with(&[
            ("print", op.int("gradient_print")?),
            ("stream", op.int("gradient_stream")?),
            ("gradient_print", -1),
        ]),
        "AllReduce" | "IpuAllReduce" if flag(op, inputs) || flag(op, gradients) => {
            with(&[(inputs, flag(op, gradients).into()), (gradients, flag(op, inputs).into())])
        }
        _ => Rule::Derived,
    })
}

fn flag(op: &Operation, name: &str) -> bool {
    op.int::<i64>(name).is_ok_and(|value| value != 0)
}

fn own<'p>(graph: Builder<'p>, op: &Operation, operands: &[Expr<'p>]) -> Result<Vec<Expr<'p>>> {
    let stream = || op.int("stream").map(StreamId::new);
    let buffer = || op.int("buffer").map(RemoteId::new);
    let result = match (op.op_type.as_str(), operands) {
        ("HostLoad", []) => graph.load(stream()?),
        ("HostStore", &[x]) => return graph.store(stream()?, x).map(|()| Vec::new()),
        ("RemoteLoad", &[.., entry]) => graph.remote_load(buffer()?, entry),
        ("RemoteStore", &[entry, x]) => {
            return graph.remote_store(buffer()?, entry, x).map(|()| Vec::new());
        }
        ("Print", &[x]) => print(op, x),
        ("Zeros", _) => graph.full(&result_type(op)?, 0),
        ("Copy" | "IpuCopy" | "IoTileCopy", &[x]) | ("Assign", &[_, x]) => copy(x),
        ("Reshape" | "Transpose" | "Slice" | "Concat" | "Detach", _) => {
            indexing::rearrange(graph, op, operands)
        }
        ("Gather", &[x, indices]) => indexing::gather(op, x, indices),
        ("DynamicSlice", &[x, index]) => indexing::dynamic_slice(op, x, index),
        ("DynamicUpdate", &[x, index, update]) => {
            x.dynamic_update(indexing::starts(op, x, index)?, update)
        }
        ("TopK", &[x]) => return indexing::top_k(op, x),
        ("Histogram", &[x, levels]) => indexing::histogram(x, levels),
        ("Pow", &[x, exponent]) => pow(x, exponent),
        ("IncrementMod", &[x, step, modulus]) => (x + step)?.binary(Binary::Rem, modulus),
        ("LayerNorm", &[x, scale, bias]) => {
            let norm = LayerNorm { epsilon: Real(op.float("epsilon")?), centre: true };
            x.layer_norm(norm, Some(scale), Some(bias))
        }
        ("SoftmaxLossGradient", &[probabilities, labels, seed]) => {
            loss::softmax_loss_gradient(op, probabilities, labels, seed)
        }
        ("RotaryPosEmbed", &[x, sin, cos]) => addons::rotary_embedding(op, x, [sin, cos]),
        ("GradReduceSquareAdd", &[x, scale]) => addons::scaled_square_sum(x, scale),
        ("CrossEntropySharded", &[x, labels]) => addons::sharded_cross_entropy(op, x, labels),
        ("RandomNormal", &[seed]) => {
            seed.random_normal(&result_type(op)?, op.float("mean")?, op.float("std")?)
        }
        ("RandomUniform", &[seed]) => {
            seed.random_uniform(&result_type(op)?, op.float("low")?, op.float("high")?)
        }
        ("Dropout", &[x, seed]) => seed.dropout(x, op.float("ratio")?),
        ("ShapedDropout", &[x, seed]) => {
            let ones = graph.full(&x.widen()?.ty().with_shape(&op.ints("shape")?).checked()?, 1)?;
            let factors = seed.dropout(ones, op.float("ratio")?)?.broadcast_to(&x.shape())?;
            (x.widen()? * factors)?.cast(x.dtype())
        }
        ("SplitSeed", &[seed]) => return split_seed(seed, op.int("count")?),
        ("CheckScale", &[scale]) => checked_scale(scale),
        ("Pow2Scale", &[x, scale]) => (x.cast(DType::F32)? * power_of_two(scale))?.cast(dtype(op)?),
        ("ToFp8", &[x]) => format(op)?.encoded(x),
        ("FromFp8", &[codes]) => format(op)?.decoded(codes),
        ("IpuAllReduce", _) => return collectives::across_ipus(op, operands),
        (
            "AllReduce" | "ReduceScatter" | "AllGather" | "ShardedSlice" | "ReplicatedSlice",
            &[x],
        ) => collectives::apply(op, x),
        _ => updates::apply(op, operands),
    };
    Ok(vec![result?])
}

fn dtype(op: &Operation) -> Result<DType> {
    let name = op.text("dtype")?;
    let unknown = || Error::unsupported(format!("{name} tensors are not supported"));
    DType::from_name(&name).or(Fp8::from_name(&name).map(|_| DType::U8)).ok_or_else(unknown)
}

fn result_type(op: &Operation) -> Result<Type> {
    Type::new(dtype(op)?, &op.ints("shape")?).checked()
}

fn format(op: &Operation) -> Result<Fp8> {
    Fp8::from_name(&op.text("fp8")?).ok_or_else(|| Error::internal("a format is unknown"))
}

/// Sends `x` to the host, unless the print's number is negative. That number goes to a stream that
/// all prints share, which tells the host their order.
fn print<'p>(op: &Operation, x: Expr<'p>) -> Result<Expr<'p>> {
    let (graph, number) = (x.builder(), op.int::<i64>("print")?);
    if number >= 0 {
        graph.store(StreamId::new(op.int("stream")?), x)?;
        graph.store(StreamId::new(op.int("order_stream")?), graph.scalar(DType::I32, number)?)?;
    }
    copy(x)
}

/// The result has the element type of the base, whatever that of the exponent.
fn pow<'p>(x: Expr<'p>, exponent: Expr<'p>) -> Result<Expr<'p>> {
    let is_mixed = !x.dtype().is_float() && exponent.dtype().is_float();
    let wide = if is_mixed { DType::F64 } else { x.dtype().computed_as() };
    x.cast(wide)?.binary(Binary::Pow, exponent.cast(wide))?.cast(x.dtype())
}

fn split_seed(seed: Expr<'_>, count: usize) -> Result<Vec<Expr<'_>>> {
    let seeds = seed.split_key(count)?;
    (0..count).map(|index| seeds.narrow(0, Span::new(index, 1))?.reshape(&[2])).collect()
}

/// `scale`, looked up in a table whose valid indices are just those in `-32..32`.
fn checked_scale(scale: Expr<'_>) -> Result<Expr<'_>> {
    let index = scale.builder().iota(32)?.gather(0, scale)?.cast(scale.dtype())?;
    (index - 32)?.where_else(scale.less(0)?, index)
}
