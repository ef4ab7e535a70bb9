//! Running the steps of a plan, on one replica or on several in lock step.
//!
//! The calling thread walks the plan for all of the process's replicas at once. A stretch of steps
//! that need nothing from outside goes to a team of threads for each replica. Transfers and
//! collectives come between such stretches, on the calling thread. So no thread ever waits for
//! another replica: any number runs on any number of cores, and ones that part ways are an error
//! rather than a hang.

use std::ops::Range;
use std::time::Instant;

use smallvec::SmallVec;
use tremula_base::{Error, Result, interrupt};
use tremula_kernels::{Context, Threads, View};

use crate::code::Residence;
use crate::collective::Meeting;
use crate::timing::{Team, Timers, Work};
use crate::{Action, Executable, Host, Operand, Pipeline, Place, Port, Runtime, Stage, Step};

pub(crate) type Addresses = SmallVec<[*mut u8; 16]>;

/// The memory of one run of one segment on one replica.
#[derive(Clone)]
pub(crate) struct Frame<'a> {
    pub(crate) replica: usize,
    pub(crate) base: *mut u8,
    pub(crate) parameters: Addresses,
    pub(crate) remote: &'a [*mut u8],
}

// SAFETY: a frame only holds addresses. Steps that run at the same time belong to different
// replicas, which write to no shared memory, or to stages of a pipeline, which the compiler keeps
// apart.
unsafe impl Sync for Frame<'_> {}

type Frames<'a> = SmallVec<[Frame<'a>; 1]>;

/// What all threads of a run share.
pub(crate) struct Shared<'a> {
    pub(crate) runtime: &'a Runtime,
    pub(crate) executable: &'a Executable,
    /// Those of this process.
    pub(crate) replicas: Range<usize>,
    pub(crate) timers: Option<Timers>,
    pub(crate) code: Residence<'a>,
}

/// One thread's walk through the plan.
pub(crate) struct Run<'a, 'h> {
    shared: &'a Shared<'a>,
    threads: &'a dyn Threads,
    /// The same threads, if the run is timed.
    team: Option<&'a Team<'a>>,
    host: Option<&'h mut dyn Host>,
}

impl<'a, 'h> Run<'a, 'h> {
    pub(crate) fn new(
        shared: &'a Shared<'a>,
        threads: &'a dyn Threads,
        team: Option<&'a Team<'a>>,
        host: Option<&'h mut dyn Host>,
    ) -> Self {
        Self { shared, threads: team.map_or(threads, |team| team), team, host }
    }

    pub(crate) fn segment(&mut self, segment: usize, frames: &[Frame]) -> Result<()> {
        // The body of a long loop may have no steps.
        interrupt::check()?;
        let Shared { executable, .. } = *self.shared;
        let steps = &executable.plan().segments[segment].steps;
        if frames.len() == 1 {
            return self.steps(segment, 0..steps.len(), frames);
        }
        let mut start = 0;
        for stretch in steps.chunk_by(|a, b| executable.is_local(a) == executable.is_local(b)) {
            let range = start..start + stretch.len();
            start = range.end;
            if executable.is_local(&stretch[0]) {
                self.shared.side_by_side(frames.len(), |index, run| {
                    run.steps(segment, range.clone(), &frames[index..=index])
                })?;
            } else {
                self.steps(segment, range, frames)?;
            }
        }
        Ok(())
    }

    fn steps(&mut self, segment: usize, range: Range<usize>, frames: &[Frame]) -> Result<()> {
        let steps = &self.shared.executable.plan().segments[segment].steps;
        // Each step starts when the one before it ends, which takes one reading of the clock.
        let mut timer = self.team.map(|team| (team, Instant::now()));
        for index in range {
            interrupt::check()?;
            let step = &steps[index];
            self.step(step, frames).map_err(|error| blame(error, step))?;
            if let Some((team, start)) = &mut timer {
                let span = team.span(segment, Work::Step(index), frames[0].replica, *start);
                team.charge(&span, index, frames.len());
                if !step.action.calls() {
                    team.show(span);
                }
                *start = span.end;
            }
        }
        Ok(())
    }

