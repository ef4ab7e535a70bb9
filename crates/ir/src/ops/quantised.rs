//! Arithmetic on tensors that are quantised to bytes.

use serde::{Deserialize, Serialize};
use smallvec::smallvec;

use super::{MatMul, Primitive, Types, arity, one, require_type};
use crate::{ByteScale, DType, Error, Expr, Result, Scalar, Tensor, Type, ensure};

/// Gives float32 elements as uint8 on the [`ByteScale`] that spans them and zero, then the step and
/// the zero of that scale. A NaN makes the step NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Quantise;

impl Primitive for Quantise {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = arity(operands)?;
        require_type(x, &x.with_dtype(DType::F32), "the tensor to quantise")?;
        Ok(smallvec![
            x.with_dtype(DType::U8),
            Type::new(DType::F32, &[]),
            Type::new(DType::U8, &[])
        ])
    }

    fn evaluate(&self, x: &[Tensor], _: &[Type]) -> Result<Vec<Tensor>> {
        let elements = x[0].as_slice::<f32>()?;
        let low = elements.iter().copied().fold(0.0, f32::min);
        let high = elements.iter().copied().fold(0.0, f32::max);
        let has_nan = elements.iter().any(|x| x.is_nan());
        let scale = ByteScale::spanning(low, if has_nan { f32::NAN } else { high });
        let bytes: Vec<u8> = elements.iter().map(|&x| scale.byte(x)).collect();
        let (step, zero) = (Tensor::new(&[], &[scale.step])?, Tensor::new(&[], &[scale.zero])?);
        Ok(vec![Tensor::new(x[0].shape(), &bytes)?, step, zero])
    }
}

/// `(a - a_zero) · (b - b_zero)` in int32, which wraps.
///
/// The operands are `a: uint8[m, k]`, `b: int8[k, n]`, `a_zero: uint8[]` and, unless it is all
/// zeros, `b_zero: int8[n]`. The shared axis is not empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ByteProduct;

impl Primitive for ByteProduct {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [a, b, a_zero] = arity(&operands[..operands.len().min(3)])?;
        let (&[m, k @ (1..)], &[_, n]) = (&a.shape[..], &b.shape[..]) else {
            return Err(Error::invalid(format!("cannot multiply {a} by {b}")));
        };
        require_type(a, &Type::new(DType::U8, &[m, k]), "the left operand")?;
        require_type(b, &Type::new(DType::I8, &[k, n]), "the right operand")?;
        require_type(a_zero, &Type::new(DType::U8, &[]), "the left zero point")?;
        ensure!(operands.len() <= 4, "expected at most 4 operands, found {}", operands.len());
        for b_zero in &operands[3..] {
            require_type(b_zero, &Type::new(DType::I8, &[n]), "the right zero point")?;
        }
        one(Type::new(DType::I32, &[m, n]))
    }

    fn evaluate(&self, x: &[Tensor], results: &[Type]) -> Result<Vec<Tensor>> {
        let centred = |matrix: &Tensor, zeros: Option<&Tensor>| {
            let zero = |i: usize| zeros.map_or(0, |x| x.get(i % x.ty().count()).to_i64());
            let element = |i: usize| Ok(Scalar::from(matrix.get(i).to_i64() - zero(i)));
            Tensor::from_fn(matrix.ty().with_dtype(DType::I32), element)
        };
        MatMul.evaluate(&[centred(&x[0], x.get(2))?, centred(&x[1], x.get(3))?], results)
    }
}

impl Expr<'_> {
    /// The bytes, the step and the zero that [`Quantise`] gives.
    pub fn quantise(self) -> Result<[Self; 3]> {
        let results = self.builder.apply(Quantise, &[self])?;
        Ok([results[0], results[1], results[2]])
    }
}
