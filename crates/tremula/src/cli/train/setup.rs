//! Opening a trainer as the command's options describe it.

use std::path::Path;

use clap::Args;
use tremula_base::Result;
use tremula_onnx::Source;

use super::choices::{HeadChoice, LossChoice, NumericChoice, OptimizerChoice};
use super::scaling::ScalingChoice;
use crate::cli::settings::Settings;
use crate::cli::{FAILURE, Outcome};
use crate::panics::catch_panic;
use crate::train::team::Team;
use crate::{Loss, Options, Trainer, TrainerOptions};

#[derive(Args)]
pub(in crate::cli) struct TrainerChoice {
    #[command(flatten)]
    weights: WeightChoice,
    #[command(flatten)]
    pub(super) loss: LossChoice,
    #[command(flatten)]
    pub(super) optimizer: OptimizerChoice,
    #[command(flatten)]
    pub(super) head: HeadChoice,
    #[command(flatten)]
    pub(super) numerics: NumericChoice,
    #[command(flatten)]
    scaling: ScalingChoice,
}

#[derive(Args)]
#[command(next_help_heading = "Weights")]
struct WeightChoice {
    /// Leave these weights as they are, where * stands for any text; may be repeated
    #[arg(long, value_name = "PATTERN")]
    freeze: Vec<String>,
    /// Train these initializers regardless; may be repeated
    #[arg(long, value_name = "PATTERN")]
    train: Vec<String>,
}

impl TrainerChoice {
    pub fn options(&self) -> Options {
        self.scaling.add_to(self.numerics.options())
    }

    /// Does `work` as one of the launcher's processes, if there is one. Process 0 reports for all.
    pub fn in_team(&self, work: impl FnOnce(&Team) -> Result<Outcome>) -> Result<Outcome> {
        let team = Team::join(&self.options().scaling)?;
        let is_first = team.job.rank() == 0;
        if !is_first {
            log::set_max_level(log::LevelFilter::Off);
        }
        let outcome = team.job.after_exchanges(catch_panic(|| work(&team)));
        let is_shared = team.job.agree_on("report").is_ok();
        match outcome {
            Ok(outcome) if !is_first => Ok(Outcome { report: String::new(), ..outcome }),
            Err(_) if !is_first && is_shared => {
                Ok(Outcome { report: String::new(), status: FAILURE })
            }
            outcome => outcome,
        }
    }

    /// The trainer, with a schedule that has no end yet: the data decides that.
    pub fn open(&self, model: &Path, settings: &Settings, team: &Team) -> Result<(Trainer, Loss)> {
        let (source, head) = (Source::open(model)?, self.head.head());
        let own = source.proto.graph.iter().flat_map(|graph| &graph.output);
        let own = own.map(|output| output.name.as_str()).collect();
        let outputs: Vec<&str> = self.head.output().map_or(own, |output| vec![output]);
        let (loss, WeightChoice { freeze, train }) = (self.loss.loss(&outputs)?, &self.weights);
        let mut how = TrainerOptions::new(loss.clone(), self.optimizer.optimizer(u64::MAX)?);
        how = freeze.iter().map(String::as_str).fold(how, TrainerOptions::freeze);
        how = train.iter().map(String::as_str).fold(how, TrainerOptions::train);
        how = head.into_iter().fold(how, TrainerOptions::head).options(self.options());
        Ok((how.start(source, settings.engine_with(team.threads)?, team)?, loss))
    }
}
