//! An estimate of the memory and the cycles that a program would need on IPUs. Nothing is run.
//!
//! The program is [ordered](order) and unrolled into a [trace] of steps over tensors, which are
//! [placed](placement) on IPUs. Each step gets its [cost](costs), a product's from a [planner]. Its
//! [code] and the [lifetimes] of its tensors are then mapped to [tiles].
//!
//! `docs/ipu-estimate.md` is the manual. This crate is internal and has no stable interface. Depend
//! on `tremula`.

#![forbid(unsafe_code)]

mod calibration;
mod code;
mod costs;
mod lifetimes;
mod machine;
mod order;
mod placement;
mod planner;
mod product;
mod report;
mod settings;
mod tiles;
mod timing;
mod trace;

use tremula_ir::{Program, Result};

pub use self::calibration::Constants;
pub use self::machine::{Chip, Machine};
pub use self::report::{
    Accuracy, Breakdown, Cycles, Estimate, Ipu, Layer, LiveTensor, Remedy, Use,
};
pub use self::settings::{ForProducts, LayerSettings, Settings, WhatIf};

/// Estimates one run of `program`, which must be free of mutation and not yet cut into a pipeline.
///
/// Its types are taken as they are, and its stages and phases from the tags of its nodes.
pub fn estimate(program: &Program, settings: &Settings) -> Result<Estimate> {
    estimate_with(program, settings, &Constants::FITTED)
}

/// As [`estimate`], with other constants than the fitted ones.
pub fn estimate_with(
    program: &Program,
    settings: &Settings,
    constants: &Constants,
) -> Result<Estimate> {
    let machine = settings.machine()?;
    let model = Model { machine: &machine, settings, constants };
    let mut trace = trace::Trace::of(program, settings)?;
    let ipus = placement::place(&mut trace, settings)?;
    let mut costs = costs::of_steps(&trace, model);
    let code = code::Code::of(&trace, &mut costs, model);
    let layout = lifetimes::Layout::of(&trace, &code, &mut costs, ipus, model);
    let busy = timing::by_ipu(&trace, &costs, ipus);
    let describe =
        |(ipu, cycles)| Ipu { cycles, ..tiles::fill(&trace, &costs, &layout, ipu, model) };
    let layers = timing::by_layer(&trace, &costs);
    let remote = program.remote_buffers.iter().map(|x| x.ty.bytes() as u64 * x.entries as u64);
    Ok(Estimate {
        replicas: program.replicas,
        assumptions: settings.described(),
        ipus: busy.into_iter().enumerate().map(describe).collect(),
        off_chip_bytes: layout.off_chip_bytes + remote.sum::<u64>(),
        cycles: timing::elapsed(&trace, &costs, ipus, &machine),
        accuracy: calibration::accuracy(&layers),
        layers,
        remedies: Vec::new(),
        advice: None,
        machine,
    })
}

/// What every part of an estimate is made under.
#[derive(Clone, Copy)]
struct Model<'a> {
    machine: &'a Machine,
    settings: &'a Settings,
    constants: &'a Constants,
}
