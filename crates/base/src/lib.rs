//! The vocabulary that every Tremula crate shares: types, tensors, errors and scalar arithmetic.
//!
//! This crate is internal and has no stable interface. Depend on `tremula`.

mod buffer;
mod byte_scale;
mod code;
mod digest;
mod dtype;
mod error;
mod fork;
pub mod interrupt;
mod layout;
pub mod memory;
mod origin;
pub mod random;
mod replicas;
pub mod rounding;
mod scalar;
pub mod sizes;
mod tensor;
pub mod tiny;
mod trap;
mod types;
mod window;

pub use buffer::Buffer;
pub use byte_scale::ByteScale;
pub use code::CodeLocation;
pub use digest::{Digest, Digester};
pub use dtype::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use fork::ForkSafeMutex;
pub use half::{bf16, f16};
pub use layout::{Layout, Span, Strides};
pub use origin::{Origin, Phase, Tags};
pub use replicas::{Exchange, Grouping};
pub use rounding::{Overflow, Rounding};
pub use scalar::{Binary, Compare, Real, Scalar, Unary};
pub use tensor::{Tensor, TensorRef};
pub use trap::{Trap, Traps, Watched};
pub use types::{Shape, Type};
pub use window::Window;

#[cfg(target_endian = "big")]
compile_error!("Tremula reads tensor files in place and needs a little-endian target");
