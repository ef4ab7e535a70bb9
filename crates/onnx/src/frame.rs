//! One import of a model into one IR graph: the value of each slot, and the walk over the nodes.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};
use tremula_ir::{
    Builder, Error, Expr, Known, Literal, Origin, Result, Tags, Tensor, ValueId, ensure,
};

use crate::body::{Body, Slot, Step};
use crate::mode::ModeState;
use crate::node::Node;
use crate::{Mode, Model, notes};

/// The most axes that a tensor may have.
pub(crate) const MAX_RANK: usize = 32;

/// The most nodes that one import may visit, and values that it may make.
const MAX_NODES: usize = 1 << 21;

/// A value that decides a shape is computed by the interpreter, from this many elements at most.
const MAX_EVALUATED: usize = 1 << 16;

/// What an ONNX value has become.
#[derive(Clone)]
pub(crate) enum Value {
    /// A constant that is not in the graph yet. Most only decide shapes, and never will be.
    Constant(Literal),
    Tensor(ValueId),
    /// A sequence, whose length is known.
    Sequence(Rc<[ValueId]>),
    /// An optional value that is empty. One that is not is what it holds.
    Absent,
}

impl Value {
    /// A tensor that a caller supplies.
    pub fn checked(builder: Builder<'_>, tensor: Expr<'_>) -> Result<Self> {
        let other = tensor.builder();
        let is_own = std::ptr::eq(builder.owner(), other.owner()) && builder.id() == other.id();
        ensure!(is_own, "a tensor of the model is bound to a value of another graph");
        require_supported_rank(tensor.rank())?;
        Ok(tensor.into())
    }

    /// The value, which belongs to the graph of `builder`, as a tensor.
    pub fn to_tensor<'p>(&self, builder: Builder<'p>) -> Result<Expr<'p>> {
        match self {
            Self::Constant(literal) => Ok(builder.constant(literal.clone())),
            Self::Tensor(value) => Ok(builder.expr(*value)),
            Self::Sequence(_) => Err(Error::invalid("expected a tensor, found a sequence")),
            Self::Absent => Err(Error::invalid("expected a tensor, found an empty optional")),
        }
    }

    /// The values of the graph that it is made of.
    pub fn tensors(&self) -> &[ValueId] {
        match self {
            Self::Constant(_) | Self::Absent => &[],
            Self::Tensor(value) => std::slice::from_ref(value),
            Self::Sequence(values) => values,
        }
    }
}

impl From<Expr<'_>> for Value {
    fn from(tensor: Expr<'_>) -> Self {
        Self::Tensor(tensor.id())
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Constant(tensor.into())
    }
}

pub(crate) fn require_supported_rank(rank: usize) -> Result<()> {
    if rank > MAX_RANK {
        return Err(Error::unsupported(format!(
            "a tensor has {rank} axes; the limit is {MAX_RANK}"
        )));
    }
    Ok(())
}

pub(crate) fn elements_needed(inputs: Vec<&str>) -> Error {
    Error::input(format!("a shape depends on the elements of the inputs {inputs:?}"))
        .hint("types are not enough: make them constants, or give their values to a session")
}

/// What can be told of a tensor at little cost.
pub(crate) enum Knowledge {
    Value(Tensor),
    /// It would follow from these inputs of its graph.
    GivenInputs(Vec<usize>),
    /// It takes a run to tell.
    Nothing,
}

/// Computes `tensor` if constants lead to it and all that does is small, so never a weight.
pub(crate) fn examine(tensor: Expr<'_>) -> Result<Knowledge> {
    if is_cheap(tensor) { evaluate(tensor) } else { Ok(Knowledge::Nothing) }
}

fn evaluate(tensor: Expr<'_>) -> Result<Knowledge> {
    Ok(match tensor.builder().known(tensor)? {
        Known::Value(tensor) => Knowledge::Value(tensor),
        Known::GivenInputs(inputs) => Knowledge::GivenInputs(inputs),
        Known::AtRunTime => Knowledge::Nothing,
    })
}

