//! The matrix product.

use serde::{Deserialize, Serialize};

use super::{Primitive, Types, arity, broadcast_shapes, one, require_same_dtype};
use crate::gradient::Backward;
use crate::{Binary, Error, Expr, Op, Result, Scalar, Shape, Tensor, Type, ensure};

/// `[.., m, k]` times `[.., k, n]`, with equal leading axes. Floats round once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MatMul;

fn require_product(a: &Type, b: &Type) -> Result<()> {
    require_same_dtype(a, b)?;
    ensure!(
        a.rank() > 0 && b.rank() > 0 && Binary::Mul.accepts(a.dtype),
        "cannot multiply {a} by {b}"
    );
    let (k_a, k_b) = (a.shape[a.rank() - 1], b.shape[b.rank().saturating_sub(2)]);
    if k_a != k_b {
        return Err(Error::invalid(format!("cannot multiply {a} by {b}: {k_a} ≠ {k_b}"))
            .hint_if(k_a == b.shape[b.rank() - 1], "the right operand may need transposing"));
    }
    Ok(())
}

impl Primitive for MatMul {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [a, b] = arity(operands)?;
        require_product(a, b)?;
        let rank = a.rank();
        ensure!(
            rank >= 2 && b.rank() == rank && a.shape[..rank - 2] == b.shape[..rank - 2],
            "{a} and {b} are not equal batches of matrices"
        );
        let mut result = a.clone();
        result.shape[rank - 1] = b.shape[rank - 1];
        one(result)
    }

    fn evaluate(&self, x: &[Tensor], results: &[Type]) -> Result<Vec<Tensor>> {
        let (a, b, rank) = (&x[0], &x[1], results[0].rank());
        let (m, k, n) = (a.shape()[rank - 2], a.shape()[rank - 1], b.shape()[rank - 1]);
        let element = |index: usize| {
            let (row, column) = (index / n, index % n);
            let pairs = (0..k).map(|i| (a.get(row * k + i), b.get((row / m * k + i) * n + column)));
            Ok(pairs.fold(Scalar::Int(0), |sum, pair| match (sum, pair) {
                (Scalar::Int(sum), (Scalar::Int(a), Scalar::Int(b))) => {
                    Scalar::Int(sum.wrapping_add(a.wrapping_mul(b)))
                }
                (sum, (a, b)) => Scalar::Float(sum.to_f64() + a.to_f64() * b.to_f64()),
            }))
        };
        Ok(vec![Tensor::from_fn(results[0].clone(), element)?])
    }
}

impl MatMul {
    pub(super) fn backward(backward: &mut Backward) -> Result<()> {
        let (a, b, dy) = (backward.operands[0], backward.operands[1], backward.cotangent(0)?);
        // This comes first, so that a weight is read for the last time before its gradient exists.
        backward.give(0, || dy.matmul(b.transpose_matrices()?))?;
        // The gradient of a weight that is stored transposed comes out in the order it is stored in.
        backward.give(1, || match is_transposed(b) {
            true => dy.transpose_matrices()?.matmul(a)?.transpose_matrices(),
            false => a.transpose_matrices()?.matmul(dy),
        })
    }
}

/// Whether `x` is, casts apart, a transpose that moves the last axis.
fn is_transposed(x: Expr) -> bool {
    let graph = x.builder.graph();
    let mut producers = std::iter::successors(graph.producer(x.id()), |node| {
        graph.producer(*node.operands.first()?)
    });
    let source = producers.find(|node| !matches!(node.op, Op::Cast(_)));
    source.is_some_and(
        |node| matches!(&node.op, Op::Transpose(op) if op.axes.last() != Some(&(x.rank() - 1))),
    )
}

impl Expr<'_> {
    /// The matrix product by NumPy's rules for vectors and for leading axes.
    pub fn matmul(self, other: Self) -> Result<Self> {
        require_product(&self.ty(), &other.ty())?;
        let (a, b) = (self.shape(), other.shape());
        let (rows, k) = (&a[..a.len() - 1], a[a.len() - 1]);
        if b.len() <= 2 {
            // All the rows meet the same matrix, so they form one product.
            let columns = &b[1..];
            let left = self.reshape(&[rows.iter().product(), k])?;
            let right = other.reshape(&[k, columns.iter().product()])?;
            return self.builder.apply_one(MatMul, &[left, right])?.reshape(&joined(rows, columns));
        }
        let (a_batch, rows) = rows.split_at(rows.len().saturating_sub(1));
        let (m, n) = (rows.iter().product(), b[b.len() - 1]);
        let batch = broadcast_shapes(a_batch, &b[..b.len() - 2])?;
        let left = self.broadcast_to(&joined(&batch, &[m, k]))?;
        let right = other.broadcast_to(&joined(&batch, &[k, n]))?;
        self.builder
            .apply_one(MatMul, &[left, right])?
            .reshape(&joined(&joined(&batch, rows), &[n]))
    }
}

/// The axes of `first`, then those of `second`.
pub(super) fn joined(first: &[usize], second: &[usize]) -> Shape {
    first.iter().chain(second).copied().collect()
}
