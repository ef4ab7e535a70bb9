//! The programs of a trainer: the model for one micro-batch, with its variables and its loss.

use std::collections::{HashMap, HashSet};

use tremula_base::{DType, Error, ErrorKind, Result, Tensor, Type};
use tremula_compiler::{Precision, convert_precision_except};
use tremula_ir::{Builder, Expr, Grouping, Literal, ProgramBuilder};
use tremula_onnx::{Given, Imported, Mode, Model};
use tremula_train::{self as train, Anchor, Fetch, Forward, OffChip, Replication, Step, Variable};

use super::Loss;
use super::batch::{Batch, Split};
use super::selection::Selection;
use super::team::Team;
use crate::scaling::Scaling;
use crate::{Offload, Options};

/// The output of a forward graph that holds the loss.
const LOSS: &str = "tremula/loss";

/// What a program returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// The loss, and whether the weights were updated.
    Train,
    /// The loss.
    Evaluate,
    /// The loss, and the tensor that it reads.
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "only the command scores"))]
    Score,
    /// The model's outputs.
    Predict,
}

/// What is trained, and towards what. It is fixed for the life of a trainer.
pub(super) struct Task {
    pub model: Model,
    pub loss: Loss,
    pub selection: Selection,
    pub options: Options,
    pub team: Team,
    /// The first value of each variable, in the precision of training.
    initial: HashMap<String, Literal>,
}

/// The model for one micro-batch.
pub(super) struct Specialised {
    pub forward: Forward,
    /// The positions in the batch of the tensors whose elements it holds as constants.
    pub baked: Vec<usize>,
    /// The type of the tensor that the loss reads.
    pub output: Option<Type>,
}

impl Task {
    pub fn new(
        model: Model,
        loss: Loss,
        selection: Selection,
        options: Options,
        team: Team,
    ) -> Result<Self> {
        let names: HashSet<_> = selection.trained.iter().chain(&selection.statistics).collect();
        let mut initial = HashMap::new();
        for (name, value) in model.initializers().map(|(name, value)| (name.to_owned(), value)) {
            if names.contains(&name) {
                // A running statistic moves by less than a narrow float resolves, and may be large.
                let is_statistic = selection.statistics.contains(&name);
                let precision = if is_statistic { Precision::Float32 } else { options.precision };
                initial.insert(name, in_precision(value, precision)?);
            }
        }
        Ok(Self { model, loss, selection, options, team, initial })
    }

    /// Whether an initializer changes in training.
    pub fn is_variable(&self, name: &str) -> bool {
        self.initial.contains_key(name)
    }

    /// The initializers that are variables, in the order of the model.
    fn variables(&self) -> impl Iterator<Item = (&str, &Literal)> {
        self.model.initializers().filter(|(name, _)| self.is_variable(name))
    }

    /// The element type of the optimizer's state.
    pub fn state_dtype(&self) -> DType {
        let is_double = self.initial.values().any(|value| value.ty().dtype == DType::F64);
        if is_double { DType::F64 } else { DType::F32 }
    }

    /// The variables of a step on a stand-in for the model that reads every weight.
    ///
    /// They are known before any batch is, and differ from a real step's only in their layout.
    pub fn provisional_variables(&self, optimizer: &train::Optimizer) -> Result<Vec<Variable>> {
        let (program, initial) = (ProgramBuilder::default(), self.initial.clone());
        let main = program.main();
        let mut loss = main.scalar(DType::F32, 0)?;
        for (position, (name, _)) in self.variables().enumerate() {
            let variable = main.variable(name, initial[name].ty().clone())?;
            if self.selection.statistics.iter().any(|statistic| statistic == name) {
                main.add_output(name, (variable + variable)?, Some(position))?;
            } else {
                let flat = variable.cast(DType::F32)?.reshape(&[variable.count()])?;
                loss = (loss + flat.sum(&[0])?.reshape(&[]))?;
            }
        }
        main.output(LOSS, loss)?;
        let forward = Forward { program: program.finish(), initial };
        Ok(train::training_step(forward, LOSS, optimizer, &self.schedule(Purpose::Train, 1))?
            .variables)
    }

