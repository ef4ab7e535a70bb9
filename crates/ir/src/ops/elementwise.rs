//! Ops that work element by element on operands of one shape.

use serde::{Deserialize, Serialize};

use super::{Primitive, Types, arity, one, require_same_dtype, require_type};
use crate::gradient::Backward;
use crate::{
    Binary, Compare, DType, Error, Expr, Op, Operand, Result, Scalar, Shape, Tensor, Type, Unary,
    ensure,
};

fn each(ty: &Type, element: impl FnMut(usize) -> Result<Scalar>) -> Result<Vec<Tensor>> {
    Ok(vec![Tensor::from_fn(ty.clone(), element)?])
}

fn require_alike(a: &Type, b: &Type) -> Result<()> {
    require_same_dtype(a, b)?;
    ensure!(a.shape == b.shape, "the shapes of {a} and {b} differ");
    Ok(())
}

impl Primitive for Unary {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = arity(operands)?;
        ensure!(self.accepts(x.dtype), "{self:?} is not defined on {x}");
        one(x.clone())
    }

    fn evaluate(&self, x: &[Tensor], results: &[Type]) -> Result<Vec<Tensor>> {
        each(&results[0], |i| Ok(self.apply(x[0].get(i))))
    }
}

impl Primitive for Binary {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [a, b] = arity(operands)?;
        require_alike(a, b)?;
        ensure!(self.accepts(a.dtype), "{self:?} is not defined on {a}");
        one(a.clone())
    }

    fn evaluate(&self, x: &[Tensor], results: &[Type]) -> Result<Vec<Tensor>> {
        each(&results[0], |i| {
            self.apply(x[0].get(i), x[1].get(i)).ok_or_else(Error::division_by_zero)
        })
    }
}

impl Primitive for Compare {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [a, b] = arity(operands)?;
        require_alike(a, b)?;
        one(a.with_dtype(DType::Bool))
    }

    fn evaluate(&self, x: &[Tensor], results: &[Type]) -> Result<Vec<Tensor>> {
        each(&results[0], |i| Ok(self.apply(x[0].get(i), x[1].get(i)).into()))
    }
}

/// `condition ? a : b`
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Select;

impl Primitive for Select {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [condition, a, b] = arity(operands)?;
        require_alike(a, b)?;
        require_type(condition, &a.with_dtype(DType::Bool), "the condition")?;
        one(a.clone())
    }

    fn evaluate(&self, x: &[Tensor], results: &[Type]) -> Result<Vec<Tensor>> {
        each(&results[0], |i| Ok(x[if x[0].get(i).is_true() { 1 } else { 2 }].get(i)))
    }
}

impl Select {
    pub(super) fn backward(backward: &mut Backward) -> Result<()> {
        let (condition, dy) = (backward.operands[0], backward.cotangent(0)?);
        backward.give(1, || dy.where_else(condition, 0.0))?;
        backward.give(2, || dy.zero_where(condition))
    }
}

/// The operand itself, through which no gradient passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StopGradient;

impl Primitive for StopGradient {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = arity(operands)?;
        one(x.clone())
    }

    fn evaluate(&self, x: &[Tensor], _: &[Type]) -> Result<Vec<Tensor>> {
        Ok(x.to_vec())
    }
}

/// Gives its operand, and marks it as a value to keep when the forward pass is recomputed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Checkpoint;

impl Primitive for Checkpoint {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        StopGradient.infer(operands)
    }

    fn evaluate(&self, x: &[Tensor], _: &[Type]) -> Result<Vec<Tensor>> {
        Ok(x.to_vec())
    }
}

/// Converts elements, as [`Scalar::write`] defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cast {
    /// The element type of the result.
    pub to: DType,
}

impl Primitive for Cast {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = arity(operands)?;
        one(x.with_dtype(self.to))
    }

    fn evaluate(&self, x: &[Tensor], results: &[Type]) -> Result<Vec<Tensor>> {
        each(&results[0], |i| Ok(x[0].get(i)))
    }
}

/// The bits of each element, taken as another type of the same size. Booleans come from a cast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BitCast {
    /// The element type of the result.
    pub to: DType,
}

impl Primitive for BitCast {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let ([x], to) = (arity(operands)?, self.to);
        ensure!(to.size() == x.dtype.size() && to != DType::Bool, "cannot take {x} as {to}");
        one(x.with_dtype(to))
    }

    fn evaluate(&self, x: &[Tensor], _: &[Type]) -> Result<Vec<Tensor>> {
        Ok(vec![Tensor::from_bytes(self.to, x[0].shape(), x[0].as_bytes())?])
    }
}

