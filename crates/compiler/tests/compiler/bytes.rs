//! The kernels on quantised tensors, which are exact on every instruction set.

use fastrand::Rng;
use tremula_ir::ops::ByteProduct;
use tremula_ir::*;

use crate::harness::Case;

fn any_bytes(rng: &mut Rng, ty: &Type) -> Tensor {
    let bytes: Vec<u8> = (0..ty.count()).map(|_| rng.u8(..)).collect();
    Tensor::from_bytes(ty.dtype, &ty.shape, &bytes).unwrap()
}

/// A case whose bytes take their whole range, in which a sum of two products overflows 16 bits.
fn case(build: impl FnOnce(Builder<'_>) -> Result<Vec<Expr<'_>>>) -> Case {
    let (program, mut rng) = (ProgramBuilder::default(), Rng::with_seed(0));
    for output in build(program.main()).unwrap() {
        program.main().output("y", output).unwrap();
    }
    let mut case = Case::new(program.finish(), &mut rng);
    for input in case.inputs.iter_mut().filter(|input| input.dtype().size() == 1) {
        *input = any_bytes(&mut rng, input.ty());
    }
    case
}

fn input<'p>(builder: Builder<'p>, dtype: DType, shape: &[usize]) -> Result<Expr<'p>> {
    builder.input("x", Type::new(dtype, shape))
}

#[test]
fn products_of_bytes() {
    let sizes = [(1, 1101, 130), (7, 1, 1), (13, 602, 49), (150, 9, 96), (31, 64, 200)];
    for (m, k, n) in sizes {
        for (is_constant, has_zeros) in [(true, true), (true, false), (false, true)] {
            case(|b| {
                let right = match is_constant {
                    true => b.constant(any_bytes(
                        &mut Rng::with_seed(1),
                        &Type::new(DType::I8, &[k, n]),
                    )),
                    false => input(b, DType::I8, &[n, k])?.transpose_matrices()?,
                };
                let mut x = vec![input(b, DType::U8, &[m, k])?, right, input(b, DType::U8, &[])?];
                x.extend(has_zeros.then(|| input(b, DType::I8, &[n])).transpose()?);
                let sums = b.apply_one(ByteProduct, &x)?;
                x[0] = input(b, DType::U8, &[k, m])?.transpose_matrices()?;
                let scaled = b.apply_one(ByteProduct, &x)?.cast(DType::F32)?;
                let scaled = ((scaled * input(b, DType::F32, &[n]))? + input(b, DType::F32, &[n]))?;
                Ok(vec![sums, (scaled + input(b, DType::F32, &[m, n]))?.max(0.0)?])
            })
            .check("product of bytes", 1e-6);
        }
    }
}

#[test]
fn quantising_and_converting_bytes() {
    for count in [0, 1, 67, 70_001] {
        case(|b| {
            let mut outputs = input(b, DType::F32, &[count])?.quantise()?.to_vec();
            for dtype in [DType::U8, DType::I8] {
                let wide = (input(b, dtype, &[count])?.cast(DType::F32)? * 0.5)?;
                outputs.extend([wide, (wide + 3.0)?.unary(Unary::Round)?.cast(dtype)?]);
            }
            Ok(outputs)
        })
        .check("quantising", 0.0);
    }
}
