//! Tables of a plan's steps, and of the time that they took.

use tremula_base::Type;
use tremula_runtime::{Action, Pipeline, Plan, Segment, Step, Tally};

use crate::profile::{Cost, kernel_name};
use crate::sizes::format_size;
use crate::terminal::{Table, printable};

/// The operations in the products, convolutions and attention of one run.
///
/// A branch counts as its first side.
pub fn plan_flops(plan: &Plan) -> f64 {
    let flops = |segment: &Segment| segment.steps.iter().map(Step::flops).sum::<usize>() as f64;
    plan.segments.iter().zip(call_counts(plan)).map(|(segment, calls)| flops(segment) * calls).sum()
}

/// How often each segment is executed in one run.
fn call_counts(plan: &Plan) -> Vec<f64> {
    let mut counts = vec![0.0; plan.segments.len()];
    counts[plan.segments.len() - 1] = 1.0;
    for (caller, Segment { steps, .. }) in plan.segments.iter().enumerate().rev() {
        for step in steps {
            let (callees, count) = match &step.action {
                Action::Branch { then, .. } => (vec![*then], 1),
                Action::Call { count, .. } | Action::Pipeline(Pipeline { count, .. }) => {
                    (step.action.callees(), *count)
                }
                _ => continue,
            };
            callees.into_iter().for_each(|x| counts[x] += counts[caller] * count as f64);
        }
    }
    counts
}

/// Every step of every segment.
pub fn plan_table(plan: &Plan) -> String {
    let sections = plan.segments.iter().map(|segment| {
        let mut table = Table::new("><<<<");
        table.row(["step", "kernel", "result", "ops", "origin"]);
        for (index, step) in segment.steps.iter().enumerate() {
            table.row([index.to_string()].into_iter().chain(describe(plan, step)));
        }
        format!("{}\n{table}", heading(segment))
    });
    sections.collect::<Vec<_>>().join("\n")
}

/// Every step with its measured time in one run, and then the sum for each kernel.
pub fn time_table(plan: &Plan, tallies: &[Vec<Tally>]) -> String {
    let mut text = String::new();
    let mut by_kernel = indexmap::IndexMap::<&str, Cost>::new();
    for (segment, tallies) in plan.segments.iter().zip(tallies) {
        let mut table = Table::new(">>><<<<");
        table.row(["step", "ms", "GFLOP/s", "kernel", "result", "ops", "origin"]);
        for (index, (step, &tally)) in segment.steps.iter().zip(tallies).enumerate() {
            let cost = Cost::of(step, tally, 1);
            let figures = [index.to_string(), milliseconds(cost.seconds), giga(cost.flop_rate())];
            table.row(figures.into_iter().chain(describe(plan, step)));
            if let Some(name) = kernel_name(step) {
                by_kernel.entry(name).or_default().add(cost);
            }
        }
        text += &format!("{}\n{table}\n", heading(segment));
    }
    text + &kernel_table(by_kernel.into_iter().collect()).to_string()
}

fn kernel_table(mut costs: Vec<(&str, Cost)>) -> Table {
    costs.sort_by(|(_, a), (_, b)| b.seconds.total_cmp(&a.seconds));
    let total: Cost = costs.iter().map(|&(_, cost)| cost).sum();
    let mut table = Table::new("<>>>>");
    table.row(["kernel", "steps", "ms", "share", "GFLOP/s"]);
    for (name, cost) in costs.into_iter().chain([("total", total)]) {
        let (time, share) = (milliseconds(cost.seconds), percent(cost.seconds, total.seconds));
        table.row([name.into(), cost.steps.to_string(), time, share, giga(cost.flop_rate())]);
    }
    table
}

pub(crate) fn milliseconds(seconds: f64) -> String {
    format!("{:.3}", seconds * 1e3)
}

/// A rate in thousands of millions, or nothing.
pub(crate) fn giga(rate: Option<f64>) -> String {
    rate.map(|rate| format!("{:.1}", rate / 1e9)).unwrap_or_default()
}

pub(crate) fn percent(part: f64, whole: f64) -> String {
    format!("{:.1}%", 100.0 * part / whole.max(f64::MIN_POSITIVE))
}

fn heading(segment: &Segment) -> String {
    let frame = format_size(segment.frame_size as u64);
    format!("segment {} ({frame} of arena)", printable(&segment.name))
}

fn describe(plan: &Plan, step: &Step) -> [String; 4] {
    let name_of = |segment: usize| &plan.segments[segment].name;
    let name = match step.action {
        Action::Call { segment, count } => format!("call {} x{count}", name_of(segment)),
        Action::Branch { then, otherwise } => {
            format!("branch {} or {}", name_of(then), name_of(otherwise))
        }
        Action::Pipeline(Pipeline { ref stages, count }) => {
            format!("pipeline of {} parts x{count}", stages.len())
        }
        _ => kernel_name(step).unwrap_or_default().to_owned(),
    };
    let result = kernel_name(step).and(step.operands.last());
    let result = result.map(|result| Type::new(result.dtype, &result.layout.shape).to_string());
    let origin = step.parts.iter().find_map(|part| part.origin.description());
    [name, result.unwrap_or_default(), step.summary(), origin.unwrap_or_default().to_owned()]
}
