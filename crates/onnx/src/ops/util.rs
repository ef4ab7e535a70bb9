//! Small pieces of graph and of shape arithmetic that several families share.

use tremula_ir::ops::Padding;
use tremula_ir::{
    Builder, DType, Error, Expr, Operand, Result, Scalar, Shape, Span, Unary, ensure,
};

use crate::frame::require_supported_rank;
use crate::node::resolve_axis;

/// The most pieces that one op is unrolled into: taps, phases, parts or time steps.
const MAX_UNROLLED: usize = 1 << 16;

/// Fails if an op would be unrolled into too many `pieces`.
pub fn require_unrollable(count: usize, pieces: &str) -> Result<()> {
    if count > MAX_UNROLLED {
        return Err(Error::unsupported(format!(
            "it has {count} {pieces}; the limit is {MAX_UNROLLED}"
        )));
    }
    Ok(())
}

/// Tables with an entry for each position along an axis are worked out at import, up to this size.
pub(super) fn require_tabulable(entries: usize) -> Result<()> {
    const MAX_ENTRIES: usize = 1 << 24;
    if entries > MAX_ENTRIES {
        let problem =
            format!("it needs a table of {entries} positions; the limit is {MAX_ENTRIES}");
        return Err(Error::unsupported(problem));
    }
    Ok(())
}

/// Distinct axes of a tensor of `rank`, in the order given.
pub fn resolve_axes(axes: &[i64], rank: usize) -> Result<Shape> {
    let mut resolved = Shape::new();
    for &axis in axes {
        let axis = resolve_axis(axis, rank)?;
        ensure!(!resolved.contains(&axis), "the axes {axes:?} repeat");
        resolved.push(axis);
    }
    Ok(resolved)
}

/// `number`, which must not be negative.
pub fn to_size(number: i64) -> Result<usize> {
    usize::try_from(number).map_err(|_| Error::invalid(format!("a size cannot be {number}")))
}

/// `sizes` as a shape.
pub fn to_shape(sizes: &[i64]) -> Result<Shape> {
    require_supported_rank(sizes.len())?;
    sizes.iter().map(|&size| to_size(size)).collect()
}

/// The product of sizes that no tensor is known to have yet. An overflow is later found too large.
pub(super) fn product(sizes: impl IntoIterator<Item = usize>) -> usize {
    sizes.into_iter().fold(1, usize::saturating_mul)
}

/// The sizes of a tensor that must have `N` axes.
pub fn dims<const N: usize>(x: Expr<'_>) -> Result<[usize; N]> {
    let wrong_rank = |_| Error::invalid(format!("expected a tensor of rank {N}, found {}", x.ty()));
    x.shape()[..].try_into().map_err(wrong_rank)
}

/// The shape of a tensor that must have at least `rank` axes.
pub(super) fn shape_of_min_rank(x: Expr<'_>, rank: usize) -> Result<Shape> {
    ensure!(x.rank() >= rank, "expected a tensor of rank {rank} or more, found {}", x.ty());
    Ok(x.shape())
}

/// `x` with axes of size 1 appended, so that it broadcasts from `axis` on in a tensor of `rank`.
pub fn aligned_at(x: Expr<'_>, axis: usize, rank: usize) -> Result<Expr<'_>> {
    let mut shape = x.shape();
    ensure!(axis + shape.len() <= rank, "{} does not fit from axis {axis} of {rank}", x.ty());
    shape.resize(rank - axis, 1);
    x.reshape(&shape)
}

/// A vector with one element for each channel of `x`, shaped to broadcast over `x`.
pub fn per_channel<'p>(vector: Expr<'p>, x: Expr<'p>) -> Result<Expr<'p>> {
    let channels = shape_of_min_rank(x, 2)?[1];
    ensure!(
        vector.count() == channels,
        "{} does not match the channels of {}",
        vector.ty(),
        x.ty()
    );
    aligned_at(vector.reshape(&[channels])?, 1, x.rank())
}

/// `0, 1, .., len - 1`, shaped to run along `axis` of a tensor of `rank`.
pub fn iota_along(builder: Builder<'_>, len: usize, axis: usize, rank: usize) -> Result<Expr<'_>> {
    aligned_at(builder.iota(len)?, axis, rank)
}

/// `x` with a new axis of size 1. The axis is at most its rank.
pub fn unsqueezed(x: Expr<'_>, axis: usize) -> Result<Expr<'_>> {
    let mut shape = x.shape();
    shape.insert(axis, 1);
    x.reshape(&shape)
}

/// `x` without `axes`, which must be of size 1.
pub(super) fn squeezed<'p>(x: Expr<'p>, axes: &[usize]) -> Result<Expr<'p>> {
    let shape = x.shape();
    let is_unit = |axis: &usize| shape.get(*axis) == Some(&1);
    ensure!(axes.iter().all(is_unit), "cannot squeeze the axes {axes:?} of {}", x.ty());
    let kept = (0..shape.len()).filter(|axis| !axes.contains(axis));
    x.reshape(&kept.map(|axis| shape[axis]).collect::<Shape>())
}

/// The slice at `index` along `axis`, without that axis.
pub fn select(x: Expr<'_>, axis: usize, index: usize) -> Result<Expr<'_>> {
    squeezed(x.narrow(axis, Span::new(index, 1))?, &[axis])
}

/// Joins tensors of one shape along a new axis.
pub fn stack<'p>(parts: &[Expr<'p>], axis: usize) -> Result<Expr<'p>> {
    let first = parts.first().ok_or_else(|| Error::invalid("there is nothing to stack"))?;
    ensure!(parts.iter().all(|part| axis <= part.rank()), "cannot stack along axis {axis}");
    let parts = parts.iter().map(|&part| unsqueezed(part, axis)).collect::<Result<Vec<_>>>()?;
    if let [only] = parts[..] { Ok(only) } else { first.builder().concat(&parts, axis) }
}

