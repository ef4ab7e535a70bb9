//! The passes over programs, and the order in which they run.

mod accelerator;
mod bucket;
mod dead_code;
mod fold;
pub(crate) mod functionalise;
mod inline;
mod legalise;
pub(crate) mod pattern;
mod pipeline;
pub(crate) mod rebuild;
mod recognise;
pub(crate) mod recompute;
mod simplify;
mod sink;
mod transfers;

use tremula_ir::{GraphId, Program, ProgramBuilder, Result, interrupt, verify};

pub use self::accelerator::optimise_for_accelerator;
pub use self::pipeline::Pipelining;
use self::recompute::Extent;
use crate::numerics::spell_out;
use crate::{Numerics, Options, Recomputation, debug};

/// Rewrites `program` into the form that is differentiated: without mutation, with its calls
/// inlined, its constants folded and its composites recognised. Inputs and outputs keep their
/// order and names; a variable that is written gains an output that updates it.
pub fn prepare(program: Program) -> Result<Program> {
    prepared(functionalised(program)?, &Options::default()).map(ProgramBuilder::finish)
}

/// This comes first, because every other pass takes equal values to be interchangeable.
fn functionalised(program: Program) -> Result<ProgramBuilder> {
    verify(&program)?;
    let program = ProgramBuilder::from(program);
    functionalise::run(&program)?;
    finish_pass(&program, "functionalise")?;
    Ok(program)
}

fn prepared(program: ProgramBuilder, options: &Options) -> Result<ProgramBuilder> {
    let run = |name, pass: &dyn Fn(GraphId) -> Result<()>| run_pass(&program, name, pass);

    // Before any rewrite, so that every node of the model rounds and traps, inlined or not.
    if !options.numerics.rounds_as_kernels_do() {
        spell_out(&program, options.numerics)?;
        finish_pass(&program, "numerics")?;
    }
    if options.inline_calls {
        let copies = program.program().code_copies();
        run("inline", &|graph| inline::run(&program, graph, &copies))?;
    }
    // Patterns are matched on folded constants, merged views and exact use counts.
    run("simplify", &|graph| simplify::run(&program, graph))?;
    run("recognise", &|graph| recognise::run(&program, graph))?;
    Ok(program)
}

/// Rewrites `program` into the form that is lowered: prepared, with every product and composite in
/// float32, and with what is recomputed spelled out. Only [`compile`](crate::compile) can fit a
/// budget, which here means automatic recomputation.
pub fn optimise(program: Program, options: &Options) -> Result<Program> {
    optimise_to(Extent::default(), program, options)
}

/// As [`optimise`], with automatic recomputation going as far as `extent`.
pub(crate) fn optimise_to(extent: Extent, program: Program, options: &Options) -> Result<Program> {
    let program = functionalised(program)?;
    recompute::drop_idle_checkpoints(&program)?;
    let program = prepared(program, options)?;
    let run = |name, pass: &dyn Fn(GraphId) -> Result<()>| run_pass(&program, name, pass);

    // After recognition, which would otherwise have to see through casts. With IEEE numerics, all
    // there is to spell out is that a product and its epilogue round once.
    spell_out(&program, Numerics::default())?;
    if options.recomputation == Recomputation::Norms {
        recompute::tag_norms(&program);
    }
    run("legalise", &|graph| legalise::run(&program, graph, options.numerics))?;
    sink::run(&program)?;
    finish_pass(&program, "sink")?;
    // Those three leave arithmetic on constants behind.
    run("simplify", &|graph| simplify::run(&program, graph))?;
    run("stages", &|graph| {
        program.edit(|x| pipeline::assign_stages(&mut x.graphs[graph.index()], options.pipelining));
        Ok(())
    })?;
    // After the last merging of equal nodes, which would undo it.
    run("recompute", &|graph| recompute::run(&program, graph, options.recomputation, extent))?;
    if options.pipelining != Pipelining::Off {
        run("pipeline", &|graph| pipeline::run(&program, graph))?;
    }
    // After pipelining, since a remote buffer has room for one micro-batch only.
    if let Some(least_elements) = options.offloaded_activations {
        recompute::offload(&program, least_elements)?;
        finish_pass(&program, "offload")?;
    }
    if program.program().replicas > 1 {
        run("bucket", &|graph| bucket::run(&program, graph, options.bucket_bytes))?;
    }
    run("transfers", &|graph| {
        transfers::run(&program, graph, options.group_host_transfers);
        Ok(())
    })?;
    Ok(program.finish())
}

fn run_pass(
    program: &ProgramBuilder,
    name: &str,
    pass: &dyn Fn(GraphId) -> Result<()>,
) -> Result<()> {
    let graphs = program.program().callees_first(GraphId::MAIN);
    graphs.into_iter().try_for_each(pass)?;
    finish_pass(program, name)
}

fn finish_pass(program: &ProgramBuilder, name: &str) -> Result<()> {
    interrupt::check()?;
    program.edit(dead_code::remove);
    debug::dump(name, &program.program());
    if cfg!(debug_assertions) { verify(&program.program()) } else { Ok(()) }
}
