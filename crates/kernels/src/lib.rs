//! SIMD kernels over strided memory. They know no graph, and own no threads.
//!
//! A [`Kernel`] is plain data that says what to compute; the [`View`]s given to it say where. Each
//! body is written once over the `Isa` trait and compiled for every instruction set. No result
//! depends on how the work is divided, so any number of threads gives the same bits.
//!
//! This crate is internal and has no stable interface. Depend on `tremula`.

mod activation;
mod attention;
mod attention_gradient;
mod bytes;
mod context;
mod conv;
mod copy;
mod depthwise_gradient;
mod elementwise;
mod gemm;
mod half_product;
mod indexing;
mod isa;
mod kernel;
mod math;
mod matmul;
mod pool_gradient;
mod random;
mod rounding;
mod rows;
mod scratch;
mod sequential;
mod sliding;
mod trap;
mod view;
mod windows;
mod winograd;

pub use activation::{Activation, Epilogue};
pub use attention::Attention;
pub use bytes::{ByteProduct, pack_bytes, packed_byte_count};
pub use context::{Context, Serial, Threads};
pub use copy::{copy_layouts, copy_strided};
pub use elementwise::{ElementOp, ElementProgram, Instruction, reduce_layouts};
pub use gemm::{Packing, pack_matrices, packed_count};
pub use isa::Target;
pub use kernel::Kernel;
pub use view::{View, collapse};
pub use winograd::{TileSize, Winograd, transform_filters};
