//! A `popxl` program under construction: graphs that stay open to edits, whose tensors are storage.
//!
//! An op is kept as the user made it, with a [`Recipe`] that says what it does in the IR. Calls,
//! the ambiguity check and `autodiff` work on those ops, and only [`Graphs::program`] expands them.
//! Graphs, tensors and ops are known by indices, which must have come from the same [`Graphs`].

mod autodiff;
mod calls;
mod drawing;
mod emit;
mod fp8;
mod gradients;
mod ops;
mod order;
mod recipe;
mod tensors;
mod variables;

use std::collections::HashMap;
use std::sync::Arc;

use tremula_ipu::LayerSettings;
use tremula_ir::{
    CodeLocation, Error, Literal, Origin, RemoteBuffer, Result, Stream, Tensor, ensure,
};

pub use self::autodiff::{Connection, GradientInfo, GradientRequest};
pub use self::calls::{Binding, SiteView};
use self::calls::{Flow, Site};
pub use self::emit::Emission;
pub use self::fp8::Fp8;
use self::recipe::{Library, Recipe, Sharing};
use self::tensors::Storage;
pub use self::tensors::{Place, Spec};
pub use self::variables::{Home, Variables};
use super::{IpuHints, Operation};

/// The index of a tensor among those of all graphs.
pub type TensorIndex = usize;

/// The index of a graph.
pub type GraphIndex = usize;

const MAIN: GraphIndex = 0;

/// The part of a session's life in which an op of the main graph runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Entry {
    /// Each run.
    #[default]
    Run,
    /// After the variables have been copied from the host.
    WeightsFromHost,
    /// Before they are copied to the host.
    WeightsToHost,
}

/// An op's place in an `in_sequence` block: it follows the ops of its chain with a lower `rank`.
#[derive(Clone, Copy)]
pub struct Turn {
    /// Which outermost block.
    pub chain: u64,
    /// How far into it.
    pub rank: u64,
}

/// Where a new op goes.
#[derive(Clone, Copy, Default)]
pub struct Context {
    /// Its graph.
    pub graph: GraphIndex,
    /// Its IPU and tile set.
    pub place: Place,
    /// Its order, if it is in sequence.
    pub turn: Option<Turn>,
    /// When it runs.
    pub entry: Entry,
}

#[derive(Clone)]
enum Kind {
    Constant(Literal),
    Computed(Arc<Recipe>),
    /// Runs other graphs: one site for a call or a loop, and two for a conditional.
    Control(Flow, Vec<Site>),
    CodeCopy {
        graph: GraphIndex,
        from: Option<CodeLocation>,
        to: CodeLocation,
    },
}

#[derive(Clone)]
struct Op {
    op_type: String,
    kind: Kind,
    operands: Vec<TensorIndex>,
    results: Vec<TensorIndex>,
    context: Context,
    origin: Origin,
    /// The share of a tile that it may use on an IPU, if it has its own.
    memory_proportion: Option<f64>,
}

#[derive(Default)]
struct Graph {
    /// Empty for the main graph.
    id: String,
    inputs: Vec<TensorIndex>,
    outputs: Vec<TensorIndex>,
    /// The outputs that only `autodiff` asked for, which loops and conditionals leave out.
    saved: Vec<TensorIndex>,
    tensors: Vec<TensorIndex>,
    /// In the order in which they were made, which is the order in which they take effect.
    ops: Vec<Op>,
    callees: Vec<GraphIndex>,
    /// The graph and the index of each op that runs this graph.
    callers: Vec<(GraphIndex, usize)>,
    name_clashes: usize,
    /// Whether the gradient of a call has to be supplied.
    has_own_gradient: bool,
    /// Whether its first two inputs and its first output are a loop's counter and condition.
    is_loop_wrapper: bool,
}

impl Graph {
    fn name(&self) -> &str {
        if self.id.is_empty() { "main" } else { &self.id }
    }
}

/// The graphs of one `popxl.Ir`.
pub struct Graphs {
    library: Library,
    graphs: Vec<Graph>,
    tensors: Vec<Storage>,
    tensors_by_id: HashMap<String, TensorIndex>,
    variables: Vec<(TensorIndex, Home)>,
}

