//! Ops that put the elements of windows back into an image.

use tremula_ir::ops::Scatter;
use tremula_ir::{Binary, DType, Expr, Result, Shape, Span, Type, ensure};

use super::indexing::unwrapped;
use super::util::{dims, product, shape_of_min_rank, to_shape};
use super::window::{explicit_windows, extent, sizes, tap_coordinates};
use super::{Operator, op};
use crate::node::{Node, required};

pub(super) const OPERATORS: &[Operator] = &[
    op("Col2Im", 18, 3, columns_to_image).with("dilations pads strides").widened(),
    op("MaxUnpool", 9, 3, max_unpool).with("kernel_shape pads strides"),
];

fn columns_to_image(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, builder) = (node.input(0)?, node.builder());
    let (image, block) = (to_shape(&node.known_ints(1)?)?, to_shape(&node.known_ints(2)?)?);
    ensure!(image.len() == block.len(), "the image {image:?} has no blocks of {block:?}");
    Type::new(DType::U8, &image).checked()?;
    let windows = explicit_windows(node, &block)?;
    let ([batch, depth, count], taps) = (dims(x)?, product(block.iter().copied()));
    let grid = windows.iter().zip(&image).map(|(window, &length)| window.positions(length));
    let grid = grid.collect::<Result<Shape>>()?;
    ensure!(
        depth.is_multiple_of(taps) && count == product(grid.iter().copied()),
        "{} does not hold {grid:?} blocks of {block:?}",
        x.ty()
    );
    // The blocks are added into the image with its padding, which is then cut off.
    let (mut padded, mut positions) = (Shape::from_slice(&[batch, depth / taps]), None);
    let mut spans = vec![Span::new(0, batch), Span::new(0, depth / taps)];
    for ((window, length), at) in
        windows.iter().zip(image).zip(tap_coordinates(x, &windows, &grid)?)
    {
        let size = window.padding.0 + length + window.padding.1;
        positions = Some(positions.map_or(Ok(at), |outer: Expr<'_>| (outer * size as i64)? + at)?);
        padded.push(size);
        spans.push(Span::new(window.padding.0, length));
    }
    let flat = x.ty().with_shape(&[batch, depth / taps, product(padded[2..].iter().copied())]);
    let combine = Some(if x.dtype() == DType::Bool { Binary::Max } else { Binary::Add });
    let (positions, blocks) =
        (required(positions, "image_shape")?, x.reshape(&[batch, depth / taps, taps, count])?);
    let sums = builder.full(&flat, 0)?.scatter(Scatter { axis: 2, combine }, positions, blocks)?;
    sums.reshape(&padded)?.slice(spans)
}

fn max_unpool(node: Node<'_>) -> Result<Expr<'_>> {
    let x = node.input(0)?;
    let mut shape = shape_of_min_rank(x, 2)?;
    required(node.ints("kernel_shape")?, "kernel_shape")?;
    let windows = explicit_windows(node, &sizes(node, "kernel_shape", x.rank() - 2, 0, 1)?)?;
    if node.has_input(2) {
        shape = to_shape(&node.known_ints(2)?)?;
        ensure!(shape.len() == x.rank(), "cannot unpool {} to {shape:?}", x.ty());
    } else {
        for (size, window) in shape[2..].iter_mut().zip(&windows) {
            let spanned = product([*size, window.stride]).saturating_add(extent(window));
            let cut = window.stride + window.padding.0 + window.padding.1;
            ensure!(cut <= spanned, "the pads are larger than what {} unpools to", x.ty());
            *size = spanned - cut;
        }
    }
    let count = x.ty().with_shape(&shape).checked()?.count();
    let (zeros, put) =
        (node.builder().full(&x.ty().with_shape(&[count]), 0)?, Scatter { axis: 0, combine: None });
    zeros.scatter(put, unwrapped(node.input(1)?, count)?, x)?.reshape(&shape)
}
