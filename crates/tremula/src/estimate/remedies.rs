//! Plans a program that does not fit again, with each change that might help.

use tremula_compiler::Pipelining;
use tremula_ipu::{Estimate, Remedy, Use};
use tremula_ir::{DType, Graph, Node, Op, Phase, Program};

use super::Planner;
use super::changes::Change;

/// A change is listed if it saves at least this part of the fullest tile.
const LEAST_SAVING: u64 = 200;
const MOST_IPUS: usize = 64;
const MOST_PARTS: usize = 64;

/// Each change that helps, the best first. If none is enough, then also a combination.
pub(super) fn find(planner: &mut Planner, before: &Estimate) -> Vec<Remedy> {
    let mut found: Vec<(Change, Remedy)> = candidates(planner, before)
        .into_iter()
        .filter_map(|change| mildest(planner, before, change))
        .collect();
    found.sort_by_key(|(_, remedy)| remedy.fullest_tile_bytes);
    let (changes, mut remedies): (Vec<_>, Vec<_>) = found.into_iter().unzip();
    // One that saves nothing alone may yet help another: more IPUs need more rows in a stash.
    remedies.retain(|remedy| is_worthwhile(remedy, before));
    if let Some(best) = remedies.first().filter(|best| !best.fits) {
        let together = combine(planner, before, &changes, best.fullest_tile_bytes);
        remedies.splice(0..0, together);
    }
    remedies
}

fn is_worthwhile(remedy: &Remedy, before: &Estimate) -> bool {
    remedy.saved_tile_bytes > before.fullest_tile_bytes() / LEAST_SAVING
}

/// `change` with its outcome. A batch is halved again and again, if the program then fits.
fn mildest(planner: &mut Planner, before: &Estimate, change: Change) -> Option<(Change, Remedy)> {
    let remedy = try_changes(planner, before, &[change])?;
    let further = match change {
        Change::SmallerMicroBatch(factor @ ..MOST_PARTS) => Change::SmallerMicroBatch(2 * factor),
        Change::SmallerBatch(factor @ ..MOST_PARTS) => Change::SmallerBatch(2 * factor),
        _ => return Some((change, remedy)),
    };
    let helps = is_worthwhile(&remedy, before);
    let better = (helps && !remedy.fits).then(|| mildest(planner, before, further)).flatten();
    better.filter(|(_, better)| better.fits).or(Some((change, remedy)))
}

/// Advice for a program that fixes its own batch size, so that no other can be planned.
pub(super) fn on_batch(estimate: &Estimate) -> Option<String> {
    let fullest = estimate.ipus.iter().max_by_key(|ipu| ipu.fullest_tile_bytes)?;
    let grows = |(kind, _): &&(Use, u64)| matches!(kind, Use::Activations | Use::Stashes);
    let growing: u64 = fullest.at_peak.iter().filter(grows).map(|part| part.1).sum();
    let share = 100.0 * growing as f64 / fullest.at_peak.iter().map(|x| x.1 as f64).sum::<f64>();
    (share >= 10.0).then(|| {
        format!(
            "Activations and gradients are {share:.0}% of the fullest IPU's peak. A smaller \
             micro-batch, with more gradient accumulation, shrinks the activations. That saving is \
             not planned here."
        )
    })
}

fn candidates(planner: &Planner, before: &Estimate) -> Vec<Change> {
    let subject = planner.subject;
    let trains = subject.has_node(|node| node.origin.tags().phase == Phase::Backward);
    let has_pipeline = subject.choices.options.pipelining != Pipelining::Off;
    let more_ipus = 2 * before.ipus.len();
    let all = [
        (Change::LowerProportion, true),
        (Change::HalfPrecision, has_wide_products(&subject.program)),
        (Change::HalfPartials, true),
        (Change::CopyJustInTime, true),
        (Change::CodeOnDemand, true),
        (Change::Recompute, trains && !has_pipeline),
        (Change::RecomputeStages, trains && has_pipeline),
        (Change::ShardState, trains && before.replicas > 1),
        (Change::OffChipState, trains),
        (Change::OffChipActivations, trains && !has_pipeline),
        (Change::SmallerMicroBatch(2), trains && planner.smaller.is_some()),
        (Change::SmallerBatch(2), !trains && planner.smaller.is_some()),
        (Change::MoreIpus(more_ipus), more_ipus <= MOST_IPUS && !has_pipeline),
        (Change::MoreStages(more_ipus), more_ipus <= MOST_IPUS && has_pipeline),
    ];
    let is_offered = |change: &Change| change.option_in(subject.interface).is_some();
    all.into_iter().filter(|&(_, applies)| applies).map(|x| x.0).filter(is_offered).collect()
}

/// A float16 model has float32 sums and statistics too, which it would keep.
fn has_wide_products(program: &Program) -> bool {
    let is_wide = |graph: &Graph, node: &Node| {
        matches!(node.op, Op::MatMul(_) | Op::Conv(_))
            && matches!(graph.ty(node.operands[0]).dtype, DType::F32 | DType::F64)
    };
    program.graphs.iter().any(|graph| graph.nodes().iter().any(|node| is_wide(graph, node)))
}

/// Adds `changes` to the first of them, one at a time and if they help, until the program fits.
fn combine(
    planner: &mut Planner,
    before: &Estimate,
    changes: &[Change],
    mut least_bytes: u64,
) -> Option<Remedy> {
    let (mut chosen, mut best) = (vec![changes[0]], None);
    for &change in &changes[1..] {
        chosen.push(change);
        match try_changes(planner, before, &chosen) {
            Some(remedy) if remedy.fits => return Some(remedy),
            Some(remedy)
                if remedy.fullest_tile_bytes < least_bytes - least_bytes / LEAST_SAVING =>
            {
                least_bytes = remedy.fullest_tile_bytes;
                best = Some(remedy);
            }
            _ => _ = chosen.pop(),
        }
    }
    best
}

/// A change with which the program cannot be planned is no remedy.
fn try_changes(planner: &mut Planner, before: &Estimate, changes: &[Change]) -> Option<Remedy> {
    let (mut choices, interface) = (planner.subject.choices.clone(), planner.subject.interface);
    changes.iter().for_each(|change| change.apply(&mut choices));
    let after = planner.plan(&choices).ok()?;
    let options = changes.iter().filter_map(|change| change.option_in(interface));
    Some(Remedy {
        change: changes.iter().map(|change| change.describe()).collect::<Vec<_>>().join(", and "),
        option: options.collect::<Vec<_>>().join("; "),
        fullest_tile_bytes: after.fullest_tile_bytes(),
        saved_tile_bytes: before.fullest_tile_bytes().saturating_sub(after.fullest_tile_bytes()),
        cycles: after.cycles.total(),
        fits: after.fits(),
    })
}
