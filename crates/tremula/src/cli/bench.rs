//! `tremula bench`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Args;
use tremula_base::{Result, Tensor};
use tremula_kernels::Context;
use tremula_runtime::{Bindings, Timing};

use super::counted;
use super::inputs::InputShapes;
use super::settings::Settings;
use crate::profile::peak_flop_rate;
use crate::report::{plan_flops, time_table};
use crate::terminal::Table;

const DEFAULT_DURATION: Duration = Duration::from_secs(2);
const MIN_DEFAULT_RUNS: usize = 5;
const MAX_DEFAULT_RUNS: usize = 10_000;

#[derive(Args)]
pub(super) struct Bench {
    /// An ONNX file
    #[arg(required_unless_present = "peak")]
    model: Option<PathBuf>,
    #[command(flatten)]
    inputs: InputShapes,
    /// How many runs to time [default: as many as take two seconds]
    #[arg(long, value_name = "N")]
    runs: Option<NonZeroUsize>,
    /// Also print the best time of each step
    #[arg(long)]
    steps: bool,
    /// Only measure the machine's peak rate of float32 multiply-adds
    #[arg(long, conflicts_with_all = ["model", "inputs", "dims", "shapes", "runs", "steps"])]
    peak: bool,
    #[command(flatten)]
    settings: Settings,
}

impl Bench {
    pub fn execute(self) -> Result<String> {
        match &self.model {
            Some(model) => self.time_model(model),
            None => Ok(format!("peak: {:.1} GFLOP/s", peak(self.settings.engine()?.context()))),
        }
    }

    fn time_model(&self, model: &Path) -> Result<String> {
        let session = self.settings.open(model)?;
        let inputs = self.inputs.resolve(&session.model)?;
        let executable = session.executable_for(&inputs.given(), &|_| {})?;
        let tensors = inputs.tensors()?;
        let views: Vec<_> = tensors.iter().map(Tensor::view).collect();
        let run = |times: Option<&mut Timing>| {
            let bindings = Bindings { inputs: &views, times, ..Bindings::default() };
            session.engine.run(&executable, bindings).map(drop)
        };
        run(None)?;
        let times = self.time_runs(|| run(None))?;

        let mut table = Table::new("<<");
        table.row(["inputs", &inputs.describe()]);
        add_speed(&mut table, &times, plan_flops(executable.plan()), session.engine.context());
        if !self.steps {
            return Ok(table.to_string());
        }
        let step_times = best_step_times(times.len(), |times| run(Some(times)))?;
        Ok(format!("{}\n{table}", time_table(executable.plan(), &step_times)))
    }

    /// The time of each run, the shortest first.
    fn time_runs(&self, run: impl Fn() -> Result<()>) -> Result<Vec<Duration>> {
        let (start, mut times) = (Instant::now(), Vec::new());
        let wanted = || match self.runs {
            Some(runs) => runs.get(),
            None if start.elapsed() < DEFAULT_DURATION => MAX_DEFAULT_RUNS,
            None => MIN_DEFAULT_RUNS,
        };
        while times.len() < wanted() {
            let start = Instant::now();
            run()?;
            times.push(start.elapsed());
        }
        times.sort();
        Ok(times)
    }
}

fn add_speed(table: &mut Table, sorted_times: &[Duration], flops: f64, context: Context) {
    let [best, median] = [0, sorted_times.len() / 2].map(|run| sorted_times[run].as_secs_f64());
    let (rate, peak) = (flops / best / 1e9, peak(context));
    let threads = counted(context.threads.count(), "thread");
    table.row(["runs", &format!("{} on {threads}, {}", sorted_times.len(), context.target.name())]);
    table.row(["best", &format!("{:.3} ms", best * 1e3)]);
    table.row(["median", &format!("{:.3} ms", median * 1e3)]);
    let share = 100.0 * rate / peak;
    table.row(["rate", &format!("{rate:.1} GFLOP/s, {share:.0}% of the peak of {peak:.1}")]);
}

fn best_step_times(runs: usize, run: impl Fn(&mut Timing) -> Result<()>) -> Result<Timing> {
    let (mut best, mut timing) = <(Timing, Timing)>::default();
    run(&mut best)?;
    for _ in 1..runs {
        run(&mut timing)?;
        for (best, step) in best.steps.iter_mut().flatten().zip(timing.steps.iter().flatten()) {
            best.time = step.time.min(best.time);
        }
    }
    Ok(best)
}

/// In GFLOP/s.
fn peak(context: Context) -> f64 {
    peak_flop_rate(context) / 1e9
}
