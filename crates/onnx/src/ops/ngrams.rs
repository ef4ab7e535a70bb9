//! Counting runs of tokens.

use tremula_ir::ops::Scatter;
use tremula_ir::{Binary, DType, Expr, Result, Span, Type, ensure};

use super::util::{merged, require_unrollable, select, shape_of_min_rank, to_size, unsqueezed};
use super::{Operator, op};
use crate::node::{Node, required};

pub(super) const OPERATORS: &[Operator] = &[op("TfIdfVectorizer", 9, 1, vectorize).with(
    "max_gram_length max_skip_count min_gram_length mode=TF|IDF|TFIDF ngram_counts ngram_indexes \
     pool_int64s weights",
)];

fn vectorize(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, builder) = (node.input(0)?, node.builder());
    let mut shape = shape_of_min_rank(x, 1)?;
    ensure!(x.dtype().is_int() && x.rank() <= 2, "expected rows of tokens, found {}", x.ty());
    let rows = merged(unsqueezed(x.cast(DType::I64)?, 0)?, 0, x.rank() - 1)?;
    let places = list(node, "ngram_indexes")?;
    let width = places.iter().try_fold(0, |width, &at| to_size(at).map(|at| width.max(at + 1)))?;
    let zeros = builder.full(&Type::new(DType::F32, &[rows.shape()[0], width]), 0)?;
    let counts = counts(node, rows)?;
    ensure!(counts.shape()[1] == places.len(), "ngram_indexes does not match the pool");
    let add = Scatter { axis: 1, combine: Some(Binary::Add) };
    shape[x.rank() - 1] = width;
    weighted(node, zeros.scatter(add, builder.vector(places)?, counts)?)?.reshape(&shape)
}

fn list<'p>(node: Node<'p>, name: &str) -> Result<&'p [i64]> {
    required(node.ints(name)?.filter(|list| !list.is_empty()), name)
}

/// How often each n-gram of the pool occurs in each of the `rows`.
fn counts<'p>(node: Node<'p>, rows: Expr<'p>) -> Result<Expr<'p>> {
    let (pool, starts) = (list(node, "pool_int64s")?, list(node, "ngram_counts")?);
    let wanted = node.count("min_gram_length", None)?..=node.count("max_gram_length", None)?;
    let skips = to_size(required(node.int("max_skip_count")?, "max_skip_count")?)?;
    let of_size = |size: usize| {
        let end = starts.get(size).map_or(Ok(pool.len()), |&end| to_size(end))?;
        let tokens = pool.get(to_size(starts[size - 1])?..end);
        let tokens = tokens.filter(|tokens| tokens.len().is_multiple_of(size));
        let tokens = required(tokens, "a pool that ngram_counts cuts into whole n-grams")?;
        let grams = node.builder().vector(tokens)?.reshape(&[tokens.len() / size, size])?;
        let steps = match size {
            _ if !wanted.contains(&size) => 0,
            1 => 1,
            _ => skips.saturating_add(1).min(rows.shape()[1].saturating_sub(1) / (size - 1)),
        };
        require_unrollable(steps * size, "comparisons")?;
        let none = Type::new(DType::F32, &[rows.shape()[0], grams.shape()[0]]);
        let add = |sum: Expr<'p>, step| sum + occurrences(rows, grams, step);
        (1..=steps).try_fold(node.builder().full(&none, 0)?, add)
    };
    node.builder().concat(&(1..=starts.len()).map(of_size).collect::<Result<Vec<_>>>()?, 1)
}

/// How often each of the `grams` occurs in each of the `rows` with its tokens `step` apart.
fn occurrences<'p>(rows: Expr<'p>, grams: Expr<'p>, step: usize) -> Result<Expr<'p>> {
    let size = grams.shape()[1];
    let starts = rows.shape()[1] - (size - 1) * step;
    let matches = |index: usize| {
        let tokens = unsqueezed(rows.narrow(1, Span::new(index * step, starts))?, 1)?;
        tokens.equal(unsqueezed(select(grams, 1, index)?, 1))
    };
    let all = (1..size).try_fold(matches(0)?, |all, at| all.binary(Binary::And, matches(at)))?;
    merged(all.cast(DType::F32)?.sum(&[2])?, 1, 2)
}

/// The weights go by place in the result, as in ONNX Runtime and ONNX's reference.
fn weighted<'p>(node: Node<'p>, counts: Expr<'p>) -> Result<Expr<'p>> {
    let mode = node.text_or("mode", "TF")?;
    let counts = if mode == "IDF" { counts.min(1)? } else { counts };
    match node.floats("weights")? {
        Some(weights @ [_, ..]) if mode != "TF" => {
            let width = counts.shape()[1];
            ensure!(weights.len() >= width, "there are too few weights for {width} counts");
            counts * node.builder().vector(&weights[..width])
        }
        _ => Ok(counts),
    }
}
