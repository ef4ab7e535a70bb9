//! Building programs. Every node's types are checked as it is added.

use std::cell::{Ref, RefCell};
use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::ops::Constant;
use crate::{
    ConstantId, DType, Digest, Element, Error, Expr, Graph, GraphId, Input, Literal, Node, NodeId,
    Op, Origin, Output, Program, RemoteBuffer, RemoteId, Result, Scalar, Stream, StreamId, Tensor,
    Type, ValueId, Values, ensure, interrupt,
};

/// A graph this large takes gigabytes and minutes to compile.
const MAX_NODES: usize = 1 << 24;

/// The results of a node.
pub type Exprs<'p> = SmallVec<[Expr<'p>; 2]>;

/// A program under construction. Any of its graphs can be extended at any time.
pub struct ProgramBuilder {
    program: RefCell<Program>,
    constant_ids: RefCell<FxHashMap<Digest, ConstantId>>,
    origin: RefCell<Origin>,
}

/// Appends to one graph of a [`ProgramBuilder`].
#[derive(Clone, Copy)]
pub struct Builder<'p> {
    owner: &'p ProgramBuilder,
    graph: GraphId,
}

/// What can be told of a value before the program runs.
#[derive(Debug)]
pub enum Known {
    /// It follows from constants alone.
    Value(Tensor),
    /// It would follow from constants and these inputs of its graph.
    GivenInputs(Vec<usize>),
    /// It depends on a stream, a subgraph or mutable storage.
    AtRunTime,
}

impl Default for ProgramBuilder {
    fn default() -> Self {
        let main = Graph { name: "main".to_owned(), ..Graph::default() };
        let (constants, streams, remote_buffers) = Default::default();
        Self::from(Program { graphs: vec![main], constants, streams, remote_buffers, replicas: 1 })
    }
}

impl From<Program> for ProgramBuilder {
    fn from(program: Program) -> Self {
        let entry =
            |(index, literal): (usize, &Literal)| (literal.digest(), ConstantId::new(index));
        let constant_ids = RefCell::new(program.constants.iter().enumerate().map(entry).collect());
        Self { program: RefCell::new(program), constant_ids, origin: RefCell::default() }
    }
}

impl ProgramBuilder {
    /// Appends to the main graph.
    pub fn main(&self) -> Builder<'_> {
        self.graph(GraphId::MAIN)
    }

    /// Appends to a graph that exists.
    pub fn graph(&self, graph: GraphId) -> Builder<'_> {
        Builder { owner: self, graph }
    }

    /// Adds an empty graph.
    pub fn add_graph(&self, name: &str) -> Builder<'_> {
        let graphs = &mut self.program.borrow_mut().graphs;
        graphs.push(Graph { name: name.to_owned(), ..Graph::default() });
        self.graph(GraphId::new(graphs.len() - 1))
    }

    /// Removes the contents of a graph and returns them, so that a pass can build it anew.
    pub fn take_graph(&self, graph: GraphId) -> Graph {
        let slot = &mut self.program.borrow_mut().graphs[graph.index()];
        let mut empty = Graph { name: slot.name.clone(), ..Graph::default() };
        // A pass also adds nodes that it then replaces.
        empty.nodes.reserve(slot.nodes.len() * 3 / 2);
        empty.values.reserve(slot.nodes.len() * 3 / 2 + slot.inputs.len());
        std::mem::replace(slot, empty)
    }

    /// Edits the program directly. [`verify`](crate::verify) tells whether it is still sound.
    pub fn edit<T>(&self, edit: impl FnOnce(&mut Program) -> T) -> T {
        edit(&mut self.program.borrow_mut())
    }

    /// Adds a stream.
    pub fn add_stream(&self, stream: Stream) -> Result<StreamId> {
        stream.ty.clone().checked()?;
        let streams = &mut self.program.borrow_mut().streams;
        streams.push(stream);
        Ok(StreamId::new(streams.len() - 1))
    }

    /// Adds a remote buffer.
    pub fn add_remote_buffer(&self, buffer: RemoteBuffer) -> Result<RemoteId> {
        buffer.ty.with_shape(&[&[buffer.entries], &buffer.ty.shape[..]].concat()).checked()?;
        let buffers = &mut self.program.borrow_mut().remote_buffers;
        buffers.push(buffer);
        Ok(RemoteId::new(buffers.len() - 1))
    }

    /// Sets the number of replicas, which collectives are checked against as they are added.
    pub fn set_replicas(&self, replicas: usize) {
        self.program.borrow_mut().replicas = replicas;
    }

    /// Sets the origin of the nodes that are added from now on.
    pub fn set_origin(&self, origin: Origin) {
        self.origin.replace(origin);
    }

    /// The origin of the nodes that are being added.
    pub fn origin(&self) -> Origin {
        self.origin.borrow().clone()
    }

    /// The program so far. Nothing can be added while this is held.
    pub fn program(&self) -> Ref<'_, Program> {
        self.program.borrow()
    }

    /// The finished program.
    pub fn finish(self) -> Program {
        self.program.into_inner()
    }

    fn intern(&self, literal: Literal) -> ConstantId {
        *self.constant_ids.borrow_mut().entry(literal.digest()).or_insert_with(|| {
            let constants = &mut self.program.borrow_mut().constants;
            constants.push(literal);
            ConstantId::new(constants.len() - 1)
        })
    }
}

