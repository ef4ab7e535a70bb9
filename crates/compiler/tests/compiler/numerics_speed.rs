//! What each choice of numerics costs: the figures in `docs/numerics.md`.

use std::time::Duration;

use tremula_compiler::{Numerics, Traps};
use tremula_ir::*;
use tremula_kernels::Target;
use tremula_runtime::{Bindings, Runtime, Timing};

use crate::harness::Case;
use crate::numerics::{case, random};

/// The time in the steps of the quickest of many runs on one thread.
fn best_time(case: &Case) -> Duration {
    let target = Target::from_environment().unwrap();
    let (executable, runtime) = (case.compile(target).unwrap(), Runtime::new(Some(1), target));
    let inputs: Vec<TensorRef> = case.inputs.iter().map(Tensor::view).collect();
    let run = |_| {
        let mut times = Timing::default();
        let bindings = Bindings { inputs: &inputs, times: Some(&mut times), ..Bindings::default() };
        runtime.as_ref().unwrap().run(&executable, bindings).unwrap();
        times.steps.iter().flatten().map(|step| step.time).sum()
    };
    (0..200).map(run).min().unwrap()
}

#[test]
#[ignore = "a measurement, for a release build"]
fn numerics_speed() {
    let ieee = Numerics::default();
    let stochastic = Numerics { stochastic_rounding: true, ..ieee };
    let choices = [
        ("IEEE", ieee),
        ("saturating", Numerics::ipu()),
        ("stochastic", stochastic),
        ("all traps", Numerics { traps: Traps::ALL, ..ieee }),
        ("half partials", Numerics { half_partials: true.into(), ..ieee }),
        ("half partials, stochastic", Numerics { half_partials: true.into(), ..stochastic }),
    ];
    for dtype in [DType::F32, DType::F16, DType::BF16] {
        let inputs = [random(dtype, &[512, 512]), random(dtype, &[512, 512])];
        for (name, numerics) in choices {
            let sum = best_time(&case(numerics, &inputs, |x| Ok(vec![(x[0] + x[1])?])));
            let product = best_time(&case(numerics, &inputs, |x| Ok(vec![x[0].matmul(x[1])?])));
            println!("{dtype} {name}: sum {sum:.0?}, product {product:.2?}");
        }
    }
}
