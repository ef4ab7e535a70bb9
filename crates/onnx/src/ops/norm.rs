//! Normalisations.

use tremula_ir::ops::LayerNorm;
use tremula_ir::{Binary, DType, Expr, Real, Result, Shape, Unary, Window, ensure};

use super::reduce::l2_norm;
use super::roots::root_of_squares;
use super::util::{
    merged, per_channel, plus, repeated, require_float, resolve_axes, shape_of_min_rank,
};
use super::{Operator, Outputs, general, op, outputs};
use crate::node::Node;

const TRAILING: &str = "axis epsilon stash_type:type";

pub(super) const OPERATORS: &[Operator] = &[
    op("InstanceNormalization", 1, 3, instance_norm).with("epsilon").widened(),
    op("GroupNormalization", 18, 3, group_norm)
        .with("epsilon num_groups stash_type:type")
        .widened(),
    // ONNX Runtime's optimizer puts these two in the default domain, whatever its version.
    general("LayerNormalization", 1, 3, |node| layer_norm(node, true)).with(TRAILING),
    general("SimplifiedLayerNormalization", 1, 2, |node| layer_norm(node, false)).with(TRAILING),
    op("RMSNormalization", 23, 2, |node| trailing_norm(node, false)).with(TRAILING),
    op("LpNormalization", 1, 1, lp_norm).with("axis p=1|2").widened(),
    op("MeanVarianceNormalization", 9, 1, mean_variance_norm).with("axes epsilon").widened(),
    op("LRN", 1, 1, local_response_norm).with("alpha beta bias size").widened(),
];

/// The mean and the biased variance along some axes, which they keep with size 1.
#[derive(Clone, Copy)]
pub(super) struct Moments<'p> {
    pub mean: Expr<'p>,
    variance: Expr<'p>,
    centred: Expr<'p>,
}

impl<'p> Moments<'p> {
    pub fn of(x: Expr<'p>, axes: impl IntoIterator<Item = usize>) -> Result<Self> {
        let axes: Shape = axes.into_iter().collect();
        let mean = require_float(x)?.mean(&axes)?;
        let centred = (x - mean)?;
        Ok(Self { mean, variance: (centred * centred)?.mean(&axes)?, centred })
    }

    pub fn inverse_deviation(self, node: Node<'p>) -> Result<Expr<'p>> {
        1.0 / deviation(node, self.variance)?
    }
}

/// The type to compute numbers of `dtype` in. A `stash_type` can raise it, but not lower it.
pub(super) fn stash_type(node: Node<'_>, dtype: DType) -> Result<DType> {
    let is_double = dtype.is_float() && node.dtype("stash_type")? == Some(DType::F64);
    Ok(if is_double { DType::F64 } else { dtype.computed_as() })
}

pub(super) fn epsilon(node: Node<'_>) -> Result<f64> {
    node.float_or("epsilon", 1e-5)
}

pub(super) fn deviation<'p>(node: Node<'p>, variance: Expr<'p>) -> Result<Expr<'p>> {
    (variance + epsilon(node)?)?.unary(Unary::Sqrt)
}

/// `x` with mean 0 and variance 1 along `axes`.
pub(super) fn normalised<'p>(node: Node<'p>, x: Expr<'p>, axes: &[usize]) -> Result<Expr<'p>> {
    x.normalise(axes, epsilon(node)?)
}

/// `[batch, channels, ..]` as `[batch, groups, elements]`.
pub fn grouped(x: Expr<'_>, groups: usize) -> Result<Expr<'_>> {
    let shape = shape_of_min_rank(require_float(x)?, 2)?;
    ensure!(shape[1].is_multiple_of(groups), "{} has not {groups} groups of channels", x.ty());
    x.reshape(&[shape[0], groups, shape[1] / groups * shape[2..].iter().product::<usize>()])
}

/// `x · scale + bias`, with one scale and one bias for each channel.
pub(super) fn channel_affine<'p>(x: Expr<'p>, scale: Expr<'p>, bias: Expr<'p>) -> Result<Expr<'p>> {
    (x * per_channel(scale, x))? + per_channel(bias, x)
}

fn instance_norm(node: Node<'_>) -> Result<Expr<'_>> {
    let x = node.input(0)?;
    let axes: Shape = (2..x.rank()).collect();
    channel_affine(normalised(node, require_float(x)?, &axes)?, node.input(1)?, node.input(2)?)
}

fn group_norm(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, groups) = (node.input(0)?, node.count("num_groups", None)?);
    let stashed = grouped(x, groups)?.cast(stash_type(node, x.dtype())?)?;
    let standardised = normalised(node, stashed, &[2])?.reshape(&x.shape())?.cast(x.dtype())?;
    // Before opset 21 there is one scale and one bias for each group.
    let parameter = |index| match node.opset() {
        ..21 => repeated(node.input(index)?.reshape(&[groups])?, 0, x.shape()[1] / groups),
        _ => node.input(index),
    };
    channel_affine(standardised, parameter(1)?, parameter(2)?)
}

