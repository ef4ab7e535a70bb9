//! Running sums and products.

use tremula_ir::{DType, Expr, Result, Span, Unary};

use super::util::{is_finite, pad_axis, require_float};
use super::{Operator, op};
use crate::node::{Node, resolve_axis};

pub(super) const OPERATORS: &[Operator] = &[
    op("CumSum", 11, 2, |node| running(node, 0, Expr::cumsum)).with("exclusive reverse"),
    op("CumProd", 26, 2, |node| running(node, 1, products)).with("exclusive reverse"),
    op("LogCumSumExp", 29, 1, |node| {
        let x = require_float(node.input(0)?)?;
        by_doubling(x, node.axis(0, x.rank())?, log_add_exp)
    })
    .with("axis")
    .widened(),
];

/// Applies `scan` in the node's direction. An exclusive one starts from `identity`.
fn running<'p>(
    node: Node<'p>,
    identity: i64,
    scan: fn(Expr<'p>, usize) -> Result<Expr<'p>>,
) -> Result<Expr<'p>> {
    let x = node.input(0)?;
    let (axis, backwards) =
        (resolve_axis(node.known_scalar(1)?.to_i64(), x.rank())?, node.flag("reverse")?);
    let mut terms = if backwards { x.reverse(axis)? } else { x };
    if node.flag("exclusive")? {
        let shifted = pad_axis(terms, axis, (1, 0), identity)?;
        terms = shifted.narrow(axis, Span::new(0, x.shape()[axis]))?;
    }
    let results = scan(terms, axis)?;
    if backwards { results.reverse(axis) } else { Ok(results) }
}

/// Combines each element with all before it, in rounds that reach twice as far each time.
fn by_doubling<'p>(
    mut x: Expr<'p>,
    axis: usize,
    combine: fn(Expr<'p>, Expr<'p>) -> Result<Expr<'p>>,
) -> Result<Expr<'p>> {
    let (len, mut reach) = (x.shape()[axis], 1);
    while reach < len {
        let part = |start, len| x.narrow(axis, Span::new(start, len));
        let rest = combine(part(0, len - reach)?, part(reach, len - reach)?)?;
        x = x.builder().concat(&[part(0, reach)?, rest], axis)?;
        reach *= 2;
    }
    Ok(x)
}

fn products(x: Expr<'_>, axis: usize) -> Result<Expr<'_>> {
    if !x.dtype().is_float() {
        return by_doubling(x, axis, |a, b| a * b);
    }
    // A stretch of the factors may overflow where no running product does. Float64 makes that rare,
    // and what is left is a stretch after a zero.
    let products = by_doubling(x.cast(DType::F64)?, axis, |a, b| a * b)?.cast(x.dtype())?;
    let all_finite = is_finite(x)?.complement()?.cast(DType::I64)?.cumsum(axis)?.equal(0)?;
    products.zero_where(products.is_nan()?.min(all_finite)?)
}

/// `log(exp(a) + exp(b))`
fn log_add_exp<'p>(a: Expr<'p>, b: Expr<'p>) -> Result<Expr<'p>> {
    // Equal infinities have no difference.
    let gap = (a - b)?.zero_where(a.equal(b)?)?.unary(Unary::Abs)?;
    a.max(b)? + gap.unary(Unary::Neg)?.unary(Unary::Exp)?.unary(Unary::Log1p)
}
