//! `tremula.Profile`.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tremula::ProfileOptions;
use tremula::internal::{format_size, parse_size};

use crate::arguments::count;
use crate::errors::OrRaise;

/// Where the time and the memory of a run go, and whether it would fit an IPU.
///
/// `Session.profile` and `Trainer.profile` make one. `str(profile)` is a summary for a terminal.
#[pyclass(frozen, module = "tremula")]
pub struct Profile(pub tremula::Profile);

#[pymethods]
impl Profile {
    /// The measured mean time of a run. It is 0 with `runs=0`.
    #[getter]
    fn seconds(&self) -> f64 {
        self.0.time().as_secs_f64()
    }

    /// For each layer's name, its measured `seconds`, and its `flops` and `bytes`, in a run.
    #[getter]
    fn layers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let layers = PyDict::new(py);
        for layer in self.0.layers() {
            let seconds = layer.time().as_secs_f64();
            let cost = [("seconds", seconds), ("flops", layer.flops()), ("bytes", layer.bytes())];
            layers.set_item(layer.name(), pyo3::types::IntoPyDict::into_py_dict(cost, py)?)?;
        }
        Ok(layers)
    }

    /// The planned peak of the host's memory, with weights, inputs and outputs.
    #[getter]
    fn peak_bytes(&self) -> usize {
        self.0.peak_bytes()
    }

    /// The estimated cycles of a run on the IPUs, or `None` if no estimate could be made.
    #[getter]
    fn ipu_cycles(&self) -> Option<u64> {
        self.0.ipu_cycles()
    }

    /// Whether every tile is estimated to have room, or `None` if no estimate could be made.
    #[getter]
    fn fits_ipu(&self) -> Option<bool> {
        self.0.fits_ipu()
    }

    /// Writes the profile as one HTML page, which needs no network.
    fn write_html(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.write_html(path)).or_raise()
    }

    /// Writes the timeline in the JSON trace format that Perfetto and Chrome open.
    fn write_trace(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.0.write_trace(path)).or_raise()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        let (time, peak) = (self.0.time(), format_size(self.0.peak_bytes() as u64));
        format!("<tremula.Profile: {time:.2?} measured, {peak} planned>")
    }
}

type Argument<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// The keyword arguments of the `profile` methods. `host_memory` is bytes, or a text such as `2G`.
pub fn profile_options(
    runs: Argument,
    ipu: Option<&str>,
    ipus: Argument,
    memory_proportion: Option<f64>,
    host_memory: Argument,
) -> PyResult<ProfileOptions> {
    let counted = |name, value: Argument| value.map(|value| count(name, value)).transpose();
    let host_memory = match host_memory.map(|size| size.extract::<String>()) {
        Some(Ok(text)) => Some(parse_size(&text).or_raise()? as usize),
        _ => counted("host_memory", host_memory)?,
    };
    let mut options = ProfileOptions::new();
    options = counted("runs", runs)?.into_iter().fold(options, ProfileOptions::runs);
    options = ipu.into_iter().fold(options, ProfileOptions::ipu);
    options = counted("ipus", ipus)?.into_iter().fold(options, ProfileOptions::ipus);
    options = memory_proportion.into_iter().fold(options, ProfileOptions::memory_proportion);
    Ok(host_memory.into_iter().fold(options, ProfileOptions::host_memory))
}