impl<'p> Builder<'p> {
    /// The program that the graph belongs to.
    pub fn owner(self) -> &'p ProgramBuilder {
        self.owner
    }

    /// Which graph this is.
    pub fn id(self) -> GraphId {
        self.graph
    }

    /// The graph so far. Nothing can be added while this is held.
    pub fn graph(self) -> Ref<'p, Graph> {
        Ref::map(self.owner.program(), |program| &program[self.graph])
    }

    /// A value that the graph already has.
    pub fn expr(self, value: ValueId) -> Expr<'p> {
        Expr { builder: self, value }
    }

    /// Adds an input.
    pub fn input(self, name: &str, ty: Type) -> Result<Expr<'p>> {
        self.add_input(name, ty, false)
    }

    /// Adds a variable, which only the main graph can have.
    pub fn variable(self, name: &str, ty: Type) -> Result<Expr<'p>> {
        ensure!(self.graph == GraphId::MAIN, "variable {name:?} is not in the main graph");
        self.add_input(name, ty, true)
    }

    /// Adds an input or a variable.
    pub fn add_input(self, name: &str, ty: Type, variable: bool) -> Result<Expr<'p>> {
        let ty = ty.checked()?;
        self.edit(|graph| {
            let value = graph.add_value(ty, None);
            graph.inputs.push(Input { name: name.to_owned(), value, variable });
            Ok(self.expr(value))
        })
    }

    /// Adds an output.
    pub fn output(self, name: &str, value: Expr<'p>) -> Result<()> {
        self.add_output(name, value, None)
    }

    /// Adds an output that may be the next value of an input: see [`Output::updates`].
    pub fn add_output(self, name: &str, value: Expr<'p>, updates: Option<usize>) -> Result<()> {
        let output = Output { name: name.to_owned(), value: self.own(value)?, updates };
        self.edit(|graph| graph.outputs.push(output));
        Ok(())
    }

    /// A constant.
    pub fn constant(self, literal: impl Into<Literal>) -> Expr<'p> {
        let literal = literal.into();
        let ty = literal.ty().clone();
        let op = Constant { id: self.owner.intern(literal) };
        self.push(op.into(), Values::new(), &[ty])[0]
    }

    /// A constant of rank 1.
    pub fn vector<T: Element>(self, elements: &[T]) -> Result<Expr<'p>> {
        Ok(self.constant(Tensor::new(&[elements.len()], elements)?))
    }

    /// A constant of rank 0: `value` converted to `dtype`.
    pub fn scalar(self, dtype: DType, value: impl Into<Scalar>) -> Result<Expr<'p>> {
        let value = value.into();
        Ok(self.constant(Tensor::from_fn(Type::new(dtype, &[]), |_| Ok(value))?))
    }

    /// A tensor of type `ty` that holds `value` throughout.
    pub fn full(self, ty: &Type, value: impl Into<Scalar>) -> Result<Expr<'p>> {
        self.scalar(ty.dtype, value)?.broadcast_to(&ty.shape)
    }

    /// Adds a node, if its operands have types that the op takes.
    pub fn apply(self, op: impl Into<Op>, operands: &[Expr<'p>]) -> Result<Exprs<'p>> {
        // Every importer and most passes come through here, node by node.
        interrupt::check()?;
        ensure!(self.graph().nodes.len() < MAX_NODES, "a graph needs over {MAX_NODES} operations");
        let op = op.into();
        // Here and below, plain loops cost a third of what collecting into small vectors does.
        let mut ids = Values::new();
        for &operand in operands {
            ids.push(self.own(operand)?);
        }
        let types = op.infer_in(&self.owner.program(), self.graph, &ids);
        let types = types.map_err(|error| error.at(&self.owner.origin.borrow()))?;
        Ok(self.push(op, ids, &types))
    }

    /// Adds a node that has one result.
    pub fn apply_one(self, op: impl Into<Op>, operands: &[Expr<'p>]) -> Result<Expr<'p>> {
        match self.apply(op, operands)?[..] {
            [result] => Ok(result),
            _ => Err(Error::internal("an op has not exactly one result")),
        }
    }

    /// Copies the nodes of `graph`, which belongs to the same program, and returns its outputs.
    pub fn inline(self, graph: &Graph, inputs: &[Expr<'p>]) -> Result<Vec<Expr<'p>>> {
        self.replay(graph, inputs, |node, operands| self.apply(node.op.clone(), operands))
    }

    /// As [`inline`](Self::inline), but `rule` is given each node with its new operands, and
    /// returns its results. What the rule adds takes the node's origin.
    pub fn replay(
        self,
        graph: &Graph,
        inputs: &[Expr<'p>],
        mut rule: impl FnMut(&Node, &[Expr<'p>]) -> Result<Exprs<'p>>,
    ) -> Result<Vec<Expr<'p>>> {
        let mut values: Vec<Option<Expr>> = vec![None; graph.value_count()];
        for (input, &value) in graph.inputs.iter().zip(inputs) {
            values[input.value.index()] = Some(value);
        }
        let undefined =
            || Error::internal(format!("graph {:?} reads an undefined value", graph.name));
        let (outer_origin, mut operands) = (self.owner.origin(), Vec::new());
        for node in graph.nodes() {
            self.owner.set_origin(node.origin.clone());
            operands.clear();
            for operand in &node.operands {
                operands.push(values[operand.index()].ok_or_else(undefined)?);
            }
            let results = rule(node, &operands).map_err(|error| error.at(&node.origin))?;
            for (old, &new) in node.results.iter().zip(&results) {
                values[old.index()] = Some(new);
            }
        }
        self.owner.set_origin(outer_origin);
        graph
            .outputs
            .iter()
            .map(|output| values[output.value.index()].ok_or_else(undefined))
            .collect()
    }

    /// Computes `value` now if only constants lead to it.
    ///
    /// Later writes to those constants are not seen, so this is for graphs without mutation.
    pub fn known(self, value: Expr<'p>) -> Result<Known> {
        let (value, program) = (self.own(value)?, self.owner.program());
        let graph = &program[self.graph];
        let (nodes, inputs) = ancestors(graph, value);
        let is_constant = |node: &NodeId| matches!(graph[*node].op, Op::Constant(_));
        if !nodes.iter().all(|node| graph[*node].op.is_pure() || is_constant(node)) {
            return Ok(Known::AtRunTime);
        }
        if !inputs.is_empty() {
            let is_needed = |&index: &usize| inputs.contains(&graph.inputs[index].value);
            return Ok(Known::GivenInputs((0..graph.inputs.len()).filter(is_needed).collect()));
        }
        let mut tensors: FxHashMap<ValueId, Tensor> = FxHashMap::default();
        for node in nodes.into_iter().map(|node| &graph[node]) {
            let operands: Vec<_> = node.operands.iter().map(|x| tensors[x].clone()).collect();
            let results = match &node.op {
                Op::Constant(constant) => vec![program[constant.id].evaluate()?],
                op => op.evaluate(&operands).map_err(|error| error.at(&node.origin))?,
            };
            tensors.extend(node.results.iter().copied().zip(results));
        }
        Ok(Known::Value(tensors[&value].clone()))
    }

    fn own(self, expr: Expr<'p>) -> Result<ValueId> {
        let is_own =
            std::ptr::eq(expr.builder.owner, self.owner) && expr.builder.graph == self.graph;
        ensure!(is_own, "graph {:?} uses a value of another graph", self.graph().name);
        Ok(expr.value)
    }

    fn edit<T>(self, edit: impl FnOnce(&mut Graph) -> T) -> T {
        self.owner.edit(|program| edit(&mut program.graphs[self.graph.index()]))
    }

    fn push(self, op: Op, operands: Values, types: &[Type]) -> Exprs<'p> {
        let origin = self.owner.origin.borrow().clone();
        self.edit(|graph| {
            let node = Some(NodeId::new(graph.nodes.len()));
            let (mut results, mut exprs) = (Values::new(), Exprs::new());
            for ty in types {
                let value = graph.add_value(ty.clone(), node);
                results.push(value);
                exprs.push(self.expr(value));
            }
            graph.nodes.push(Node { op, operands, results, origin });
            exprs
        })
    }
}

/// The nodes and the inputs that `value` is computed from.
fn ancestors(graph: &Graph, value: ValueId) -> (BTreeSet<NodeId>, BTreeSet<ValueId>) {
    let (mut nodes, mut inputs) = (BTreeSet::new(), BTreeSet::new());
    let mut pending = vec![value];
    while let Some(value) = pending.pop() {
        match graph.producer_id(value) {
            Some(node) if nodes.insert(node) => pending.extend(&graph[node].operands),
            Some(_) => {}
            None => _ = inputs.insert(value),
        }
    }
    (nodes, inputs)
}
