//! Stored plans that are not what the compiler wrote.

use tremula_compiler::{Compiled, Options, compile};
use tremula_ir::*;
use tremula_kernels::{Context, Serial, Target};

/// A loop that calls a product with a packed weight, which is derived from another constant.
const PROGRAM: &str = r#"graph "main"
  %0 = variable "x" : float32[2,2]
  Loop(body:1,count:3,by_ref:[0]) %0
graph "body"
  %0 = input "x" : float32[2,2]
  %1 = constant [1.0, 2.0, 3.0, 4.0] : float32[2,2]
  %2 = Unary(Exp) %1
  %3 = MatMul() %0 %2
  %4 = Write() %0 %3"#;

#[test]
fn no_changed_index_or_size_in_a_stored_plan_causes_a_panic() -> Result<()> {
    let (target, empty) = (Target::from_environment()?, ProgramBuilder::default().finish());
    let whole = compile(PROGRAM.parse()?, &Options::default(), target)?.to_bytes(&empty)?;
    assert_eq!(Compiled::from_bytes(&whole, &empty, target)?.weights.len(), 1);
    for index in 0..whole.len() {
        assert!(Compiled::from_bytes(&whole[..index], &empty, target).is_err());
        for byte in [0, 1, 2, 3, 9, 100] {
            let changed = [&whole[..index], &[byte], &whole[index + 1..]].concat();
            let Ok(Compiled { plan, weights }) = Compiled::from_bytes(&changed, &empty, target)
            else {
                continue;
            };
            for (weight, &size) in weights.iter().zip(&plan.weight_sizes) {
                let prepared = weight.prepare(Context { target, threads: &Serial })?;
                assert_eq!(prepared.len(), size, "with {byte} at {index}");
            }
            let callers = plan.segments.iter().enumerate();
            for (caller, step) in callers.flat_map(|(at, x)| x.steps.iter().map(move |x| (at, x))) {
                assert!(step.action.callees().iter().all(|&callee| callee < caller));
            }
        }
    }
    Ok(())
}