fn is_cheap(tensor: Expr<'_>) -> bool {
    let graph = tensor.builder().graph();
    let (mut seen, mut pending, mut elements) = (FxHashSet::default(), vec![tensor.id()], 0);
    while let Some(value) = pending.pop() {
        if seen.insert(value) {
            // An empty tensor counts as large if its other axes are: loops still run over them.
            elements += graph.ty(value).shape.iter().map(|&size| size.max(1)).product::<usize>();
            if elements > MAX_EVALUATED {
                return false;
            }
            pending.extend(graph.producer(value).into_iter().flat_map(|node| &node.operands));
        }
    }
    true
}

/// Runs a subgraph on constant arguments, and gives constants.
pub(crate) type Runner<'a> = &'a dyn Fn(&Frame<'_>, &Body, Vec<Value>) -> Result<Vec<Value>>;

pub(crate) struct Frame<'a> {
    pub model: &'a Model,
    pub builder: Builder<'a>,
    pub state: ModeState<'a>,
    /// Whether its graph runs only on a condition.
    pub is_branch: bool,
    /// Whether the import is for a session, which can [cut](crate::staged) the graph where it is
    /// [blocked](Self::block).
    pub is_for_session: bool,
    /// The keys of a session's random ops. Dropout has none there.
    pub session_keys: ModeState<'a>,
    /// If there is one, the frame is eager: its inputs are constants, and anything is evaluated.
    runner: Option<Runner<'a>>,
    /// Whether subgraphs are imported in line even so.
    is_probing: Cell<bool>,
    /// Whether a node, here or in a nested frame, has needed what only a run can tell.
    is_blocked: Rc<Cell<bool>>,
    values: RefCell<FxHashMap<Slot, Value>>,
    /// The inputs of the graph for want of whose elements the import failed.
    deciding_inputs: RefCell<Vec<usize>>,
    /// How many nodes have been imported, here and in nested frames. Loops multiply them.
    imported: Rc<Cell<usize>>,
}

impl<'a> Frame<'a> {
    pub fn new(model: &'a Model, builder: Builder<'a>, mode: Mode<'a>) -> Self {
        Self {
            model,
            builder,
            state: ModeState::new(mode),
            is_branch: false,
            is_for_session: false,
            session_keys: ModeState::new(Mode::AsWritten),
            runner: None,
            is_probing: Cell::default(),
            is_blocked: Rc::default(),
            values: RefCell::default(),
            deciding_inputs: RefCell::default(),
            imported: Rc::default(),
        }
    }

    /// The frame as a session's, whose random ops draw from `key`.
    pub fn in_session(self, key: Option<Expr<'a>>) -> Self {
        Self { is_for_session: true, session_keys: ModeState::new(Mode::Inference { key }), ..self }
    }

    pub fn eager(self, runner: Runner<'a>) -> Self {
        Self { runner: Some(runner), ..self }
    }

    /// Whether a call of a subgraph runs it.
    pub fn is_eager(&self) -> bool {
        self.runner.is_some() && !self.is_probing.get()
    }

    /// A frame for a branch that this one takes at run time, with its key for dropout.
    pub fn branch<'b>(&self, builder: Builder<'b>, key: Option<Expr<'b>>) -> Frame<'b>
    where
        'a: 'b,
    {
        let frame = Frame::new(self.model, builder, self.state.mode.with_key(key));
        let (imported, is_blocked) = (self.imported.clone(), self.is_blocked.clone());
        Frame {
            is_branch: true,
            is_for_session: self.is_for_session,
            imported,
            is_blocked,
            ..frame
        }
    }

    pub fn deciding_inputs(&self) -> Vec<usize> {
        self.deciding_inputs.borrow().clone()
    }

    /// Notes that `error` would not arise if what leads to the current node had been run.
    pub fn block(&self, error: Error) -> Error {
        self.is_blocked.set(true);
        error
    }

    pub fn is_blocked(&self) -> bool {
        self.is_blocked.get()
    }

    /// What the node that failed last lacked.
    pub fn wants(&self) -> (bool, Vec<usize>) {
        (self.is_blocked(), self.deciding_inputs())
    }

