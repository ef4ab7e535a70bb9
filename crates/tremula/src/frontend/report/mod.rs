//! The summary report, printed from a plan and from its timers.
//!
//! Programs search the listing for the original's words: `Switch` opens it, `StreamCopy` is a
//! transfer, and `OnTileExecute:` is a computation. No other line may use them.

mod code;

use std::fmt::{self, Display, Formatter};

use tremula_runtime::{Action, CodeStep, Plan, Role, Step};

use crate::profile::{Figures, Footprint, Recorder, summary};
use crate::terminal::printable;

/// The optional sections of a report.
#[derive(Clone, Copy)]
pub struct Sections {
    /// The steps, in the order in which they run.
    pub steps: bool,
    /// The size of each variable, weight and stream.
    pub storage: bool,
    /// The memory of each device.
    pub devices: bool,
    /// The summary of a profile, with the IPU estimate.
    pub profile: bool,
}

pub(super) struct Report<'a> {
    pub plan: &'a Plan,
    pub sections: Sections,
    /// They are there if `sections` asks for the profile.
    pub figures: Option<Figures>,
    /// There is one if a run has been timed.
    pub recorder: Option<&'a Recorder>,
}

impl Display for Report<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let footprint = Footprint::of(self.plan);
        self.overview(f, &footprint)?;
        if self.sections.devices {
            let bytes = footprint.variables + footprint.constants + footprint.arena;
            writeln!(f, "\nMemory by device:\n  IPU 0 (the host stands in): {bytes} B")?;
        }
        if let Some(figures) = &self.figures {
            profile(f, figures)?;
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
    fn overview(&self, f: &mut Formatter<'_>, footprint: &Footprint) -> fmt::Result {
        let segments = &self.plan.segments;
        let steps: usize = segments.iter().map(|segment| segment.steps.len()).sum();
        writeln!(f, "Tremula summary. A figure is for the host CPU unless it is an IPU estimate.")?;
        writeln!(f, "\nPlan:\n  graphs: {}\n  steps: {steps}", segments.len())?;
        writeln!(f, "\nMemory:\n  (of one replica)\n  variables: {} B", footprint.variables)?;
        writeln!(f, "  constants: {} B", footprint.constants)?;
        writeln!(f, "  temporaries at their peak: {} B", footprint.arena)?;
        let Some(Recorder { runs, total, .. }) = self.recorder else { return Ok(()) };
        writeln!(f, "\nTime (measured):\n  runs: {runs}\n  in all: {total:.1?}")
    }

    fn storage(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "\nStorage:")?;
        for variable in self.plan.main().parameters_with(Role::State) {
            let name = printable(&variable.name);
            writeln!(f, "  variable {name} {}: {} B", variable.ty, variable.ty.bytes())?;
        }
        for (index, bytes) in self.plan.weight_sizes.iter().enumerate() {
            writeln!(f, "  constant {index}: {bytes} B")?;
        }
        for stream in &self.plan.streams {
            writeln!(
                f,
                "  stream {} {}: {} B a transfer",
                printable(&stream.name),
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
        let name = printable(&segment.name);
        if std::mem::replace(&mut listed[index], true) {
            return writeln!(f, "{:indent$}{name}, as listed above", "");
        }
        writeln!(f, "{:indent$}Sequence: {name}", "")?;
        for (position, step) in segment.steps.iter().enumerate() {
            let time = self.recorder.map(|x| x.plans[0].tallies[index][position].time);
            let time = time.map(|time| format!(" [{time:.1?} in all runs, measured]"));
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
                let name = printable(&self.plan.code[code].name);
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
                writeln!(
                    f,
                    "RemoteLoad: {}{time}",
                    printable(&self.plan.remote_buffers[*buffer].name)
                )
            }
            Action::RemoteStore(buffer) => {
                writeln!(
                    f,
                    "RemoteStore: {}{time}",
                    printable(&self.plan.remote_buffers[*buffer].name)
                )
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
        printable(&names.join(", "))
    }
}

/// A profile's summary, and its cycles under the headings that programs look for.
fn profile(f: &mut Formatter<'_>, figures: &Figures) -> fmt::Result {
    write!(f, "\n{}", summary::sections(figures))?;
    let Ok(estimate) = &figures.ipu else { return Ok(()) };
    writeln!(f, "\nExecution:\n  Total cycles: {} (IPU estimate)", estimate.cycles.total())
}

/// A fused step has one time, and a line for each op that it does.
fn computation(f: &mut Formatter<'_>, step: &Step, time: &str, indent: usize) -> fmt::Result {
    let describe = |part: &tremula_runtime::Part| match part.origin.description() {
        Some(origin) => format!("OnTileExecute: {} (from {})", part.op, printable(origin)),
        None => format!("OnTileExecute: {}", part.op),
    };
    if let [only] = &step.parts[..] {
        return writeln!(f, "{}{time}", describe(only));
    }
    writeln!(f, "Fused step of {} ops{time}", step.parts.len())?;
    step.parts.iter().try_for_each(|part| writeln!(f, "{:indent$}{}", "", describe(part)))
}
