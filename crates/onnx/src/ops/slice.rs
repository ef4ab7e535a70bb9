//! Ops that cut tensors, join them and pad them.

use tremula_ir::ops::Padding;
use tremula_ir::{Binary, Expr, Result, Scalar, Shape, Span, Unary, ensure};

use super::elementwise::floored_remainder;
use super::util::{resolve_axes, to_size};
use super::{Operator, Outputs, VARIADIC, general, op, outputs};
use crate::node::{Node, required, resolve_axis};

pub(super) const OPERATORS: &[Operator] = &[
    op("Slice", 1, 5, slice).with("starts ends axes"),
    general("Split", 1, 2, split).with("axis split num_outputs"),
    op("Concat", 1, VARIADIC, concat).with("axis"),
    op("Pad", 1, 4, pad).with("pads paddings value mode=constant|reflect|edge|wrap"),
    op("CenterCropPad", 18, 2, center_crop_pad).with("axes"),
];

/// The axes that are listed, or else the first `count`.
fn axes_or_first(axes: Option<Vec<i64>>, count: usize, rank: usize) -> Result<Shape> {
    resolve_axes(&axes.unwrap_or_else(|| (0..count as i64).collect()), rank)
}

pub(super) fn slice(node: Node<'_>) -> Result<Expr<'_>> {
    let x = node.input(0)?;
    let starts = required(node.ints_from(1, "starts")?, "starts")?;
    let ends = required(node.ints_from(2, "ends")?, "ends")?;
    let axes = axes_or_first(node.ints_from(3, "axes")?, starts.len(), x.rank())?;
    let steps = node.ints_from(4, "steps")?.unwrap_or_else(|| vec![1; starts.len()]);
    ensure!(
        [ends.len(), axes.len(), steps.len()] == [starts.len(); 3] && !steps.contains(&0),
        "cannot slice the axes {axes:?} from {starts:?} to {ends:?} by {steps:?}"
    );
    let mut spans = x.whole_spans();
    for (index, &axis) in axes.iter().enumerate() {
        spans[axis] = clamped_span(starts[index], ends[index], steps[index], spans[axis].len);
    }
    x.slice(spans)
}

/// The indices that a slice takes from an axis of `size`.
pub fn clamped_span(start: i64, end: i64, step: i64, size: usize) -> Span {
    let size = size as i64;
    let [start, end] = [start, end].map(|index| if index < 0 { index + size } else { index });
    let (start, distance) = if step > 0 || size == 0 {
        let start = start.clamp(0, size);
        (start, end.clamp(0, size) - start)
    } else {
        let start = start.clamp(0, size - 1);
        (start, start - end.clamp(-1, size - 1))
    };
    match (distance.max(0) as u64).div_ceil(step.unsigned_abs()) as usize {
        0 => Span::new(0, 0),
        1 => Span::new(start as usize, 1),
        len => Span { start: start as usize, step: step as isize, len },
    }
}

/// Cuts `x` along `axis` into parts of `sizes`, which must fill it.
pub(super) fn split_into<'p>(x: Expr<'p>, axis: usize, sizes: &[i64]) -> Result<Vec<Expr<'p>>> {
    let total: i128 = sizes.iter().map(|&size| i128::from(size)).sum();
    ensure!(
        total == x.shape()[axis] as i128,
        "cannot split axis {axis} of {} into {sizes:?}",
        x.ty()
    );
    let (mut parts, mut start) = (Vec::new(), 0);
    for &size in sizes {
        let span = Span::new(start, to_size(size)?);
        parts.push(x.narrow(axis, span)?);
        start += span.len;
    }
    Ok(parts)
}

/// The sizes of `count` parts of `whole`, each of size `part` as long as that lasts.
pub(super) fn chunk_sizes(whole: usize, part: usize, count: usize) -> Vec<i64> {
    let size = |index: usize| whole.saturating_sub(index.saturating_mul(part)).min(part) as i64;
    (0..count).map(size).collect()
}

fn split(node: Node<'_>) -> Result<Outputs> {
    let (x, count) = (node.input(0)?, node.output_count());
    let axis = node.axis(0, x.rank())?;
    let declared = node.count("num_outputs", Some(count as i64))?;
    ensure!(declared == count, "num_outputs is {declared}, but there are {count} outputs");
    let whole = x.shape()[axis];
    let given = match node.opset() {
        // In the first version the sizes are of the data's type.
        1 if node.has_input(1) => Some(node.known(1)?.scalars().map(Scalar::to_i64).collect()),
        _ => node.ints_from(1, "split")?,
    };
    let sizes = given.filter(|sizes| !sizes.is_empty()).unwrap_or_else(|| {
        // Only from opset 18 on may the last part be smaller.
        let part = if node.opset() < 18 { whole / count } else { whole.div_ceil(count) };
        chunk_sizes(whole, part, count)
    });
    ensure!(sizes.len() == count, "there are {count} outputs for the sizes {sizes:?}");
    outputs(split_into(x, axis, &sizes)?)
}

