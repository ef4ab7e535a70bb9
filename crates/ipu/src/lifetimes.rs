//! What lies in each IPU's memory, and for which steps.

use std::collections::BTreeMap;
use std::ops::Range;

use tremula_ir::{CodeLocation, Op, Phase};

use crate::code::Code;
use crate::costs::Cost;
use crate::machine::SYNC_CYCLES;
use crate::trace::{Action, Home, Pipeline, Step, Trace};
use crate::{Model, Use};

/// Smaller optimizer state would be neither sharded nor moved off chip.
const LEAST_MOVED_ELEMENTS: usize = 8192;

/// Some memory of an IPU.
pub(crate) struct Block {
    pub kind: Use,
    /// The tensor that it holds, if any.
    pub tensor: Option<usize>,
    pub bytes: u64,
    /// What each of its tiles has, but for the last.
    pub tile_bytes: u64,
    pub is_on_io_tiles: bool,
    /// The steps during which it is live, unless it always is.
    pub steps: Option<Range<usize>>,
}

pub(crate) struct Layout {
    /// Those of each IPU.
    pub blocks: Vec<Vec<Block>>,
    pub off_chip_bytes: u64,
}

impl Layout {
    /// Also adds to `costs` the moving of tensors between IPUs and from off the chip.
    pub fn of(trace: &Trace, code: &Code, costs: &mut [Cost], ipus: usize, model: Model) -> Self {
        let blocks = (0..ipus).map(|_| Vec::new()).collect();
        let layout = Self { blocks, off_chip_bytes: 0 };
        let mut uses = vec![Vec::new(); trace.tensors.len()];
        for (index, step) in trace.steps.iter().enumerate() {
            step.tensors().for_each(|tensor| uses[tensor].push(index));
        }
        let is_fixed = fixed_tensors(trace);
        let mut builder = Builder { trace, model, costs, uses: &uses, is_fixed, layout };
        builder.add_code(code);
        (0..trace.tensors.len()).for_each(|tensor| builder.add_tensor(tensor));
        builder.layout
    }
}

/// For each tensor, whether it follows from variables and constants alone, and so is the same for
/// all micro-batches.
fn fixed_tensors(trace: &Trace) -> Vec<bool> {
    let is_stored = |home| matches!(home, Home::Variable | Home::Constant);
    let mut is_fixed: Vec<bool> = trace.tensors.iter().map(|x| is_stored(x.home)).collect();
    for step in &trace.steps {
        let is_pure = matches!(step.action, Action::Run { node, .. } if node.op.is_pure());
        if is_pure && step.reads.iter().all(|&tensor| is_fixed[tensor]) {
            step.writes.iter().for_each(|&tensor| is_fixed[tensor] = true);
        }
    }
    is_fixed
}

struct Builder<'a> {
    trace: &'a Trace<'a>,
    model: Model<'a>,
    costs: &'a mut [Cost],
    /// For each tensor, the steps that touch it, in order.
    uses: &'a [Vec<usize>],
    is_fixed: Vec<bool>,
    layout: Layout,
}

/// A tensor as an IPU would store it.
#[derive(Clone, Copy)]
struct Stored {
    tensor: usize,
    kind: Use,
    bytes: u64,
}

