//! Sampling at coordinates that are data, and making such coordinates.

use tremula_ir::{Binary, Compare, DType, Expr, Result, Shape, Unary, ensure};

use super::conv::{biased, require_matching_ranks};
use super::util::{
    aligned_at, iota_along, is_finite, merged, product, require_float, require_unrollable, select,
    shape_of_min_rank, stack, to_shape, unsqueezed,
};
use super::window::{explicit_windows, tap_coordinates};
use super::{Operator, op};
use crate::node::Node;

pub(super) const OPERATORS: &[Operator] = &[
    op("GridSample", 16, 2, grid_sample)
        .with(
            "align_corners mode=linear|nearest|cubic|bilinear|bicubic \
             padding_mode=zeros|border|reflection",
        )
        .widened(),
    op("DeformConv", 19, 5, deformed_conv)
        .with("dilations group kernel_shape offset_group pads strides")
        .widened(),
    op("AffineGrid", 20, 2, affine_grid).with("align_corners").widened(),
];

/// For each point of the grid, one of the samples that it blends.
#[derive(Clone, Copy)]
struct Tap<'p> {
    index: Expr<'p>,
    weight: Expr<'p>,
}

fn grid_sample(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, grid) = (node.input(0)?, require_float(node.input(1)?)?);
    let (shape, rank, builder) = (shape_of_min_rank(x, 3)?, x.rank(), node.builder());
    let fits =
        grid.rank() == rank && (grid.shape()[0], grid.shape()[rank - 1]) == (shape[0], rank - 2);
    ensure!(fits && !shape[2..].contains(&0), "cannot sample {} on the grid {}", x.ty(), grid.ty());
    // The grid lists the innermost axis first.
    let along =
        |axis: usize| taps_along(node, select(grid, rank - 1, rank - 1 - axis)?, shape[axis]);
    let images = iota_along(builder, shape[0], 0, rank - 1)?;
    let wide = if x.dtype().is_float() { x.dtype() } else { DType::F64 };
    sampled(x.cast(wide)?, images, along)?.move_axis(rank - 1, 1)
}

/// Blends the pixels of `images` of `x` under the taps `along` each spatial axis. Channels come last.
fn sampled<'p>(
    x: Expr<'p>,
    images: Expr<'p>,
    along: impl Fn(usize) -> Result<Vec<Tap<'p>>>,
) -> Result<Expr<'p>> {
    let (rank, builder, dtype) = (x.rank(), x.builder(), x.dtype());
    let mut taps = vec![Tap { index: images, weight: builder.scalar(dtype, 1)? }];
    for (axis, size) in x.shape().into_iter().enumerate().skip(2) {
        let along = along(axis)?;
        require_unrollable(taps.len() * along.len(), "taps")?;
        let pairs = taps.iter().flat_map(|outer| along.iter().map(move |inner| (outer, inner)));
        let joined = pairs.map(|(outer, inner)| {
            let index = ((outer.index * size as i64)? + inner.index)?;
            Ok(Tap { index, weight: (outer.weight * inner.weight.cast(dtype))? })
        });
        taps = joined.collect::<Result<_>>()?;
    }
    let pixels = merged(x.move_axis(1, rank - 1)?, 0, rank - 2)?;
    taps.into_iter().try_fold(builder.scalar(dtype, 0)?, |sum, Tap { index, weight }| {
        let weight = unsqueezed(weight, weight.rank())?;
        // A sample that does not count must not bring in an infinity, but a finite one has a slope.
        let sample = pixels.gather(0, index)?;
        let counts = weight.compare(Compare::NotEqual, 0)?.max(is_finite(sample))?;
        sum + sample.where_else(counts, 0)? * weight
    })
}

/// The pixel nearest to `index` along an axis of `size`. One that is outside may count as zero.
fn clamped<'p>(
    (index, weight): (Expr<'p>, Expr<'p>),
    size: usize,
    is_zero_outside: bool,
) -> Result<Tap<'p>> {
    let inside = index.max(0)?.min(size as f64 - 1.0)?;
    let weight = if is_zero_outside { weight.where_else(inside.equal(index)?, 0)? } else { weight };
    Ok(Tap { index: inside.cast(DType::I64)?, weight })
}

