//! The host's measured peaks, which the rates of steps are set against.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use serde::Serialize;
use tremula_base::{Buffer, ForkSafeMutex};
use tremula_kernels::Context;

/// A burst lasts a few milliseconds, so that some are not interrupted even on a busy machine.
const BURST_ROUNDS: usize = 1 << 20;
const BURSTS: usize = 60;

/// What all threads together copy within. It is to exceed the caches that they have.
const LEAST_COPY_AREA: usize = 256 << 20;
const COPY_AREA_PER_THREAD: usize = 16 << 20;
const COPIES: usize = 6;

#[derive(Clone, Copy, Serialize)]
pub(super) struct Machine {
    pub threads: usize,
    pub instruction_set: &'static str,
    /// Of float32 multiply-adds, in FLOP/s.
    pub flop_rate: f64,
    /// The bytes a second that a copy reads and writes, unless there was no memory to try in.
    pub byte_rate: Option<f64>,
}

impl Machine {
    /// Measures once in a process for each number of threads.
    pub fn measure(context: Context) -> Self {
        static KNOWN: ForkSafeMutex<Vec<Machine>> = ForkSafeMutex::new(Vec::new());
        let mut known = KNOWN.lock_or_start_afresh();
        let (threads, instruction_set) = (context.threads.count(), context.target.name());
        known.iter().find(|machine| machine.threads == threads).copied().unwrap_or_else(|| {
            let (flop_rate, byte_rate) = (peak_flop_rate(context), peak_byte_rate(context));
            known.push(Self { threads, instruction_set, flop_rate, byte_rate });
            known[known.len() - 1]
        })
    }
}

/// The best rate of multiply-adds on all threads at once, in FLOP/s.
pub(crate) fn peak_flop_rate(context: Context) -> f64 {
    best_rate(context, BURSTS, &|_| context.target.multiply_add_burst(BURST_ROUNDS))
}

fn peak_byte_rate(context: Context) -> Option<f64> {
    let half = (LEAST_COPY_AREA / context.threads.count()).max(COPY_AREA_PER_THREAD) / 2;
    let areas = (0..context.threads.count()).map(|_| Buffer::zeroed(2 * half).ok().map(Mutex::new));
    let areas = areas.collect::<Option<Vec<_>>>()?;
    let area = |thread: usize| areas[thread].lock().unwrap_or_else(PoisonError::into_inner);
    // Pages that were never written are all one page, which would be read from the cache.
    context.threads.run(areas.len(), &|thread| area(thread).fill(1));
    Some(best_rate(context, COPIES, &|thread| {
        area(thread).copy_within(..half, half);
        2 * half
    }))
}

/// The most a second, in any of `tries`, of what `work` says that it did on each thread.
fn best_rate(context: Context, tries: usize, work: &(dyn Fn(usize) -> usize + Sync)) -> f64 {
    let attempt = |_| {
        let (done, start) = (AtomicUsize::new(0), Instant::now());
        let task = |thread| _ = done.fetch_add(work(thread), Relaxed);
        context.threads.run(context.threads.count(), &task);
        done.into_inner() as f64 / start.elapsed().as_secs_f64()
    };
    (0..tries).map(attempt).fold(0.0, f64::max)
}
