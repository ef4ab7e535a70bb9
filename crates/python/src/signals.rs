//! Ctrl-C during a long call.
//!
//! Python's handlers are not run inside the call, since one might use the very object that is busy,
//! as one that saves a checkpoint does. So only the default meaning of Ctrl-C is acted on early.

use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::ffi;
use pyo3::prelude::*;
use tremula_base::interrupt;

const SIGINT: i32 = 2;

/// Calls `work` without the GIL. Ctrl-C stops it, and raises `KeyboardInterrupt`.
pub fn interruptible<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    until_pressed(py, 1, work)
}

/// As [`interruptible`], but earlier `presses` than the last only raise once `work` has ended.
pub fn until_pressed<T: Send>(
    py: Python<'_>,
    presses: u32,
    work: impl FnOnce() -> T + Send,
) -> PyResult<T> {
    match py.detach(|| interrupt::watching(take_ctrl_c, presses, work)) {
        (_, true) => Err(PyKeyboardInterrupt::new_err(())),
        (outcome, false) => Ok(outcome),
    }
}

fn take_ctrl_c() -> bool {
    let take = |py: Python<'_>| {
        // The wrappers in `signal` are Python code, which would run the pending handlers.
        let signal = py.import("_signal")?;
        let handler = signal.call_method1("getsignal", (SIGINT,))?;
        let is_default = handler.is(signal.getattr("default_int_handler")?);
        // SAFETY: the thread is attached to the interpreter.
        PyResult::Ok(is_default && unsafe { ffi::PyOS_InterruptOccurred() } != 0)
    };
    Python::try_attach(|py| take(py).unwrap_or(false)).unwrap_or(false)
}
