//! Gathers and scatters. Those with several indexed axes become one over linear positions.

use tremula_ir::ops::Scatter;
use tremula_ir::{Binary, DType, Expr, Layout, Result, ensure};

use super::elementwise::floored_remainder;
use super::util::{aligned_at, iota_along, merged, select, shape_of_min_rank, to_size};
use super::{Operator, op};
use crate::node::{Node, resolve_axis};

pub(super) const OPERATORS: &[Operator] = &[
    op("Gather", 1, 2, gather).with("axis"),
    op("GatherElements", 11, 2, |node| {
        let x = node.input(0)?;
        gather_elements(x, node.axis(0, x.rank())?, node.input(1)?)
    })
    .with("axis"),
    op("GatherND", 11, 2, gather_nd).with("batch_dims"),
    op("Scatter", 9, 3, scatter_elements).with("axis"),
    op("ScatterElements", 11, 3, scatter_elements).with("axis reduction=none|add|mul|max|min|mean"),
    op("ScatterND", 11, 3, scatter_nd).with("reduction=none|add|mul|max|min|mean"),
    op("TensorScatter", 24, 3, tensor_scatter).with("axis mode=linear|circular"),
    op("ReverseSequence", 10, 2, |node| {
        let x = node.input(0)?;
        let time = resolve_axis(node.int_or("time_axis", 0)?, x.rank())?;
        let batch = resolve_axis(node.int_or("batch_axis", 1)?, x.rank())?;
        let lengths = x.shape()[time].saturating_add(1);
        reverse_sequences(x, time, batch, checked(unwrapped(node.input(1)?, lengths)?, lengths)?)
    })
    .with("batch_axis=0|1 time_axis=0|1"),
];

fn gather(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, indices) = (node.input(0)?, node.input(1)?);
    let axis = node.axis(0, x.rank())?;
    // One constant index, as in `qkv[0]`, is a slice and needs no copy.
    let constant = indices.literal().filter(|_| indices.rank() == 0 && indices.dtype().is_int());
    let index = constant.and_then(|literal| literal.uniform_value());
    match index.and_then(|index| resolve_axis(index.to_i64(), x.shape()[axis]).ok()) {
        Some(index) => select(x, axis, index),
        None => x.gather(axis, indices),
    }
}

/// Indices into an axis of `size`, with negative ones wrapped. One out of range fails the run.
///
/// Without this, a bad index along one axis could add up to a good linear position.
pub fn checked(indices: Expr<'_>, size: usize) -> Result<Expr<'_>> {
    indices.builder().iota(size)?.gather(0, indices)
}

/// Indices into an axis of `size` that may not count from its end: a negative one fails the run.
pub(super) fn unwrapped(indices: Expr<'_>, size: usize) -> Result<Expr<'_>> {
    ensure!(indices.dtype().is_int(), "indices must be integers, not {}", indices.ty());
    let indices = indices.cast(DType::I64)?;
    (indices - size as i64)?.where_else(indices.less(0)?, indices)
}

/// The row-major positions in `x` of the elements that `indices` pick along `axis`.
pub fn element_positions<'p>(x: Expr<'p>, axis: usize, indices: Expr<'p>) -> Result<Expr<'p>> {
    let (shape, picked, rank) = (x.shape(), indices.shape(), x.rank());
    let others = || (0..rank).filter(|&other| other != axis);
    let fits = picked.len() == rank && others().all(|other| picked[other] <= shape[other]);
    ensure!(fits, "the indices {} do not fit {} along axis {axis}", indices.ty(), x.ty());
    let strides = Layout::row_major(&shape).strides;
    let along = (checked(indices, shape[axis])? * strides[axis] as i64)?;
    others().filter(|&other| picked[other] != 1).try_fold(along, |positions, other| {
        positions + (iota_along(x.builder(), picked[other], other, rank)? * strides[other] as i64)
    })
}

/// The elements that `indices`, of the rank of `x`, pick along `axis`.
pub fn gather_elements<'p>(x: Expr<'p>, axis: usize, indices: Expr<'p>) -> Result<Expr<'p>> {
    x.reshape(&[x.count()])?.gather(0, element_positions(x, axis, indices)?)
}

/// `x` with its first axes joined, and the rows of that which the index tuples name.
fn tuple_rows<'p>(
    x: Expr<'p>,
    tuples: Expr<'p>,
    batch_rank: usize,
) -> Result<(Expr<'p>, Expr<'p>)> {
    let (shape, mut grid) = (x.shape(), shape_of_min_rank(tuples, 1)?);
    let (builder, last) = (x.builder(), grid.len() - 1);
    let indexed = batch_rank.saturating_add(grid.remove(last));
    ensure!(
        indexed <= shape.len() && grid.get(..batch_rank) == Some(&shape[..batch_rank]),
        "the indices {} do not fit {} with {batch_rank} batch axes",
        tuples.ty(),
        x.ty()
    );
    let batches =
        builder.iota(shape[..batch_rank].iter().product())?.reshape(&shape[..batch_rank])?;
    let mut rows = aligned_at(batches, 0, grid.len())?;
    for (axis, &size) in shape.iter().enumerate().take(indexed).skip(batch_rank) {
        rows = ((rows * size as i64)? + checked(select(tuples, last, axis - batch_rank)?, size))?;
    }
    let joined = [&[shape[..indexed].iter().product()], &shape[indexed..]].concat();
    Ok((x.reshape(&joined)?, rows.broadcast_to(&grid)?))
}

fn gather_nd(node: Node<'_>) -> Result<Expr<'_>> {
    let batch_rank = to_size(node.int_or("batch_dims", 0)?)?;
    let (table, rows) = tuple_rows(node.input(0)?, node.input(1)?, batch_rank)?;
    table.gather(0, rows)
}

fn scatter_elements(node: Node<'_>) -> Result<Expr<'_>> {
    let x = node.input(0)?;
    let positions = element_positions(x, node.axis(0, x.rank())?, node.input(1)?)?;
    scatter_rows(node, x.reshape(&[x.count()])?, positions)?.reshape(&x.shape())
}

fn scatter_nd(node: Node<'_>) -> Result<Expr<'_>> {
    let x = node.input(0)?;
    let (table, rows) = tuple_rows(x, node.input(1)?, 0)?;
    scatter_rows(node, table, rows)?.reshape(&x.shape())
}

/// Puts the node's updates into `rows` of `table`, by the node's reduction.
fn scatter_rows<'p>(node: Node<'p>, table: Expr<'p>, rows: Expr<'p>) -> Result<Expr<'p>> {
    let (updates, is_bool) = (node.input(2)?, table.dtype() == DType::Bool);
    let combine = match node.text_or("reduction", "none")? {
        "none" => None,
        "mean" => return scatter_mean(table, rows, updates),
        "add" => Some(if is_bool { Binary::Max } else { Binary::Add }),
        "mul" => Some(if is_bool { Binary::Min } else { Binary::Mul }),
        "max" => Some(Binary::Max),
        _ => Some(Binary::Min),
    };
    table.scatter(Scatter { axis: 0, combine }, rows, updates)
}

/// The original element counts once, and integers round down.
fn scatter_mean<'p>(table: Expr<'p>, rows: Expr<'p>, updates: Expr<'p>) -> Result<Expr<'p>> {
    let wide = match table.dtype() {
        dtype if dtype.is_float() => DType::F64,
        dtype if dtype.is_signed() => DType::I64,
        _ => DType::U64,
    };
    let add = Scatter { axis: 0, combine: Some(Binary::Add) };
    let ones = |like: Expr<'p>| table.builder().full(&like.ty().with_dtype(wide), 1);
    let mut sums = table.cast(wide)?.scatter(add, rows, updates.cast(wide)?)?;
    let counts = ones(table)?.scatter(add, rows, ones(updates)?)?;
    if wide.is_int() {
        sums = (sums - floored_remainder(sums, counts))?;
    }
    (sums / counts)?.cast(table.dtype())
}

