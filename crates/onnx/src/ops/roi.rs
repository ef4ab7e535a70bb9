//! Pooling over regions whose corners are data.

use tremula_ir::{Binary, DType, Error, Expr, Result, Span, Unary, ensure};

use super::indexing::{checked, unwrapped};
use super::util::{dims, iota_along, merged, require_float, require_tabulable, select, unsqueezed};
use super::window::sizes;
use super::{Operator, op};
use crate::node::{Node, required};

pub(super) const OPERATORS: &[Operator] = &[
    op("RoiAlign", 10, 3, roi_align)
        .with(
            "coordinate_transformation_mode=half_pixel|output_half_pixel mode=avg|max \
             output_height output_width sampling_ratio spatial_scale",
        )
        .widened(),
    op("MaxRoiPool", 1, 2, max_roi_pool).with("pooled_shape spatial_scale").widened(),
];

/// With adaptive sampling, a region this many times as large as the image fails the run.
const MAX_OVERHANG: usize = 2;

/// With more taps along an axis, as adaptive sampling has, a product over all pixels is cheaper.
const MAX_GATHERED_TAPS: usize = 8;

/// The pixels along one axis that each bin reads, as `[regions, bins, taps]`.
struct Taps<'p> {
    index: Expr<'p>,
    weight: Expr<'p>,
}

fn roi_align(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, boxes) = (require_float(node.input(0)?)?, require_float(node.input(1)?)?);
    let ([batch, channels, height, width], [regions, corners]) = (dims(x)?, dims(boxes)?);
    ensure!(corners == 4 && x.count() > 0, "cannot pool {} over {}", x.ty(), boxes.ty());
    let (high, wide) =
        (node.count("output_height", Some(1))?, node.count("output_width", Some(1))?);
    let averages = node.text_or("mode", "avg")? == "avg";
    let mut rows = taps(node, (boxes.cast(x.dtype())?, 1), (height, high), averages)?;
    let columns = taps(node, (boxes.cast(x.dtype())?, 0), (width, wide), averages)?;
    let images = checked(unwrapped(node.input(2)?.reshape(&[regions, 1, 1])?, batch)?, batch)?;
    rows.index = ((images * height as i64)? + rows.index)?;
    let pixels = x.move_axis(1, 3)?;
    let pooled = if averages && rows.count().max(columns.count()) <= MAX_GATHERED_TAPS {
        let pixels = pixels.reshape(&[batch * height * width, channels])?;
        mean_of_samples(pixels, &rows, &columns, width)?
    } else if averages {
        // A mean is separable, so it is one product along each axis.
        let lines = pixels.reshape(&[batch * height, width * channels])?;
        let lines = rows.matrix(batch * height)?.matmul(lines)?;
        let lines = lines.reshape(&[regions, high, width, channels])?;
        unsqueezed(columns.matrix(width)?, 1)?.matmul(lines)?
    } else {
        let down = |x| Expr::reshape(x, &[regions, high, 1, x.shape()[2], 1]);
        let across = |x| Expr::reshape(x, &[regions, 1, wide, 1, x.shape()[2]]);
        let index = ((down(rows.index)? * width as i64)? + across(columns.index))?;
        let weight = unsqueezed((down(rows.weight)? * across(columns.weight))?, 5)?;
        let samples = pixels.reshape(&[batch * height * width, channels])?.gather(0, index)?;
        (samples * weight)?.reduce(Binary::Max, &[3, 4])?
    };
    pooled.reshape(&[regions, high, wide, channels])?.move_axis(3, 1)
}

/// The weighted sum of the rows of `pixels` under the taps, as `[regions, high, wide, channels]`.
fn mean_of_samples<'p>(
    pixels: Expr<'p>,
    rows: &Taps<'p>,
    columns: &Taps<'p>,
    width: usize,
) -> Result<Expr<'p>> {
    let mut sum = pixels.builder().scalar(pixels.dtype(), 0)?;
    for row in 0..rows.count() {
        let down = |x| unsqueezed(select(x, 2, row)?, 2);
        for column in 0..columns.count() {
            let across = |x| unsqueezed(select(x, 2, column)?, 1);
            let index = ((down(rows.index)? * width as i64)? + across(columns.index))?;
            let weight = unsqueezed((down(rows.weight)? * across(columns.weight))?, 3)?;
            sum = (sum + pixels.gather(0, index)? * weight)?;
        }
    }
    Ok(sum)
}

