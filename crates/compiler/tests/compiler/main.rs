//! The compiler, the kernels and the runtime together, judged by the reference interpreter.

mod bytes;
mod chains;
mod gradients;
mod harness;
mod kernels;
mod memory;
mod numerics;
mod numerics_precision;
mod numerics_speed;
mod numerics_traps;
mod plans;
mod random_graphs;
mod random_programs;
mod stored;
mod winograd;
