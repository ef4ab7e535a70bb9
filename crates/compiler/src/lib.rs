//! The compiler: a list of passes over a program, then its lowering to a plan.
//!
//! Nothing before lowering assumes a CPU, and no pass reads or copies a large weight. This crate is
//! internal and has no stable interface. Depend on `tremula`.

#![forbid(unsafe_code)]

pub mod debug;
mod lower;
mod memory_options;
pub mod numerics;
mod passes;
mod stored;
mod weights;

use tremula_ir::{Program, Result};
use tremula_kernels::Target;
use tremula_runtime::Plan;

pub use lower::code_loading_warnings;
pub use memory_options::{Recomputation, Scheduling};
pub use numerics::{
    HalfPartials, Numerics, Overflow, Precision, Traps, convert_precision,
    convert_precision_except, set_rounding_key,
};
pub use passes::Pipelining;
pub use passes::{optimise, optimise_for_accelerator, prepare};
pub use weights::Weight;

/// Large enough to hide the latency of an exchange, and small enough to stay in the cache.
const DEFAULT_BUCKET_BYTES: usize = 4 << 20;

/// The choices that change a plan.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Options {
    /// Whether a called graph is copied into its callers, where it can be fused with them.
    pub inline_calls: bool,
    /// Whether a graph's loads become one step at its start, and its stores one at its end.
    /// Otherwise each load comes just before its first use, and each store just after its value.
    pub group_host_transfers: bool,
    /// How floats are rounded, and what happens when they go wrong.
    pub numerics: Numerics,
    /// Which values of the forward pass are computed again for the backward pass.
    pub recomputation: Recomputation,
    /// How steps are ordered.
    pub scheduling: Scheduling,
    /// If set, values that the backward pass needs, and that have at least this many elements, wait
    /// for it outside the arena.
    pub offloaded_activations: Option<usize>,
    /// Whether the loop around a forward pass is cut into stages that overlap.
    pub pipelining: Pipelining,
    /// Collectives of one kind are merged into steps of up to this many bytes.
    pub bucket_bytes: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            inline_calls: true,
            group_host_transfers: false,
            numerics: Numerics::default(),
            recomputation: Recomputation::default(),
            scheduling: Scheduling::default(),
            offloaded_activations: None,
            pipelining: Pipelining::Off,
            bucket_bytes: DEFAULT_BUCKET_BYTES,
        }
    }
}

/// A plan, and how to make each of its weights.
pub struct Compiled {
    /// The plan.
    pub plan: Plan,
    /// One for each of the plan's weights.
    pub weights: Vec<Weight>,
}

/// Compiles `program` for one instruction set.
pub fn compile(program: Program, options: &Options, target: Target) -> Result<Compiled> {
    let source_buffers = program.remote_buffers.len();
    let lower = |optimised: Program| lower::lower(&optimised, source_buffers, options, target);
    let Recomputation::Budget(budget) = options.recomputation else {
        return lower(optimise(program, options)?);
    };
    passes::recompute::budget::fit(budget, |recomputation, extent| {
        let options = Options { recomputation, ..options.clone() };
        lower(passes::optimise_to(extent, program.clone(), &options)?)
    })
}