/// `x` with the axes from `first` to `last` joined into one. It must have them.
pub fn merged(x: Expr<'_>, first: usize, last: usize) -> Result<Expr<'_>> {
    let shape = x.shape();
    let joined = shape[first..=last].iter().product();
    x.reshape(&[&shape[..first], &[joined], &shape[last + 1..]].concat())
}

/// `x` with each slice along `axis`, which it must have, repeated `times` times in a row.
pub fn repeated(x: Expr<'_>, axis: usize, times: usize) -> Result<Expr<'_>> {
    if times == 1 {
        return Ok(x);
    }
    let mut shape = x.shape();
    shape.insert(axis + 1, times);
    merged(unsqueezed(x, axis + 1)?.broadcast_to(&shape)?, axis, axis + 1)
}

/// Pads both ends of one axis, which `x` must have.
pub fn pad_axis<'p>(
    x: Expr<'p>,
    axis: usize,
    ends: (usize, usize),
    fill: impl Operand<'p>,
) -> Result<Expr<'p>> {
    let mut padding = vec![Padding::default(); x.rank()];
    padding[axis] = Padding::ends(ends);
    x.pad(padding, fill)
}

/// `x` cut short or padded with zeros, so that `axis`, which it must have, has `size`.
pub(super) fn resized(x: Expr<'_>, axis: usize, size: usize) -> Result<Expr<'_>> {
    let kept = x.shape()[axis].min(size);
    pad_axis(x.narrow(axis, Span::new(0, kept))?, axis, (0, size - kept), 0)
}

/// Which elements are neither infinite nor NaN.
pub(super) fn is_finite(x: Expr<'_>) -> Result<Expr<'_>> {
    x.unary(Unary::Abs)?.less(f64::INFINITY)
}

/// `x + addend`, if there is one.
pub fn plus<'p>(x: Expr<'p>, addend: Option<Expr<'p>>) -> Result<Expr<'p>> {
    addend.map_or(Ok(x), |addend| x + addend)
}

/// `x · factor`, with no node for a factor of one.
pub fn scaled(x: Expr<'_>, factor: f64) -> Result<Expr<'_>> {
    if factor == 1.0 { Ok(x) } else { x * factor }
}

/// `a` where `condition` holds and `b` elsewhere, as numbers of the type of `like`.
pub(super) fn choose<'p>(condition: Expr<'p>, a: f64, b: f64, like: Expr<'p>) -> Result<Expr<'p>> {
    a.beside(like)?.where_else(condition, b)
}

/// Whole floats as integers of `dtype`, with those beyond its range at the nearer end.
pub(super) fn saturated(x: Expr<'_>, dtype: DType) -> Result<Expr<'_>> {
    let (lowest, highest) = Scalar::range_of(dtype);
    x.max(lowest)?.min(highest)?.cast(dtype)
}

pub(super) fn require_float(x: Expr<'_>) -> Result<Expr<'_>> {
    ensure!(x.dtype().is_float(), "expected a floating-point tensor, found {}", x.ty());
    Ok(x)
}
