//! The model of a `popart` session: its step, and the host's copy of its weights.

use std::collections::HashMap;
use std::path::PathBuf;

use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tremula::frontend::train::{
    Accumulation, Anchor, OffChip, Replication, Schedule, Sharding, Synthetic, Transfer,
};
use tremula::frontend::{self, Placement, Training};

use super::convert::{NamedType, from_attributes, from_type, raising, to_source, to_type};
use super::ipu_settings::{Hints, to_hints};
use super::loaded::{Loaded, Step};
use super::optimizers::{Optimizer, unknown};
use crate::arrays::{Array, WritableArray, to_array};

/// The fields of `popart._flow.Flow`.
#[derive(FromPyObject)]
pub(super) struct Flow {
    batches: usize,
    micro_batches: usize,
    accumulation: String,
    synthetic: String,
    /// Each anchor's id, kind and period.
    anchors: Vec<(String, String, usize)>,
    input_types: HashMap<String, NamedType>,
    constant_weights: bool,
    narrow_integers: bool,
    stochastic_rounding: bool,
    streams_state: bool,
    streams_accumulators: bool,
    strided_groups: bool,
    manual_placement: bool,
    ipus: Option<usize>,
    pipelines: bool,
    replicas: usize,
    sharding: Option<(usize, usize)>,
    off_chip: (Option<usize>, Option<usize>),
    locations: Vec<(String, bool)>,
}

impl Flow {
    pub(super) fn schedule(&self) -> PyResult<Schedule> {
        let accumulation = match &*self.accumulation {
            "Sum" => Accumulation::Sum,
            "Mean" => Accumulation::Mean,
            "Running" => Accumulation::RunningMean,
            other => return Err(unknown("way to accumulate gradients", other)),
        };
        let synthetic = match &*self.synthetic {
            "Off" => None,
            "Zeros" => Some(Synthetic::Zeros),
            "RandomNormal" => Some(Synthetic::Normal),
            "RandomUniform" => Some(Synthetic::Uniform),
            other => return Err(unknown("kind of synthetic data", other)),
        };
        let sharding = self
            .sharding
            .map(|(min_elements, size)| Sharding { min_elements, group_size: Some(size) });
        Ok(Schedule {
            iterations: self.batches,
            micro_batches: self.micro_batches,
            accumulation,
            transfer: Transfer::Streams { narrow_integers: self.narrow_integers },
            synthetic,
            rounds_stochastically: self.stochastic_rounding,
            replication: Replication { replicas: self.replicas, sharding, identical_keys: false },
            off_chip: OffChip { weights: self.off_chip.0, optimizer_state: self.off_chip.1 },
            ..Schedule::default()
        })
    }

    fn convert(self, training: Option<(String, Optimizer)>) -> PyResult<frontend::Flow> {
        let Self { streams_state, streams_accumulators, constant_weights, strided_groups, .. } =
            self;
        let placement = Placement {
            is_manual: self.manual_placement,
            ipus: self.ipus,
            pipelines: self.pipelines,
        };
        let schedule = self.schedule()?;
        let anchors = self.anchors.into_iter().map(|(id, kind, period)| match &*kind {
            "All" => Ok((id, Anchor::All)),
            "EveryN" => Ok((id, Anchor::Every(period))),
            "Final" => Ok((id, Anchor::Final)),
            "Sum" => Ok((id, Anchor::Sum)),
            other => Err(unknown("kind of anchor", other)),
        });
        let input_types = self.input_types.into_iter().map(|(id, ty)| Ok((id, to_type(&ty)?)));
        let training = training.map(|(loss, optimizer)| {
            let training =
                |optimizer| Training { loss, optimizer, streams_state, streams_accumulators };
            optimizer.convert().map(training)
        });
        Ok(frontend::Flow {
            schedule,
            anchors: anchors.collect::<PyResult<_>>()?,
            input_types: input_types.collect::<PyResult<_>>()?,
            constant_weights,
            strided_groups,
            locations: self.locations,
            placement,
            training: training.transpose()?,
        })
    }
}

/// A stream's id, its type, whether it leads to the host, and how often a run uses it.
type StreamUse = (String, NamedType, bool, usize);

type NamedArrays<'py> = Vec<(String, Bound<'py, PyUntypedArray>)>;

/// See [`frontend::BatchedModel`] and [`frontend::HostWeights`].
#[pyclass(frozen, module = "popart._native")]
pub struct BatchedModel(frontend::BatchedModel);

#[pymethods]
impl BatchedModel {
    /// `training` is the id of the loss, and the optimizer.
    #[new]
    fn new(
        source: &Bound<'_, PyAny>,
        flow: Flow,
        training: Option<(String, Optimizer)>,
    ) -> PyResult<Self> {
        let (py, source, flow) = (source.py(), to_source(source)?, flow.convert(training)?);
        py.detach(|| raising(|| frontend::BatchedModel::new(&source, flow))).map(Self)
    }

