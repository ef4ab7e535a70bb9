//! ONNX: from a model file to Tremula's IR, and back to a file with new weights.
//!
//! [`Model`] does the work that no shape affects, once: it parses, inlines functions, resolves
//! names, orders nodes and refuses what is not supported. [`Model::specialise`] then builds a
//! program for given inputs, and [`Model::import`] appends the model to a graph of another program.
//! A model whose shapes depend on its data is run in [pieces](staged).
//! Each ONNX op is a short function over the IR's builder, listed in [`operators`].
//! [`write`](mod@write) edits a model and writes it back.
//!
//! This crate is internal and has no stable interface. Depend on `tremula`.

#![deny(unsafe_code)]

mod body;
mod frame;
mod infer;
mod load;
mod mode;
mod model;
mod node;
pub mod notes;
mod ops;
mod packing;
pub mod proto;
mod signature;
mod specialise;
pub mod staged;
mod usage;
pub mod write;

pub use infer::{Fact, infer_node};
pub use load::{Source, dtype_from_onnx, dtype_to_onnx};
pub use mode::{Imported, Mode};
pub use model::{Model, Summary};
pub use ops::{Domain, Operator, find as find_operator, operators, pieces};
pub use signature::{Declaration, Dim, Given};
pub use specialise::Specialised;
pub use usage::Usage;
