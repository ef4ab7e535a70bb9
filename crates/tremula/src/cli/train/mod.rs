//! `tremula train`.

mod checks;
mod choices;
mod data;
mod epochs;
mod progress;
mod record;
mod scaling;
mod setup;

use std::ffi::OsString;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use clap::Args;
use signal_hook::consts::{SIGINT, SIGTERM};
use tremula_base::{Error, Result};

use self::checks::{check_elements, check_types};
use self::data::Data;
use self::epochs::{Batching, Epochs};
use self::record::{DATA, Record};
pub(super) use self::scaling::size;
pub(super) use self::setup::TrainerChoice;
use super::destinations::FilesInUse;
use super::settings::Settings;
use super::{INTERRUPTED, Outcome};
use crate::terminal::Table;
use crate::train::team::Team;
use crate::{Loss, TensorInfo, Trainer};

#[derive(Args)]
pub(super) struct Train {
    /// An ONNX file
    model: PathBuf,
    /// The inputs and the target, as .npz or .safetensors, or NAME=FILE.npy; may be repeated
    #[arg(long, value_name = "[NAME=]FILE", required_unless_present = "list_weights")]
    data: Vec<OsString>,
    /// Data to score after each epoch; may be repeated
    #[arg(long, value_name = "[NAME=]FILE")]
    validation: Vec<OsString>,
    /// Hold out this share of the data to score after each epoch
    #[arg(long, value_name = "SHARE", conflicts_with = "validation")]
    validation_split: Option<f64>,
    /// Rows in each step, over all replicas and processes
    #[arg(long, value_name = "N", default_value = "32")]
    batch_size: NonZeroUsize,
    /// Passes over the data
    #[arg(long, value_name = "N", default_value = "1")]
    epochs: NonZeroU64,
    /// Leave out a last batch that is not full
    #[arg(long)]
    drop_last: bool,
    /// Keep the rows in order
    #[arg(long)]
    no_shuffle: bool,
    /// Only list what would be trained, and why the rest would not
    #[arg(long)]
    list_weights: bool,
    /// Save here after each epoch, and at Ctrl-C
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Also save after every N steps
    #[arg(long, value_name = "N", requires = "checkpoint")]
    checkpoint_every: Option<NonZeroU64>,
    /// Continue from the checkpoint, if it exists
    #[arg(long, requires = "checkpoint")]
    resume: bool,
    /// Write the trained model here
    #[arg(long, value_name = "FILE")]
    export: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    trainer: TrainerChoice,
}

impl Train {
    pub fn execute(self) -> Result<Outcome> {
        self.trainer.in_team(|team| self.train(team))
    }

    fn train(&self, team: &Team) -> Result<Outcome> {
        if self.list_weights {
            return Ok(list_weights(&self.open(team)?.0).into());
        }
        team.job.in_first(|| self.check_destinations())?;
        let mut run = self.prepare(team)?;
        let course = (&run.settings, self.epochs, self.checkpoint.is_some(), self.checkpoint_every);
        team.job.require_same("data or settings", course)?;
        let saved = self.checkpoint.as_deref().filter(|path| team.job.rank() == 0 && path.exists());
        if team.sum([saved.is_some().into()])? != [0.0] {
            self.checkpoint.iter().try_for_each(|path| run.resume(path))?;
        }
        if !run.run(&*stop_on_signals()?)? {
            return Ok(self.interrupted(run.trainer.steps()));
        }
        let Some(path) = &self.export else { return Ok(String::new().into()) };
        run.trainer.export(path)?;
        Ok(format!("wrote {}", path.display()).into())
    }

    /// Finds now what would otherwise go wrong only after hours of training.
    fn check_destinations(&self) -> Result<()> {
        if let Some(path) = self.checkpoint.as_deref().filter(|path| path.exists() && !self.resume)
        {
            return Err(Error::input(format!("the checkpoint {} exists", path.display()))
                .hint("continue from it with --resume, or remove it"));
        }
        if self.checkpoint.is_none() && self.export.is_none() {
            log::warn!("with no --export and no --checkpoint, nothing is kept");
        }
        let mut files = FilesInUse::of_model(&self.model);
        files.read_arguments(&self.data, "--data");
        files.read_arguments(&self.validation, "--validation");
        self.checkpoint.iter().try_for_each(|path| files.write(path, "--checkpoint"))?;
        let Some(path) = &self.export else { return Ok(()) };
        files.write(path, "--export")?;
        let mut data = path.clone().into_os_string();
        data.push(".data");
        files.reserve(data.as_ref(), "the external data of --export")
    }

