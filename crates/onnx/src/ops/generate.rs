//! Ops that make tensors from sizes and positions.

use tremula_ir::{Binary, Compare, DType, Error, Expr, Result, Scalar, Span, Type, ensure};

use super::norm::stash_type;
use super::util::{dims, iota_along, shape_of_min_rank, to_shape, to_size, unsqueezed};
use super::{Operator, op};
use crate::node::Node;

pub(super) const OPERATORS: &[Operator] = &[
    // A well-formed one becomes an initializer when the model is loaded.
    op("Constant", 1, 0, |_| Err(Error::invalid("a constant has exactly one output"))),
    op("ConstantOfShape", 9, 1, constant_of_shape).with("value"),
    op("Range", 11, 3, range).with("stash_type=1|11"),
    op("EyeLike", 9, 1, eye_like).with("dtype:type k"),
    op("Trilu", 14, 2, trilu).with("upper"),
    op("OneHot", 9, 3, one_hot).with("axis"),
];

fn constant_of_shape(node: Node<'_>) -> Result<Expr<'_>> {
    let value = match node.literal("value")? {
        Some(value) => node.builder().constant(value.clone()).reshape(&[])?,
        None => node.builder().scalar(DType::F32, 0)?,
    };
    value.broadcast_to(&to_shape(&node.known_ints(0)?)?)
}

fn range(node: Node<'_>) -> Result<Expr<'_>> {
    let (start, limit, delta) =
        (node.known_scalar(0)?, node.known_scalar(1)?, node.known_scalar(2)?);
    let dtype = node.input_type(0)?.dtype;
    let wide = stash_type(node, dtype)?;
    let len = match (start, limit, delta) {
        (Scalar::Int(start), Scalar::Int(limit), Scalar::Int(delta)) if delta != 0 => {
            ((limit - start + delta - delta.signum()) / delta) as f64
        }
        _ => {
            let distance = Scalar::Float(limit.to_f64() - start.to_f64()).cast(wide);
            (distance.to_f64() / delta.to_f64()).ceil()
        }
    };
    ensure!(len.is_finite(), "there is no range from {start} to {limit} by {delta}");
    let mut values = node.builder().iota(len as usize)?.cast(wide)?;
    if delta.to_f64() != 1.0 {
        values = (values * delta)?;
    }
    if start.is_true() {
        values = (values + start)?;
    }
    values.cast(dtype)
}

/// For each element of a matrix, how far it lies above the diagonal.
fn diagonal_offsets(node: Node<'_>, rows: usize, columns: usize) -> Result<Expr<'_>> {
    node.builder().iota(columns)? - iota_along(node.builder(), rows, 0, 2)
}

fn eye_like(node: Node<'_>) -> Result<Expr<'_>> {
    let x = node.input(0)?;
    let [rows, columns] = dims(x)?;
    let is_one = diagonal_offsets(node, rows, columns)?.equal(node.int_or("k", 0)?)?;
    is_one.cast(node.dtype("dtype")?.unwrap_or(x.dtype()))
}

fn trilu(node: Node<'_>) -> Result<Expr<'_>> {
    let x = node.input(0)?;
    let (shape, rank) = (shape_of_min_rank(x, 2)?, x.rank());
    let offsets = diagonal_offsets(node, shape[rank - 2], shape[rank - 1])?;
    let k = node.optional_scalar(1)?.map_or_else(|| node.builder().scalar(DType::I64, 0), Ok)?;
    let (low, high) = if node.int_or("upper", 1)? != 0 { (k, offsets) } else { (offsets, k) };
    x.where_else(low.compare(Compare::LessOrEqual, high)?, 0)
}

/// An index that is out of range gives a row that is off throughout.
fn one_hot(node: Node<'_>) -> Result<Expr<'_>> {
    let (indices, values) = (node.input(0)?.cast(DType::I64)?, node.input(2)?);
    let (depth, rank) = (to_size(node.known_scalar(1)?.to_i64())?, indices.rank() + 1);
    let pair = Type::new(values.dtype(), &[2]);
    ensure!(values.ty() == pair, "the values should be {pair}, not {}", values.ty());
    let axis = node.axis(-1, rank)?;
    let (indices, classes) =
        (unsqueezed(indices, axis)?, iota_along(node.builder(), depth, axis, rank)?);
    let mut is_on = indices.equal(classes)?;
    if node.opset() >= 11 {
        is_on = is_on.binary(Binary::Or, indices.equal(classes - depth as i64))?;
    }
    values.narrow(0, Span::new(1, 1))?.where_else(is_on, values.narrow(0, Span::new(0, 1)))
}
