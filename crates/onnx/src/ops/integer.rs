//! Products and convolutions of quantised tensors, which are exact.

use tremula_ir::ops::{ByteProduct, Padding};
use tremula_ir::{Binary, DType, Expr, Result, Shape, Span, Window, ensure};

use super::quantize::{dequantized, quantized};
use super::util::{aligned_at, merged, plus, product, require_unrollable};
use super::window::{window_attributes, windows};
use super::{Operator, op};
use crate::node::Node;

pub(super) const OPERATORS: &[Operator] = &[
    op("MatMulInteger", 10, 4, |node| {
        integer_product((node.input(0)?, node.optional(2)?), (node.input(1)?, node.optional(3)?))
    }),
    op("QLinearMatMul", 10, 8, quantized_product),
    op("ConvInteger", 10, 4, |node| {
        let (x, weights) = (node.input(0)?, node.input(1)?);
        integer_conv(node, (x, node.optional(2)?), (weights, node.optional(3)?))
    })
    .with(window_attributes!("group")),
    op("QLinearConv", 10, 9, quantized_conv).with(window_attributes!("group")),
];

/// Bytes, and the zero points to subtract from them if there are any.
pub(super) type Quantised<'p> = (Expr<'p>, Option<Expr<'p>>);

/// Float32 holds every sum of this many products of differences of bytes.
const EXACT_TERMS: usize = 256;

fn require_bytes((x, zero): Quantised<'_>) -> Result<()> {
    let dtype = x.dtype();
    ensure!(matches!(dtype, DType::U8 | DType::I8), "expected int8 or uint8, found {}", x.ty());
    let other = zero.filter(|zero| zero.dtype() != dtype);
    ensure!(other.is_none(), "the zero point of {} is of another type", x.ty());
    Ok(())
}

/// The same differences from bytes of `dtype`, which are 128 more or less if that is the other.
fn as_bytes_of((x, zero): Quantised<'_>, dtype: DType) -> Result<(Expr<'_>, Expr<'_>)> {
    let zero = zero.map_or_else(|| x.builder().scalar(x.dtype(), 0), Ok)?;
    if x.dtype() == dtype {
        return Ok((x, zero));
    }
    let [x, zero] = [x, zero].map(|x| x.bit_cast(dtype)?.binary(Binary::Xor, 0x80));
    Ok((x?, zero?))
}

fn centred((x, zero): Quantised<'_>, dtype: DType) -> Result<Expr<'_>> {
    let wide = x.cast(dtype)?;
    zero.map_or(Ok(wide), |zero| (wide - zero.cast(dtype))?.broadcast_to(&x.shape()))
}

/// A scale or a zero point of a left operand, where a vector has an element for each row.
fn by_rows(parameter: Expr<'_>) -> Result<Expr<'_>> {
    match parameter.shape()[..] {
        _ if parameter.count() == 1 => parameter.reshape(&[]),
        [rows] => parameter.reshape(&[rows, 1]),
        _ => Ok(parameter),
    }
}

/// The int32 product by NumPy's rules. Zero points are single, or one for each row of the left
/// operand and each column of the right.
pub(super) fn integer_product<'p>(left: Quantised<'p>, right: Quantised<'p>) -> Result<Expr<'p>> {
    [left, right].into_iter().try_for_each(require_bytes)?;
    let left = (left.0, left.1.map(by_rows).transpose()?);
    let (shape, has_one_zero) = (left.0.shape(), left.1.is_none_or(|zero| zero.rank() == 0));
    match (shape.split_last(), &right.0.shape()[..]) {
        (Some((&k @ (1..), rows)), &[_, n]) if has_one_zero => {
            let left = (left.0.reshape(&[rows.iter().product(), k])?, left.1);
            matrix_product(left, right)?.reshape(&[rows, &[n]].concat())
        }
        _ => product_in_floats(centred(left, DType::F32)?, centred(right, DType::F32)?),
    }
}

fn matrix_product<'p>(left: Quantised<'p>, right: Quantised<'p>) -> Result<Expr<'p>> {
    let ((a, a_zero), (b, b_zero)) =
        (as_bytes_of(left, DType::U8)?, as_bytes_of(right, DType::I8)?);
    let mut operands = vec![a, b, a_zero];
    let uniform = b_zero.literal().and_then(|literal| literal.uniform_value());
    if uniform.is_none_or(|zero| zero.is_true()) {
        operands.push(b_zero.reshape(&[b_zero.count()])?.broadcast_to(&b.shape()[1..])?);
    }
    a.builder().apply_one(ByteProduct, &operands)
}

/// The product of whole floats, in parts that are short enough to be exact.
fn product_in_floats<'p>(a: Expr<'p>, b: Expr<'p>) -> Result<Expr<'p>> {
    let whole = a.matmul(b)?;
    let (axes, k) = ((a.rank() - 1, b.rank().saturating_sub(2)), a.shape()[a.rank() - 1]);
    if k <= EXACT_TERMS {
        return whole.cast(DType::I32);
    }
    require_unrollable(k / EXACT_TERMS, "parts")?;
    let part = |start: usize| {
        let span = Span::new(start, EXACT_TERMS.min(k - start));
        a.narrow(axes.0, span)?.matmul(b.narrow(axes.1, span)?)?.cast(DType::I32)
    };
    (EXACT_TERMS..k).step_by(EXACT_TERMS).try_fold(part(0)?, |sum, start| sum + part(start))
}

/// The inputs from `first` on: a tensor, its scale and its zero point.
fn triple(node: Node<'_>, first: usize) -> Result<(Quantised<'_>, Expr<'_>)> {
    Ok(((node.input(first)?, node.optional(first + 2)?), node.input(first + 1)?.widen()?))
}

/// The node's result, from float32 sums whose unit is `scale`.
fn requantized<'p>(node: Node<'p>, sums: Expr<'p>, scale: Expr<'p>) -> Result<Expr<'p>> {
    let (unit, zero) = (by_rows(node.input(6)?.widen()?)?, by_rows(node.input(7)?)?);
    let steps = (sums * (scale / unit))?.broadcast_to(&sums.shape())?;
    quantized(node, steps, Some(zero), zero.dtype())
}