    /// Checks one micro-batch against the model, and imports the model for it.
    pub fn specialise(&self, purpose: Purpose, given: &[Given<'_>]) -> Result<Specialised> {
        let inputs = self.model_inputs(purpose, given)?;
        // A Boolean scalar is a switch, such as the mode of a dropout.
        let is_switch = |x: &Given<'_>| *x.ty == Type::new(DType::Bool, &[]);
        let positions = |is_baked: &dyn Fn(&Given<'_>) -> bool| -> Vec<usize> {
            (0..given.len()).filter(|&at| is_switch(&given[at]) || is_baked(&given[at])).collect()
        };
        match self.import(purpose, given, positions(&|_| false)) {
            // The elements of an input may decide a shape.
            Err(error) if error.kind() == ErrorKind::Input => {
                let baked = self.model.specialise_for_evaluation(&inputs)?.baked_inputs;
                let is_baked = |x: &Given<'_>| baked.iter().any(|&at| inputs[at].name == x.name);
                self.import(purpose, given, positions(&is_baked))
            }
            outcome => outcome,
        }
    }

    fn is_model_input(&self, name: &str) -> bool {
        self.model.inputs().iter().any(|input| input.name == name)
    }

    /// The part of a batch that the model itself takes, once all of the batch is checked.
    fn model_inputs<'g>(&self, purpose: Purpose, given: &[Given<'g>]) -> Result<Vec<Given<'g>>> {
        let target = self.loss.target.as_deref();
        let names: Vec<_> = given.iter().map(|x| x.name).collect();
        if let Some(target) = target.filter(|x| purpose != Purpose::Predict && !names.contains(x)) {
            return Err(Error::input(format!("the batch has no target {target:?} for the loss"))
                .hint(format!("it has {names:?}")));
        }
        if let Some((name, _)) = self.variables().find(|(name, _)| names.contains(name)) {
            return Err(Error::input(format!("{name:?} is trained, so a batch cannot give it")));
        }
        let is_input = |x: &Given<'_>| Some(x.name) != target || self.is_model_input(x.name);
        let inputs: Vec<_> = given.iter().copied().filter(is_input).collect();
        self.model.check_inputs(&inputs)?;
        Ok(inputs)
    }

    fn import(
        &self,
        purpose: Purpose,
        given: &[Given<'_>],
        baked: Vec<usize>,
    ) -> Result<Specialised> {
        let (program, replicas) = (ProgramBuilder::default(), self.replication(purpose).replicas);
        program.set_replicas(replicas);
        let main = program.main();
        let variable =
            |(name, value): (_, &Literal)| Ok((name, main.variable(name, value.ty().clone())?));
        let mut bindings = self.variables().map(variable).collect::<Result<Vec<_>>>()?;
        let mut target = None;
        for (position, input) in given.iter().enumerate() {
            let value = data_input(main, input, baked.contains(&position))?;
            target =
                target.or(Some(value).filter(|_| self.loss.target.as_deref() == Some(input.name)));
            bindings.extend(self.is_model_input(input.name).then_some((input.name, value)));
        }
        let wanted = self.wanted(purpose);
        let Imported { outputs, updates } =
            self.model.import_in(self.mode(purpose, main)?, main, &bindings, &wanted)?;
        if purpose != Purpose::Predict {
            main.output(LOSS, self.loss.apply(outputs[0], target)?)?;
        }
        if matches!(purpose, Purpose::Score | Purpose::Predict) {
            wanted.iter().zip(&outputs).try_for_each(|(name, &value)| main.output(name, value))?;
        }
        for (name, next) in updates {
            // Variables are the first inputs of the graph.
            if let Some(position) = bindings.iter().position(|(own, _)| *own == name) {
                // So that any replica's state is the state of all, and a checkpoint has no layout.
                let next = next.all_mean(Grouping::consecutive(replicas))?;
                main.add_output(&name, next, Some(position))?;
            }
        }
        let output = outputs.first().map(|output| output.ty());
        let (precision, statistics) = (self.options.precision, &self.selection.statistics);
        let program = convert_precision_except(program.finish(), precision, statistics)?;
        Ok(Specialised { forward: Forward { program, initial: HashMap::new() }, baked, output })
    }

    fn wanted(&self, purpose: Purpose) -> Vec<&str> {
        match purpose {
            Purpose::Predict => self.model.outputs().iter().map(|x| x.name.as_str()).collect(),
            Purpose::Train | Purpose::Evaluate | Purpose::Score => vec![&self.loss.output],
        }
    }

    fn mode<'p>(&self, purpose: Purpose, main: Builder<'p>) -> Result<Mode<'p>> {
        if purpose != Purpose::Train {
            return Ok(Mode::Evaluation);
        }
        let key = || main.input(Forward::KEY, Type::new(DType::U32, &[2]));
        let has_dropout = self.options.dropout && self.model.is_random();
        Ok(Mode::Training {
            key: has_dropout.then(key).transpose()?,
            unbiased_variance: true,
            norm_group: self.team.norm_group(&self.options.scaling)?,
        })
    }

    fn schedule(&self, purpose: Purpose, micro_batches: usize) -> train::Schedule {
        let fetch = |name: &str, anchor| (Fetch::Output(name.to_owned()), anchor);
        let fetches = match purpose {
            Purpose::Train => vec![fetch(LOSS, Anchor::Sum), (Fetch::Applied, Anchor::Final)],
            Purpose::Evaluate => vec![fetch(LOSS, Anchor::Sum)],
            Purpose::Score => vec![fetch(LOSS, Anchor::Sum), fetch(&self.loss.output, Anchor::All)],
            Purpose::Predict => {
                self.wanted(purpose).into_iter().map(|name| fetch(name, Anchor::Final)).collect()
            }
        };
        let skip_non_finite = purpose == Purpose::Train;
        train::Schedule {
            micro_batches,
            fetches,
            skip_non_finite,
            replication: self.replication(purpose),
            off_chip: off_chip(&self.options.scaling),
            ..train::Schedule::default()
        }
    }

    /// The replicas of this process that run a program. One with all the threads does inference.
    pub fn local_replicas(&self, purpose: Purpose) -> usize {
        if purpose == Purpose::Train { self.team.local } else { 1 }
    }

    fn replication(&self, purpose: Purpose) -> Replication {
        match purpose {
            Purpose::Train => self.team.replication(&self.options.scaling),
            _ => Replication { replicas: self.team.job.size(), ..Replication::default() },
        }
    }

    /// How `batch` is shared among the process's replicas, and split into micro-batches.
    pub fn split(&self, purpose: Purpose, batch: &Batch<'_>) -> Result<Split> {
        let (replicas, parts) = (self.team.local, self.options.accumulation);
        match purpose {
            Purpose::Train => batch.split(replicas, parts),
            // The micro-batches are as large as in training, which a model may insist on.
            Purpose::Evaluate | Purpose::Score => Ok(batch.split(replicas, parts)?.for_one()),
            Purpose::Predict => Ok(Split::WHOLE),
        }
    }

    pub fn for_compiler(&self, purpose: Purpose) -> tremula_compiler::Options {
        match purpose {
            Purpose::Train => self.options.scaling.for_training_step(self.options.for_compiler()),
            _ => self.options.for_compiler(),
        }
    }

    /// The step that runs `forward` on each of `parts` micro-batches.
    pub fn step(
        &self,
        purpose: Purpose,
        forward: Forward,
        parts: usize,
        optimizer: &train::Optimizer,
        variables: &[Variable],
    ) -> Result<Step> {
        match purpose {
            Purpose::Train => self.training_step(forward, parts, optimizer, &self.options.scaling),
            _ => train::evaluation_step(forward, Some(variables), &self.schedule(purpose, parts)),
        }
    }

    /// The step that trains, with the optimizer's state sharded and offloaded as `scaling` says.
    pub fn training_step(
        &self,
        mut forward: Forward,
        parts: usize,
        optimizer: &train::Optimizer,
        scaling: &Scaling,
    ) -> Result<Step> {
        let (replication, off_chip) = (self.team.replication(scaling), off_chip(scaling));
        let schedule =
            train::Schedule { replication, off_chip, ..self.schedule(Purpose::Train, parts) };
        forward.initial.clone_from(&self.initial);
        train::training_step(forward, LOSS, optimizer, &schedule)
    }
}

fn off_chip(scaling: &Scaling) -> OffChip {
    OffChip {
        weights: scaling.offloads(Offload::Weights),
        optimizer_state: scaling.offloads(Offload::Optimizer),
    }
}

fn in_precision(value: &Literal, precision: Precision) -> Result<Literal> {
    match precision.variable_dtype(value.ty().dtype) == value.ty().dtype {
        true => Ok(value.clone()),
        false => Ok(precision.convert_variable(&value.evaluate()?)?.into()),
    }
}

fn data_input<'p>(main: Builder<'p>, given: &Given<'_>, is_baked: bool) -> Result<Expr<'p>> {
    match given.bytes.filter(|_| is_baked) {
        Some(bytes) => {
            Ok(main.constant(Tensor::from_bytes(given.ty.dtype, &given.ty.shape, bytes)?))
        }
        None => main.input(given.name, given.ty.clone()),
    }
}
