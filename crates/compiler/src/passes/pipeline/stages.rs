//! Gives every node of a forward and a backward pass its stage.

use tremula_ir::{Graph, Node, NodeId, Op, Phase, Tags, ValueId};

use super::Pipelining;
use crate::passes::pattern::is_view;

/// An element that goes through memory takes about as long as this many multiply-adds in a product.
const WORK_PER_ELEMENT: usize = 24;

/// A cut may miss the balance by this part of the whole work, if fewer bytes then cross it.
const SLACK: usize = 64;

type Stages = Vec<Option<u16>>;

pub(in crate::passes) fn assign_stages(graph: &mut Graph, pipelining: Pipelining) {
    let tags: Vec<Tags> = graph.nodes().iter().map(|node| node.origin.tags()).collect();
    let is_forward: Vec<bool> = tags.iter().map(|tags| tags.phase == Phase::Forward).collect();
    let mut stages: Stages = match pipelining {
        _ if !is_forward.contains(&true) => return,
        Pipelining::Off => return,
        Pipelining::Given => tags.iter().map(|tags| tags.stage).collect(),
        Pipelining::Automatic(count) => balanced(graph, &is_forward, count),
    };
    let varies = varying_nodes(graph);
    let homes = complete_forward(graph, &is_forward, &varies, &mut stages);
    complete_backward(graph, &homes, &varies, &mut stages);
    for (index, (tags, stage)) in tags.into_iter().zip(stages).enumerate() {
        graph.set_tags(NodeId::new(index), Tags { stage, ..tags });
    }
}

/// The multiply-adds of a product, a convolution or attention.
pub(super) fn work(graph: &Graph, node: &Node) -> Option<usize> {
    let shape = |operand: usize| &graph.ty(node.operands[operand]).shape;
    let results = graph.ty(*node.results.first()?).count();
    let terms = match node.op {
        Op::MatMul(_) | Op::HalfProduct(_) | Op::ByteProduct(_) => *shape(0).last()?,
        Op::Conv(_) => shape(1)[1..].iter().product(),
        Op::Attention(_) => 2 * shape(1)[shape(1).len() - 2],
        _ => return None,
    };
    Some(results.saturating_mul(terms))
}

/// For each node, whether it depends on an input or an effect. The others belong to no stage.
fn varying_nodes(graph: &Graph) -> Vec<bool> {
    let mut varies: Vec<bool> = Vec::new();
    for node in graph.nodes() {
        let mut producers = node.operands.iter().map(|&x| graph.producer_id(x));
        let is_source = !node.op.is_pure() && !matches!(node.op, Op::Constant(_));
        varies.push(is_source || producers.any(|x| x.is_none_or(|x| varies[x.index()])));
    }
    varies
}

/// Cuts the forward nodes, in their order, into at most `count` runs of about equal work.
fn balanced(graph: &Graph, is_forward: &[bool], count: usize) -> Stages {
    let cost = |node: &Node| {
        let moved = node.results.iter().map(|&x| graph.ty(x).count()).sum::<usize>();
        let is_free = is_view(&node.op) || node.operands.is_empty();
        work(graph, node).unwrap_or(if is_free { 0 } else { moved * WORK_PER_ELEMENT })
    };
    // A cut comes before a product, so that it parts none from its epilogue.
    let (mut candidates, mut total, crossing) =
        (Vec::<(usize, usize)>::new(), 0_usize, crossing_bytes(graph, is_forward));
    for (index, node) in graph.nodes().iter().enumerate().filter(|(index, _)| is_forward[*index]) {
        if total > 0 && work(graph, node).is_some() {
            candidates.push((index, total));
        }
        total += cost(node);
    }
    let count = count.clamp(1, usize::from(u16::MAX)).min(candidates.len() + 1);
    let (mut cuts, mut from) = (Vec::new(), 0_usize);
    for stage in 1..count {
        let open = from..candidates.len() - (count - 1 - stage);
        let miss = |candidate: &usize| candidates[*candidate].1.abs_diff(total / count * stage);
        let least = open.clone().map(|x: usize| miss(&x)).min().unwrap_or(0);
        let near = open.filter(|x| miss(x) <= least + total / SLACK);
        let best = near.min_by_key(|x| (crossing[candidates[*x].0], miss(x))).unwrap_or(from);
        cuts.push(candidates[best].0);
        from = best + 1;
    }
    let stage =
        |index: usize| is_forward[index].then(|| cuts.partition_point(|&cut| cut <= index) as u16);
    sink_conversions(graph, (0..is_forward.len()).map(stage).collect())
}

