//! The bound on the memory of all tensors in the process.
//!
//! The system grants address space that it cannot back, and kills the process once that is used.
//! So every [`Buffer`](crate::Buffer) is counted against a limit before it is allocated.

use std::fmt::Display;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, fs};

use crate::sizes::{format_size, parse_size};
use crate::{Error, ErrorKind, Result};

const OVERRIDE: &str = "TREMULA_MEMORY_LIMIT";
const REFUSED: &str = "out of memory";

/// Zero until it is first needed.
static LIMIT: AtomicUsize = AtomicUsize::new(0);
static IN_USE: AtomicUsize = AtomicUsize::new(0);

/// Bytes that count against the limit until this is dropped.
pub(crate) struct Reservation(usize);

impl Reservation {
    pub(crate) fn new(bytes: usize) -> Result<Self> {
        let limit = limit()?;
        let add = |used: usize| used.checked_add(bytes).filter(|&total| total <= limit);
        match IN_USE.fetch_update(Relaxed, Relaxed, add) {
            Ok(_) => Ok(Self(bytes)),
            Err(used) => Err(refusal("a tensor", bytes, used, limit)),
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        IN_USE.fetch_sub(self.0, Relaxed);
    }
}

/// Fails unless `bytes` more would fit. `what` they are for is a noun such as `the weights`.
pub fn require_room(bytes: usize, what: impl Display) -> Result<()> {
    let (used, limit) = (IN_USE.load(Relaxed), limit()?);
    if bytes > limit.saturating_sub(used) {
        return Err(refusal(what, bytes, used, limit));
    }
    Ok(())
}

fn refusal(what: impl Display, bytes: usize, used: usize, limit: usize) -> Error {
    let [bytes, used, limit] = [bytes, used, limit].map(|size| format_size(size as u64));
    let problem = format!("{what} would take {bytes}; the limit is {limit}, with {used} in use");
    Error::new(ErrorKind::Io, format!("{REFUSED}: {problem}"))
        .hint(format!("the limit is the memory that this process has, unless {OVERRIDE} is set"))
}

/// Whether `error` is that something would exceed the limit.
pub fn is_refusal(error: &Error) -> bool {
    error.kind() == ErrorKind::Io && error.message().contains(REFUSED)
}

/// The most bytes that all tensors together may take.
pub fn limit() -> Result<usize> {
    if let known @ 1.. = LIMIT.load(Relaxed) {
        return Ok(known);
    }
    let bytes = match env::var_os(OVERRIDE).filter(|text| !text.is_empty()) {
        Some(text) => parse_size(&text.to_string_lossy()).map_err(|x| x.within(OVERRIDE))?,
        None => {
            let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
            physical_memory().min(group_limit(&groups, Path::new("/sys/fs/cgroup")))
        }
    };
    let limit = usize::try_from(bytes).unwrap_or(usize::MAX).max(1);
    LIMIT.store(limit, Relaxed);
    Ok(limit)
}

fn physical_memory() -> u64 {
    // SAFETY: `sysconf` takes any name, and touches no memory of ours.
    let read = |name| u64::try_from(unsafe { libc::sysconf(name) }).unwrap_or(u64::MAX);
    read(libc::_SC_PHYS_PAGES).saturating_mul(read(libc::_SC_PAGESIZE))
}

/// The lowest limit of the control `groups` that the process is in, and of those above them.
///
/// A container may see its own group at `root`, under a name that only its host has.
fn group_limit(groups: &str, root: &Path) -> u64 {
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (mount, file) = match controllers {
            "" => ("", "memory.max"),
            _ if controllers.split(',').any(|x| x == "memory") => {
                ("memory", "memory.limit_in_bytes")
            }
            _ => return None,
        };
        let read = |group| fs::read_to_string(root.join(mount).join(group).join(file)).ok();
        let groups = Path::new(group.trim_start_matches('/')).ancestors();
        groups.filter_map(|group| read(group)?.trim().parse::<u64>().ok()).min()
    };
    groups.lines().filter_map(limit_of).min().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_of_the_enclosing_control_groups_counts() {
        let root = tempfile::tempdir().unwrap();
        let files = [
            ("jobs/memory.max", "3000\n"),
            ("jobs/own/memory.max", "max\n"),
            ("other/memory.max", "1000\n"),
            ("memory/memory.limit_in_bytes", "2000\n"),
        ];
        for (name, text) in files {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(group_limit("0::/jobs/own\n", root.path()), 3000);
        assert_eq!(group_limit("5:cpu:/other\n4:memory:/docker/ab12\n", root.path()), 2000);
        assert_eq!(group_limit("0::/\n", root.path()), u64::MAX);
    }

    #[test]
    fn a_reservation_is_given_back() {
        let most = limit().unwrap() / 3 * 2;
        let first = Reservation::new(most).unwrap();
        assert!(Reservation::new(most).is_err() && require_room(most, "more").is_err());
        drop(first);
        assert!(Reservation::new(most).is_ok());
    }
}
