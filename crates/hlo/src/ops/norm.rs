//! Batch normalisation, and the layer normalisation that Keras writes as one.

use tremula_ir::ops::{LayerNorm, LayerNormGradient};
use tremula_ir::{Expr, Grouping, Real, Result, Shape, Unary};

use crate::frame::{Node, Value};
use crate::views::{Order, along, is_number, other_axes, reshaped, uniform};

/// The tensor that a node normalises, in the order in which it is computed.
struct Norm<'p> {
    order: Order,
    x: Expr<'p>,
    /// All but that of the features.
    axes: Shape,
    /// That of one number for each feature.
    column: Shape,
    epsilon: f64,
    /// The replicas that share statistics.
    group: Option<Grouping>,
    /// The same thing as a norm of rows, where it is one.
    of_rows: Option<LayerNorm>,
}

impl<'p> Norm<'p> {
    fn new(node: &Node<'_, 'p>, x: Expr<'p>, scale: Expr<'p>) -> Result<Self> {
        let (order, feature) = (Order::of(&[x]), node.hlo.feature_index as usize);
        let (place, epsilon) = (order.places(&[feature])[0], f64::from(node.hlo.epsilon));
        // Keras reshapes the rows of a layer normalisation to the features of a single image.
        let is_of_rows =
            matches!(x.shape()[..], [1, _, _, 1]) && feature == 1 && is_number(scale, 1.0);
        let size = node.frame.import.options.norm_group_size;
        Ok(Self {
            axes: other_axes(x.rank(), &[place]),
            column: along(x.rank(), place, x.shape()[feature]),
            x: order.enter(x)?.widen()?,
            order,
            epsilon,
            group: (size > 1 && !is_of_rows).then_some(Grouping::consecutive(size)),
            of_rows: is_of_rows.then_some(LayerNorm { epsilon: Real(epsilon), centre: true }),
        })
    }

    fn column(&self, vector: Expr<'p>) -> Result<Expr<'p>> {
        reshaped(vector, &self.column)?.widen()
    }

    /// The mean over the whole group, given one replica's sum.
    fn mean_of(&self, sum: Expr<'p>) -> Result<Expr<'p>> {
        let mean = (sum / (self.x.count() / sum.count().max(1)) as f64)?;
        self.group.map_or(Ok(mean), |group| mean.all_mean(group))
    }

    fn moments(&self, is_stable: bool) -> Result<(Expr<'p>, Expr<'p>)> {
        let mean = self.mean_of(self.x.sum(&self.axes)?)?;
        let mean_square = |x: Expr<'p>| self.mean_of((x * x)?.sum(&self.axes)?);
        let variance = match is_stable {
            true => mean_square((self.x - mean)?)?,
            // Cancellation can leave the difference below zero.
            false => (mean_square(self.x)? - mean * mean)?.max(0.0)?,
        };
        Ok((mean, variance))
    }

    fn factor(&self, variance: Expr<'p>) -> Result<Expr<'p>> {
        1.0 / (variance + self.epsilon)?.unary(Unary::Sqrt)?
    }

    fn normalised(
        &self,
        moments: (Expr<'p>, Expr<'p>),
        [scale, offset]: [Expr<'p>; 2],
    ) -> Result<Expr<'p>> {
        let gain = (self.factor(moments.1)? * self.column(scale))?;
        self.order.leave((((self.x - moments.0)? * gain)? + self.column(offset))?)
    }

    /// A full tensor and two vectors, as HLO's results.
    fn results(&self, like: Expr<'p>, full: Expr<'p>, vectors: [Expr<'p>; 2]) -> Result<Value<'p>> {
        let [first, second] = vectors.map(|x| x.reshape(&[x.count()])?.cast(like.dtype()));
        Ok(Value::tuple([full.cast(like.dtype())?, first?, second?]))
    }
}

fn rows(x: Expr<'_>) -> Result<Expr<'_>> {
    reshaped(x, &x.shape()[1..3])
}

pub(super) fn inference<'p>(node: &Node<'_, 'p>) -> Result<Expr<'p>> {
    let [x, scale, offset, mean, variance] = node.arrays()?;
    let norm = Norm::new(node, x, scale)?;
    norm.normalised((norm.column(mean)?, norm.column(variance)?), [scale, offset])?.cast(x.dtype())
}

/// Gives the result, the mean and the variance.
pub(super) fn training<'p>(node: &Node<'_, 'p>) -> Result<Value<'p>> {
    let [x, scale, offset] = node.arrays()?;
    let norm = Norm::new(node, x, scale)?;
    let (mean, variance) = norm.moments(node.frame.import.options.stable_statistics)?;
    let y = match norm.of_rows.filter(|_| is_number(offset, 0.0)) {
        Some(op) => rows(x)?.layer_norm(op, None, None)?.reshape(&x.shape())?,
        None => norm.normalised((mean, variance), [scale, offset])?,
    };
    norm.results(x, y, [mean, variance])
}

/// Gives the gradients of the input, the scale and the offset.
pub(super) fn gradient<'p>(node: &Node<'_, 'p>) -> Result<Value<'p>> {
    let [x, scale, mean, variance, given] = node.arrays()?;
    let norm = Norm::new(node, x, scale)?;
    let (dy, factor) = (norm.order.enter(given)?.widen()?, norm.factor(norm.column(variance)?)?);
    let deviations = (norm.x - norm.column(mean))?;
    let (level, slope) = (dy.sum(&norm.axes)?, (dy * deviations)?.sum(&norm.axes)?);
    let dx = match norm.of_rows {
        Some(of) => {
            let ones = node.builder().full(&x.ty().with_shape(&[x.shape()[2]]), 1)?;
            let operands = [rows(x)?, ones, rows(given)?];
            node.builder().apply_one(LayerNormGradient { of }, &operands)?.reshape(&x.shape())?
        }
        None => {
            let trend = (deviations * (norm.mean_of(slope)? * (factor * factor)))?;
            let rest = ((dy - norm.mean_of(level))? - trend)?;
            norm.order.leave((rest * (factor * norm.column(scale)))?)?
        }
    };
    norm.results(x, dx, [(slope * factor)?, level])
}

/// TensorFlow multiplies the variance by `n / (n - 1)` for the moving average. Where replicas share
/// statistics, this gives that product with the `n` of the whole group.
pub(super) fn pooled_correction<'p>(
    node: &Node<'_, 'p>,
    variance: Expr<'p>,
    factor: Expr<'p>,
) -> Option<Result<Expr<'p>>> {
    let replicas = node.frame.import.options.norm_group_size;
    if replicas == 1 || !node.hlo.metadata.op_type.starts_with("FusedBatchNorm") {
        return None;
    }
    let element =
        node.source(0).filter(|x| x.opcode == "get-tuple-element" && x.tuple_index == 2)?;
    let norm = node.body.instruction(*element.operand_ids.first()?)?;
    let count = norm.shape.tuple_shapes.first()?.ty().ok()?.count() / variance.count().max(1);
    let pooled = (count * replicas) as f64;
    (norm.opcode == "batch-norm-training" && uniform(factor).is_some())
        .then(|| variance * (pooled / (pooled - 1.0)))
}
