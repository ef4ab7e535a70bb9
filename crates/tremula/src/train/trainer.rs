//! A model in training, with its state and its plans.

use std::fmt::{self, Debug};
use std::sync::{Arc, OnceLock};

use tremula_base::{Digest, Error, Result, Tensor, TensorRef, Type, interrupt};
use tremula_onnx::write::Template;
use tremula_runtime::{Bindings, Executable};
use tremula_train::{AutomaticScaling, Kind, Variable};

use super::batch::{Batch, Split};
use super::memory::Workspace;
use super::program::{Purpose, Specialised, Task};
use super::rules::Rules;
use super::selection::NO_GRADIENT;
use super::store::{Part, Store};
use super::team::digest_of;
use super::{Loss, Optimizer};
use crate::engine::Engine;
use crate::panics::catch_panic;
use crate::plans::{Plans, Signature};
use crate::profile::Recorder;
use crate::session::required_inputs;
use crate::{LossScale, TensorInfo, Tensors};

const GRADIENT_ADVICE: &str = "look for non-finite data, or for a root or a logarithm of zero";

/// Trains an ONNX model. [`TrainerOptions`](crate::TrainerOptions) opens one.
///
/// The forward pass, the backward pass and the update are compiled into one plan when a batch of a
/// new shape arrives. A call that fails leaves the trainer as it was.
///
/// Under `mpiexec` or `poprun`, the trainers of all processes train together, from the weights of
/// process 0. Each gives its own share of a batch to [`step`](Self::step). Every process must make
/// the same calls, except that any may evaluate, predict or read the weights on its own.
pub struct Trainer {
    pub(super) task: Task,
    pub(super) rules: Rules,
    pub(super) store: Store,
    pub(super) steps: u64,
    pub(super) template: Template,
    /// The digest of the initializers that do not change, once a checkpoint has needed it.
    pub(super) constants_digest: OnceLock<Digest>,
    /// Stands for the model's nodes in a checkpoint.
    pub(super) graph_digest: Digest,
    pub(super) engine: Engine,
    /// For each [`Purpose`].
    plans: [Plans<Plan>; 4],
    inputs: Vec<TensorInfo>,
    trainable: Vec<String>,
    /// What the latest training step needed.
    pub(super) workspace: Workspace,
}

struct Plan {
    executable: Executable,
    /// In a job, that of its program.
    digest: Option<Digest>,
    /// For each of its data inputs, the position in a batch.
    feeds: Vec<usize>,
    split: Split,
    /// How many of this process's replicas run it.
    replicas: usize,
    /// The type of the tensor that the loss reads, in one micro-batch.
    output: Option<Type>,
}

pub(super) fn collect<'a, N, T: Into<TensorRef<'a>>>(
    tensors: impl IntoIterator<Item = (N, T)>,
) -> Vec<(N, TensorRef<'a>)> {
    tensors.into_iter().map(|(name, tensor)| (name, tensor.into())).collect()
}

impl Trainer {
    pub(super) fn new(
        task: Task,
        optimizer: Optimizer,
        template: Template,
        graph_digest: Digest,
        engine: Engine,
    ) -> Result<Self> {
        let rules = rules_for(&task, optimizer)?;
        let variables = task.provisional_variables(&rules.lowered)?;
        let has_traps = task.options.numerics.traps != Default::default();
        Ok(Self {
            store: Store::new(
                &variables,
                rules.slot_names(),
                task.options.seed,
                has_traps,
                (task.team.replicas(), engine.site().clone()),
            )?,
            steps: 0,
            constants_digest: OnceLock::new(),
            plans: Default::default(),
            workspace: Workspace::default(),
            inputs: required_inputs(&task.model).map(TensorInfo::new).collect(),
            trainable: task.selection.trained.clone(),
            task,
            rules,
            template,
            graph_digest,
            engine,
        })
    }

    /// Updates the weights once, and returns the loss that `batch` had before.
    ///
    /// In a job, the loss is the mean over all processes, whose batches must have the same shapes.
    ///
    /// `batch` names the model's inputs and the loss's target. A loss or a gradient that is not
    /// finite is an error, except that an automatic loss scale skips the update while it can fall.
    pub fn step<'a, N, T>(&mut self, batch: impl IntoIterator<Item = (N, T)>) -> Result<f64>
    where
        N: AsRef<str>,
        T: Into<TensorRef<'a>>,
    {
        self.train_on(&Batch::new(&collect(batch)), None)
    }