fn quantized_product(node: Node<'_>) -> Result<Expr<'_>> {
    let ((left, left_scale), (right, right_scale)) = (triple(node, 0)?, triple(node, 3)?);
    let sums = match left.0.dtype().is_tiny() || right.0.dtype().is_tiny() {
        true => {
            let one = node.builder().scalar(DType::F32, 1)?;
            let a = dequantized(left.0, one, left.1.map(by_rows).transpose()?)?;
            a.matmul(dequantized(right.0, one, right.1)?)?
        }
        false => integer_product(left, right)?.cast(DType::F32)?,
    };
    let right_scale =
        if right_scale.count() == 1 { right_scale.reshape(&[])? } else { right_scale };
    requantized(node, sums, (by_rows(left_scale)? * right_scale)?)
}

/// The int32 convolution. The weights may have a zero point for each output channel.
fn integer_conv<'p>(node: Node<'p>, x: Quantised<'p>, weights: Quantised<'p>) -> Result<Expr<'p>> {
    [x, weights].into_iter().try_for_each(require_bytes)?;
    let (x, shape) = ((x.0, x.1.map(|zero| zero.reshape(&[])).transpose()?), weights.0.shape());
    let fits = shape.len() > 2 && shape.len() == x.0.rank();
    ensure!(fits, "cannot convolve {} with {}", x.0.ty(), weights.0.ty());
    let windows = windows(node, &shape[2..], &x.0.shape()[2..])?;
    let (groups, terms) = (node.count("group", Some(1))?, product(shape[1..].iter().copied()));
    if groups == 1 && shape[1] == x.0.shape()[1] {
        let filters = weights.0.move_axis(1, shape.len() - 1)?;
        let filters = merged(filters, 1, shape.len() - 1)?.transpose_matrices()?;
        let sums = integer_product((patches(x, &windows)?, x.1), (filters, weights.1))?;
        return sums.move_axis(shape.len() - 1, 1);
    }
    let zeros = weights.1.map(|zeros| aligned_at(zeros, 0, shape.len())).transpose()?;
    let wide = if terms <= EXACT_TERMS { DType::F32 } else { DType::I32 };
    centred(x, wide)?.conv(centred((weights.0, zeros), wide)?, windows, groups)?.cast(DType::I32)
}

/// `[batch, spatial.., taps · channels]`: what lies under each window, padded with the zero point.
fn patches<'p>((x, zero): Quantised<'p>, windows: &[Window]) -> Result<Expr<'p>> {
    let taps = product(windows.iter().map(|window| window.size));
    require_unrollable(taps, "taps")?;
    let lengths = windows
        .iter()
        .zip(&x.shape()[2..])
        .map(|(x, &length)| x.positions(length))
        .collect::<Result<Shape>>()?;
    let (mut image, last) = (x.move_axis(1, x.rank() - 1)?, x.rank() - 1);
    if windows.iter().any(|window| window.padding != (0, 0)) {
        let mut padding = vec![Padding::default(); x.rank()];
        padding[1..].iter_mut().zip(windows).for_each(|(to, x)| *to = Padding::ends(x.padding));
        image = image.pad(padding, zero.map_or_else(|| x.builder().scalar(x.dtype(), 0), Ok))?;
    }
    let under_tap = |mut tap: usize| {
        let mut spans = image.whole_spans();
        for (axis, window) in windows.iter().enumerate().rev() {
            let start = tap % window.size * window.dilation;
            spans[axis + 1] = Span { start, step: window.stride as isize, len: lengths[axis] };
            tap /= window.size;
        }
        image.slice(spans)
    };
    x.builder().concat(&(0..taps).map(under_tap).collect::<Result<Vec<_>>>()?, last)
}

fn quantized_conv(node: Node<'_>) -> Result<Expr<'_>> {
    let ((x, scale), (weights, scales)) = (triple(node, 0)?, triple(node, 3)?);
    let sums = integer_conv(node, x, weights)?;
    let by_channels = |vector| aligned_at(vector, 1, sums.rank());
    let sums = plus(sums, node.optional(8)?.map(by_channels).transpose()?)?;
    requantized(node, sums.cast(DType::F32)?, (by_channels(scales)? * scale.reshape(&[]))?)
}
