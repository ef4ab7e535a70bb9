//! Kernels for tensors that are quantised to bytes.

mod dot;
mod pack;
mod product;
mod quantise;

pub(crate) use pack::pack_into;
pub use pack::{pack_bytes, packed_byte_count};
pub use product::ByteProduct;
pub(crate) use quantise::quantise;