fn tensor_scatter(node: Node<'_>) -> Result<Expr<'_>> {
    let (cache, update, builder) = (node.input(0)?, node.input(1)?, node.builder());
    let (shape, axis) = (cache.shape(), node.axis(-2, cache.rank())?);
    ensure!(
        axis > 0 && update.rank() == shape.len(),
        "cannot write {} into {}",
        update.ty(),
        cache.ty()
    );
    let mut places = builder.iota(update.shape()[axis])?;
    if let Some(starts) = node.optional(2)? {
        places = (aligned_at(starts.reshape(&shape[..1])?, 0, axis + 1)? + places)?;
    }
    if node.text_or("mode", "linear")? == "circular" {
        places = floored_remainder(places, builder.scalar(DType::I64, shape[axis] as i64)?)?;
    }
    written_at(cache, axis, places, update)
}

/// `cache` with `update` at `places` along `axis`. The places broadcast over the axes up to that one.
pub(super) fn written_at<'p>(
    cache: Expr<'p>,
    axis: usize,
    places: Expr<'p>,
    update: Expr<'p>,
) -> Result<Expr<'p>> {
    let (shape, builder) = (cache.shape(), cache.builder());
    let places = unwrapped(places, shape[axis])?;
    let lanes =
        builder.iota(shape[..axis].iter().product())?.reshape(&[&shape[..axis], &[1]].concat())?;
    let rows = ((lanes * shape[axis] as i64)? + checked(places, shape[axis]))?;
    let table = merged(cache, 0, axis)?;
    table.scatter(Scatter { axis: 0, combine: None }, rows, update)?.reshape(&shape)
}

/// Reverses the first `lengths[b]` steps of each sequence `b`. The two axes are 0 and 1.
pub(super) fn reverse_sequences<'p>(
    x: Expr<'p>,
    time: usize,
    batch: usize,
    lengths: Expr<'p>,
) -> Result<Expr<'p>> {
    ensure!(time + batch == 1, "the time axis and the batch axis must be 0 and 1, in any order");
    let (shape, builder) = (x.shape(), x.builder());
    let lengths = aligned_at(lengths.cast(DType::I64)?.reshape(&[shape[batch]])?, batch, 2)?;
    let steps = iota_along(builder, shape[time], time, 2)?;
    let sources = ((lengths - 1)? - steps)?.where_else(steps.less(lengths)?, steps)?;
    let (sources, lanes) =
        (checked(sources, shape[time])?, iota_along(builder, shape[batch], batch, 2)?);
    let (outer, inner) = if time == 0 { (sources, lanes) } else { (lanes, sources) };
    merged(x, 0, 1)?.gather(0, ((outer * shape[1] as i64)? + inner)?)
}