impl Default for Graphs {
    fn default() -> Self {
        let (library, tensors, tensors_by_id, variables) = Default::default();
        Self { library, graphs: vec![Graph::default()], tensors, tensors_by_id, variables }
    }
}

impl Graphs {
    /// Sets the number of replicas in all processes.
    pub fn set_replicas(&mut self, replicas: usize) {
        self.library.set_replicas(replicas);
    }

    /// Adds a stream, and returns its index.
    pub fn add_stream(&self, stream: Stream) -> Result<usize> {
        Ok(self.library.program.add_stream(stream)?.index())
    }

    /// Adds a remote buffer, and returns its index.
    pub fn add_remote_buffer(&self, buffer: RemoteBuffer) -> Result<usize> {
        Ok(self.library.program.add_remote_buffer(buffer)?.index())
    }

    /// Changes the number of entries of a remote buffer.
    pub fn resize_remote_buffer(&self, buffer: usize, entries: usize) -> Result<()> {
        self.library.program.edit(|program| {
            let buffer = &mut program.remote_buffers[buffer];
            buffer.ty.with_shape(&[entries, buffer.ty.count()]).checked()?;
            buffer.entries = entries;
            Ok(())
        })
    }

    /// Adds an empty graph, whose id starts with `name`.
    pub fn add_graph(&mut self, name: &str) -> GraphIndex {
        let id = format!("{name}_subgraph({})", self.graphs.len() - 1);
        self.graphs.push(Graph { id, ..Graph::default() });
        self.graphs.len() - 1
    }

    /// The number of graphs.
    pub fn graph_count(&self) -> usize {
        self.graphs.len()
    }

    /// The id of a graph. That of the main graph is empty.
    pub fn graph_id(&self, graph: GraphIndex) -> &str {
        &self.graphs[graph].id
    }

    /// The inputs of a graph.
    pub fn inputs(&self, graph: GraphIndex) -> &[TensorIndex] {
        &self.graphs[graph].inputs
    }

    /// The outputs of a graph.
    pub fn outputs(&self, graph: GraphIndex) -> &[TensorIndex] {
        &self.graphs[graph].outputs
    }

    /// All tensors of a graph.
    pub fn tensors(&self, graph: GraphIndex) -> &[TensorIndex] {
        &self.graphs[graph].tensors
    }

    /// The graphs that a graph's own ops run.
    pub fn callees(&self, graph: GraphIndex) -> &[GraphIndex] {
        &self.graphs[graph].callees
    }

    /// The index and the type of each op of a graph, in order. A constant is no op to users.
    pub fn op_types(&self, graph: GraphIndex) -> Vec<(usize, String)> {
        let ops = self.graphs[graph].ops.iter().enumerate();
        let shown = ops.filter(|(_, op)| !matches!(op.kind, Kind::Constant(_)));
        shown.map(|(index, op)| (index, op.op_type.clone())).collect()
    }

    /// The highest IPU that an op is placed on.
    pub fn highest_ipu(&self) -> usize {
        self.tensors.iter().filter_map(|tensor| Some(tensor.place?.ipu)).max().unwrap_or(0)
    }

    /// What the ops say to the IPU estimate. A gradient has what its forward op has.
    pub fn ipu_hints(&self) -> IpuHints {
        let is_spread = self.highest_ipu() > 0;
        let layer = |op: &Op| {
            let is_placed = is_spread && matches!(op.kind, Kind::Computed(_));
            let ipu = is_placed.then_some(op.context.place.ipu);
            let layer =
                LayerSettings { ipu, memory_proportion: op.memory_proportion, half_partials: None };
            let is_gradient = op.op_type.ends_with("Grad") || op.op_type == "Gradient";
            let place = op
                .origin
                .description()
                .filter(|_| !is_gradient && layer != LayerSettings::default())?;
            Some((place.to_owned(), layer))
        };
        let layers = self.graphs.iter().flat_map(|graph| &graph.ops).filter_map(layer).collect();
        IpuHints { layers, ..IpuHints::default() }
    }

