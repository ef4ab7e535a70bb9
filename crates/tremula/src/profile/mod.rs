//! Where a run's time and memory go, and what it would take on an IPU.
//!
//! A [`Recorder`] sums the timings of runs. [`Figures`] is made from it, and is the one model that
//! the summary, the page and the trace are written from. Times are *measured*, the host's memory is
//! *planned*, and whatever concerns an IPU is *estimated*: every output says which.

mod cost;
mod json;
mod layers;
mod machine;
mod memory;
mod options;
mod page;
mod recorder;
mod session;
mod steps;
pub(crate) mod summary;
mod timeline;
mod trace;

use std::fmt::{self, Debug, Display};
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use tremula_base::{Error, Result, Type, interrupt};
use tremula_ipu::Estimate;
use tremula_kernels::Context;

pub(crate) use self::cost::{Cost, kernel_name};
pub use self::layers::LayerProfile;
use self::machine::Machine;
#[cfg(feature = "cli")]
pub(crate) use self::machine::peak_flop_rate;
pub(crate) use self::memory::{Footprint, HostRemedy, Memory, largest_temporaries};
pub use self::options::ProfileOptions;
pub(crate) use self::options::is_too_large_to_run;
pub(crate) use self::recorder::Recorder;
use self::steps::Steps;
use self::timeline::Timeline;
use crate::rename::write_durably;

/// Where the time and the memory of a run go, and whether it would fit an IPU.
///
/// [`Session::profile`](crate::Session::profile) and [`Trainer::profile`](crate::Trainer::profile)
/// make one. It displays as a summary for a terminal, whose wording may change.
pub struct Profile(pub(crate) Box<Figures>);

impl Profile {
    /// The measured mean time of a run. It is zero if no run was asked for.
    pub fn time(&self) -> Duration {
        Duration::from_secs_f64(self.0.time.as_ref().map_or(0.0, |time| time.seconds))
    }

    /// The parts of the model that have steps of their own, in the order in which they first run.
    pub fn layers(&self) -> &[LayerProfile] {
        // Those that only the IPU estimate has come last.
        let on_host = self.0.steps.rows.iter().map(|row| row.layer + 1).max();
        &self.0.layers[..on_host.unwrap_or(0)]
    }

    /// The planned peak of the host's memory in bytes, with weights, inputs and outputs.
    pub fn peak_bytes(&self) -> usize {
        self.0.memory.planned_peak
    }

    /// The estimated cycles of a run on the IPUs, if an estimate could be made.
    pub fn ipu_cycles(&self) -> Option<u64> {
        self.0.estimate().map(|estimate| estimate.cycles.total())
    }

    /// Whether every tile of the IPUs is estimated to have room, if an estimate could be made.
    pub fn fits_ipu(&self) -> Option<bool> {
        self.0.estimate().map(Estimate::fits)
    }

    /// Writes the profile as one HTML page, which needs no network.
    pub fn write_html(&self, path: impl AsRef<Path>) -> Result<()> {
        write(path.as_ref(), &page::html(&self.0)?)
    }

    /// Writes the timeline in the JSON trace format that Perfetto and Chrome open.
    pub fn write_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        write(path.as_ref(), &trace::json(&self.0)?)
    }

    pub(crate) fn write_summary(&self, path: &Path) -> Result<()> {
        write(path, &self.to_string())
    }
}

fn write(path: &Path, text: &str) -> Result<()> {
    write_durably(path, |file| file.write_all(text.as_bytes()))
        .map_err(|cause| Error::io(format_args!("write {}", path.display()), cause))
}

/// An error's message, place and hint, as a reason that a report can quote.
fn on_one_line(error: &str) -> String {
    error.lines().map(str::trim).collect::<Vec<_>>().join("; ")
}

impl Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&summary::whole(&self.0))
    }
}

impl Debug for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut profile = f.debug_struct("Profile");
        profile.field("time", &self.time()).field("peak_bytes", &self.peak_bytes());
        profile.finish_non_exhaustive()
    }
}

/// All that a profile knows. Every text in it may be the user's.
#[derive(Serialize)]
pub(crate) struct Figures {
    /// What was run, such as `a training step`.
    pub title: String,
    /// The types of its inputs.
    pub inputs: String,
    /// There is none before the first run.
    pub time: Option<Time>,
    steps: Steps,
    layers: Vec<LayerProfile>,
    pub memory: Memory,
    timeline: Timeline,
    /// The estimate, or why there is none.
    pub ipu: Result<Estimate, String>,
}

/// What was measured of whole runs. Each figure is the mean of a run, unless it says otherwise.
#[derive(Serialize)]
pub(crate) struct Time {
    machine: Machine,
    runs: usize,
    seconds: f64,
    fastest_seconds: f64,
    /// That of all steps together.
    steps: Cost,
    /// What replicas and stages spent waiting for one another.
    idle_seconds: f64,
}

impl Figures {
    /// The figures of the plans in `recorder`, which ran in `context`.
    pub fn new<'a>(
        title: &str,
        inputs: impl Iterator<Item = (&'a str, &'a Type)>,
        recorder: &Recorder,
        context: Context,
        ipu: Result<Estimate, String>,
    ) -> Self {
        let mut steps = Steps::new(recorder);
        let layers = layers::group(&mut steps.rows, ipu.as_ref().ok());
        let mean = |total: Duration| total.as_secs_f64() / recorder.runs as f64;
        let time = recorder.fastest.as_ref().map(|fastest| Time {
            machine: Machine::measure(context),
            runs: recorder.runs,
            seconds: mean(recorder.total),
            fastest_seconds: fastest.time.as_secs_f64(),
            steps: steps.rows.iter().map(|row| row.cost).sum(),
            idle_seconds: mean(recorder.idle),
        });
        let (memory, timeline) = (Memory::new(recorder, &steps), Timeline::new(recorder, &steps));
        let inputs: Vec<_> = inputs.map(|(name, ty)| format!("{name}: {ty}")).collect();
        let inputs = if inputs.is_empty() { "none".to_owned() } else { inputs.join(", ") };
        let ipu = ipu.map_err(|why| on_one_line(&why));
        Self { title: title.to_owned(), inputs, time, steps, layers, memory, timeline, ipu }
    }

    /// Fails after Ctrl-C, which would otherwise pass for the reason that an estimate is missing.
    pub fn into_profile(self) -> Result<Profile> {
        interrupt::check().map(|()| Profile(Box::new(self)))
    }

    fn estimate(&self) -> Option<&Estimate> {
        self.ipu.as_ref().ok()
    }
}
