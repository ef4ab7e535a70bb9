//! Reductions and ranking.

use tremula_ir::ops::TopK;
use tremula_ir::{Binary, DType, Expr, Result, Shape, Unary};

use super::roots::root_of_squares;
use super::util::{is_finite, resolve_axes, squeezed, to_size};
use super::{Operator, Outputs, general, op, outputs};
use crate::node::{Node, required};

/// A row for a reduction, given as a function of a tensor and its axes.
macro_rules! reduction {
    ($name:literal, $reduce:expr) => {
        op($name, 1, 2, |node| reduce(node, $reduce)).with("axes keepdims noop_with_empty_axes")
    };
}

pub(super) const OPERATORS: &[Operator] = &[
    reduction!("ReduceSum", Expr::sum),
    reduction!("ReduceMean", Expr::mean),
    reduction!("ReduceProd", |x, axes| x.reduce(Binary::Mul, axes)),
    reduction!("ReduceMax", |x, axes| x.reduce(Binary::Max, axes)),
    reduction!("ReduceMin", |x, axes| x.reduce(Binary::Min, axes)),
    reduction!("ReduceSumSquare", |x, axes| (x * x)?.sum(axes)).widened(),
    reduction!("ReduceL1", |x, axes| x.unary(Unary::Abs)?.sum(axes)).widened(),
    reduction!("ReduceL2", |x, axes| l2_norm(as_float(x)?, axes)).widened(),
    reduction!("ReduceLogSum", |x, axes| as_float(x)?.sum(axes)?.unary(Unary::Log)).widened(),
    reduction!("ReduceLogSumExp", |x, axes| log_sum_exp(as_float(x)?, axes)).widened(),
    op("ArgMax", 1, 1, |node| arg_extreme(node, true)).with("axis keepdims select_last_index"),
    op("ArgMin", 1, 1, |node| arg_extreme(node, false)).with("axis keepdims select_last_index"),
    // A sorted result also serves where none is asked for.
    general("TopK", 1, 2, top_k).with("axis k largest sorted"),
];

fn reduce<'p>(
    node: Node<'p>,
    apply: fn(Expr<'p>, &[usize]) -> Result<Expr<'p>>,
) -> Result<Expr<'p>> {
    let x = node.input(0)?;
    let mut axes: Shape = resolve_axes(&node.ints_from(1, "axes")?.unwrap_or_default(), x.rank())?;
    if axes.is_empty() && !node.flag("noop_with_empty_axes")? {
        axes.extend(0..x.rank());
    }
    keep_or_drop(node, apply(x, &axes)?, &axes)
}

fn keep_or_drop<'p>(node: Node<'p>, reduced: Expr<'p>, axes: &[usize]) -> Result<Expr<'p>> {
    if node.int_or("keepdims", 1)? != 0 { Ok(reduced) } else { squeezed(reduced, axes) }
}

fn as_float(x: Expr<'_>) -> Result<Expr<'_>> {
    if x.dtype().is_float() { Ok(x) } else { x.cast(DType::F64) }
}

pub(super) fn l2_norm<'p>(x: Expr<'p>, axes: &[usize]) -> Result<Expr<'p>> {
    root_of_squares((x * x)?.sum(axes)?)
}

fn log_sum_exp<'p>(x: Expr<'p>, axes: &[usize]) -> Result<Expr<'p>> {
    let peak = x.reduce(Binary::Max, axes)?;
    // Shifting by an infinite peak would give NaN.
    let shift = peak.where_else(is_finite(peak)?, 0)?;
    (x - shift)?.unary(Unary::Exp)?.sum(axes)?.unary(Unary::Log)? + shift
}

fn arg_extreme(node: Node<'_>, largest: bool) -> Result<Expr<'_>> {
    let x = node.input(0)?;
    let axis = node.axis(0, x.rank())?;
    let (first, mut result) = (TopK { axis, k: 1, largest }, x.ty().with_dtype(DType::I64));
    result.shape[axis] = 1;
    let index = if result.count() == 0 {
        node.builder().full(&result, 0)?
    } else if node.flag("select_last_index")? {
        let last = node.builder().scalar(DType::I64, x.shape()[axis] as i64 - 1)?;
        (last - x.reverse(axis)?.top_k(first)?.1)?
    } else {
        x.top_k(first)?.1
    };
    keep_or_drop(node, index, &[axis])
}

fn top_k(node: Node<'_>) -> Result<Outputs> {
    let x = node.input(0)?;
    let k = if node.has_input(1) {
        node.known_scalar(1)?.to_i64()
    } else {
        required(node.int("k")?, "k")?
    };
    let (axis, largest) = (node.axis(-1, x.rank())?, node.int_or("largest", 1)? != 0);
    let (values, indices) = x.top_k(TopK { axis, k: to_size(k)?, largest })?;
    outputs([values, indices])
}
