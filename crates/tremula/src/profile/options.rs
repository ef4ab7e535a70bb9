//! What to measure, and what to compare it with.

use std::time::Duration;

use tremula_base::{Error, Result, interrupt, memory};
use tremula_ipu::Settings;

use super::Recorder;

const DEFAULT_DURATION: Duration = Duration::from_secs(1);
const MIN_DEFAULT_RUNS: usize = 3;
const MAX_DEFAULT_RUNS: usize = 1000;

/// How to make a [`Profile`](crate::Profile).
///
/// ```no_run
/// # let (session, inputs) = (tremula::Session::open("model.onnx")?, tremula::Tensors::new());
/// let profile = session.profile(&inputs, &tremula::ProfileOptions::new().ipu("bow").ipus(2))?;
/// println!("{profile}");
/// profile.write_html("profile.html")?;
/// # Ok::<(), tremula::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ProfileOptions {
    runs: Option<usize>,
    ipu: Option<String>,
    ipus: Option<usize>,
    memory_proportion: Option<f64>,
    pub(crate) host_memory: Option<usize>,
}

impl ProfileOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Times this many runs, after one that warms up.
    ///
    /// The default is as many as take a second, and at least 3. In a job it is 3. With 0 the model
    /// is compiled but never run, which gives the memory and the estimate, and no times or FLOPs.
    pub fn runs(self, runs: usize) -> Self {
        Self { runs: Some(runs), ..self }
    }

    /// Estimates for this chip: `mk1`, `mk2`, `bow` or `c600`. The default is `mk2`.
    pub fn ipu(self, chip: &str) -> Self {
        Self { ipu: Some(chip.to_owned()), ..self }
    }

    /// Estimates for this many IPUs in each replica. The default is one for each pipeline stage.
    pub fn ipus(self, count: usize) -> Self {
        Self { ipus: Some(count), ..self }
    }

    /// The share of a tile's memory that one product may use for temporaries. The default is 0.6.
    pub fn memory_proportion(self, proportion: f64) -> Self {
        Self { memory_proportion: Some(proportion), ..self }
    }

    /// Compares the planned peak of the host's memory with this many bytes, and says what would
    /// help if it is more. A peak over the memory that the process may use is always compared so.
    pub fn host_memory(self, bytes: usize) -> Self {
        Self { host_memory: Some(bytes), ..self }
    }

    /// Checks the options, and gives those of the estimate.
    pub(crate) fn checked(&self) -> Result<Settings> {
        let default = Settings::default();
        if let Some(wrong) = self.memory_proportion.filter(|&x| !(x > 0.0 && x <= 1.0)) {
            return Err(Error::input(format!(
                "the memory proportion must be above 0 and at most 1, not {wrong}"
            )));
        }
        let memory_proportion =
            self.memory_proportion.map_or(default.memory_proportion, Into::into);
        let chip = self.ipu.as_deref().map_or(Ok(default.chip), str::parse)?;
        let settings = Settings { chip, ipus: self.ipus, memory_proportion, ..default };
        settings.machine().map(|_| settings)
    }

    /// Whether nothing is to be run.
    pub(crate) fn only_plans(&self) -> bool {
        self.runs == Some(0)
    }

    /// Warms up, and records runs. The processes of a job must not count them by their own clocks.
    pub(crate) fn record(
        &self,
        is_job: bool,
        mut run: impl FnMut(&mut Recorder) -> Result<()>,
    ) -> Result<Recorder> {
        run(&mut Recorder::default())?;
        let mut recorder = Recorder::default();
        let wanted = |so_far: Duration| match self.runs {
            Some(runs) => runs,
            None if so_far < DEFAULT_DURATION && !is_job => MAX_DEFAULT_RUNS,
            None => MIN_DEFAULT_RUNS,
        };
        while recorder.runs < wanted(recorder.total) {
            interrupt::check()?;
            recorder.run(&mut run)?;
        }
        Ok(recorder)
    }
}

/// Whether a run has failed for want of memory, so that the profile is to be of its plan alone.
pub(crate) fn is_too_large_to_run(error: &Error) -> bool {
    let is_too_large = memory::is_refusal(error);
    if is_too_large {
        log::warn!("the profile has no times: {}", error.message());
    }
    is_too_large
}
