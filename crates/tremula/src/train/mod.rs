//! Training an ONNX model: the public [`Trainer`], over the transform in `tremula-train`.

mod batch;
pub(crate) mod checkpoint;
mod estimate;
mod export;
mod head;
mod loss;
mod marks;
mod memory;
mod open;
mod optimizer;
mod pattern;
mod placement;
#[cfg(feature = "cli")]
mod preview;
mod profile;
mod program;
mod remedies;
mod rules;
mod schedule;
mod selection;
mod store;
pub(crate) mod team;
mod trainer;

pub use head::{LinearHead, Pool};
pub use loss::Loss;
pub use memory::Memory;
pub use open::TrainerOptions;
pub use optimizer::{Optimizer, with_setting};
pub use schedule::Schedule;
pub use trainer::Trainer;
