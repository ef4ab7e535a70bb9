//! What a `popart` session makes of a model: a step whose data and anchors move through streams.

use std::collections::HashMap;

use tremula_ir::{
    Binary, DType, Error, Expr, Grouping, Literal, ProgramBuilder, Result, Type, ensure,
};
use tremula_onnx::{Given, Imported, Mode, Model};
use tremula_train::{
    Anchor, Fetch, Forward, HistogramScaling, LossScaling, Optimizer, Rule, Schedule, Step,
    Tracked, evaluation_step, training_step,
};

use super::checkpoint::HostWeights;
use super::source::load;
use super::survey::{Print, Survey};
use super::{Attribute, ModelSource, Placement, reserved};

/// What one run of a session does.
pub struct Flow {
    /// Its loops and streams. The fetches are made from `anchors`.
    pub schedule: Schedule,
    /// The ids of the tensors that return to the host.
    pub anchors: Vec<(String, Anchor)>,
    /// The types of inputs, where the model leaves them open.
    pub input_types: HashMap<String, Type>,
    /// Whether initializers are constants rather than variables, outside training.
    pub constant_weights: bool,
    /// Whether channel `c` of a group normalisation belongs to group `c mod G`.
    pub strided_groups: bool,
    /// For weights and optimizer state with a location of their own, whether that is off chip.
    pub locations: Vec<(String, bool)>,
    /// What the model's virtual graphs and stages must fit.
    pub placement: Placement,
    /// What is trained, if anything.
    pub training: Option<Training>,
}

impl Flow {
    /// The number of replicas in all processes.
    pub(super) fn replicas(&self) -> usize {
        self.schedule.replication.replicas
    }
}

/// What a training session adds to a [`Flow`].
pub struct Training {
    /// The id of the loss.
    pub loss: String,
    /// The optimizer.
    pub optimizer: Optimizer,
    /// Whether the host has a copy of the optimizer's state.
    pub streams_state: bool,
    /// Whether the host has a copy of the gradient accumulators.
    pub streams_accumulators: bool,
}

/// A model with its batch loop.
pub struct BatchedModel {
    importer: Importer,
    step: Step,
    host_weights: HostWeights,
    has_stages: bool,
}

/// Makes forward graphs of a model.
struct Importer {
    model: Model,
    flow: Flow,
    inputs: Vec<(String, Type)>,
    survey: Survey,
}

impl BatchedModel {
    /// Loads a model, checks `flow` against it, and builds the step.
    pub fn new(source: &ModelSource, mut flow: Flow) -> Result<Self> {
        let (mut source, extents) = source.open()?;
        let original = source.proto.clone();
        let survey = Survey::new(&mut source.proto, &flow)?;
        let (model, trains) = (load(&source)?, flow.training.is_some());
        let check = |graph| flow.placement.check(graph, &flow.schedule, trains);
        let has_stages = original.graph.as_ref().map_or(Ok(false), check)?;
        flow.schedule.fetches = fetches(&model, &flow)?;
        let mut importer = Importer { inputs: input_types(&model, &flow)?, model, flow, survey };
        importer.anchor_prints()?;
        let mut step = match &importer.flow.training {
            Some(training) => importer.training_step(training)?,
            None => importer.inference_step()?,
        };
        source.proto = original;
        let host_weights =
            HostWeights::new((source, extents), &importer.model, &importer.flow, &step)?;
        for (id, is_off_chip) in &importer.flow.locations {
            if let Some(index) = host_weights.variable_of(id) {
                step.variables[index].off_chip = *is_off_chip;
            }
        }
        Ok(Self { importer, step, host_weights, has_stages })
    }

    /// Whether the model says which pipeline stage each op is in.
    pub fn has_stages(&self) -> bool {
        self.has_stages
    }

    /// What the model's ops say to the IPU estimate.
    pub fn ipu_hints(&self) -> &super::IpuHints {
        &self.importer.survey.ipu_hints
    }

