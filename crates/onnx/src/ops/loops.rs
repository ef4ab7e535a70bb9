//! `Loop` and `Scan`. Short ones are unrolled, so that shapes may depend on the iteration.

use tremula_ir::ops::If;
use tremula_ir::{Binary, DType, Error, Expr, Literal, Result, Scalar, Tensor, Type, ensure};

use super::control::{Closure, subgraph};
use super::looping::{Iteration, is_long, rolled};
use super::util::{require_unrollable, select, shape_of_min_rank, stack, to_size};
use super::{Operator, Outputs, VARIADIC, general, outputs};
use crate::body::{Body, Slot};
use crate::frame::{Knowledge, Value, examine};
use crate::node::{Node, resolve_axis};
use crate::{Declaration, Dim, Mode};

pub(super) const OPERATORS: &[Operator] = &[
    general("Loop", 1, VARIADIC, repeat).with("body"),
    general("Scan", 8, VARIADIC, scan).with(
        "body directions num_scan_inputs scan_input_axes scan_input_directions scan_output_axes \
         scan_output_directions",
    ),
];

/// The values that pass from one iteration to the next, and those that each one adds to a list.
struct Unrolled<'p> {
    node: Node<'p>,
    body: &'p Body,
    carried: Vec<Value>,
    collected: Vec<Vec<Expr<'p>>>,
}

impl<'p> Unrolled<'p> {
    fn new(node: Node<'p>, body: &'p Body, carried: Vec<Value>) -> Result<Self> {
        let (count, outputs) = (carried.len(), body.outputs.len());
        ensure!(count <= outputs, "the body has {outputs} outputs for {count} carried values");
        Ok(Self { node, body, carried, collected: vec![Vec::new(); outputs - count] })
    }

    fn record(&mut self, mut results: Vec<Value>) -> Result<()> {
        for (list, value) in self.collected.iter_mut().zip(results.split_off(self.carried.len())) {
            list.push(value.to_tensor(self.node.builder())?);
        }
        self.carried = results;
        Ok(())
    }

    /// If there was no iteration, `first` gives what the first would have been given.
    fn finish(self, first: impl FnOnce(&[Value]) -> Result<Vec<Value>>) -> Result<Vec<Value>> {
        let Self { node, body, carried, collected } = self;
        let no_rows =
            |row: &Type| Ok(Tensor::zeros(row.dtype, &[&[0], &row.shape[..]].concat())?.into());
        let stacked: Result<Vec<Value>> = match collected.first() {
            Some(rows) if rows.is_empty() => {
                row_types(node, body, first(&carried)?, carried.len())?
                    .iter()
                    .map(no_rows)
                    .collect()
            }
            _ => collected.iter().map(|rows| stack(rows, 0).map(Value::from)).collect(),
        };
        Ok([carried, stacked?].concat())
    }
}

/// The types of the outputs, after the `carried` ones, of a body that is never run.
///
/// It need not work on `arguments`: it may take the first row of nothing. Then its declarations
/// serve, with zero for each free size.
fn row_types(
    node: Node<'_>,
    body: &Body,
    arguments: Vec<Value>,
    carried: usize,
) -> Result<Vec<Type>> {
    let error = match node.frame.probe(body, arguments) {
        Ok(results) => {
            return results[carried..]
                .iter()
                .map(|x| Ok(x.to_tensor(node.builder())?.ty()))
                .collect();
        }
        Err(error) => error,
    };
    let may_work_later = !node.frame.is_eager() && node.frame.wants() != Default::default();
    let declared = |row: &Declaration| {
        let size = |dim: &Dim| if let Dim::Fixed(size) = *dim { size } else { 0 };
        Some(Type { dtype: row.dtype?, shape: row.shape.iter().flatten().map(size).collect() })
    };
    let types: Option<_> = body.declared_outputs[carried..].iter().map(declared).collect();
    types.filter(|_| !may_work_later).ok_or(error)
}

