//! Decides which nodes share a step.
//!
//! A product or a convolution takes the bias, residual and activation that follow it. Any other
//! elementwise node joins the group of its first reader, or else of a later node that it is
//! next to or shares an operand with, and is stored only if it has readers outside. Nothing is computed twice. A
//! group runs at the place of its last node.

use rustc_hash::{FxHashMap, FxHashSet};
use tremula_ir::{Binary, DType, Graph, Node, NodeId, Op, Program, Real, Unary, ValueId};
use tremula_kernels::Activation;

use crate::passes::pattern::{is_vector_along, is_view};

/// Enough for an optimizer's update, and few enough for a program's inputs to stay in the cache.
const MAX_GROUP_NODES: usize = 48;

/// Nodes that share a step, in order.
#[derive(Default)]
pub(super) struct Group {
    pub(super) nodes: Vec<NodeId>,
    /// What follows the first node, if that is a product or a convolution.
    pub(super) tail: Tail,
    /// The results of nodes other than the last that are read outside the group, in order.
    pub(super) side_results: Vec<ValueId>,
}

/// `activation(result · factor + bias + residual)`
#[derive(Default)]
pub(super) struct Tail {
    /// Like the bias. Only a product of bytes has one, after its conversion to float32.
    pub(super) factor: Option<ValueId>,
    /// A value of the result's shape that varies only along its columns or channels.
    pub(super) bias: Option<ValueId>,
    /// A value with as many elements as the result.
    pub(super) residual: Option<ValueId>,
    pub(super) activation: Option<Activation>,
}

/// The groups of a graph, by their last node. Every node is in exactly one.
///
/// `updates` has each output that goes over an input, with that input.
pub(super) fn groups(
    program: &Program,
    graph: &Graph,
    updates: FxHashSet<(ValueId, ValueId)>,
) -> Vec<Option<Group>> {
    let mut groups: Vec<Option<Group>> = graph.nodes().iter().map(|_| None).collect();
    let mut fuser = Fuser {
        program,
        graph,
        updates,
        only_reader: only_readers(graph),
        taken_by: vec![None; groups.len()],
    };
    // Backwards, so that of two products that are added, the later takes the addition.
    for (index, node) in graph.nodes().iter().enumerate().rev() {
        if matches!(node.op, Op::MatMul(_) | Op::Conv(_) | Op::ByteProduct(_)) {
            let group = fuser.follow(NodeId::new(index));
            let last = group.nodes[group.nodes.len() - 1];
            groups[last.index()] = Some(group);
        }
    }
    group_elementwise(graph, &fuser.taken_by, &mut groups);
    groups
}

/// For each value that is read exactly once, and by a node, that node.
fn only_readers(graph: &Graph) -> FxHashMap<ValueId, NodeId> {
    let uses = graph.use_counts();
    let reads = graph
        .nodes()
        .iter()
        .enumerate()
        .flat_map(|(index, node)| node.operands.iter().map(move |&x| (x, NodeId::new(index))));
    reads.filter(|(value, _)| uses[value.index()] == 1).collect()
}

struct Fuser<'a> {
    program: &'a Program,
    graph: &'a Graph,
    updates: FxHashSet<(ValueId, ValueId)>,
    only_reader: FxHashMap<ValueId, NodeId>,
    /// For each node in the tail of a product, or that is one, the last node of its group.
    taken_by: Vec<Option<usize>>,
}

