//! Which values an IPU would never store.
//!
//! Its libraries run each op of the user's model as one call, in which a chain of elementwise nodes
//! is one expression. Ops are not fused with one another.

use tremula_ir::{DType, Graph, Node, Op};

/// Whether `op` only changes how the elements of its one operand are seen.
pub(crate) fn is_view(op: &Op) -> bool {
    use Op::{BitCast, Broadcast, Checkpoint, Reshape, Slice, StopGradient, Transpose};
    matches!(op, Reshape(_) | Transpose(_) | Broadcast(_) | Slice(_) | BitCast(_))
        || matches!(op, StopGradient(_) | Checkpoint(_))
}

/// For each value, whether those that read it compute it as they go.
pub(super) fn unstored_values(graph: &Graph) -> Vec<bool> {
    let mut is_unstored = vec![false; graph.value_count()];
    for node in graph.nodes() {
        if node.op.is_elementwise() {
            is_unstored[node.results[0].index()] = true;
        }
        for &operand in &node.operands {
            let is_absorbed = |producer| absorbs(node, producer) || widens(graph, producer);
            is_unstored[operand.index()] &=
                node.op.callees().is_empty() && graph.producer(operand).is_some_and(is_absorbed);
        }
    }
    graph.outputs.iter().for_each(|output| is_unstored[output.value.index()] = false);
    is_unstored
}

fn absorbs(reader: &Node, producer: &Node) -> bool {
    (reader.op.is_elementwise() || matches!(reader.op, Op::Reduce(_)))
        && reader.origin == producer.origin
}

/// Kernels widen narrow floats as they load them.
pub(crate) fn widens(graph: &Graph, node: &Node) -> bool {
    let Op::Cast(cast) = &node.op else { return false };
    let from = graph.ty(node.operands[0]).dtype;
    (from.is_narrow() || from.is_tiny()) && cast.to == DType::F32
}
