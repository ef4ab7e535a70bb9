//! A persistent pool of threads that spin between the steps of a run and sleep between runs.
//!
//! Each thread is dealt a range of a job's tasks, and takes from the others' once its own is done.
//! A job ends when its tasks are done, not when every thread has seen it. So a thread that is
//! asleep, descheduled, or absent after a `fork` delays nothing that it has not started.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tremula_base::{Error, ForkSafeMutex, Result};
use tremula_kernels::{Serial, Threads};

/// Longer than the gaps within a run, and short enough that an idle session costs nothing.
const SPIN_BEFORE_SLEEP: Duration = Duration::from_millis(1);

/// About ten microseconds, after which a waiting thread offers its core to others.
const SPINS_BEFORE_YIELD: u32 = 256;

const MAX_THREADS: usize = 1024;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// Keeps a value on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Padded<T>(pub(crate) T);

thread_local!(static WORKER_INDEX: Cell<usize> = const { Cell::new(0) });

/// The number of the calling thread in its pool, or 0 if no pool started it.
pub(crate) fn worker_index() -> usize {
    WORKER_INDEX.get()
}

/// The tasks `start..end` that nobody has taken yet, as `start · 2³² + end`.
#[derive(Default)]
struct Tasks(AtomicU64);

impl Tasks {
    fn take(&self, from_front: bool) -> Option<usize> {
        let shrink = |range: u64| {
            (range >> 32 < range & 0xFFFF_FFFF)
                .then(|| if from_front { range + (1 << 32) } else { range - 1 })
        };
        let range = self.0.fetch_update(AcqRel, Acquire, shrink).ok()?;
        Some(if from_front { range >> 32 } else { (range & 0xFFFF_FFFF) - 1 } as usize)
    }
}

#[derive(Default)]
struct Shared {
    /// One for each thread, the caller's first.
    tasks: Vec<Padded<Tasks>>,
    /// Points to the current `Job`, which lives until all its tasks are counted as done.
    job: AtomicPtr<()>,
    /// Counts jobs, so that waiting threads have one word to watch.
    epoch: Padded<AtomicU64>,
    done: Padded<AtomicUsize>,
    sleepers: AtomicUsize,
    has_panicked: AtomicBool,
    is_closed: AtomicBool,
}

/// Threads for kernels. The thread that calls [`run`](Threads::run) is one of them.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<Thread>,
    is_busy: AtomicBool,
}

impl Pool {
    /// The process's pool of `threads` threads, started if there is none.
    ///
    /// The default is as many as the process's affinity and control group allow.
    pub fn shared(threads: Option<usize>) -> Result<Arc<Self>> {
        static POOLS: ForkSafeMutex<Vec<(u32, Weak<Pool>)>> = ForkSafeMutex::new(Vec::new());
        let count =
            threads.unwrap_or_else(|| thread::available_parallelism().map_or(1, usize::from));
        if !(1..=MAX_THREADS).contains(&count) {
            return Err(Error::input(format!(
                "threads must be from 1 to {MAX_THREADS}, not {count}"
            )));
        }
        let (mut pools, process) = (POOLS.lock_or_start_afresh(), std::process::id());
        // A forked child inherits the pools but not their threads.
        pools.retain(|(owner, pool)| *owner == process && pool.strong_count() > 0);
        if let Some(pool) =
            pools.iter().filter_map(|(_, pool)| pool.upgrade()).find(|pool| pool.count() == count)
        {
            return Ok(pool);
        }
        let pool = Arc::new(Self::start(count)?);
        pools.push((process, Arc::downgrade(&pool)));
        Ok(pool)
    }

    pub(crate) fn start(count: usize) -> Result<Self> {
        let tasks = (0..count).map(|_| Padded::default()).collect();
        let shared = Arc::new(Shared { tasks, ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), is_busy: AtomicBool::new(false) };
        for index in 1..count {
            let shared = pool.shared.clone();
            let worker = thread::Builder::new()
                .name(format!("tremula-{index}"))
                .spawn(move || shared.serve(index));
            pool.workers
                .push(worker.map_err(|cause| Error::io("start a thread", cause))?.thread().clone());
        }
        Ok(pool)
    }

    fn announce(&self) {
        self.shared.epoch.0.fetch_add(1, SeqCst);
        if self.shared.sleepers.load(SeqCst) > 0 {
            self.workers.iter().for_each(Thread::unpark);
        }
    }
}