/// Moves casts and views to the stage that first reads them, so that what they are of crosses.
fn sink_conversions(graph: &Graph, mut stages: Stages) -> Stages {
    let mut first_read: Stages = vec![None; graph.value_count()];
    for (node, stage) in graph.nodes().iter().zip(&mut stages).rev() {
        let Some(stage) = stage else { continue };
        let widens = matches!(node.op, Op::Cast(_))
            && graph.ty(node.operands[0]).bytes() <= graph.ty(node.results[0]).bytes();
        if widens || is_view(&node.op) {
            *stage = first_read[node.results[0].index()].unwrap_or(*stage);
        }
        for operand in &node.operands {
            let first = &mut first_read[operand.index()];
            *first = Some(first.map_or(*stage, |first| first.min(*stage)));
        }
    }
    stages
}

/// For each node, the bytes that earlier forward nodes hand to it and to later ones.
fn crossing_bytes(graph: &Graph, is_forward: &[bool]) -> Vec<usize> {
    let forward = || graph.nodes().iter().enumerate().filter(|(index, _)| is_forward[*index]);
    let mut last_read = vec![0; graph.value_count()];
    forward().for_each(|(index, x)| x.operands.iter().for_each(|x| last_read[x.index()] = index));
    let (mut crossing, mut freed, mut live) =
        (vec![0; is_forward.len()], vec![0; is_forward.len()], 0);
    for (index, node) in forward() {
        crossing[index] = live;
        for result in node.results.iter().filter(|x| last_read[x.index()] > index) {
            live += graph.ty(*result).bytes();
            freed[last_read[result.index()]] += graph.ty(*result).bytes();
        }
        live -= freed[index];
    }
    crossing
}

/// Puts no forward node before its operands. Gives each value's *home*: the last stage in which the
/// forward pass reads or computes it.
fn complete_forward(
    graph: &Graph,
    is_forward: &[bool],
    varies: &[bool],
    stages: &mut Stages,
) -> Stages {
    let mut homes = vec![None; graph.value_count()];
    let forward = graph.nodes().iter().enumerate().filter(|(index, _)| is_forward[*index]);
    for (index, node) in forward {
        let producers = node.operands.iter().filter_map(|&x| graph.producer_id(x));
        let after = producers.filter(|x| is_forward[x.index()]).map(|x| stages[x.index()]).max();
        stages[index] = varies[index].then(|| stages[index].max(after.flatten()).unwrap_or(0));
        let values = node.operands.iter().chain(&node.results);
        let values = values.filter(|&&x| graph.producer_id(x).is_none_or(|x| varies[x.index()]));
        values.for_each(|x| homes[x.index()] = homes[x.index()].max(stages[index]));
    }
    homes
}

/// A backward node without a stage gets the earliest of those that its operands are at home in.
/// So a gradient stays in a stage until it meets a value of an earlier one.
fn complete_backward(graph: &Graph, homes: &Stages, varies: &[bool], stages: &mut Stages) {
    let is_backward = |node: &Node| node.origin.tags().phase == Phase::Backward;
    for (index, node) in graph.nodes().iter().enumerate().filter(|(_, node)| is_backward(node)) {
        let home = |&value: &ValueId| match graph.producer_id(value) {
            Some(producer) if is_backward(&graph[producer]) => stages[producer.index()],
            _ => homes[value.index()],
        };
        let found = stages[index].or_else(|| node.operands.iter().filter_map(home).min());
        stages[index] = found.filter(|_| varies[index]);
    }
}
