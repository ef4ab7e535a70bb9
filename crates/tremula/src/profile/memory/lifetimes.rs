//! The lives of a plan's temporaries over its schedule, with the frames of calls opened up.

use rustc_hash::FxHashMap;
use tremula_base::Type;
use tremula_kernels::Kernel;
use tremula_runtime::{Action, Operand, Pipeline, Place, Plan, Step, Temporary};

use super::{Block, Lifetime};
use crate::profile::layers::without_advice;

/// Nested calls can multiply a schedule without end. Past this length, a call is one place.
const MAX_OPENED: usize = 200_000;

#[derive(Default)]
pub(super) struct Schedule {
    pub rows: Vec<Option<usize>>,
    pub lifetimes: Vec<Lifetime>,
}

/// Gives the row of a segment's step.
type Rows<'a> = &'a dyn Fn(usize, usize) -> Option<usize>;

impl Schedule {
    /// Appends a run of `plan`.
    pub fn add(&mut self, plan: &Plan, replicas: usize, rows: Rows) {
        Walk { schedule: self, plan, replicas, rows }.segment(plan.segments.len() - 1);
    }

    pub fn live_bytes(&self) -> Vec<usize> {
        let mut changes = vec![0isize; self.rows.len() + 1];
        for Lifetime { block, start, end } in &self.lifetimes {
            changes[*start] += block.bytes as isize;
            changes[*end] -= block.bytes as isize;
        }
        let sums = changes[..self.rows.len()].iter().scan(0, |live, change| {
            *live += change;
            Some(*live as usize)
        });
        sums.collect()
    }
}

struct Walk<'a> {
    schedule: &'a mut Schedule,
    plan: &'a Plan,
    replicas: usize,
    rows: Rows<'a>,
}

