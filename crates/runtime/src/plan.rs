//! The plan: plain data that says which kernel runs on which memory, in which order.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tremula_base::{DType, Exchange, Grouping, Layout, Origin, Type};
use tremula_kernels::{Kernel, Winograd};

use crate::{Code, CodeStep};

/// A compiled program, without its weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The code of each graph. A segment calls only earlier ones, and the last is the main one.
    pub segments: Vec<Segment>,
    /// The streams that steps load from and store to.
    pub streams: Vec<Stream>,
    /// The size of each weight in bytes.
    pub weight_sizes: Vec<usize>,
    /// The remote buffers that steps load from and store to.
    pub remote_buffers: Vec<RemoteBuffer>,
    /// How many copies of the plan run together, in all processes.
    pub replicas: usize,
    /// The code that steps copy.
    pub code: Vec<Code>,
}

/// Tensors of one type that each replica keeps outside the arena, from one run to the next.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RemoteBuffer {
    /// The name that errors and reports use.
    pub name: String,
    /// The type of one entry.
    pub ty: Type,
    /// How many entries there are.
    pub entries: usize,
}

impl RemoteBuffer {
    /// The size of one replica's copy.
    pub fn bytes(&self) -> usize {
        self.ty.bytes() * self.entries
    }
}

/// A sequence of tensors of one type that the host supplies or receives.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stream {
    /// The name that errors and reports use.
    pub name: String,
    /// The type of one transfer.
    pub ty: Type,
    /// Whether the plan stores to the stream, rather than loads from it.
    pub to_host: bool,
}

/// The code of one graph.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Segment {
    /// The name of the graph.
    pub name: String,
    /// The memory that its caller provides: the graph's inputs, then its outputs.
    pub parameters: Vec<Parameter>,
    /// The bytes of arena that it needs, with those of the segments that it calls.
    pub frame_size: usize,
    /// What it does.
    pub steps: Vec<Step>,
    /// What lies in the frame, and when. Only reports read this.
    pub temporaries: Vec<Temporary>,
}

/// A block of a frame. It holds one tensor, or several that overwrite one another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Temporary {
    /// As in [`Place::Frame`].
    pub offset: usize,
    /// Its size, which is not 0.
    pub bytes: usize,
    /// The steps during which it is held, counting only those that have operands.
    pub steps: Range<usize>,
}

/// A dense, row-major tensor that a segment's caller provides.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parameter {
    /// The name that errors and reports use.
    pub name: String,
    /// Its type.
    pub ty: Type,
    /// What the segment does with it.
    pub role: Role,
}

/// What a segment does with a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// It only reads it.
    Input,
    /// It reads it and may update it in place: a variable, or what a loop carries.
    State,
    /// It fills it.
    Output,
}

/// One thing that a segment does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// What is done.
    pub action: Action,
    /// What it is done to.
    pub operands: Vec<Operand>,
    /// The ops that were fused into the step, in order.
    pub parts: Vec<Part>,
}

/// One op of a step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    /// What it is, such as `Add`.
    pub op: String,
    /// Where in the user's model it came from.
    pub origin: Origin,
}

/// What a step does. The operands of all but a kernel are dense and row-major.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    /// Runs a kernel.
    Kernel(Kernel),
    /// Fills each operand from the stream with the matching index.
    Load(Vec<usize>),
    /// Sends each operand to the stream with the matching index.
    Store(Vec<usize>),
    /// Runs a segment. The operands are its parameters, then its frame.
    Call {
        /// Which segment.
        segment: usize,
        /// How often.
        count: usize,
    },
    /// Runs one of two segments. The operands are a Boolean, the parameters, and the frame.
    Branch {
        /// The segment for true.
        then: usize,
        /// The segment for false.
        otherwise: usize,
    },
    /// Runs the stages of a loop, several iterations at a time.
    Pipeline(Pipeline),
    /// Exchanges tensors within groups of replicas. An all-reduce works in place. The others have
    /// their inputs, then an output for each.
    Collective(Exchange, Grouping),
    /// Writes the replica's number to an int64.
    ReplicaIndex,
    /// Fills the second operand from the remote buffer's entry that the first, an int64, names.
    RemoteLoad(usize),
    /// Copies the second operand to that entry.
    RemoteStore(usize),
    /// Moves, enters or frees the plan's code with this index. It has no operands.
    Code(usize, CodeStep),
}

/// At tick `t`, stage `k` runs iteration `t - k`.
///
/// First the stages in no lane run. Then all lanes run side by side, each with its stages last
/// first, so that a backward stage frees its row of a stash before the forward one needs it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pipeline {
    /// The parts of an iteration, in order.
    pub stages: Vec<Stage>,
    /// The number of iterations.
    pub count: usize,
}

/// One part of a pipeline's iteration.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    /// What it runs.
    pub segment: usize,
    /// Its lane, if it may run beside other stages.
    pub lane: Option<usize>,
    /// The segment's parameters, then its frame.
    pub arguments: Vec<Argument>,
}

/// Memory that a stage is given: in iteration `i`, row `i mod rows` of an operand of the step.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Argument {
    /// The index of the operand.
    pub operand: usize,
    /// How many equal parts the operand has. Only a stash has several.
    pub rows: usize,
}

impl Action {
    /// Whether the step runs other segments, and so does no work of its own.
    pub fn calls(&self) -> bool {
        matches!(self, Self::Call { .. } | Self::Branch { .. } | Self::Pipeline(_))
    }

