//! The graphs of `popxl`. Python knows graphs, tensors, ops and streams by their indices.

use std::sync::Mutex;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use tremula::frontend::graphs::{
    self, Binding, Connection, Context, Emission, Entry, Fp8, GradientInfo, GradientRequest, Home,
    Place, Spec, Turn,
};
use tremula::internal::catch_panic;
use tremula::internal::compiler::code_loading_warnings;
use tremula::internal::ir::{CodeLocation, RemoteBuffer, Stream};
use tremula::internal::mpi::Job;
use tremula::{ErrorKind, Result};

use super::convert::{
    NamedOperation, locked, message, popart_exception, to_operation, to_tensor, to_type,
};
use super::ipu_settings::{Hints, to_hints};
use super::loaded::Program;
use super::variables::Variables;

/// The name of the element type, the shape and the meta shape.
type NamedSpec = (String, Vec<usize>, Vec<usize>);

/// The graph, the IPU, whether on IO tiles, the chain and the rank, and the entry point.
type Settings = (usize, usize, bool, Option<(u64, u64)>, u8);

/// A graph, and for each input that is given its position, the tensor and whether by reference.
type Callee = (usize, Vec<(usize, usize, bool)>);

/// A forward graph, its gradient graph, the tensor of each input with whether it stands for the
/// gradient, and that of each output.
type Gradient = (usize, usize, Vec<(usize, bool)>, Vec<usize>);

/// See [`graphs::Graphs`].
#[pyclass(frozen, module = "popart._native")]
pub struct Graphs(Mutex<graphs::Graphs>);

impl Graphs {
    /// Arguments that do not fit raise `ValueError`, and other faults `popart_exception`.
    fn with<T>(&self, work: impl FnOnce(&mut graphs::Graphs) -> Result<T>) -> PyResult<T> {
        catch_panic(|| work(&mut locked(&self.0))).map_err(|error| match error.kind() {
            ErrorKind::Input => PyValueError::new_err(message(&error)),
            _ => popart_exception::new_err(message(&error)),
        })
    }

    fn sure<T>(&self, work: impl FnOnce(&mut graphs::Graphs) -> T) -> PyResult<T> {
        self.with(|graphs| Ok(work(graphs)))
    }
}

#[pymethods]
impl Graphs {
    #[new]
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn set_replicas(&self, replicas: usize) -> PyResult<()> {
        self.sure(|graphs| graphs.set_replicas(replicas))
    }

    fn add_stream(&self, name: String, spec: NamedSpec, to_host: bool) -> PyResult<usize> {
        let stream = Stream { name, ty: to_spec(spec)?.ty, to_host };
        self.with(|graphs| graphs.add_stream(stream))
    }

    fn store_counts(&self) -> PyResult<Vec<usize>> {
        self.sure(|graphs| graphs.store_counts())
    }

    fn add_remote_buffer(&self, name: String, spec: NamedSpec, entries: usize) -> PyResult<usize> {
        let buffer = RemoteBuffer { name, ty: to_spec(spec)?.ty, entries };
        self.with(|graphs| graphs.add_remote_buffer(buffer))
    }

    fn resize_remote_buffer(&self, buffer: usize, entries: usize) -> PyResult<()> {
        self.with(|graphs| graphs.resize_remote_buffer(buffer, entries))
    }

    fn add_graph(&self, name: &str) -> PyResult<usize> {
        self.sure(|graphs| graphs.add_graph(name))
    }

    fn graph_count(&self) -> PyResult<usize> {
        self.sure(|graphs| graphs.graph_count())
    }

    fn graph_id(&self, graph: usize) -> PyResult<String> {
        self.sure(|graphs| graphs.graph_id(graph).to_owned())
    }

    fn inputs(&self, graph: usize) -> PyResult<Vec<usize>> {
        self.sure(|graphs| graphs.inputs(graph).to_vec())
    }

    fn outputs(&self, graph: usize) -> PyResult<Vec<usize>> {
        self.sure(|graphs| graphs.outputs(graph).to_vec())
    }

    fn tensors(&self, graph: usize) -> PyResult<Vec<usize>> {
        self.sure(|graphs| graphs.tensors(graph).to_vec())
    }

