//! Profiling a training step.

use tremula_base::{Buffer, Result, TensorRef};

use super::Trainer;
use super::batch::Batch;
use super::trainer::collect;
use crate::profile::{Figures, Profile, ProfileOptions, Recorder, is_too_large_to_run};

impl Trainer {
    /// Measures training steps on `batch`, and estimates what one would take on IPUs.
    ///
    /// The steps are undone, so the trainer holds a second copy of its weights and of the
    /// optimizer's state meanwhile. In a job, each process gets the profile of its own part.
    pub fn profile<'a, N, T>(
        &mut self,
        batch: impl IntoIterator<Item = (N, T)>,
        options: &ProfileOptions,
    ) -> Result<Profile>
    where
        N: AsRef<str>,
        T: Into<TensorRef<'a>>,
    {
        let tensors = collect(batch);
        let (batch, job) = (Batch::new(&tensors), self.task.team.job.clone());
        let saved = options.checked().and_then(|_| {
            self.prepare(&batch)?;
            let changed = self.store.state.buffers().iter().filter(|_| !options.only_plans());
            changed.map(|x| Buffer::copy_of(x)).collect()
        });
        let (saved, steps): (Vec<Buffer>, _) = (job.after_exchanges(saved)?, self.steps);
        let recorder = self.record(&batch, options);
        for (buffer, saved) in self.store.state.buffers().iter_mut().zip(saved) {
            buffer.copy_from_slice(&saved);
        }
        self.steps = steps;
        self.profile_of(&batch, &recorder?, options)
    }

    /// As [`profile`](Self::profile), for a trainer that is of no more use, so nothing is undone.
    #[cfg(feature = "cli")]
    pub(crate) fn into_profile(
        mut self,
        batch: &crate::Tensors,
        how: &ProfileOptions,
    ) -> Result<Profile> {
        let tensors = collect(batch);
        let batch = Batch::new(&tensors);
        let recorder = self.record(&batch, how)?;
        self.profile_of(&batch, &recorder, how)
    }

    fn record(&mut self, batch: &Batch<'_>, options: &ProfileOptions) -> Result<Recorder> {
        if options.only_plans() {
            return self.prepare(batch);
        }
        let is_job = self.processes() > 1;
        // Hundreds of real updates on one batch could diverge. Those of no size take as long.
        self.rules.holds_weights = true;
        let recorder = options.record(is_job, |x| self.train_on(batch, Some(x)).map(drop));
        self.rules.holds_weights = false;
        match recorder {
            Err(error) if !is_job && is_too_large_to_run(&error) => self.prepare(batch),
            recorder => recorder,
        }
    }

    fn profile_of(
        &self,
        batch: &Batch<'_>,
        recorder: &Recorder,
        options: &ProfileOptions,
    ) -> Result<Profile> {
        let ipu = self.ipu_estimate(batch, &options.checked()?).map_err(|x| x.to_string());
        let inputs = batch.0.iter().map(|(name, tensor)| (*name, tensor.ty()));
        let mut figures =
            Figures::new("a training step", inputs, recorder, self.engine.context(), ipu);
        let plan = &recorder.plans[0].plan;
        figures.memory.leave_out_files(self.engine.site(), plan, &self.store.state);
        figures.memory.add_part("copies to undo a failed step", self.store.backup_bytes());
        figures.memory.compare_with(options, |excess| self.host_remedies(batch, excess));
        figures.into_profile()
    }
}
