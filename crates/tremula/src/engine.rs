//! From a program to results: what every front end compiles and runs with.

use tremula_base::{Digest, Error, Result, Tensor, interrupt};
use tremula_compiler::{Compiled, Options, debug};
use tremula_ir::Program;
use tremula_kernels::{Context, Target};
use tremula_runtime::{Bindings, Executable, Network, Runtime, Site, Timing};

use crate::cache::Cache;
use crate::panics::catch_panic;
use crate::profile::Recorder;
use crate::weights::WeightStore;
use crate::{report, terminal};

const TOO_LARGE: &str = "a profile names the largest tensors and the options that would help. \
                         TREMULA_MEMORY_LIMIT sets another limit";

/// Where a plan comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// It is about to be compiled.
    Compiling,
    /// It has been read from the cache.
    LoadedFromCache,
}

/// Threads, an instruction set, a cache, and the weights that its executables share.
pub struct Engine {
    runtime: Runtime,
    weights: WeightStore,
    cache: Option<Cache>,
}

impl Engine {
    /// An engine on `threads` threads, or on as many as the process may use.
    pub fn new(threads: Option<usize>, cache: Option<Cache>) -> Result<Self> {
        let runtime = Runtime::new(threads, Target::from_environment()?)?;
        let cache = cache.filter(|_| !debug::watches_compilation());
        Ok(Self { runtime, weights: WeightStore::default(), cache })
    }

    /// The same engine, as a part of a job. Its processes must compile the same programs in step.
    pub fn at(self, site: Site) -> Self {
        Self { runtime: self.runtime.at(site), ..self }
    }

    /// Where the engine stands in its job.
    pub fn site(&self) -> &Site {
        self.runtime.site()
    }

    /// The instruction set and the threads.
    pub fn context(&self) -> Context<'_> {
        self.runtime.context()
    }

    /// The cache, if there is one.
    pub fn cache(&self) -> Option<&Cache> {
        self.cache.as_ref()
    }

    /// Compiles `program` or loads it from the cache, and tells `observer` which, once.
    ///
    /// `extra_key` holds a front end's other options. They only tell cache entries apart, in
    /// whatever order they come.
    pub fn compile(
        &self,
        program: Program,
        options: &Options,
        extra_key: &[(String, String)],
        observer: &dyn Fn(Event),
    ) -> Result<Executable> {
        self.site().local_replicas(program.replicas)?;
        if let Some(network) = &self.site().network {
            require_same_program(&**network, Digest::of(&(&program, options)))?;
        }
        self.compile_alone(program, options, extra_key, observer)
    }

    /// As [`compile`](Self::compile), without asking whether other processes have the same program.
    pub(crate) fn compile_alone(
        &self,
        program: Program,
        options: &Options,
        extra_key: &[(String, String)],
        observer: &dyn Fn(Event),
    ) -> Result<Executable> {
        catch_panic(|| {
            let compiled = self.load_or_compile(program, options, extra_key, observer)?;
            let weights = self.weights.fetch(&compiled.weights, self.context(), self.cache())?;
            // SAFETY: the plan and the weights are this compiler's for this instruction set, as
            // both are in the key of a cache entry. That set is the same for the whole process.
            unsafe { Executable::new(compiled.plan, weights) }
        })
    }

    fn load_or_compile(
        &self,
        program: Program,
        options: &Options,
        extra_key: &[(String, String)],
        observer: &dyn Fn(Event),
    ) -> Result<Compiled> {
        let target = self.context().target;
        let compile = |program| {
            observer(Event::Compiling);
            tremula_compiler::compile(program, options, target)
        };
        let Some(cache) = &self.cache else { return compile(program) };
        let mut extra_key: Vec<_> = extra_key.iter().collect();
        extra_key.sort();
        let key = Digest::of(&(&program, options, extra_key, target.name()));
        let stored =
            cache.load_plan(key).map(|bytes| Compiled::from_bytes(&bytes, &program, target));
        if let Some(Ok(compiled)) = stored {
            observer(Event::LoadedFromCache);
            return Ok(compiled);
        }
        let compiled = compile(program.clone())?;
        // A pass may have taken an interruption for a reason to skip a rewrite.
        interrupt::check()?;
        cache.store_plan(key, &compiled.to_bytes(&program)?);
        Ok(compiled)
    }

    /// Runs `executable` once. With `TREMULA_DEBUG=time`, prints the time of each step.
    pub fn run(&self, executable: &Executable, bindings: Bindings) -> Result<Vec<Tensor>> {
        self.run_recorded(executable, bindings, None)
    }

    /// As [`run`](Self::run), and adds the timings to `recorder` if there is one.
    pub(crate) fn run_recorded(
        &self,
        executable: &Executable,
        bindings: Bindings,
        recorder: Option<&mut Recorder>,
    ) -> Result<Vec<Tensor>> {
        let outcome = catch_panic(|| {
            if bindings.times.is_some() || (recorder.is_none() && !debug::times_steps()) {
                return self.runtime.run(executable, bindings);
            }
            let Bindings { inputs, variables, remote, host, .. } = bindings;
            let (host, mut timing) = (host.map(|host| host as _), Timing::default());
            let timed = Bindings { inputs, variables, remote, host, times: Some(&mut timing) };
            let (outputs, plan) = (self.runtime.run(executable, timed)?, executable.plan());
            let replicas = self.site().local_replicas(plan.replicas)?.len();
            match recorder {
                Some(recorder) => recorder.add(executable, replicas, timing),
                None => terminal::print_to_stderr(&report::time_table(plan, &timing.steps)),
            }
            Ok(outputs)
        });
        outcome.map_err(|error| {
            let is_too_large = tremula_base::memory::is_refusal(&error);
            error.hint_if(is_too_large, TOO_LARGE)
        })
    }
}

/// Fails on every process unless all have the same `program`.
fn require_same_program(network: &dyn Network, program: Digest) -> Result<()> {
    let own = program.to_string().into_bytes();
    let all = network.all_gather(u64::from_le_bytes(*b"programs"), &own)?;
    match all.chunks(own.len()).position(|other| *other != all[..own.len()]) {
        Some(rank) => Err(Error::input(format!("processes 0 and {rank} have different programs"))
            .hint("every process needs the same model, options and input shapes")),
        None => Ok(()),
    }
}