    fn step(&mut self, step: &Step, frames: &[Frame]) -> Result<()> {
        let (shared, operands) = (self.shared, &step.operands[..]);
        let mut each = frames.iter();
        match &step.action {
            Action::Kernel(kernel) => each.try_for_each(|frame| {
                let view = |x| View::new(shared.storage(x, frame), x.dtype, &x.layout);
                let views: SmallVec<[View; 24]> = operands.iter().map(view).collect();
                let context = Context { target: shared.runtime.target, threads: self.threads };
                // SAFETY: `Executable::new` checked the bounds and was promised the rest, and
                // `Runtime::run` borrows all the memory for the whole run.
                unsafe { kernel.run(context, &views) }.map_err(|x| shared.on_replica(x, frame))
            }),
            Action::Load(streams) | Action::Store(streams) => {
                streams.iter().zip(operands).try_for_each(|(&stream, operand)| {
                    frames.iter().try_for_each(|frame| self.transfer(stream, operand, frame))
                })
            }
            Action::Call { segment, count } => self.call(*segment, *count, operands, each),
            Action::Branch { then, otherwise } => {
                // SAFETY: the first operand is one Boolean, within its storage.
                let holds = |x: &&Frame| unsafe { *shared.address(&operands[0], x) != 0 };
                let (taken, others): (Vec<_>, Vec<_>) = each.partition(holds);
                self.call(*then, 1, &operands[1..], taken.into_iter())?;
                self.call(*otherwise, 1, &operands[1..], others.into_iter())
            }
            Action::Pipeline(pipeline) => self.pipeline(pipeline, operands, frames),
            Action::Collective(exchange, grouping) => {
                Meeting { shared, frames, step }.hold(*exchange, *grouping, self.threads)
            }
            &Action::Code(code, change) => each.try_for_each(|frame| {
                let replica = frame.replica - shared.replicas.start;
                shared.code.apply(replica, code, change).map_err(|x| shared.on_replica(x, frame))
            }),
            Action::ReplicaIndex => {
                for frame in each {
                    let index = shared.address(&operands[0], frame).cast::<i64>();
                    // SAFETY: the operand is one int64, within writable storage.
                    unsafe { index.write(frame.replica as i64) };
                }
                Ok(())
            }
            Action::RemoteLoad(buffer) | Action::RemoteStore(buffer) => {
                each.try_for_each(|frame| shared.remote_transfer(step, *buffer, frame))
            }
        }
    }

    fn call<'f>(
        &mut self,
        segment: usize,
        count: usize,
        operands: &[Operand],
        callers: impl Iterator<Item = &'f Frame<'f>>,
    ) -> Result<()> {
        let frame = |x: &Frame<'f>| x.callee(operands.iter().map(|y| self.shared.address(y, x)));
        let frames: Frames = callers.map(frame).collect();
        (0..if frames.is_empty() { 0 } else { count })
            .try_for_each(|_| self.segment(segment, &frames))
    }

    fn pipeline(
        &mut self,
        pipeline: &Pipeline,
        operands: &[Operand],
        frames: &[Frame],
    ) -> Result<()> {
        let (shared, Pipeline { stages, count }) = (self.shared, pipeline);
        // A stage with a collective in it runs alone, with its replicas in lock step. So does the
        // rest of its lane, whose later stages must free their stashes' rows first.
        let meeting = stages.iter().filter(|x| !shared.executable.is_self_contained(x.segment));
        let alone: SmallVec<[usize; 8]> = meeting.filter_map(|x| x.lane).collect();
        let lane_of = |x: &Stage| x.lane.filter(|lane| !alone.contains(lane));
        for tick in 0..count + stages.len() - 1 {
            let due = stages.iter().enumerate().rev().filter_map(|(delay, stage)| {
                Some((stage, tick.checked_sub(delay).filter(|iteration| iteration < count)?))
            });
            let in_lane = |lane| due.clone().filter(move |(stage, _)| lane_of(stage) == lane);
            for (stage, iteration) in in_lane(None) {
                self.stage(stage, iteration, operands, frames)?;
            }
            let mut lanes: SmallVec<[usize; 8]> =
                due.clone().filter_map(|x| lane_of(x.0)).collect();
            lanes.sort_unstable();
            lanes.dedup();
            shared.side_by_side(frames.len() * lanes.len(), |job, run| {
                let (caller, lane) = (job / lanes.len(), lanes[job % lanes.len()]);
                in_lane(Some(lane)).try_for_each(|(stage, iteration)| {
                    run.stage(stage, iteration, operands, &frames[caller..=caller])
                })
            })?;
        }
        Ok(())
    }

    fn stage(
        &mut self,
        stage: &Stage,
        iteration: usize,
        operands: &[Operand],
        callers: &[Frame],
    ) -> Result<()> {
        let frame = |caller| self.shared.stage_frame(stage, iteration, operands, caller);
        let frames: Frames = callers.iter().map(frame).collect();
        let timer = self.team.map(|team| (team, Instant::now()));
        self.segment(stage.segment, &frames)?;
        if let Some((team, start)) = timer {
            let work = Work::Stage { lane: stage.lane, iteration };
            frames.iter().for_each(|x| team.show(team.span(stage.segment, work, x.replica, start)));
        }
        Ok(())
    }

    fn transfer(&mut self, index: usize, operand: &Operand, frame: &Frame) -> Result<()> {
        let Shared { executable, replicas, .. } = self.shared;
        let stream = &executable.plan().streams[index];
        let port = Port {
            index,
            stream,
            replica: frame.replica - replicas.start,
            replicas: replicas.len(),
        };
        let (start, len) = (self.shared.address(operand, frame), operand.bytes());
        let host =
            self.host.as_mut().ok_or_else(|| Error::input("the plan's streams have no host"))?;
        // SAFETY: the operand is dense and within its storage, which is writable for a load, and
        // no kernel is running.
        unsafe {
            match stream.to_host {
                true => host.store(port, std::slice::from_raw_parts(start, len)),
                false => host.load(port, std::slice::from_raw_parts_mut(start, len)),
            }
        }
    }
}

