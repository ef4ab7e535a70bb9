//! Sequences and optional values, which exist only during import: lengths, positions and presence
//! are known.

use tremula_ir::{Error, Expr, Result, Tensor, ensure};

use super::slice::{chunk_sizes, split_into};
use super::util::{require_unrollable, select, stack};
use super::{Operator, Outputs, VARIADIC, general, op, outputs};
use crate::frame::Value;
use crate::node::{Node, required, resolve_axis};

pub(super) const OPERATORS: &[Operator] = &[
    general("SequenceEmpty", 11, 0, |_| sequence_of(&[])).with("dtype:type"),
    general("SequenceConstruct", 11, VARIADIC, |node| sequence_of(&node.inputs()?)),
    general("SequenceLength", 11, 1, |node| {
        outputs([Tensor::new(&[], &[items(node)?.len() as i64])?])
    }),
    op("SequenceAt", 11, 2, |node| {
        let items = items(node)?;
        Ok(items[position(node.known_scalar(1)?.to_i64(), items.len())?])
    }),
    general("SequenceInsert", 11, 3, insert),
    general("SequenceErase", 11, 2, erase),
    general("SplitToSequence", 11, 2, split).with("axis keepdims"),
    op("ConcatFromSequence", 11, 1, concat).with("axis new_axis"),
    general("SequenceMap", 17, VARIADIC, map).with("body"),
    general("Optional", 15, 1, |node| outputs([content(node)?])).with("type"),
    general("OptionalHasElement", 15, 1, |node| {
        outputs([Tensor::new(&[], &[!matches!(content(node)?, Value::Absent)])?])
    }),
    general("OptionalGetElement", 15, 1, |node| match node.value(0)? {
        Value::Absent => Err(Error::input("the optional value is empty")),
        content => outputs([content]),
    }),
];

fn content(node: Node<'_>) -> Result<Value> {
    if node.has_input(0) { node.value(0) } else { Ok(Value::Absent) }
}

fn sequence(items: &[Expr<'_>]) -> Result<Value> {
    require_unrollable(items.len(), "tensors in a sequence")?;
    if let Some(pair) = items.windows(2).find(|pair| pair[0].dtype() != pair[1].dtype()) {
        let (one, other) = (pair[0].dtype(), pair[1].dtype());
        return Err(Error::invalid(format!("a sequence cannot hold both {one} and {other}")));
    }
    Ok(Value::Sequence(items.iter().map(|item| item.id()).collect()))
}

fn sequence_of(items: &[Expr<'_>]) -> Result<Outputs> {
    outputs([sequence(items)?])
}

/// The tensors of the node's first input.
fn items(node: Node<'_>) -> Result<Vec<Expr<'_>>> {
    let Value::Sequence(items) = node.value(0)? else {
        return Err(Error::invalid("expected a sequence, found a tensor"));
    };
    Ok(items.iter().map(|&item| node.builder().expr(item)).collect())
}

fn position(index: i64, len: usize) -> Result<usize> {
    let missing = |_| Error::invalid(format!("a sequence of length {len} has no position {index}"));
    resolve_axis(index, len).map_err(missing)
}

fn insert(node: Node<'_>) -> Result<Outputs> {
    let mut items = items(node)?;
    let end = items.len() as i64;
    let index = if node.has_input(2) { node.known_scalar(2)?.to_i64() } else { end };
    items.insert(
        if index == end { items.len() } else { position(index, items.len())? },
        node.input(1)?,
    );
    sequence_of(&items)
}

fn erase(node: Node<'_>) -> Result<Outputs> {
    let mut items = items(node)?;
    let index = if node.has_input(1) { node.known_scalar(1)?.to_i64() } else { -1 };
    items.remove(position(index, items.len())?);
    sequence_of(&items)
}

fn split(node: Node<'_>) -> Result<Outputs> {
    let x = node.input(0)?;
    let axis = node.axis(0, x.rank())?;
    if node.has_input(1) && node.input_type(1)?.rank() > 0 {
        return sequence_of(&split_into(x, axis, &node.known_ints(1)?)?);
    }
    let part = if node.has_input(1) { node.known_scalar(1)?.to_i64() } else { 1 };
    ensure!(part > 0, "cannot split into parts of size {part}");
    let (whole, part) = (x.shape()[axis], part as usize);
    let count = whole.div_ceil(part);
    require_unrollable(count, "parts")?;
    if node.has_input(1) || node.int_or("keepdims", 1)? != 0 {
        return sequence_of(&split_into(x, axis, &chunk_sizes(whole, part, count))?);
    }
    sequence_of(&(0..count).map(|index| select(x, axis, index)).collect::<Result<Vec<_>>>()?)
}

fn concat(node: Node<'_>) -> Result<Expr<'_>> {
    let (items, axis) = (items(node)?, required(node.int("axis")?, "axis")?);
    ensure!(!items.is_empty(), "cannot concatenate an empty sequence");
    if node.flag("new_axis")? {
        return stack(&items, resolve_axis(axis, items[0].rank() + 1)?);
    }
    node.builder().concat(&items, resolve_axis(axis, items[0].rank())?)
}

/// Calls the body on each position of the sequences. A tensor is given whole to every call.
fn map(node: Node<'_>) -> Result<Outputs> {
    let (body, len) = (node.graph("body")?, items(node)?.len());
    let inputs =
        (0..node.step.inputs.len()).map(|at| node.value(at)).collect::<Result<Vec<_>>>()?;
    let mut columns = vec![Vec::new(); body.outputs.len()];
    for index in 0..len {
        let argument = |input: &Value| match input {
            Value::Sequence(items) if items.len() == len => Ok(Value::Tensor(items[index])),
            Value::Sequence(_) => Err(Error::invalid("the sequences differ in length")),
            tensor => Ok(tensor.clone()),
        };
        let results = node.frame.call(body, inputs.iter().map(argument).collect::<Result<_>>()?)?;
        for (column, result) in columns.iter_mut().zip(results) {
            column.push(result.to_tensor(node.builder())?);
        }
    }
    columns.iter().map(|column| sequence(column)).collect()
}
