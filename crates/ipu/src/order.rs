//! The order in which a graph's nodes would run.
//!
//! It is the order in which they were built, which follows the layers, except that the gradient of
//! each weight is computed, and accumulated or applied, as soon as it can be.

use tremula_ir::{Graph, Node, Op, Phase};

use crate::product::Shape;
use crate::trace::is_view;

pub(crate) fn scheduled(graph: &Graph) -> Vec<&Node> {
    let (nodes, can_move) = (graph.nodes(), movable(graph));
    // A node's turn is the index of the node that it runs with.
    let (mut turns, mut follows_gradient) = (Vec::new(), Vec::new());
    for (index, node) in nodes.iter().enumerate() {
        let is_gradient = node.origin.tags().phase == Phase::Backward && !can_move[index];
        follows_gradient.push(is_gradient || producers(graph, node).any(|x| follows_gradient[x]));
        let ready = producers(graph, node).map(|x| turns[x]).max().unwrap_or(0);
        turns.push(if can_move[index] { ready } else { index });
    }
    // What needs no gradient waits until it is needed, or it would be alive all along.
    let mut needed = vec![usize::MAX; nodes.len()];
    for (index, node) in nodes.iter().enumerate().rev() {
        if can_move[index] && !follows_gradient[index] {
            turns[index] = needed[index].min(index);
        }
        producers(graph, node).for_each(|x| needed[x] = needed[x].min(turns[index]));
    }
    let mut order: Vec<usize> = (0..nodes.len()).collect();
    order.sort_by_key(|&index| turns[index]);
    order.into_iter().map(|index| &nodes[index]).collect()
}

/// For each node, whether its place is free: it is in neither the forward pass nor the chain of
/// gradients that goes back through the layers.
fn movable(graph: &Graph) -> Vec<bool> {
    let nodes = graph.nodes();
    let (mut movable, mut leads_to_layer) = (vec![false; nodes.len()], vec![false; nodes.len()]);
    for (index, node) in nodes.iter().enumerate().rev() {
        let (tags, op) = (node.origin.tags(), &node.op);
        movable[index] = match tags.phase {
            _ if matches!(op, Op::Constant(_)) => true,
            Phase::Update => op.is_pure() || matches!(op, Op::Collective(_)),
            Phase::Backward => {
                op.is_pure() && (tags.recompute || is_view(op) || !leads_to_layer[index])
            }
            Phase::Forward | Phase::Other => false,
        };
        let is_layer = Shape::of(graph, node).is_some() || !op.callees().is_empty();
        if leads_to_layer[index] || (is_layer && tags.phase == Phase::Backward) {
            producers(graph, node).for_each(|x| leads_to_layer[x] = true);
        }
    }
    movable
}

/// The indices of the nodes that make the operands of `node`.
fn producers<'g>(graph: &'g Graph, node: &'g Node) -> impl Iterator<Item = usize> + 'g {
    node.operands.iter().filter_map(|&x| Some(graph.producer_id(x)?.index()))
}
