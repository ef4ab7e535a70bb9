//! `tremula.Session`.

use std::path::PathBuf;

use numpy::PyArrayDescr;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use tremula::{Dim, SessionOptions};

use crate::arguments::{ModelSource, NamedValues, thread_count, to_python};
use crate::dtypes;
use crate::errors::OrRaise;
use crate::profile::{Profile, profile_options};
use crate::settings::options_of;
use crate::signals::interruptible;

/// An ONNX model that is ready to run. Any number of threads may run it at once.
///
/// `model` is a path, the bytes of a model, or an `onnx.ModelProto`. `threads` defaults to as many
/// as the process may use. `cache_dir` keeps compiled plans for later processes; it defaults to
/// `$TREMULA_CACHE_DIR`, or to no cache. `options` chooses the numerics.
#[pyclass(frozen, weakref, module = "tremula")]
pub struct Session(tremula::Session);

#[pymethods]
impl Session {
    #[new]
    #[pyo3(signature = (model, threads=None, cache_dir=None, *, options=None))]
    fn new(
        model: &Bound<'_, PyAny>,
        threads: Option<i64>,
        cache_dir: Option<PathBuf>,
        options: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let mut how = SessionOptions::new();
        how = threads.map(thread_count).transpose()?.into_iter().fold(how, SessionOptions::threads);
        how = cache_dir.into_iter().fold(how, SessionOptions::cache_dir);
        how = options.map(options_of).transpose()?.into_iter().fold(how, SessionOptions::options);
        let source = ModelSource::new(model)?;
        let session = interruptible(model.py(), || match source {
            ModelSource::Path(path) => how.open(path),
            ModelSource::Bytes(bytes) => how.open_bytes(bytes),
        })?;
        session.map(Self).or_raise()
    }

    /// The inputs that a run needs.
    #[getter]
    fn inputs(&self) -> Vec<TensorInfo> {
        self.0.inputs().iter().cloned().map(TensorInfo).collect()
    }

    /// The outputs that a run returns.
    #[getter]
    fn outputs(&self) -> Vec<TensorInfo> {
        self.0.outputs().iter().cloned().map(TensorInfo).collect()
    }

    /// Runs the model on `{name: array}`, and returns every output as `{name: array}`.
    ///
    /// A sequence is a list of arrays, and an optional value that is empty is `None`.
    fn run<'py>(&self, inputs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        let (py, values) = (inputs.py(), NamedValues::new(inputs, self.0.inputs())?);
        let views = values.views()?;
        let (results, outputs) =
            (interruptible(py, || self.0.run_values(views))?.or_raise()?, PyDict::new(py));
        for (output, value) in self.0.outputs().iter().zip(results) {
            outputs.set_item(output.name(), to_python(py, value)?)?;
        }
        Ok(outputs)
    }

    /// Measures runs on `inputs`, and estimates what one would take on IPUs.
    #[pyo3(signature = (
        inputs, *, runs=None, ipu=None, ipus=None, memory_proportion=None, host_memory=None
    ))]
    fn profile(
        &self,
        inputs: &Bound<'_, PyAny>,
        runs: Option<&Bound<'_, PyAny>>,
        ipu: Option<&str>,
        ipus: Option<&Bound<'_, PyAny>>,
        memory_proportion: Option<f64>,
        host_memory: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Profile> {
        let options = profile_options(runs, ipu, ipus, memory_proportion, host_memory)?;
        let values = NamedValues::new(inputs, self.0.inputs())?;
        let tensors = values.tensors()?;
        interruptible(inputs.py(), || self.0.profile(tensors, &options))?.map(Profile).or_raise()
    }

    fn __repr__(&self) -> String {
        let list = |infos: &[tremula::TensorInfo]| {
            infos.iter().map(describe).collect::<Vec<_>>().join(", ")
        };
        format!("<tremula.Session ({}) -> ({})>", list(self.0.inputs()), list(self.0.outputs()))
    }
}

fn describe(info: &tremula::TensorInfo) -> String {
    tremula::internal::printable(&info.to_string())
}

/// The name and the declared type of an input or an output.
#[pyclass(frozen, eq, module = "tremula")]
#[derive(PartialEq)]
pub struct TensorInfo(tremula::TensorInfo);

#[pymethods]
impl TensorInfo {
    /// The name of the tensor.
    #[getter]
    fn name(&self) -> &str {
        self.0.name()
    }

    /// The element type, or `None` if the model does not declare it.
    #[getter]
    fn dtype<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyArrayDescr>>> {
        self.0.dtype().map(|dtype| dtypes::to_numpy(py, dtype)).transpose()
    }

    /// Whether it is a sequence of tensors, each of which has the element type and the shape.
    #[getter]
    fn is_sequence(&self) -> bool {
        self.0.is_sequence()
    }

    /// Whether it is of ONNX's optional type, and so may be `None`.
    #[getter]
    fn is_optional(&self) -> bool {
        self.0.is_optional()
    }

    /// For each axis a size, the name of a symbolic size, or `None`. It is `None` for any rank.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        let convert = |dim: &Dim| match dim {
            Dim::Fixed(size) => size.into_py_any(py),
            Dim::Symbolic(name) => name.into_py_any(py),
            _ => Ok(py.None()),
        };
        let Some(dims) = self.0.shape() else { return Ok(None) };
        PyTuple::new(py, dims.iter().map(convert).collect::<PyResult<Vec<_>>>()?).map(Some)
    }

    fn __repr__(&self) -> String {
        format!("<tremula.TensorInfo {}>", describe(&self.0))
    }
}
