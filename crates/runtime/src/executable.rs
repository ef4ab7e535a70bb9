//! A plan joined with its weights, and checked against them.

use std::sync::Arc;

use tremula_base::{Buffer, Error, Result};

use crate::{Action, Operand, Place, Plan, Role, Segment, Step};

/// A plan that is ready to run. It holds no state, so threads can share it.
pub struct Executable {
    plan: Arc<Plan>,
    pub(crate) weights: Vec<Arc<Buffer>>,
    /// For each segment, whether all its steps are [local](Self::is_local).
    self_contained: Vec<bool>,
}

impl Executable {
    /// Joins a plan with its weights, after checking that no operand leaves its storage and that
    /// nothing read-only is written.
    ///
    /// # Safety
    /// The plan must be the compiler's, so that it keeps the contract of each kernel, and it and
    /// the weights must be for the instruction set of every runtime that runs it.
    pub unsafe fn new(plan: Plan, weights: Vec<Arc<Buffer>>) -> Result<Self> {
        if !weights.iter().map(|weight| weight.len()).eq(plan.weight_sizes.iter().copied()) {
            return Err(Error::internal("the weights are not those of the plan"));
        }
        for segment in &plan.segments {
            if let Some(step) =
                segment.steps.iter().find(|step| !is_within_bounds(&plan, segment, step))
            {
                return Err(Error::internal(format!("step {} leaves its memory", step.summary())));
            }
        }
        let mut executable = Self { plan: Arc::new(plan), weights, self_contained: Vec::new() };
        for index in 0..executable.plan.segments.len() {
            let steps = &executable.plan.segments[index].steps;
            executable.self_contained.push(steps.iter().all(|step| executable.is_local(step)));
        }
        Ok(executable)
    }

    /// The plan.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The plan, for a record that may outlive the executable.
    pub fn shared_plan(&self) -> &Arc<Plan> {
        &self.plan
    }

    /// The weights, some of which other executables may hold too.
    pub fn weights(&self) -> &[Arc<Buffer>] {
        &self.weights
    }

    /// Whether any thread can run `step` for one replica, without the host or other teams.
    pub(crate) fn is_local(&self, step: &Step) -> bool {
        match step.action {
            Action::Kernel(_) | Action::ReplicaIndex | Action::Code(..) => true,
            Action::RemoteLoad(_) | Action::RemoteStore(_) => true,
            Action::Call { segment, .. } => self.self_contained[segment],
            Action::Branch { then, otherwise } => {
                self.self_contained[then] && self.self_contained[otherwise]
            }
            Action::Load(_) | Action::Store(_) => false,
            Action::Collective(..) | Action::Pipeline(_) => false,
        }
    }

    pub(crate) fn is_self_contained(&self, segment: usize) -> bool {
        self.self_contained[segment]
    }
}

impl Plan {
    /// Whether a plan that was read from a file refers only to segments and memory that it has.
    pub fn is_well_formed(&self) -> bool {
        let is_sound = |(index, segment): (usize, &Segment)| {
            let is_sound = |step: &Step| {
                step.action.callees().iter().all(|&callee| callee < index)
                    && step.operands.iter().all(|operand| operand.layout.is_well_formed())
                    && is_within_bounds(self, segment, step)
            };
            segment.parameters.iter().all(|parameter| parameter.ty.clone().checked().is_ok())
                && segment.steps.iter().all(is_sound)
        };
        !self.segments.is_empty() && self.segments.iter().enumerate().all(is_sound)
    }
}

fn is_within_bounds(plan: &Plan, segment: &Segment, step: &Step) -> bool {
    let is_written = |index: usize| step.writes(index, &plan.segments);
    let fits = |(index, Operand { place, dtype, layout }): (usize, &Operand)| {
        let size = match *place {
            Place::Frame(offset) => segment.frame_size.checked_sub(offset),
            Place::Weight(weight) => {
                plan.weight_sizes.get(weight).copied().filter(|_| !is_written(index))
            }
            Place::Parameter(parameter) => (segment.parameters.get(parameter))
                .filter(|parameter| parameter.role != Role::Input || !is_written(index))
                .map(|parameter| parameter.ty.bytes()),
        };
        size.is_some_and(|size| layout.fits_in(size / dtype.size()))
    };
    step.operands.iter().enumerate().all(fits)
}