    /// The model's metadata, where the builder keeps the settings of inputs.
    pub fn metadata(&self) -> &HashMap<String, String> {
        &self.importer.survey.metadata
    }

    /// The weights that hold one value for each group of replicas.
    pub fn groups(&self) -> &HashMap<String, Grouping> {
        &self.importer.survey.groups
    }

    /// What is to be printed. These have the last streams, in order.
    pub fn prints(&self) -> &[Print] {
        &self.importer.survey.prints
    }

    /// The step. It has a stream for each input and then for each anchor.
    pub fn step(&self) -> &Step {
        &self.step
    }

    /// The id of each stream, and how often a run uses it.
    pub fn transfers(&self) -> impl Iterator<Item = (&str, usize)> {
        let Flow { schedule, anchors, .. } = &self.importer.flow;
        let loads = self.step.feeds.iter().map(|feed| (&*feed.name, feed.loads));
        loads.chain(anchors.iter().map(|(id, anchor)| (&**id, schedule.value_count(*anchor))))
    }

    /// The variables that the host has a copy of.
    pub fn host_weights(&self) -> &HostWeights {
        &self.host_weights
    }

    /// The ids of the model's tensors, in no order.
    pub fn tensor_ids(&self) -> Vec<&str> {
        self.importer.model.tensor_names().collect()
    }

    /// The type of any tensor of the model or of its gradient, as the host sees it.
    pub fn tensor_type(&self, id: &str) -> Result<Type> {
        self.importer.tensor_type(id)
    }
}

impl Importer {
    fn tensor_type(&self, id: &str) -> Result<Type> {
        let Self { model, flow, inputs, .. } = self;
        let id =
            id.strip_prefix(reserved::GRADIENT).filter(|_| flow.training.is_some()).unwrap_or(id);
        let program = ProgramBuilder::default();
        program.set_replicas(flow.replicas());
        let main = program.main();
        let grouped = model.initializers().filter(|x| self.survey.groups.contains_key(x.0));
        let types =
            inputs.iter().map(|(id, ty)| (&**id, ty)).chain(grouped.map(|x| (x.0, x.1.ty())));
        let bindings =
            types.map(|(id, ty)| Ok((id, self.own_value(id, main.input(id, ty.clone())?)?)));
        let bindings = bindings.collect::<Result<Vec<_>>>()?;
        let key = Some(main.input(Forward::KEY, Type::new(DType::U32, &[2]))?);
        let tensors = model.import_in(Mode::Inference { key }, main, &bindings, &[id])?.outputs;
        Ok(flow.schedule.on_host(&tensors[0].ty()))
    }

    /// Adds an anchor for each tensor that is printed, and then for each gradient that is.
    fn anchor_prints(&mut self) -> Result<()> {
        let loss = self.flow.training.as_ref().map(|training| &training.loss);
        for print in self.survey.prints.clone().into_iter().rev() {
            let is_off = |(name, value): &(String, _)| {
                name == "print_gradient" && matches!(value, Some(Attribute::Int(0)))
            };
            if loss.is_some_and(|loss| self.model.has_gradient(loss, &print.anchor))
                && !print.attributes.iter().any(is_off)
                && self.tensor_type(&print.anchor)?.dtype.is_float()
            {
                let anchor = format!("{}{}", reserved::GRADIENT, print.anchor);
                self.survey.prints.push(Print { anchor, ..print });
            }
        }
        self.flow
            .anchors
            .extend(self.survey.prints.iter().map(|x| (x.anchor.clone(), Anchor::All)));
        self.flow.schedule.fetches = fetches(&self.model, &self.flow)?;
        Ok(())
    }

