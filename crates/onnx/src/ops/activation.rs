//! Activations, and softmax with its relatives.

use tremula_ir::ops::TopK;
use tremula_ir::{DType, Error, Expr, Operand, Result, Unary, ensure};

use super::util::{aligned_at, iota_along, merged, require_float, scaled};
use super::{Operator, op};
use crate::node::Node;

pub(super) const OPERATORS: &[Operator] = &[
    op("Relu", 1, 1, |node| node.input(0)?.max(0)),
    op("LeakyRelu", 1, 1, |node| {
        leaky(require_float(node.input(0)?)?, node.float_or("alpha", 0.01)?)
    })
    .with("alpha")
    .widened(),
    op("PRelu", 1, 2, prelu),
    op("ThresholdedRelu", 10, 1, |node| thresholded(node.input(0)?, node.float_or("alpha", 1.0)?))
        .with("alpha")
        .widened(),
    op("Elu", 1, 1, |node| elu(node.input(0)?, node.float_or("alpha", 1.0)?))
        .with("alpha")
        .widened(),
    op("Selu", 1, 1, |node| {
        // The first version's defaults have fewer digits.
        let early = |default: f32| (node.opset() < 6).then_some(default.into());
        let alpha = node.float("alpha")?.or(early(1.6732));
        selu(node.input(0)?, alpha, node.float("gamma")?.or(early(1.0507)))
    })
    .with("alpha gamma")
    .widened(),
    op("Celu", 12, 1, celu).with("alpha").widened(),
    op("HardSigmoid", 1, 1, |node| {
        hard_sigmoid(node.input(0)?, node.float_or("alpha", 0.2)?, node.float_or("beta", 0.5)?)
    })
    .with("alpha beta")
    .widened(),
    op("HardSwish", 14, 1, |node| node.input(0).and_then(|x| x * hard_sigmoid(x, 1.0 / 6.0, 0.5)))
        .widened(),
    op("Softplus", 1, 1, |node| softplus(node.input(0)?)).widened(),
    op("Softsign", 1, 1, |node| softsign(node.input(0)?)).widened(),
    op("Mish", 18, 1, |node| node.input(0).and_then(|x| x * softplus(x)?.unary(Unary::Tanh)))
        .widened(),
    op("Shrink", 9, 1, shrink).with("bias lambd").widened(),
    op("Gelu", 20, 1, gelu).with("approximate=none|tanh"),
    op("Swish", 24, 1, |node| swish(node.input(0)?, node.float_or("alpha", 1.0)?))
        .with("alpha")
        .widened(),
    op("GeGLU", 29, 2, |node| gated(node, gelu(node)?)).with("approximate=none|tanh").widened(),
    op("SwiGLU", 28, 2, |node| gated(node, swish(node.input(0)?, node.float_or("alpha", 1.0)?)?))
        .with("alpha")
        .widened(),
    op("Softmax", 1, 1, |node| along_axis(node, |x, axis| x.softmax(axis))).with("axis"),
    op("LogSoftmax", 1, 1, |node| along_axis(node, |x, axis| x.log_softmax(axis))).with("axis"),
    op("Hardmax", 1, 1, |node| along_axis(node, hardmax)).with("axis"),
];

pub(super) fn leaky<'p>(x: Expr<'p>, slope: impl Operand<'p>) -> Result<Expr<'p>> {
    // At zero the gradient is the slope, as in PyTorch.
    x.where_else(x.greater(0)?, x * slope)
}

fn prelu(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, mut slope) = (node.input(0)?, node.input(1)?);
    // Before broadcasting came in, a vector held one slope for each channel.
    if node.opset() < 7 && slope.rank() == 1 && x.rank() > 1 {
        slope = aligned_at(slope, 1, x.rank())?;
    }
    leaky(x, slope.broadcast_to(&x.shape()))
}

