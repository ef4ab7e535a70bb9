//! The host's memory as the plans lay it out: what is held all along, and what comes and goes.

mod lifetimes;

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

use serde::Serialize;
use tremula_base::{Result, memory};
use tremula_runtime::{Place, Plan, Role, Site};
use tremula_train::{State, Variable};

use self::lifetimes::{Schedule, type_of};
use super::layers::without_advice;
use super::recorder::Recorded;
use super::steps::Steps;
use super::{ProfileOptions, Recorder, on_one_line};

/// A change that lowers the host's memory, as planning again with it has shown.
#[derive(Serialize)]
pub(crate) struct HostRemedy {
    pub change: String,
    pub option: String,
    pub saved_bytes: usize,
}

/// How many of the tensors that are held all along are named.
const LARGEST_HELD: usize = 50;

/// The bytes that one replica needs, by what they are for.
#[derive(Clone, Copy, Default)]
pub(crate) struct Footprint {
    /// All replicas share these.
    pub constants: usize,
    /// With the optimizer's state.
    pub variables: usize,
    pub optimizer_state: usize,
    pub remote_buffers: usize,
    pub inputs_and_outputs: usize,
    pub arena: usize,
}

impl Footprint {
    pub fn of(plan: &Plan) -> Self {
        let main = plan.main();
        let bytes = |role| main.parameters_with(role).map(|x| x.ty.bytes()).sum::<usize>();
        let state = main.parameters_with(Role::State).filter(|x| is_optimizer_state(&x.name));
        Self {
            constants: plan.weight_sizes.iter().sum(),
            variables: bytes(Role::State),
            optimizer_state: state.map(|x| x.ty.bytes()).sum(),
            remote_buffers: plan.remote_buffers.iter().map(|buffer| buffer.bytes()).sum(),
            inputs_and_outputs: bytes(Role::Input) + bytes(Role::Output),
            arena: main.frame_size,
        }
    }

    /// The part of a plan's that lies in files, given a folder to offload into.
    pub fn in_files(&self, variables: &[Variable]) -> Self {
        let off_chip = variables.iter().filter(|variable| variable.off_chip);
        let state = off_chip.clone().filter(|variable| is_optimizer_state(&variable.name));
        Self {
            variables: off_chip.map(|variable| variable.stored_type().bytes()).sum(),
            optimizer_state: state.map(|variable| variable.stored_type().bytes()).sum(),
            remote_buffers: self.remote_buffers,
            ..Self::default()
        }
    }

    /// That of a process with `replicas` replicas.
    pub fn peak(&self, replicas: usize) -> usize {
        self.constants + replicas * self.own_parts().iter().map(|(_, bytes)| bytes).sum::<usize>()
    }

    /// The parts other than constants, each with its name.
    fn own_parts(&self) -> [(&'static str, usize); 5] {
        [
            ("variables", self.variables - self.optimizer_state),
            ("optimizer state", self.optimizer_state),
            ("remote buffers", self.remote_buffers),
            ("inputs and outputs", self.inputs_and_outputs),
            ("temporaries", self.arena),
        ]
    }
}

fn is_optimizer_state(variable: &str) -> bool {
    variable.starts_with("optimizer/")
}

/// Every size is for all of the process's replicas.
#[derive(Serialize)]
pub(crate) struct Memory {
    pub planned_peak: usize,
    /// What the peak is made of. The last part is the arena.
    pub(super) parts: Vec<(&'static str, usize)>,
    /// The bytes in mapped files, which are no part of the peak.
    pub(super) in_files: usize,
    /// The largest variables and constants.
    pub(super) held: Vec<Block>,
    /// The row of each step in the order of a run, with a loop's body once.
    pub(super) schedule: Vec<Option<usize>>,
    pub(super) temporaries: Vec<Lifetime>,
    /// The bytes of the temporaries that are live at each place of the schedule.
    pub(super) live: Vec<usize>,
    /// The first place at which they are the most.
    pub(super) peak: usize,
    pub(super) budget: Option<Budget>,
}

/// The memory that the user has.
#[derive(Serialize)]
pub(super) struct Budget {
    pub bytes: usize,
    /// What would help if the peak is higher, or why that could not be found.
    pub remedies: Result<Vec<HostRemedy>, String>,
}

/// A tensor in the host's memory.
#[derive(Clone, Serialize)]
pub(super) struct Block {
    /// A variable's name, or the place in the model that makes or reads the tensor.
    pub name: String,
    pub ty: String,
    pub bytes: usize,
}

#[derive(Serialize)]
pub(super) struct Lifetime {
    #[serde(flatten)]
    pub block: Block,
    /// The places of the schedule at which it is live are `start..end`.
    pub start: usize,
    pub end: usize,
}

impl Memory {
    pub(super) fn new(recorder: &Recorder, steps: &Steps) -> Self {
        let (mut schedule, mut held) = (Schedule::default(), Vec::new());
        let (mut seen, mut constants) = (HashSet::new(), 0);
        let mut parts = Footprint::default().own_parts().to_vec();
        for (index, recorded) in recorder.plans.iter().enumerate() {
            let Recorded { plan, weights, replicas, .. } = recorded;
            schedule.add(plan, *replicas, &|segment, step| steps.row(index, segment, step));
            // Plans run one after another, in one arena.
            for (part, (_, bytes)) in parts.iter_mut().zip(Footprint::of(plan).own_parts()) {
                part.1 = part.1.max(bytes * replicas);
            }
            let is_new = |at| weights.get(at).is_none_or(|x| seen.insert(Arc::as_ptr(x)));
            let is_new: Vec<bool> = (0..plan.weight_sizes.len()).map(is_new).collect();
            let new = plan.weight_sizes.iter().zip(&is_new).filter(|(_, is_new)| **is_new);
            constants += new.map(|(bytes, _)| bytes).sum::<usize>();
            held.extend(held_by(recorded, is_new));
        }
        parts.insert(0, ("constants", constants));
        held.sort_by_key(|block| Reverse(block.bytes));
        held.truncate(LARGEST_HELD);
        let live = schedule.live_bytes();
        let most = live.iter().max();
        Self {
            planned_peak: parts.iter().map(|(_, bytes)| bytes).sum(),
            peak: live.iter().position(|bytes| Some(bytes) == most).unwrap_or(0),
            schedule: schedule.rows,
            temporaries: schedule.lifetimes,
            budget: None,
            in_files: 0,
            parts,
            held,
            live,
        }
    }

