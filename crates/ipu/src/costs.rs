//! The cycles and the temporary memory of each step.
//!
//! Only those of products are calibrated. The others follow from the width of a tile's vectors and
//! from round counts of instructions.

use rustc_hash::FxHashMap;
use tremula_ir::{Binary, DType, Exchange, Graph, Node, Op, Unary, ValueId, Window};

use crate::machine::{EXCHANGE_BYTES_PER_CYCLE, SYNC_CYCLES};
use crate::planner::{self, Plan, Problem};
use crate::product::Shape;
use crate::settings::is_gradient;
use crate::trace::{Action, Step, Trace, is_view, widens};
use crate::{Chip, Cycles, Model, Settings};

/// An arithmetic instruction takes a vector of 8 bytes, and its loads and its store another cycle.
const STREAMED_BYTES_PER_CYCLE: f64 = 4.0;
/// The only proportion at which products were measured.
const CALIBRATED_PROPORTION: f64 = 0.6;

/// What one execution of a step needs.
#[derive(Clone, Default)]
pub(crate) struct Cost {
    pub cycles: Cycles,
    /// The tiles that work on it.
    pub tiles: u64,
    /// On each of those.
    pub temporary_bytes: u64,
    pub plan: Option<Plan>,
    pub is_calibrated: bool,
}

/// How an op that is not a product goes over its data.
struct Sweep {
    /// The size of that data.
    bytes: u64,
    /// The vector instructions for each part of it.
    instructions: f64,
    /// The compute sets.
    stages: u64,
    /// How many copies of it are exchanged, and held meanwhile.
    copies: u64,
}

pub(crate) fn of_steps(trace: &Trace, model: Model) -> Vec<Cost> {
    let mut coster = Coster { model, plans: FxHashMap::default() };
    trace.steps.iter().map(|step| coster.step(trace, step)).collect()
}

/// The cycles that one tile would take for all of `node`, if that is elementwise.
pub(crate) fn elementwise_cycles(graph: &Graph, node: &Node, settings: &Settings) -> f64 {
    use Unary::{Abs, Ceil, Exp, Floor, Log, Neg, Round, Sigmoid, Sign, Sqrt, Tanh};
    let instructions = match node.op {
        Op::Unary(Neg | Abs | Sign | Floor | Ceil | Round) => 1.0,
        // These have instructions, which take one float32 or two float16.
        Op::Unary(Sqrt | Exp | Log | Tanh | Sigmoid) | Op::Binary(Binary::Div) => 2.0,
        Op::Unary(_) | Op::Binary(Binary::Pow) => 8.0,
        _ if node.op.is_elementwise() => 1.0,
        _ => return 0.0,
    };
    instructions * settings.bytes_of(graph.ty(node.results[0])) as f64 / STREAMED_BYTES_PER_CYCLE
}

/// The type of a product's operands, or that from which both were widened.
fn stored_dtype(graph: &Graph, node: &Node) -> DType {
    let keeps_numbers =
        |x: &&Node| (is_view(&x.op) && !matches!(x.op, Op::BitCast(_))) || widens(graph, x);
    let source = |operand: usize| {
        let below =
            |&value: &ValueId| Some(graph.producer(value).filter(keeps_numbers)?.operands[0]);
        let values = std::iter::successors(Some(node.operands[operand]), below);
        graph.ty(values.last().unwrap_or(node.operands[operand])).dtype
    };
    let (left, right) = (source(0), source(1));
    if left.size() == right.size() { left } else { graph.ty(node.operands[0]).dtype }
}

struct Coster<'a> {
    model: Model<'a>,
    plans: FxHashMap<Problem, Plan>,
}

