//! Ops that read a shape, or give the same elements another one.

use tremula_ir::ops::{broadcast_shapes, inverse_permutation};
use tremula_ir::{Error, Expr, Result, Shape, Tensor, ensure};

use super::util::{dims, product, resolve_axes, squeezed, to_shape, to_size};
use super::{Domain, Operator, Outputs, general, op, outputs};
use crate::frame::require_supported_rank;
use crate::node::{Node, required, resolve_axis};

/// Also stands between a function's results and its caller's outputs.
pub(crate) const IDENTITY: Operator = general("Identity", 1, 1, |node| outputs([node.value(0)?]));

pub(super) const OPERATORS: &[Operator] = &[
    IDENTITY,
    general("Shape", 1, 1, shape).with("start end"),
    general("Size", 1, 1, |node| {
        outputs([Tensor::new(&[], &[node.input_type(0)?.count() as i64])?])
    }),
    op("Reshape", 1, 2, reshape).with("allowzero shape"),
    op("Flatten", 1, 1, flatten).with("axis"),
    op("Squeeze", 1, 2, squeeze).with("axes"),
    op("Unsqueeze", 1, 2, unsqueeze).with("axes"),
    op("Transpose", 1, 1, transpose).with("perm"),
    op("Expand", 8, 2, expand),
    op("Tile", 1, 3, tile),
    op("DepthToSpace", 1, 1, depth_to_space).with("blocksize mode=DCR|CRD"),
    op("SpaceToDepth", 1, 1, space_to_depth).with("blocksize mode=DCR|CRD"),
];

fn shape(node: Node<'_>) -> Result<Outputs> {
    let shape = node.input_type(0)?.shape;
    let rank = shape.len() as i64;
    let clamp = |axis: i64| if axis < 0 { axis + rank } else { axis }.clamp(0, rank) as usize;
    let axes = clamp(node.int_or("start", 0)?)..clamp(node.int_or("end", rank)?);
    let sizes: Vec<i64> = axes.map(|axis| shape[axis] as i64).collect();
    outputs([Tensor::new(&[sizes.len()], &sizes)?])
}

/// A size of -1 is inferred, and one of 0 is copied from the input unless `allowzero` is set.
pub(super) fn reshape(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, zero_copies) = (node.input(0)?, !node.flag("allowzero")?);
    let sizes = match node.step.operator.domain() {
        Domain::Graphcore => node.ints("shape")?.unwrap_or_default().to_vec(),
        _ => required(node.ints_from(1, "shape")?, "shape")?,
    };
    require_supported_rank(sizes.len())?;
    let impossible = || Error::invalid(format!("cannot reshape {} to {sizes:?}", x.ty()));
    let (mut shape, mut free_axis) = (Shape::new(), None);
    for (axis, &size) in sizes.iter().enumerate() {
        shape.push(match size {
            -1 if free_axis.replace(axis).is_none() => 1,
            0 if zero_copies => *x.shape().get(axis).ok_or_else(impossible)?,
            size => usize::try_from(size).map_err(|_| impossible())?,
        });
    }
    if let Some(axis) = free_axis {
        // Where an empty axis is kept, the other axes still tell the size.
        let filled = |shape: &[usize]| product(shape.iter().map(|&size| size.max(1)));
        let count = if shape.contains(&0) { filled(&x.shape()) } else { x.count() };
        shape[axis] = count / filled(&shape);
    }
    if product(shape.iter().copied()) != x.count() {
        return Err(impossible());
    }
    x.reshape(&shape)
}

fn flatten(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, axis) = (node.input(0)?, node.int_or("axis", 1)?);
    let shape = x.shape();
    let axis =
        if axis == shape.len() as i64 { shape.len() } else { resolve_axis(axis, shape.len())? };
    x.reshape(&[shape[..axis].iter().product(), shape[axis..].iter().product()])
}