/// The shape that NumPy's rules broadcast `a` and `b` to.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Result<Shape> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Shape::from_slice(long);
    for (size, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        ensure!(*size == other || *size == 1 || other == 1, "cannot broadcast {a:?} with {b:?}");
        if other != 1 {
            *size = other;
        }
    }
    Ok(shape)
}

/// Operands broadcast by NumPy's rules, and numbers take the type of the other operand.
impl<'p> Expr<'p> {
    fn pair(self, op: impl Into<Op>, other: impl Operand<'p>) -> Result<Self> {
        let other = other.beside(self)?;
        require_same_dtype(&self.ty(), &other.ty())?;
        let shape = broadcast_shapes(&self.shape(), &other.shape())?;
        self.builder.apply_one(op, &[self.broadcast_to(&shape)?, other.broadcast_to(&shape)?])
    }

    /// `op(self)`
    pub fn unary(self, op: Unary) -> Result<Self> {
        self.apply(op)
    }

    /// `op(self, other)`
    pub fn binary(self, op: Binary, other: impl Operand<'p>) -> Result<Self> {
        self.pair(op, other)
    }

    /// `self op other`, as Booleans.
    pub fn compare(self, op: Compare, other: impl Operand<'p>) -> Result<Self> {
        self.pair(op, other)
    }

    /// `self == other`
    pub fn equal(self, other: impl Operand<'p>) -> Result<Self> {
        self.pair(Compare::Equal, other)
    }

    /// `self < other`
    pub fn less(self, other: impl Operand<'p>) -> Result<Self> {
        self.pair(Compare::Less, other)
    }

    /// `self > other`
    pub fn greater(self, other: impl Operand<'p>) -> Result<Self> {
        other.beside(self)?.less(self)
    }

    /// Which elements are NaN.
    pub fn is_nan(self) -> Result<Self> {
        self.pair(Compare::NotEqual, self)
    }

    /// The complement of Booleans, or of the bits of integers.
    pub fn complement(self) -> Result<Self> {
        self.pair(Binary::Xor, -1)
    }

    /// The greater of the two, or NaN if either is.
    pub fn max(self, other: impl Operand<'p>) -> Result<Self> {
        self.pair(Binary::Max, other)
    }

    /// The lesser of the two, or NaN if either is.
    pub fn min(self, other: impl Operand<'p>) -> Result<Self> {
        self.pair(Binary::Min, other)
    }

    /// `self` where `condition` holds, and `otherwise` elsewhere.
    pub fn where_else(self, condition: Self, otherwise: impl Operand<'p>) -> Result<Self> {
        let otherwise = otherwise.beside(self)?;
        let shape = broadcast_shapes(&self.shape(), &otherwise.shape())?;
        let shape = broadcast_shapes(&shape, &condition.shape())?;
        let [condition, a, b] = [condition, self, otherwise].map(|x| x.broadcast_to(&shape));
        self.builder.apply_one(Select, &[condition?, a?, b?])
    }

    /// Zero where `condition` holds, and `self` elsewhere.
    pub fn zero_where(self, condition: Self) -> Result<Self> {
        self.builder.scalar(self.dtype(), 0)?.where_else(condition, self)
    }

    /// Zeros of the same type.
    pub fn zeros_like(self) -> Result<Self> {
        self.builder.full(&self.ty(), 0)
    }

    /// See [`StopGradient`].
    pub fn stop_gradient(self) -> Result<Self> {
        self.apply(StopGradient)
    }

    /// See [`Checkpoint`].
    pub fn checkpoint(self) -> Result<Self> {
        self.apply(Checkpoint)
    }

    /// The elements converted to `to`; `self` if they are of that type.
    pub fn cast(self, to: DType) -> Result<Self> {
        if self.dtype() == to { Ok(self) } else { self.apply(Cast { to }) }
    }

    /// See [`BitCast`].
    pub fn bit_cast(self, to: DType) -> Result<Self> {
        if self.dtype() == to { Ok(self) } else { self.apply(BitCast { to }) }
    }

    /// Narrow floats as float32; anything else as it is.
    pub fn widen(self) -> Result<Self> {
        self.cast(self.dtype().computed_as())
    }
}

// Each operator gives a `Result`, as in `(x - mean)? / deviation`.
macro_rules! operators {
    ($($name:ident $method:ident),*) => {$(
        impl<'p, T: Operand<'p>> std::ops::$name<T> for Expr<'p> {
            type Output = Result<Expr<'p>>;

            fn $method(self, other: T) -> Self::Output {
                self.binary(Binary::$name, other)
            }
        }

        impl<'p> std::ops::$name<Expr<'p>> for f64 {
            type Output = Result<Expr<'p>>;

            fn $method(self, other: Expr<'p>) -> Self::Output {
                self.beside(other)?.binary(Binary::$name, other)
            }
        }
    )*};
}

operators!(Add add, Sub sub, Mul mul, Div div);
