//! Loops and conditionals.
//!
//! HLO hands a body everything that it reads, and has it hand all of that back. Small constants are
//! put into the body instead, where they may bound an inner loop, and what comes back unchanged
//! is not made a result.

use tremula_ir::ops::{If, Loop};
use tremula_ir::{Builder, DType, Expr, Known, Result, Tensor, ensure};

use super::counting::{count, small_constant};
use crate::frame::{Frame, Node, Value};
use crate::proto::Computation;

/// A new graph that is given some values of another.
struct Callee<'a, 'p> {
    frame: Frame<'a, 'p>,
    /// What stands for each of those values: an input, or its constant.
    given: Vec<Expr<'p>>,
}

impl<'a, 'p> Callee<'a, 'p> {
    /// Fills the empty `graph`. It has an input for each operand, and then for the key if any.
    fn new(
        caller: &Frame<'a, 'p>,
        graph: Builder<'p>,
        (operands, constants): (&[Expr<'p>], &[Option<Tensor>]),
        key: Option<Expr<'p>>,
    ) -> Result<Self> {
        let mut given = Vec::new();
        for (operand, constant) in operands.iter().zip(constants) {
            let input = graph.input("", operand.ty())?;
            given.push(constant.clone().map_or(input, |constant| graph.constant(constant)));
        }
        let key = key.map(|key| graph.input("key", key.ty())).transpose()?;
        Ok(Self { frame: Frame { builder: graph, key, ..caller.clone() }, given })
    }

    /// Runs `body` on the values, in the structure of `like`.
    fn run(&self, body: &Computation, like: &Value<'p>) -> Result<Value<'p>> {
        self.frame.run(body, &[like.refilled(&mut self.given.iter().copied())])
    }
}

/// A key for the computations that `node` calls, unless none of them needs one.
fn key_for_callees<'p>(node: &Node<'_, 'p>) -> Result<Option<Expr<'p>>> {
    let import = node.frame.import;
    let callees = (0..node.hlo.called_computation_ids.len()).flat_map(|index| node.callee(index));
    let draws = callees.into_iter().any(|callee| import.module.may_draw(callee, &import.options));
    draws.then(|| scrambled(node.frame.draw_key()?)).transpose()
}

fn scrambled(key: Expr<'_>) -> Result<Expr<'_>> {
    key.split_key(1)?.reshape(&[2])
}

pub(super) fn repeat<'p>(node: &Node<'_, 'p>) -> Result<Value<'p>> {
    let (owner, start) = (node.builder().owner(), &node.operands[0]);
    let (mut state, key) = (start.leaves(), key_for_callees(node)?);
    let first = state.iter().map(|&x| small_constant(x)).collect::<Result<Vec<_>>>()?;
    let (body, next) = loop_body(node, first.clone(), key)?;

    let unknown = vec![None; state.len()];
    let test = Callee::new(&node.frame, owner.add_graph("condition"), (&state, &unknown), key)?;
    let (count, last) = count(first, &next, test.run(node.callee(1)?, start)?.array()?)?;
    owner.take_graph(test.frame.builder.id());

    let graph = body.frame.builder;
    let changed: Vec<_> =
        (0..state.len()).filter(|&i| next[i].id() != body.given[i].id()).collect();
    changed.iter().try_for_each(|&index| graph.add_output("", next[index], Some(index)))?;
    if let Some(key) = body.frame.key {
        graph.add_output("key", scrambled(key)?, Some(state.len()))?;
    }
    if count > 0 {
        let operands: Vec<_> = state.iter().copied().chain(key).collect();
        let results = node
            .builder()
            .apply(Loop { body: graph.id(), count, by_ref: Vec::new() }, &operands)?;
        for (index, result) in changed.into_iter().zip(results) {
            // A gradient's loop is bounded by the last value of its forward loop's counter.
            let known = last[index].clone().filter(|last| last.dtype().is_int());
            state[index] = known.map_or(result, |last| node.builder().constant(last));
        }
    }
    Ok(start.refilled(&mut state.into_iter()))
}

/// The body of a loop, and the next value of each part of its state.
///
/// It is first imported as if all `constants` stayed, and again without those that do not.
fn loop_body<'a, 'p>(
    node: &Node<'a, 'p>,
    mut constants: Vec<Option<Tensor>>,
    key: Option<Expr<'p>>,
) -> Result<(Callee<'a, 'p>, Vec<Expr<'p>>)> {
    let (owner, start) = (node.builder().owner(), &node.operands[0]);
    let graph = owner.add_graph(node.frame.origin.description().unwrap_or("loop"));
    loop {
        let body = Callee::new(&node.frame, graph, (&start.leaves(), &constants), key)?;
        let next = body.run(node.callee(0)?, start)?.leaves();
        ensure!(
            next.iter().map(|x| x.ty()).eq(body.given.iter().map(|x| x.ty())),
            "the body of a loop changes the types of its state"
        );
        let mut is_settled = true;
        for ((constant, given), next) in constants.iter_mut().zip(&body.given).zip(&next) {
            is_settled &= constant.take_if(|_| given.id() != next.id()).is_none();
        }
        if is_settled {
            return Ok((body, next));
        }
        owner.take_graph(graph.id());
    }
}

pub(super) fn conditional<'p>(node: &Node<'_, 'p>) -> Result<Value<'p>> {
    let (choice, arguments) = (node.operands[0].array()?, &node.operands[1..]);
    // The branch for true comes first.
    let index = if choice.dtype() == DType::Bool { choice.complement()? } else { choice };
    let index = index.cast(DType::I64)?;
    if let Known::Value(index) = node.builder().known(index)? {
        let last = arguments.len() - 1;
        let branch = usize::try_from(index.get(0).to_i64()).map_or(last, |index| index.min(last));
        return node.frame.run(node.callee(branch)?, &arguments[branch..=branch]);
    }
    let frame = Frame { key: key_for_callees(node)?, ..node.frame.clone() };
    branches(node, &frame, index, arguments)
}

/// Chooses among the last branches of `node`, which take `arguments`. The very last is the default.
fn branches<'p>(
    node: &Node<'_, 'p>,
    frame: &Frame<'_, 'p>,
    index: Expr<'p>,
    arguments: &[Value<'p>],
) -> Result<Value<'p>> {
    let number = node.operands.len() - 1 - arguments.len();
    if let [_] = arguments {
        return frame.run(node.callee(number)?, arguments);
    }
    let (owner, key) = (frame.builder.owner(), frame.key);
    let mut operands = vec![index];
    for leaf in arguments.iter().flat_map(Value::leaves) {
        if operands.iter().all(|known| known.id() != leaf.id()) {
            operands.push(leaf);
        }
    }
    let place = |x: &Expr, among: &[Expr]| among.iter().position(|known| known.id() == x.id());
    let constants = operands.iter().map(|&x| small_constant(x)).collect::<Result<Vec<_>>>()?;
    let branch = |name| {
        let callee = Callee::new(frame, owner.add_graph(name), (&operands, &constants), key)?;
        let inside = |argument: &Value<'p>| {
            let places = argument.leaves().into_iter().flat_map(|leaf| place(&leaf, &operands));
            argument.refilled(&mut places.map(|place| callee.given[place]))
        };
        let arguments: Vec<_> = arguments.iter().map(inside).collect();
        Result::Ok((callee, arguments))
    };
    let ((then, first), (otherwise, rest)) = (branch("then")?, branch("else")?);
    let structure = then.frame.run(node.callee(number)?, &first[..1])?;
    let alternatives = branches(node, &otherwise.frame, otherwise.given[0], &rest[1..])?.leaves();

    ensure!(
        structure.leaves().len() == alternatives.len(),
        "the branches' results differ in number"
    );

    let mut unchanged = Vec::new();
    for (a, b) in structure.leaves().into_iter().zip(alternatives) {
        let same = place(&a, &then.given).filter(|&at| otherwise.given[at].id() == b.id());
        if same.is_none() {
            then.frame.builder.output("", a)?;
            otherwise.frame.builder.output("", b)?;
        }
        unchanged.push(same.map(|at| operands[at]));
    }
    let op = If { then: then.frame.builder.id(), otherwise: otherwise.frame.builder.id() };
    let operands: Vec<_> =
        [index.equal(number as i64)?].into_iter().chain(operands).chain(key).collect();
    let mut results = frame.builder.apply(op, &operands)?.into_iter();
    Ok(structure
        .refilled(&mut unchanged.into_iter().filter_map(|same| same.or_else(|| results.next()))))
}