impl Fuser<'_> {
    /// Takes a product or a convolution, and as much of what follows as its kernel can do.
    fn follow(&mut self, first: NodeId) -> Group {
        let mut group = Group { nodes: vec![first], ..Group::default() };
        let mut value = self.graph[first].results[0];
        while let Some(&next) = self.only_reader.get(&value) {
            if self.taken_by[next.index()].is_some()
                || self
                    .extend(&mut group.tail, &self.graph[first], value, &self.graph[next])
                    .is_none()
            {
                break;
            }
            group.nodes.push(next);
            value = self.graph[next].results[0];
        }
        let last = group.nodes.last().map(|node| node.index());
        group.nodes.iter().for_each(|node| self.taken_by[node.index()] = last);
        group
    }

    /// Adds `next`, which reads `value`, to the tail of `first`, if it fits there.
    fn extend(&self, tail: &mut Tail, first: &Node, value: ValueId, next: &Node) -> Option<()> {
        let other = next.operands.iter().copied().find(|&operand| operand != value);
        let (is_of_bytes, dtype) =
            (matches!(first.op, Op::ByteProduct(_)), self.graph.ty(value).dtype);
        match (&next.op, tail.activation) {
            (Op::Reshape(_), _) if !matches!(first.op, Op::Conv(_)) => {}
            (Op::Cast(cast), _) if is_of_bytes && cast.to == DType::F32 => {}
            _ if is_of_bytes && dtype != DType::F32 => return None,
            (Op::Binary(Binary::Mul), None) if is_of_bytes => {
                let is_first = tail.factor.or(tail.bias).or(tail.residual).is_none();
                let fits = is_first && self.is_bias(first, value, self.unbroadcast(other?));
                tail.factor = Some(other.filter(|_| fits)?);
            }
            (Op::Binary(Binary::Add), None) if tail.residual.is_none() => {
                let source = self.unbroadcast(other?);
                if tail.bias.is_none() && self.is_bias(first, value, source) {
                    tail.bias = other;
                } else if self.updates.contains(&(next.results[0], source)) {
                    // A product cannot overwrite its residual, so an accumulator would be copied.
                    return None;
                } else {
                    tail.residual = Some(other.filter(|&other| other == source)?);
                }
            }
            (Op::Binary(op @ (Binary::Max | Binary::Min)), None | Some(Activation::Clamp(..))) => {
                tail.activation = Some(clamped(tail.activation, *op, self.number(other?)?)?);
            }
            (
                Op::Unary(
                    function @ (Unary::Gelu
                    | Unary::GeluTanh
                    | Unary::Silu
                    | Unary::Sigmoid
                    | Unary::Tanh),
                ),
                None,
            ) => {
                tail.activation = Some(Activation::Function(*function));
            }
            _ => return None,
        }
        Some(())
    }

    fn is_bias(&self, first: &Node, value: ValueId, addend: ValueId) -> bool {
        let (result, reshaped) =
            (&self.graph.ty(first.results[0]).shape, &self.graph.ty(value).shape);
        let shape = &self.graph.ty(addend).shape;
        match first.op {
            Op::Conv(_) => is_vector_along(shape, 1),
            _ => reshaped.last() == result.last() && is_vector_along(shape, shape.len() - 1),
        }
    }

    fn unbroadcast(&self, value: ValueId) -> ValueId {
        let broadcast =
            self.graph.producer(value).filter(|node| matches!(node.op, Op::Broadcast(_)));
        broadcast.map_or(value, |node| node.operands[0])
    }

    /// The value of every element, if `value` is a constant with only one.
    fn number(&self, value: ValueId) -> Option<f64> {
        let source = |node: &&Node| {
            self.graph.producer(*node.operands.first().filter(|_| is_view(&node.op))?)
        };
        let Op::Constant(constant) =
            std::iter::successors(self.graph.producer(value), source).last()?.op
        else {
            return None;
        };
        Some(self.program[constant.id].uniform_value()?.to_f64())
    }
}

/// The clamp that does `op` with `bound` after `earlier`, if there is one.
fn clamped(earlier: Option<Activation>, op: Binary, bound: f64) -> Option<Activation> {
    let (low, high) = match earlier {
        Some(Activation::Clamp(low, high)) => (low.0, high.0),
        _ => (f64::NEG_INFINITY, f64::INFINITY),
    };
    let (low, high) =
        if op == Binary::Max { (low.max(bound), high.max(bound)) } else { (low, high.min(bound)) };
    (!bound.is_nan()).then_some(Activation::Clamp(Real(low), Real(high)))
}

