//! Compiles ONNX models ahead of time and runs or trains them on the CPU.
//!
//! ```no_run
//! use tremula::{SessionOptions, TensorRef};
//!
//! let session = SessionOptions::new().threads(2).open("resnet18.onnx")?;
//!
//! let pixels = vec![0.0f32; 3 * 224 * 224];
//! let outputs = session.run([("input", TensorRef::new(&[1, 3, 224, 224], &pixels)?)])?;
//!
//! let logits: &[f32] = outputs["logits"].as_slice()?;
//! # Ok::<(), tremula::Error>(())
//! ```
//!
//! A [`Session`] runs a model, and a [`Trainer`] trains one. [`Tensors`] holds outputs, and reads
//! and writes `.npy`, `.npz` and `.safetensors` files. Warnings go to the `log` crate.

mod cache;
#[cfg(feature = "cli")]
mod cli;
mod engine;
mod estimate;
mod files;
#[doc(hidden)]
pub mod frontend;
mod info;
mod model_builder;
mod options;
mod panics;
mod plans;
mod profile;
mod rename;
mod report;
mod scaling;
mod session;
mod staged;
mod tensors;
mod terminal;
mod train;
mod weights;

use tremula_base::sizes;

pub use info::{Dim, TensorInfo};
pub use model_builder::{Attribute, ModelBuilder};
pub use options::{LossScale, Options, Overflow, Precision, Trap};
pub use profile::{LayerProfile, Profile, ProfileOptions};
pub use scaling::{Offload, Recompute, StepOrder};
pub use session::{Session, SessionOptions};
pub use tensors::Tensors;
pub use train::{LinearHead, Loss, Memory, Optimizer, Pool, Schedule, Trainer, TrainerOptions};
pub use tremula_base::{DType, Element, Error, ErrorKind, Result, Tensor, TensorRef, bf16, f16};

/// What Tremula's own front ends build on. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use {
        tremula_aten as aten, tremula_compiler as compiler, tremula_hlo as hlo, tremula_ipu as ipu,
        tremula_ir as ir, tremula_kernels as kernels, tremula_mpi as mpi, tremula_onnx as onnx,
        tremula_runtime as runtime,
    };

    pub use crate::cache::{Cache, Entry, Kind};
    #[cfg(feature = "cli")]
    pub use crate::cli::run_command;
    pub use crate::engine::{Engine, Event};
    pub use crate::panics::{catch_panic, silence_panics};
    pub use crate::rename::{write_by_rename, write_durably};
    pub use crate::report::{plan_flops, plan_table, time_table};
    pub use crate::sizes::{format_size, parse_size};
    pub use crate::terminal::{Table, log_warnings_to_stderr, printable};
    pub use crate::train::with_setting;
}
