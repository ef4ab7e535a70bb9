//! Softmax and its logarithm.

use serde::{Deserialize, Serialize};

use super::{Composite, arity, require_axis, require_float};
use crate::gradient::Backward;
use crate::{Binary, Expr, Result, Type, Unary};

/// `exp(x) / Σ exp(x)` along an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Softmax {
    /// The axis that sums to one.
    pub axis: usize,
    /// Whether the result is the logarithm of that.
    pub log: bool,
}

impl Composite for Softmax {
    fn infer(&self, operands: &[&Type]) -> Result<Type> {
        let [x] = arity(operands)?;
        require_float(x)?;
        require_axis(x, self.axis)?;
        Ok(x.clone())
    }

    fn expand<'p>(&self, x: &[Expr<'p>]) -> Result<Expr<'p>> {
        let shifted = (x[0] - x[0].reduce(Binary::Max, &[self.axis]))?;
        let powers = shifted.unary(Unary::Exp)?;
        if !self.log {
            return powers / powers.sum(&[self.axis]);
        }
        // Beside the peak's one, small terms would be lost, and with them a small logarithm.
        let peaks = shifted.equal(0)?.cast(shifted.dtype())?;
        let rest = ((powers - peaks)?.sum(&[self.axis])? + (peaks.sum(&[self.axis])? - 1))?;
        shifted - rest.unary(Unary::Log1p)
    }
}

impl Softmax {
    pub(super) fn backward(&self, backward: &mut Backward) -> Result<()> {
        let ([_, y, dy], axes) = (backward.wide()?, [self.axis]);
        backward.give(0, || match self.log {
            true => dy - y.unary(Unary::Exp)? * dy.sum(&axes),
            false => y * (dy - (dy * y)?.sum(&axes)),
        })
    }
}

impl Expr<'_> {
    /// See [`Softmax`].
    pub fn softmax(self, axis: usize) -> Result<Self> {
        self.apply(Softmax { axis, log: false })
    }

    /// See [`Softmax`].
    pub fn log_softmax(self, axis: usize) -> Result<Self> {
        self.apply(Softmax { axis, log: true })
    }
}
