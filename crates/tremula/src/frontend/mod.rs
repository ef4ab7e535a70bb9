//! What the `popart` and `popxl` packages do that needs no Python.
//!
//! [`ModelWriter`] and [`BatchedModel`] are behind `popart`, and [`graphs`] is behind `popxl`. Both
//! lead to a program whose data moves through streams and variables, which [`Loaded`] compiles,
//! runs and reports on.

mod attributes;
mod batches;
mod checkpoint;
mod external;
pub mod graphs;
mod inlining;
mod ipu_hints;
mod loaded;
mod names;
mod placement;
mod profiling;
mod report;
mod reserved;
mod source;
mod survey;
mod traced;
mod transfers;
mod transformer;
mod writer;

pub use crate::estimate::Interface;
pub use attributes::{Attribute, NodeAttributes, Operation};
pub use batches::{BatchedModel, Flow, Training};
pub use checkpoint::{HostWeights, executable_description};
pub use ipu_hints::IpuHints;
pub use loaded::{Loaded, Settings};
pub use placement::Placement;
pub use report::Sections;
pub use source::ModelSource;
pub use survey::Print;
pub use traced::{Function, TracedModel, TracedUpdate};
pub use transfers::TransferTimes;
pub use transformer::Transformer;
pub use tremula_train as train;
pub use writer::{Listing, ModelWriter, NewNode};