    /// Appends an input to a subgraph.
    pub fn add_input(&mut self, graph: GraphIndex, name: &str, spec: Spec) -> TensorIndex {
        let input = self.add_tensor(graph, name, spec);
        self.graphs[graph].inputs.push(input);
        input
    }

    /// Adds a constant.
    pub fn add_constant(
        &mut self,
        graph: GraphIndex,
        name: &str,
        (tensor, fp8): (Tensor, Option<Fp8>),
    ) -> TensorIndex {
        let spec = Spec { fp8, ..Spec::plain(tensor.ty().clone()) };
        self.add_literal(graph, name, tensor.into(), spec)
    }

    fn add_literal(
        &mut self,
        graph: GraphIndex,
        name: &str,
        literal: Literal,
        spec: Spec,
    ) -> TensorIndex {
        let result = self.add_tensor(graph, name, spec);
        let context = Context { graph, ..Context::default() };
        self.push(context, "Constant", Kind::Constant(literal), Vec::new(), vec![result]);
        result
    }

    /// Adds an op of ONNX, of `ai.graphcore` or of `popxl`. Returns its index and its results.
    pub fn apply(
        &mut self,
        context: Context,
        operation: &Operation,
        operands: Vec<TensorIndex>,
        name: &str,
    ) -> Result<(usize, Vec<TensorIndex>)> {
        let origin = || Origin::new(format!("{} {name:?}", operation.op_type));
        self.require_on_device(&operands)?;
        let specs: Vec<&Spec> = operands.iter().map(|&x| &self.tensors[x].spec).collect();
        let recipe = self.library.recipe(operation, &specs).map_err(|error| error.at(&origin()))?;
        let specs = recipe.result_specs(operation, &specs);
        let place = self.settle_places(operation, &operands, context.place)?;
        let results = self.add_results(context.graph, name, specs, place);
        if let Some(&result) = results.first() {
            self.share(result, &recipe.sharing, &operands);
        }
        let kind = Kind::Computed(recipe);
        let index = self.push(context, &operation.op_type, kind, operands, results.clone());
        self.graphs[context.graph].ops[index].memory_proportion =
            operation.float("memory_proportion").ok();
        Ok((index, results))
    }

    /// Adds an op that copies the code of `graph`, from remote memory if `from` is absent.
    pub fn copy_code(
        &mut self,
        context: Context,
        graph: GraphIndex,
        (from, to): (Option<CodeLocation>, CodeLocation),
    ) -> Result<usize> {
        if graph == MAIN {
            return Err(Error::input("the code of the main graph is always live"));
        }
        let kind = Kind::CodeCopy { graph, from, to };
        Ok(self.push(context, "CodeCopy", kind, Vec::new(), Vec::new()))
    }

    fn push(
        &mut self,
        context: Context,
        op_type: &str,
        kind: Kind,
        operands: Vec<TensorIndex>,
        results: Vec<TensorIndex>,
    ) -> usize {
        let origin = match results.first().or(operands.last()) {
            Some(&named) => format!("{op_type} {:?}", self.tensors[named].id),
            None => format!("{op_type} in graph {:?}", self.graphs[context.graph].name()),
        };
        let ops = &mut self.graphs[context.graph].ops;
        results.iter().for_each(|&result| self.tensors[result].producer = Some(ops.len()));
        let (op_type, origin) = (op_type.to_owned(), Origin::new(origin));
        ops.push(Op { op_type, kind, operands, results, context, origin, memory_proportion: None });
        ops.len() - 1
    }

    fn require_on_device(&self, operands: &[TensorIndex]) -> Result<()> {
        for tensor in operands.iter().map(|&x| &self.tensors[x]) {
            ensure!(
                !tensor.is_remote,
                "{:?} is a remote variable: use remote_load on its buffer to compute with it",
                tensor.id
            );
        }
        Ok(())
    }
}

impl Op {
    fn sharing(&self) -> &Sharing {
        match &self.kind {
            Kind::Computed(recipe) => &recipe.sharing,
            _ => &Sharing::None,
        }
    }
}
