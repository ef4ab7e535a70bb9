//! What each thread and each pipeline stage did in the fastest run.

use serde::Serialize;
use tremula_runtime::{MAX_SPANS, Span, Work};

use super::Recorder;
use super::steps::Steps;

/// Times are in nanoseconds, from the start of the run.
#[derive(Default, Serialize)]
pub(super) struct Timeline {
    /// In the order in which they start.
    pub steps: Vec<StepSpan>,
    pub stages: Vec<StageSpan>,
    /// The length of the run, or of the part of it that is shown.
    pub end: u64,
    /// Whether the run had too many spans to keep.
    pub is_cut: bool,
}

/// The start, the end, the row of the step, the thread and the replica. A tuple is short in JSON.
#[derive(Clone, Copy, Serialize)]
pub(super) struct StepSpan(pub u64, pub u64, pub usize, pub usize, pub usize);

#[derive(Serialize)]
pub(super) struct StageSpan {
    pub start: u64,
    pub end: u64,
    /// Such as `stage 1, backward`.
    pub name: String,
    /// The forward and the backward pass of a stage share one. Transfers have none.
    pub lane: Option<usize>,
    pub replica: usize,
    pub micro_batch: usize,
}

impl Timeline {
    pub fn new(recorder: &Recorder, steps: &Steps) -> Self {
        let Some(run) = &recorder.fastest else { return Self::default() };
        let mut timeline = Self { end: run.time.as_nanos() as u64, ..Self::default() };
        let moment = |at: std::time::Instant| (at - run.start).as_nanos() as u64;
        let spans = run.spans.iter().flat_map(|(plan, spans)| spans.iter().map(|x| (*plan, x)));
        for (count, (plan, span)) in spans.enumerate() {
            let Span { segment, replica, thread, .. } = *span;
            let (start, end) = (moment(span.start), moment(span.end));
            match span.work {
                Work::Step(step) => {
                    let row = steps.row(plan, segment, step);
                    timeline.steps.extend(row.map(|x| StepSpan(start, end, x, thread, replica)));
                }
                Work::Stage { lane, iteration: micro_batch } => {
                    let name = recorder.plans[plan].plan.segments[segment].name.clone();
                    let stage = StageSpan { start, end, name, lane, replica, micro_batch };
                    timeline.stages.push(stage);
                }
            }
            if count + 1 == MAX_SPANS {
                timeline.end = timeline.steps.iter().map(|x| x.1).fold(end, u64::max);
                timeline.is_cut = true;
                break;
            }
        }
        timeline.steps.sort_by_key(|span| span.0);
        timeline.stages.sort_by_key(|span| span.start);
        timeline
    }
}
