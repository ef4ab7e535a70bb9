//! `tremula profile`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use tremula_base::Result;

use super::Outcome;
use super::destinations::FilesInUse;
use super::inputs::InputShapes;
use super::settings::Settings;
use super::train::{TrainerChoice, size};
use crate::ProfileOptions;
use crate::profile::is_too_large_to_run;
use crate::train::team::Team;

#[derive(Args)]
#[command(mut_group("WeightChoice", |group| group.requires("training")))]
#[command(mut_group("LossChoice", |group| group.requires("training")))]
#[command(mut_group("OptimizerChoice", |group| group.requires("training")))]
#[command(mut_group("HeadChoice", |group| group.requires("training")))]
pub(super) struct Profile {
    /// An ONNX file
    model: PathBuf,
    #[command(flatten)]
    inputs: InputShapes,
    /// Profile a training step, and not inference
    #[arg(long)]
    training: bool,
    /// How many runs to time, or 0 only to plan [default: as many as take a second]
    #[arg(long, value_name = "N")]
    runs: Option<usize>,
    /// Also write the profile as a page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write the timeline as JSON for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Say what would help if the host's memory peaks above this, such as 2G
    #[arg(long, value_name = "SIZE", value_parser = size)]
    host_memory: Option<usize>,
    /// The chip to estimate for: mk1, mk2, bow or c600 [default: mk2]
    #[arg(long, value_name = "CHIP")]
    ipu: Option<String>,
    /// IPUs in each replica [default: one for each pipeline stage]
    #[arg(long, value_name = "N")]
    ipus: Option<NonZeroUsize>,
    /// The share of a tile that one product may use for temporaries [default: 0.6]
    #[arg(long, value_name = "SHARE")]
    memory_proportion: Option<f64>,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    trainer: TrainerChoice,
}

impl Profile {
    pub fn execute(self) -> Result<Outcome> {
        let options = self.options();
        options.checked()?;
        if !self.training {
            self.check_destinations()?;
            return self.report(self.of_inference(&options)?);
        }
        self.trainer.in_team(|team| {
            team.job.in_first(|| self.check_destinations())?;
            let profile = self.of_training(team, &options)?;
            if team.job.rank() == 0 { self.report(profile) } else { Ok(String::new().into()) }
        })
    }

    fn options(&self) -> ProfileOptions {
        let mut options = ProfileOptions::new();
        options = self.runs.into_iter().fold(options, ProfileOptions::runs);
        options = self.ipu.as_deref().into_iter().fold(options, ProfileOptions::ipu);
        options = self.ipus.map(usize::from).into_iter().fold(options, ProfileOptions::ipus);
        options = self.host_memory.into_iter().fold(options, ProfileOptions::host_memory);
        self.memory_proportion.into_iter().fold(options, ProfileOptions::memory_proportion)
    }

    fn check_destinations(&self) -> Result<()> {
        let mut files = FilesInUse::of_model(&self.model);
        files.read_arguments(self.inputs.files(), "--input");
        self.html.iter().try_for_each(|path| files.write(path, "--html"))?;
        self.trace.iter().try_for_each(|path| files.write(path, "--trace"))
    }

    fn of_inference(&self, options: &ProfileOptions) -> Result<crate::Profile> {
        let session = self.settings.open_with(&self.model, self.trainer.options())?;
        let inputs = self.inputs.resolve(&session.model)?;
        match (!options.only_plans()).then(|| inputs.named_tensors()) {
            Some(Ok(tensors)) => session.profile(&tensors, options),
            Some(Err(error)) if !is_too_large_to_run(&error) => Err(error),
            _ => session.profile_of_plan(&inputs.given(), options),
        }
    }

    fn of_training(&self, team: &Team, options: &ProfileOptions) -> Result<crate::Profile> {
        let (trainer, _) = self.trainer.open(&self.model, &self.settings, team)?;
        let batch = self.inputs.resolve(trainer.model())?.named_tensors()?;
        let batch = trainer.with_any_target(batch)?;
        trainer.into_profile(&batch, options).map_err(|error| {
            let is_made_up = self.inputs.files().is_empty() && error.message().contains("finite");
            error
                .hint_if(is_made_up, "the batch is made up: give one with --input, or try --runs 0")
        })
    }

    fn report(&self, mut profile: crate::Profile) -> Result<Outcome> {
        let name = self.model.file_name().unwrap_or_default().to_string_lossy();
        profile.0.title += &format!(" of {name}");
        let mut report = profile.to_string();
        self.html.iter().try_for_each(|path| profile.write_html(path))?;
        self.trace.iter().try_for_each(|path| profile.write_trace(path))?;
        for path in self.html.iter().chain(&self.trace) {
            report += &format!("\nwrote {}", path.display());
        }
        Ok(report.into())
    }
}
