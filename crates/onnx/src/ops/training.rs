//! The ops that behave differently in training: dropout and batch normalisation.

use std::ops::Range;

use tremula_ir::{Compare, DType, Error, Expr, Result, Shape, ensure};

use super::norm::{deviation, normalised};
use super::util::{aligned_at, require_float};
use super::{Domain, Operator, Outputs, general, outputs};
use crate::Mode;
use crate::mode::exported_for_training;
use crate::node::Node;

pub(super) const OPERATORS: &[Operator] = &[
    general("BatchNormalization", 1, 5, batch_norm)
        .with("epsilon is_test momentum spatial training_mode"),
    general("Dropout", 1, 3, dropout).with("is_test ratio seed"),
];

/// The inputs of batch normalisation that hold the running mean and the running variance.
pub(crate) const STATISTICS: [usize; 2] = [3, 4];

/// The share of elements that the node drops in the mode of its import.
pub(super) fn dropped_share(node: Node<'_>) -> Result<f64> {
    // Before opset 12 the runtime chooses the mode, unless `is_test` does.
    let by_default = match node.frame.state.mode {
        Mode::Evaluation | Mode::Inference { .. } | Mode::Training { key: None, .. } => {
            return Ok(0.0);
        }
        Mode::Training { .. } => true,
        Mode::AsWritten => false,
    };
    let is_training = match node.opset() {
        ..12 => node.int("is_test")?.map_or(by_default, |is_test| is_test == 0),
        _ => node.has_input(2) && node.known_scalar(2)?.is_true(),
    };
    match (is_training, node.has_input(1)) {
        (false, _) => Ok(0.0),
        (true, true) => Ok(node.known_scalar(1)?.to_f64()),
        (true, false) => node.float_or("ratio", 0.5),
    }
}

fn dropout(node: Node<'_>) -> Result<Outputs> {
    let (x, ratio) = (node.input(0)?, dropped_share(node)?);
    let mask = x.ty().with_dtype(if node.opset() < 10 { x.dtype() } else { DType::Bool });
    if ratio == 0.0 {
        let mask = node.has_output(1).then(|| node.builder().full(&mask, true)).transpose()?;
        return outputs([x].into_iter().chain(mask));
    }
    let key = node.frame.state.next_key()?.ok_or_else(|| exported_for_training("dropout"))?;
    let kept = || {
        let ones = node.builder().full(&x.ty(), 1)?;
        key.dropout(ones, ratio)?.compare(Compare::NotEqual, 0)?.cast(mask.dtype)
    };
    let mask = node.has_output(1).then(kept).transpose()?;
    outputs([key.dropout(x, ratio)?].into_iter().chain(mask))
}

/// A batch normalisation, with its input widened and given an axis of channels.
struct BatchNorm<'p> {
    node: Node<'p>,
    x: Expr<'p>,
    /// The axes along which each position has statistics of its own.
    own_axes: Range<usize>,
}

pub(super) fn batch_norm(node: Node<'_>) -> Result<Outputs> {
    let input = require_float(node.input(0)?)?;
    let x = input.widen()?;
    let x = if x.rank() < 2 { x.reshape(&[x.count(), 1])? } else { x };
    let own_axes = if node.int_or("spatial", 1)? != 0 { 1..2 } else { 1..x.rank() };
    let norm = BatchNorm { node, x, own_axes };
    let is_evaluating = matches!(node.frame.state.mode, Mode::Evaluation);
    let (y, statistics) = if node.step.normalises_by_batch() && !is_evaluating {
        norm.by_batch()?
    } else {
        norm.by_running_statistics()?
    };
    let mut results = Outputs::from_buf([y.cast(input.dtype())?.reshape(&input.shape())?.into()]);
    for statistic in statistics.into_iter().take(node.output_count().saturating_sub(1)) {
        results.push(statistic.cast(node.input_type(3)?.dtype)?.into());
    }
    Ok(results)
}

impl<'p> BatchNorm<'p> {
    fn per_channel(&self, tensor: Expr<'p>) -> Result<Expr<'p>> {
        tensor.cast(self.x.dtype())?.reshape(&self.x.shape()[self.own_axes.clone()])
    }

    fn parameter(&self, index: usize) -> Result<Expr<'p>> {
        self.per_channel(self.node.input(index)?)
    }

