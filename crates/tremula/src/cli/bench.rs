//! `tremula bench`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Args;
use tremula_base::Result;
use tremula_kernels::Context;

use super::counted;
use super::inputs::InputShapes;
use super::settings::Settings;
use crate::profile::{Recorder, peak_flop_rate};
use crate::report::time_table;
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
        // Made-up elements must not decide a shape.
        session.whole_plan(&inputs.given(), &|_| {})?;
        let tensors = inputs.named_tensors()?;
        let run = |recorder: Option<&mut Recorder>| {
            let views = tensors.iter().map(|(name, tensor)| (name, tensor.view()));
            session.run_named(views.collect(), recorder).map(drop)
        };
        let mut first = Recorder::default();
        run(Some(&mut first))?;
        let times = self.time_runs(|| run(None))?;

        let mut table = Table::new("<<");
        table.row(["inputs", &inputs.describe()]);
        add_speed(&mut table, &times, flops(&first), session.engine.context());
        if !self.steps {
            return Ok(table.to_string());
        }
        for _ in &times {
            let mut next = Recorder::default();
            run(Some(&mut next))?;
            keep_best_times(&mut first, &next);
        }
        let tables = first.plans.iter().map(|x| time_table(&x.plan, &x.tallies) + "\n");
        Ok(format!("{}{table}", tables.collect::<String>()))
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

/// The operations of the steps that ran.
fn flops(run: &Recorder) -> f64 {
    let steps = run.plans.iter().flat_map(|recorded| {
        let steps = recorded.plan.segments.iter().flat_map(|segment| &segment.steps);
        steps.zip(recorded.tallies.iter().flatten())
    });
    // An empty `sum` of floats is minus zero.
    steps.fold(0.0, |sum, (step, tally)| sum + step.flops() as f64 * tally.executions as f64)
}

fn keep_best_times(best: &mut Recorder, run: &Recorder) {
    let pairs = best.plans.iter_mut().zip(&run.plans);
    for (best, run) in pairs.filter(|(best, run)| Arc::ptr_eq(&best.plan, &run.plan)) {
        for (best, step) in best.tallies.iter_mut().flatten().zip(run.tallies.iter().flatten()) {
            best.time = step.time.min(best.time);
        }
    }
}

/// In GFLOP/s.
fn peak(context: Context) -> f64 {
    peak_flop_rate(context) / 1e9
}
