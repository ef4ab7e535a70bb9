//! The steps of all recorded plans, as one list.

use serde::Serialize;
use tremula_base::{Phase, Tags, Type};
use tremula_runtime::Step;

use super::layers::without_advice;
use super::{Cost, Recorder, kernel_name};

/// A row for each step that does work of its own.
#[derive(Serialize)]
#[serde(transparent)]
pub(super) struct Steps {
    pub rows: Vec<StepRow>,
    /// The row of each step of each segment of each plan.
    #[serde(skip)]
    indices: Vec<Vec<Vec<Option<usize>>>>,
}

#[derive(Serialize)]
pub(super) struct StepRow {
    pub kernel: &'static str,
    /// Such as `MatMul+Add+Gelu`.
    pub ops: String,
    /// The place in the user's model of the first of them.
    pub origin: String,
    /// The type of the last operand.
    pub result: String,
    pub pass: Pass,
    /// The index of the layer that it is charged to.
    pub layer: usize,
    #[serde(flatten)]
    pub cost: Cost,
}

/// The part of a training step that a step belongs to. All of inference is forward.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Pass {
    Forward,
    Recomputed,
    Backward,
    Update,
    /// Transfers and collectives, whatever they serve.
    Exchange,
}

impl Pass {
    pub const ALL: [Self; 5] =
        [Self::Forward, Self::Recomputed, Self::Backward, Self::Update, Self::Exchange];

    fn of(step: &Step, place: &str, Tags { phase, recompute, .. }: Tags) -> Self {
        match phase {
            _ if !matches!(step.action, tremula_runtime::Action::Kernel(_)) => Self::Exchange,
            // The nodes of a `popxl` program have no phases.
            Phase::Other if place.starts_with("the gradient of ") => Self::Backward,
            Phase::Other | Phase::Forward => Self::Forward,
            Phase::Backward if recompute => Self::Recomputed,
            Phase::Backward => Self::Backward,
            Phase::Update => Self::Update,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::Recomputed => "recomputed",
            Self::Backward => "backward",
            Self::Update => "update",
            Self::Exchange => "exchange",
        }
    }
}

impl Steps {
    pub fn new(recorder: &Recorder) -> Self {
        let mut rows = Vec::new();
        let mut add = |(step, &tally)| {
            rows.push(StepRow::new(step, Cost::of(step, tally, recorder.runs))?);
            Some(rows.len() - 1)
        };
        let mut indices = Vec::new();
        for recorded in &recorder.plans {
            let segments = recorded.plan.segments.iter().zip(&recorded.tallies);
            let each = segments.map(|(x, sums)| x.steps.iter().zip(sums).map(&mut add).collect());
            indices.push(each.collect());
        }
        Self { rows, indices }
    }

    /// The row of a step, unless it only calls others.
    pub fn row(&self, plan: usize, segment: usize, step: usize) -> Option<usize> {
        self.indices[plan][segment][step]
    }
}

impl StepRow {
    fn new(step: &Step, cost: Cost) -> Option<Self> {
        let origin = step.parts.iter().map(|x| &x.origin).find(|x| x.description().is_some());
        let result = step.operands.last().map(|x| Type::new(x.dtype, &x.layout.shape).to_string());
        let place = origin.and_then(|x| x.description()).map_or("", without_advice);
        Some(Self {
            kernel: kernel_name(step)?,
            ops: step.summary(),
            origin: place.to_owned(),
            result: result.unwrap_or_default(),
            pass: Pass::of(step, place, origin.map(|x| x.tags()).unwrap_or_default()),
            layer: 0,
            cost,
        })
    }
}
