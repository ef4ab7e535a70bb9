//! `tremula.Trainer`.

use std::path::PathBuf;

use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping};
use tremula::{TensorInfo, Tensors, TrainerOptions};
use tremula_base::ForkSafeMutex;

use crate::arguments::{ModelSource, NamedArrays, thread_count, to_dict};
use crate::errors::{OrRaise, lost_in_fork};
use crate::profile::{Profile, profile_options};
use crate::settings::{head_of, loss_of, optimizer_of, options_of, strings_of, with_settings};
use crate::signals::interruptible;

/// Trains an ONNX model. A call that fails leaves the trainer as it was.
///
/// `model`, `threads` and `cache_dir` are as for a `Session`. `loss` is a loss such as
/// `CrossEntropy`, or the name of a scalar that the model computes. Weights that match a `freeze`
/// pattern are left as they are, and those that match a `train` pattern are trained regardless.
#[pyclass(frozen, weakref, module = "tremula")]
pub struct Trainer {
    trainer: ForkSafeMutex<tremula::Trainer>,
    inputs: Vec<TensorInfo>,
}

impl Trainer {
    /// Calls `work` without the GIL, once no other thread is using the trainer.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut tremula::Trainer) -> T + Send,
    ) -> PyResult<T> {
        let work = || self.trainer.lock_unless_orphaned().map(|mut trainer| work(&mut trainer));
        interruptible(py, work)?.ok_or_else(|| lost_in_fork("trainer")).or_raise()
    }

    /// The arrays of `given`. Its lists take the element types of the tensors that they replace.
    fn arrays_like(
        &self,
        given: &Bound<'_, PyAny>,
        present: fn(&tremula::Trainer) -> tremula::Result<Tensors>,
    ) -> PyResult<NamedArrays> {
        let py = given.py();
        let is_array = |x: Bound<'_, PyAny>| x.is_instance_of::<PyUntypedArray>();
        let mapping = given.cast::<PyMapping>();
        if mapping.map_or(Ok(true), |x| x.values().map(|x| x.into_iter().all(is_array)))? {
            return NamedArrays::new(given, &[]);
        }
        let present = to_dict(py, self.with(py, |trainer| present(trainer))?.or_raise()?)?;
        let typed = py.import("tremula._lists")?.call_method1("typed_like", (given, present))?;
        NamedArrays::new(&typed, &[])
    }
}

#[pymethods]
impl Trainer {
    #[new]
    #[pyo3(signature = (
        model, loss, optimizer, *, freeze=None, train=None, head=None, options=None, threads=None,
        cache_dir=None
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn new(
        model: &Bound<'_, PyAny>,
        loss: &Bound<'_, PyAny>,
        optimizer: &Bound<'_, PyAny>,
        freeze: Option<&Bound<'_, PyAny>>,
        train: Option<&Bound<'_, PyAny>>,
        head: Option<&Bound<'_, PyAny>>,
        options: Option<&Bound<'_, PyAny>>,
        threads: Option<i64>,
        cache_dir: Option<PathBuf>,
    ) -> PyResult<Self> {
        let patterns = |given: Option<_>| given.map_or(Ok(Vec::new()), strings_of);
        let mut how = TrainerOptions::new(loss_of(loss)?, optimizer_of(optimizer)?);
        how = patterns(freeze)?.iter().map(String::as_str).fold(how, TrainerOptions::freeze);
        how = patterns(train)?.iter().map(String::as_str).fold(how, TrainerOptions::train);
        how = head.map(head_of).transpose()?.into_iter().fold(how, TrainerOptions::head);
        how = options.map(options_of).transpose()?.into_iter().fold(how, TrainerOptions::options);
        how = threads.map(thread_count).transpose()?.into_iter().fold(how, TrainerOptions::threads);
        how = cache_dir.into_iter().fold(how, TrainerOptions::cache_dir);
        let source = ModelSource::new(model)?;
        let trainer = interruptible(model.py(), || match source {
            ModelSource::Path(path) => how.open(path),
            ModelSource::Bytes(bytes) => how.open_bytes(bytes),
        });
        let trainer = trainer?.or_raise()?;
        Ok(Self { inputs: trainer.inputs().to_vec(), trainer: ForkSafeMutex::new(trainer) })
    }

    /// Updates the weights once, and returns the loss that `batch` had before.
    fn step(&self, batch: &Bound<'_, PyAny>) -> PyResult<f64> {
        let arrays = NamedArrays::new(batch, &self.inputs)?;
        let views = arrays.views()?;
        self.with(batch.py(), |trainer| trainer.step(views))?.or_raise()
    }

    /// The loss of `batch`, with no dropout and with running statistics. Nothing changes.
    fn evaluate(&self, batch: &Bound<'_, PyAny>) -> PyResult<f64> {
        let arrays = NamedArrays::new(batch, &self.inputs)?;
        let views = arrays.views()?;
        self.with(batch.py(), |trainer| trainer.evaluate(views))?.or_raise()
    }

