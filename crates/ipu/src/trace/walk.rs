//! Walks a program, and writes its trace.

use rustc_hash::{FxHashMap, FxHashSet};
use tremula_ir::ops::{CodeCopy, Loop};
use tremula_ir::{
    CodeLocation, ConstantId, DType, Error, Graph, GraphId, Node, Op, Origin, Program, Result, Type,
};

use super::fusion::{is_view, unstored_values};
use super::{Action, Home, Repeat, Step, Tensor, Tensors, Trace};
use crate::Settings;
use crate::costs::elementwise_cycles;
use crate::order::scheduled;

/// Nested calls can unroll to any length.
const MAX_NODES: usize = 4_000_000;
/// An expression over more tensors than this is stored.
const MAX_FUSED_OPERANDS: usize = 16;

/// What a value of the IR is to the trace.
#[derive(Clone, Default)]
struct Value {
    /// What reading it reads.
    tensors: Tensors,
    /// The work of computing it, which its first reader takes on.
    unpaid_cycles: f64,
}

impl Value {
    fn stored(tensor: usize) -> Self {
        Self { tensors: Tensors::from_slice(&[tensor]), unpaid_cycles: 0.0 }
    }
}

struct Walker<'p, 's> {
    program: &'p Program,
    settings: &'s Settings,
    trace: Trace<'p>,
    visited_nodes: usize,
    repeats: u64,
    code_owner: Option<GraphId>,
    /// For each tensor, the one whose memory it takes over, which may be itself.
    merged: Vec<usize>,
    constants: FxHashMap<ConstantId, usize>,
    /// The latest copy of each graph's code at each location.
    code: FxHashMap<(GraphId, CodeLocation), usize>,
    /// The sources of the inputs of calls that have not been copied yet.
    late_copies: FxHashMap<usize, Tensors>,
    call_sites: Vec<usize>,
    is_loaded_on_demand: Vec<bool>,
}

pub(super) fn trace<'p>(program: &'p Program, settings: &Settings) -> Result<Trace<'p>> {
    let (steps, tensors, loops, pipelines) = Default::default();
    let (merged, constants, code, late_copies) = Default::default();
    let mut walker = Walker {
        program,
        settings,
        trace: Trace { steps, tensors, loops, pipelines, replicas: program.replicas },
        visited_nodes: 0,
        repeats: 1,
        code_owner: None,
        merged,
        constants,
        code,
        late_copies,
        call_sites: call_sites(program),
        is_loaded_on_demand: program.loaded_on_demand(),
    };
    walker.main()?;
    Ok(walker.finish())
}

fn call_sites(program: &Program) -> Vec<usize> {
    let mut sites = vec![0; program.graphs.len()];
    for id in program.callees_first(GraphId::MAIN) {
        let callees = program[id].nodes().iter().flat_map(|node| node.op.callees());
        callees.for_each(|callee| sites[callee.index()] += 1);
    }
    sites
}

