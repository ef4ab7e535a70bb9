//! Pooling.

use tremula_ir::ops::Padding;
use tremula_ir::{Binary, Error, Expr, Layout, Result, Shape, Span, Unary, Window, ensure};

use super::roots::{flat_at_zero, root_of_squares};
use super::util::{
    aligned_at, iota_along, product, require_float, require_tabulable, require_unrollable,
    shape_of_min_rank,
};
use super::window::{auto_pad, extent, sizes, window_attributes, windows};
use super::{Operator, Outputs, general, op, outputs};
use crate::node::{Node, required};

pub(super) const OPERATORS: &[Operator] = &[
    general("MaxPool", 1, 1, max_pool).with(window_attributes!("ceil_mode storage_order=0|1")),
    op("AveragePool", 1, 1, |node| average_pool(node, require_float(node.input(0)?)?))
        .with(window_attributes!("ceil_mode count_include_pad"))
        .widened(),
    op("LpPool", 1, 1, |node| lp(node, |x| x.pool(Binary::Add, pool_windows(node, x)?.sliding)))
        .with(window_attributes!("ceil_mode p"))
        .widened(),
    op("GlobalMaxPool", 1, 1, |node| {
        node.input(0).and_then(|x| x.reduce(Binary::Max, &spatial_axes(x)?))
    }),
    op("GlobalAveragePool", 1, 1, |node| node.input(0).and_then(|x| x.mean(&spatial_axes(x)?))),
    op("GlobalLpPool", 1, 1, |node| lp(node, |x| x.sum(&spatial_axes(x)?))).with("p").widened(),
];

pub(super) fn spatial_axes(x: Expr<'_>) -> Result<Shape> {
    Ok((2..shape_of_min_rank(x, 2)?.len()).collect())
}

struct PoolWindows {
    /// With the padding that the node has.
    declared: Vec<Window>,
    /// With more at the end, where `ceil_mode` asks for one more position.
    sliding: Vec<Window>,
}

fn pool_windows(node: Node<'_>, x: Expr<'_>) -> Result<PoolWindows> {
    let lengths = &shape_of_min_rank(x, 3)?[2..];
    required(node.ints("kernel_shape")?, "kernel_shape")?;
    let declared = windows(node, &sizes(node, "kernel_shape", lengths.len(), 0, 1)?, lengths)?;
    let mut sliding = declared.clone();
    if node.flag("ceil_mode")? && auto_pad(node)?.is_none() {
        for (window, &length) in sliding.iter_mut().zip(lengths) {
            let (before, after) = window.padding;
            let slack = (before + length + after) as i64 - extent(window) as i64;
            let overhang = (-slack).rem_euclid(window.stride as i64);
            // A window that would start past the input is left out.
            if slack + overhang < (before + length) as i64 {
                window.padding.1 += overhang as usize;
            }
        }
    }
    Ok(PoolWindows { declared, sliding })
}

pub(super) fn average_pool<'p>(node: Node<'p>, x: Expr<'p>) -> Result<Expr<'p>> {
    let PoolWindows { declared, sliding } = pool_windows(node, x)?;
    let counts_padding = node.flag("count_include_pad")?;
    // ONNX's reference implementation counts what `ceil_mode` adds as padding; ONNX Runtime and
    // PyTorch do not. Exporters list the pads, and mean the latter.
    if counts_padding && sliding != declared && node.ints("pads")?.is_none() {
        return Err(Error::unsupported("it is ambiguous whether what ceil_mode adds is counted")
            .hint("list the pads, even as zeros: then only they count, as in ONNX Runtime"));
    }
    let sums = x.pool(Binary::Add, sliding)?;
    // The number of taps that count is a product over the axes, most of which have one value.
    let (mut uniform, mut varying) = (1.0, Vec::new());
    for (axis, mut window) in (2..).zip(declared) {
        let (mut length, positions) = (x.shape()[axis], sums.shape()[axis]);
        if counts_padding {
            let (before, after) = std::mem::take(&mut window.padding);
            length += before + after;
        }
        require_tabulable(positions)?;
        let counts: Vec<_> =
            (0..positions).map(|at| window.taps_inside(at, length).len() as i64).collect();
        if counts.iter().all(|&count| count == counts[0]) {
            uniform *= counts[0] as f64;
        } else {
            varying.push(aligned_at(
                node.builder().vector(&counts)?.cast(x.dtype())?,
                axis,
                x.rank(),
            )?);
        }
    }
    sums / varying.into_iter().try_fold(node.builder().scalar(x.dtype(), uniform)?, |a, b| a * b)
}