    /// The loss of `batch`, with no dropout and with running statistics. Nothing changes.
    pub fn evaluate<'a, N, T>(&mut self, batch: impl IntoIterator<Item = (N, T)>) -> Result<f64>
    where
        N: AsRef<str>,
        T: Into<TensorRef<'a>>,
    {
        let (plan, outputs) = self.infer(Purpose::Evaluate, &Batch::new(&collect(batch)))?;
        Ok(plan.mean_loss(&outputs))
    }

    /// The model's outputs, computed as in [`evaluate`](Self::evaluate).
    pub fn predict<'a, N, T>(&mut self, inputs: impl IntoIterator<Item = (N, T)>) -> Result<Tensors>
    where
        N: AsRef<str>,
        T: Into<TensorRef<'a>>,
    {
        let (_, outputs) = self.infer(Purpose::Predict, &Batch::new(&collect(inputs)))?;
        Ok(self.task.model.outputs().iter().map(|output| &output.name).zip(outputs).collect())
    }

    /// The inputs that the model needs. A batch has these and the loss's target.
    pub fn inputs(&self) -> &[TensorInfo] {
        &self.inputs
    }

    /// The names of the initializers that are trained.
    pub fn trainable(&self) -> &[String] {
        &self.trainable
    }

    /// Each other floating-point initializer, with the reason in words.
    pub fn untrained(&self) -> impl Iterator<Item = (&str, &str)> {
        let Task { selection, .. } = &self.task;
        let unreached = selection.trained.iter().filter(|name| !self.trainable.contains(name));
        let chosen = selection.untrained.iter().map(|(name, reason)| (name.as_str(), *reason));
        chosen.chain(unreached.map(|name| (name.as_str(), NO_GRADIENT)))
    }

    /// The number of steps taken, those before a checkpoint included.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The learning rate of the next step, for weights with no rate of their own.
    pub fn lr(&self) -> f64 {
        self.rules.lowered.settings.learning_rate * self.rules.factor_at(self.steps)
    }

    /// The optimizer, with its present hyper-parameters.
    pub fn optimizer(&self) -> &Optimizer {
        &self.rules.optimizer
    }

    /// Takes the hyper-parameters of `optimizer`, without compiling anything or losing any state.
    ///
    /// It may differ from the [present one](Self::optimizer) only in its numbers and its schedule.
    pub fn set_optimizer(&mut self, optimizer: Optimizer) -> Result<()> {
        self.rules = self.compatible_rules(optimizer)?;
        Ok(())
    }

    /// Copies of the trained weights and of the running statistics.
    pub fn weights(&self) -> Result<Tensors> {
        self.store.read(Part::Model)
    }

    /// Overwrites any of the [weights](Self::weights) with finite values.
    pub fn set_weights<'a, N, T>(&mut self, weights: impl IntoIterator<Item = (N, T)>) -> Result<()>
    where
        N: AsRef<str>,
        T: Into<TensorRef<'a>>,
    {
        self.overwrite(Part::Model, &Batch::new(&collect(weights)))
    }

    /// Copies of the optimizer's tensors, as `<weight>/<slot>`, and the count `step`.
    pub fn optimizer_state(&self) -> Result<Tensors> {
        self.store.read(Part::Optimizer)
    }