    /// The segments that the step may run.
    pub fn callees(&self) -> Vec<usize> {
        match self {
            Self::Call { segment, .. } => vec![*segment],
            Self::Branch { then, otherwise } => vec![*then, *otherwise],
            Self::Pipeline(pipeline) => pipeline.stages.iter().map(|x| x.segment).collect(),
            _ => Vec::new(),
        }
    }
}

/// Strided elements of some storage.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Operand {
    /// The storage.
    pub place: Place,
    /// The type of the elements.
    pub dtype: DType,
    /// Where they lie in it.
    pub layout: Layout,
}

/// Where storage is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    /// This many bytes into the segment's frame.
    Frame(usize),
    /// The plan's weight with this index.
    Weight(usize),
    /// The segment's parameter with this index.
    Parameter(usize),
}

impl Plan {
    /// The segment that a run executes.
    pub fn main(&self) -> &Segment {
        self.segments.last().expect("a plan has a main segment")
    }
}

impl Segment {
    /// The parameters with the given role, in order.
    pub fn parameters_with(&self, role: Role) -> impl Iterator<Item = &Parameter> {
        self.parameters.iter().filter(move |parameter| parameter.role == role)
    }

    /// Whether it writes to its parameter `index`, or to its frame if that is past the last.
    fn writes(&self, index: usize) -> bool {
        self.parameters.get(index).is_none_or(|parameter| parameter.role != Role::Input)
    }
}

impl Operand {
    /// The size of the elements, if they were dense.
    pub fn bytes(&self) -> usize {
        self.layout.count() * self.dtype.size()
    }
}

impl Step {
    /// The ops of the step in one line, such as `MatMul+Add+Gelu`.
    pub fn summary(&self) -> String {
        self.parts.iter().map(|part| part.op.as_str()).collect::<Vec<_>>().join("+")
    }

    /// Whether the step may write to operand `index`. `segments` are those that it can call.
    pub fn writes(&self, index: usize, segments: &[Segment]) -> bool {
        match &self.action {
            Action::Kernel(kernel) => index + kernel.output_count() >= self.operands.len(),
            Action::Load(_) | Action::ReplicaIndex => true,
            Action::Store(_) | Action::RemoteStore(_) | Action::Code(..) => false,
            Action::RemoteLoad(_) => index == 1,
            Action::Collective(Exchange::AllReduce(_), _) => true,
            Action::Collective(..) => index >= self.operands.len() / 2,
            Action::Pipeline(pipeline) => pipeline.stages.iter().any(|stage| {
                let mut arguments = stage.arguments.iter().enumerate();
                arguments.any(|(at, x)| x.operand == index && segments[stage.segment].writes(at))
            }),
            Action::Call { segment, .. } => segments[*segment].writes(index),
            Action::Branch { then, .. } => index > 0 && segments[*then].writes(index - 1),
        }
    }

    /// The bytes that the step must read and write, if it reads no element twice.
    pub fn bytes_moved(&self) -> usize {
        let size = |x: &Operand| x.layout.distinct_count() * x.dtype.size();
        let sizes = self.operands.iter().map(size);
        match &self.action {
            action if action.calls() => 0,
            // These touch only as much of their large operand as their small one has.
            Action::Kernel(Kernel::Gather | Kernel::DynamicSlice) => {
                size(&self.operands[1]) + 2 * size(&self.operands[2])
            }
            Action::Kernel(Kernel::Scatter(_)) => {
                size(&self.operands[0]) + 2 * size(&self.operands[1])
            }
            Action::Kernel(Kernel::DynamicUpdate) => 2 * size(&self.operands[0]),
            Action::Kernel(_) => sizes.sum(),
            // The other side of a transfer is no operand.
            _ => 2 * sizes.sum::<usize>(),
        }
    }

    /// The operations of a product, a convolution or attention, with a multiply-add as two.
    pub fn flops(&self) -> usize {
        let Action::Kernel(kernel) = &self.action else { return 0 };
        let last = |index: usize| self.operands[index].layout.shape.last().copied().unwrap_or(1);
        let outputs = self.operands[self.operands.len() - 1].layout.count();
        let taps = |windows: &[tremula_base::Window]| {
            windows.iter().map(|window| window.size).product::<usize>()
        };
        let scores = || {
            let keys = &self.operands[1].layout.shape;
            self.operands[0].layout.count() / last(0) * keys[keys.len() - 2]
        };
        2 * match kernel {
            Kernel::MatMul { .. } | Kernel::HalfProduct { .. } | Kernel::ByteProduct(_) => {
                outputs * last(0)
            }
            Kernel::Conv { windows, groups, .. } => outputs * taps(windows) * last(0) / groups,
            // As many as the direct kernel would do, so that rates compare.
            Kernel::Winograd(Winograd::Conv { .. }) => outputs * 9 * last(0),
            Kernel::Winograd(Winograd::WeightGradient { .. }) => {
                self.operands[1].layout.count() * 9 * last(0)
            }
            Kernel::Depthwise { windows, .. } => outputs * taps(windows),
            Kernel::DepthwiseGradient(windows) => self.operands[1].layout.count() * taps(windows),
            Kernel::Attention(_) => scores() * (last(0) + last(2)),
            Kernel::AttentionGradient(_) => scores() * (3 * last(0) + 2 * last(2)),
            _ => 0,
        }
    }
}