fn concat(node: Node<'_>) -> Result<Expr<'_>> {
    let parts = node.inputs()?;
    let axis = resolve_axis(
        required(node.int("axis")?.or((node.opset() < 4).then_some(1)), "axis")?,
        parts[0].rank(),
    )?;
    if let [only] = parts[..] { Ok(only) } else { node.builder().concat(&parts, axis) }
}

fn pad(node: Node<'_>) -> Result<Expr<'_>> {
    let (name, other) = if node.opset() < 2 { ("paddings", "pads") } else { ("pads", "paddings") };
    ensure!(node.ints(other)?.is_none(), "in opset {} it has no {other:?}", node.opset());
    let (x, pads) = (node.input(0)?, required(node.ints_from(1, name)?, name)?);
    let axes = axes_or_first(node.ints_from(3, "axes")?, x.rank(), x.rank())?;
    ensure!(pads.len() == 2 * axes.len(), "the pads {pads:?} do not match {} axes", axes.len());
    let ends = axes.iter().enumerate().map(|(i, &axis)| (axis, pads[i], pads[axes.len() + i]));
    let (x, padding) = crop(x, ends)?;
    match node.text_or("mode", "constant")? {
        // Some exporters leave the value out by giving an empty tensor.
        "constant" => match node.optional(2)?.filter(|value| value.count() > 0) {
            Some(value) => x.pad(padding, value.reshape(&[])),
            None => x.pad(padding, node.float_or("value", 0.0)?),
        },
        mode => (padding.into_iter().enumerate())
            .try_fold(x, |x, (axis, padding)| pad_from_within(x, axis, padding, mode)),
    }
}

/// Applies the negative amounts among `(axis, before, after)`, and returns the rest as padding.
fn crop(
    x: Expr<'_>,
    ends: impl Iterator<Item = (usize, i64, i64)>,
) -> Result<(Expr<'_>, Vec<Padding>)> {
    let (mut spans, mut padding) = (x.whole_spans(), vec![Padding::default(); x.rank()]);
    for (axis, before, after) in ends {
        let size = spans[axis].len as i128;
        let (start, end) = (-i128::from(before), size + i128::from(after));
        ensure!(start <= end, "cannot pad axis {axis} of {} by {before} and {after}", x.ty());
        let (first, last) = (start.clamp(0, size), end.clamp(0, size));
        spans[axis] = Span::new(first as usize, (last - first) as usize);
        let added_before = (end.min(0) - start).max(0);
        let added_after = end - start - (last - first) - added_before;
        padding[axis] = Padding::ends((added_before as usize, added_after as usize));
    }
    Ok((x.slice(spans)?, padding))
}

/// Pads one axis with copies of its own elements.
pub fn pad_from_within<'p>(
    x: Expr<'p>,
    axis: usize,
    padding: Padding,
    mode: &str,
) -> Result<Expr<'p>> {
    let (Padding { before, after, .. }, size) = (padding, x.shape()[axis]);
    if (before, after) == (0, 0) {
        return Ok(x);
    }
    ensure!(size > 0, "cannot pad the empty axis {axis} of {} in mode {mode:?}", x.ty());
    let (builder, last) = (x.builder(), size as i64 - 1);
    let positions =
        (builder.iota(size.saturating_add(before).saturating_add(after))? - before as i64)?;
    let sources = match mode {
        "wrap" => floored_remainder(positions, builder.scalar(positions.dtype(), size as i64)?)?,
        "reflect" if size > 1 => {
            let phase = (positions.unary(Unary::Abs)? + last)?.binary(Binary::Rem, 2 * last)?;
            (phase - last)?.unary(Unary::Abs)?
        }
        _ => positions.max(0)?.min(last)?,
    };
    // The bulk is a plain copy, and only the margins are gathered.
    let margin = |start, len| x.gather(axis, sources.narrow(0, Span::new(start, len))?);
    let parts = [margin(0, before)?, x, margin(before + size, after)?];
    let parts: Vec<_> = parts.into_iter().filter(|part| part.shape()[axis] > 0).collect();
    builder.concat(&parts, axis)
}

fn center_crop_pad(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, sizes) = (node.input(0)?, node.known_ints(1)?);
    let axes = axes_or_first(node.ints("axes")?.map(<[i64]>::to_vec), x.rank(), x.rank())?;
    let fits = axes.len() == sizes.len() && sizes.iter().all(|&size| size >= 0);
    ensure!(fits, "cannot give the axes {axes:?} the sizes {sizes:?}");
    let ends = axes.into_iter().zip(sizes).map(|(axis, size)| {
        let growth = size - x.shape()[axis] as i64;
        (axis, growth / 2, growth - growth / 2)
    });
    let (x, padding) = crop(x, ends)?;
    x.pad(padding, 0)
}
