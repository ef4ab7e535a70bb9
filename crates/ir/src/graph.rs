//! Programs and graphs, as plain data behind typed indices.

use std::ops::Index;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Literal, Op, Origin, Tags, Type};

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident),*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(u32);

        impl $name {
            /// The id of the item at `index`.
            pub const fn new(index: usize) -> Self {
                Self(index as u32)
            }

            /// The position of the item, for use with side tables.
            pub const fn index(self) -> usize {
                self.0 as usize
            }
        }
    )*};
}

ids! {
    /// A value of one graph.
    ValueId,
    /// A node of one graph.
    NodeId,
    /// A graph of a program.
    GraphId,
    /// A constant of a program.
    ConstantId,
    /// A stream of a program.
    StreamId,
    /// A remote buffer of a program.
    RemoteId
}

impl GraphId {
    /// The graph that a run executes.
    pub const MAIN: Self = Self(0);
}

/// The operands or the results of a node.
pub type Values = SmallVec<[ValueId; 4]>;

/// A main graph, the graphs that it calls, and what they share.
#[derive(Clone, Debug, Hash)]
pub struct Program {
    /// The graphs, the main one first. No graph reaches itself through calls.
    pub graphs: Vec<Graph>,
    /// What [`Constant`](crate::ops::Constant) nodes refer to.
    pub constants: Vec<Literal>,
    /// What [`Load`](crate::ops::Load) and [`Store`](crate::ops::Store) nodes refer to.
    pub streams: Vec<Stream>,
    /// What [`RemoteLoad`](crate::ops::RemoteLoad) and its sibling refer to.
    pub remote_buffers: Vec<RemoteBuffer>,
    /// How many copies of the program run together, in all processes.
    pub replicas: usize,
}

/// Tensors of one type that each replica keeps outside the arena, from one run to the next.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RemoteBuffer {
    /// The name that errors and reports use.
    pub name: String,
    /// The type of one entry.
    pub ty: Type,
    /// How many entries there are. They start as zeros.
    pub entries: usize,
}

/// A sequence of tensors of one type that the host supplies or receives during a run.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stream {
    /// The name that errors and reports use.
    pub name: String,
    /// The type of one transfer.
    pub ty: Type,
    /// Whether the program stores to the stream, rather than loads from it.
    pub to_host: bool,
}

/// Nodes in the order in which they take effect. Each is defined before it is used.
#[derive(Clone, Debug, Default, Hash)]
pub struct Graph {
    /// The name that errors and reports use.
    pub name: String,
    /// What the graph is given.
    pub inputs: Vec<Input>,
    /// What the graph returns.
    pub outputs: Vec<Output>,
    pub(crate) nodes: Vec<Node>,
    pub(crate) values: Vec<(Type, Option<NodeId>)>,
}

/// An input of a graph.
#[derive(Clone, Debug, Hash)]
pub struct Input {
    /// The name that errors and reports use.
    pub name: String,
    /// The value that stands for it.
    pub value: ValueId,
    /// Whether it is a variable: an input of the main graph that keeps its contents between runs.
    pub variable: bool,
}

/// An output of a graph.
#[derive(Clone, Debug, Hash)]
pub struct Output {
    /// The name that errors and reports use.
    pub name: String,
    /// What is returned.
    pub value: ValueId,
    /// The input that this is the next value of, and whose memory it should take over.
    ///
    /// In the main graph that input is a variable, and the output is not returned to the host.
    pub updates: Option<usize>,
}

/// One use of an op.
#[derive(Clone, Debug, Hash)]
pub struct Node {
    /// What it does.
    pub op: Op,
    /// What it reads.
    pub operands: Values,
    /// What it defines.
    pub results: Values,
    /// Where in the user's model it came from.
    pub origin: Origin,
}

impl Program {
    /// The graph that a run executes.
    pub fn main(&self) -> &Graph {
        &self[GraphId::MAIN]
    }

    /// The graphs that `root` reaches, each after those that it calls, and then `root`.
    pub fn callees_first(&self, root: GraphId) -> Vec<GraphId> {
        if self.graphs.len() == 1 {
            return vec![root];
        }
        let mut order = Vec::new();
        let mut seen = vec![false; self.graphs.len()];
        let mut pending = vec![(root, false)];
        while let Some((graph, expanded)) = pending.pop() {
            if expanded {
                order.push(graph);
            } else if !std::mem::replace(&mut seen[graph.index()], true) {
                pending.push((graph, true));
                let callees = self[graph].nodes.iter().flat_map(|node| node.op.callees());
                pending.extend(callees.map(|callee| (callee, false)));
            }
        }
        order
    }
}

impl Graph {
    /// The nodes, in order.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The number of values, which is the length of a side table for them.
    pub fn value_count(&self) -> usize {
        self.values.len()
    }

    /// The type of `value`.
    pub fn ty(&self, value: ValueId) -> &Type {
        &self.values[value.index()].0
    }

    /// The node that defines `value`, unless it is an input.
    pub fn producer_id(&self, value: ValueId) -> Option<NodeId> {
        self.values[value.index()].1
    }

    /// The node that defines `value`, unless it is an input.
    pub fn producer(&self, value: ValueId) -> Option<&Node> {
        self.producer_id(value).map(|node| &self[node])
    }

    /// How often each value is read, by nodes and as an output.
    pub fn use_counts(&self) -> Vec<u32> {
        let mut counts = vec![0; self.values.len()];
        let operands = self.nodes.iter().flat_map(|node| &node.operands);
        for value in operands.chain(self.outputs.iter().map(|output| &output.value)) {
            counts[value.index()] += 1;
        }
        counts
    }

    /// Keeps the nodes listed in `order`, in that order. Values keep their ids.
    pub fn reorder(&mut self, order: impl IntoIterator<Item = NodeId>) {
        let mut old: Vec<_> = std::mem::take(&mut self.nodes).into_iter().map(Some).collect();
        self.nodes.reserve(old.len());
        self.nodes.extend(order.into_iter().filter_map(|node| old[node.index()].take()));
        self.find_producers();
    }

    /// Keeps the nodes whose flags are set. Values keep their ids.
    pub fn retain(&mut self, is_kept: &[bool]) {
        let mut flags = is_kept.iter();
        self.nodes.retain(|_| flags.next() == Some(&true));
        self.find_producers();
    }

    fn find_producers(&mut self) {
        self.values.iter_mut().for_each(|(_, producer)| *producer = None);
        for (index, node) in self.nodes.iter().enumerate() {
            for result in &node.results {
                self.values[result.index()].1 = Some(NodeId::new(index));
            }
        }
    }

    /// Changes the tags of a node.
    pub fn set_tags(&mut self, node: NodeId, tags: Tags) {
        let origin = &mut self.nodes[node.index()].origin;
        *origin = std::mem::take(origin).tagged(tags);
    }

    pub(crate) fn add_value(&mut self, ty: Type, producer: Option<NodeId>) -> ValueId {
        self.values.push((ty, producer));
        ValueId::new(self.values.len() - 1)
    }
}

macro_rules! index {
    ($($owner:ident[$id:ident] = $field:ident: $item:ident),*) => {$(
        impl Index<$id> for $owner {
            type Output = $item;

            fn index(&self, id: $id) -> &$item {
                &self.$field[id.index()]
            }
        }
    )*};
}

index! {
    Graph[NodeId] = nodes: Node,
    Program[GraphId] = graphs: Graph,
    Program[ConstantId] = constants: Literal,
    Program[StreamId] = streams: Stream,
    Program[RemoteId] = remote_buffers: RemoteBuffer
}