    pub fn restore(&self, (is_blocked, deciding_inputs): (bool, Vec<usize>)) {
        self.is_blocked.set(is_blocked);
        self.deciding_inputs.replace(deciding_inputs);
    }

    pub fn has(&self, slot: Slot) -> bool {
        self.values.borrow().contains_key(&slot)
    }

    pub fn bind(&self, slot: Slot, value: Value) {
        self.values.borrow_mut().insert(slot, value);
    }

    pub fn value(&self, slot: Slot) -> Result<Value> {
        let constant = || self.model.constants[slot.0].clone().map(Value::Constant);
        let missing = || Error::input(format!("missing input {:?}", self.model.name_of(slot)));
        self.values.borrow().get(&slot).cloned().or_else(constant).ok_or_else(missing)
    }

    pub fn tensor(&self, slot: Slot) -> Result<Expr<'a>> {
        let value = self.value(slot)?;
        let tensor = value.to_tensor(self.builder)?;
        if let Value::Constant(_) = value {
            self.bind(slot, tensor.into());
        }
        Ok(tensor)
    }

    /// What can be told of the tensor in `slot`.
    pub fn examine(&self, slot: Slot) -> Result<Knowledge> {
        let value = self.value(slot)?;
        let knowledge = self.examine_value(&value)?;
        if let (Value::Tensor(_), Knowledge::Value(tensor)) = (value, &knowledge) {
            // What is computed from this value need not compute it again.
            self.bind(slot, tensor.clone().into());
        }
        Ok(knowledge)
    }

    fn examine_value(&self, value: &Value) -> Result<Knowledge> {
        match value {
            _ if self.runner.is_some() => match value {
                Value::Constant(literal) => literal.evaluate().map(Knowledge::Value),
                _ => evaluate(value.to_tensor(self.builder)?),
            },
            Value::Constant(literal) if literal.ty().count() <= MAX_EVALUATED => {
                literal.evaluate().map(Knowledge::Value)
            }
            _ => examine(value.to_tensor(self.builder)?),
        }
    }

    /// The elements of a tensor on which the shape of a node's output depends.
    pub fn known(&self, slot: Slot) -> Result<Tensor> {
        self.require_elements(self.examine(slot)?)
    }

    /// As [`known`](Self::known), for a value that has no slot.
    pub fn known_value(&self, value: &Value) -> Result<Tensor> {
        self.require_elements(self.examine_value(value)?)
    }

    /// The elements of data that decide a shape. Unlike a size, data is never worth baking.
    pub fn elements(&self, value: &Value) -> Result<Tensor> {
        match self.examine_value(value)? {
            Knowledge::GivenInputs(_) if self.is_for_session => {
                self.require_elements(Knowledge::Nothing)
            }
            knowledge => self.require_elements(knowledge),
        }
    }

    /// The elements of a loop's condition. Floats that decide it are data, and seldom repeat.
    pub fn condition(&self, value: &Value) -> Result<Tensor> {
        let is_float = |&input: &usize| {
            let graph = self.builder.graph();
            graph.ty(graph.inputs[input].value).dtype.is_float()
        };
        match self.examine_value(value)? {
            Knowledge::GivenInputs(inputs)
                if self.is_for_session && inputs.iter().any(is_float) =>
            {
                self.require_elements(Knowledge::Nothing)
            }
            knowledge => self.require_elements(knowledge),
        }
    }

    fn require_elements(&self, knowledge: Knowledge) -> Result<Tensor> {
        match knowledge {
            Knowledge::Value(tensor) => Ok(tensor),
            Knowledge::GivenInputs(inputs) => {
                let graph = self.builder.graph();
                let names = inputs.iter().map(|&input| &graph.inputs[input].name[..]).collect();
                self.deciding_inputs.replace(inputs);
                Err(elements_needed(names))
            }
            Knowledge::Nothing => Err(self.block(
                Error::unsupported(
                    "a shape depends on data that the model computes, so it has no one plan",
                )
                .hint("only a session runs such a model, as `tremula run` does"),
            )),
        }
    }

    /// Imports what leads to some tensors of the main graph.
    pub fn import_tensors(&self, wanted: &[Slot]) -> Result<Vec<ValueId>> {
        self.values.borrow_mut().reserve(self.model.constants.len());
        self.builder.owner().set_origin(Origin::default());
        let outcome = self.import(&self.model.main, wanted);
        self.builder.owner().set_origin(Origin::default());
        outcome?;
        // Only a model that is run in pieces can give anything but tensors.
        wanted.iter().map(|&slot| Ok(self.tensor(slot).map_err(|x| self.block(x))?.id())).collect()
    }

    /// Imports a subgraph in line or, if eager, runs it, and returns its outputs.
    pub fn call(&self, body: &Body, arguments: Vec<Value>) -> Result<Vec<Value>> {
        let (taken, given) = (body.inputs.len(), arguments.len());
        ensure!(taken == given, "a subgraph takes {taken} inputs, but is given {given}");
        if let Some(run) = self.runner.filter(|_| self.is_eager()) {
            return run(self, body, arguments);
        }
        self.count_imported(1 + body.steps.len())?;
        self.values.borrow_mut().extend(body.inputs.iter().copied().zip(arguments));
        let origin = self.builder.owner().origin();
        let outcome = self.import(body, &body.outputs);
        self.builder.owner().set_origin(origin);
        let results = outcome.and_then(|()| body.outputs.iter().map(|&x| self.value(x)).collect());
        // A failed call is cleared too, or the next would take its values for its own.
        for slot in body.steps.iter().flat_map(Step::writes) {
            self.values.borrow_mut().remove(&slot);
        }
        results
    }

    /// As [`call`](Self::call), for the types of the outputs alone. Nothing is run.
    pub fn probe(&self, body: &Body, arguments: Vec<Value>) -> Result<Vec<Value>> {
        let was_probing = self.is_probing.replace(true);
        let results = self.call(body, arguments);
        self.is_probing.set(was_probing);
        results
    }

    /// Imports the nodes of `body` that lead to `wanted`.
    fn import(&self, body: &Body, wanted: &[Slot]) -> Result<()> {
        let outer = self.builder.owner().origin().tags();
        let steps = body.steps_towards(wanted, |slot| self.has(slot));
        steps.into_iter().try_for_each(|step| self.import_step(step, outer))
    }

    /// Imports one node, which is inside one with the tags `outer`.
    pub fn import_step(&self, step: &Step, outer: Tags) -> Result<()> {
        let tags = notes::nested(step.origin.tags(), outer);
        self.builder.owner().set_origin(step.origin.clone().tagged(tags));
        // Earlier nodes may have asked for elements, and then done without.
        self.restore(Default::default());
        self.add_node(step).map_err(|error| error.at(&step.origin))
    }

    /// What counts against [`MAX_NODES`].
    fn size(&self) -> usize {
        self.imported.get().max(self.builder.graph().value_count())
    }

    /// Whether so much has been imported that a session should unroll no further.
    pub fn is_crowded(&self) -> bool {
        self.size() > MAX_NODES / 8
    }

    fn count_imported(&self, nodes: usize) -> Result<()> {
        self.imported.set(self.imported.get() + nodes);
        if self.size() > MAX_NODES {
            return Err(Error::unsupported(format!("the model needs over {MAX_NODES} operations")));
        }
        Ok(())
    }

    fn add_node(&self, step: &Step) -> Result<()> {
        let mut results = step.operator.import(Node::new(self, step))?.into_iter();
        self.count_imported(1)?;
        let trains = matches!(self.state.mode, Mode::Training { .. });
        for (index, slot) in step.outputs.iter().enumerate() {
            let (result, Some(slot)) = (results.next(), slot) else { continue };
            let mut result =
                result.ok_or_else(|| Error::invalid(format!("there is no output {index}")))?;
            if let Value::Tensor(value) = result {
                let tensor = self.builder.expr(value);
                require_supported_rank(tensor.rank())?;
                if trains {
                    result = step.marks.apply(tensor)?.into();
                }
            }
            // A caller's binding stands, even if the node ran for the sake of another output.
            self.values.borrow_mut().entry(*slot).or_insert(result);
        }
        Ok(())
    }
}