impl<'p> Taps<'p> {
    fn count(&self) -> usize {
        self.index.shape()[2]
    }

    /// The weight of every pixel, as `[regions, bins, size]`.
    fn matrix(&self, size: usize) -> Result<Expr<'p>> {
        let is_read = unsqueezed(self.index, 3)?.equal(self.index.builder().iota(size)?)?;
        select(unsqueezed(self.weight, 3)?.where_else(is_read, 0)?.sum(&[2])?, 2, 0)
    }
}

/// The taps for `bins` bins of an axis of `size`, whose start is in column `first` of the boxes.
fn taps<'p>(
    node: Node<'p>,
    (boxes, first): (Expr<'p>, usize),
    (size, bins): (usize, usize),
    averages: bool,
) -> Result<Taps<'p>> {
    let (builder, dtype) = (node.builder(), boxes.dtype());
    let usual = if node.opset() < 16 { "output_half_pixel" } else { "half_pixel" };
    let is_centred = node.text_or("coordinate_transformation_mode", usual)? == "half_pixel";
    let scale = node.float_or("spatial_scale", 1.0)?;
    let edge = |column| {
        let edge = select(boxes, 1, column)?.stop_gradient()?.reshape(&[boxes.shape()[0], 1, 1])?;
        (edge * scale)? - if is_centred { 0.5 } else { 0.0 }
    };
    let (start, length) = (edge(first)?, (edge(first + 2)? - edge(first))?);
    let bin = (if is_centred { length } else { length.max(1)? } / bins as f64)?;
    let (most, count) = match node.int_or("sampling_ratio", 0)? {
        ..=0 => {
            let most = (MAX_OVERHANG * size).div_ceil(bins);
            let count = bin.unary(Unary::Ceil)?.max(0)?.cast(DType::I64)?;
            (most, checked(count, most + 1)?.cast(dtype)?)
        }
        ratio => (node.count("sampling_ratio", None)?, builder.scalar(dtype, ratio)?),
    };
    // The samples beyond a bin's count repeat its last one, which a maximum does not notice.
    let (sample, divisor) = (builder.iota(most)?.cast(dtype)?, count.max(1)?);
    let within = ((sample.min(count - 1)? + 0.5)? / divisor)?;
    let at = (start + (iota_along(builder, bins, 1, 3)?.cast(dtype)? + within)? * bin)?;
    let is_outside = at.less(-1)?.binary(Binary::Or, at.greater(size as f64))?;
    let share = match averages {
        true => (sample.less(count)?.cast(dtype)? / divisor)?,
        false => count.min(1)?,
    };
    let (share, at) = (share.zero_where(is_outside)?, at.max(0)?.min(size as f64 - 1.0)?);
    let below = at.unary(Unary::Floor)?;
    let (above, past) = ((below + 1)?.min(size as f64 - 1.0)?, (at - below)?);
    Ok(Taps {
        index: builder.concat(&[below, above], 2)?.cast(DType::I64)?,
        weight: builder.concat(&[((1.0 - past)? * share)?, (past * share)?], 2)?,
    })
}

