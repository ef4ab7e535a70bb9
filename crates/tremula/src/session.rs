//! An ONNX model, with its plans.

use std::fmt::{self, Debug};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tremula_base::{Result, TensorRef};
use tremula_compiler::convert_precision;
use tremula_ir::Program;
use tremula_onnx::staged::Datum;
use tremula_onnx::{Declaration, Given, Model, Specialised};
use tremula_runtime::{Bindings, Executable};

use crate::cache::Cache;
use crate::engine::{Engine, Event};
use crate::panics::catch_panic;
use crate::plans::{Plans, Signature};
use crate::profile::Recorder;
use crate::staged::{Staged, flatten, gather};
use crate::{Options, TensorInfo, Tensors};

/// How to open a [`Session`].
///
/// ```no_run
/// let session = tremula::SessionOptions::new().threads(4).cache_dir("cache").open("model.onnx")?;
/// # Ok::<(), tremula::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct SessionOptions {
    threads: Option<usize>,
    cache_dir: Option<PathBuf>,
    pub(crate) options: Options,
}

impl SessionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Runs on this many threads, the caller's included. Results do not depend on it.
    ///
    /// The default is as many as the process's affinity and control group allow.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Keeps compiled plans and packed weights in this folder, for later processes.
    ///
    /// The default is `$TREMULA_CACHE_DIR` if that is set, and otherwise no cache. Entries are
    /// trusted as code is, so no untrusted user should be able to write to the folder.
    #[must_use]
    pub fn cache_dir(self, dir: impl Into<PathBuf>) -> Self {
        Self { cache_dir: Some(dir.into()), ..self }
    }

    /// Sets the numerics, and the seed of random ops. Options that only a trainer has are refused.
    #[must_use]
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Opens an ONNX file. It stays open, and must not be rewritten while the session lives.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Session> {
        self.start(|threads| Model::open(path, threads))
    }

    /// Opens a serialised ONNX model, which cannot have external data.
    pub fn open_bytes(&self, bytes: impl Into<Vec<u8>>) -> Result<Session> {
        self.start(|threads| Model::from_bytes(bytes.into(), threads))
    }

    pub(crate) fn engine(&self, default_threads: Option<usize>) -> Result<Engine> {
        let cache_dir = self.cache_dir.clone().or_else(Cache::dir_from_environment);
        Engine::new(self.threads.or(default_threads), cache_dir.map(Cache::new).transpose()?)
    }

    fn start(&self, load: impl FnOnce(usize) -> Result<Model>) -> Result<Session> {
        self.options.check_for_session()?;
        let engine = self.engine(None)?;
        let model = catch_panic(|| load(engine.context().threads.count()))?;
        let session =
            Session { options: self.options.clone(), ..Session::uncompiled(model, engine) };
        session.compile_if_static()?;
        Ok(session)
    }
}

/// An ONNX model that is ready to run. Any number of threads may run it at once.
///
/// A model with fixed shapes is compiled when it is opened. Any other is compiled when it first
/// meets each set of input shapes, and all its plans share one copy of the weights. Where a shape
/// depends on data, the graph is cut and the rest is compiled for the shapes that turn up.
pub struct Session {
    pub(crate) model: Model,
    pub(crate) engine: Engine,
    pub(crate) options: Options,
    plans: Plans<Executable>,
    pub(crate) staged: Staged,
    inputs: Vec<TensorInfo>,
    outputs: Vec<TensorInfo>,
}

