//! What would help where a trainer's step needs too much of the host's memory.

use std::fmt::Write;

use tremula_base::sizes::format_size;
use tremula_base::{Error, Result};
use tremula_compiler::{Precision, compile, convert_precision_except};
use tremula_runtime::Plan;
use tremula_train::Variable;

use super::Trainer;
use super::batch::Batch;
use super::program::Purpose;
use crate::estimate::host::{Change, Search, finer_parts};
use crate::panics::catch_panic;
use crate::profile::{Footprint, HostRemedy, largest_temporaries};
use crate::terminal::printable;
use crate::{Options, Recompute};

const NAMED_TENSORS: usize = 5;

impl Trainer {
    /// What would save `excess` bytes of the process's peak in a step on `batch`.
    pub(super) fn host_remedies(
        &self,
        batch: &Batch<'_>,
        excess: usize,
    ) -> Result<Vec<HostRemedy>> {
        let (options, replicas) = (&self.task.options, self.task.team.local);
        let size_under = |options: &Options| {
            let (plan, variables) = self.plan_under(options, batch)?;
            let whole = Footprint::of(&plan);
            let has_files = options.scaling.offload_dir.is_some();
            let filed = if has_files { whole.in_files(&variables).peak(replicas) } else { 0 };
            Ok(whole.peak(replicas) - filed)
        };
        let mut candidates = self.candidates(batch)?;
        if options.scaling.memory_budget.is_none() {
            candidates.push(vec![Change::Recompute]);
        }
        if self.task.team.replicas() > 1 {
            candidates.push(vec![Change::ShardState]);
        }
        candidates.push(vec![Change::StateInFiles, Change::StateAndActivationsInFiles]);
        Search { options, excess, size_under: &size_under }.remedies(&candidates)
    }

    /// Adds the largest tensors and the remedies to the `error` of compiling a step on `batch`, if
    /// it is that the arena does not fit its budget.
    pub(super) fn advise_on_budget(&self, error: Error, batch: &Batch<'_>) -> Error {
        let budget = self.task.options.scaling.memory_budget;
        match budget.map(|bytes| catch_panic(|| self.advice(batch, bytes))) {
            Some(Ok(Some(advice))) => error.hint(advice),
            _ => error,
        }
    }

    fn advice(&self, batch: &Batch<'_>, budget: usize) -> Result<Option<String>> {
        let mut options = self.task.options.clone().recompute(Recompute::Auto);
        options.scaling.memory_budget = None;
        let (plan, _) = self.plan_under(&options, batch)?;
        let arena = plan.main().frame_size;
        let Some(excess @ 1..) = arena.checked_sub(budget) else { return Ok(None) };
        let size = |bytes: usize| format_size(bytes as u64);
        let mut text = format!("recomputing leaves {}, in which the largest are:", size(arena));
        for (name, bytes) in largest_temporaries(&plan).into_iter().take(NAMED_TENSORS) {
            _ = write!(text, "\n    {:>10}  {}", size(bytes), printable(&name));
        }
        let size_under =
            |options: &Options| Ok(self.plan_under(options, batch)?.0.main().frame_size);
        let mut candidates = self.candidates(batch)?;
        candidates.push(vec![Change::OffloadActivations]);
        let remedies =
            Search { options: &options, excess, size_under: &size_under }.remedies(&candidates)?;
        text += match remedies.is_empty() {
            true => "\n  no option that was tried lowers it",
            false => "\n  planned again, these would save:",
        };
        for HostRemedy { option, saved_bytes, .. } in remedies {
            let outcome = if saved_bytes >= excess { "fits" } else { "still over" };
            _ = write!(text, "\n    {:>10}  {option} ({outcome})", size(saved_bytes));
        }
        Ok(Some(text))
    }

    /// The changes that can shrink the arena whatever is recomputed.
    fn candidates(&self, batch: &Batch<'_>) -> Result<Vec<Vec<Change>>> {
        let split = self.task.split(Purpose::Train, batch)?;
        let rows = batch.0.iter().find_map(|(_, tensor)| tensor.shape().first().copied());
        let is_wide = self.task.options.precision == Precision::Float32;
        let finer = finer_parts(rows.unwrap_or(1) / split.shares, split.parts);
        Ok(vec![
            finer.map(Change::Accumulate).collect(),
            Vec::from_iter(is_wide.then_some(Change::MixedPrecision)),
            vec![Change::BestOrder],
        ])
    }

    /// A step's plan and variables under other `options`, which leave the weights' types alone.
    fn plan_under(&self, options: &Options, batch: &Batch<'_>) -> Result<(Plan, Vec<Variable>)> {
        let task = &self.task;
        let split = batch.split(task.team.local, options.accumulation)?;
        let mut forward = batch.with_piece(split, |x| task.specialise(Purpose::Train, x))?.forward;
        if options.precision != task.options.precision {
            let kept = &task.selection.statistics;
            forward.program = convert_precision_except(forward.program, options.precision, kept)?;
        }
        let step =
            task.training_step(forward, split.parts, &self.rules.lowered, &options.scaling)?;
        let for_compiler = options.scaling.for_training_step(options.for_compiler());
        Ok((
            compile(step.program, &for_compiler, self.engine.context().target)?.plan,
            step.variables,
        ))
    }
}