/// Any run of pixels is covered by two whose length is a power of two. With the maxima of all such
/// runs at hand, a bin of any size is four look-ups.
fn max_roi_pool(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, boxes) = (require_float(node.input(0)?)?, require_float(node.input(1)?)?);
    let ([batch, _, height, width], [regions, columns]) = (dims(x)?, dims(boxes)?);
    ensure!(columns == 5 && x.count() > 0, "cannot pool {} over {}", x.ty(), boxes.ty());
    required(node.ints("pooled_shape")?, "pooled_shape")?;
    let bins = sizes(node, "pooled_shape", 2, 0, 1)?;
    let (maxima, down) = maxima_of_runs(x.move_axis(1, 3)?, 1)?;
    let (maxima, across) = maxima_of_runs(maxima, 2)?;
    let runs = |covers, column, size, bins| {
        let (start, len) = whole_bins(node, (boxes.stop_gradient()?, column), (size, bins))?;
        Ok::<_, Error>(((unsqueezed(start, 2)? + Expr::gather(covers, 0, len))?, len))
    };
    let ((rows, high), (columns, wide)) =
        (runs(down, 2, height, bins[0])?, runs(across, 1, width, bins[1])?);
    let images = select(boxes, 1, 0)?.cast(DType::I64)?.reshape(&[regions, 1, 1])?;
    let [_, tall, broad, _] = dims(maxima)?;
    let rows =
        ((checked(unwrapped(images, batch)?, batch)? * tall as i64)? + rows.min(tall as i64 - 1))?;
    let positions = ((rows.reshape(&[regions, bins[0], 1, 2, 1])? * broad as i64)?
        + columns.min(broad as i64 - 1)?.reshape(&[regions, 1, bins[1], 1, 2]))?;
    let pooled = merged(maxima, 0, 2)?.gather(0, positions)?.reduce(Binary::Max, &[3, 4])?;
    let is_empty = unsqueezed(high, 2)?.min(unsqueezed(wide, 1))?.equal(0)?;
    merged(pooled, 3, 5)?.zero_where(unsqueezed(is_empty, 3)?)?.move_axis(3, 1)
}

/// The maxima of all runs of 1, 2, 4.. elements along `axis`, one length after another, and for each
/// length up to the axis's, where the two runs that cover it from the first element on are.
fn maxima_of_runs(x: Expr<'_>, axis: usize) -> Result<(Expr<'_>, Expr<'_>)> {
    let size = x.shape()[axis];
    require_tabulable(size)?;
    let (mut levels, mut starts) = (vec![x], vec![0]);
    for level in 0..size.ilog2() as usize {
        let (shorter, count) = (levels[level], levels[level].shape()[axis]);
        let half = |start| shorter.narrow(axis, Span::new(start, count - (1 << level)));
        levels.push(half(0)?.max(half(1 << level))?);
        starts.push(starts[level] + count);
    }
    let cover = |len: usize| {
        let level = len.max(1).ilog2() as usize;
        [starts[level], starts[level] + len.saturating_sub(1 << level)].map(|at| at as i64)
    };
    let covers = x.builder().vector(&(0..=size).flat_map(cover).collect::<Vec<_>>())?;
    Ok((x.builder().concat(&levels, axis)?, covers.reshape(&[size + 1, 2])?))
}

/// The first pixel and the length of each bin, as `[regions, bins]`. See [`taps`] for the arguments.
fn whole_bins<'p>(
    node: Node<'p>,
    (boxes, first): (Expr<'p>, usize),
    (size, bins): (usize, usize),
) -> Result<(Expr<'p>, Expr<'p>)> {
    let edge = |column| {
        let at = (boxes.narrow(1, Span::new(column, 1))? * node.float_or("spatial_scale", 1.0)?)?;
        (at.unary(Unary::Abs)? + 0.5)?.unary(Unary::Floor)? * at.unary(Unary::Sign)
    };
    let (start, numbers) = (edge(first)?, node.builder().iota(bins)?.cast(boxes.dtype())?);
    let bin = (((edge(first + 2)? - start)? + 1)?.max(1)? / bins as f64)?;
    let pixel = |number: Expr<'p>, round| {
        ((number * bin)?.unary(round)? + start)?.max(0)?.min(size as f64)?.cast(DType::I64)
    };
    let (from, to) = (pixel(numbers, Unary::Floor)?, pixel((numbers + 1)?, Unary::Ceil)?);
    Ok((from, (to - from)?.max(0)?))
}
