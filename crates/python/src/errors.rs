//! Tremula's errors as the exception `tremula.Error`.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use tremula::internal::printable;

pyo3::create_exception!(
    tremula,
    Error,
    PyException,
    "A model, an input or a file is not usable. The message says where and why."
);

/// The exception for `error`. Its message may reach a terminal, so it has no control characters.
pub fn to_exception(error: tremula::Error) -> PyErr {
    Error::new_err(error.to_string().split('\n').map(printable).collect::<Vec<_>>().join("\n"))
}

/// The error for an object that a thread was using when the process was forked.
pub fn lost_in_fork(object: &str) -> tremula::Error {
    tremula::Error::input(format!("another thread was using the {object} when the process forked"))
        .hint(format!("fork between calls, or make a new {object} in the child"))
}

/// Lets `?` raise `tremula.Error`.
pub trait OrRaise<T> {
    /// The value, or else the error as an exception.
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for tremula::Result<T> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(to_exception)
    }
}
