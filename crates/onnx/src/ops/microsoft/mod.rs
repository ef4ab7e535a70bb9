//! ONNX Runtime's own ops, which its optimizer and its quantiser leave in models.

pub(super) mod attention;
pub(super) mod blocks;
pub(super) mod decoder;
pub(super) mod experts;
pub(super) mod layers;
pub(super) mod quantized;

use tremula_ir::{Expr, Result, ensure};

use super::{Domain, Operator, Outputs, general, op};
use crate::node::Node;

const fn microsoft(
    name: &'static str,
    max_inputs: usize,
    import: fn(Node<'_>) -> Result<Expr<'_>>,
) -> Operator {
    op(name, 1, max_inputs, import).in_domain(Domain::Microsoft)
}

const fn several(
    name: &'static str,
    max_inputs: usize,
    import: fn(Node<'_>) -> Result<Outputs>,
) -> Operator {
    general(name, 1, max_inputs, import).in_domain(Domain::Microsoft)
}

/// `x` plus the vector in the optional input `index`, which runs along its last axis.
fn with_bias<'p>(node: Node<'p>, x: Expr<'p>, index: usize) -> Result<Expr<'p>> {
    let Some(bias) = node.optional(index)? else { return Ok(x) };
    let fits = bias.rank() == 1 && x.shape().last() == Some(&bias.count());
    ensure!(fits, "the bias {} does not fit {}", bias.ty(), x.ty());
    x + bias.cast(x.dtype())
}
