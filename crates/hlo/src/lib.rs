//! Imports XLA's HLO, as TensorFlow gives it before any optimisation.
//!
//! A [`Module`] is one traced function: its parameters are the arguments and then what it captured,
//! and its results are the outputs and then the next value of each variable that it writes. Feeds
//! and collectives arrive as custom calls, which `ops/markers.rs` lists.
//!
//! This crate is internal and has no stable interface. Depend on `tremula`.

#![forbid(unsafe_code)]

mod frame;
mod literal;
mod metadata;
mod module;
mod ops;
mod proto;
#[cfg(test)]
mod tests;
mod views;

pub use module::{Generated, Imported, Module, Options};
