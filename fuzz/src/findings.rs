//! What counts as a finding. One input is kept for each kind, and the search goes on.
//!
//! Crashes, hangs and excess memory end the process, and libFuzzer keeps their inputs.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, Once};
use std::time::Duration;
use std::{panic, process, thread};

use tremula::internal::ir::{Digest, interrupt};
use tremula::{ErrorKind, Result};

use crate::{TARGET, path_of, save};

/// A valid program may loop for ever, so an input is stopped as by Ctrl-C after a fifth of a
/// second. One that does not stop then is a hang. Waiting longer gives most of a run to such loops.
const REQUESTS_TO_STOP: u32 = 1;

const SECONDS_TO_HANG: u32 = 25;

/// How long the present input has run.
static SECONDS: AtomicU32 = AtomicU32::new(0);

/// The place and the message of the first panic since this was last taken.
static PANIC: Mutex<Option<(String, String)>> = Mutex::new(None);

fn watch() {
    note_panics();
    thread::spawn(end_a_hang);
}

/// Counts its own naps. libFuzzer's timer would take a suspended process for one that hangs.
fn end_a_hang() {
    while SECONDS.fetch_add(1, Relaxed) < SECONDS_TO_HANG {
        thread::sleep(Duration::from_secs(1));
    }
    eprintln!("finding: an input has run for {SECONDS_TO_HANG} s");
    process::abort();
}

/// Sees every panic, including those that the product turns into errors.
fn note_panics() {
    panic::set_hook(Box::new(|panic| {
        let place = panic.location().map(ToString::to_string).unwrap_or_default();
        let trace = std::backtrace::Backtrace::capture();
        PANIC.lock().unwrap().get_or_insert((place, format!("{panic}\n{trace}")));
    }));
}

pub fn judge(data: &[u8], read: fn(&[u8]) -> Result<()>) {
    // Not at the start, since the process that leads a merge reads no input and only waits.
    static WATCH: Once = Once::new();
    WATCH.call_once(watch);
    SECONDS.store(0, Relaxed);
    let attempt = || panic::catch_unwind(|| read(data));
    let (outcome, _) = interrupt::watching(|| true, REQUESTS_TO_STOP, attempt);
    let error = outcome.ok().and_then(Result::err);
    if let Some((place, message)) = PANIC.lock().unwrap().take() {
        record(&place, &message, data);
    } else if let Some(error) = error.as_ref().filter(|x| x.kind() == ErrorKind::Internal) {
        record(&error.message().replace(char::is_numeric, ""), &error.to_string(), data);
    } else if error.is_some_and(|error| error.message().contains("interrupted")) {
        save("interrupted", TARGET.name, &Digest::of_bytes(data).to_string(), data);
    }
}

fn record(kind: &str, message: &str, data: &[u8]) {
    let name: String = kind.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let name = &name[name.len().saturating_sub(60)..];
    if !path_of("findings", TARGET.name, name).exists() {
        eprintln!("finding {}: {message}", save("findings", TARGET.name, name, data).display());
    }
}