/// Fails unless iteration `index` may be unrolled. A session runs a longer loop turn by turn.
fn require_iteration(node: Node<'_>, index: usize) -> Result<()> {
    const MAX_IN_SESSION: usize = 256;
    let is_too_long = index >= MAX_IN_SESSION || (index > 0 && node.frame.is_crowded());
    if node.frame.is_for_session && is_too_long {
        return Err(node.frame.block(Error::unsupported("the loop is too long to unroll")));
    }
    if node.frame.is_eager() { Ok(()) } else { require_unrollable(index + 1, "iterations or more") }
}

/// Whether the body hands its condition on as it is, or gives a constant that is true.
fn keeps_condition(node: Node<'_>, body: &Body) -> bool {
    let source = |&slot: &Slot| {
        let producer =
            body.steps.iter().find(|step| step.writes().any(|written| written == slot))?;
        producer.inputs.first().copied().flatten().filter(|_| producer.is("Identity"))
    };
    std::iter::successors(body.outputs.first().copied(), source).take(8).any(|slot| {
        let constant = node.frame.model.constants[slot.0].as_ref().and_then(Literal::uniform_value);
        body.inputs.get(1) == Some(&slot) || constant.is_some_and(Scalar::is_true)
    })
}

fn as_values<'p>(tensors: impl IntoIterator<Item = Expr<'p>>) -> Vec<Value> {
    tensors.into_iter().map(Value::from).collect()
}

/// The closure's inputs for one iteration, which has a key of its own.
fn inputs_of<'p>(closure: &Closure<'p>, iteration: &Iteration<'p>) -> Result<Vec<Expr<'p>>> {
    let mut inputs = iteration.fixed[..closure.operands.len()].to_vec();
    if let Some(key) = inputs.last_mut().filter(|_| closure.has_key) {
        *key = key.random_bits(&[2])?.binary(Binary::Xor, iteration.index.cast(DType::U32))?;
    }
    Ok(inputs)
}

fn repeat(node: Node<'_>) -> Result<Outputs> {
    let body = node.graph("body")?;
    let limit = node.has_input(0).then(|| node.known_scalar(0)).transpose()?;
    let limit = to_size(limit.map_or(i64::MAX, |limit| limit.to_i64().max(0)))?;
    // The condition is carried like any other value. It counts even if the node has no first one,
    // as in ONNX Runtime: that is how ONNX Script writes `break`.
    let mut carried =
        vec![if node.has_input(1) { node.value(1)? } else { Tensor::new(&[], &[true])?.into() }];
    for index in 2..node.step.inputs.len() {
        carried.push(node.value(index)?);
    }
    if limit > u32::MAX as usize && keeps_condition(node, body) {
        let starts = node.frame.condition(&carried[0])?.scalars().any(Scalar::is_true);
        ensure!(!starts, "the loop would never end: neither a count nor its condition stops it");
    }
    let roll =
        || (!node.frame.is_eager()).then(|| rolled_loop(node, body, limit, &carried).ok())?;
    let results = match is_long(node, limit).then(roll).flatten() {
        Some(results) => results,
        None => unrolled_loop(node, body, limit, carried.clone()).or_else(|error| {
            // If it cannot be rolled either, the reason is what unrolling lacked.
            let wants = node.frame.wants();
            roll().ok_or_else(|| {
                node.frame.restore(wants);
                error
            })
        })?,
    };
    outputs(results.into_iter().skip(1))
}

fn unrolled_loop<'p>(
    node: Node<'p>,
    body: &'p Body,
    limit: usize,
    state: Vec<Value>,
) -> Result<Vec<Value>> {
    let arguments = |index: usize, carried: &[Value]| -> Result<Vec<Value>> {
        Ok([&[Tensor::new(&[], &[index as i64])?.into()], carried].concat())
    };
    let mut iterations = Unrolled::new(node, body, state)?;
    for index in 0..limit {
        let condition = node.frame.condition(&iterations.carried[0])?;
        ensure!(
            condition.dtype() == DType::Bool && condition.ty().count() == 1,
            "the condition is {}",
            condition.ty()
        );
        if !condition.get(0).is_true() {
            break;
        }
        iterations.carried[0] = condition.into();
        require_iteration(node, index)?;
        iterations.record(node.frame.call(body, arguments(index, &iterations.carried)?)?)?;
    }
    iterations.finish(|carried| arguments(0, carried))
}