    fn prepare(&self, team: &Team) -> Result<Epochs<'_>> {
        let (mut trainer, loss) = self.open(team)?;
        let (size, replicas) = (self.batch_size.get(), team.replicas());
        if !size.is_multiple_of(replicas) {
            log::warn!("{replicas} replicas cannot share {size} rows, so some repeat others' work");
        }
        let batching = Batching {
            process: (team.job.rank(), team.job.size()),
            size,
            drops_last: self.drop_last,
            shuffle_seed: (!self.no_shuffle).then_some(self.trainer.numerics.seed),
        };
        let (training, validation) = self.read_data(&mut trainer, &loss, batching)?;
        let steps = batching.steps(&training)?.saturating_mul(self.epochs.get());
        trainer.set_optimizer(self.trainer.optimizer.optimizer(steps)?)?;
        Ok(Epochs {
            settings: self.settings_to_keep(&training, &loss),
            epochs: self.epochs.get(),
            checkpoint: self.checkpoint.as_deref(),
            checkpoint_every: self.checkpoint_every.map(NonZeroU64::get),
            epoch_loss: 0.0,
            team: team.clone(),
            trainer,
            training,
            validation,
            batching,
        })
    }

    fn open(&self, team: &Team) -> Result<(Trainer, Loss)> {
        self.trainer.open(&self.model, &self.settings, team)
    }

    /// The rows to train on and those to validate on, once all are known to fit.
    fn read_data(
        &self,
        trainer: &mut Trainer,
        loss: &Loss,
        batching: Batching,
    ) -> Result<(Data, Option<Data>)> {
        let inputs = trainer.inputs().to_vec();
        let names: Vec<_> =
            inputs.iter().map(TensorInfo::name).chain(loss.target.as_deref()).collect();
        let data = Data::read(&self.data, &names)?;
        let given = (!self.validation.is_empty()).then(|| Data::read(&self.validation, &names));
        let given = given.transpose()?;
        let split =
            self.validation_split.map(|share| data.split(share, self.trainer.numerics.seed));
        let (training, held_out) = split.transpose()?.unzip();
        for part in [training.as_ref().unwrap_or(&data)].into_iter().chain(&held_out).chain(&given)
        {
            check_types(trainer, part, batching)?;
        }
        // Rows are numbered as in their files, so these are not the parts of a split.
        for whole in [&data].into_iter().chain(&given) {
            check_elements(trainer, whole, loss.target.as_deref(), batching)?;
        }
        Ok((training.unwrap_or(data), held_out.or(given)))
    }

    /// What decides the result, beyond what every checkpoint holds.
    fn settings_to_keep(&self, training: &Data, loss: &Loss) -> Record {
        let mut record = Record::default();
        record.keep_some(DATA, Some(training.digest()));
        record.keep("batch_size", self.batch_size, "32");
        record.keep_switch("drop_last", self.drop_last);
        record.keep_switch("no_shuffle", self.no_shuffle);
        self.trainer.loss.record(loss, &mut record);
        self.trainer.head.record(&mut record);
        self.trainer.numerics.record(&mut record);
        record
    }

    fn interrupted(&self, steps: u64) -> Outcome {
        let report = match &self.checkpoint {
            Some(path) => {
                format!("stopped at step {steps}; --resume continues from {}", path.display())
            }
            None => format!("stopped at step {steps}, with no --checkpoint to save to"),
        };
        Outcome { report, status: INTERRUPTED }
    }
}

/// Each floating-point initializer, with what becomes of it.
fn list_weights(trainer: &Trainer) -> String {
    let mut table = Table::new("<<");
    for name in trainer.trainable() {
        table.row([name.as_str(), "trained"]);
    }
    for (name, reason) in trainer.untrained() {
        table.row([name, &format!("not trained: {reason}")]);
    }
    table.to_string()
}

/// A flag that Ctrl-C or SIGTERM sets. A second signal ends the process at once.
fn stop_on_signals() -> Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, stop.clone())
            .and_then(|_| signal_hook::flag::register(signal, stop.clone()))
            .map_err(|cause| Error::io("handle Ctrl-C", cause))?;
    }
    Ok(stop)
}