fn thresholded(x: Expr<'_>, threshold: f64) -> Result<Expr<'_>> {
    require_float(x)?.where_else(x.greater(threshold)?, 0)
}

fn elu(x: Expr<'_>, alpha: f64) -> Result<Expr<'_>> {
    // The zero keeps infinity out of the side that is not taken, where it would spoil a gradient.
    let is_positive = x.greater(0)?;
    x.where_else(is_positive, scaled(x.zero_where(is_positive)?.unary(Unary::Expm1)?, alpha))
}

pub(super) fn selu(x: Expr<'_>, alpha: Option<f64>, gamma: Option<f64>) -> Result<Expr<'_>> {
    elu(x, alpha.unwrap_or(1.673_263_2f32.into()))? * gamma.unwrap_or(1.050_701f32.into())
}

fn celu(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, alpha) = (node.input(0)?, node.float_or("alpha", 1.0)?);
    ((x.min(0)? / alpha)?.unary(Unary::Expm1)? * alpha)?.where_else(x.less(0)?, x)
}

/// `alpha · x + beta`, kept between 0 and 1.
pub fn hard_sigmoid(x: Expr<'_>, alpha: f64, beta: f64) -> Result<Expr<'_>> {
    ((require_float(x)? * alpha)? + beta)?.max(0)?.min(1)
}

/// `log(1 + exp(x))`
pub fn softplus(x: Expr<'_>) -> Result<Expr<'_>> {
    /// From here on `log(1 + exp(x))` rounds to `x` even in float64, and `exp` is still finite.
    const LINEAR_FROM: f64 = 40.0;
    let curve = x.min(LINEAR_FROM)?.unary(Unary::Exp)?.unary(Unary::Log1p)?;
    x.where_else(x.greater(LINEAR_FROM)?, curve)
}

fn softsign(x: Expr<'_>) -> Result<Expr<'_>> {
    require_float(x)? / (x.unary(Unary::Abs)? + 1)
}

fn shrink(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, bias, bound) =
        (node.input(0)?, node.float_or("bias", 0.0)?, node.float_or("lambd", 0.5)?);
    let x = if x.dtype().is_float() { x } else { x.cast(DType::F64)? };
    (x + bias)?.where_else(x.less(-bound)?, (x - bias)?.where_else(x.greater(bound)?, 0))
}

fn gelu(node: Node<'_>) -> Result<Expr<'_>> {
    let is_exact = node.text_or("approximate", "none")? == "none";
    node.input(0)?.unary(if is_exact { Unary::Gelu } else { Unary::GeluTanh })
}

pub(super) fn swish(x: Expr<'_>, alpha: f64) -> Result<Expr<'_>> {
    if alpha == 1.0 { x.unary(Unary::Silu) } else { x * (x * alpha)?.unary(Unary::Sigmoid) }
}

fn gated<'p>(node: Node<'p>, gate: Expr<'p>) -> Result<Expr<'p>> {
    let value = node.input(1)?;
    ensure!(gate.shape() == value.shape(), "the shapes of {} and {} differ", gate.ty(), value.ty());
    gate * value
}

/// A function that a layer names in an attribute.
#[derive(Clone, Copy)]
pub(super) struct Activation<'a> {
    name: &'a str,
    alpha: f64,
    beta: f64,
}

impl<'a> Activation<'a> {
    /// Asks only for the parameters that the function has.
    pub fn new(
        name: &'a str,
        alpha: impl FnOnce() -> Option<f64>,
        beta: impl FnOnce() -> Option<f64>,
    ) -> Self {
        let defaults: (Option<f32>, Option<f32>) = match name {
            "Affine" => (Some(1.0), Some(0.0)),
            "ScaledTanh" => (Some(1.0), Some(1.0)),
            "HardSigmoid" => (Some(0.2), Some(0.5)),
            "LeakyRelu" => (Some(0.01), None),
            "ThresholdedRelu" | "Elu" => (Some(1.0), None),
            _ => (None, None),
        };
        let alpha = defaults.0.map_or(0.0, |default| alpha().unwrap_or(default.into()));
        let beta = defaults.1.map_or(0.0, |default| beta().unwrap_or(default.into()));
        Self { name, alpha, beta }
    }

    pub fn apply(self, x: Expr<'_>) -> Result<Expr<'_>> {
        let Self { name, alpha, beta } = self;
        match name {
            "Relu" => x.max(0),
            "Tanh" => x.unary(Unary::Tanh),
            "Sigmoid" => x.unary(Unary::Sigmoid),
            "Affine" => (x * alpha)? + beta,
            "LeakyRelu" => leaky(x, alpha),
            "ThresholdedRelu" => thresholded(x, alpha),
            "ScaledTanh" => (x * beta)?.unary(Unary::Tanh)? * alpha,
            "HardSigmoid" => hard_sigmoid(x, alpha, beta),
            "Elu" => elu(x, alpha),
            "Softsign" => softsign(x),
            "Softplus" => softplus(x),
            _ => Err(Error::internal(format!("the activation {name} was not refused"))),
        }
    }
}

/// Before opset 13 these ops work over the given axis and all later ones together.
fn along_axis<'p>(
    node: Node<'p>,
    apply: fn(Expr<'p>, usize) -> Result<Expr<'p>>,
) -> Result<Expr<'p>> {
    let x = node.input(0)?;
    if node.opset() >= 13 {
        return apply(x, node.axis(-1, x.rank())?);
    }
    over_trailing_axes(x, node.axis(1, x.rank())?, apply)
}

/// Applies a function of one axis to `axis` and all later ones together.
pub(super) fn over_trailing_axes<'p>(
    x: Expr<'p>,
    axis: usize,
    apply: fn(Expr<'p>, usize) -> Result<Expr<'p>>,
) -> Result<Expr<'p>> {
    apply(merged(x, axis, x.rank() - 1)?, axis)?.reshape(&x.shape())
}

fn hardmax(x: Expr<'_>, axis: usize) -> Result<Expr<'_>> {
    if x.count() == 0 {
        return Ok(x);
    }
    let (_, index) = x.top_k(TopK { axis, k: 1, largest: true })?;
    index.equal(iota_along(x.builder(), x.shape()[axis], axis, x.rank()))?.cast(x.dtype())
}