impl Walk<'_> {
    fn segment(&mut self, index: usize) {
        let segment = &self.plan.segments[index];
        let mut starting = vec![Vec::new(); segment.steps.len()];
        let mut ending = starting.clone();
        for temporary in &segment.temporaries {
            starting[temporary.steps.start].push(temporary);
            ending[temporary.steps.end - 1].push(temporary);
        }
        // The lifetime of each block that is held, by its offset.
        let mut open = FxHashMap::default();
        let mut turns = starting.into_iter().zip(ending);
        for (position, step) in segment.steps.iter().enumerate() {
            let turn = if step.operands.is_empty() { None } else { turns.next() };
            let (starting, ending) = turn.unwrap_or_default();
            let is_opened = step.action.calls() && self.schedule.rows.len() < MAX_OPENED;
            self.rename_overwritten(step, &mut open);
            for temporary in starting {
                let operand =
                    step.operands.iter().position(|x| offset(x) == Some(temporary.offset));
                if !(is_opened && operand.is_some_and(|at| frames(step).contains(&at))) {
                    let block = self.describe(temporary, step, operand);
                    open.insert(temporary.offset, self.begin(block));
                }
            }
            match is_opened {
                true => self.callees(step),
                false => self.schedule.rows.push((self.rows)(index, position)),
            }
            ending.iter().filter_map(|x| open.remove(&x.offset)).for_each(|x| self.end(x));
        }
    }

    fn callees(&mut self, step: &Step) {
        let Action::Pipeline(Pipeline { stages, .. }) = &step.action else {
            return step.action.callees().into_iter().for_each(|callee| self.segment(callee));
        };
        let frames = frames(step);
        for (stage, own) in stages.iter().zip(&frames) {
            // While one stage is shown in detail, the other lanes are at work in their frames.
            let others = frames.iter().enumerate().filter(|&(at, frame)| {
                frame != own && !frames[..at].contains(frame) && step.operands[*frame].bytes() > 0
            });
            let block = |(at, &frame): (usize, &usize)| Block {
                name: format!("the frame of {}", self.plan.segments[stages[at].segment].name),
                ty: String::new(),
                bytes: step.operands[frame].bytes() * self.replicas,
            };
            let blocks: Vec<Block> = others.map(block).collect();
            let held: Vec<usize> = blocks.into_iter().map(|block| self.begin(block)).collect();
            self.segment(stage.segment);
            held.into_iter().for_each(|lifetime| self.end(lifetime));
        }
    }

    /// An elementwise step that works in place leaves another tensor in the block.
    fn rename_overwritten(&mut self, step: &Step, open: &mut FxHashMap<usize, usize>) {
        let Action::Kernel(kernel @ Kernel::Map(_)) = &step.action else { return };
        for output in &step.operands[step.operands.len() - kernel.output_count()..] {
            if let Some(lifetime) = offset(output).and_then(|offset| open.get_mut(&offset)) {
                self.end(*lifetime);
                let bytes = self.schedule.lifetimes[*lifetime].block.bytes;
                *lifetime = self.begin(Block { name: maker(step), ty: type_of(output), bytes });
            }
        }
    }

    /// The tensor that `step` puts in `temporary`, which is its operand with the given index.
    fn describe(&self, temporary: &Temporary, step: &Step, operand: Option<usize>) -> Block {
        let bytes = temporary.bytes * self.replicas;
        if let Some((name, ty)) = operand.and_then(|at| self.stash(step, at)) {
            return Block { name, ty, bytes };
        }
        // A step may fill only a part, such as one of several tensors that are joined.
        let ty = operand.map(|at| &step.operands[at]).map(|x| {
            match temporary.bytes - x.bytes().min(temporary.bytes) {
                ..tremula_base::Buffer::ALIGNMENT => type_of(x),
                _ => Type::new(x.dtype, &[temporary.bytes / x.dtype.size()]).to_string(),
            }
        });
        Block { name: maker(step), ty: ty.unwrap_or_default(), bytes }
    }

    /// The name and the type of a pipeline's operand, if it is a stash.
    fn stash(&self, step: &Step, operand: usize) -> Option<(String, String)> {
        let Action::Pipeline(pipeline) = &step.action else { return None };
        pipeline.stages.iter().find_map(|stage| {
            let segment = &self.plan.segments[stage.segment];
            let at = stage.arguments.iter().position(|x| x.operand == operand)?;
            let ty = format!("{} × {}", stage.arguments[at].rows, segment.parameters.get(at)?.ty);
            let fills = |step: &&Step| {
                step.operands.iter().any(|operand| operand.place == Place::Parameter(at))
            };
            let source = segment.steps.iter().find(fills).map_or(segment.name.clone(), maker);
            Some((format!("the stash of {source}"), ty))
        })
    }

    fn begin(&mut self, block: Block) -> usize {
        let now = self.schedule.rows.len();
        self.schedule.lifetimes.push(Lifetime { block, start: now, end: now });
        self.schedule.lifetimes.len() - 1
    }

    fn end(&mut self, lifetime: usize) {
        self.schedule.lifetimes[lifetime].end = self.schedule.rows.len();
    }
}

/// Where in the frame an operand lies, unless it is elsewhere or is empty.
fn offset(operand: &Operand) -> Option<usize> {
    let Place::Frame(offset) = operand.place else { return None };
    (operand.bytes() > 0).then_some(offset)
}

/// The operands of a step that calls which are frames: one, or one for each stage.
fn frames(step: &Step) -> Vec<usize> {
    match &step.action {
        Action::Pipeline(pipeline) => {
            pipeline.stages.iter().filter_map(|x| Some(x.arguments.last()?.operand)).collect()
        }
        _ => vec![step.operands.len() - 1],
    }
}

/// The place in the model of the step's last op, whose result the step's is.
fn maker(step: &Step) -> String {
    let origin = step.parts.iter().rev().find_map(|part| part.origin.description());
    origin.map(without_advice).map_or_else(|| step.summary(), str::to_owned)
}

/// That of what is stored, which has one element along an axis that the step broadcasts.
pub(super) fn type_of(operand: &Operand) -> String {
    let stored = |(size, stride): (usize, _)| if stride == 0 { size.min(1) } else { size };
    Type::new(operand.dtype, &operand.layout.axes().map(stored).collect::<Vec<_>>()).to_string()
}