    /// Takes out of the peak what `site` keeps in files of `plan`, which runs on `state`.
    pub fn leave_out_files(&mut self, site: &Site, plan: &Plan, state: &State) {
        if site.offload_dir.is_none() {
            return;
        }
        let filed = Footprint::of(plan).in_files(state.variables()).own_parts();
        for ((_, bytes), (_, own)) in self.parts[1..].iter_mut().zip(filed) {
            let filed = (own * state.replicas().len()).min(*bytes);
            *bytes -= filed;
            self.in_files += filed;
        }
        self.planned_peak -= self.in_files;
        let is_filed = |name: &str| state.variables().iter().any(|x| x.off_chip && x.name == name);
        self.held.retain(|block| !is_filed(&block.name));
    }

    /// Adds memory that the owner of the plans holds for their sake.
    pub fn add_part(&mut self, name: &'static str, bytes: usize) {
        self.parts.insert(self.parts.len() - 1, (name, bytes));
        self.planned_peak += bytes;
    }

    /// Sets the peak against the budget of `options`, and asks for `remedies` for any excess.
    pub fn compare_with(
        &mut self,
        options: &ProfileOptions,
        remedies: impl FnOnce(usize) -> Result<Vec<HostRemedy>>,
    ) {
        let exceeded_limit = memory::limit().ok().filter(|&limit| limit < self.planned_peak);
        self.budget = options.host_memory.or(exceeded_limit).map(|bytes| {
            let excess = self.planned_peak.saturating_sub(bytes);
            let found = if excess > 0 { remedies(excess) } else { Ok(Vec::new()) };
            Budget { bytes, remedies: found.map_err(|error| on_one_line(&error.to_string())) }
        });
    }

    /// The temporaries at the peak, the largest first.
    pub(super) fn at_peak(&self) -> Vec<&Block> {
        let live = self.temporaries.iter().filter(|x| (x.start..x.end).contains(&self.peak));
        let mut blocks: Vec<&Block> = live.map(|lifetime| &lifetime.block).collect();
        blocks.sort_by_key(|block| Reverse(block.bytes));
        blocks
    }
}

/// The names and the sizes of the temporaries at the peak of one replica, the largest first.
pub(crate) fn largest_temporaries(plan: &Plan) -> Vec<(String, usize)> {
    let mut schedule = Schedule::default();
    schedule.add(plan, 1, &|_, _| None);
    let live = schedule.live_bytes();
    let peak = (0..live.len()).rev().max_by_key(|&at| live[at]).unwrap_or(0);
    let at_peak = schedule.lifetimes.into_iter().filter(|x| (x.start..x.end).contains(&peak));
    let mut found: Vec<_> = at_peak.map(|x| (x.block.name, x.block.bytes)).collect();
    found.sort_by_key(|(_, bytes)| Reverse(*bytes));
    found
}

/// A plan's variables, and the `wanted` of its constants. Those have no name but their reader's.
fn held_by(Recorded { plan, replicas, .. }: &Recorded, mut wanted: Vec<bool>) -> Vec<Block> {
    let variables = plan.main().parameters_with(Role::State).map(|variable| Block {
        name: variable.name.clone(),
        ty: variable.ty.to_string(),
        bytes: variable.ty.bytes() * replicas,
    });
    let mut blocks: Vec<Block> = variables.collect();
    for step in plan.segments.iter().flat_map(|segment| &segment.steps) {
        for operand in &step.operands {
            let Place::Weight(index) = operand.place else { continue };
            if std::mem::take(&mut wanted[index]) {
                let reader = step.parts.iter().find_map(|part| part.origin.description());
                blocks.push(Block {
                    name: format!("a constant of {}", reader.map_or("the model", without_advice)),
                    ty: type_of(operand),
                    bytes: plan.weight_sizes[index],
                });
            }
        }
    }
    blocks
}