    fn callees(&self, graph: usize) -> PyResult<Vec<usize>> {
        self.sure(|graphs| graphs.callees(graph).to_vec())
    }

    fn op_types(&self, graph: usize) -> PyResult<Vec<(usize, String)>> {
        self.sure(|graphs| graphs.op_types(graph))
    }

    fn describe(&self, tensor: usize) -> PyResult<(usize, String, NamedSpec)> {
        self.sure(|graphs| {
            let (graph, id, spec) = graphs.describe(tensor);
            let (shape, meta_shape) = (spec.ty.shape.to_vec(), spec.meta_shape.to_vec());
            (graph, id.to_owned(), (spec.dtype_name().to_owned(), shape, meta_shape))
        })
    }

    fn find(&self, id: &str) -> PyResult<Option<usize>> {
        self.sure(|graphs| graphs.find(id))
    }

    fn unused_id(&self, graph: usize, name: &str) -> PyResult<String> {
        self.sure(|graphs| graphs.unused_id(graph, name))
    }

    fn place(&self, tensor: usize) -> PyResult<Option<(usize, bool)>> {
        self.sure(|graphs| graphs.place(tensor).map(|place| (place.ipu, place.on_io_tiles)))
    }

    fn require_one_place(&self, tensors: Vec<usize>) -> PyResult<()> {
        self.with(|graphs| graphs.require_one_place(&tensors))
    }

    fn move_to_ipu(&self, tensor: usize, ipu: usize) -> PyResult<()> {
        self.sure(|graphs| graphs.move_to_ipu(tensor, ipu))
    }

    fn highest_ipu(&self) -> PyResult<usize> {
        self.sure(|graphs| graphs.highest_ipu())
    }

    fn ipu_hints(&self) -> PyResult<Hints> {
        self.sure(|graphs| to_hints(graphs.ipu_hints()))
    }

    fn add_input(&self, graph: usize, name: &str, spec: NamedSpec) -> PyResult<usize> {
        let spec = to_spec(spec)?;
        self.sure(|graphs| graphs.add_input(graph, name, spec))
    }

    fn add_output(&self, graph: usize, tensor: usize) -> PyResult<()> {
        self.sure(|graphs| graphs.add_output(graph, tensor))
    }

    fn remove_output(&self, graph: usize, position: usize) -> PyResult<()> {
        self.with(|graphs| graphs.remove_output(graph, position))
    }

    fn add_variable(
        &self,
        name: &str,
        spec: NamedSpec,
        groups: Option<Vec<usize>>,
        remote: Option<(usize, usize)>,
        shards: usize,
    ) -> PyResult<usize> {
        let spec = to_spec(spec)?;
        self.sure(|graphs| graphs.add_variable(name, spec, Home { groups, remote, shards }))
    }

    fn add_constant(
        &self,
        graph: usize,
        name: &str,
        array: &Bound<'_, PyAny>,
        dtype: &str,
    ) -> PyResult<usize> {
        let contents = (to_tensor(array)?, Fp8::from_name(dtype));
        self.sure(|graphs| graphs.add_constant(graph, name, contents))
    }

    fn apply(
        &self,
        settings: Settings,
        operation: NamedOperation<'_>,
        operands: Vec<usize>,
        name: &str,
    ) -> PyResult<(usize, Vec<usize>)> {
        let operation = to_operation(operation)?;
        self.with(|graphs| graphs.apply(to_context(settings), &operation, operands, name))
    }

    /// Locations are numbered as in `CodeLocation::ALL`.
    fn copy_code(
        &self,
        settings: Settings,
        graph: usize,
        source: Option<usize>,
        destination: usize,
    ) -> PyResult<usize> {
        self.with(|graphs| {
            let route = (source.map(|at| CodeLocation::ALL[at]), CodeLocation::ALL[destination]);
            graphs.copy_code(to_context(settings), graph, route)
        })
    }

    fn call(
        &self,
        settings: Settings,
        scope: &str,
        callee: Callee,
        count: Option<usize>,
    ) -> PyResult<usize> {
        let (context, callee) = (to_context(settings), to_callee(callee));
        self.with(|graphs| match count {
            Some(count) => graphs.repeat(context, scope, callee, count),
            None => graphs.call(context, scope, callee),
        })
    }

