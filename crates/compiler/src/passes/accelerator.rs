//! The passes that decide what any machine would compute and keep, without those that suit a CPU.

use tremula_ir::{GraphId, Op, Program, ProgramBuilder, Result};

use super::rebuild::rebuild;
use super::recompute::{self, Extent};
use super::{
    Pipelining, finish_pass, functionalised, pipeline, prepared, run_pass, simplify, transfers,
};
use crate::{Numerics, Options, Recomputation};

/// Rewrites `program` as [`optimise`](super::optimise) does, for an estimate rather than for a run.
///
/// Narrow floats stay narrow, roundings and traps are left to the hardware, attention is not fused,
/// and stages are only tagged. A budget means automatic recomputation.
pub fn optimise_for_accelerator(program: Program, options: &Options) -> Result<Program> {
    let program = functionalised(program)?;
    recompute::drop_idle_checkpoints(&program)?;
    let program = prepared(program, &Options { numerics: Numerics::default(), ..options.clone() })?;
    let run = |name, pass: &dyn Fn(GraphId) -> Result<()>| run_pass(&program, name, pass);

    if options.recomputation == Recomputation::Norms {
        recompute::tag_norms(&program);
    }
    run("unfuse", &|graph| unfuse_attention(&program, graph))?;
    // The backward pass then reads the forward pass's attention weights, and does not repeat them.
    run("simplify", &|graph| simplify::run(&program, graph))?;
    run("stages", &|graph| {
        program.edit(|x| pipeline::assign_stages(&mut x.graphs[graph.index()], options.pipelining));
        Ok(())
    })?;
    let extent = Extent::default();
    run("recompute", &|graph| recompute::run(&program, graph, options.recomputation, extent))?;
    let offloaded = options.offloaded_activations.filter(|_| options.pipelining == Pipelining::Off);
    if let Some(least_elements) = offloaded {
        recompute::offload(&program, least_elements)?;
        finish_pass(&program, "offload")?;
    }
    run("transfers", &|graph| {
        transfers::run(&program, graph, options.group_host_transfers);
        Ok(())
    })?;
    Ok(program.finish())
}

fn unfuse_attention(program: &ProgramBuilder, id: GraphId) -> Result<()> {
    rebuild(program, id, |node, operands| match &node.op {
        op @ (Op::Attention(_) | Op::AttentionGradient(_)) => op.expand_unwidened(operands),
        op => program.graph(id).apply(op.clone(), operands),
    })
}
