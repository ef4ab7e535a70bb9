//! Adds up the cycles of steps: for each IPU, for each layer, and for a run.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use rustc_hash::FxHashMap;
use tremula_ir::Phase;

use crate::costs::Cost;
use crate::trace::{Step, Trace};
use crate::{Cycles, Layer, Machine};

impl Cycles {
    fn scaled(self, factor: f64) -> Self {
        let [compute, exchange, sync, links, host] =
            self.by_kind().map(|(_, cycles)| (cycles as f64 * factor).round() as u64);
        Self { compute, exchange, sync, links, host }
    }
}

impl AddAssign for Cycles {
    fn add_assign(&mut self, other: Self) {
        let Self { compute, exchange, sync, links, host } = self;
        for (own, (_, more)) in
            [compute, exchange, sync, links, host].into_iter().zip(other.by_kind())
        {
            *own = own.saturating_add(more);
        }
    }
}

fn in_a_run(step: &Step, cost: &Cost) -> Cycles {
    cost.cycles.scaled(step.repeats as f64)
}

/// The cycles that each IPU spends on the steps whose indices are `counted`.
fn sums(
    trace: &Trace,
    costs: &[Cost],
    ipus: usize,
    counted: impl Fn(usize) -> bool,
) -> Vec<Cycles> {
    let mut sums = vec![Cycles::default(); ipus];
    for (_, (step, cost)) in trace.steps.iter().zip(costs).enumerate().filter(|x| counted(x.0)) {
        sums[step.ipu] += in_a_run(step, cost);
    }
    sums
}

pub(crate) fn by_ipu(trace: &Trace, costs: &[Cost], ipus: usize) -> Vec<Cycles> {
    sums(trace, costs, ipus, |_| true)
}

/// IPUs take turns, except that they update their weights at once, and that each tick of a pipeline
/// lasts as long as its slowest IPU. With IO tiles, transfers go on behind all else.
pub(crate) fn elapsed(trace: &Trace, costs: &[Cost], ipus: usize, machine: &Machine) -> Cycles {
    let slowest =
        |sums: Vec<Cycles>| sums.into_iter().max_by_key(Cycles::total).unwrap_or_default();
    let is_outside = |step| trace.pipeline_at(step).is_none();
    let is_update = |step: usize| trace.steps[step].tags().phase == Phase::Update;
    let mut total = slowest(sums(trace, costs, ipus, |x| is_outside(x) && is_update(x)));
    sums(trace, costs, ipus, |x| is_outside(x) && !is_update(x))
        .into_iter()
        .for_each(|x| total += x);
    for pipeline in &trace.pipelines {
        // Filling takes forward passes and draining backward ones: a whole tick for each stage.
        let ticks = pipeline.count as f64 + (pipeline.stages.len() - 1) as f64;
        let busy = slowest(sums(trace, costs, ipus, |step| pipeline.steps.contains(&step)));
        total += busy.scaled(ticks / pipeline.count as f64);
    }
    if machine.io_tiles > 0 {
        total.host = total.host.saturating_sub(total.total() - total.host);
    }
    total
}

pub(crate) fn by_layer(trace: &Trace, costs: &[Cost]) -> Vec<Layer> {
    let (mut groups, mut positions) = (Vec::<Vec<(&Step, &Cost)>>::new(), FxHashMap::default());
    for (step, cost) in trace.steps.iter().zip(costs).filter(|(step, _)| !step.is_hold()) {
        let position = *positions.entry((step.name(), step.ipu)).or_insert(groups.len());
        groups.resize_with(groups.len().max(position + 1), Vec::new);
        groups[position].push((step, cost));
    }
    let mut layers: Vec<Layer> = groups.iter().map(|steps| layer(steps)).collect();
    // A layer that happens to read an input first is not to blame for its transfer.
    let mut transfers = BTreeMap::<usize, u64>::new();
    for layer in layers.iter_mut().filter(|layer| layer.cycles.host > 0) {
        let sum = transfers.entry(layer.ipu).or_default();
        *sum = sum.saturating_add(std::mem::take(&mut layer.cycles.host));
    }
    layers.extend(transfers.into_iter().map(|(ipu, host)| Layer {
        name: "the transfers with the host".to_owned(),
        ipu,
        cycles: Cycles { host, ..Cycles::default() },
        temporary_tile_bytes: 0,
        split: None,
        calibrated_cycles: 0,
    }));
    layers
}

fn layer(steps: &[(&Step, &Cost)]) -> Layer {
    let (mut cycles, mut calibrated) = (Cycles::default(), Cycles::default());
    for (step, cost) in steps {
        cycles += in_a_run(step, cost);
        if cost.is_calibrated {
            calibrated += Cycles { links: 0, host: 0, ..in_a_run(step, cost) };
        }
    }
    let plans = steps.iter().filter_map(|(_, cost)| cost.plan);
    Layer {
        name: steps[0].0.name().to_owned(),
        ipu: steps[0].0.ipu,
        cycles,
        temporary_tile_bytes: steps.iter().map(|(_, cost)| cost.temporary_bytes).max().unwrap_or(0),
        split: plans.max_by_key(|plan| plan.cycles().total()).map(|plan| plan.split.to_string()),
        calibrated_cycles: calibrated.total(),
    }
}