/// A convolution whose taps are each moved by an offset.
fn deformed_conv(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, weights, offsets) = (require_float(node.input(0)?)?, node.input(1)?, node.input(2)?);
    require_matching_ranks(x, weights)?;
    let (shape, filters, rank) = (x.shape(), weights.shape(), x.rank() - 2);
    let (groups, bundles) = (node.count("group", Some(1))?, node.count("offset_group", Some(1))?);
    let (batch, channels, windows) = (shape[0], shape[1], explicit_windows(node, &filters[2..])?);
    let grid = windows.iter().zip(&shape[2..]).map(|(window, &length)| window.positions(length));
    let (grid, taps) = (grid.collect::<Result<Shape>>()?, filters[2..].iter().product());
    let has_shape = |x: Expr<'_>, depth| {
        x.shape()[..] == [&[batch, product([bundles, taps, depth])], &grid[..]].concat()
    };
    let fits = product([groups, filters[1]]) == channels
        && filters[0].is_multiple_of(groups)
        && channels.is_multiple_of(bundles)
        && !shape[2..].contains(&0)
        && has_shape(offsets, rank)
        && node.optional(4)?.is_none_or(|mask| has_shape(mask, 1));
    ensure!(
        fits,
        "{}, {} and the offsets {} do not fit together",
        x.ty(),
        weights.ty(),
        offsets.ty()
    );
    // Each bundle of channels, which shares its offsets, is an image of its own.
    let (images, points) = (product([batch, bundles]), grid.iter().product());
    let offsets = offsets.reshape(&[images, taps, rank, points])?;
    let starts = tap_coordinates(x, &windows, &grid)?;
    let along = |axis: usize| {
        let start = (starts[axis - 2] - windows[axis - 2].padding.0 as i64)?.cast(x.dtype())?;
        let around = neighbours((select(offsets, 2, axis - 2)? + start)?, "linear")?;
        around.into_iter().map(|tap| clamped(tap, shape[axis], true)).collect()
    };
    let bundled = x.reshape(&[&[images, channels / bundles], &shape[2..]].concat())?;
    let mut samples = sampled(bundled, iota_along(node.builder(), images, 0, 3)?, along)?;
    if let Some(mask) = node.optional(4)? {
        samples = (samples * mask.reshape(&[images, taps, points, 1]))?;
    }
    let columns = samples.move_axis(3, 1)?.reshape(&[batch, groups, filters[1] * taps, points])?;
    let y = weights.reshape(&[groups, filters[0] / groups, filters[1] * taps])?.matmul(columns)?;
    biased(y.reshape(&[&[batch, filters[0]], &grid[..]].concat())?, node.optional(3)?)
}

/// The samples along an axis of `size` for coordinates that run from -1 to 1.
fn taps_along<'p>(node: Node<'p>, coordinates: Expr<'p>, size: usize) -> Result<Vec<Tap<'p>>> {
    let (last, aligns_corners) = (size as f64 - 1.0, node.flag("align_corners")?);
    // The image spans `low..low + span`: from centre to centre, or from edge to edge.
    let (low, span) = if aligns_corners { (0.0, last) } else { (-0.5, last + 1.0) };
    let at = (((coordinates + 1)? * (span / 2.0))? + low)?;
    let padding = node.text_or("padding_mode", "zeros")?;
    let tap = |(mut index, weight): (Expr<'p>, Expr<'p>)| {
        if padding == "reflection" && span > 0.0 {
            let phase =
                ((index - low)?.unary(Unary::Abs)? + span)?.binary(Binary::Rem, 2.0 * span)?;
            index = ((phase - span)?.unary(Unary::Abs)? + low)?;
        }
        clamped((index, weight), size, padding == "zeros")
    };
    neighbours(at, node.text_or("mode", "linear")?)?.into_iter().map(tap).collect()
}

/// The whole coordinates around `at`, with their weights.
fn neighbours<'p>(at: Expr<'p>, mode: &str) -> Result<Vec<(Expr<'p>, Expr<'p>)>> {
    const A: f64 = -0.75;
    if mode == "nearest" {
        return Ok(vec![(at.unary(Unary::Round)?, at.builder().full(&at.ty(), 1)?)]);
    }
    let below = at.unary(Unary::Floor)?;
    let past = (at - below)?;
    let (above, short) = ((below + 1)?, (1.0 - past)?);
    if mode.ends_with("linear") {
        return Ok(vec![(below, short), (above, past)]);
    }
    // Keys' kernel at the distances `d` and `1 + d`.
    let near = |d: Expr<'p>| (((d * (A + 2.0))? - (A + 3.0))? * (d * d))? + 1;
    let far = |d: Expr<'p>, rest: Expr<'p>| ((d * A)? * rest)? * rest;
    Ok(vec![
        ((below - 1)?, far(past, short)?),
        (below, near(past)?),
        (above, near(short)?),
        ((above + 1)?, far(short, past)?),
    ])
}

fn affine_grid(node: Node<'_>) -> Result<Expr<'_>> {
    let (theta, size) = (require_float(node.input(0)?)?, to_shape(&node.known_ints(1)?)?);
    let (rank, builder) = (size.len().saturating_sub(2), node.builder());
    let fits = rank > 0 && theta.shape()[..] == [size[0], rank, rank + 1];
    ensure!(fits, "{} is not a transform for the size {size:?}", theta.ty());
    let (lengths, mut coordinates) = (&size[2..], Vec::new());
    for (axis, &length) in lengths.iter().enumerate().rev() {
        let steps = (builder.iota(length)?.cast(theta.dtype())? * 2)?;
        let along = match node.flag("align_corners")? {
            true => (steps / (length as f64 - 1.0).max(1.0))? - 1,
            false => ((steps + 1)? / length as f64)? - 1,
        };
        coordinates.push(aligned_at(along?, axis, rank)?.broadcast_to(lengths)?);
    }
    coordinates.push(builder.full(&theta.ty().with_shape(lengths), 1)?);
    let points = merged(stack(&coordinates, rank)?, 0, rank - 1)?;
    points.matmul(theta.transpose_matrices()?)?.reshape(&[&size[..1], lengths, &[rank]].concat())
}
