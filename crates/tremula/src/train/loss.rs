//! What a trainer lowers.

use tremula_base::{DType, Error, Result, Tensor, TensorRef, Type};
use tremula_ir::{Expr, Scalar};
use tremula_train::loss::{self, Reduction};

/// The last data input of a loss that ignores some labels: see [`Loss::divisor`].
const DIVISOR: &str = "tremula/divisor";

/// A number to lower. Each loss is a mean over the elements of a batch.
///
/// `output` names any tensor of the model, and `target` a tensor of each batch.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Loss {
    kind: Kind,
    pub(crate) output: String,
    pub(crate) target: Option<String>,
    ignore_index: Option<i64>,
    class_axis: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    CrossEntropy,
    Mse,
    L1,
    Bce,
    BceWithLogits,
    Output,
}

impl Loss {
    fn new(kind: Kind, output: &str, target: Option<&str>) -> Self {
        let (output, target) = (output.to_owned(), target.map(str::to_owned));
        Self { kind, output, target, ignore_index: None, class_axis: None }
    }

    /// The cross-entropy of logits, whose last axis is the classes, with integer labels.
    pub fn cross_entropy(output: &str, target: &str) -> Self {
        Self::new(Kind::CrossEntropy, output, Some(target))
    }

    /// The squared difference.
    pub fn mse(output: &str, target: &str) -> Self {
        Self::new(Kind::Mse, output, Some(target))
    }

    /// The absolute difference.
    pub fn l1(output: &str, target: &str) -> Self {
        Self::new(Kind::L1, output, Some(target))
    }

    /// The binary cross-entropy of logits, with targets from 0 to 1.
    pub fn bce(output: &str, target: &str) -> Self {
        Self::new(Kind::BceWithLogits, output, Some(target))
    }

    /// The binary cross-entropy of probabilities, with targets from 0 to 1.
    pub fn bce_of_probabilities(output: &str, target: &str) -> Self {
        Self::new(Kind::Bce, output, Some(target))
    }

    /// A float with one element that the model computes itself.
    pub fn output(name: &str) -> Self {
        Self::new(Kind::Output, name, None)
    }

    /// Leaves the labels that equal `index` out of a cross-entropy.
    pub fn ignore_index(self, index: i64) -> Self {
        Self { ignore_index: Some(index), ..self }
    }

    /// Takes the classes of a cross-entropy along this axis. A negative one counts from the end.
    pub fn class_axis(self, axis: i64) -> Self {
        Self { class_axis: Some(axis), ..self }
    }

    pub(crate) fn has_classes(&self) -> bool {
        self.kind == Kind::CrossEntropy
    }

    pub(super) fn check(&self) -> Result<()> {
        match self.ignore_index.or(self.class_axis) {
            Some(_) if !self.has_classes() => {
                Err(Error::input("only a cross-entropy has an ignore_index and a class axis"))
            }
            _ => Ok(()),
        }
    }

    fn axis_in(&self, output: &Type) -> Result<usize> {
        let (axis, rank) = (self.class_axis.unwrap_or(-1), output.rank() as i64);
        match (-rank..rank).contains(&axis) {
            true => Ok(axis.rem_euclid(rank) as usize),
            false => Err(Error::input(format!("{:?}, {output}, has no axis {axis}", self.output))),
        }
    }

    /// The type of a target for an `output` of this type.
    #[cfg(feature = "cli")]
    pub(super) fn target_type(&self, output: &Type) -> Result<Type> {
        if !self.has_classes() {
            return Ok(output.with_dtype(output.dtype.computed_as()));
        }
        let mut shape = output.shape.clone();
        shape.remove(self.axis_in(output)?);
        Ok(Type::new(DType::I64, &shape))
    }

    /// Adds the loss to a graph, as a scalar.
    pub(super) fn apply<'p>(&self, output: Expr<'p>, target: Option<Expr<'p>>) -> Result<Expr<'p>> {
        let mean = Reduction::Mean;
        let loss = match (self.kind, target) {
            (Kind::CrossEntropy, Some(labels)) => self.mean_cross_entropy(output, labels),
            (Kind::Mse, Some(target)) => loss::mean_squared_error(output, target, mean),
            (Kind::L1, Some(target)) => loss::l1(output, target, mean),
            (Kind::Bce, Some(target)) => loss::binary_cross_entropy(output, target, mean),
            (Kind::BceWithLogits, Some(target)) => {
                loss::binary_cross_entropy_with_logits(output, target, mean)
            }
            _ if output.dtype().is_float() && output.count() == 1 => output.widen()?.reshape(&[]),
            _ => Err(Error::input(format!(
                "the loss {:?} should be one float, not {}",
                self.output,
                output.ty()
            ))),
        };
        // What a loss refuses is a batch that does not fit the model.
        loss.map_err(|error| Error::input(error.message()))
    }