    /// What a replica sees of the weight `id`.
    ///
    /// Every replica holds the values of all groups and reads one. The gradients of the others are
    /// zero, so a reduction over all replicas adds up each group's own.
    fn own_value<'p>(&self, id: &str, all: Expr<'p>) -> Result<Expr<'p>> {
        let Some(&Grouping { stride, size }) = self.survey.groups.get(id) else { return Ok(all) };
        let groups = self.flow.replicas() / size;
        ensure!(
            all.shape().first() == Some(&groups),
            "'{id}' needs a value for each of {groups} groups of replicas, but is {}",
            all.ty()
        );
        let (replica, stride) = (all.builder().replica_index()?, stride as i64);
        let first = ((replica / (stride * size as i64))? * stride)?;
        all.gather(0, (first + replica.binary(Binary::Rem, stride))?)
    }

    /// Whether an initializer must be a variable, whatever the options and its type.
    fn always_varies(&self, id: &str) -> bool {
        self.survey.groups.contains_key(id) || self.survey.copies.iter().any(|copy| copy.0 == id)
    }

    fn inference_step(&self) -> Result<Step> {
        // Exporters keep shapes in int64 initializers, and a shape cannot vary.
        let varies = |x: &Literal| !self.flow.constant_weights && x.ty().dtype != DType::I64;
        let weights =
            self.model.initializers().filter(|(id, x)| varies(x) || self.always_varies(id));
        let weights: Vec<_> = weights.collect();
        let updates = self.survey.statistics.iter().chain(&self.survey.copies);
        let updates: Vec<_> =
            updates.filter(|x| weights.iter().any(|w| w.0 == x.0)).cloned().collect();
        ensure!(
            !self.flow.anchors.is_empty()
                || !updates.is_empty()
                || self.model.summary().op_counts.contains_key("ai.graphcore.Abort"),
            "nothing is left to compute: the DataFlow has no anchors"
        );
        evaluation_step(self.forward(&weights, &updates)?, None, &self.flow.schedule)
    }

    fn training_step(&self, Training { loss, optimizer, .. }: &Training) -> Result<Step> {
        ensure!(self.model.has_tensor(loss), "Could not find loss tensor '{loss}' in the model");
        if let Some(id) = self.survey.groups.keys().min() {
            let uses_norms = matches!(optimizer.rule_of(id), Rule::Lamb { .. });
            ensure!(
                !uses_norms && optimizer.clipping.is_empty(),
                "LAMB and clipping are not supported with values for groups of replicas, as '{id}' has"
            );
        }
        let initializers = self.model.initializers().zip(self.model.usages(loss)?);
        let floats: Vec<_> = initializers
            .filter(|((id, x), _)| {
                (x.ty().dtype.is_float() || self.always_varies(id)) && !reserved::is_state(id)
            })
            .map(|(weight, usage)| {
                (weight, usage.has_gradient || usage.is_statistic || self.always_varies(weight.0))
            })
            .collect();
        let all: Vec<_> = floats.iter().map(|(weight, _)| *weight).collect();
        // A float that decides a shape, such as a resize's scales, has to be a constant.
        let forward = self.forward(&all, &self.survey.copies).or_else(|_| {
            let changing = floats.iter().filter(|(_, changes)| *changes);
            self.forward(
                &changing.map(|(weight, _)| *weight).collect::<Vec<_>>(),
                &self.survey.copies,
            )
        })?;
        training_step(forward, loss, optimizer, &self.flow.schedule)
    }

    /// The tensors of the model that the step names.
    fn wanted(&self) -> Vec<&str> {
        let fetches = self.flow.schedule.fetches.iter().map(|(fetch, _)| fetch);
        let fetches = fetches.filter(|x| matches!(x, Fetch::Output(_) | Fetch::Gradient(_)));
        let mut ids: Vec<_> = fetches.map(Fetch::name).collect();
        if let Some(Training { loss, optimizer, .. }) = &self.flow.training {
            ids.push(loss);
            if let LossScaling::Histogram(HistogramScaling {
                tracked: Tracked::Named(names), ..
            }) = &optimizer.loss_scaling
            {
                ids.extend(names.iter().map(String::as_str));
            }
        }
        ids
    }

    /// The model with `weights` as variables. Each of `updates` names one and its next value.
    fn forward(
        &self,
        weights: &[(&str, &Literal)],
        updates: &[(String, String)],
    ) -> Result<Forward> {
        let program = ProgramBuilder::default();
        program.set_replicas(self.flow.replicas());
        let main = program.main();
        let variable = |id, x: &Literal| self.own_value(id, main.variable(id, x.ty().clone())?);
        let variables = weights.iter().map(|&(id, x)| Ok((id, variable(id, x)?)));
        let data = self.inputs.iter().map(|(id, ty)| Ok((&**id, main.input(id, ty.clone())?)));
        let bindings: Vec<(&str, Expr)> = variables.chain(data).collect::<Result<_>>()?;
        let key = Some(main.input(Forward::KEY, Type::new(DType::U32, &[2]))?);
        let mode = match self.flow.training {
            Some(_) => Mode::Training { key, unbiased_variance: false, norm_group: None },
            None => Mode::Inference { key },
        };
        let wanted = self.wanted();
        let ids: Vec<_> = wanted.iter().copied().chain(updates.iter().map(|x| &*x.1)).collect();
        let Imported { mut outputs, updates: trained } =
            self.model.import_in(mode, main, &bindings, &ids)?;
        let updated = updates.iter().map(|x| x.0.clone()).zip(outputs.split_off(wanted.len()));
        wanted.iter().zip(outputs).try_for_each(|(id, value)| main.output(id, value))?;
        // Of two updates of one variable, the later holds.
        let mut next: HashMap<_, _> = updated.chain(trained).collect();
        for (index, (id, _)) in weights.iter().enumerate() {
            let Some(next) = next.remove(*id) else { continue };
            ensure!(
                !self.survey.groups.contains_key(*id),
                "no op can overwrite the grouped '{id}'"
            );
            main.add_output(id, next, Some(index))?;
        }
        if let Some((id, _)) = self.survey.copies.iter().find(|copy| next.contains_key(&copy.0)) {
            return Err(Error::invalid(format!(
                "CopyVarUpdate updates '{id}', which is no variable"
            )));
        }
        let initial = weights.iter().map(|&(id, x)| (id.to_owned(), x.clone())).collect();
        Ok(Forward { program: program.finish(), initial })
    }
}

