//! Removes nodes that lead to no output and have no effect.

use tremula_ir::{Graph, GraphId, Op, Program};

/// Which of the graphs that are called have effects, such as transfers, themselves or by calls.
pub(super) struct Effects(Vec<bool>);

impl Effects {
    pub(super) fn of(program: &Program) -> Self {
        if program.graphs.len() == 1 {
            return Self(vec![false]);
        }
        // A call of such a graph must keep its place among the copies of code.
        let mut effects = Self(program.loaded_on_demand());
        for id in program.callees_first(GraphId::MAIN) {
            effects.0[id.index()] |=
                program[id].nodes().iter().any(|node| effects.include(&node.op));
        }
        effects
    }

    pub(super) fn include(&self, op: &Op) -> bool {
        matches!(op, Op::Load(_) | Op::Store(_) | Op::RoundingKey(_) | Op::Trap(_))
            || matches!(op, Op::RemoteStore(_) | Op::CodeCopy(_))
            || op.callees().iter().any(|graph| self.0[graph.index()])
    }
}

/// The program must be free of mutation.
pub(super) fn remove(program: &mut Program) {
    let effects = Effects::of(program);
    for id in program.callees_first(GraphId::MAIN) {
        let graph = &mut program.graphs[id.index()];
        let is_live = live_nodes(graph, &effects);
        if is_live.contains(&false) {
            graph.retain(&is_live);
        }
    }
}

/// For each node, whether it is needed.
fn live_nodes(graph: &Graph, effects: &Effects) -> Vec<bool> {
    let mut is_needed = vec![false; graph.value_count()];
    graph.outputs.iter().for_each(|output| is_needed[output.value.index()] = true);
    let mut is_live = vec![false; graph.nodes().len()];
    for (index, node) in graph.nodes().iter().enumerate().rev() {
        if node.results.iter().any(|result| is_needed[result.index()]) || effects.include(&node.op)
        {
            node.operands.iter().for_each(|operand| is_needed[operand.index()] = true);
            is_live[index] = true;
        }
    }
    is_live
}