/// The `p`-norm, given how to sum.
fn lp<'p>(node: Node<'p>, sum: impl FnOnce(Expr<'p>) -> Result<Expr<'p>>) -> Result<Expr<'p>> {
    let x = require_float(node.input(0)?)?;
    // In the first version it is a float.
    let p = node.float_or("p", 2.0)?;
    ensure!(p > 0.0, "attribute \"p\" cannot be {p}");
    match p {
        1.0 => sum(x.unary(Unary::Abs)?),
        2.0 => root_of_squares(sum((x * x)?)?),
        p => flat_at_zero(sum(x.unary(Unary::Abs)?.binary(Binary::Pow, p)?)?)?
            .binary(Binary::Pow, 1.0 / p),
    }
}

fn max_pool(node: Node<'_>) -> Result<Outputs> {
    let x = node.input(0)?;
    let windows = pool_windows(node, x)?.sliding;
    let maxima = x.pool(Binary::Max, windows.clone())?;
    if !node.has_output(1) {
        return outputs([maxima]);
    }
    let positions = flat_positions(x, node.flag("storage_order")?)?;
    outputs([maxima, positions_of_maxima(x, maxima, positions, &windows)?])
}

/// The position of each element in the whole of `x`. Only spatial axes can be column-major.
fn flat_positions(x: Expr<'_>, is_column_major: bool) -> Result<Expr<'_>> {
    let (shape, rank) = (x.shape(), x.rank());
    let mut order: Shape = (0..rank).collect();
    if is_column_major {
        order[2..].reverse();
    }
    let strides = Layout::dense(&shape, &order).strides;
    let offsets =
        |axis: usize| iota_along(x.builder(), shape[axis], axis, rank)? * strides[axis] as i64;
    (1..rank).try_fold(offsets(0)?, |positions, axis| positions + offsets(axis))
}

/// For each window, the entry of `positions` under the first tap that holds the maximum.
pub fn positions_of_maxima<'p>(
    x: Expr<'p>,
    maxima: Expr<'p>,
    positions: Expr<'p>,
    windows: &[Window],
) -> Result<Expr<'p>> {
    let taps = product(windows.iter().map(|window| window.size));
    require_unrollable(taps, "taps")?;
    let mut padding = vec![Padding::default(); 2];
    padding.extend(windows.iter().map(|window| Padding::ends(window.padding)));
    let (x, positions) = (x.pad(padding.clone(), 0)?, positions.pad(padding, -1)?);
    let mut found = x.builder().scalar(positions.dtype(), -1)?;
    for mut tap in (0..taps).rev() {
        let mut spans = maxima.whole_spans();
        for (span, window) in spans[2..].iter_mut().zip(windows).rev() {
            let start = tap % window.size * window.dilation;
            *span = Span { start, step: window.stride as isize, len: span.len };
            tap /= window.size;
        }
        let (values, positions) = (x.slice(spans.clone())?, positions.slice(spans)?);
        let is_maximum = values.equal(maxima)?.binary(Binary::Or, values.is_nan())?;
        found =
            positions.where_else(is_maximum.binary(Binary::And, positions.greater(-1))?, found)?;
    }
    Ok(found)
}
