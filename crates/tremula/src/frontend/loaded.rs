//! A compiled program together with the device's copy of its variables.

use std::path::PathBuf;
use std::sync::Arc;

use tremula_base::interrupt;
use tremula_compiler::Options;
use tremula_ir::{Buffer, Error, Program, Result, Tensor};
use tremula_mpi::Launch;
use tremula_runtime::{Bindings, Executable, Host, Network, Plan, Prefetch, Site};
use tremula_train::{State, Step, Variable};

use super::profiling::Records;
use super::transfers::TimedHost;
use crate::cache::Cache;
use crate::engine::{Engine, Event};
use crate::estimate::{Interface, Subject};
use crate::profile::Recorder;

/// What a session's options come to.
#[derive(Clone, Default)]
pub struct Settings {
    /// Those that the compiler acts on.
    pub compiler: Options,
    /// All of them, as names and values, to tell cache entries apart.
    pub key: Vec<(String, String)>,
    /// The folder of the cache, if there is one.
    pub cache_dir: Option<PathBuf>,
    /// Whether steps are timed for the report.
    pub timed: bool,
    /// The folder in which to keep a profile, which is also its name.
    pub profile_dir: Option<PathBuf>,
    /// The processes that share the program's replicas, if there are several.
    pub network: Option<Arc<dyn Network>>,
    /// The folder in whose files remote buffers and off-chip variables lie, if not in memory.
    pub offload_dir: Option<PathBuf>,
    /// How many tensors of each stream [`Loaded::run_ahead`] may fetch before they are needed.
    pub prefetch_depth: usize,
    /// Those that act on the IPU estimate.
    pub ipu: tremula_ipu::Settings,
    /// The front end, whose names for options the estimate's remedies use.
    pub interface: Interface,
}

/// A program that is ready to run, on each of the process's replicas.
pub struct Loaded {
    pub(super) engine: Engine,
    pub(super) executable: Executable,
    subject: Subject,
    pub(super) state: State,
    remote: Vec<Buffer>,
    inputs: Vec<Tensor>,
    prefetch_depth: usize,
    pub(super) records: Records,
}

impl Loaded {
    /// Compiles `program` or takes it from the cache, and tells `observer` which. Its variables
    /// start as zeros.
    pub fn new(program: Program, settings: &Settings, observer: &dyn Fn(Event)) -> Result<Self> {
        let main = program.main();
        let variables = main.inputs.iter().filter(|input| input.variable);
        let variables = variables.map(|x| Variable::plain(&x.name, main.ty(x.value).clone()));
        Self::with_variables(&variables.collect::<Vec<_>>(), program, settings, observer)
    }

    /// The same for a step, whose variables start at their initial values, with the seed 0.
    pub fn for_step(step: &Step, settings: &Settings, observer: &dyn Fn(Event)) -> Result<Self> {
        Self::with_variables(&step.variables, step.program.clone(), settings, observer)
    }

    fn with_variables(
        variables: &[Variable],
        program: Program,
        settings: &Settings,
        observer: &dyn Fn(Event),
    ) -> Result<Self> {
        let cache = settings.cache_dir.as_ref().map(Cache::new).transpose()?;
        let site =
            Site { network: settings.network.clone(), offload_dir: settings.offload_dir.clone() };
        let engine =
            Engine::new(Launch::read()?.threads(), cache.map(Cache::with_popef_names))?.at(site);
        let subject = Subject::new(program.clone(), &settings.compiler, &settings.ipu)
            .with_variables(variables)
            .through(settings.interface);
        let executable = engine.compile(program, &settings.compiler, &settings.key, observer)?;
        let mut loaded = Self {
            state: State::placed(variables, 0, executable.plan().replicas, engine.site())?,
            remote: engine.site().remote_buffers(executable.plan())?,
            engine,
            executable,
            subject,
            inputs: Vec::new(),
            prefetch_depth: settings.prefetch_depth,
            records: Records::new(settings),
        };
        loaded.write_files();
        interrupt::check().map(|()| loaded)
    }

    /// The plan.
    pub fn plan(&self) -> &Plan {
        self.executable.plan()
    }

    /// What the program would cost on IPUs.
    pub fn ipu_estimate(&self) -> Result<tremula_ipu::Estimate> {
        self.subject.estimate(None)
    }

    /// How many replicas this process runs.
    pub fn local_replicas(&self) -> usize {
        self.state.replicas().len()
    }

    /// The variables, to read and write as the model sees them.
    pub fn state(&mut self) -> &mut State {
        &mut self.state
    }

    /// The memory of variable `index` on a replica of this process, which must be of `size` bytes.
    pub fn variable(&mut self, replica: usize, index: usize, size: usize) -> Result<&mut [u8]> {
        let variable = Some(self.state.stored(replica, index)?).filter(|x| x.len() == size);
        variable.ok_or_else(|| Error::input(format!("variable {index} does not hold {size} bytes")))
    }

    /// The memory of an entry of a remote buffer on such a replica, which must be of `size` bytes.
    pub fn remote(
        &mut self,
        replica: usize,
        (buffer, entry): (usize, usize),
        size: usize,
    ) -> Result<&mut [u8]> {
        self.state.require_own()?;
        let buffers = &self.executable.plan().remote_buffers;
        let fits = buffers.get(buffer).is_some_and(|x| entry < x.entries && x.ty.bytes() == size);
        if !fits || replica >= self.local_replicas() {
            let problem = format!("remote buffer {buffer} has no entry {entry} of {size} bytes");
            return Err(Error::input(problem));
        }
        Ok(&mut self.remote[replica * buffers.len() + buffer][entry * size..][..size])
    }

    /// Trades variables and remote buffers with a program that declares the same.
    pub(super) fn swap_state(&mut self, other: &mut Self) {
        std::mem::swap(&mut self.state, &mut other.state);
        let declared = self.remote.iter_mut().zip(&mut other.remote);
        declared.for_each(|(own, others)| std::mem::swap(own, others));
    }

    /// Sets what every run and every replica is given for the inputs other than variables.
    pub fn set_inputs(&mut self, inputs: Vec<Tensor>) {
        self.inputs = inputs;
    }

    /// Runs the main graph once. `host` knows streams by their index in the program.
    pub fn run(&mut self, host: &mut dyn Host) -> Result<()> {
        self.state.require_own()?;
        let inputs: Vec<_> =
            self.state.replicas().flat_map(|_| &self.inputs).map(Tensor::view).collect();
        let mut timed_host;
        let host: &mut dyn Host = match &mut self.records.transfers {
            Some(times) => {
                timed_host = TimedHost::new(host, times);
                &mut timed_host
            }
            None => host,
        };
        let bindings = Bindings {
            inputs: &inputs,
            variables: self.state.buffers(),
            remote: &mut self.remote,
            host: Some(host),
            ..Bindings::default()
        };
        let run = |recorder: Option<&mut Recorder>| {
            self.engine.run_recorded(&self.executable, bindings, recorder).map(drop)
        };
        let Some(recorder) = &mut self.records.recorder else { return run(None) };
        recorder.run(|recorder| run(Some(recorder)))?;
        self.after_run();
        Ok(())
    }

    /// As [`run`](Self::run), while `host` is asked for data ahead: see [`Prefetch::loads`].
    pub fn run_ahead(&mut self, host: &mut dyn Host, loads: &[usize]) -> Result<()> {
        let (streams, replicas) = (&self.plan().streams.clone(), self.local_replicas());
        Prefetch { streams, replicas, loads, depth: self.prefetch_depth }
            .around(host, |host| self.run(host))
    }
}