impl<'a> Frame<'a> {
    /// The frame of a segment that is given `addresses`: its parameters, then its frame.
    fn callee(&self, addresses: impl Iterator<Item = *mut u8>) -> Self {
        let mut parameters: Addresses = addresses.collect();
        let base = parameters.pop().expect("a call has a frame");
        Self { replica: self.replica, base, parameters, remote: self.remote }
    }
}

impl Shared<'_> {
    /// Gives each of `count` jobs a team of threads. They must run local steps only.
    fn side_by_side(
        &self,
        count: usize,
        job: impl Fn(usize, &mut Run) -> Result<()> + Sync,
    ) -> Result<()> {
        let teams = &self.runtime.teams;
        let Some(timers) = &self.timers else {
            let plain =
                |index, threads: &dyn Threads| job(index, &mut Run::new(self, threads, None, None));
            return teams.side_by_side(count, &plain);
        };
        let timed = |index, threads: &dyn Threads| {
            let team = timers.team(index, threads);
            team.job(|| job(index, &mut Run::new(self, threads, Some(&team), None)))
        };
        timers.side_by_side(|| teams.side_by_side(count, &timed))
    }

    fn stage_frame<'f>(
        &self,
        stage: &Stage,
        iteration: usize,
        operands: &[Operand],
        caller: &Frame<'f>,
    ) -> Frame<'f> {
        caller.callee(stage.arguments.iter().map(|argument| {
            let whole = &operands[argument.operand];
            let row = whole.bytes() / argument.rows;
            self.address(whole, caller).wrapping_add(iteration % argument.rows * row)
        }))
    }

    fn remote_transfer(&self, step: &Step, index: usize, frame: &Frame) -> Result<()> {
        let buffer = &self.executable.plan().remote_buffers[index];
        // SAFETY: the first operand is one int64, within its storage.
        let number = unsafe { self.address(&step.operands[0], frame).cast::<i64>().read() };
        let Some(entry) = usize::try_from(number).ok().filter(|&x| x < buffer.entries) else {
            let (name, entries) = (&buffer.name, buffer.entries);
            let problem = format!("remote buffer {name:?} has no entry {number}, only {entries}");
            return Err(self.on_replica(Error::input(problem), frame));
        };
        let (near, len) = (self.address(&step.operands[1], frame), buffer.ty.bytes());
        let far = frame.remote[index].wrapping_add(entry * len);
        let (from, to) =
            if matches!(step.action, Action::RemoteLoad(_)) { (far, near) } else { (near, far) };
        // SAFETY: the entry is within the buffer, whose size `Runtime::run` checked. The operand is
        // one dense entry, in other storage.
        unsafe { std::ptr::copy_nonoverlapping(from, to, len) };
        Ok(())
    }

    fn on_replica(&self, error: Error, frame: &Frame) -> Error {
        match self.executable.plan().replicas {
            1 => error,
            _ => error.within(format_args!("replica {}", frame.replica)),
        }
    }

    fn storage(&self, operand: &Operand, frame: &Frame) -> *mut u8 {
        match operand.place {
            Place::Frame(offset) => frame.base.wrapping_add(offset),
            Place::Weight(index) => self.executable.weights[index].as_ptr().cast_mut(),
            Place::Parameter(index) => frame.parameters[index],
        }
    }

    /// The address of the operand's first element.
    pub(crate) fn address(&self, operand: &Operand, frame: &Frame) -> *mut u8 {
        self.storage(operand, frame).wrapping_add(operand.layout.offset * operand.dtype.size())
    }
}

/// Names the part of `step` that can have failed. In a fused step that is one that divides.
fn blame(error: Error, step: &Step) -> Error {
    let dividing = step.parts.iter().find(|part| matches!(&*part.op, "Div" | "Rem" | "Pow"));
    match dividing.or(step.parts.first()) {
        Some(part) => error.at(&part.origin),
        None => error,
    }
}
