//! A model's inference, planned for IPUs or with less memory.

use tremula_compiler::{Precision, compile, convert_precision};
use tremula_ipu::{Estimate, Settings};
use tremula_ir::{Error, Program, Result, Type};
use tremula_onnx::{Given, Model};

use super::Subject;
use super::host::{Change, Search, finer_parts};
use crate::panics::catch_panic;
use crate::profile::{Footprint, HostRemedy};
use crate::{Options, Session};

/// The estimate for a model's inference on inputs like `given`.
pub(crate) fn of_model(
    model: &Model,
    given: &[Given],
    options: &Options,
    settings: &Settings,
) -> Result<Estimate> {
    let program = |parts| catch_panic(|| program_for(model, given, parts, options.precision));
    Subject::new(program(1)?, &options.for_compiler(), settings).estimate(Some(&program))
}

impl Session {
    /// What would save `excess` bytes of the host's memory in a run on `given`.
    pub(crate) fn host_remedies(&self, given: &[Given], excess: usize) -> Result<Vec<HostRemedy>> {
        let size_under = |options: &Options| {
            let program = program_for(&self.model, given, options.accumulation, options.precision)?;
            let target = self.engine.context().target;
            Ok(Footprint::of(&compile(program, &options.for_compiler(), target)?.plan).peak(1))
        };
        let is_wide = self.options.precision == Precision::Float32;
        let candidates = [
            finer_parts(batch_size(given), 1).map(Change::SplitBatch).collect(),
            Vec::from_iter(is_wide.then_some(Change::HalfPrecision)),
            vec![Change::BestOrder],
        ];
        Search { options: &self.options, excess, size_under: &size_under }.remedies(&candidates)
    }
}

/// The first size of every input that has one. If they differ there is no batch, and it is 1.
fn batch_size(given: &[Given]) -> usize {
    let mut sizes = given.iter().filter_map(|input| input.ty.shape.first().copied());
    sizes.next().filter(|&first| sizes.all(|size| size == first)).unwrap_or(1)
}

/// The program for one of `parts` equal parts of the batch.
fn program_for(model: &Model, given: &[Given], parts: usize, to: Precision) -> Result<Program> {
    let rows = batch_size(given);
    if !rows.is_multiple_of(parts) {
        return Err(Error::input(format!("{rows} rows cannot be cut into {parts} parts")));
    }
    let part = |input: &Given| {
        let rest = input.ty.shape.get(1..).filter(|_| parts > 1)?;
        Some(input.ty.with_shape(&[&[rows / parts], rest].concat()))
    };
    let types: Vec<Option<Type>> = given.iter().map(part).collect();
    let inputs = given.iter().zip(&types);
    let inputs = inputs.map(|(x, ty)| ty.as_ref().map_or(*x, |ty| Given::of_type(x.name, ty)));
    convert_precision(model.specialise(&inputs.collect::<Vec<_>>())?.program, to)
}