fn fetches(model: &Model, flow: &Flow) -> Result<Vec<(Fetch, Anchor)>> {
    let fetch = |(id, anchor): &(String, Anchor)| {
        let special = flow.training.as_ref().and_then(|x| reserved::fetch(id, model, &x.optimizer));
        let fetch = special.or_else(|| model.has_tensor(id).then(|| Fetch::Output(id.clone())));
        let unknown = || Error::invalid(format!("Anchor tensor `{id}' not in Ir Tensors."));
        Ok((fetch.ok_or_else(unknown)?, *anchor))
    };
    flow.anchors.iter().map(fetch).collect()
}

/// The type of each input that has no initializer.
fn input_types(model: &Model, flow: &Flow) -> Result<Vec<(String, Type)>> {
    let mut inputs = Vec::new();
    for input in model.inputs().iter().filter(|input| !input.optional) {
        let id = &input.name;
        let ty =
            flow.input_types.get(id).cloned().or_else(|| input.fixed_type()).ok_or_else(|| {
                Error::input(format!("Input tensor '{id}' must be specified in InputShapeInfo"))
                    .hint(format!("the model declares it as {input}"))
            })?;
        inputs.push((id.clone(), ty));
    }
    let given: Vec<_> = inputs.iter().map(|(id, ty)| Given::of_type(id, ty)).collect();
    model.check_inputs(&given)?;
    let is_input = |id: &String| model.inputs().iter().any(|input| input.name == *id);
    match flow.input_types.keys().find(|id| !is_input(id)) {
        Some(id) => {
            Err(Error::input(format!("'{id}' is in the InputShapeInfo but is not an input")))
        }
        None => Ok(inputs),
    }
}
