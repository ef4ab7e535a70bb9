//! Timing a run: a tally for each step, and a timeline of what each thread did.
//!
//! Replicas and stages run side by side, so a step is charged its duration times its share of the
//! threads. The times of all steps, and the time that threads stood idle, then add up to the run's.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use tremula_kernels::Threads;

use crate::Plan;
use crate::pool::{Padded, worker_index};

/// Bounds the timeline of a long loop to a few megabytes.
pub const MAX_SPANS: usize = 100_000;

/// What was measured in one run of a plan.
#[derive(Clone, Debug, Default)]
pub struct Timing {
    /// For each step of each segment. That of a step that calls has the time of its callees.
    pub steps: Vec<Vec<Tally>>,
    /// What teams of threads spent waiting for one another, as a share of all threads.
    pub idle: Duration,
    /// About the first [`MAX_SPANS`], in the order in which they ended.
    pub spans: Vec<Span>,
}

/// What one step took on all of the process's replicas.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Its duration, weighted by its share of the threads.
    pub time: Duration,
    /// How often a replica ran it.
    pub executions: u64,
}

/// A stretch of one thread's work.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// The segment that the work is part of.
    pub segment: usize,
    /// What was done.
    pub work: Work,
    /// The replica that it was for, or the first of those.
    pub replica: usize,
    /// The thread, among those of the runtime.
    pub thread: usize,
    /// When it began.
    pub start: Instant,
    /// When it ended.
    pub end: Instant,
}

/// What a [`Span`] stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// The segment's step with this index, or a thread's part in it. It is none that calls.
    Step(usize),
    /// The whole segment, as a stage of a pipeline.
    Stage {
        /// As in [`Stage`](crate::Stage).
        lane: Option<usize>,
        /// The micro-batch.
        iteration: usize,
    },
}

/// What the threads of one run write their times to. Sums are in nanoseconds times threads.
pub(crate) struct Timers {
    origin: Instant,
    steps: Vec<Vec<Counters>>,
    /// The time that jobs side by side had, and the part of it that they used.
    offered: AtomicU64,
    used: AtomicU64,
    spans: Mutex<Vec<Span>>,
    is_full: AtomicBool,
    /// One for each thread.
    shifts: Vec<Padded<Shift>>,
}

#[derive(Default)]
struct Counters {
    time: AtomicU64,
    executions: AtomicU64,
}

/// When a thread began and ended its help with the present step, since the origin. 0 is not yet.
#[derive(Default)]
struct Shift {
    start: AtomicU64,
    end: AtomicU64,
}

fn weighted(duration: Duration, threads: usize) -> u64 {
    duration.as_nanos() as u64 * threads as u64
}

impl Timers {
    pub(crate) fn new(plan: &Plan, threads: usize) -> Self {
        let counters = |steps: usize| (0..steps).map(|_| Counters::default()).collect();
        Self {
            origin: Instant::now(),
            steps: plan.segments.iter().map(|segment| counters(segment.steps.len())).collect(),
            offered: AtomicU64::new(0),
            used: AtomicU64::new(0),
            spans: Mutex::default(),
            is_full: AtomicBool::new(false),
            shifts: (0..threads).map(|_| Padded::default()).collect(),
        }
    }

    /// Watches the `threads` that the calling thread leads in job `job` of some side by side.
    pub(crate) fn team<'a>(&'a self, job: usize, threads: &'a dyn Threads) -> Team<'a> {
        // A job without helpers runs on whichever thread of the pool is free.
        let first = if threads.count() == 1 { worker_index() } else { job * threads.count() };
        Team { timers: self, threads, first, leader: thread::current().id() }
    }

    /// Times jobs that run side by side. Each must do its work within [`Team::job`].
    pub(crate) fn side_by_side<T>(&self, jobs: impl FnOnce() -> T) -> T {
        timed(&self.offered, self.shifts.len(), jobs)
    }

    pub(crate) fn finish(self) -> Timing {
        let share = |time: u64| Duration::from_nanos(time / self.shifts.len() as u64);
        let tally = |x: &Counters| Tally {
            time: share(x.time.load(Relaxed)),
            executions: x.executions.load(Relaxed),
        };
        Timing {
            steps: self.steps.iter().map(|steps| steps.iter().map(tally).collect()).collect(),
            idle: share(self.offered.load(Relaxed).saturating_sub(self.used.load(Relaxed))),
            spans: self.spans.into_inner().unwrap_or_else(PoisonError::into_inner),
        }
    }

    fn add_spans(&self, new: impl IntoIterator<Item = Span>) {
        if !self.is_full.load(Relaxed) {
            let mut spans = self.spans.lock().unwrap_or_else(PoisonError::into_inner);
            spans.extend(new);
            if spans.len() >= MAX_SPANS {
                self.is_full.store(true, Relaxed);
            }
        }
    }
}

fn timed<T>(sum: &AtomicU64, threads: usize, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let outcome = work();
    sum.fetch_add(weighted(start.elapsed(), threads), Relaxed);
    outcome
}

/// Threads whose work is timed.
pub(crate) struct Team<'a> {
    timers: &'a Timers,
    threads: &'a dyn Threads,
    /// The number of the leader among the runtime's threads. Its helpers follow.
    first: usize,
    leader: ThreadId,
}

impl Team<'_> {
    /// Times one of the jobs in [`Timers::side_by_side`].
    pub(crate) fn job<T>(&self, work: impl FnOnce() -> T) -> T {
        timed(&self.timers.used, self.count(), work)
    }

    /// The leader's work from `start` until now.
    pub(crate) fn span(&self, segment: usize, work: Work, replica: usize, start: Instant) -> Span {
        Span { segment, work, replica, thread: self.first, start, end: Instant::now() }
    }

    /// Adds a span of a step, in which `replicas` ran it, to the step's tally.
    pub(crate) fn charge(&self, span: &Span, step: usize, replicas: usize) {
        let counters = &self.timers.steps[span.segment][step];
        counters.time.fetch_add(weighted(span.end - span.start, self.count()), Relaxed);
        counters.executions.fetch_add(replicas as u64, Relaxed);
    }

    /// Adds a span to the timeline, and one for each thread that has helped since the last.
    pub(crate) fn show(&self, span: Span) {
        let moment = |nanoseconds| self.timers.origin + Duration::from_nanos(nanoseconds);
        let helped = (self.first + 1..self.first + self.count()).filter_map(|thread| {
            let Shift { start, end } = &self.timers.shifts[thread].0;
            let (start, end) = (start.swap(0, Relaxed), end.load(Relaxed));
            (start > 0).then(|| Span { thread, start: moment(start), end: moment(end), ..span })
        });
        self.timers.add_spans(helped.chain([span]));
    }
}

impl Threads for Team<'_> {
    fn count(&self) -> usize {
        self.threads.count()
    }

    fn run(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        let Self { timers, first, leader, .. } = *self;
        if self.count() == 1 || timers.is_full.load(Relaxed) {
            return self.threads.run(tasks, task);
        }
        let now = || (timers.origin.elapsed().as_nanos() as u64).max(1);
        self.threads.run(tasks, &|index| {
            if thread::current().id() == leader {
                return task(index);
            }
            let Shift { start, end } = &timers.shifts[first + worker_index()].0;
            if start.load(Relaxed) == 0 {
                start.store(now(), Relaxed);
            }
            task(index);
            end.store(now(), Relaxed);
        });
    }
}
