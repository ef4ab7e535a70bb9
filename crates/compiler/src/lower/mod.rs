//! Lowering: from an optimised program to a plan.
//!
//! Each graph becomes a segment. Its nodes are [fused](fusion), given layouts and kernels one after
//! another over virtual buffers. The steps are then [ordered](schedule), and the buffers
//! [placed](memory).

mod code;
mod control;
mod draft;
mod elementwise;
mod fusion;
mod images;
mod memory;
mod movement;
mod numerics;
mod packing;
mod pipeline;
mod products;
mod quantised;
mod replicas;
mod rows;
mod schedule;
mod segment;
mod winograd;

use rustc_hash::FxHashMap;
use tremula_ir::{Digest, GraphId, Program, RemoteId, Result, Shape};
use tremula_kernels::Target;
use tremula_runtime::{Plan, RemoteBuffer, Segment, Stream};

pub use self::code::code_loading_warnings;
pub(crate) use self::draft::op_name;
use self::segment::Usage;
use crate::{Compiled, Options, Weight};

/// The first `source_buffers` remote buffers are the user's, and the rest were added by passes.
pub(crate) fn lower(
    program: &Program,
    source_buffers: usize,
    options: &Options,
    target: Target,
) -> Result<Compiled> {
    let (segments, segment_indices, weights, weight_indices) = Default::default();
    let orders = FxHashMap::default();
    let mut shared = Shared {
        program,
        options,
        target,
        segments,
        segment_indices,
        weights,
        weight_indices,
        orders,
        source_buffers,
        remote_orders: FxHashMap::default(),
        copied: code::copied_graphs(program),
    };
    shared.segment(GraphId::MAIN, Usage::Call)?;
    let stream = |tremula_ir::Stream { name, ty, to_host }| Stream { name, ty, to_host };
    let remote =
        |tremula_ir::RemoteBuffer { name, ty, entries }| RemoteBuffer { name, ty, entries };
    let mut graphs = vec![GraphId::MAIN; shared.segments.len()];
    shared.segment_indices.iter().for_each(|(&(graph, _), &segment)| graphs[segment] = graph);
    let mut plan = Plan {
        code: Vec::new(),
        remote_buffers: program.remote_buffers.iter().cloned().map(remote).collect(),
        replicas: program.replicas,
        segments: shared.segments,
        streams: program.streams.iter().cloned().map(stream).collect(),
        weight_sizes: shared.weights.iter().map(|weight| weight.size(target)).collect(),
    };
    code::manage(&mut plan, program, &shared.copied, &graphs)?;
    Ok(Compiled { plan, weights: shared.weights })
}

/// What the segments of one plan share.
struct Shared<'a> {
    program: &'a Program,
    options: &'a Options,
    target: Target,
    segments: Vec<Segment>,
    segment_indices: FxHashMap<(GraphId, Usage), usize>,
    weights: Vec<Weight>,
    weight_indices: FxHashMap<Digest, usize>,
    /// The order of the axes of a stage's parameters, by graph and index. Others are row-major.
    orders: FxHashMap<(GraphId, usize), Shape>,
    source_buffers: usize,
    /// The order of the axes in each remote buffer that a pass added.
    remote_orders: FxHashMap<RemoteId, Shape>,
    /// The graphs whose code is copied.
    copied: Vec<GraphId>,
}

impl Shared<'_> {
    /// The index of the segment for a graph, which is lowered the first time.
    fn segment(&mut self, graph: GraphId, usage: Usage) -> Result<usize> {
        if let Some(&index) = self.segment_indices.get(&(graph, usage)) {
            return Ok(index);
        }
        let segment = segment::lower(self, graph, usage)?;
        self.segments.push(segment);
        self.segment_indices.insert((graph, usage), self.segments.len() - 1);
        Ok(self.segments.len() - 1)
    }

    /// The index of a weight, which is added the first time.
    fn weight(&mut self, weight: Weight) -> usize {
        *self.weight_indices.entry(weight.key(self.target)).or_insert_with(|| {
            self.weights.push(weight);
            self.weights.len() - 1
        })
    }
}
