//! The discrete Fourier transform, as products with small tables.

use std::f64::consts::FRAC_PI_2;

use tremula_ir::{Error, Expr, Result, Span, Tensor, Type, Unary};

use super::util::{merged, plus, product, require_tabulable, resized, select, stack};

/// Up to this length a transform is one product. Longer ones are factored.
const MAX_DIRECT: usize = 512;

/// Complex numbers, whose last axis is the one to transform.
#[derive(Clone, Copy)]
pub(super) struct Complex<'p> {
    pub real: Expr<'p>,
    /// `None` for zeros.
    pub imaginary: Option<Expr<'p>>,
}

/// `exp(-2πi · power / order)`, exact at every quarter turn.
fn root_of_unity(power: usize, order: usize) -> [f64; 2] {
    let quarters = 4 * (power % order);
    let (sin, cos) = ((quarters % order) as f64 / order as f64 * FRAC_PI_2).sin_cos();
    [[cos, -sin], [-sin, -cos], [-cos, sin], [sin, cos]][quarters / order]
}

impl<'p> Complex<'p> {
    /// From a tensor whose last axis, which it must have, holds one or both parts.
    pub fn from_pairs(x: Expr<'p>) -> Result<Self> {
        let last = x.rank() - 1;
        let imaginary = match x.shape()[last] {
            1 => None,
            2 => Some(select(x, last, 1)?),
            _ => return Err(Error::invalid(format!("the last axis of {} is not 1 or 2", x.ty()))),
        };
        Ok(Self { real: select(x, last, 0)?, imaginary })
    }

    pub fn to_pairs(self) -> Result<Expr<'p>> {
        let imaginary = self.imaginary.map_or_else(|| self.real.zeros_like(), Ok)?;
        stack(&[self.real, imaginary], self.real.rank())
    }

    pub fn len(self) -> usize {
        self.real.shape()[self.real.rank() - 1]
    }

    /// Applies a linear function to each part.
    pub fn map(self, function: impl Fn(Expr<'p>) -> Result<Expr<'p>>) -> Result<Self> {
        Ok(Self {
            real: function(self.real)?,
            imaginary: self.imaginary.map(function).transpose()?,
        })
    }

    fn conjugate(self) -> Result<Self> {
        Ok(Self { imaginary: self.imaginary.map(|x| x.unary(Unary::Neg)).transpose()?, ..self })
    }

    /// The complex form of a `product` of real tensors.
    fn multiplied(
        self,
        other: Self,
        product: fn(Expr<'p>, Expr<'p>) -> Result<Expr<'p>>,
    ) -> Result<Self> {
        let by_real = other.map(|part| product(self.real, part))?;
        let Some(imaginary) = self.imaginary else { return Ok(by_real) };
        let turned = other.map(|part| product(imaginary, part))?;
        Ok(Self {
            real: turned.imaginary.map_or(Ok(by_real.real), |part| by_real.real - part)?,
            imaginary: Some(plus(turned.real, by_real.imaginary)?),
        })
    }

    fn times(self, other: Self) -> Result<Self> {
        self.multiplied(other, |a, b| a * b)
    }

    /// A constant of this element type.
    fn table(self, shape: &[usize], entry: impl Fn(usize) -> [f64; 2]) -> Result<Self> {
        require_tabulable(product(shape.iter().copied()))?;
        let part = |part: usize| {
            let ty = Type::new(self.real.dtype(), shape);
            let tensor = Tensor::from_fn(ty, |index| Ok(entry(index)[part].into()))?;
            Ok::<_, Error>(self.real.builder().constant(tensor))
        };
        Ok(Self { real: part(0)?, imaginary: Some(part(1)?) })
    }

    /// The root of unity of `order` to the power of `row · column`.
    fn powers(self, [rows, columns]: [usize; 2], order: usize) -> Result<Self> {
        require_tabulable(order)?;
        let roots: Vec<_> = (0..order).map(|power| root_of_unity(power, order)).collect();
        self.table(&[rows, columns], |index| roots[index / columns * (index % columns) % order])
    }

    /// The first `bins` of the transform. The length is not zero.
    pub fn transform(self, bins: usize) -> Result<Self> {
        let (len, shape) = (self.len(), self.real.shape());
        if len <= MAX_DIRECT {
            return self.multiplied(self.powers([len, bins], len)?, Expr::matmul);
        }
        require_tabulable(len)?;
        let rows = self.map(|part| part.reshape(&[part.count() / len, len]))?;
        let whole = match (2..=len.isqrt()).rev().find(|&factor| len.is_multiple_of(factor)) {
            Some(factor) => rows.in_two_rounds(factor, len / factor),
            None => rows.as_convolution(),
        };
        whole?.map(|part| resized(part.reshape(&shape)?, shape.len() - 1, bins))
    }

    pub fn inverse_transform(self) -> Result<Self> {
        let len = self.len();
        self.conjugate()?.transform(len)?.conjugate()?.map(|part| part / len as f64)
    }

    /// Cooley and Tukey's method, for rows of `first · second` elements.
    fn in_two_rounds(self, first: usize, second: usize) -> Result<Self> {
        let rows = self.real.shape()[0];
        let columns = self.map(|x| x.reshape(&[rows, first, second])?.transpose_matrices())?;
        let turned = columns.transform(first)?.times(self.powers([second, first], self.len())?)?;
        let both = turned.map(Expr::transpose_matrices)?.transform(second)?;
        both.map(|part| merged(part.transpose_matrices()?, 1, 2))
    }

    /// Bluestein's method, for rows of a prime length: `jk = (j² + k² - (k - j)²) / 2`.
    fn as_convolution(self) -> Result<Self> {
        let (len, padded) = (self.len(), (2 * self.len()).next_power_of_two());
        let chirp_at = |index: usize| root_of_unity(index * index, 2 * len);
        let chirp = self.table(&[len], chirp_at)?;
        let filter = self.table(&[padded], |index| chirp_at(index.min(padded - index)))?;
        let signal = self.times(chirp)?.map(|part| resized(part, 1, padded))?;
        let spectrum = signal.transform(padded)?.times(filter.conjugate()?.transform(padded)?)?;
        spectrum.inverse_transform()?.map(|part| part.narrow(1, Span::new(0, len)))?.times(chirp)
    }
}