impl Coster<'_> {
    fn step(&mut self, trace: &Trace, step: &Step) -> Cost {
        let size = |&tensor: &usize| self.model.settings.bytes_of(&trace.tensors[tensor].ty);
        let (read, written) =
            (step.reads.iter().map(size).sum(), step.writes.iter().map(size).sum());
        match step.action {
            Action::Run { graph, node, fused_cycles } => {
                let mut cost = match Shape::of(graph, node) {
                    Some(shape) => self.product(graph, node, shape, step.ipu),
                    None => self.other(graph, node, read),
                };
                cost.cycles.compute += (fused_cycles / cost.tiles.max(1) as f64) as u64;
                cost
            }
            Action::Copy => {
                let sweep = Sweep { bytes: written, instructions: 0.0, stages: 1, copies: 1 };
                Cost { temporary_bytes: 0, ..self.sweep(&sweep) }
            }
            Action::Transfer => self.transfer(written.max(read)),
            Action::LoadCode { .. } | Action::Hold => Cost::default(),
        }
    }

    fn product(&mut self, graph: &Graph, node: &Node, shape: Shape, ipu: usize) -> Cost {
        let Model { settings, machine, .. } = self.model;
        let is_convolution = matches!(node.op, Op::Conv(_) | Op::ConvWeightGradient(_));
        let (own, of_ipu) = (settings.layer(&node.origin), settings.ipu_proportions.get(&ipu));
        let proportion = own.memory_proportion.or(of_ipu.copied());
        let proportion = proportion.unwrap_or(settings.memory_proportion.get(is_convolution));
        let dtype = stored_dtype(graph, node);
        // A product says its own partials by its op, or by widening its operands.
        let is_half = match (&node.op, dtype == graph.ty(node.operands[0]).dtype) {
            (Op::HalfProduct(_), _) => true,
            _ if dtype.is_tiny() => true,
            _ if !dtype.is_float() => false,
            (_, false) => false,
            _ => own.half_partials.unwrap_or(settings.half_partials.get(is_convolution)),
        };
        // The matrix unit takes only floats, so bytes are multiplied as float16.
        let least_bytes = if dtype.is_tiny() { machine.least_element_bytes() } else { 2 };
        let element_bytes = settings.element_bytes(dtype).max(least_bytes);
        let operands = node.operands.iter().map(|&x| graph.ty(x).count() as u64 * element_bytes);
        let problem = Problem {
            shape,
            element_bytes,
            partial_bytes: if is_half { element_bytes.max(2) } else { 4 },
            rearranged_bytes: if is_gradient(&node.origin) { operands.sum() } else { 0 },
            tile_limit: (proportion * machine.tile_bytes as f64) as u64,
        };
        // The reference has float16 throughout, and float32 in a few fully connected layers.
        let is_calibrated = (dtype == DType::F16 || (dtype == DType::F32 && !is_convolution))
            && machine.tiles == machine.chip.machine().tiles
            && problem.partial_bytes == 4
            && proportion == CALIBRATED_PROPORTION
            && machine.chip != Chip::C600;
        let plan = *self.plans.entry(problem).or_insert_with_key(|x| planner::plan(x, self.model));
        Cost {
            cycles: plan.cycles(),
            tiles: plan.split.tiles(),
            temporary_bytes: plan.temporary_bytes,
            plan: Some(plan),
            is_calibrated,
        }
    }

    /// `read` is the size of the stored tensors that it reads.
    fn other(&self, graph: &Graph, node: &Node, read: u64) -> Cost {
        let size = |value: &ValueId| self.model.settings.bytes_of(graph.ty(*value));
        let operand = |index: usize| node.operands.get(index).map_or(0, size);
        let (input, result) = (operand(0), node.results.iter().map(size).sum());
        let taps = |windows: &[Window]| windows.iter().map(|x| x.size as f64).product::<f64>();
        let (bytes, instructions, stages, copies) = match &node.op {
            Op::Load(_) | Op::RemoteLoad(_) => return self.transfer(result),
            Op::Store(_) => return self.transfer(input),
            Op::RemoteStore(_) => return self.transfer(operand(1)),
            Op::Collective(op) => {
                return self.collective(op.exchange, op.grouping.size, read, result);
            }
            Op::Reduce(_) => (input, 1.0, 4, 0),
            Op::CumSum(_) => (input, 4.0, 2, 1),
            Op::TopK(_) => (input, 16.0, 4, 1),
            Op::Softmax(_) | Op::CrossEntropy(_) => (input, 6.0, 8, 1),
            Op::LayerNorm(_) | Op::Normalise(_) => (input, 6.0, 8, 1),
            Op::LayerNormGradient(_) => (input, 10.0, 10, 2),
            Op::Pool(op) => (result, taps(&op.windows), 4, 2),
            Op::PoolGradient(op) => (result, taps(&op.of.windows), 4, 2),
            Op::Gather(_) => (result, 16.0, 4, 2),
            Op::Scatter(_) => (operand(2), 16.0, 4, 2),
            Op::UpdateSlice(_) | Op::DynamicUpdate(_) => (operand(1), 1.0, 1, 1),
            Op::DynamicSlice(_) | Op::Concat(_) | Op::Pad(_) => (result, 1.0, 1, 1),
            Op::RandomBits(_) | Op::RandomMask(_) => (result, 4.0, 2, 0),
            op if op.is_elementwise() => (result, 0.0, 1, 0),
            _ => (result.max(input), 1.0, 1, 0),
        };
        self.sweep(&Sweep { bytes, instructions, stages, copies })
    }

    fn sweep(&self, sweep: &Sweep) -> Cost {
        let share = self.model.machine.share_of(sweep.bytes);
        let temporary_bytes = share * sweep.copies;
        let cycles = Cycles {
            compute: (share as f64 * sweep.instructions / STREAMED_BYTES_PER_CYCLE) as u64,
            exchange: (temporary_bytes as f64 / EXCHANGE_BYTES_PER_CYCLE) as u64,
            sync: sweep.stages * SYNC_CYCLES,
            ..Cycles::default()
        };
        let tiles = self.model.machine.tiles_for(sweep.bytes);
        Cost { cycles, tiles, temporary_bytes, ..Cost::default() }
    }

    fn transfer(&self, bytes: u64) -> Cost {
        let mut cost = self.sweep(&Sweep { bytes, instructions: 0.0, stages: 1, copies: 0 });
        cost.cycles.host = self.model.machine.host_cycles(bytes);
        cost
    }

    /// Over a ring, each member sends all but its own part once to scatter and once to gather.
    fn collective(&self, exchange: Exchange, members: usize, read: u64, result: u64) -> Cost {
        let (whole, laps) = match exchange {
            Exchange::AllReduce(_) => (read.min(result), 2),
            Exchange::ReduceScatter(_) => (read.min(result * members as u64), 1),
            Exchange::AllGather => (result, 1),
        };
        let (part, hops) = (whole.div_ceil(members as u64), laps * (members as u64 - 1));
        let sweep = Sweep { bytes: part, instructions: hops as f64, stages: hops, copies: 2 };
        let mut cost = self.sweep(&sweep);
        cost.cycles.links = self.model.machine.link_cycles(part * hops);
        cost
    }
}