fn is_true(condition: Expr<'_>) -> Result<bool> {
    Ok(matches!(examine(condition)?, Knowledge::Value(x) if x.scalars().all(|x| x.is_true())))
}

/// A loop of `limit` iterations, of which those after the condition has failed do nothing.
fn rolled_loop(node: Node<'_>, body: &Body, limit: usize, state: &[Value]) -> Result<Vec<Value>> {
    let (outer, closure) = (node.builder(), Closure::new(node, &[body])?);
    let state = state.iter().map(|x| x.to_tensor(outer)).collect::<Result<Vec<_>>>()?;
    ensure!((1..=u32::MAX as usize).contains(&limit), "the loop has no usable trip count");
    let (starts, count) = (is_true(state[0])?, state.len());
    let results = rolled(outer, limit, (&state, &closure.operands), |iteration| {
        let Iteration { graph, index, ref carried, .. } = iteration;
        let operands = [&[index][..], carried, &inputs_of(&closure, &iteration)?].concat();
        let mut may_stop = !starts;
        let then = subgraph(graph, "iteration", &operands, |graph, inputs| {
            let (arguments, fixed) = inputs.split_at(1 + count);
            let mut results = closure.call(graph, fixed, body, as_values(arguments.to_vec()))?;
            ensure!(results.len() >= count, "the body has too few outputs");
            may_stop |= results[0].id() != arguments[1].id() && !is_true(results[0])?;
            results[0] = results[0].reshape(&arguments[1].shape())?;
            Ok(results)
        })?;
        let then_graph = graph.owner().program()[then].clone();
        if !may_stop {
            return graph.inline(&then_graph, &operands);
        }
        require_unrollable(limit, "iterations that may be skipped")?;
        // PopART gives a row for every iteration, run or not. ONNX gives fewer rows.
        let pads = matches!(node.frame.state.mode, Mode::Inference { .. });
        ensure!(pads || body.outputs.len() == count, "the condition decides a shape");
        let otherwise = subgraph(graph, "ended", &operands, |graph, inputs| {
            let rows = then_graph.outputs[count..].iter();
            let rows = rows.map(|output| graph.full(then_graph.ty(output.value), 0));
            inputs[1..=count].iter().copied().map(Ok).chain(rows).collect()
        })?;
        let operands = [&[carried[0].reshape(&[])?], &operands[..]].concat();
        Ok(graph.apply(If { then, otherwise }, &operands)?.into_vec())
    });
    results.map(as_values)
}

/// The entry for `index` in an attribute that defaults to zeros.
fn entry(node: Node<'_>, name: &str, index: usize) -> Result<i64> {
    let Some(list) = node.ints(name)? else { return Ok(0) };
    ensure!(index < list.len(), "attribute {name:?} has too few elements");
    Ok(list[index])
}

fn directed<'p>(node: Node<'p>, name: &str, index: usize, x: Expr<'p>) -> Result<Expr<'p>> {
    if entry(node, name, index)? != 0 { x.reverse(0) } else { Ok(x) }
}

fn scan(node: Node<'_>) -> Result<Outputs> {
    if node.opset() >= 9 {
        return outputs(scan_one(node, &node.inputs()?, "scan_input_directions")?);
    }
    // In opset 8 every tensor has a leading batch axis.
    ensure!(!node.has_input(0), "Scan with sequence lengths is not supported");
    let inputs = (1..node.step.inputs.len().max(2)).map(|index| node.input(index));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    let batch = shape_of_min_rank(inputs[0], 1)?[0];
    require_unrollable(batch, "sequences")?;
    let sample = |index| {
        let inputs = inputs.iter().map(|&x| select(x, 0, index)).collect::<Result<Vec<_>>>()?;
        scan_one(node, &inputs, "directions")
    };
    let samples = (0..batch).map(sample).collect::<Result<Vec<_>>>()?;
    let joined = |at| stack(&samples.iter().map(|results| results[at]).collect::<Vec<_>>(), 0);
    (0..node.graph("body")?.outputs.len()).map(|at| joined(at).map(Value::from)).collect()
}