impl Builder<'_> {
    fn add_code(&mut self, code: &Code) {
        let block = |bytes, tile_bytes, is_on_io_tiles, steps| Block {
            kind: Use::Code,
            tensor: None,
            bytes,
            tile_bytes,
            is_on_io_tiles,
            steps,
        };
        for &(ipu, tile_bytes, tiles) in &code.resident {
            self.layout.blocks[ipu].push(block(tile_bytes * tiles, tile_bytes, false, None));
        }
        let machine = self.model.machine;
        for (tensor, uses) in self.trace.tensors.iter().zip(self.uses) {
            let (Home::Code(graph, at), Some(&last)) = (tensor.home, uses.last()) else { continue };
            let is_on_io_tiles = at == CodeLocation::IoBuffer && machine.io_tiles > 0;
            let tiles =
                if is_on_io_tiles { machine.io_tiles as u64 } else { machine.compute_tiles() };
            for (ipu, bytes) in code.parts_of(graph) {
                let steps = Some(tensor.born..last + 1);
                self.layout.blocks[ipu].push(block(
                    bytes,
                    bytes.div_ceil(tiles),
                    is_on_io_tiles,
                    steps,
                ));
            }
        }
    }

    fn add_tensor(&mut self, index: usize) {
        let (trace, tensor) = (self.trace, &self.trace.tensors[index]);
        let work = self.uses[index].iter().copied().filter(|&step| !trace.steps[step].is_hold());
        let work: Vec<usize> = work.collect();
        let (stored, home) = (self.stored(index, &work), tensor.ipu.unwrap_or(0));
        match (tensor.home, work.first()) {
            (Home::Variable, _) if self.is_off_chip(stored) => {
                return self.add_off_chip(stored, &work);
            }
            (Home::Variable, _) | (Home::Constant, Some(_)) => self.add(home, stored, None),
            (Home::Host, Some(&first)) => {
                self.costs[first].cycles.host += self.model.machine.host_cycles(stored.bytes)
                    / trace.steps[first].repeats.max(1);
                self.add(home, stored, Some(first..self.end_of(index)));
            }
            (Home::Shared, Some(_)) => {
                let local = work.iter().copied().filter(|&step| trace.steps[step].ipu == home);
                self.add_live(
                    home,
                    stored,
                    tensor.born..self.end_of(index),
                    &local.collect::<Vec<_>>(),
                );
            }
            (Home::Code(..), _) | (_, None) => return,
        }
        let mut elsewhere = BTreeMap::<usize, Vec<usize>>::new();
        for step in work.into_iter().filter(|&step| trace.steps[step].ipu != home) {
            elsewhere.entry(trace.steps[step].ipu).or_default().push(step);
        }
        for (ipu, steps) in elsewhere {
            let cycles = &mut self.costs[steps[0]].cycles;
            cycles.links += self.model.machine.link_cycles(stored.bytes);
            cycles.sync += SYNC_CYCLES;
            self.add_live(ipu, stored, steps[0]..steps[steps.len() - 1] + 1, &steps);
        }
    }

    fn stored(&self, index: usize, work: &[usize]) -> Stored {
        let (tensor, settings) = (&self.trace.tensors[index], self.model.settings);
        let updates = |&step: &usize| self.trace.steps[step].tags().phase == Phase::Update;
        let kind = match tensor.home {
            Home::Variable if !work.is_empty() && work.iter().all(updates) => Use::OptimizerState,
            Home::Variable | Home::Constant => Use::Weights,
            _ => Use::Activations,
        };
        if kind != Use::OptimizerState {
            return Stored { tensor: index, kind, bytes: settings.bytes_of(&tensor.ty) };
        }
        let is_sharded =
            settings.what_if.sharded_state && tensor.ty.count() >= LEAST_MOVED_ELEMENTS;
        let elements = tensor.ty.count().div_ceil(if is_sharded { self.trace.replicas } else { 1 });
        Stored { tensor: index, kind, bytes: (elements * tensor.ty.dtype.size().min(4)) as u64 }
    }

    fn is_off_chip(&self, stored: Stored) -> bool {
        let (tensor, settings) = (&self.trace.tensors[stored.tensor], self.model.settings);
        let is_large_state =
            stored.kind == Use::OptimizerState && tensor.ty.count() >= LEAST_MOVED_ELEMENTS;
        settings.off_chip.contains(tensor.name)
            || (settings.what_if.off_chip_state && is_large_state)
    }

    /// It is loaded for each pass that uses it, and stored again by one that changes it.
    fn add_off_chip(&mut self, stored: Stored, work: &[usize]) {
        let steps = &self.trace.steps;
        let pass = |step: usize| (steps[step].tags().phase, steps[step].ipu, steps[step].repeats);
        let cycles = self.model.machine.host_cycles(stored.bytes);
        self.layout.off_chip_bytes += stored.bytes;
        for stay in work.chunk_by(|&a, &b| pass(a) == pass(b)) {
            let is_changed = stay.iter().any(|&step| steps[step].writes.contains(&stored.tensor));
            self.costs[stay[0]].cycles.host += if is_changed { 2 * cycles } else { cycles };
            self.add(steps[stay[0]].ipu, stored, Some(stay[0]..stay[stay.len() - 1] + 1));
        }
    }

    /// The step before which a tensor is free on its own IPU. Another IPU takes its copy when it
    /// first reads it, and a step that works in place frees it for its result.
    fn end_of(&self, tensor: usize) -> usize {
        let (steps, home) = (&self.trace.steps, self.trace.tensors[tensor].ipu);
        let mut others = Vec::new();
        let needs = self.uses[tensor].iter().copied().filter(|&index| {
            let (step, ipu) = (&steps[index], steps[index].ipu);
            let is_copied = !step.is_hold() && Some(ipu) != home;
            !is_copied || (!others.contains(&ipu) && (others.push(ipu), true).1)
        });
        let last = needs.last().unwrap_or(0);
        last + usize::from(self.overwritten_by(last) != Some(tensor))
    }

    /// The operand whose memory the result of a step takes, if it can.
    fn overwritten_by(&self, index: usize) -> Option<usize> {
        let (step, tensors) = (&self.trace.steps[index], &self.trace.tensors);
        let (Action::Run { node, .. }, &[result]) = (step.action, &step.writes[..]) else {
            return None;
        };
        use Op::{Collective, DynamicUpdate, Scatter, Softmax, UpdateSlice};
        let can = node.op.is_elementwise()
            || matches!(
                node.op,
                UpdateSlice(_) | DynamicUpdate(_) | Scatter(_) | Softmax(_) | Collective(_)
            );
        let is_spent = |&x: &usize| {
            tensors[x].home == Home::Shared
                && tensors[x].ty.bytes() == tensors[result].ty.bytes()
                && self.uses[x].last() == Some(&index)
        };
        step.reads.iter().copied().find(is_spent).filter(|_| can && tensors[result].born == index)
    }

    /// Adds a tensor for `steps`, or a stash if `work` needs it at several ticks of a pipeline.
    fn add_live(&mut self, ipu: usize, stored: Stored, steps: Range<usize>, work: &[usize]) {
        let born = self.trace.tensors[stored.tensor].born;
        let pipeline = self.trace.pipeline_at(born).filter(|x| steps.end <= x.steps.end);
        let pipeline = pipeline.filter(|_| !self.is_fixed[stored.tensor]);
        let rows = pipeline.map_or(1, |pipeline| {
            let ticks = work.iter().filter_map(|&step| tick(pipeline, &self.trace.steps[step]));
            let span = ticks.clone().max().zip(ticks.min()).map_or(0, |(last, first)| last - first);
            pipeline.count.min(span + 1)
        });
        match rows {
            1 => self.add(ipu, stored, Some(steps)),
            _ => self.add(
                ipu,
                Stored { kind: Use::Stashes, bytes: stored.bytes * rows, ..stored },
                None,
            ),
        }
    }

    fn add(&mut self, ipu: usize, stored: Stored, steps: Option<Range<usize>>) {
        let Stored { tensor, kind, bytes } = stored;
        let (tensor, tile_bytes) = (Some(tensor), self.model.machine.share_of(bytes));
        let block = Block { kind, tensor, bytes, tile_bytes, is_on_io_tiles: false, steps };
        self.layout.blocks[ipu].push(block);
    }
}

/// How many ticks after a micro-batch enters a pipeline it reaches `step`. The last stage's
/// backward pass follows its forward pass in the same tick.
fn tick(pipeline: &Pipeline, step: &Step) -> Option<u64> {
    let stage = pipeline.stages.binary_search(&step.tags().stage?).ok()?;
    match step.tags().phase {
        Phase::Forward => Some(stage as u64),
        Phase::Backward => Some((2 * (pipeline.stages.len() - 1) - stage) as u64),
        Phase::Update | Phase::Other => None,
    }
}