    /// Overwrites any part of the [optimizer's state](Self::optimizer_state).
    pub fn set_optimizer_state<'a, N, T>(
        &mut self,
        state: impl IntoIterator<Item = (N, T)>,
    ) -> Result<()>
    where
        N: AsRef<str>,
        T: Into<TensorRef<'a>>,
    {
        self.overwrite(Part::Optimizer, &Batch::new(&collect(state)))
    }

    /// The loss of `batch` and, if it has labels, how many the model gets right and how many count.
    #[cfg(feature = "cli")]
    pub(crate) fn score(&mut self, batch: &Tensors) -> Result<(f64, Option<(usize, usize)>)> {
        if !self.task.loss.has_classes() {
            return Ok((self.evaluate(batch)?, None));
        }
        let tensors = collect(batch);
        let batch = Batch::new(&tensors);
        let (plan, outputs) = self.infer(Purpose::Score, &batch)?;
        let count = |(labels, output)| self.task.loss.count_correct(&outputs[1], output, labels);
        Ok((plan.mean_loss(&outputs), self.target_of(&plan, &batch).map(count).transpose()?))
    }

    pub(super) fn compatible_rules(&self, optimizer: Optimizer) -> Result<Rules> {
        let rules = rules_for(&self.task, optimizer)?;
        self.rules.require_same_program(&rules).map(|()| rules)
    }

    fn overwrite(&mut self, part: Part, values: &Batch<'_>) -> Result<()> {
        let job = &self.task.team.job;
        let changes = job.together(self.store.prepare(part, &values.0))?;
        if job.size() > 1 {
            job.require_same("values to set", digest_of(&values.0))?;
        }
        self.store.apply(changes)?;
        self.steps = self.store.steps()?;
        Ok(())
    }

    pub(super) fn train_on(
        &mut self,
        batch: &Batch<'_>,
        recorder: Option<&mut Recorder>,
    ) -> Result<f64> {
        let job = self.task.team.job.clone();
        let shapes: Vec<_> = batch.0.iter().map(|(name, tensor)| (name, tensor.ty())).collect();
        job.require_same("names or shapes in their batches", shapes)?;
        let ready = self.plan_for(Purpose::Train, batch).and_then(|plan| {
            Ok((self.counted_labels(&plan, batch)?, self.rules.numbers_at(self.steps)?, plan))
        });
        let (counted, numbers, plan) = job.after_exchanges(ready)?;
        self.workspace.arena = plan.executable.plan().main().frame_size * plan.replicas;
        job.require_same("hyper-parameters or programs", (numbers.as_bytes(), plan.digest))?;
        let divisor = |own| {
            let [counted] = self.task.team.sum([own as f64])?;
            Loss::divisor(counted, plan.split.pieces() * job.size(), plan.split.parts)
        };
        let extras: Vec<_> =
            counted.map(divisor).transpose()?.into_iter().chain([numbers]).collect();
        self.store.back_up();
        // A step that stopped part of the way would have updated some weights and not others.
        let outputs =
            job.after_exchanges(interrupt::shielded(|| self.run(&plan, batch, &extras, recorder)));
        let loss = outputs.and_then(|outputs| self.loss_if_sound(&plan, &outputs));
        match loss {
            Ok(_) => self.steps += 1,
            Err(_) => self.store.restore(),
        }
        loss
    }

    /// The loss of a training step, or why that step cannot count.
    fn loss_if_sound(&self, plan: &Plan, outputs: &[Tensor]) -> Result<f64> {
        let [sum] = self.task.team.sum([plan.mean_loss(outputs)])?;
        let (loss, was_applied) = (sum / self.processes() as f64, outputs[1].get(0).is_true());
        let (problem, hint) = match self.task.options.loss_scale {
            _ if !loss.is_finite() => (format!("the loss is {loss}"), self.task.loss.advice()),
            _ if was_applied => return Ok(loss),
            LossScale::Auto if self.scale_can_fall()? => return Ok(loss),
            LossScale::Auto => {
                ("a gradient is not finite under any loss scale".into(), GRADIENT_ADVICE.into())
            }
            LossScale::Fixed(scale) if scale > 1.0 => (
                "a gradient is not finite".into(),
                format!("lower the loss scale or make it automatic, or {GRADIENT_ADVICE}"),
            ),
            LossScale::Fixed(_) => ("a gradient is not finite".into(), GRADIENT_ADVICE.into()),
        };
        let step = self.steps + 1;
        Err(Error::input(format!("{problem} at step {step}, so it was not taken")).hint(hint))
    }

    fn scale_can_fall(&self) -> Result<bool> {
        let factor = self.store.read_variable(Variable::SCALE_FACTOR)?.get(0).to_f64();
        Ok(factor > AutomaticScaling::LEAST_FACTOR)
    }

    fn infer(&mut self, purpose: Purpose, batch: &Batch<'_>) -> Result<(Arc<Plan>, Vec<Tensor>)> {
        let plan = self.plan_for(purpose, batch)?;
        let parts = plan.split.parts;
        let divisor = |counted| Loss::divisor(counted as f64, parts, parts);
        let divisor = self.counted_labels(&plan, batch)?.map(divisor).transpose()?;
        // Stochastic rounding draws from counters, which only a training step may advance.
        self.store.back_up();
        let outputs = self.run(&plan, batch, divisor.as_slice(), None);
        self.store.restore();
        Ok((plan, outputs?))
    }

    fn target_of<'b, 'a>(
        &self,
        plan: &'b Plan,
        batch: &'b Batch<'a>,
    ) -> Option<(&'b TensorRef<'a>, &'b Type)> {
        batch.get(self.task.loss.target.as_ref()?).zip(plan.output.as_ref())
    }

    /// Checks the target of `batch`, and counts its labels if the loss may ignore some.
    fn counted_labels(&self, plan: &Plan, batch: &Batch<'_>) -> Result<Option<usize>> {
        let Some((target, output)) = self.target_of(plan, batch) else { return Ok(None) };
        self.task.loss.check_target(target, output)?;
        Ok(self.task.loss.counted(target))
    }

    /// Runs `plan`, whose last inputs are `extras` on every replica.
    fn run(
        &mut self,
        plan: &Plan,
        batch: &Batch<'_>,
        extras: &[Tensor],
        recorder: Option<&mut Recorder>,
    ) -> Result<Vec<Tensor>> {
        let scalars = batch.repeated_scalars(plan.split)?;
        let inputs_of = |replica| {
            let scalars = &scalars;
            let data = plan.feeds.iter().map(move |&at| match &scalars[at] {
                Some(repeated) => Ok(repeated.view()),
                None => batch.stacked(at, plan.split, replica),
            });
            data.chain(extras.iter().map(|tensor| Ok(tensor.view())))
        };
        let inputs = &(0..plan.replicas).flat_map(inputs_of).collect::<Result<Vec<_>>>()?;
        let remote = self.workspace.remote_for(plan.executable.plan(), self.engine.site())?;
        let variables = self.store.buffers(plan.replicas);
        let bindings = Bindings { inputs, variables, remote, ..Bindings::default() };
        let outputs = self.engine.run_recorded(&plan.executable, bindings, recorder);
        outputs.map_err(|error| self.task.model.locate(error))
    }

    /// Compiles the training step for `batch`, which may lay the state out anew.
    ///
    /// The result has its plan, and no runs.
    pub(super) fn prepare(&mut self, batch: &Batch<'_>) -> Result<Recorder> {
        let plan = self.plan_for(Purpose::Train, batch)?;
        Ok(Recorder::before_running(&plan.executable, plan.replicas))
    }

    fn plan_for(&mut self, purpose: Purpose, batch: &Batch<'_>) -> Result<Arc<Plan>> {
        self.store.state.require_own()?;
        let given = batch.given();
        if let Some(plan) = self.plans[purpose as usize].find(&given) {
            return Ok(plan);
        }
        let (plan, baked) = catch_panic(|| self.compile(purpose, batch))?;
        let plan = Arc::new(plan);
        self.plans[purpose as usize].insert(Signature::new(&given, &baked), plan.clone());
        Ok(plan)
    }

    /// A new plan, and the positions of the tensors whose elements it was made for.
    fn compile(&mut self, purpose: Purpose, batch: &Batch<'_>) -> Result<(Plan, Vec<usize>)> {
        let split = self.task.split(purpose, batch)?;
        let Specialised { forward, baked, output } =
            batch.with_piece(split, |given| self.task.specialise(purpose, given))?;
        let variables = self.store.state.variables();
        let step = self.task.step(purpose, forward, split.parts, &self.rules.lowered, variables)?;
        let position = |name: &str| batch.0.iter().position(|(own, _)| *own == name);
        let feeds = step.feeds.iter().filter_map(|feed| position(&feed.name)).collect();
        let options = self.task.for_compiler(purpose);
        let digest = (self.processes() > 1).then(|| Digest::of(&step.program));
        let executable = self.engine.compile_alone(step.program, &options, &[], &|_| {});
        let executable = executable.map_err(|error| match self.task.model.locate(error) {
            error if purpose == Purpose::Train => self.advise_on_budget(error, batch),
            error => error,
        })?;
        if purpose == Purpose::Train {
            self.adopt(&step.variables)?;
            release_free_heap();
        }
        let output = output.filter(|_| purpose != Purpose::Predict);
        let replicas = self.task.local_replicas(purpose);
        Ok((Plan { executable, digest, feeds, split, replicas, output }, baked))
    }

    /// Lays the state out as a new step needs it. Plans for the old layout are of no more use.
    fn adopt(&mut self, variables: &[Variable]) -> Result<()> {
        if self.store.state.require_same(variables).is_err() {
            self.plans = Default::default();
            self.store.adopt(variables)?;
        }
        let trained = variables.iter().filter(|variable| variable.kind == Kind::Trained);
        self.trainable = trained.map(|variable| variable.name.clone()).collect();
        Ok(())
    }
}

impl Plan {
    fn mean_loss(&self, outputs: &[Tensor]) -> f64 {
        let sums = outputs.iter().step_by(outputs.len() / self.replicas);
        sums.map(|sum| sum.get(0).to_f64()).sum::<f64>() / (self.split.parts * self.replicas) as f64
    }
}

/// Gives back what loading and compiling have freed, before a step fills its arena.
fn release_free_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes the allocator's own locks, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}

fn rules_for(task: &Task, optimizer: Optimizer) -> Result<Rules> {
    Rules::new(optimizer, &task.selection.trained, task.options.loss_scale, task.state_dtype())
}

impl Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut trainer = f.debug_struct("Trainer");
        trainer.field("model", &self.task.model).field("steps", &self.steps).finish_non_exhaustive()
    }
}
