//! `tremula._core._TracedStep`, the binding behind the TensorFlow interface.

use numpy::PyUntypedArray;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use tremula::frontend::train::{Accumulation, Anchor, Replication, Schedule, Transfer, Variable};
use tremula::frontend::{Function, Loaded, Sections, TracedModel, TracedUpdate};
use tremula::internal::catch_panic;
use tremula::internal::compiler::Traps;
use tremula::internal::hlo::{Generated, Options};
use tremula::internal::ir::{GraphId, Op, Program};
use tremula::{Error, Result, TensorRef};

use super::convert::{NamedType, from_type};
use super::queues::{Queues, Transfers};
use super::settings::Settings;
use crate::arrays::{Array, to_array};
use crate::errors::OrRaise;

/// HLO, and the names of what it captured.
type Traced = (PyBackedBytes, Vec<String>);

/// The fields of `tremula._tensorflow.executable.Loops` that shape the step.
#[derive(FromPyObject)]
struct Loops {
    iterations: usize,
    micro_batches: usize,
    accumulation: String,
    keeps_all: bool,
}

#[derive(FromPyObject)]
enum Initializer {
    Number(i64),
    Named(String),
}

/// The fields of `tremula._tensorflow.executable.Recipe`.
#[derive(FromPyObject)]
struct Recipe {
    function: Traced,
    update: Option<(Traced, Vec<String>)>,
    loops: Loops,
    all_replicas: usize,
    identical_keys: bool,
    norm_group_size: usize,
    generated: Option<Initializer>,
    off_chip_bytes: Option<usize>,
    traps: (bool, bool, bool),
    rounds_only_identical: bool,
}

impl Recipe {
    fn model(self, stable_statistics: bool, rounds_stochastically: bool) -> Result<TracedModel> {
        let Self {
            loops,
            all_replicas: replicas,
            identical_keys,
            norm_group_size,
            off_chip_bytes,
            ..
        } = self;
        let function = |(hlo, captured): Traced| Function::new(&hlo, captured);
        let update = self.update.map(|(traced, trained)| {
            function(traced).map(|function| TracedUpdate { function, trained, off_chip_bytes })
        });
        let generated = self.generated.map(|initializer| match initializer {
            Initializer::Number(number) => Generated::Constant(number),
            Initializer::Named(name) if name == "normal" => Generated::Normal,
            Initializer::Named(_) => Generated::Uniform,
        });
        let schedule = Schedule {
            iterations: loops.iterations,
            micro_batches: loops.micro_batches,
            accumulation: match &*loops.accumulation {
                "SUM" => Accumulation::Sum,
                "MEAN" => Accumulation::Mean,
                "RUNNING_MEAN" => Accumulation::RunningMean,
                other => return Err(Error::input(format!("{other:?} is no way to accumulate"))),
            },
            transfer: Transfer::Streams { narrow_integers: false },
            rounds_stochastically,
            replication: Replication { replicas, identical_keys, sharding: None },
            ..Schedule::default()
        };
        Ok(TracedModel {
            function: function(self.function)?,
            update: update.transpose()?,
            options: Options { stable_statistics, norm_group_size, generated },
            schedule,
            anchor: if loops.keeps_all { Anchor::All } else { Anchor::Final },
        })
    }
}

/// A compiled step. `python/tremula/_core.pyi` describes it.
#[pyclass(name = "_TracedStep", module = "tremula._core")]
pub struct TracedStep {
    loaded: std::sync::Mutex<Loaded>,
    /// Whether each variable is written.
    is_written: Vec<bool>,
    #[pyo3(get)]
    has_collectives: bool,
    #[pyo3(get)]
    is_interrupted: bool,
}

