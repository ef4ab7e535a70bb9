//! What steps cost: the unit that every table of times is made of.

use std::iter::Sum;

use serde::Serialize;
use tremula_base::Exchange;
use tremula_runtime::{Action, Step, Tally};

/// Measured time, with the work that the plan says was done in it.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct Cost {
    pub steps: usize,
    pub seconds: f64,
    /// Those of products, convolutions and attention.
    pub flops: f64,
    pub bytes: f64,
}

impl Cost {
    /// The mean cost of `step` in each of the `runs` that gave `tally`.
    pub fn of(step: &Step, tally: Tally, runs: usize) -> Self {
        let per_run = |total: f64| total / runs.max(1) as f64;
        let executions = per_run(tally.executions as f64);
        Self {
            steps: 1,
            seconds: per_run(tally.time.as_secs_f64()),
            flops: step.flops() as f64 * executions,
            bytes: step.bytes_moved() as f64 * executions,
        }
    }

    pub fn add(&mut self, other: Self) {
        self.steps += other.steps;
        self.seconds += other.seconds;
        self.flops += other.flops;
        self.bytes += other.bytes;
    }

    /// FLOP/s, if there are any to count.
    pub fn flop_rate(&self) -> Option<f64> {
        self.rate(self.flops)
    }

    /// Bytes a second, if there are any to count.
    pub fn byte_rate(&self) -> Option<f64> {
        self.rate(self.bytes)
    }

    fn rate(&self, amount: f64) -> Option<f64> {
        (amount > 0.0 && self.seconds > 0.0).then(|| amount / self.seconds)
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        let mut total = Self::default();
        costs.for_each(|cost| total.add(cost));
        total
    }
}

/// The name of a step that does its own work, as a call does not.
pub(crate) fn kernel_name(step: &Step) -> Option<&'static str> {
    match &step.action {
        Action::Kernel(kernel) => Some(kernel.name()),
        Action::Load(_) => Some("load"),
        Action::Store(_) => Some("store"),
        Action::Collective(Exchange::AllReduce(_), _) => Some("all-reduce"),
        Action::Collective(Exchange::ReduceScatter(_), _) => Some("reduce-scatter"),
        Action::Collective(Exchange::AllGather, _) => Some("all-gather"),
        Action::Code(..) => Some("code"),
        Action::ReplicaIndex => Some("replica index"),
        Action::RemoteLoad(_) => Some("remote load"),
        Action::RemoteStore(_) => Some("remote store"),
        Action::Call { .. } | Action::Branch { .. } | Action::Pipeline(_) => None,
    }
}
