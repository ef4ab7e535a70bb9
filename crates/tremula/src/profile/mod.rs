//! Where a run's time and memory go.

mod cost;
mod recorder;

pub(crate) use cost::{Cost, kernel_name};
pub(crate) use recorder::Recorder;
