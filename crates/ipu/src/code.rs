//! The memory that code takes, and what sharing and loading it costs.
//!
//! Each kind of kernel is on a tile once. Each step has exchange code and vertex state of its own,
//! unless it is the same node of a graph that is called again, or is outlined with an equal one.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use tremula_ir::{DType, GraphId, Node, Op, Type};

use crate::Model;
use crate::costs::Cost;
use crate::machine::{EXCHANGE_BYTES_PER_CYCLE, SYNC_CYCLES};
use crate::settings::is_gradient;
use crate::trace::{Action, Home, Step, Trace};

/// The code of another op, as a part of a product's. It is not calibrated.
const PLAIN_SHARE: f64 = 0.125;

pub(crate) struct Code {
    /// For each piece that is always live: its IPU, its bytes on a tile, and how many tiles.
    pub resident: Vec<(usize, u64, u64)>,
    /// The bytes of each graph that is loaded on demand, on each IPU.
    pub on_demand: BTreeMap<(GraphId, usize), u64>,
}

/// Steps have the same code if they agree in this, and in their IPU and their code's owner.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Identity<'p> {
    Node(*const Node),
    Outlined { op: &'p Op, operands: SmallVec<[&'p Type; 4]>, is_gradient: bool },
}

impl Code {
    /// Also adds to `costs` the copies for outlined products, and the time to load code.
    pub fn of(trace: &Trace, costs: &mut [Cost], model: Model) -> Self {
        let mut code = Self { resident: Vec::new(), on_demand: BTreeMap::new() };
        let mut kernels: BTreeMap<(usize, &str, Option<&str>), (u64, u64)> = BTreeMap::new();
        for sharers in sharing_code(trace, model) {
            let (step, cost) = (&trace.steps[sharers[0]], &costs[sharers[0]]);
            let (share, tiles) = (if cost.plan.is_some() { 1.0 } else { PLAIN_SHARE }, cost.tiles);
            let bytes = (share * model.constants.product_bytes) as u64;
            match step.code_owner {
                Some(graph) => {
                    *code.on_demand.entry((graph, step.ipu)).or_default() += bytes * tiles
                }
                None => code.resident.push((step.ipu, bytes, tiles)),
            }
            let (name, dtype) = kernel_of(step);
            let kernel = kernels.entry((step.ipu, name, dtype.map(DType::name))).or_default();
            *kernel = ((share * model.constants.kernel_bytes) as u64, kernel.1.max(tiles));
            let nodes = || sharers.iter().map(|&index| node_of(&trace.steps[index]));
            if cost.plan.is_some() && nodes().any(|node| node != node_of(step)) {
                sharers
                    .iter()
                    .for_each(|&x| add_copies(trace, &trace.steps[x], &mut costs[x], model));
            }
        }
        if model.settings.kernel_code {
            code.resident
                .extend(kernels.iter().map(|(key, &(bytes, tiles))| (key.0, bytes, tiles)));
        }
        code.add_loading(trace, costs, model);
        code
    }

    /// The IPUs that have a part of the code of `graph`, with its size.
    pub fn parts_of(&self, graph: GraphId) -> impl Iterator<Item = (usize, u64)> {
        let parts = self.on_demand.range((graph, 0)..=(graph, usize::MAX));
        parts.map(|(&(_, ipu), &bytes)| (ipu, bytes))
    }

    fn add_loading(&self, trace: &Trace, costs: &mut [Cost], model: Model) {
        for (step, cost) in trace.steps.iter().zip(costs) {
            let Action::LoadCode { is_remote } = step.action else { continue };
            let Home::Code(graph, _) = trace.tensors[step.writes[0]].home else { continue };
            let bytes = self.parts_of(graph).map(|(_, bytes)| bytes).sum();
            cost.cycles.sync = SYNC_CYCLES;
            match is_remote {
                true => cost.cycles.host = model.machine.host_cycles(bytes),
                false => cost.cycles.exchange = exchange_cycles(model.machine.share_of(bytes)),
            }
        }
    }
}

/// The indices of the steps that run nodes, in groups that have one code.
fn sharing_code(trace: &Trace, model: Model) -> Vec<Vec<usize>> {
    let (mut groups, mut positions) = (Vec::<Vec<usize>>::new(), FxHashMap::default());
    for (index, step) in trace.steps.iter().enumerate() {
        let Action::Run { graph, node, .. } = step.action else { continue };
        let identity = match model.settings.outlining {
            true => Identity::Outlined {
                op: &node.op,
                operands: node.operands.iter().map(|&x| graph.ty(x)).collect(),
                is_gradient: is_gradient(&node.origin),
            },
            false => Identity::Node(node),
        };
        let position =
            *positions.entry((step.ipu, step.code_owner, identity)).or_insert(groups.len());
        groups.resize_with(groups.len().max(position + 1), Vec::new);
        groups[position].push(index);
    }
    groups
}

fn node_of(step: &Step) -> Option<*const Node> {
    if let Action::Run { node, .. } = step.action { Some(node) } else { None }
}

fn kernel_of<'p>(step: &Step<'p>) -> (&'p str, Option<DType>) {
    let Action::Run { graph, node, .. } = step.action else { return ("", None) };
    let name = if is_gradient(&node.origin) && node.op.name() == "MatMul" {
        "MatMulGradient"
    } else {
        node.op.name()
    };
    (name, node.operands.first().map(|&x| graph.ty(x).dtype))
}

/// An outlined product works on fixed places, so its operands are copied in and its result out.
/// Copied just in time, the two do not need their places at once.
fn add_copies(trace: &Trace, step: &Step, cost: &mut Cost, model: Model) {
    let share = |&x: &usize| model.machine.share_of(model.settings.bytes_of(&trace.tensors[x].ty));
    let [read, written] = [&step.reads, &step.writes].map(|x| x.iter().map(share).sum::<u64>());
    cost.cycles.exchange += exchange_cycles(read + written);
    cost.temporary_bytes +=
        if model.settings.copies_just_in_time { read.max(written) } else { read + written };
}

fn exchange_cycles(tile_bytes: u64) -> u64 {
    (tile_bytes as f64 / EXCHANGE_BYTES_PER_CYCLE) as u64
}
