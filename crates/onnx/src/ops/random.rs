//! Ops that draw random numbers, each from a key of its own.

use tremula_ir::{Binary, Compare, DType, Error, Expr, Result, Span, Type};

use super::util::{dims, require_float, to_shape, unsqueezed};
use super::{Operator, op};
use crate::node::{Node, required};

pub(super) const OPERATORS: &[Operator] = &[
    op("RandomUniform", 1, 0, uniform).with("dtype:type high low seed shape"),
    op("RandomUniformLike", 1, 1, uniform).with("dtype:type high low seed"),
    op("RandomNormal", 1, 0, normal).with("dtype:type mean scale seed shape"),
    op("RandomNormalLike", 1, 1, normal).with("dtype:type mean scale seed"),
    op("Bernoulli", 15, 1, bernoulli).with("dtype:type seed"),
    op("Multinomial", 7, 1, multinomial).with("dtype:type sample_size seed"),
];

fn key(node: Node<'_>) -> Result<Expr<'_>> {
    let key = node.frame.state.next_key().transpose();
    key.or_else(|| node.frame.session_keys.next_key().transpose()).unwrap_or_else(|| {
        let refusal =
            Error::unsupported("it draws random numbers, and there is no seed to draw them from");
        Err(node.frame.block(
            refusal.hint("random ops run in sessions, and in a training step with dropout on"),
        ))
    })
}

fn drawn_type(node: Node<'_>) -> Result<Type> {
    let like = match node.has_input(0) {
        true => node.input_type(0)?,
        false => Type::new(DType::F32, &to_shape(node.ints("shape")?.unwrap_or_default())?),
    };
    Ok(like.with_dtype(node.dtype("dtype")?.unwrap_or(like.dtype)))
}

fn uniform(node: Node<'_>) -> Result<Expr<'_>> {
    let (low, high) = (node.float_or("low", 0.0)?, node.float_or("high", 1.0)?);
    key(node)?.random_uniform(&drawn_type(node)?, low, high)
}

fn normal(node: Node<'_>) -> Result<Expr<'_>> {
    let (mean, scale) = (node.float_or("mean", 0.0)?, node.float_or("scale", 1.0)?);
    key(node)?.random_normal(&drawn_type(node)?, mean, scale)
}

fn bernoulli(node: Node<'_>) -> Result<Expr<'_>> {
    let odds = require_float(node.input(0)?)?.widen()?;
    key(node)?.random_uniform(&odds.ty(), 0.0, 1.0)?.less(odds)?.cast(drawn_type(node)?.dtype)
}

/// A draw is the number of classes whose running total lies at or below a uniform number.
fn multinomial(node: Node<'_>) -> Result<Expr<'_>> {
    let logits = require_float(node.input(0)?)?.widen()?;
    let ([batch, classes], samples) = (dims(logits)?, node.count("sample_size", Some(1))?);
    let last = required(classes.checked_sub(1), "a class")?;
    let totals = unsqueezed(logits.softmax(1)?.cumsum(1)?, 1)?;
    let draws =
        key(node)?.random_uniform(&logits.ty().with_shape(&[batch, samples, 1]), 0.0, 1.0)?;
    let draws = (draws * totals.reduce(Binary::Max, &[2]))?;
    let is_passed = totals.narrow(2, Span::new(0, last))?.compare(Compare::LessOrEqual, draws)?;
    let counts = is_passed.cast(DType::I64)?.sum(&[2])?.reshape(&[batch, samples])?;
    counts.cast(node.dtype("dtype")?.unwrap_or(DType::I32))
}