#[pymethods]
impl TracedStep {
    #[new]
    fn new(py: Python<'_>, recipe: Recipe, settings: Settings) -> PyResult<Self> {
        let mut settings = py.detach(|| settings.convert())?;
        let numerics = &mut settings.compiler.numerics;
        let (invalid, division_by_zero, overflow) = recipe.traps;
        numerics.traps = Traps { invalid, division_by_zero, overflow };
        numerics.only_identical = recipe.rounds_only_identical && recipe.all_replicas > 1;
        let numerics = *numerics;
        let compile = || {
            let step =
                recipe.model(!numerics.fast_statistics, numerics.stochastic_rounding)?.step()?;
            let outputs = &step.program.main().outputs;
            let is_written = |index| outputs.iter().any(|output| output.updates == Some(index));
            Ok(Self {
                loaded: Loaded::for_step(&step, &settings, &|_| {})?.into(),
                is_written: (0..step.variables.len()).map(is_written).collect(),
                has_collectives: has_collectives(&step.program),
                is_interrupted: false,
            })
        };
        crate::signals::interruptible(py, || catch_panic(compile))?.or_raise()
    }

    fn variables(&mut self) -> Vec<(String, &'static str, bool, bool)> {
        let variables = self.loaded().state().variables().to_vec();
        let is_own = |x: &Variable| [Variable::SEED, Variable::ITERATIONS].contains(&&*x.name);
        let captured = variables.into_iter().zip(&self.is_written).filter(|(x, _)| !is_own(x));
        captured
            .map(|(x, &is_written)| (x.name, x.ty.dtype.name(), is_written, x.off_chip))
            .collect()
    }

    fn outgoing(&mut self) -> Vec<(String, NamedType)> {
        let streams = self.loaded().plan().streams.iter().filter(|stream| stream.to_host);
        streams.map(|stream| (stream.name.clone(), from_type(&stream.ty))).collect()
    }

    fn write(&mut self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<()> {
        self.loaded().state().write(name, Array::new(value, name)?.view()?).or_raise()
    }

    fn read<'py>(&mut self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyUntypedArray>> {
        to_array(py, self.loaded().state().read(name).or_raise()?)
    }

    fn set_seed(&mut self, seed: u64) -> PyResult<()> {
        let state = self.loaded().state();
        if state.variables().iter().all(|variable| variable.name != Variable::SEED) {
            return Ok(());
        }
        let mut write = || {
            state.write(
                Variable::SEED,
                TensorRef::new(&[2], &[seed as u32, (seed >> 32) as u32])?,
            )?;
            state.write(Variable::ITERATIONS, TensorRef::new(&[], &[0i64])?)
        };
        write().or_raise()
    }

    fn run<'py>(
        &mut self,
        py: Python<'py>,
        ready: Transfers<'py>,
        refill: Py<PyAny>,
    ) -> PyResult<Vec<(String, Bound<'py, PyUntypedArray>)>> {
        let loaded = self.loaded();
        let streams = loaded.plan().streams.clone();
        let mut queues = Queues::new(&streams, loaded.local_replicas(), refill);
        queues.add(&ready)?;
        let outcome = py.detach(|| loaded.run(&mut queues));
        self.is_interrupted = outcome.is_err();
        queues.raised.take().map_or(outcome.or_raise(), Err)?;
        let stored = queues.take_stored().or_raise()?.into_iter();
        stored.map(|(name, tensor)| Ok((name, to_array(py, tensor)?))).collect()
    }

    fn report(&mut self) -> PyResult<String> {
        let sections = Sections { steps: true, storage: true, devices: false, profile: false };
        self.loaded().report(sections).or_raise()
    }
}

impl TracedStep {
    /// The mutex only makes the class `Sync`: Python's borrow check already keeps threads apart.
    fn loaded(&mut self) -> &mut Loaded {
        self.loaded.get_mut().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

fn has_collectives(program: &Program) -> bool {
    let graphs = program.callees_first(GraphId::MAIN).into_iter();
    graphs.flat_map(|id| program[id].nodes()).any(|node| matches!(node.op, Op::Collective(_)))
}
