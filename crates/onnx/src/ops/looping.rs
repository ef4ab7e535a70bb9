//! Iterating a function, either unrolled or as a loop of the IR.

use tremula_ir::ops::{Loop, Scatter};
use tremula_ir::{Builder, DType, Expr, Result, ensure};

use crate::Mode;
use crate::node::Node;

/// Up to this many iterations are unrolled, which lets steps fuse and constants fold.
const SHORT: usize = 64;

/// Whether `count` iterations are better kept as a loop.
///
/// The gradient of a loop adds up a whole sequence in each iteration, so training unrolls.
pub(super) fn is_long(node: Node<'_>, count: usize) -> bool {
    count > SHORT
        && !node.frame.is_eager()
        && !matches!(node.frame.state.mode, Mode::Training { .. })
}

/// What one iteration of a loop is given, as values of the loop's own graph.
pub(super) struct Iteration<'p> {
    pub graph: Builder<'p>,
    /// Its int64 number.
    pub index: Expr<'p>,
    pub carried: Vec<Expr<'p>>,
    pub fixed: Vec<Expr<'p>>,
}

/// Runs `body` `count` times. It returns the next carried values, and then any to collect.
///
/// The results are the last carried values, and then each collection along a new first axis.
pub(super) fn rolled<'p>(
    outer: Builder<'p>,
    count: usize,
    (carried, fixed): (&[Expr<'p>], &[Expr<'p>]),
    body: impl FnOnce(Iteration<'p>) -> Result<Vec<Expr<'p>>>,
) -> Result<Vec<Expr<'p>>> {
    let graph = outer.owner().add_graph("loop");
    let mut operands = [carried, &[outer.scalar(DType::I64, 0)?], fixed].concat();
    let inputs = operands.iter().map(|x| graph.input("", x.ty())).collect::<Result<Vec<_>>>()?;
    let (state, index) = (carried.len(), inputs[carried.len()]);
    let (carried, fixed) = (inputs[..state].to_vec(), inputs[state + 1..].to_vec());
    let results = body(Iteration { graph, index, carried, fixed })?;
    ensure!(state <= results.len(), "the body has too few outputs for {state} carried values");
    for (position, &result) in results.iter().enumerate() {
        if position < state {
            graph.add_output("", result, Some(position))?;
            continue;
        }
        let ty = result.ty().with_shape(&[&[count], &result.shape()[..]].concat());
        let put = Scatter { axis: 0, combine: None };
        let rows = graph.input("", ty.clone())?.scatter(put, index, result)?;
        graph.add_output("", rows, Some(operands.len()))?;
        operands.push(outer.full(&ty, 0)?);
    }
    graph.add_output("", (index + 1)?, Some(state))?;
    let repeat = Loop { body: graph.id(), count, by_ref: Vec::new() };
    Ok(outer.apply(repeat, &operands)?[..results.len()].to_vec())
}