    /// The model's outputs as `{name: array}`, computed as in `evaluate`.
    fn predict<'py>(&self, inputs: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
        let (py, arrays) = (inputs.py(), NamedArrays::new(inputs, &self.inputs)?);
        let views = arrays.views()?;
        to_dict(py, self.with(py, |trainer| trainer.predict(views))?.or_raise()?)
    }

    /// Measures steps on `batch`, undoes them, and estimates what one would take on IPUs.
    #[pyo3(signature = (
        batch, *, runs=None, ipu=None, ipus=None, memory_proportion=None, host_memory=None
    ))]
    fn profile(
        &self,
        batch: &Bound<'_, PyAny>,
        runs: Option<&Bound<'_, PyAny>>,
        ipu: Option<&str>,
        ipus: Option<&Bound<'_, PyAny>>,
        memory_proportion: Option<f64>,
        host_memory: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Profile> {
        let options = profile_options(runs, ipu, ipus, memory_proportion, host_memory)?;
        let arrays = NamedArrays::new(batch, &self.inputs)?;
        let views = arrays.views()?;
        self.with(batch.py(), |trainer| trainer.profile(views, &options))?.map(Profile).or_raise()
    }

    /// The names of the initializers that are trained.
    #[getter]
    fn trainable(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        self.with(py, |trainer| trainer.trainable().to_vec())
    }

    /// Each other floating-point initializer, with the reason in words.
    #[getter]
    fn untrained<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let owned = |(name, reason): (&str, &str)| (name.to_owned(), reason.to_owned());
        let untrained: Vec<_> =
            self.with(py, |trainer| trainer.untrained().map(owned).collect())?;
        pyo3::types::IntoPyDict::into_py_dict(untrained, py)
    }

    /// The number of steps taken, those before a checkpoint included.
    #[getter]
    fn steps(&self, py: Python<'_>) -> PyResult<u64> {
        self.with(py, |trainer| trainer.steps())
    }

    /// The learning rate of the next step.
    #[getter]
    fn lr(&self, py: Python<'_>) -> PyResult<f64> {
        self.with(py, |trainer| trainer.lr())
    }

    /// The number of this process in its job. It is 0 without a launcher.
    #[getter]
    fn rank(&self, py: Python<'_>) -> PyResult<usize> {
        self.with(py, |trainer| trainer.rank())
    }

    /// The number of processes that train together. Each gives its own share of every batch.
    #[getter]
    fn processes(&self, py: Python<'_>) -> PyResult<usize> {
        self.with(py, |trainer| trainer.processes())
    }

    /// The bytes held in this process: `arena`, `offloaded_activations`, `weights` and
    /// `optimizer_state`.
    fn memory<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let memory = self.with(py, |trainer| trainer.memory())?;
        let sizes = [
            ("arena", memory.arena),
            ("offloaded_activations", memory.offloaded_activations),
            ("weights", memory.weights),
            ("optimizer_state", memory.optimizer_state),
        ];
        pyo3::types::IntoPyDict::into_py_dict(sizes, py)
    }

    /// Changes numbers that the optimizer was made with, such as `lr`, without compiling anything.
    #[pyo3(signature = (**settings))]
    fn set_hyperparameters(
        &self,
        py: Python<'_>,
        settings: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<()> {
        let Some(settings) = settings else { return Ok(()) };
        let present = self.with(py, |trainer| trainer.optimizer().clone())?;
        let optimizer = with_settings(present, settings, false)?;
        self.with(py, |trainer| trainer.set_optimizer(optimizer))?.or_raise()
    }

    /// Copies of the trained weights and of the running statistics.
    fn weights<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        to_dict(py, self.with(py, |trainer| trainer.weights())?.or_raise()?)
    }

    /// Overwrites any of the weights.
    fn set_weights(&self, weights: &Bound<'_, PyAny>) -> PyResult<()> {
        let arrays = self.arrays_like(weights, tremula::Trainer::weights)?;
        let views = arrays.views()?;
        self.with(weights.py(), |trainer| trainer.set_weights(views))?.or_raise()
    }

    /// Copies of the optimizer's tensors, as `<weight>/<slot>`, and the count `step`.
    fn optimizer_state<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        to_dict(py, self.with(py, |trainer| trainer.optimizer_state())?.or_raise()?)
    }

    /// Overwrites any part of the optimizer's state.
    fn set_optimizer_state(&self, state: &Bound<'_, PyAny>) -> PyResult<()> {
        let arrays = self.arrays_like(state, tremula::Trainer::optimizer_state)?;
        let views = arrays.views()?;
        self.with(state.py(), |trainer| trainer.set_optimizer_state(views))?.or_raise()
    }

    /// Saves all that training has changed. An older file is replaced only by a complete one.
    fn save_checkpoint(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.with(py, |trainer| trainer.save_checkpoint(path))?.or_raise()
    }

    /// Continues from a checkpoint, with its seed and its hyper-parameters.
    fn load_checkpoint(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.with(py, |trainer| trainer.load_checkpoint(path))?.or_raise()
    }

    /// Writes the model, with its head and its present weights, as an ONNX file for inference.
    fn export(&self, py: Python<'_>, path: PathBuf) -> PyResult<()> {
        self.with(py, |trainer| trainer.export(path))?.or_raise()
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let (weights, steps) =
            self.with(py, |trainer| (trainer.trainable().len(), trainer.steps()))?;
        Ok(format!("<tremula.Trainer of {weights} weights, at step {steps}>"))
    }
}
