//! ONNX graphs with their names resolved, their functions inlined and their nodes in order.

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use tremula_ir::{Error, Literal, Origin, Result};

use crate::notes::Marks;
use crate::{Declaration, Operator};

/// Stands for one named value. Slots are numbered through the whole model, outer scopes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Slot(pub usize);

/// The inputs or the outputs of a node, with `None` for those that it leaves out.
pub(crate) type Slots = SmallVec<[Option<Slot>; 2]>;

/// The main graph or a subgraph.
pub(crate) struct Body {
    /// Each comes after those whose outputs it reads.
    pub steps: Vec<Step>,
    pub inputs: Vec<Slot>,
    pub outputs: Vec<Slot>,
    /// The values of enclosing graphs that it reads, in increasing order.
    pub captures: Vec<Slot>,
    /// What a subgraph says of its outputs, which matters only if it is never run.
    pub declared_outputs: Vec<Declaration>,
}

/// One node.
pub(crate) struct Step {
    pub operator: &'static Operator,
    /// The version of the operator's domain that is in force.
    pub opset: i64,
    pub inputs: Slots,
    pub outputs: Slots,
    pub attributes: Vec<(&'static str, Attribute)>,
    pub origin: Origin,
    pub marks: Marks,
}

pub(crate) enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Tensor(Literal),
    Graph(Body),
}

impl Step {
    /// What the node reads, itself or in its subgraphs.
    pub fn reads(&self) -> impl Iterator<Item = Slot> {
        let captures = self.attributes.iter().flat_map(|(_, attribute)| match attribute {
            Attribute::Graph(body) => &body.captures[..],
            _ => &[],
        });
        self.inputs.iter().flatten().chain(captures).copied()
    }

    /// Whether it matters even if nothing reads its outputs.
    pub fn has_effect(&self) -> bool {
        self.operator.name() == "Abort"
            || self.bodies().any(|body| body.steps.iter().any(Self::has_effect))
    }

    /// Whether it may need a random key.
    pub fn is_random(&self) -> bool {
        const RANDOM: &str = "Bernoulli Dropout Multinomial RandomNormal RandomNormalLike \
            RandomUniform RandomUniformLike ShapedDropout";
        self.is(RANDOM) || self.bodies().any(Body::is_random)
    }

    pub fn writes(&self) -> impl Iterator<Item = Slot> {
        self.outputs.iter().flatten().copied()
    }
}

impl Body {
    /// The graph of `steps`, in any order, whose own slots start at `first`.
    pub fn new(
        steps: Vec<Step>,
        inputs: Vec<Slot>,
        outputs: Vec<Slot>,
        first: Slot,
    ) -> Result<Self> {
        let reads = steps.iter().flat_map(Step::reads).chain(outputs.iter().copied());
        let mut captures: Vec<Slot> = reads.filter(|&slot| slot < first).collect();
        captures.sort_unstable();
        captures.dedup();
        let order = topological_order(&steps)?;
        let mut steps: Vec<_> = steps.into_iter().map(Some).collect();
        let steps = order.into_iter().filter_map(|index| steps[index].take()).collect();
        Ok(Self { steps, inputs, outputs, captures, declared_outputs: Vec::new() })
    }

    /// Whether it may need a random key.
    pub fn is_random(&self) -> bool {
        self.steps.iter().any(Step::is_random)
    }

    /// The nodes, in order, that compute `wanted` from the values that are at hand.
    pub fn steps_towards(&self, wanted: &[Slot], is_at_hand: impl Fn(Slot) -> bool) -> Vec<&Step> {
        let mut needed: FxHashSet<Slot> = wanted.iter().copied().collect();
        let mut steps = Vec::with_capacity(self.steps.len());
        for step in self.steps.iter().rev() {
            if step.has_effect()
                || step.writes().any(|slot| needed.contains(&slot) && !is_at_hand(slot))
            {
                needed.extend(step.reads());
                steps.push(step);
            }
        }
        steps.reverse();
        steps
    }
}

/// An order in which producers come first. It is the given one if that will do.
fn topological_order(steps: &[Step]) -> Result<Vec<usize>> {
    #[derive(Clone, Copy)]
    enum Visit {
        NotYet,
        Open,
        Done,
    }
    let written = |index: usize| steps[index].writes().map(move |slot| (slot, index));
    let producers: FxHashMap<Slot, usize> = (0..steps.len()).flat_map(written).collect();
    let mut visits = vec![Visit::NotYet; steps.len()];
    let mut order = Vec::with_capacity(steps.len());
    let mut pending: Vec<_> = (0..steps.len()).rev().map(|index| (index, false)).collect();
    while let Some((index, is_ready)) = pending.pop() {
        match visits[index] {
            Visit::Done => {}
            Visit::Open if is_ready => {
                visits[index] = Visit::Done;
                order.push(index);
            }
            Visit::Open => {
                let cycle =
                    Error::invalid("the graph has a cycle: a node depends on its own output");
                return Err(cycle.at(&steps[index].origin));
            }
            Visit::NotYet => {
                visits[index] = Visit::Open;
                pending.push((index, true));
                let sources = steps[index].reads().filter_map(|slot| producers.get(&slot));
                pending.extend(sources.map(|&source| (source, false)));
            }
        }
    }
    Ok(order)
}
