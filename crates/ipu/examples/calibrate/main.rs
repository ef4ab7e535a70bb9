//! Scores the estimate against a simulator's figures, or fits its constants to them.
//!
//! `docs/ipu-estimate.md` describes the file and the method.

mod fit;
mod rows;
mod workloads;

use std::collections::BTreeMap;
use std::process::ExitCode;

use tremula_ipu::{Constants, estimate_with};
use tremula_ir::{Error, Result};

use self::workloads::Workload;

const USAGE: &str = "usage: make validate-ipu CSV=FILE, or make fit-ipu CSV=FILE";

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let outcome = match &arguments[..] {
        [command, file] if command == "validate" && !file.is_empty() => {
            load(file.as_ref()).and_then(|workloads| validate(&workloads))
        }
        [command, file] if command == "fit" && !file.is_empty() => {
            load(file.as_ref()).and_then(|workloads| fit::report(&workloads))
        }
        _ => Err(Error::input(USAGE)),
    };
    outcome.map_or_else(|error| fail(&error), |()| ExitCode::SUCCESS)
}

fn fail(error: &Error) -> ExitCode {
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn load(path: &std::path::Path) -> Result<Vec<Workload>> {
    let bytes = std::fs::read(path).map_err(|cause| Error::io(format!("read {path:?}"), cause))?;
    let (workloads, others) = parse(&bytes).map_err(|error| error.within(path.display()))?;
    println!("{} rows are scored", workloads.len());
    others.iter().for_each(|(op, count)| println!("{count} rows of the op {op:?} are left out"));
    Ok(workloads)
}

/// The workloads of a file, and how many rows it has of each other op.
fn parse(bytes: &[u8]) -> Result<(Vec<Workload>, BTreeMap<String, usize>)> {
    let rows = rows::read(bytes)?;
    let workloads = rows.iter().filter_map(|row| Workload::of(row).transpose());
    let workloads = workloads.collect::<Result<Vec<_>>>()?;
    if workloads.is_empty() {
        return Err(Error::input("no row is a conv, a matmul or a fully_connected"));
    }
    let mut others = BTreeMap::new();
    for op in rows.iter().map(|row| row.text("op")).filter(|op| !workloads::OPS.contains(&&**op)) {
        *others.entry(op).or_default() += 1;
    }
    Ok((workloads, others))
}

/// The estimates of a workload over its measurements.
#[derive(Clone, Copy)]
struct Ratios {
    cycles: f64,
    memory: f64,
    fullest_tile: Option<f64>,
}

fn ratios(workload: &Workload, constants: &Constants) -> Result<Ratios> {
    let estimate = estimate_with(&workload.program, &workload.settings, constants);
    let estimate = estimate.map_err(|error| error.within(format!("line {}", workload.line)))?;
    let (ipu, over) =
        (&estimate.ipus[0], |estimate: u64, found: usize| estimate as f64 / found as f64);
    Ok(Ratios {
        cycles: over(estimate.cycles.total(), workload.cycles),
        memory: over(ipu.peak_bytes, workload.memory),
        fullest_tile: workload.fullest_tile.map(|x| over(ipu.fullest_tile_bytes_with_gaps, x)),
    })
}

fn validate(workloads: &[Workload]) -> Result<()> {
    let scored = workloads.iter().map(|x| Ok((x, ratios(x, &Constants::FITTED)?)));
    let scored = scored.collect::<Result<Vec<_>>>()?;
    println!("the estimated cycles and memory, over the file's");
    for (Workload { name, settings, .. }, Ratios { cycles, memory, .. }) in &scored {
        println!("{cycles:>6.2}{memory:>6.2}  {:<5}{}", settings.chip.name(), name.escape_debug());
    }
    print_errors(&scored);
    Ok(())
}

/// Prints the errors for each op and for all, and last the two medians alone.
fn print_errors(scored: &[(&Workload, Ratios)]) {
    println!("absolute errors in percent, as the median and the 90th percentile");
    println!("{:<16}{:>5}{:>14}{:>14}{:>14}", "op", "rows", "cycles", "memory", "fullest tile");
    let errors = |op: &str, figure: fn(&Ratios) -> Option<f64>| {
        let chosen = scored.iter().filter(|(workload, _)| op == "all" || workload.op == op);
        Errors::of(chosen.filter_map(|(_, ratios)| figure(ratios)))
    };
    let figures = |op| {
        [
            errors(op, |x| Some(x.cycles)),
            errors(op, |x| Some(x.memory)),
            errors(op, |x| x.fullest_tile),
        ]
    };
    for op in workloads::OPS.into_iter().chain(["all"]) {
        let figures = figures(op);
        let cells =
            figures.iter().map(|x| format!("{:>8.1}{:>6.1}", x.quantile(0.5), x.quantile(0.9)));
        if let count @ 1.. = figures[0].0.len() {
            println!("{op:<16}{count:>5}{}", cells.collect::<String>());
        }
    }
    let [cycles, memory, _] = figures("all").map(|errors| errors.quantile(0.5));
    println!("cycles {cycles:.1} memory {memory:.1}");
}

/// Absolute percentage errors, in order.
struct Errors(Vec<f64>);

impl Errors {
    fn of(ratios: impl Iterator<Item = f64>) -> Self {
        let mut errors: Vec<f64> = ratios.map(|ratio| 100.0 * (ratio - 1.0).abs()).collect();
        errors.sort_by(f64::total_cmp);
        Self(errors)
    }

    /// It is interpolated, and NaN if there are none.
    fn quantile(&self, share: f64) -> f64 {
        let Some(last) = self.0.len().checked_sub(1) else { return f64::NAN };
        let position = share * last as f64;
        let (below, above) = (self.0[position as usize], self.0[position.ceil() as usize]);
        below + position.fract() * (above - below)
    }
}

#[cfg(test)]
mod tests;
