//! The order in which a graph's nodes would run.
//!
//! It is the order in which they were built, which follows the layers, except that each gradient is
//! accumulated or applied as soon as it exists.

use tremula_ir::{Graph, Node, Op, Phase};

pub(crate) fn scheduled(graph: &Graph) -> Vec<&Node> {
    let nodes = graph.nodes();
    let producers = |index: usize| {
        nodes[index].operands.iter().filter_map(|&x| Some(graph.producer_id(x)?.index()))
    };
    // A node's turn is the index of the node that it runs with.
    let (mut turns, mut follows_gradient) = (Vec::new(), Vec::new());
    for (index, node) in nodes.iter().enumerate() {
        let is_backward = node.origin.tags().phase == Phase::Backward;
        follows_gradient.push(is_backward || producers(index).any(|x| follows_gradient[x]));
        let ready = producers(index).map(|x| turns[x]).max().unwrap_or(0);
        turns.push(if can_move(node) { ready } else { index });
    }
    // The rest of an update waits until it is needed, or it would be alive all along.
    let mut needed = vec![usize::MAX; nodes.len()];
    for (index, node) in nodes.iter().enumerate().rev() {
        if can_move(node) && !follows_gradient[index] {
            turns[index] = needed[index].min(index);
        }
        producers(index).for_each(|x| needed[x] = needed[x].min(turns[index]));
    }
    let mut order: Vec<usize> = (0..nodes.len()).collect();
    order.sort_by_key(|&index| turns[index]);
    order.into_iter().map(|index| &nodes[index]).collect()
}

fn can_move(node: &Node) -> bool {
    let is_free = node.op.is_pure() || matches!(node.op, Op::Collective(_));
    matches!(node.op, Op::Constant(_)) || (is_free && node.origin.tags().phase == Phase::Update)
}
