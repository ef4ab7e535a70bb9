//! One step of an optimizer, from ONNX's preview of training.

use tremula_ir::{Binary, DType, Expr, Result, Unary, ensure};

use super::util::require_float;
use super::{Domain, Operator, Outputs, VARIADIC, general, outputs};
use crate::node::{Node, required};

const fn optimizer(name: &'static str, import: fn(Node<'_>) -> Result<Outputs>) -> Operator {
    general(name, 1, VARIADIC, import).in_domain(Domain::Training)
}

pub(super) const OPERATORS: &[Operator] = &[
    optimizer("Adagrad", |node| for_each_weight(node, 1, adagrad))
        .with("decay_factor epsilon norm_coefficient"),
    optimizer("Adam", |node| for_each_weight(node, 2, adam))
        .with("alpha beta epsilon norm_coefficient norm_coefficient_post"),
    optimizer("Momentum", |node| for_each_weight(node, 1, momentum))
        .with("alpha beta mode=standard|nesterov norm_coefficient"),
];

/// What the update of one weight starts from.
struct Update<'p> {
    node: Node<'p>,
    rate: Expr<'p>,
    /// The number of updates so far, as a float64.
    count: Expr<'p>,
    weight: Expr<'p>,
    /// With that of the weight's norm.
    gradient: Expr<'p>,
    states: Vec<Expr<'p>>,
}

/// After the rate and the count come all the weights, all their gradients, and so on for each of
/// the `states`. `rule` gives the next weight and states, and the outputs are grouped alike.
fn for_each_weight<'p>(
    node: Node<'p>,
    states: usize,
    rule: fn(Update<'p>) -> Result<Vec<Expr<'p>>>,
) -> Result<Outputs> {
    let (rate, count) = (node.input(0)?.reshape(&[])?, node.input(1)?.reshape(&[])?);
    let (tensors, kinds) = (node.inputs()?.split_off(2), states + 2);
    ensure!(tensors.len().is_multiple_of(kinds), "it needs {kinds} inputs for each weight");
    let (weights, decay) = (tensors.len() / kinds, node.float_or("norm_coefficient", 0.0)?);
    let update = |index: usize| {
        let own: Vec<_> = tensors[index..].iter().copied().step_by(weights).collect();
        let (weight, states) = (require_float(own[0])?, own[2..].to_vec());
        let (rate, count) = (rate.cast(weight.dtype())?, count.cast(DType::F64)?);
        rule(Update { node, rate, count, weight, gradient: (own[1] + weight * decay)?, states })
    };
    let updated = (0..weights).map(update).collect::<Result<Vec<_>>>()?;
    outputs((0..=states).flat_map(|kind| updated.iter().map(move |results| results[kind])))
}

impl<'p> Update<'p> {
    /// The weight after a step against `direction`, which is damped by the root of `squares`.
    fn adaptive(
        &self,
        boost: Expr<'p>,
        direction: Expr<'p>,
        squares: Expr<'p>,
    ) -> Result<Expr<'p>> {
        let rate = (self.rate * boost.cast(self.rate.dtype()))?;
        let root = (squares.unary(Unary::Sqrt)? + self.node.float_or("epsilon", 1e-6)?)?;
        self.weight - (direction * rate)? / root
    }
}

fn adagrad(update: Update<'_>) -> Result<Vec<Expr<'_>>> {
    let Update { node, count, gradient, .. } = update;
    let squares = (update.states[0] + gradient * gradient)?;
    let boost = (1.0 / ((count * node.float_or("decay_factor", 0.0)?)? + 1)?)?;
    Ok(vec![update.adaptive(boost, gradient, squares)?, squares])
}

fn adam(update: Update<'_>) -> Result<Vec<Expr<'_>>> {
    let Update { node, count, gradient, .. } = update;
    let (alpha, beta) = (node.float_or("alpha", 0.9)?, node.float_or("beta", 0.999)?);
    let mean = ((update.states[0] * alpha)? + gradient * (1.0 - alpha))?;
    let squares = ((update.states[1] * beta)? + (gradient * gradient)? * (1.0 - beta))?;
    let filled =
        |keep| 1.0 - node.builder().scalar(DType::F64, keep)?.binary(Binary::Pow, count)?;
    let boost = (filled(beta)?.unary(Unary::Sqrt)? / filled(alpha))?;
    let weight = update.adaptive(boost.where_else(count.greater(0)?, 1)?, mean, squares)?;
    Ok(vec![(weight * (1.0 - node.float_or("norm_coefficient_post", 0.0)?))?, mean, squares])
}

fn momentum(update: Update<'_>) -> Result<Vec<Expr<'_>>> {
    let Update { node, rate, count, weight, gradient, states } = update;
    let alpha = required(node.float("alpha")?, "alpha")?;
    let damped = (gradient * required(node.float("beta")?, "beta")?)?;
    let velocity = ((states[0] * alpha)? + damped.where_else(count.greater(0)?, gradient))?;
    let looks_ahead = node.text_or("mode", "standard")? == "nesterov";
    let direction = if looks_ahead { (gradient + velocity * alpha)? } else { velocity };
    Ok(vec![(weight - direction * rate)?, velocity])
}
