//! Gives each step and each tensor an IPU, and finds the loops whose stages overlap.

use std::collections::BTreeSet;

use tremula_ir::{Error, Phase, Result};

use crate::Settings;
use crate::settings::MAX_IPUS;
use crate::trace::{Pipeline, Step, Tensor, Trace};

/// A step does not follow a tensor that is this many times smaller than another that it touches.
const NEGLIGIBLE: usize = 64;

/// A step without a stage runs where its data is. Returns the number of IPUs.
pub(crate) fn place(trace: &mut Trace, settings: &Settings) -> Result<usize> {
    let stages: BTreeSet<u16> = trace.steps.iter().filter_map(|step| step.tags().stage).collect();
    let stages: Vec<u16> = stages.into_iter().collect();
    let of_stage = |stage: u16| {
        let in_turn = match settings.ipus {
            Some(ipus) => usize::from(stage) % ipus,
            None => stages.partition_point(|&earlier| earlier < stage),
        };
        settings.stage_ipus.get(usize::from(stage)).copied().unwrap_or(in_turn)
    };
    let Trace { steps, tensors, .. } = trace;
    let mut waiting = Vec::new();
    for step in steps.iter_mut().filter(|step| !step.is_hold()) {
        let chosen = settings.layer(step.origin).ipu.or(step.tags().stage.map(of_stage));
        match chosen.or_else(|| beside_data(step, tensors)) {
            Some(ipu) => settle(step, ipu, tensors),
            None => waiting.push(step),
        }
    }
    for step in waiting.into_iter().rev() {
        settle(step, beside_data(step, tensors).unwrap_or(0), tensors);
    }
    let highest = steps.iter().map(|step| step.ipu).max().unwrap_or(0);
    if highest >= MAX_IPUS {
        return Err(Error::input(format!(
            "a replica has at most {MAX_IPUS} IPUs, so no IPU {highest}"
        )));
    }
    if settings.pipelined {
        find_pipelines(trace);
    }
    Ok(settings.ipus.unwrap_or(1).max(highest + 1))
}

fn beside_data(step: &Step, tensors: &[Tensor]) -> Option<usize> {
    let touched = step.tensors().map(|tensor| &tensors[tensor]);
    let largest = touched.clone().map(|tensor| tensor.ty.bytes()).max()?;
    let (bytes, ipu) = touched.filter_map(|x| Some((x.ty.bytes(), x.ipu?))).max()?;
    (bytes * NEGLIGIBLE >= largest).then_some(ipu)
}

fn settle(step: &mut Step, ipu: usize, tensors: &mut [Tensor]) {
    step.ipu = ipu;
    step.tensors().for_each(|tensor| _ = tensors[tensor].ipu.get_or_insert(ipu));
}

/// A pipeline is an innermost loop whose forward pass has several stages.
fn find_pipelines(trace: &mut Trace) {
    for repeat in &trace.loops {
        let tags = trace.steps[repeat.steps.clone()].iter().map(Step::tags);
        let forward = tags.filter(|tags| tags.phase == Phase::Forward);
        let stages: BTreeSet<u16> = forward.filter_map(|tags| tags.stage).collect();
        let is_outer =
            trace.pipelines.iter().any(|inner| repeat.steps.contains(&inner.steps.start));
        if stages.len() > 1 && repeat.count > 1 && !is_outer {
            let (steps, stages) = (repeat.steps.clone(), stages.into_iter().collect());
            trace.pipelines.push(Pipeline { steps, count: repeat.count, stages });
        }
    }
}
