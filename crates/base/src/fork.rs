//! Locks that a forked child can use.
//!
//! A child has only the thread that forked it. A lock that another thread held at that moment is
//! never released there, and what it guards may be half changed.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};

const PROBING: u64 = 0;
const SOUND: u64 = 1;
const ORPHANED: u64 = 2;

/// A mutex that notices when its holder was lost in a fork. Poison is ignored.
#[derive(Default)]
pub struct ForkSafeMutex<T> {
    mutex: Mutex<T>,
    /// The last process to have used it, times 2³², plus what that process found.
    finding: AtomicU64,
    /// Takes over where this one is orphaned.
    successor: OnceLock<Box<Self>>,
}

impl<T> ForkSafeMutex<T> {
    /// A mutex around `value`.
    pub const fn new(value: T) -> Self {
        Self { mutex: Mutex::new(value), finding: AtomicU64::new(0), successor: OnceLock::new() }
    }

    /// Waits for the value. If a fork has orphaned it, this is the default in its place.
    pub fn lock_or_start_afresh(&self) -> MutexGuard<'_, T>
    where
        T: Default,
    {
        self.lock_unless_orphaned()
            .unwrap_or_else(|| self.successor.get_or_init(Box::default).lock_or_start_afresh())
    }

    /// Waits for the value, unless a fork has orphaned it.
    pub fn lock_unless_orphaned(&self) -> Option<MutexGuard<'_, T>> {
        self.is_sound().then(|| self.mutex.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Whether a thread of this process holds it.
    pub fn is_held(&self) -> bool {
        self.is_sound() && self.is_locked()
    }

    /// One thread of each process probes the lock before any takes it. If it is locked then, that
    /// was done in another process.
    fn is_sound(&self) -> bool {
        let process = u64::from(std::process::id()) << 32;
        loop {
            let found = self.finding.load(Acquire);
            if found == process | PROBING {
                std::thread::yield_now();
            } else if found >> 32 == process >> 32 {
                return found == process | SOUND;
            } else if self.finding.compare_exchange(found, process, AcqRel, Acquire).is_ok() {
                let state = if self.is_locked() { ORPHANED } else { SOUND };
                self.finding.store(process | state, Release);
            }
        }
    }

    fn is_locked(&self) -> bool {
        matches!(self.mutex.try_lock(), Err(TryLockError::WouldBlock))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Leaves `mutex` as a child would find it.
    fn inherit<T>(mutex: &ForkSafeMutex<T>) {
        mutex.finding.fetch_add(1 << 32, Release);
    }

    #[test]
    fn a_child_keeps_a_value_that_was_free_and_loses_one_that_was_held() {
        let mutex = ForkSafeMutex::new(1);
        *mutex.lock_or_start_afresh() += 1;
        inherit(&mutex);
        let held = mutex.lock_or_start_afresh();
        assert!(*held == 2 && mutex.is_held());
        inherit(&mutex);
        assert!(mutex.lock_unless_orphaned().is_none() && !mutex.is_held());
        *mutex.lock_or_start_afresh() += 5;
        assert_eq!(*mutex.lock_or_start_afresh(), 5);
    }
}
