//! A session's runs of a model that is no one plan over tensors: one whose shapes depend on data,
//! that draws random numbers, or that takes or gives sequences or optional values.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use tremula_base::random::philox;
use tremula_base::{Error, Result, Tensor, TensorRef};
use tremula_ir::Program;
use tremula_onnx::staged::{Backend, Datum, Stages};
use tremula_onnx::{Declaration, Given, Model, Specialised};
use tremula_runtime::{Bindings, Executable};

use crate::panics::catch_panic;
use crate::profile::Recorder;
use crate::{Session, Tensors};

/// What a session keeps for such runs.
#[derive(Default)]
pub(crate) struct Staged {
    /// Whether the model has turned out to need them.
    is_needed: AtomicBool,
    stages: Stages<Executable>,
    /// How many random keys have been given out.
    draws: AtomicU64,
}

impl Staged {
    pub fn new(model: &Model) -> Self {
        let is_plain = model.inputs().iter().chain(model.outputs()).all(Declaration::is_tensor);
        Self { is_needed: AtomicBool::new(!is_plain), ..Self::default() }
    }

    pub fn is_needed(&self) -> bool {
        self.is_needed.load(Relaxed)
    }

    pub fn set_needed(&self) {
        self.is_needed.store(true, Relaxed);
    }

    /// `model` as one program for `given`, unless it is run in pieces.
    pub fn whole_program(&self, model: &Model, given: &[Given]) -> Result<Option<Specialised>> {
        if self.is_needed() {
            return Ok(None);
        }
        catch_panic(|| model.specialise_if_static(given))
    }
}

struct Run<'a> {
    session: &'a Session,
    draws: &'a AtomicU64,
    recorder: RefCell<Option<&'a mut Recorder>>,
}

impl Backend for Run<'_> {
    type Plan = Executable;

    fn compile(&self, program: Program) -> Result<Executable> {
        self.session.compile(program, &|_| {})
    }

    fn run(&self, plan: &Executable, inputs: &[TensorRef<'_>]) -> Result<Vec<Tensor>> {
        let bindings = Bindings { inputs, ..Bindings::default() };
        self.session.engine.run_recorded(plan, bindings, self.recorder.borrow_mut().as_deref_mut())
    }

    fn next_key(&self) -> Result<Tensor> {
        let (seed, draws) = (self.session.options.seed, self.draws);
        let words = philox([seed as u32, (seed >> 32) as u32], draws.fetch_add(1, Relaxed));
        Tensor::new(&[2], &words[..2])
    }
}

impl Session {
    pub(crate) fn run_in_pieces(
        &self,
        inputs: &[(&str, Datum<TensorRef<'_>>)],
        recorder: Option<&mut Recorder>,
    ) -> Result<Vec<Datum>> {
        let inputs = inputs.iter().map(|(name, x)| Ok((*name, x.try_map(TensorRef::to_tensor)?)));
        let inputs = inputs.collect::<Result<_>>()?;
        // A run that is only measured leaves the session's random numbers to later runs.
        let own_draws = AtomicU64::new(self.staged.draws.load(Relaxed));
        let draws = if recorder.is_some() { &own_draws } else { &self.staged.draws };
        let run = Run { session: self, draws, recorder: RefCell::new(recorder) };
        catch_panic(|| self.staged.stages.run(&self.model, &run, inputs))
    }
}

/// `tensors` as values of `model`, with those called `s[0]`, `s[1]` and so on as its sequence `s`.
pub(crate) fn gather<'a, T>(
    model: &'a Model,
    mut tensors: Vec<(&'a str, T)>,
) -> Result<Vec<(&'a str, Datum<T>)>> {
    let mut sequences = Vec::new();
    for input in model.inputs().iter().filter(|input| input.is_sequence) {
        let position = |name: &str| -> Option<usize> {
            name.strip_prefix(&input.name)?.strip_prefix('[')?.strip_suffix(']')?.parse().ok()
        };
        let mut items: Vec<_> = tensors.extract_if(.., |x| position(x.0).is_some()).collect();
        items.sort_by_key(|item| position(item.0));
        if let Some(gap) = (0..items.len()).find(|&at| position(items[at].0) != Some(at)) {
            return Err(Error::input(format!("missing input \"{}[{gap}]\"", input.name)));
        }
        let is_misnamed = tensors.iter().any(|tensor| tensor.0 == input.name);
        if !items.is_empty() || !(input.may_be_absent || is_misnamed) {
            let items = items.into_iter().map(|item| item.1).collect();
            sequences.push((input.name.as_str(), Datum::Sequence(items)));
        }
    }
    Ok(tensors.into_iter().map(|(name, x)| (name, Datum::Tensor(x))).chain(sequences).collect())
}

/// The inverse of [`gather`]. An empty sequence or optional value leaves nothing.
pub(crate) fn flatten<'a>(values: impl Iterator<Item = (&'a str, Datum)>) -> Tensors {
    let mut tensors = Tensors::new();
    for (name, value) in values {
        match value {
            Datum::Tensor(tensor) => _ = tensors.insert(name, tensor),
            Datum::Sequence(items) => {
                for (position, item) in items.into_iter().enumerate() {
                    tensors.insert(format!("{name}[{position}]"), item);
                }
            }
            Datum::Absent => {}
        }
    }
    tensors
}