fn scan_one<'p>(node: Node<'p>, inputs: &[Expr<'p>], directions: &str) -> Result<Vec<Expr<'p>>> {
    let (body, scanned) = (node.graph("body")?, node.count("num_scan_inputs", None)?);
    ensure!(scanned <= inputs.len(), "it cannot scan {scanned} of {} inputs", inputs.len());
    let (states, scanned) = inputs.split_at(inputs.len() - scanned);
    let time_first = |(index, x): (usize, &Expr<'p>)| {
        let axis = resolve_axis(entry(node, "scan_input_axes", index)?, x.rank())?;
        directed(node, directions, index, x.move_axis(axis, 0)?)
    };
    let scanned = scanned.iter().enumerate().map(time_first).collect::<Result<Vec<_>>>()?;
    let steps = scanned[0].shape()[0];
    ensure!(scanned.iter().all(|x| x.shape()[0] == steps), "the scanned inputs differ in length");
    let roll = || rolled_scan(node, body, states, &scanned).ok();
    let mut results = match is_long(node, steps).then(roll).flatten() {
        Some(results) => results,
        None => unrolled_scan(node, body, states, &scanned)?,
    };
    for (index, rows) in results.iter_mut().skip(states.len()).enumerate() {
        let axis = resolve_axis(entry(node, "scan_output_axes", index)?, rows.rank())?;
        *rows = directed(node, "scan_output_directions", index, *rows)?.move_axis(0, axis)?;
    }
    Ok(results)
}

fn unrolled_scan<'p>(
    node: Node<'p>,
    body: &'p Body,
    states: &[Expr<'p>],
    scanned: &[Expr<'p>],
) -> Result<Vec<Expr<'p>>> {
    require_iteration(node, scanned[0].shape()[0].saturating_sub(1))?;
    let mut iterations = Unrolled::new(node, body, as_values(states.to_vec()))?;
    for step in 0..scanned[0].shape()[0] {
        let slices = scanned.iter().map(|&x| select(x, 0, step).map(Value::from));
        let arguments = iterations.carried.iter().cloned().map(Ok).chain(slices);
        iterations.record(node.frame.call(body, arguments.collect::<Result<_>>()?)?)?;
    }
    let slice = |x: &Expr<'p>| node.builder().full(&x.ty().with_shape(&x.shape()[1..]), 0);
    let first = |carried: &[Value]| {
        let slices = scanned.iter().map(slice).collect::<Result<Vec<_>>>()?;
        Ok([carried, &as_values(slices)].concat())
    };
    iterations.finish(first)?.iter().map(|value| value.to_tensor(node.builder())).collect()
}

fn rolled_scan<'p>(
    node: Node<'p>,
    body: &Body,
    states: &[Expr<'p>],
    scanned: &[Expr<'p>],
) -> Result<Vec<Expr<'p>>> {
    let closure = Closure::new(node, &[body])?;
    let fixed = [&closure.operands[..], scanned].concat();
    rolled(node.builder(), scanned[0].shape()[0], (states, &fixed), |iteration| {
        let slices = iteration.fixed[closure.operands.len()..].iter();
        let slices = slices.map(|x| x.gather(0, iteration.index));
        let arguments = iteration.carried.iter().copied().map(Ok).chain(slices);
        let arguments = as_values(arguments.collect::<Result<Vec<_>>>()?);
        closure.call(iteration.graph, &inputs_of(&closure, &iteration)?, body, arguments)
    })
}