    fn mean_cross_entropy<'p>(&self, logits: Expr<'p>, labels: Expr<'p>) -> Result<Expr<'p>> {
        let axis = self.axis_in(&logits.ty())?;
        if self.ignore_index.is_none() {
            return loss::cross_entropy(logits, labels, axis, None, Reduction::Mean);
        }
        let divisor = logits.builder().input(DIVISOR, Type::new(DType::F64, &[]))?;
        let sum = loss::cross_entropy(logits, labels, axis, self.ignore_index, Reduction::Sum)?;
        sum / divisor.cast(sum.dtype())
    }

    /// The number of `labels` that count, if some may be ignored.
    pub(super) fn counted(&self, labels: &TensorRef<'_>) -> Option<usize> {
        let ignored = self.ignore_index?;
        Some(scalars(labels).filter(|label| label.to_i64() != ignored).count())
    }

    /// For each of a replica's `parts` micro-batches, an equal share of the labels that count in
    /// all `pieces` of the job.
    ///
    /// Dividing by their own numbers would give a label more weight where its part has few.
    pub(super) fn divisor(counted: f64, pieces: usize, parts: usize) -> Result<Tensor> {
        let share = counted.max(1.0) / pieces as f64;
        let shape: &[usize] = if parts > 1 { &[parts] } else { &[] };
        Tensor::from_fn(Type::new(DType::F64, shape), |_| Ok(share.into()))
    }

    /// What to try when the loss is not finite.
    pub(super) fn advice(&self) -> String {
        match self.kind {
            Kind::Bce => format!(
                "{:?} must hold probabilities from 0 to 1: if it holds logits, use the loss for logits",
                self.output
            ),
            _ => "look for non-finite data, or lower the learning rate".to_owned(),
        }
    }

    /// Warns if the loss takes logits, but `op_type` has made probabilities of them already.
    pub(super) fn warn_if_given_probabilities(&self, op_type: &str) {
        if let (Kind::CrossEntropy, "Softmax") | (Kind::BceWithLogits, "Sigmoid") =
            (self.kind, op_type)
        {
            log::warn!(
                "the loss takes logits, but {:?} comes from a {op_type}: name that node's input instead",
                self.output
            );
        }
    }

    /// Fails if an element of `target` is out of range for an `output` of this type.
    pub(super) fn check_target(&self, target: &TensorRef<'_>, output: &Type) -> Result<()> {
        let (stray, expected) = match self.kind {
            Kind::CrossEntropy => {
                let classes = output.shape[self.axis_in(output)?] as i64;
                let is_label = |x: i64| (0..classes).contains(&x) || Some(x) == self.ignore_index;
                let Some(stray) = find(target, |x| !is_label(x.to_i64())) else { return Ok(()) };
                (stray, format!("the model has the classes 0 to {}", classes - 1))
            }
            Kind::Bce | Kind::BceWithLogits => {
                let is_stray = |x: Scalar| !(0.0..=1.0).contains(&x.to_f64());
                let Some(stray) = find(target, is_stray) else { return Ok(()) };
                (stray, "a binary cross-entropy takes 0 to 1".to_owned())
            }
            Kind::Mse | Kind::L1 | Kind::Output => return Ok(()),
        };
        let ((index, value), name) = (stray, self.target.as_deref().unwrap_or_default());
        let row = index / target.shape().iter().skip(1).product::<usize>();
        let problem = format!("row {row} of {name:?} holds {value}, out of range: {expected}");
        Err(Error::input(problem).hint_if(value.to_i64() == -100, "set ignore_index to skip it"))
    }

    /// How many of `labels` have the largest logit, and how many are not ignored.
    ///
    /// `logits` holds one or more tensors of type `output`, and the labels have been checked.
    #[cfg(feature = "cli")]
    pub(super) fn count_correct(
        &self,
        logits: &Tensor,
        output: &Type,
        labels: &TensorRef<'_>,
    ) -> Result<(usize, usize)> {
        let axis = self.axis_in(output)?;
        let (classes, inner) =
            (output.shape[axis], output.shape[axis + 1..].iter().product::<usize>());
        let (mut correct, mut counted) = (0, 0);
        for (index, label) in scalars(labels).map(Scalar::to_i64).enumerate() {
            if Some(label) != self.ignore_index {
                let first = index / inner * classes * inner + index % inner;
                let logit = |class: usize| logits.get(first + class * inner).to_f64();
                let best = (0..classes).rev().max_by(|&a, &b| logit(a).total_cmp(&logit(b)));
                correct += usize::from(best == Some(label as usize));
                counted += 1;
            }
        }
        Ok((correct, counted))
    }
}

fn scalars<'a>(tensor: &TensorRef<'a>) -> impl Iterator<Item = Scalar> + 'a {
    let dtype: DType = tensor.dtype();
    tensor.as_bytes().chunks_exact(dtype.size()).map(move |bytes| Scalar::read(dtype, bytes))
}

fn find(tensor: &TensorRef<'_>, is_wanted: impl Fn(Scalar) -> bool) -> Option<(usize, Scalar)> {
    scalars(tensor).enumerate().find(|&(_, element)| is_wanted(element))
}
