//! Stopping long work at the user's request.
//!
//! A front end [watches](watching) a call, and whatever loops inside it [checks](check) at points
//! where it can fail cleanly. Only the thread that made the call sees the watch.

use std::cell::Cell;

use crate::{Error, Result};

/// Asking may have to wait for an interpreter's lock, so it is rare, and a short call never does.
const MILLISECONDS_BETWEEN_ASKING: u64 = 200;

#[derive(Clone, Copy)]
struct Watch {
    ask: fn() -> bool,
    next_asking: u64,
    requests: u32,
    needed: u32,
}

thread_local! {
    static WATCH: Cell<Option<Watch>> = const { Cell::new(None) };
}

/// Puts the outer watch back, after a panic too.
struct Restore(Option<Watch>);

impl Drop for Restore {
    fn drop(&mut self) {
        WATCH.set(self.0);
    }
}

/// Calls `work`, which fails once `ask` has reported `needed` new requests to stop.
///
/// Also returns whether there was any request, since `work` may have ended regardless.
pub fn watching<T>(ask: fn() -> bool, needed: u32, work: impl FnOnce() -> T) -> (T, bool) {
    let next_asking = milliseconds() + MILLISECONDS_BETWEEN_ASKING;
    let _outer = Restore(WATCH.replace(Some(Watch { ask, next_asking, requests: 0, needed })));
    (work(), WATCH.get().is_some_and(|watch| watch.requests > 0))
}

/// Calls `work`, which must not be left half done, with no watch.
pub fn shielded<T>(work: impl FnOnce() -> T) -> T {
    let _outer = Restore(WATCH.take());
    work()
}

/// Fails if the work should stop, and so does every later check. It takes a few nanoseconds.
pub fn check() -> Result<()> {
    let Some(mut watch) = WATCH.get() else { return Ok(()) };
    if watch.requests < watch.needed && milliseconds() >= watch.next_asking {
        watch.requests += u32::from((watch.ask)());
        watch.next_asking = milliseconds() + MILLISECONDS_BETWEEN_ASKING;
        WATCH.set(Some(watch));
    }
    if watch.requests < watch.needed { Ok(()) } else { Err(Error::input("interrupted")) }
}

/// A clock that is cheap enough to read at every step, which `Instant` is not.
fn milliseconds() -> u64 {
    #[cfg(target_os = "linux")]
    const CLOCK: libc::clockid_t = libc::CLOCK_MONOTONIC_COARSE;
    #[cfg(not(target_os = "linux"))]
    const CLOCK: libc::clockid_t = libc::CLOCK_MONOTONIC;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a `timespec` that may be written.
    unsafe { libc::clock_gettime(CLOCK, &mut time) };
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_stops_all_later_work_that_is_not_shielded() {
        let work = || {
            while check().is_ok() {}
            (shielded(check).is_ok(), check().is_ok())
        };
        assert_eq!(watching(|| true, 1, work), ((true, false), true));
        assert!(check().is_ok());
    }
}
