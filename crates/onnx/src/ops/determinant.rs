//! Determinants, by Gaussian elimination.

use tremula_ir::ops::TopK;
use tremula_ir::{Binary, DType, Expr, Result, Span, Unary, ensure};

use super::util::{
    choose, dims, iota_along, merged, require_float, require_unrollable, shape_of_min_rank,
};
use super::{Operator, op};
use crate::node::Node;

pub(super) const OPERATORS: &[Operator] = &[op("Det", 11, 1, determinant).widened()];

fn determinant(node: Node<'_>) -> Result<Expr<'_>> {
    let x = require_float(node.input(0)?)?;
    let shape = shape_of_min_rank(x, 2)?;
    let (batch, size) = (&shape[..shape.len() - 2], shape[shape.len() - 1]);
    ensure!(shape[batch.len()] == size, "the matrices of {} are not square", x.ty());
    require_unrollable(size, "rows")?;
    let count = batch.iter().product();
    let mut matrices = x.reshape(&[count, size, size])?;
    // In float64, so that large pivots do not overflow before the small ones come.
    let mut product =
        node.builder().full(&x.ty().with_shape(&[count, 1, 1]), 1)?.cast(DType::F64)?;
    for rest in (0..size).rev() {
        let (pivoted, sign) = largest_first(matrices)?;
        let (first, others) = (Span::new(0, 1), Span::new(1, rest));
        let block = |rows, columns| pivoted.slice(vec![Span::new(0, count), rows, columns]);
        let pivot = block(first, first)?;
        product = (product * (pivot * sign)?.cast(DType::F64))?;
        let divisor = node.builder().scalar(x.dtype(), 1)?.where_else(pivot.equal(0)?, pivot)?;
        let multiples = ((block(others, first)? / divisor)? * block(first, others))?;
        matrices = (block(others, others)? - multiples)?;
    }
    product.reshape(batch)
}

/// Swaps rows and columns to bring each matrix's largest element first, and gives the sign of that.
///
/// Swapping only rows would do for the value, but would lose the gradient of a singular matrix.
fn largest_first(matrices: Expr<'_>) -> Result<(Expr<'_>, Expr<'_>)> {
    let ([count, size, _], builder) = (dims(matrices)?, matrices.builder());
    let magnitudes = merged(matrices.stop_gradient()?.unary(Unary::Abs)?, 1, 2)?;
    let (_, largest) = magnitudes.top_k(TopK { axis: 1, k: 1, largest: true })?;
    let largest = largest.reshape(&[count, 1, 1])?;
    let (row, column) = ((largest / size as i64)?, largest.binary(Binary::Rem, size as i64)?);
    let swapped = |axis, chosen| {
        let order = iota_along(builder, size, axis, 3)?;
        Expr::where_else(chosen, order.equal(0)?, order.zero_where(order.equal(chosen)?))
    };
    let rows = ((iota_along(builder, count, 0, 3)? * size as i64)? + swapped(1, row))?;
    let positions = ((rows * size as i64)? + swapped(2, column))?;
    let sign = choose(row.equal(0)?.equal(column.equal(0))?, 1.0, -1.0, matrices)?;
    Ok((merged(matrices, 0, 2)?.gather(0, positions)?, sign))
}