/// The groups that read a value, each known by its last node.
#[derive(Clone, Copy)]
struct Readers {
    /// The one that runs first, or `usize::MAX`.
    first: usize,
    /// Whether there is another, or the value is an output.
    has_others: bool,
}

impl Readers {
    fn add(&mut self, group: usize) {
        self.has_others |= self.first != usize::MAX && self.first != group;
        self.first = self.first.min(group);
    }
}

fn group_elementwise(graph: &Graph, taken_by: &[Option<usize>], groups: &mut [Option<Group>]) {
    let mut readers = vec![Readers { first: usize::MAX, has_others: false }; graph.value_count()];
    graph.outputs.iter().for_each(|output| readers[output.value.index()].has_others = true);
    // The group of the next node that computes anything.
    let mut next = usize::MAX;
    let starts = starts(graph);
    for (index, node) in graph.nodes().iter().enumerate().rev() {
        let last = taken_by[index].unwrap_or_else(|| {
            let is_open = |last: usize| {
                taken_by.get(last) == Some(&None)
                    && groups[last]
                        .as_ref()
                        .is_some_and(|group| group.nodes.len() < MAX_GROUP_NODES)
            };
            // Tying unrelated nodes together would keep the scheduler from running either early.
            let neighbour =
                if starts.get(next) == Some(&starts[index]) { next } else { usize::MAX };
            let host = node
                .op
                .is_elementwise()
                .then(|| host_for(graph, node, (&readers, neighbour), is_open))
                .flatten();
            let (last, is_stored) = host.unwrap_or((index, false));
            let group = groups[last].get_or_insert_default();
            group.nodes.insert(0, NodeId::new(index));
            if is_stored {
                group.side_results.insert(0, node.results[0]);
            }
            last
        });
        node.operands.iter().for_each(|operand| readers[operand.index()].add(last));
        if !is_view(&node.op) && !matches!(node.op, Op::Constant(_)) {
            next = last;
        }
    }
}

/// For each node, the last computation other than elementwise ones that it has to wait for.
fn starts(graph: &Graph) -> Vec<Option<usize>> {
    let mut starts = Vec::with_capacity(graph.nodes().len());
    for (index, node) in graph.nodes().iter().enumerate() {
        let producers = node.operands.iter().filter_map(|&operand| graph.producer_id(operand));
        let is_light = node.op.is_elementwise() || is_view(&node.op) || node.operands.is_empty();
        let inherited = producers.filter_map(|producer| starts[producer.index()]).max();
        starts.push(if is_light { inherited } else { Some(index) });
    }
    starts
}

/// The later group that an elementwise node can join, and whether its result must then be stored.
fn host_for(
    graph: &Graph,
    node: &Node,
    (readers, next): (&[Readers], usize),
    is_open: impl Fn(usize) -> bool,
) -> Option<(usize, bool)> {
    let Readers { first, has_others } = readers[node.results[0].index()];
    let op_of = |last: usize| is_open(last).then(|| &graph.nodes()[last].op);
    match op_of(first) {
        Some(op) if op.is_elementwise() => return Some((first, has_others)),
        Some(Op::Reduce(_)) if !has_others => return Some((first, false)),
        _ => {}
    }
    // One that shares a broadcast gains nothing.
    let is_whole = |value: &&ValueId| {
        !graph.producer(**value).is_some_and(|node| matches!(node.op, Op::Broadcast(_)))
    };
    let siblings =
        node.operands.iter().filter(is_whole).map(|operand| readers[operand.index()].first);
    let shape = |node: &Node| &graph.ty(node.results[0]).shape;
    let fits = |&last: &usize| {
        last < first
            && op_of(last).is_some_and(Op::is_elementwise)
            && shape(&graph.nodes()[last]) == shape(node)
    };
    let nearest = siblings.chain([next]).filter(fits).min();
    nearest.map(|last| (last, true))
}