impl<'p> Walker<'p, '_> {
    fn main(&mut self) -> Result<()> {
        let main = self.program.main();
        let inputs = main.inputs.iter().map(|input| {
            let home = if input.variable { Home::Variable } else { Home::Host };
            Value::stored(self.add_tensor(&input.name, main.ty(input.value), home))
        });
        let inputs: Vec<Value> = inputs.collect();
        let results = self.graph(main, &inputs)?;
        for (output, result) in main.outputs.iter().zip(results) {
            if let Some(producer) = main.producer(output.value).filter(|_| output.updates.is_none())
            {
                self.push(Action::Transfer, &producer.origin, result.tensors, Tensors::new());
            }
        }
        Ok(())
    }

    fn finish(mut self) -> Trace<'p> {
        for tensor in 0..self.merged.len() {
            self.merged[tensor] = self.root(tensor);
        }
        for step in &mut self.trace.steps {
            step.reads.iter_mut().chain(&mut step.writes).for_each(|x| *x = self.merged[*x]);
        }
        self.trace
    }

    /// Adds the steps of `graph`, and gives its outputs. Updates take the place of their inputs.
    fn graph(&mut self, graph: &'p Graph, inputs: &[Value]) -> Result<Vec<Value>> {
        self.visited_nodes += graph.nodes().len() + 1;
        if self.visited_nodes > MAX_NODES {
            let problem = format!("the program's calls unroll to more than {MAX_NODES} ops");
            return Err(Error::unsupported(problem));
        }
        let mut values = vec![Value::default(); graph.value_count()];
        for (input, value) in graph.inputs.iter().zip(inputs) {
            values[input.value.index()].tensors.clone_from(&value.tensors);
        }
        let is_unstored = unstored_values(graph);
        for node in scheduled(graph) {
            let operands = node.operands.iter().map(|x| take(&mut values[x.index()]));
            let operands: Vec<Value> = operands.collect();
            let is_fused = node.results.first().is_some_and(|x| is_unstored[x.index()]);
            for (id, value) in node.results.iter().zip(self.node(graph, node, operands, is_fused)?)
            {
                values[id.index()] = value;
            }
        }
        let outputs = graph.outputs.iter().map(|output| {
            let value = values[output.value.index()].clone();
            output.updates.inspect(|&input| self.merge(&value, &inputs[input]));
            value
        });
        Ok(outputs.collect())
    }

    fn node(
        &mut self,
        graph: &'p Graph,
        node: &'p Node,
        operands: Vec<Value>,
        is_fused: bool,
    ) -> Result<Vec<Value>> {
        Ok(match &node.op {
            op if is_view(op) => operands,
            Op::Constant(constant) => vec![self.constant(constant.id, &node.origin)],
            Op::Call(call) => self.call(call.graph, &node.origin, operands)?,
            Op::Loop(repeat) => self.repeat(repeat, &node.origin, operands)?,
            // Both branches count, one after the other.
            Op::If(op) => {
                let other = self.callee(op.otherwise, &node.origin, &operands[1..])?;
                let results = self.callee(op.then, &node.origin, &operands[1..])?;
                results.iter().zip(&other).for_each(|(result, other)| self.merge(result, other));
                results
            }
            Op::CodeCopy(copy) => {
                self.copy_code(copy, &node.origin);
                Vec::new()
            }
            Op::RoundingKey(_) | Op::Trap(_) => Vec::new(),
            Op::View(_) | Op::Write(_) | Op::Pipeline(_) => {
                return Err(Error::internal(format!("{} cannot be estimated", node.op.name())));
            }
            _ => self.compute(graph, node, &operands, is_fused),
        })
    }

    fn compute(
        &mut self,
        graph: &'p Graph,
        node: &'p Node,
        operands: &[Value],
        is_fused: bool,
    ) -> Vec<Value> {
        let mut reads: Tensors = operands.iter().flat_map(|x| &x.tensors).copied().collect();
        reads.sort_unstable();
        reads.dedup();
        let fused_cycles = elementwise_cycles(graph, node, self.settings)
            + operands.iter().map(|operand| operand.unpaid_cycles).sum::<f64>();
        if is_fused && reads.len() <= MAX_FUSED_OPERANDS {
            return vec![Value { tensors: reads, unpaid_cycles: fused_cycles }];
        }
        let mut action = Action::Run { graph, node, fused_cycles };
        // An input that holds all micro-batches stands for a stream.
        let is_on_host = |x: &usize| self.trace.tensors[*x].home == Home::Host;
        if matches!(node.op, Op::DynamicSlice(_)) && operands[0].tensors.iter().all(is_on_host) {
            (action, reads) = (Action::Transfer, Tensors::new());
        }
        self.copy_late(&reads, &node.origin);
        let name = node.origin.description().unwrap_or(node.op.name());
        let results =
            node.results.iter().map(|&x| self.add_tensor(name, graph.ty(x), Home::Shared));
        let writes: Tensors = results.collect();
        self.push(action, &node.origin, reads, writes.clone());
        writes.into_iter().map(Value::stored).collect()
    }

    fn constant(&mut self, id: ConstantId, origin: &'p Origin) -> Value {
        if let Some(&known) = self.constants.get(&id) {
            return Value::stored(known);
        }
        let name = origin.description().unwrap_or("the model");
        let tensor = self.add_tensor(name, self.program[id].ty(), Home::Constant);
        self.constants.insert(id, tensor);
        Value::stored(tensor)
    }

    /// Code that several calls share reads its inputs from fixed places, to which they are copied.
    fn call(
        &mut self,
        id: GraphId,
        origin: &'p Origin,
        mut inputs: Vec<Value>,
    ) -> Result<Vec<Value>> {
        let (callee, mut copies) = (&self.program[id], Tensors::new());
        let updated: FxHashSet<_> = callee.outputs.iter().filter_map(|x| x.updates).collect();
        for (index, (input, value)) in callee.inputs.iter().zip(&mut inputs).enumerate() {
            if self.call_sites[id.index()] > 1 && !updated.contains(&index) {
                let copy = self.add_tensor(&input.name, callee.ty(input.value), Home::Shared);
                self.late_copies
                    .insert(copy, std::mem::replace(value, Value::stored(copy)).tensors);
                copies.push(copy);
            }
        }
        if !self.settings.copies_just_in_time {
            self.copy_late(&copies, origin);
        }
        if self.settings.what_if.code_on_demand {
            self.is_loaded_on_demand[id.index()] = true;
            self.copy_code(
                &CodeCopy { graph: id, from: None, to: CodeLocation::Executable },
                origin,
            );
        }
        self.callee(id, origin, &inputs)
    }

    /// Makes those of `tensors` that are copies, and are not there yet.
    fn copy_late(&mut self, tensors: &[usize], origin: &'p Origin) {
        for &copy in tensors {
            if let Some(sources) = self.late_copies.remove(&copy) {
                self.copy_late(&sources, origin);
                self.trace.tensors[copy].born = self.trace.steps.len();
                self.push(Action::Copy, origin, sources, Tensors::from_slice(&[copy]));
            }
        }
    }

    fn callee(&mut self, id: GraphId, origin: &'p Origin, inputs: &[Value]) -> Result<Vec<Value>> {
        let outer = self.code_owner;
        self.code_owner = self.is_loaded_on_demand[id.index()].then_some(id).or(outer);
        let results = self.graph(&self.program[id], inputs)?;
        self.code_owner = outer;
        if let Some(&code) = self.code.get(&(id, CodeLocation::Executable)) {
            self.push(Action::Hold, origin, Tensors::from_slice(&[code]), Tensors::new());
        }
        Ok(results)
    }

    fn repeat(
        &mut self,
        op: &Loop,
        origin: &'p Origin,
        mut inputs: Vec<Value>,
    ) -> Result<Vec<Value>> {
        let body = &self.program[op.body];
        let fed = Loop::fed_inputs(body);
        inputs.iter().for_each(|input| self.copy_late(&input.tensors, origin));
        let mut taken = FxHashSet::default();
        for (&index, output) in fed.iter().zip(&body.outputs) {
            let (input, ty) = (&body.inputs[index], body.ty(output.value));
            let own = self.writable(&inputs[index], ty.bytes()).filter(|&x| taken.insert(x));
            if own.is_none() && output.value != input.value {
                let writer = body.producer(output.value).and_then(|x| x.origin.description());
                let name = writer.unwrap_or(&input.name);
                inputs[index] = Value::stored(self.add_tensor(name, ty, Home::Shared));
            }
        }
        let (start, older, outer) = (self.trace.steps.len(), self.merged.len(), self.repeats);
        self.repeats = outer.saturating_mul(op.count as u64);
        let results = self.callee(op.body, origin, &inputs)?;
        self.repeats = outer;
        fed.iter().zip(&results).for_each(|(&index, result)| self.merge(result, &inputs[index]));
        let steps = start..self.trace.steps.len();
        // The next iteration needs whatever this one took from outside.
        let used = self.trace.steps[start..].iter().flat_map(Step::tensors);
        let mut held: Tensors = used.map(|x| self.root(x)).filter(|&x| x < older).collect();
        held.sort_unstable();
        held.dedup();
        self.push(Action::Hold, origin, held, Tensors::new());
        self.trace.loops.push(Repeat { steps, count: op.count as u64 });
        Ok(fed.into_iter().map(|index| inputs[index].clone()).collect())
    }

    fn copy_code(&mut self, copy: &CodeCopy, origin: &'p Origin) {
        let source = copy.from.and_then(|from| self.code.get(&(copy.graph, from)).copied());
        let (name, home) = (&self.program[copy.graph].name, Home::Code(copy.graph, copy.to));
        let code = self.add_tensor(name, &Type::new(DType::U8, &[0]), home);
        self.code.insert((copy.graph, copy.to), code);
        let action = Action::LoadCode { is_remote: copy.from.is_none() };
        self.push(action, origin, source.into_iter().collect(), Tensors::from_slice(&[code]));
    }

    /// The tensor that `value` is all of, if it has `bytes` and can be overwritten.
    fn writable(&self, value: &Value, bytes: usize) -> Option<usize> {
        let [tensor] = value.tensors[..] else { return None };
        let tensor = self.root(tensor);
        let Tensor { ty, home, .. } = &self.trace.tensors[tensor];
        (matches!(home, Home::Variable | Home::Shared) && ty.bytes() == bytes).then_some(tensor)
    }

    /// Has `next` be written over `old`, if both are whole tensors of one size and it is the later.
    fn merge(&mut self, next: &Value, old: &Value) {
        let Some(&first) = next.tensors.first() else { return };
        let bytes = self.trace.tensors[first].ty.bytes();
        if let Some((next, old)) = self.writable(next, bytes).zip(self.writable(old, bytes))
            && old < next
            && self.trace.tensors[next].home == Home::Shared
        {
            self.merged[next] = old;
        }
    }

    fn root(&self, mut tensor: usize) -> usize {
        while self.merged[tensor] != tensor {
            tensor = self.merged[tensor];
        }
        tensor
    }

    fn add_tensor(&mut self, name: &'p str, ty: &Type, home: Home) -> usize {
        let (index, born) = (self.merged.len(), self.trace.steps.len());
        self.trace.tensors.push(Tensor { name, ty: ty.clone(), home, born, ipu: None });
        self.merged.push(index);
        index
    }

    fn push(&mut self, action: Action<'p>, origin: &'p Origin, reads: Tensors, writes: Tensors) {
        let (repeats, code_owner) = (self.repeats, self.code_owner);
        self.trace.steps.push(Step { action, origin, reads, writes, repeats, code_owner, ipu: 0 });
    }
}

/// `value` for a reader, which pays for it if none has yet.
fn take(value: &mut Value) -> Value {
    Value {
        tensors: value.tensors.clone(),
        unpaid_cycles: std::mem::take(&mut value.unpaid_cycles),
    }
}