impl Session {
    /// Opens an ONNX file with the default [`SessionOptions`].
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        SessionOptions::new().open(path)
    }

    /// The inputs that a run needs.
    ///
    /// An input that has an initializer is not listed, though a run may give it.
    pub fn inputs(&self) -> &[TensorInfo] {
        &self.inputs
    }

    /// The outputs that a run returns.
    pub fn outputs(&self) -> &[TensorInfo] {
        &self.outputs
    }

    /// Runs the model on named inputs, in any order, and returns every output.
    ///
    /// Each input is a [`TensorRef`] or a `&Tensor`, and is not copied. A `&Tensors` gives them all.
    ///
    /// A sequence `s` is taken and given as the tensors `s[0]`, `s[1]` and so on. An optional value
    /// that is empty is left out.
    pub fn run<'a, N, T>(&self, inputs: impl IntoIterator<Item = (N, T)>) -> Result<Tensors>
    where
        N: AsRef<str>,
        T: Into<TensorRef<'a>>,
    {
        let inputs: Vec<_> = inputs.into_iter().map(|(name, input)| (name, input.into())).collect();
        let inputs = inputs.iter().map(|(name, input)| (name.as_ref(), input.clone())).collect();
        self.run_named(inputs, None)
    }

    /// As [`run`](Self::run), and adds the timings to `recorder` if there is one.
    pub(crate) fn run_named(
        &self,
        inputs: Vec<(&str, TensorRef)>,
        recorder: Option<&mut Recorder>,
    ) -> Result<Tensors> {
        let outputs = self.run_recorded(gather(&self.model, inputs)?, recorder)?;
        Ok(flatten(self.outputs.iter().map(TensorInfo::name).zip(outputs)))
    }

    /// As [`run`](Self::run), on values of any kind. The results follow [`outputs`](Self::outputs).
    #[doc(hidden)]
    pub fn run_values(&self, inputs: Vec<(&str, Datum<TensorRef>)>) -> Result<Vec<Datum>> {
        self.run_recorded(inputs, None)
    }

    fn run_recorded(
        &self,
        mut inputs: Vec<(&str, Datum<TensorRef>)>,
        recorder: Option<&mut Recorder>,
    ) -> Result<Vec<Datum>> {
        inputs.sort_by_key(|&(name, _)| name);
        let given = inputs.iter().map(|(name, input)| match input {
            Datum::Tensor(tensor) => Some(Given::tensor(name, tensor)),
            Datum::Sequence(_) | Datum::Absent => None,
        });
        let whole = given.collect::<Option<Vec<_>>>().map(|given| self.whole_plan(&given, &|_| {}));
        let Some(executable) = whole.transpose()?.flatten() else {
            return self.run_in_pieces(&inputs, recorder);
        };
        let inputs: Vec<_> = inputs.iter().flat_map(|(_, x)| x.tensors()).cloned().collect();
        let bindings = Bindings { inputs: &inputs, ..Bindings::default() };
        let outputs = self.engine.run_recorded(&executable, bindings, recorder);
        Ok(outputs.map_err(|x| self.model.locate(x))?.into_iter().map(Datum::Tensor).collect())
    }

    pub(crate) fn uncompiled(model: Model, engine: Engine) -> Self {
        let inputs = required_inputs(&model).map(TensorInfo::new).collect();
        let outputs = model.outputs().iter().map(TensorInfo::new).collect();
        let (options, plans, staged) = (Options::new(), Plans::default(), Staged::new(&model));
        Self { model, engine, options, plans, staged, inputs, outputs }
    }

    fn compile_if_static(&self) -> Result<()> {
        let types = required_inputs(&self.model).map(|x| Some((x.name.as_str(), x.fixed_type()?)));
        let Some(mut types) = types.collect::<Option<Vec<_>>>() else { return Ok(()) };
        types.sort_by_key(|&(name, _)| name);
        let given: Vec<_> = types.iter().map(|(name, ty)| Given::of_type(name, ty)).collect();
        match self.whole_plan(&given, &|_| {}) {
            Err(error) if needs_elements(&error) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// The plan for `given`, unless the model is run in pieces.
    ///
    /// The inputs must be sorted by name, so that a signature has only one plan.
    pub(crate) fn whole_plan(
        &self,
        given: &[Given],
        observer: &dyn Fn(Event),
    ) -> Result<Option<Arc<Executable>>> {
        if let Some(known) = self.plans.find(given) {
            return Ok(Some(known));
        }
        let specialised = self.staged.whole_program(&self.model, given)?;
        let Some(Specialised { program, baked_inputs }) = specialised else {
            self.staged.set_needed();
            return Ok(None);
        };
        let executable = Arc::new(self.compile(program, observer)?);
        self.plans.insert(Signature::new(given, &baked_inputs), executable.clone());
        Ok(Some(executable))
    }

    pub(crate) fn compile(&self, program: Program, observer: &dyn Fn(Event)) -> Result<Executable> {
        let program = catch_panic(|| convert_precision(program, self.options.precision))?;
        let compiled = self.engine.compile(program, &self.options.for_compiler(), &[], observer);
        compiled.map_err(|error| self.model.locate(error))
    }
}

/// Whether specialising on types alone stopped because an input's elements decide a shape.
/// The types are the declared ones, so nothing else can be wrong with the inputs.
fn needs_elements(error: &crate::Error) -> bool {
    error.kind() == crate::ErrorKind::Input
}

pub(crate) fn required_inputs(model: &Model) -> impl Iterator<Item = &Declaration> {
    model.inputs().iter().filter(|input| !input.optional)
}

impl Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("model", &self.model).finish_non_exhaustive()
    }
}
