//! Weights of a few bits, with a scale and a zero point for each block.

use tremula_ir::{DType, Expr, Result, ensure};

use super::{microsoft, with_bias};
use crate::node::{Node, required, resolve_axis};
use crate::ops::Operator;
use crate::ops::bits::{fields, looked_up};
use crate::ops::util::{
    aligned_at, merged, product, repeated, require_float, resized, shape_of_min_rank,
};

pub(in crate::ops) const OPERATORS: &[Operator] = &[
    // The product is in float32, which is as accurate as any `accuracy_level` asks.
    microsoft("MatMulNBits", 6, matmul)
        .with("K N accuracy_level bits=2|4|8 block_size weight_prepacked=0")
        .widened(),
    microsoft("MatMulBnb4", 3, matmul_by_codebook)
        .with("K N block_size quant_type=0|1 training_mode transB=1")
        .widened(),
    microsoft("GatherBlockQuantized", 4, gather)
        .with("bits=2|4|8 block_size gather_axis quantize_axis"),
];

/// The values of the codes of bitsandbytes: FP4, then NF4.
#[rustfmt::skip]
const CODEBOOKS: [[f32; 16]; 2] = [
    [
        0.0, 1.0 / 192.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25,
        -0.0, -1.0 / 192.0, -2.0 / 3.0, -1.0, -1.0 / 3.0, -0.5, -1.0 / 6.0, -0.25,
    ],
    [
        -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43,
        -0.091_050_036, 0.0, 0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83,
        0.562_617, 0.722_956_84, 1.0,
    ],
];

pub(super) fn unpacked(bytes: Expr<'_>, bits: usize) -> Result<Expr<'_>> {
    ensure!(bytes.dtype() == DType::U8, "packed codes should be uint8, not {}", bytes.ty());
    shape_of_min_rank(bytes, 1)?;
    fields(bytes, [8, bits], 1)
}

/// The weights are constants, so the compiler expands them once, to float32.
fn matmul(node: Node<'_>) -> Result<Expr<'_>> {
    let (a, scales) = (require_float(node.input(0)?)?, node.input(2)?);
    let (depth, columns) = (node.count("K", None)?, node.count("N", None)?);
    let (bits, block) = (node.count("bits", Some(4))?, node.count("block_size", None)?);
    ensure!(a.shape().last() == Some(&depth), "the rows of {} are not {depth} long", a.ty());
    let blocks = depth.div_ceil(block);
    let codes = unpacked(node.input(1)?, bits)?.reshape(&[columns, blocks * block])?;
    let spread = |x| {
        let x = Expr::reshape(x, &[columns, blocks])?;
        match node.optional(4)? {
            Some(owners) => {
                x.gather(1, resized(owners.reshape(&[owners.count()])?, 0, blocks * block)?)
            }
            None => repeated(x, 1, block),
        }
    };
    let zeros = match node.optional(3)? {
        Some(zeros) if zeros.dtype().is_float() => spread(zeros)?,
        Some(zeros) => {
            let rows = zeros.reshape(&[columns, product([blocks, bits]).div_ceil(8)])?;
            spread(resized(unpacked(rows, bits)?, 1, blocks)?.cast(a.dtype())?)?
        }
        None => node.builder().scalar(a.dtype(), 1i64 << (bits - 1))?,
    };
    let weights = ((codes.cast(a.dtype())? - zeros)? * spread(scales))?;
    // Padding the rows, rather than cutting the last block short, keeps the weights one constant.
    let rows = resized(a, a.rank() - 1, blocks * block)?;
    with_bias(node, rows.matmul(weights.transpose_matrices()?)?, 5)
}

/// The blocks run through the flattened weights, and each byte has its first code in its high bits.
fn matmul_by_codebook(node: Node<'_>) -> Result<Expr<'_>> {
    let (a, bytes, peaks) = (require_float(node.input(0)?)?, node.input(1)?, node.input(2)?);
    let shape = [node.count("N", None)?, node.count("K", None)?];
    let (count, block) = (product(shape), node.count("block_size", None)?);
    let codebook = &CODEBOOKS[required(node.int("quant_type")?, "quant_type")? as usize];
    let pairs = unpacked(bytes.reshape(&[count.div_ceil(2), 1])?, 4)?.reverse(1)?;
    let codes = resized(merged(pairs, 0, 1)?, 0, count)?;
    let scales = resized(repeated(peaks.reshape(&[count.div_ceil(block)])?, 0, block)?, 0, count)?;
    let weights = (looked_up(codes, codebook)?.cast(a.dtype())? * scales)?;
    a.matmul(weights.reshape(&shape)?.transpose_matrices()?)
}

/// Only the slices that are gathered are expanded. An index out of range gives zeros.
fn gather(node: Node<'_>) -> Result<Expr<'_>> {
    let (data, indices, scales) = (node.input(0)?, node.input(1)?, require_float(node.input(2)?)?);
    let (rank, bits) = (data.rank(), node.count("bits", Some(4))?);
    let axis = resolve_axis(node.int_or("gather_axis", 0)?, rank)?;
    let blocked = resolve_axis(node.int_or("quantize_axis", 1)?, rank)?;
    let is_packed = data.dtype() == DType::U8 && bits < 8;
    let mut shape = data.shape();
    shape[rank - 1] *= if is_packed { 8 / bits } else { 1 };
    ensure!(!is_packed || axis < rank - 1, "cannot gather along the packed axis of {}", data.ty());
    let block = match node.int_or("block_size", 128)? {
        0 => shape[blocked].max(1),
        _ => node.count("block_size", Some(128))?,
    };
    let mut grid = shape.clone();
    grid[blocked] = shape[blocked].div_ceil(block);
    ensure!(indices.dtype().is_int(), "indices must be integers, not {}", indices.ty());
    let (size, given) =
        (shape[axis] as i64, indices.reshape(&[indices.count()])?.cast(DType::I64)?);
    let wanted = (given + size)?.where_else(given.less(0)?, given)?;
    let picked = wanted.max(0)?.min(size - 1)?;
    let owners = if axis == blocked { (picked / block as i64)? } else { picked };
    let slices = |x, indices| {
        let slices = Expr::gather(x, axis, indices)?;
        if is_packed { unpacked(slices, bits) } else { Ok(slices) }
    };
    let spread = |x| match axis == blocked {
        true => Ok(x),
        false => resized(repeated(x, blocked, block)?, blocked, shape[blocked]),
    };
    let wide = scales.dtype().computed_as();
    let mut steps = slices(data, picked)?.cast(wide)?;
    if let Some(zeros) = node.optional(3)? {
        let mut expected = grid.clone();
        expected[rank - 1] = expected[rank - 1].div_ceil(if is_packed { 8 / bits } else { 1 });
        ensure!(zeros.shape() == expected, "the zero points {} are not {expected:?}", zeros.ty());
        let zeros = slices(zeros, owners)?;
        let zeros = if is_packed { resized(zeros, rank - 1, grid[rank - 1])? } else { zeros };
        steps = (steps - spread(zeros.cast(wide)?))?;
    } else if data.dtype() == DType::U8 {
        steps = (steps - (1i64 << (bits - 1)))?;
    }
    let factors = spread(scales.broadcast_to(&grid)?.gather(axis, owners)?.widen()?);
    let values =
        (steps * factors)?.where_else(aligned_at(picked.equal(wanted)?, axis, rank)?, 0)?;
    let result = [&shape[..axis], &indices.shape(), &shape[axis + 1..]].concat();
    values.reshape(&result)?.cast(scales.dtype())
}
