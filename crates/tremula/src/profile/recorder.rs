//! Collecting the timings of runs. A run is any sequence of executions of plans.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tremula_base::{Buffer, Result};
use tremula_runtime::{Executable, Plan, Span, Tally, Timing};

/// The sums of any number of runs, and the timeline of the fastest.
#[derive(Default)]
pub(crate) struct Recorder {
    /// In the order in which they first ran.
    pub plans: Vec<Recorded>,
    pub runs: usize,
    pub total: Duration,
    pub idle: Duration,
    pub fastest: Option<Run>,
    /// Those of the run that is under way.
    spans: Vec<(usize, Vec<Span>)>,
}

/// A plan, with the sum of its timings.
pub(crate) struct Recorded {
    pub plan: Arc<Plan>,
    /// There are none if the plan is never to run.
    pub weights: Vec<Arc<Buffer>>,
    /// Those of this process.
    pub replicas: usize,
    /// As [`Timing::steps`].
    pub tallies: Vec<Vec<Tally>>,
}

pub(crate) struct Run {
    pub start: Instant,
    pub time: Duration,
    /// For each execution, the index of its plan and its spans.
    pub spans: Vec<(usize, Vec<Span>)>,
}

impl Recorded {
    fn new(plan: Arc<Plan>, weights: Vec<Arc<Buffer>>, replicas: usize) -> Self {
        let tallies = plan.segments.iter().map(|x| vec![Tally::default(); x.steps.len()]).collect();
        Self { plan, weights, replicas, tallies }
    }
}

impl Recorder {
    /// One that has only `plan`, whose weights have not been made.
    pub fn of_plan(plan: Plan) -> Self {
        Self { plans: vec![Recorded::new(Arc::new(plan), Vec::new(), 1)], ..Self::default() }
    }

    /// One that has the plan of `executable`, and no runs.
    pub fn before_running(executable: &Executable, replicas: usize) -> Self {
        let mut recorder = Self::default();
        recorder.include(executable, replicas);
        recorder
    }

    /// Times `work` as one run. It should hand the recorder to each execution of a plan.
    pub fn run<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let start = Instant::now();
        let outcome = work(self);
        let run = Run { start, time: start.elapsed(), spans: std::mem::take(&mut self.spans) };
        if outcome.is_ok() {
            self.runs += 1;
            self.total += run.time;
            if self.fastest.as_ref().is_none_or(|fastest| run.time < fastest.time) {
                self.fastest = Some(run);
            }
        }
        outcome
    }

    /// The index of the executable's plan, which is added if it is new.
    fn include(&mut self, executable: &Executable, replicas: usize) -> usize {
        let plan = executable.shared_plan();
        self.plans.iter().position(|known| Arc::ptr_eq(&known.plan, plan)).unwrap_or_else(|| {
            self.plans.push(Recorded::new(plan.clone(), executable.weights().to_vec(), replicas));
            self.plans.len() - 1
        })
    }

    /// Adds one execution to the run that is under way.
    pub fn add(&mut self, executable: &Executable, replicas: usize, timing: Timing) {
        let index = self.include(executable, replicas);
        let sums = self.plans[index].tallies.iter_mut().flatten();
        for (sum, tally) in sums.zip(timing.steps.iter().flatten()) {
            sum.time += tally.time;
            sum.executions += tally.executions;
        }
        self.idle += timing.idle;
        self.spans.push((index, timing.spans));
    }
}