    fn has_stages(&self) -> bool {
        self.0.has_stages()
    }

    fn ipu_hints(&self) -> Hints {
        to_hints(self.0.ipu_hints().clone())
    }

    fn metadata(&self) -> HashMap<String, String> {
        self.0.metadata().clone()
    }

    /// The stride and the size of each grouped weight's groups.
    fn groups(&self) -> HashMap<&str, (usize, usize)> {
        self.0.groups().iter().map(|(id, x)| (&**id, (x.stride, x.size))).collect()
    }

    /// The input's id and the attributes of each tensor that is printed.
    fn prints<'py>(&self, py: Python<'py>) -> PyResult<Vec<(&str, Bound<'py, PyDict>)>> {
        let prints = self.0.prints().iter();
        prints.map(|x| Ok((&*x.input, from_attributes(py, x.attributes.clone())?))).collect()
    }

    fn relocate(&self, from: PathBuf, to: &str) -> PyResult<()> {
        raising(|| self.0.host_weights().relocate(&from, to))
    }

    fn tensor_ids(&self) -> Vec<&str> {
        self.0.tensor_ids()
    }

    fn tensor_type(&self, id: &str) -> PyResult<NamedType> {
        raising(|| self.0.tensor_type(id).map(|ty| from_type(&ty)))
    }

    fn program(&self) -> (Step, Vec<StreamUse>) {
        let program = &self.0.step().program;
        let streams = program.streams.iter().zip(self.0.transfers());
        let uses =
            streams.map(|(x, (id, count))| (id.to_owned(), from_type(&x.ty), x.to_host, count));
        (Step(self.0.step().clone()), uses.collect())
    }

    fn weights<'py>(&self, py: Python<'py>) -> PyResult<NamedArrays<'py>> {
        let weights = self.0.host_weights().initial().map(|weight| {
            let (id, tensor) = raising(|| weight)?;
            Ok((id.to_owned(), to_array(py, tensor)?))
        });
        weights.collect()
    }

    fn to_device(
        &self,
        py: Python<'_>,
        loaded: &Loaded,
        arrays: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        let arrays = borrowed(&arrays)?;
        let tensors = arrays.iter().map(Array::view).collect::<PyResult<Vec<_>>>()?;
        loaded.with(py, |loaded| self.0.host_weights().to_device(loaded, &tensors))
    }

    fn to_host(&self, loaded: &Loaded, index: usize, into: &Bound<'_, PyAny>) -> PyResult<()> {
        let mut array = WritableArray::new(into, "a weight")?;
        // SAFETY: this call borrows no other array.
        let bytes = unsafe { array.as_bytes_mut() };
        loaded.with(into.py(), |loaded| self.0.host_weights().to_host(loaded, index, bytes))
    }

    fn set_seed(&self, py: Python<'_>, loaded: &Loaded, seed: u64) -> PyResult<bool> {
        loaded.with(py, |loaded| self.0.host_weights().set_seed(loaded, seed))
    }

    fn seed(&self, py: Python<'_>, loaded: &Loaded) -> PyResult<Option<u64>> {
        loaded.with(py, |loaded| self.0.host_weights().seed(loaded))
    }

    fn read_model<'py>(
        &self,
        source: &Bound<'py, PyAny>,
        ignores_others: bool,
    ) -> PyResult<NamedArrays<'py>> {
        let (py, source) = (source.py(), to_source(source)?);
        let read = || self.0.host_weights().read_model(&source, ignores_others);
        let tensors = py.detach(|| raising(read))?;
        tensors.into_iter().map(|(id, tensor)| Ok((id, to_array(py, tensor)?))).collect()
    }

    fn write_model(
        &self,
        py: Python<'_>,
        path: PathBuf,
        arrays: Vec<Bound<'_, PyAny>>,
        description: Option<String>,
    ) -> PyResult<()> {
        let arrays = borrowed(&arrays)?;
        let tensors = arrays.iter().map(Array::view).collect::<PyResult<Vec<_>>>()?;
        py.detach(|| raising(|| self.0.host_weights().write_model(&path, &tensors, description)))
    }
}

/// See [`frontend::executable_description`].
#[pyfunction]
pub fn executable_description(source: &Bound<'_, PyAny>) -> PyResult<Option<String>> {
    let source = to_source(source)?;
    raising(|| frontend::executable_description(&source))
}

fn borrowed(arrays: &[Bound<'_, PyAny>]) -> PyResult<Vec<Array>> {
    arrays.iter().map(|array| Array::new(array, "a weight")).collect()
}
