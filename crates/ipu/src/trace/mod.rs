//! A program as one list of steps over tensors. Calls are unrolled, and a loop appears once.

mod fusion;
mod walk;

use std::ops::Range;

use smallvec::SmallVec;
use tremula_ir::{CodeLocation, Graph, GraphId, Node, Origin, Program, Result, Tags, Type};

pub(crate) use self::fusion::{is_view, widens};
use crate::Settings;

/// Indices into [`Trace::tensors`].
pub(crate) type Tensors = SmallVec<[usize; 4]>;

pub(crate) struct Trace<'p> {
    pub steps: Vec<Step<'p>>,
    pub tensors: Vec<Tensor<'p>>,
    /// Inner loops come before those around them.
    pub loops: Vec<Repeat>,
    /// The loops whose stages overlap.
    pub pipelines: Vec<Pipeline>,
    pub replicas: usize,
}

pub(crate) struct Step<'p> {
    pub action: Action<'p>,
    pub origin: &'p Origin,
    pub reads: Tensors,
    pub writes: Tensors,
    /// How often it happens in a run.
    pub repeats: u64,
    /// The graph with whose code its own is loaded, unless that is always live.
    pub code_owner: Option<GraphId>,
    pub ipu: usize,
}

#[derive(Clone, Copy)]
pub(crate) enum Action<'p> {
    /// Runs a node, and the elementwise work that is fused into it, in cycles on a single tile.
    Run { graph: &'p Graph, node: &'p Node, fused_cycles: f64 },
    /// Gives a called graph its own copy of an input.
    Copy,
    /// Moves what it reads or writes to or from the host.
    Transfer,
    /// Brings code to the place that it writes.
    LoadCode { is_remote: bool },
    /// Does nothing, but what it reads must still be there.
    Hold,
}

pub(crate) struct Tensor<'p> {
    pub name: &'p str,
    pub ty: Type,
    pub home: Home,
    /// The index of the step that makes it, or before which it appears.
    pub born: usize,
    /// The IPU that keeps it.
    pub ipu: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Home {
    Variable,
    Constant,
    /// An input of the run, which is on chip only while it is needed.
    Host,
    /// Memory that it shares with tensors of other lifetimes.
    Shared,
    /// The code of a graph, at a location.
    Code(GraphId, CodeLocation),
}

pub(crate) struct Repeat {
    pub steps: Range<usize>,
    pub count: u64,
}

pub(crate) struct Pipeline {
    pub steps: Range<usize>,
    pub count: u64,
    /// The stages of its forward pass, in order.
    pub stages: Vec<u16>,
}

impl<'p> Trace<'p> {
    pub fn of(program: &'p Program, settings: &Settings) -> Result<Self> {
        walk::trace(program, settings)
    }

    /// The pipeline that a step is in.
    pub fn pipeline_at(&self, step: usize) -> Option<&Pipeline> {
        self.pipelines.iter().find(|pipeline| pipeline.steps.contains(&step))
    }
}

impl Step<'_> {
    pub fn tags(&self) -> Tags {
        self.origin.tags()
    }

    pub fn is_hold(&self) -> bool {
        matches!(self.action, Action::Hold)
    }

    pub fn tensors(&self) -> impl Iterator<Item = usize> + Clone {
        self.reads.iter().chain(&self.writes).copied()
    }

    /// The place in the user's model, or else what is done.
    pub fn name(&self) -> &str {
        self.origin.description().unwrap_or(match self.action {
            Action::Run { node, .. } => node.op.name(),
            _ => "a transfer",
        })
    }
}
