//! How often a `while` runs, found by following its counters before the program does.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use tremula_ir::{
    Builder, Expr, Known, Node, Op, Program, Result, Tensor, ValueId, ensure, interrupt,
};

use super::unsupported;

/// Following this many iterations takes some seconds.
const MAX_ITERATIONS: usize = 1 << 22;

/// Counters and bounds are no larger than this.
const MAX_ELEMENTS: usize = 16;

/// The value of `x`, if it is small and follows from constants.
pub(super) fn small_constant(x: Expr) -> Result<Option<Tensor>> {
    if x.count() > MAX_ELEMENTS || x.dtype().is_narrow() {
        return Ok(None);
    }
    Ok(match x.builder().known(x)? {
        Known::Value(tensor) => Some(tensor),
        Known::GivenInputs(_) | Known::AtRunTime => None,
    })
}

/// Whether `x` follows from constants and those inputs of its graph that `state` has.
fn follows(x: Expr, state: &[Option<Tensor>]) -> Result<bool> {
    Ok(match x.builder().known(x)? {
        Known::Value(_) => true,
        Known::GivenInputs(inputs) => inputs.iter().all(|&i| matches!(state.get(i), Some(Some(_)))),
        Known::AtRunTime => false,
    })
}

/// The number of iterations, and the last value of each part of the state that could be followed.
///
/// `state` has the first values that are known. The graph of `next` and that of `goes_on` both
/// take the state as their first inputs.
pub(super) fn count(
    mut state: Vec<Option<Tensor>>,
    next: &[Expr],
    goes_on: Expr,
) -> Result<(usize, Vec<Option<Tensor>>)> {
    ensure!(goes_on.rank() == 0, "the condition of a loop is {}", goes_on.ty());
    // Dropping one counter can strand another.
    while let Some(lost) = first_lost(&state, next)? {
        state[lost] = None;
    }
    if !follows(goes_on, &state)? {
        return unsupported("a loop whose number of iterations depends on data");
    }
    let counters: Vec<usize> = (0..state.len()).filter(|&index| state[index].is_some()).collect();
    let advance = Formula::new(counters.iter().map(|&index| next[index]).collect());
    let test = Formula::new(vec![goes_on]);
    let program = goes_on.builder().owner().program();
    for count in 0..=MAX_ITERATIONS {
        if !test.evaluate(&program, &state)?[0].get(0).is_true() {
            return Ok((count, state));
        }
        interrupt::check()?;
        let mut has_changed = false;
        for (&index, value) in counters.iter().zip(advance.evaluate(&program, &state)?) {
            has_changed |= state[index].replace(value) != state[index];
        }
        ensure!(has_changed, "a loop never ends");
    }
    unsupported(format_args!("a loop of more than {MAX_ITERATIONS} iterations"))
}

fn first_lost(state: &[Option<Tensor>], next: &[Expr]) -> Result<Option<usize>> {
    for index in (0..state.len()).filter(|&index| state[index].is_some()) {
        if !follows(next[index], state)? {
            return Ok(Some(index));
        }
    }
    Ok(None)
}

/// Some values of one graph, with the nodes that lead to them.
#[derive(Default)]
struct Formula {
    inputs: Vec<ValueId>,
    nodes: Vec<Node>,
    results: Vec<ValueId>,
}

impl Formula {
    fn new(results: Vec<Expr>) -> Self {
        let Some(graph) = results.first().map(|x| x.builder()).map(Builder::graph) else {
            return Self::default();
        };
        let results: Vec<ValueId> = results.iter().map(|x| x.id()).collect();
        let (mut needed, mut pending) = (BTreeSet::new(), results.clone());
        while let Some(value) = pending.pop() {
            if let Some(node) = graph.producer_id(value).filter(|&node| needed.insert(node)) {
                pending.extend(&graph[node].operands);
            }
        }
        Self {
            inputs: graph.inputs.iter().map(|input| input.value).collect(),
            nodes: needed.into_iter().map(|node| graph[node].clone()).collect(),
            results,
        }
    }

    fn evaluate(&self, program: &Program, inputs: &[Option<Tensor>]) -> Result<Vec<Tensor>> {
        let given = self.inputs.iter().zip(inputs).filter_map(|(&id, x)| Some((id, x.clone()?)));
        let mut values: FxHashMap<ValueId, Tensor> = given.collect();
        for node in &self.nodes {
            let results = match &node.op {
                Op::Constant(constant) => vec![program[constant.id].evaluate()?],
                op => op.evaluate(
                    &node.operands.iter().map(|x| values[x].clone()).collect::<Vec<_>>(),
                )?,
            };
            values.extend(node.results.iter().copied().zip(results));
        }
        Ok(self.results.iter().map(|result| values[result].clone()).collect())
    }
}