/// Normalises over the node's axis and all later ones, then scales and shifts.
fn trailing_norm(node: Node<'_>, centre: bool) -> Result<Expr<'_>> {
    let (x, scale, bias) = (node.input(0)?, node.input(1)?, node.optional(2)?);
    let (shape, axis) = (x.shape(), node.axis(-1, x.rank())?);
    let (op, rows) =
        (LayerNorm { epsilon: Real(epsilon(node)?), centre }, merged(x, axis, x.rank() - 1)?);
    let row_shape = &shape[axis..];
    let fits_a_row = |p: Expr<'_>| p.dtype() == x.dtype() && p.rank() <= row_shape.len();
    let stash = stash_type(node, x.dtype())?;
    if stash == x.dtype().computed_as() && fits_a_row(scale) && bias.is_none_or(fits_a_row) {
        let as_row = |p| merged(Expr::broadcast_to(p, row_shape)?, 0, row_shape.len() - 1);
        return rows
            .layer_norm(op, Some(as_row(scale)?), bias.map(as_row).transpose()?)?
            .reshape(&shape);
    }
    let wide = scale.dtype().computed_as();
    let normalised = rows.cast(stash)?.layer_norm(op, None, None)?.reshape(&shape)?.cast(wide)?;
    let spread = |p| Expr::cast(p, wide)?.broadcast_to(&shape);
    plus((normalised * spread(scale))?, bias.map(spread).transpose()?)?.cast(scale.dtype())
}

/// The mean and the reciprocal of the deviation over the axes from `first` on.
pub(super) fn statistics(
    x: Expr<'_>,
    first: usize,
    centre: bool,
    epsilon: f64,
) -> Result<[Expr<'_>; 2]> {
    let axes: Shape = (first..x.rank()).collect();
    let mean = x.mean(&axes)?;
    let (mean, centred) = if centre { (mean, (x - mean)?) } else { (mean.zeros_like()?, x) };
    Ok([mean, (1.0 / ((centred * centred)?.mean(&axes)? + epsilon)?.unary(Unary::Sqrt)?)?])
}

fn layer_norm(node: Node<'_>, centre: bool) -> Result<Outputs> {
    let y = trailing_norm(node, centre)?;
    if !node.has_output(1) && !node.has_output(2) {
        return outputs([y]);
    }
    let x = node.input(0)?;
    let x = x.cast(stash_type(node, x.dtype())?)?;
    let dtype = node.dtype("stash_type")?.unwrap_or(DType::F32);
    let [mean, factor] = statistics(x, node.axis(-1, x.rank())?, centre, epsilon(node)?)?;
    outputs([y].into_iter().chain(centre.then_some(mean.cast(dtype)?)).chain([factor.cast(dtype)?]))
}

fn lp_norm(node: Node<'_>) -> Result<Expr<'_>> {
    let x = require_float(node.input(0)?)?;
    let axes = [node.axis(-1, x.rank())?];
    let norm = if node.int_or("p", 2)? == 1 {
        x.unary(Unary::Abs)?.sum(&axes)?
    } else {
        l2_norm(x, &axes)?
    };
    // Dividing by zero would spoil the gradient, even though the quotient is not chosen.
    let is_zero = norm.equal(0)?;
    (x / node.builder().scalar(x.dtype(), 1)?.where_else(is_zero, norm))?.zero_where(is_zero)
}

fn mean_variance_norm(node: Node<'_>) -> Result<Expr<'_>> {
    let x = node.input(0)?;
    let moments = match node.ints("axes")?.unwrap_or(&[0, 2, 3]) {
        [] => Moments::of(x, 0..x.rank())?,
        axes => Moments::of(x, resolve_axes(axes, x.rank())?)?,
    };
    moments.centred / (root_of_squares(moments.variance)? + node.float_or("epsilon", 1e-9)?)
}

fn local_response_norm(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, size) = (require_float(node.input(0)?)?, node.count("size", None)?);
    let shape = shape_of_min_rank(x, 2)?;
    if x.count() == 0 {
        return Ok(x);
    }
    // The channels become a spatial axis to pool along.
    let squares = (x * x)?.reshape(&[shape[0], 1, shape[1], shape[2..].iter().product()])?;
    let across = Window { padding: ((size - 1) / 2, size / 2), ..Window::of_size(size) };
    let sums = squares.pool(Binary::Add, vec![across, Window::of_size(1)])?.reshape(&shape)?;
    let base =
        ((sums * (node.float_or("alpha", 1e-4)? / size as f64))? + node.float_or("bias", 1.0)?)?;
    x / base.binary(Binary::Pow, node.float_or("beta", 0.75)?)
}
