//! The logarithm of softmax, as ONNX's own definition spells it out.

use tremula_ir::{Binary, Expr, Op, Unary};

use super::Outcome;
use crate::passes::pattern::{binary, producer, unary, unbroadcast};

/// `d - log Σ exp(d)`, where `d` is `x` less its maximum along the same axis.
pub(super) fn log_softmax(root: Expr<'_>) -> Outcome<'_> {
    let (shifted, logarithm) = binary(root, Binary::Sub)?;
    let (powers, axis) = reduced(unary(unbroadcast(logarithm), Unary::Log)?, Binary::Add)?;
    let (x, peak) = binary(shifted, Binary::Sub)?;
    let (source, own_axis) = reduced(unbroadcast(peak), Binary::Max)?;
    let is_of_shifted = unary(powers, Unary::Exp)?.id() == shifted.id();
    (is_of_shifted && source.id() == x.id() && own_axis == axis).then(|| x.log_softmax(axis))
}

/// `(x, axis)`, if `total` is `x` reduced by `op` along one axis.
fn reduced(total: Expr<'_>, op: Binary) -> Option<(Expr<'_>, usize)> {
    let (Op::Reduce(reduce), operands) = producer(total)? else { return None };
    (reduce.op == op && reduce.axes.len() == 1).then(|| (operands[0], reduce.axes[0]))
}
