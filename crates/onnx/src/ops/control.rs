//! Conditionals, and what any subgraph with a graph of its own needs.

use tremula_ir::ops::If;
use tremula_ir::{Builder, Expr, GraphId, Result};

use super::{Operator, Outputs, general, outputs};
use crate::body::{Body, Slot};
use crate::frame::{Knowledge, Value};
use crate::node::Node;

pub(super) const OPERATORS: &[Operator] =
    &[general("If", 1, 1, conditional).with("then_branch else_branch")];

fn conditional(node: Node<'_>) -> Result<Outputs> {
    let branches = [node.graph("then_branch")?, node.graph("else_branch")?];
    if node.known_if_constant(0)?.is_some() {
        let taken = branches[usize::from(!node.known_scalar(0)?.is_true())];
        return outputs(node.frame.call(taken, Vec::new())?);
    }
    branch_at_run_time(node, branches).inspect_err(|_| {
        // The branches may differ in shape, or one may not fit these inputs. Then the condition
        // decides a shape, and asking for it has its inputs baked into the next attempt.
        let _ = node.known(0);
    })
}

fn branch_at_run_time<'p>(node: Node<'p>, branches: [&Body; 2]) -> Result<Outputs> {
    let closure = Closure::new(node, &branches)?;
    let branch = |name, body| {
        let run = |graph, inputs: Vec<_>| closure.call(graph, &inputs, body, Vec::new());
        subgraph(node.builder(), name, &closure.operands, run)
    };
    let op = If { then: branch("then", branches[0])?, otherwise: branch("else", branches[1])? };
    let operands = [&[node.input(0)?.reshape(&[])?], &closure.operands[..]].concat();
    outputs(node.builder().apply(op, &operands)?)
}

/// A new graph that gives `body` of inputs like `operands`.
pub(super) fn subgraph<'p>(
    outer: Builder<'p>,
    name: &str,
    operands: &[Expr<'p>],
    body: impl FnOnce(Builder<'p>, Vec<Expr<'p>>) -> Result<Vec<Expr<'p>>>,
) -> Result<GraphId> {
    let graph = outer.owner().add_graph(name);
    let inputs = operands.iter().map(|x| graph.input("", x.ty())).collect::<Result<_>>()?;
    body(graph, inputs)?.into_iter().try_for_each(|result| graph.output("", result))?;
    Ok(graph.id())
}

/// What subgraphs read from around their node.
pub(super) struct Closure<'p> {
    node: Node<'p>,
    captures: Vec<(Slot, Value)>,
    /// The tensors of the captures, and then the random key if there is one.
    pub operands: Vec<Expr<'p>>,
    pub has_key: bool,
}

impl<'p> Closure<'p> {
    pub fn new(node: Node<'p>, bodies: &[&Body]) -> Result<Self> {
        let mut slots: Vec<_> = bodies.iter().flat_map(|body| &body.captures).copied().collect();
        slots.sort_unstable();
        slots.dedup();
        let captures = slots.into_iter().map(|slot| Ok((slot, captured(node, slot)?)));
        let captures = captures.collect::<Result<Vec<_>>>()?;
        let draws = bodies.iter().any(|body| body.is_random());
        let key = draws.then(|| node.frame.state.next_key()).transpose()?.flatten();
        let tensors = captures.iter().flat_map(|(_, value)| value.tensors());
        let operands = tensors.map(|&x| node.builder().expr(x)).chain(key).collect();
        Ok(Self { node, captures, operands, has_key: key.is_some() })
    }

    /// Imports `body` into `graph`, where `inputs` stand for the operands.
    pub fn call(
        &self,
        graph: Builder<'p>,
        inputs: &[Expr<'p>],
        body: &Body,
        arguments: Vec<Value>,
    ) -> Result<Vec<Expr<'p>>> {
        let frame = self.node.frame.branch(graph, inputs.last().copied().filter(|_| self.has_key));
        let mut ids = inputs.iter().map(|input| input.id());
        for (slot, value) in &self.captures {
            let own: Vec<_> = ids.by_ref().take(value.tensors().len()).collect();
            let value = match value {
                Value::Constant(_) | Value::Absent => value.clone(),
                Value::Tensor(_) => Value::Tensor(own[0]),
                Value::Sequence(_) => Value::Sequence(own.into()),
            };
            frame.bind(*slot, value);
        }
        let results = frame.call(body, arguments);
        // What decides a shape in the subgraph does so in the graph around it.
        for deciding in frame.deciding_inputs() {
            let value = graph.graph().inputs[deciding].value;
            if let Some(at) = inputs.iter().position(|input| input.id() == value) {
                self.node.frame.known_value(&self.operands[at].into())?;
            }
        }
        results?.iter().map(|result| result.to_tensor(graph)).collect()
    }
}

/// A value that a subgraph reads, as a constant if it is one: it may decide a shape there.
fn captured(node: Node<'_>, slot: Slot) -> Result<Value> {
    let value = node.frame.value(slot)?;
    let Value::Tensor(tensor) = value else { return Ok(value) };
    if let Some(literal) = node.builder().expr(tensor).literal() {
        return Ok(Value::Constant(literal));
    }
    Ok(if let Knowledge::Value(tensor) = node.frame.examine(slot)? { tensor.into() } else { value })
}
