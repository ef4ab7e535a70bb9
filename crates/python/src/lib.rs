//! `tremula._core`, the extension module behind Tremula's Python packages.

mod arguments;
pub mod arrays;
pub mod dtypes;
pub mod errors;
mod frontend;
mod job;
mod profile;
mod schedule;
mod session;
mod settings;
mod signals;
mod trainer;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `tremula` command and returns its exit status.
#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| tremula::internal::run_command(arguments))
}

/// A child that is forked while another thread first fills one of these would wait for it for ever.
fn initialise_before_forks() {
    use tremula::internal::{compiler, kernels, onnx};
    kernels::Target::available();
    compiler::debug::times_steps();
    onnx::find_operator("", "");
}

/// The compiled part of Tremula. Import `tremula` in its place.
#[pymodule]
fn _core(module: &Bound<'_, PyModule>) -> PyResult<()> {
    tremula::internal::log_warnings_to_stderr();
    initialise_before_forks();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("Error", module.py().get_type::<errors::Error>())?;
    module.add_class::<session::Session>()?;
    module.add_class::<session::TensorInfo>()?;
    module.add_class::<profile::Profile>()?;
    module.add_class::<schedule::Schedule>()?;
    module.add_class::<trainer::Trainer>()?;
    module.add_function(wrap_pyfunction!(run_command, module)?)?;
    job::register(module)?;
    frontend::register(module)
}