impl Threads for Pool {
    fn count(&self) -> usize {
        self.shared.tasks.len()
    }

    fn run(&self, tasks: usize, task: Job) {
        // A caller that finds the pool in use works alone, which gives the same results.
        let is_shareable = self.count() > 1 && (2..=u32::MAX as usize).contains(&tasks);
        if !is_shareable || self.is_busy.swap(true, Acquire) {
            return Serial.run(tasks, task);
        }
        let shared = &*self.shared;
        shared.job.store((&raw const task).cast_mut().cast(), Relaxed);
        shared.done.0.store(0, Relaxed);
        let boundary = |thread: usize| (tasks * thread).div_ceil(self.count()) as u64;
        for (thread, range) in shared.tasks.iter().enumerate() {
            range.0.0.store(boundary(thread) << 32 | boundary(thread + 1), Release);
        }
        self.announce();
        shared.work(0);
        let mut spins = 0;
        while shared.done.0.load(Acquire) < tasks {
            pause(&mut spins);
        }
        let has_panicked = shared.has_panicked.swap(false, Relaxed);
        self.is_busy.store(false, Release);
        assert!(!has_panicked, "a task panicked");
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, SeqCst);
        self.announce();
    }
}

/// Waits a moment, and returns whether that meant yielding the core.
fn pause(spins: &mut u32) -> bool {
    *spins = spins.saturating_add(1);
    let yields = *spins > SPINS_BEFORE_YIELD;
    if yields {
        thread::yield_now()
    } else {
        std::hint::spin_loop()
    }
    yields
}

impl Shared {
    fn serve(&self, thread: usize) {
        WORKER_INDEX.set(thread);
        loop {
            let epoch = self.epoch.0.load(SeqCst);
            if self.is_closed.load(SeqCst) {
                return;
            }
            self.work(thread);
            self.wait_past(epoch);
        }
    }

    fn wait_past(&self, epoch: u64) {
        let (mut spins, mut since) = (0, None);
        while self.epoch.0.load(Acquire) == epoch {
            if pause(&mut spins)
                && since.get_or_insert_with(Instant::now).elapsed() > SPIN_BEFORE_SLEEP
            {
                self.sleepers.fetch_add(1, SeqCst);
                if self.epoch.0.load(SeqCst) == epoch {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
            }
        }
    }

    /// Runs tasks until none is left to take.
    fn work(&self, thread: usize) {
        let mut done = 0;
        for owner in (thread..self.tasks.len()).chain(0..thread) {
            while let Some(task) = self.tasks[owner].0.take(owner == thread) {
                // SAFETY: taking a task ordered this after the store of its job, and `run` keeps
                // that job alive and in place until the task is counted below.
                let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
                if catch_unwind(AssertUnwindSafe(|| job(task))).is_err() {
                    self.has_panicked.store(true, Relaxed);
                }
                done += 1;
            }
        }
        if done > 0 {
            self.done.0.fetch_add(done, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_runs_each_once(pool: &Pool, tasks: usize) {
        let runs: Vec<AtomicUsize> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        pool.run(tasks, &|task| _ = runs[task].fetch_add(1, Relaxed));
        assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
    }

    #[test]
    fn every_task_runs_once_with_more_threads_than_cores_and_several_callers() {
        let pool = Pool::start(9).unwrap();
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| (0..2000).for_each(|job| assert_runs_each_once(&pool, job % 40)));
            }
        });
    }

    #[test]
    fn workers_fall_asleep_and_wake_for_the_next_job() {
        let pool = Pool::start(3).unwrap();
        while pool.shared.sleepers.load(SeqCst) < 2 {
            thread::sleep(SPIN_BEFORE_SLEEP);
        }
        // No thread gets past this until all three have a task.
        let meeting = std::sync::Barrier::new(3);
        pool.run(3, &|_| _ = meeting.wait());
        assert_runs_each_once(&pool, 7);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_pool_usable() {
        let pool = Pool::start(2).unwrap();
        let outcome = catch_unwind(AssertUnwindSafe(|| pool.run(8, &|task| assert_ne!(task, 7))));
        assert!(outcome.is_err());
        assert_runs_each_once(&pool, 8);
    }
}
