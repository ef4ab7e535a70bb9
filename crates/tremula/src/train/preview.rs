//! Checking data against a trainer without compiling or running anything.

use tremula_base::{Error, Result, Tensor, Type};
use tremula_onnx::{Given, Model};

use super::Trainer;
use super::batch::Batch;
use super::program::Purpose;
use super::trainer::collect;
use crate::Tensors;
use crate::panics::catch_panic;

impl Trainer {
    pub(crate) fn model(&self) -> &Model {
        &self.task.model
    }

    /// `batch`, with zeros for the loss's target if it has none.
    pub(crate) fn with_any_target(&self, mut batch: Tensors) -> Result<Tensors> {
        let loss = &self.task.loss;
        let Some(target) = loss.target.as_ref().filter(|name| batch.get(name).is_none()) else {
            return Ok(batch);
        };
        let Some(output) = self.output_type(&batch, &loss.output)? else {
            let problem = format!("{:?} is no output of the model", loss.output);
            return Err(Error::input(format!("{problem}, so {target:?} cannot be made up"))
                .hint(format!("give it, as in --input {target}=FILE.npy")));
        };
        let ty = loss.target_type(&output)?;
        batch.insert(target, Tensor::zeros(ty.dtype, &ty.shape)?);
        Ok(batch)
    }

    /// The type that the model's output `name` has, over all micro-batches of `inputs`.
    fn output_type(&self, inputs: &Tensors, name: &str) -> Result<Option<Type>> {
        let tensors = collect(inputs);
        let inputs = Batch::new(&tensors);
        let split = self.task.split(Purpose::Train, &inputs)?;
        let specialise = |given: &[Given<'_>]| self.task.specialise(Purpose::Predict, given);
        let program = catch_panic(|| inputs.with_piece(split, specialise))?.forward.program;
        let output = program.main().outputs.iter().find(|output| output.name == name);
        Ok(output.map(|output| {
            let mut ty = program.main().ty(output.value).clone();
            ty.shape.iter_mut().take(1).for_each(|rows| *rows *= split.pieces());
            ty
        }))
    }

    /// Fails unless the types of `batch` fit. Returns that of the tensor which the loss reads.
    pub(crate) fn check_types(&self, batch: &Tensors) -> Result<Option<Type>> {
        let tensors = collect(batch);
        let batch = Batch::new(&tensors);
        let split = self.task.split(Purpose::Evaluate, &batch)?;
        let specialise = |given: &[Given<'_>]| self.task.specialise(Purpose::Evaluate, given);
        catch_panic(|| Ok(batch.with_piece(split, specialise)?.output))
    }

    /// Fails if any of the rows of `target` is out of range for an `output` of this type.
    pub(crate) fn check_target(&self, target: &Tensor, output: &Type) -> Result<()> {
        self.task.loss.check_target(&target.view(), output)
    }
}
