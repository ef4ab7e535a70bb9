//! Fits the constants, and measures the error on networks that a fit has not seen.

use std::collections::BTreeSet;

use tremula_ipu::Constants;
use tremula_ir::{Result, ensure};

use crate::workloads::Workload;
use crate::{print_errors, ratios};

/// The factors by which a constant is moved, each for as long as that helps.
const STEPS: [f64; 3] = [1.5, 1.2, 1.07];

/// Scores each family with constants that were fitted to the others, and then fits all.
pub fn report(workloads: &[Workload]) -> Result<()> {
    let families: BTreeSet<&str> = workloads.iter().map(Workload::family).collect();
    ensure!(families.len() > 1, "holding rows out needs names with different first words");
    let mut scored = Vec::new();
    for family in families {
        let (unseen, seen): (Vec<_>, Vec<_>) = workloads.iter().partition(|x| x.family() == family);
        println!("fitting without the {} rows of {family:?}", unseen.len());
        let constants = fit(&seen)?;
        for workload in unseen {
            scored.push((workload, ratios(workload, &constants)?));
        }
    }
    println!("the constants that fit all rows:");
    for (name, value) in fit(&workloads.iter().collect::<Vec<_>>())?.named() {
        println!("  {name} {value:.3}");
    }
    println!("on the rows that were held out:");
    print_errors(&scored);
    Ok(())
}

/// A search along one constant at a time, from the priors. The planner's choices make the loss
/// rough, so it has no useful gradient.
pub fn fit(workloads: &[&Workload]) -> Result<Constants> {
    let mut best = Constants::PRIOR;
    let mut least = loss(workloads, &best)?;
    for step in STEPS {
        let mut is_improving = true;
        while std::mem::take(&mut is_improving) {
            for index in 0..best.named().len() {
                for factor in [step, 1.0 / step] {
                    let mut trial = best;
                    *trial.named()[index].1 *= factor;
                    let loss = loss(workloads, &trial)?;
                    if loss < least * 0.999 {
                        (best, least, is_improving) = (trial, loss, true);
                        break;
                    }
                }
            }
        }
    }
    Ok(best)
}

/// The absolute logarithms of the ratios, which a few odd rows do not sway.
fn loss(workloads: &[&Workload], constants: &Constants) -> Result<f64> {
    let of = |workload: &&Workload| {
        ratios(workload, constants).map(|x| x.cycles.ln().abs() + x.memory.ln().abs())
    };
    workloads.iter().map(of).sum()
}