    fn conditional(
        &self,
        settings: Settings,
        scope: &str,
        condition: usize,
        branches: [Callee; 2],
    ) -> PyResult<usize> {
        let (context, branches) = (to_context(settings), branches.map(to_callee));
        self.with(|graphs| graphs.conditional(context, scope, condition, branches))
    }

    fn site(&self, graph: usize, op: usize) -> PyResult<(Vec<Callee>, Vec<usize>, Vec<usize>)> {
        let site = self.sure(|graphs| graphs.site_view(graph, op))?;
        let callee = |(graph, bindings): (usize, Vec<Binding>)| {
            (graph, bindings.iter().map(|x| (x.input, x.tensor, x.by_ref)).collect())
        };
        Ok((site.callees.into_iter().map(callee).collect(), site.operands, site.results))
    }

    fn pass_by_ref(&self, graph: usize, op: usize, position: usize) -> PyResult<()> {
        self.sure(|graphs| graphs.pass_by_ref(graph, op, position))
    }

    fn allow_recursive_autodiff(&self, graph: usize, is_allowed: bool) -> PyResult<()> {
        self.sure(|graphs| graphs.allow_recursive_autodiff(graph, is_allowed))
    }

    fn autodiff(
        &self,
        graph: usize,
        provided: Vec<usize>,
        required: Vec<usize>,
        known: Vec<Gradient>,
    ) -> PyResult<Vec<Gradient>> {
        let to_info = |(forward, graph, inputs, outputs): Gradient| {
            let inputs =
                inputs.into_iter().map(|(tensor, is_gradient)| Connection { tensor, is_gradient });
            (forward, GradientInfo { graph, inputs: inputs.collect(), outputs })
        };
        let known = known.into_iter().map(to_info).collect();
        let infos = self
            .with(|graphs| graphs.autodiff(GradientRequest { graph, provided, required, known }))?;
        let from_info = |(forward, info): (usize, GradientInfo)| {
            let inputs = info.inputs.iter().map(|x| (x.tensor, x.is_gradient)).collect();
            (forward, info.graph, inputs, info.outputs)
        };
        Ok(infos.into_iter().map(from_info).collect())
    }

    fn drawing(&self) -> PyResult<String> {
        self.sure(|graphs| graphs.drawing())
    }

    fn require_unambiguous(&self) -> PyResult<()> {
        self.with(|graphs| graphs.require_unambiguous())
    }

    /// The program of an entry point, if it has one, and the warnings about it.
    fn program(
        &self,
        entry: u8,
        rounds_stochastically: bool,
        checks_scales: bool,
    ) -> PyResult<(Option<Program>, Vec<String>)> {
        let emission = Emission { rounds_stochastically, checks_scales };
        let program = self.with(|graphs| graphs.program(to_entry(entry), emission))?;
        let warnings = program.iter().flat_map(code_loading_warnings).collect();
        Ok((program.map(Program), warnings))
    }

    fn variables(&self, is_distributed: bool) -> PyResult<Variables> {
        let job = || if is_distributed { Job::join() } else { Ok(Job::default()) };
        self.with(|graphs| graphs.variables(job()?)).map(Variables)
    }
}

fn to_spec((dtype, shape, meta_shape): NamedSpec) -> PyResult<Spec> {
    let fp8 = Fp8::from_name(&dtype);
    let stored = if fp8.is_some() { "uint8".to_owned() } else { dtype };
    Ok(Spec { ty: to_type(&(stored, shape))?, fp8, meta_shape: meta_shape.into() })
}

fn to_entry(number: u8) -> Entry {
    match number {
        1 => Entry::WeightsFromHost,
        2 => Entry::WeightsToHost,
        _ => Entry::Run,
    }
}

fn to_context((graph, ipu, on_io_tiles, turn, entry): Settings) -> Context {
    let turn = turn.map(|(chain, rank)| Turn { chain, rank });
    Context { graph, place: Place { ipu, on_io_tiles }, turn, entry: to_entry(entry) }
}

fn to_callee((graph, bindings): Callee) -> (usize, Vec<Binding>) {
    let binding = |(input, tensor, by_ref)| Binding { input, tensor, by_ref };
    (graph, bindings.into_iter().map(binding).collect())
}