fn squeeze(node: Node<'_>) -> Result<Expr<'_>> {
    let x = node.input(0)?;
    let axes = match node.ints_from(1, "axes")? {
        Some(axes) => resolve_axes(&axes, x.rank())?,
        None => (0..x.rank()).filter(|&axis| x.shape()[axis] == 1).collect(),
    };
    squeezed(x, &axes)
}

fn unsqueeze(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, axes) = (node.input(0)?, required(node.ints_from(1, "axes")?, "axes")?);
    require_supported_rank(x.rank() + axes.len())?;
    let mut axes = resolve_axes(&axes, x.rank() + axes.len())?;
    axes.sort_unstable();
    let mut shape = x.shape();
    axes.into_iter().for_each(|axis| shape.insert(axis, 1));
    x.reshape(&shape)
}

fn transpose(node: Node<'_>) -> Result<Expr<'_>> {
    let x = node.input(0)?;
    match node.ints("perm")? {
        Some(axes) => x.transpose(&resolve_axes(axes, x.rank())?),
        None => x.transpose(&(0..x.rank()).rev().collect::<Shape>()),
    }
}

fn expand(node: Node<'_>) -> Result<Expr<'_>> {
    let x = node.input(0)?;
    x.broadcast_to(&broadcast_shapes(&x.shape(), &to_shape(&node.known_ints(1)?)?)?)
}

fn tile(node: Node<'_>) -> Result<Expr<'_>> {
    let x = node.input(0)?;
    let repeats = if node.opset() < 6 && node.has_input(2) {
        // The first version repeats along one axis.
        let mut repeats = vec![1; x.rank()];
        let axis = resolve_axis(node.known_scalar(2)?.to_i64(), x.rank())?;
        repeats[axis] = node.known_scalar(1)?.to_i64();
        repeats
    } else {
        ensure!(!node.has_input(2), "it takes at most 2 inputs");
        node.known_ints(1)?
    };
    ensure!(repeats.len() == x.rank(), "cannot tile {} by {repeats:?}", x.ty());
    let (mut spread, mut repeated, mut result) = (Shape::new(), Shape::new(), Shape::new());
    for (size, times) in x.shape().into_iter().zip(repeats) {
        let times = to_size(times)?;
        if times != 1 {
            spread.push(1);
            repeated.push(times);
        }
        spread.push(size);
        repeated.push(size);
        result.push(size.saturating_mul(times));
    }
    x.reshape(&spread)?.broadcast_to(&repeated)?.reshape(&result)
}

/// The order that takes the depth, split in three, and the image to `[n, c, h, block, w, block]`.
fn block_order(node: Node<'_>) -> Result<[usize; 6]> {
    Ok(if node.text_or("mode", "DCR")? == "DCR" { [0, 3, 4, 1, 5, 2] } else { [0, 1, 4, 2, 5, 3] })
}

pub(super) fn depth_to_space(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, block, order) = (node.input(0)?, node.count("blocksize", None)?, block_order(node)?);
    let [n, depth, h, w] = dims(x)?;
    ensure!(depth.is_multiple_of(block * block), "{} has no blocks of size {block}", x.ty());
    let c = depth / (block * block);
    let spread = [n, c, h, block, w, block];
    let split: Shape = inverse_permutation(&order).iter().map(|&axis| spread[axis]).collect();
    x.reshape(&split)?.transpose(&order)?.reshape(&[n, c, h * block, w * block])
}

fn space_to_depth(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, block, order) = (node.input(0)?, node.count("blocksize", None)?, block_order(node)?);
    let [n, c, height, width] = dims(x)?;
    let (h, w) = (height / block, width / block);
    ensure!((h * block, w * block) == (height, width), "{} has no blocks of size {block}", x.ty());
    let blocks = x.reshape(&[n, c, h, block, w, block])?.transpose(&inverse_permutation(&order))?;
    blocks.reshape(&[n, c * block * block, h, w])
}
