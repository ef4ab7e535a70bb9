//! The report's section on code: the size and the lifetime of each segment, and the peak.

use std::collections::{BTreeSet, HashMap};
use std::fmt::{self, Formatter};

use tremula_ir::CodeLocation;
use tremula_runtime::{Action, CodeStep, Plan, Segment, Step};

use crate::terminal::printable;

/// The code that is on the device, each by its index and with a location.
type Resident = BTreeSet<(usize, CodeLocation)>;

/// The bytes that a segment's steps take in a stored plan, without the names that reports use.
fn size(segment: &Segment) -> usize {
    let stored = |step: &Step| postcard::to_stdvec(&(&step.action, &step.operands));
    segment.steps.iter().filter_map(|step| stored(step).ok()).map(|bytes| bytes.len()).sum()
}

pub(super) fn section(f: &mut Formatter<'_>, plan: &Plan) -> fmt::Result {
    let sizes: Vec<usize> = plan.segments.iter().map(size).collect();
    let code_sizes = plan.code.iter().map(|code| code.segments.iter().map(|&x| sizes[x]).sum());
    let mut walk = Walk { plan, sizes: code_sizes.collect(), known: HashMap::new() };
    let (mut resident, mut timeline) = (Resident::new(), Vec::new());
    for step in &plan.main().steps {
        timeline.push(walk.step(step, &resident));
        resident.clone_from(&timeline[timeline.len() - 1].after);
    }
    writeln!(f, "\nCode, with the steps of main in which it is live:")?;
    let mut always = 0;
    for (index, segment) in plan.segments.iter().enumerate() {
        let owner = plan.code.iter().position(|code| code.segments.contains(&index));
        let mut lifetimes = Vec::new();
        if owner.is_none_or(|code| plan.code[code].is_always_live) {
            always += sizes[index];
            lifetimes.push("always live".to_owned());
        }
        for (code, location) in owner.iter().flat_map(|&x| CodeLocation::ALL.map(|at| (x, at))) {
            let steps =
                (0..timeline.len()).filter(|&at| timeline[at].ever.contains(&(code, location)));
            lifetimes
                .extend(ranges(&steps.collect::<Vec<_>>()).map(|x| format!("in {location} {x}")));
        }
        writeln!(
            f,
            "  {}: {} B, {}",
            printable(&segment.name),
            sizes[index],
            lifetimes.join("; ")
        )?;
    }
    let peak = timeline.iter().map(|stretch| stretch.peak).max().unwrap_or(0);
    writeln!(f, "  all code: {} B", sizes.iter().sum::<usize>())?;
    writeln!(f, "  live code at its peak: {} B", always + peak)
}

/// Increasing numbers as text, such as `0-2, 5-7`, unless there are none.
fn ranges(numbers: &[usize]) -> Option<String> {
    let runs = numbers
        .chunk_by(|a, b| a + 1 == *b)
        .map(|run| format!("{}-{}", run[0], run[run.len() - 1]));
    (!numbers.is_empty()).then(|| runs.collect::<Vec<_>>().join(", "))
}

/// What some steps do to the code on the device, whichever branches they take.
#[derive(Clone)]
struct Stretch {
    peak: usize,
    ever: Resident,
    after: Resident,
}

impl Stretch {
    /// Takes in what follows, or what runs instead.
    fn join(&mut self, other: Self, is_instead: bool) {
        self.peak = self.peak.max(other.peak);
        self.ever.extend(other.ever);
        self.after = if is_instead { &self.after | &other.after } else { other.after };
    }
}

struct Walk<'a> {
    plan: &'a Plan,
    sizes: Vec<usize>,
    known: HashMap<(usize, Resident), Stretch>,
}

impl Walk<'_> {
    fn holding(&self, resident: Resident) -> Stretch {
        let peak = resident.iter().map(|&(code, _)| self.sizes[code]).sum();
        Stretch { peak, ever: resident.clone(), after: resident }
    }

    fn segment(&mut self, index: usize, before: &Resident) -> Stretch {
        let key = (index, before.clone());
        if let Some(stretch) = self.known.get(&key) {
            return stretch.clone();
        }
        let mut stretch = self.holding(before.clone());
        for step in &self.plan.segments[index].steps {
            stretch.join(self.step(step, &stretch.after.clone()), false);
        }
        self.known.insert(key, stretch.clone());
        stretch
    }

    fn step(&mut self, step: &Step, before: &Resident) -> Stretch {
        let mut resident = before.clone();
        match step.action {
            Action::Code(code, CodeStep::Copy(_, to)) => _ = resident.insert((code, to)),
            Action::Code(code, CodeStep::Release(at)) => _ = resident.remove(&(code, at)),
            Action::Branch { then, otherwise } => {
                let mut stretch = self.segment(then, before);
                stretch.join(self.segment(otherwise, before), true);
                return stretch;
            }
            _ => {}
        }
        let mut stretch = self.holding(resident);
        // Each iteration of a loop after the first starts as the second does.
        let rounds = if let Action::Call { count, .. } = step.action { count.min(2) } else { 2 };
        for callee in step.action.callees().repeat(rounds) {
            stretch.join(self.segment(callee, &stretch.after.clone()), false);
        }
        stretch
    }
}
