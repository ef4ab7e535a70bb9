//! The reports of a loaded program, and the files that it keeps them in.

use std::cell::{LazyCell, OnceCell};
use std::fs;
use std::path::{Path, PathBuf};

use tremula_base::{Error, Result, interrupt};
use tremula_ipu::Estimate;

use super::report::{Report, Sections};
use super::transfers::TransferTimes;
use super::{Loaded, Settings};
use crate::panics::catch_panic;
use crate::profile::{Figures, Profile, Recorder};

/// What a program has noted of its runs.
pub(super) struct Records {
    /// There is one if steps are timed.
    pub recorder: Option<Recorder>,
    /// Those of the last run, if they have been asked for.
    pub transfers: Option<TransferTimes>,
    folder: Option<PathBuf>,
    /// How many of the recorder's runs the files have.
    written_runs: usize,
    has_warned: bool,
    estimate: OnceCell<Result<Estimate, String>>,
}

impl Records {
    pub fn new(settings: &Settings) -> Self {
        Self {
            recorder: settings.timed.then(Recorder::default),
            transfers: None,
            folder: settings.profile_dir.clone(),
            written_runs: 0,
            has_warned: false,
            estimate: OnceCell::new(),
        }
    }

    fn timed_runs(&self) -> Option<&Recorder> {
        self.recorder.as_ref().filter(|recorder| recorder.runs > 0)
    }

    fn runs(&self) -> usize {
        self.recorder.as_ref().map_or(0, |recorder| recorder.runs)
    }
}

impl Loaded {
    /// The summary report.
    pub fn report(&self, sections: Sections) -> Result<String> {
        let figures = sections.profile.then(|| self.figures()).transpose()?;
        let (plan, recorder) = (self.plan(), self.records.timed_runs());
        Ok(Report { plan, sections, figures, recorder }.to_string())
    }

    /// The estimated cycles of a run on IPUs, or why there is no estimate.
    pub fn ipu_cycles(&self) -> Result<Result<u64, String>> {
        Ok(self.estimate()?.as_ref().map(|x| x.cycles.total()).map_err(String::clone))
    }

    /// Forgets the times of the runs so far.
    pub fn reset_times(&mut self) {
        self.update_files();
        self.records.recorder.iter_mut().for_each(|recorder| *recorder = Recorder::default());
        self.records.written_runs = 0;
    }

    /// Has each later run note when its transfers take place.
    pub fn time_transfers(&mut self) {
        self.records.transfers = Some(vec![Vec::new(); self.plan().streams.len()]);
    }

    /// Those of the last run, after [`time_transfers`](Self::time_transfers).
    pub fn transfer_times(&self) -> TransferTimes {
        self.records.transfers.clone().unwrap_or_default()
    }

    /// Writing at every power of two keeps the files of a job that is killed, at little cost.
    pub(super) fn after_run(&mut self) {
        if self.records.runs().is_power_of_two() {
            self.update_files();
        }
    }

    fn update_files(&mut self) {
        if self.records.written_runs < self.records.runs() && self.state.require_own().is_ok() {
            self.write_files();
        }
    }

    /// Writes the profile, if the settings name a folder. A failure is no reason to stop a program.
    pub(super) fn write_files(&mut self) {
        self.records.written_runs = self.records.runs();
        let Some(folder) = &self.records.folder else { return };
        if let Err(error) = catch_panic(|| self.write_into(folder))
            && interrupt::check().is_ok()
            && !std::mem::replace(&mut self.records.has_warned, true)
        {
            log::warn!("the profile is not written: {error}");
        }
    }

    fn write_into(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder)
            .map_err(|cause| Error::io(format_args!("create {}", folder.display()), cause))?;
        let profile = Profile(Box::new(self.figures()?));
        profile.write_summary(&folder.join("summary.txt"))?;
        profile.write_html(folder.join("profile.html"))?;
        profile.write_trace(folder.join("trace.json"))
    }

    /// The estimate or why there is none, which is made once. Only Ctrl-C makes this fail.
    fn estimate(&self) -> Result<&Result<Estimate, String>> {
        if let Some(known) = self.records.estimate.get() {
            return Ok(known);
        }
        let estimate = self.ipu_estimate().map_err(|error| error.to_string());
        interrupt::check()?;
        Ok(self.records.estimate.get_or_init(|| estimate))
    }

    fn figures(&self) -> Result<Figures> {
        let untimed =
            LazyCell::new(|| Recorder::before_running(&self.executable, self.local_replicas()));
        let recorder = self.records.timed_runs().unwrap_or_else(|| &untimed);
        let name = self.records.folder.as_ref().and_then(|folder| folder.file_name());
        let title = name.map_or("a program".into(), |name| name.to_string_lossy());
        let inputs = self.plan().streams.iter().filter(|stream| !stream.to_host);
        let inputs = inputs.map(|stream| (&*stream.name, &stream.ty));
        let ipu = self.estimate()?.clone();
        let mut figures = Figures::new(&title, inputs, recorder, self.engine.context(), ipu);
        figures.memory.leave_out_files(self.engine.site(), self.plan(), &self.state);
        Ok(figures)
    }
}

impl Drop for Loaded {
    fn drop(&mut self) {
        self.update_files();
    }
}
