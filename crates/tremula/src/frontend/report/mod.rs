//! The summary report, printed from a plan and from its timers.
//!
//! Programs search the listing for the original's words: `Switch` opens it, `StreamCopy` is a
//! transfer, and `OnTileExecute:` is a computation. No other line may use them.

mod code;

use std::fmt::{self, Display, Formatter};

use tremula_runtime::{Action, CodeStep, Plan, Role, Step};

use crate::profile::Recorder;

/// The optional sections of a report.
#[derive(Clone, Copy)]
pub struct Sections {
    /// The steps, in the order in which they run.
    pub steps: bool,
    /// The size of each variable, weight and stream.
    pub storage: bool,
    /// The memory of each device.
    pub devices: bool,
}

pub(super) struct Report<'a> {
    pub plan: &'a Plan,
    pub sections: Sections,
    /// Empty unless a run has been timed.
    pub recorder: &'a Recorder,
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        self.overview(f)?;
        if self.sections.devices {
            let bytes = self.variable_bytes() + self.weight_bytes() + self.plan.main().frame_size;
            writeln!(f, "\nMemory by device:\n  IPU 0 (the host stands in): {bytes} B")?;
        }
        if self.sections.storage || !self.plan.code.is_empty() {
            code::section(f, self.plan)?;
        }
        if self.sections.storage {
            self.storage(f)?;
        }
        if self.sections.steps {
            writeln!(f, "\nExecution steps:\n  Switch: the program of one run")?;
            let mut listed = vec![false; self.plan.segments.len()];
            self.segment(f, self.plan.segments.len() - 1, 4, &mut listed)?;
        }
        Ok(())
    }
}

impl Report<'_> {
    fn variable_bytes(&self) -> usize {
        self.plan.main().parameters_with(Role::State).map(|variable| variable.ty.bytes()).sum()
    }

    fn weight_bytes(&self) -> usize {
        self.plan.weight_sizes.iter().sum()
    }

    fn overview(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let segments = &self.plan.segments;
        let steps: usize = segments.iter().map(|segment| segment.steps.len()).sum();
        writeln!(f, "Tremula summary. Every figure is for the host CPU; none estimates an IPU.")?;
        writeln!(f, "\nPlan:\n  graphs: {}\n  steps: {steps}", segments.len())?;
        writeln!(f, "\nMemory:\n  variables: {} B", self.variable_bytes())?;
        writeln!(f, "  constants: {} B", self.weight_bytes())?;
        writeln!(f, "  temporaries at their peak: {} B", self.plan.main().frame_size)?;
        let Recorder { runs: runs @ 1.., total, .. } = self.recorder else { return Ok(()) };
        writeln!(f, "\nTime (measured):\n  runs: {runs}\n  in all: {total:.1?}")
    }

    fn storage(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "\nStorage:")?;
        for variable in self.plan.main().parameters_with(Role::State) {
            writeln!(f, "  variable {} {}: {} B", variable.name, variable.ty, variable.ty.bytes())?;
        }
        for (index, bytes) in self.plan.weight_sizes.iter().enumerate() {
            writeln!(f, "  constant {index}: {bytes} B")?;
        }
        for stream in &self.plan.streams {
            writeln!(
                f,
                "  stream {} {}: {} B a transfer",
                stream.name,
                stream.ty,
                stream.ty.bytes()
            )?;
        }
        Ok(())
    }

    /// A segment is listed where it is first called, so nested calls cannot multiply the text.
    fn segment(
        &self,
        f: &mut Formatter<'_>,
        index: usize,
        indent: usize,
        listed: &mut [bool],
    ) -> fmt::Result {
        let segment = &self.plan.segments[index];
        if std::mem::replace(&mut listed[index], true) {
            return writeln!(f, "{:indent$}{}, as listed above", "", segment.name);
        }
        writeln!(f, "{:indent$}Sequence: {}", "", segment.name)?;
        for (position, step) in segment.steps.iter().enumerate() {
            let time = self.recorder.plans.first().map(|x| x.tallies[index][position].time);
            let time = time.map(|time| format!(" [{time:.1?} measured]"));
            self.step(f, step, &time.unwrap_or_default(), indent + 2, listed)?;
        }
        Ok(())
    }

    fn step(
        &self,
        f: &mut Formatter<'_>,
        step: &Step,
        time: &str,
        indent: usize,
        listed: &mut [bool],
    ) -> fmt::Result {
        write!(f, "{:indent$}", "")?;
        match &step.action {
            Action::Load(streams) => {
                writeln!(f, "StreamCopy from the host: {}{time}", self.names(streams))
            }
            Action::Store(streams) => {
                writeln!(f, "StreamCopy to the host: {}{time}", self.names(streams))
            }
            Action::Kernel(_) => computation(f, step, time, indent + 2),
            Action::Call { segment, count } => {
                match count {
                    1 => writeln!(f, "Call{time}")?,
                    _ => writeln!(f, "Repeat {count} times{time}")?,
                }
                self.segment(f, *segment, indent + 2, listed)
            }
            Action::Pipeline(pipeline) => {
                writeln!(f, "Pipeline of {} iterations{time}", pipeline.count)?;
                pipeline
                    .stages
                    .iter()
                    .try_for_each(|x| self.segment(f, x.segment, indent + 2, listed))
            }
            Action::Collective(exchange, grouping) => {
                let bytes: usize = step.operands.iter().map(|operand| operand.bytes()).sum();
                writeln!(f, "{exchange:?} over {} replicas: {bytes} bytes{time}", grouping.size)
            }
            &Action::Code(code, change) => {
                let name = &self.plan.code[code].name;
                match change {
                    CodeStep::Copy(None, to) => writeln!(f, "RemoteCodeLoad: {name} to {to}{time}"),
                    CodeStep::Copy(Some(from), to) => {
                        writeln!(f, "CodeCopy: {name} from {from} to {to}{time}")
                    }
                    CodeStep::Enter => writeln!(f, "CodeEntry: {name}{time}"),
                    CodeStep::Release(at) => writeln!(f, "CodeRelease: {name} from {at}{time}"),
                }
            }
            Action::ReplicaIndex => writeln!(f, "ReplicaIndex{time}"),
            Action::RemoteLoad(buffer) => {
                writeln!(f, "RemoteLoad: {}{time}", self.plan.remote_buffers[*buffer].name)
            }
            Action::RemoteStore(buffer) => {
                writeln!(f, "RemoteStore: {}{time}", self.plan.remote_buffers[*buffer].name)
            }
            Action::Branch { then, otherwise } => {
                writeln!(f, "If{time}")?;
                self.segment(f, *then, indent + 2, listed)?;
                writeln!(f, "{:indent$}Else", "")?;
                self.segment(f, *otherwise, indent + 2, listed)
            }
        }
    }

    fn names(&self, streams: &[usize]) -> String {
        let names: Vec<_> = streams.iter().map(|&index| &*self.plan.streams[index].name).collect();
        names.join(", ")
    }
}

/// A fused step has one time, and a line for each op that it does.
fn computation(f: &mut Formatter<'_>, step: &Step, time: &str, indent: usize) -> fmt::Result {
    let describe = |part: &tremula_runtime::Part| match part.origin.description() {
        Some(origin) => format!("OnTileExecute: {} (from {origin})", part.op),
        None => format!("OnTileExecute: {}", part.op),
    };
    if let [only] = &step.parts[..] {
        return writeln!(f, "{}{time}", describe(only));
    }
    writeln!(f, "Fused step of {} ops{time}", step.parts.len())?;
    step.parts.iter().try_for_each(|part| writeln!(f, "{:indent$}{}", "", describe(part)))
}
