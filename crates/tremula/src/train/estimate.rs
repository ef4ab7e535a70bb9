//! What a trainer's step would cost on IPUs.

use tremula_base::{Error, Result};
use tremula_ipu::{Estimate, Settings};
use tremula_train::Step;

use super::Trainer;
use super::batch::{Batch, Split};
use super::program::Purpose;
use crate::estimate::Subject;
use crate::panics::catch_panic;

impl Trainer {
    /// The estimate for a step on `batch`. Nothing is compiled or run.
    pub(super) fn ipu_estimate(&self, batch: &Batch<'_>, settings: &Settings) -> Result<Estimate> {
        let split = self.task.split(Purpose::Train, batch)?;
        let step = self.step_for(batch, split)?;
        // Stages can overlap as soon as there are several, and several micro-batches.
        let settings = Settings { pipelined: split.parts > 1, ..settings.clone() };
        let smaller = |factor| Ok(self.step_for(batch, self.finer(batch, split, factor)?)?.program);
        Subject::new(step.program, &self.task.for_compiler(Purpose::Train), &settings)
            .with_variables(&step.variables)
            .estimate(Some(&smaller))
    }

    fn step_for(&self, batch: &Batch<'_>, split: Split) -> Result<Step> {
        let (task, purpose) = (&self.task, Purpose::Train);
        catch_panic(|| {
            let forward = batch.with_piece(split, |given| task.specialise(purpose, given))?.forward;
            task.step(purpose, forward, split.parts, &self.rules.lowered, &[])
        })
    }

    /// The split with `factor` times as many micro-batches.
    fn finer(&self, batch: &Batch<'_>, split: Split, factor: usize) -> Result<Split> {
        let finer = batch.split(self.task.team.local, factor * split.parts)?;
        let is_even = finer.parts == factor * split.parts;
        is_even.then_some(finer).ok_or_else(|| Error::input("a micro-batch cannot be cut so"))
    }
}