    fn affine(&self, x: Expr<'p>, scale: Expr<'p>, bias: Expr<'p>) -> Result<Expr<'p>> {
        (x * aligned_at(scale, 1, x.rank()))? + aligned_at(bias, 1, x.rank())
    }

    fn by_running_statistics(&self) -> Result<(Expr<'p>, [Expr<'p>; 4])> {
        let (mean, variance) = (self.parameter(3)?, self.parameter(4)?);
        let factor = (self.parameter(1)? / deviation(self.node, variance))?;
        let y = self.affine(self.x, factor, (self.parameter(2)? - mean * factor)?)?;
        Ok((y, [mean, variance, mean, variance]))
    }

    /// The result, then the next running mean and variance, then those of the batch.
    fn by_batch(&self) -> Result<(Expr<'p>, [Expr<'p>; 4])> {
        let x = self.x;
        let axes: Shape = (0..x.rank()).filter(|axis| !self.own_axes.contains(axis)).collect();
        let ([source, scale], mean, variance) = self.standardise(&axes)?;
        let y = self.affine(source, scale, self.parameter(2)?)?;
        let (mean, variance) = (self.per_channel(mean)?, self.per_channel(variance)?);
        let running_mean = self.follow(3, mean, 1.0)?;
        let running_variance = self.follow(4, variance, self.variance_correction(&axes)?)?;
        Ok((y, [running_mean, running_variance, mean, variance]))
    }

    /// Two factors of the scaled, standardised input, then the mean and the variance that it had.
    fn standardise(&self, axes: &[usize]) -> Result<([Expr<'p>; 2], Expr<'p>, Expr<'p>)> {
        let (node, x, scale) = (self.node, self.x, self.parameter(1)?);
        if let Some(group) = node.frame.state.mode.norm_group().filter(|x| x.size > 1) {
            // With one factor for each channel, the backward pass keeps only the deviations.
            let (mean, variance) = x.joint_moments(axes, group)?;
            let factor = (scale / deviation(node, self.per_channel(variance)?))?;
            return Ok(([(x - mean)?, factor], mean, variance));
        }
        let (standardised, mean) = (normalised(node, x, axes)?, x.mean(axes)?);
        let centred = (x - mean)?;
        Ok(([standardised, scale], mean, (centred * centred)?.mean(axes)?))
    }

    fn variance_correction(&self, axes: &[usize]) -> Result<f64> {
        // PopART's own op differs from the standard one in just this.
        let is_unbiased = self.node.step.operator.domain() == Domain::Graphcore
            || matches!(self.node.frame.state.mode, Mode::Training { unbiased_variance: true, .. });
        if !is_unbiased {
            return Ok(1.0);
        }
        let members = self.node.frame.state.mode.norm_group().map_or(1, |group| group.size);
        let count = members * axes.iter().map(|&axis| self.x.shape()[axis]).product::<usize>();
        ensure!(
            count > 1,
            "training needs more than one value for each channel of {}",
            self.x.ty()
        );
        Ok(count as f64 / (count - 1) as f64)
    }

    /// Moves the running statistic in input `index` towards `correction · of_batch`.
    fn follow(&self, index: usize, of_batch: Expr<'p>, correction: f64) -> Result<Expr<'p>> {
        let (node, state) = (self.node, &self.node.frame.state);
        let (slot, stored) = (node.slot(index)?, node.input(index)?);
        // A layer that is applied twice updates its statistics twice.
        let updated = state.updates.borrow().get(&slot).map(|&value| node.builder().expr(value));
        let old = self.per_channel(updated.unwrap_or(stored))?;
        let momentum = node.float_or("momentum", 0.9)?;
        let new = ((old * momentum)? + of_batch * ((1.0 - momentum) * correction))?;
        if matches!(state.mode, Mode::Training { .. }) {
            if node.frame.is_branch {
                return Err(Error::unsupported("batch normalisation cannot train in a branch"));
            }
            let next = new.cast(stored.dtype())?.reshape(&stored.shape())?;
            state.updates.borrow_mut().insert(slot, next.id());
        }
        Ok(new)
    }
}
