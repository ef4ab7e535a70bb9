//! Ops that rearrange elements in a way that is known before the program runs.

use serde::{Deserialize, Serialize};

use super::{Primitive, Types, arity, one, require_axis, require_same_dtype, require_type};
use crate::gradient::Backward;
use crate::{
    Buffer, Builder, Error, Expr, Layout, Operand, Result, Shape, Span, Tensor, Type, ensure,
};

/// Copies the elements of `source` at `from` to the positions `to` of `target`.
pub(super) fn copy_elements(
    source: &Tensor,
    from: impl Iterator<Item = usize>,
    target: &mut [u8],
    to: impl Iterator<Item = usize>,
) {
    fn copy<const SIZE: usize>(
        source: &[u8],
        target: &mut [u8],
        moves: impl Iterator<Item = (usize, usize)>,
    ) {
        let (source, target) = (source.as_chunks::<SIZE>().0, target.as_chunks_mut::<SIZE>().0);
        moves.for_each(|(from, to)| target[to] = source[from]);
    }
    let (bytes, moves) = (source.as_bytes(), from.zip(to));
    match source.dtype().size() {
        1 => copy::<1>(bytes, target, moves),
        2 => copy::<2>(bytes, target, moves),
        4 => copy::<4>(bytes, target, moves),
        _ => copy::<8>(bytes, target, moves),
    }
}

/// The elements of `x` that `layout` describes.
pub(super) fn read_strided(x: &Tensor, layout: &Layout) -> Result<Vec<Tensor>> {
    let ty = x.ty().with_shape(&layout.shape);
    let mut data = Buffer::zeroed(ty.bytes())?;
    copy_elements(x, layout.positions(), &mut data, 0..);
    Ok(vec![Tensor::from_buffer(ty, data)?])
}

/// `x` with the part that `spans` select replaced by `update`.
pub(super) fn write_part(x: &Tensor, spans: &[Span], update: &Tensor) -> Result<Vec<Tensor>> {
    let mut data = Buffer::copy_of(x.as_bytes())?;
    copy_elements(update, 0.., &mut data, Layout::row_major(x.shape()).sliced(spans).positions());
    Ok(vec![Tensor::from_buffer(x.ty().clone(), data)?])
}

/// The same elements, in the same row-major order, under another shape.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Reshape {
    /// The shape of the result.
    pub shape: Shape,
}

impl Primitive for Reshape {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = arity(operands)?;
        let result = x.with_shape(&self.shape).checked()?;
        ensure!(result.count() == x.count(), "cannot reshape {x} to {:?}", self.shape);
        one(result)
    }

    fn evaluate(&self, x: &[Tensor], _: &[Type]) -> Result<Vec<Tensor>> {
        Ok(vec![x[0].reshaped(&self.shape)?])
    }
}

impl Reshape {
    pub(super) fn backward(backward: &mut Backward) -> Result<()> {
        let (x, dy) = (backward.operands[0], backward.cotangent(0)?);
        backward.give(0, || dy.reshape(&x.shape()))
    }
}

/// Reorders axes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Transpose {
    /// Axis `i` of the result is axis `axes[i]` of the operand.
    pub axes: Shape,
}

/// The permutation that undoes `axes`.
pub fn inverse_permutation(axes: &[usize]) -> Shape {
    let mut inverse = Shape::from_slice(axes);
    axes.iter().enumerate().for_each(|(index, &axis)| inverse[axis] = index);
    inverse
}

impl Primitive for Transpose {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let ([x], axes) = (arity(operands)?, &self.axes);
        let permutes = axes.len() == x.rank() && (0..x.rank()).all(|axis| axes.contains(&axis));
        ensure!(permutes, "{axes:?} is not a permutation of the axes of {x}");
        one(Type { dtype: x.dtype, shape: axes.iter().map(|&axis| x.shape[axis]).collect() })
    }

    fn evaluate(&self, x: &[Tensor], _: &[Type]) -> Result<Vec<Tensor>> {
        read_strided(&x[0], &Layout::row_major(x[0].shape()).permuted(&self.axes))
    }
}

impl Transpose {
    pub(super) fn backward(&self, backward: &mut Backward) -> Result<()> {
        let dy = backward.cotangent(0)?;
        backward.give(0, || dy.transpose(&inverse_permutation(&self.axes)))
    }
}

/// Repeats the operand along its axes of size 1. The rank does not change.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Broadcast {
    /// The shape of the result.
    pub shape: Shape,
}

impl Primitive for Broadcast {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let ([x], shape) = (arity(operands)?, &self.shape);
        let fits = x.shape.iter().zip(shape).all(|(&from, &to)| from == to || from == 1);
        ensure!(fits && shape.len() == x.rank(), "cannot broadcast {x} to {shape:?}");
        one(x.with_shape(shape))
    }

    fn evaluate(&self, x: &[Tensor], _: &[Type]) -> Result<Vec<Tensor>> {
        read_strided(&x[0], &Layout::row_major(x[0].shape()).broadcast(&self.shape))
    }
}

impl Broadcast {
    pub(super) fn backward(&self, backward: &mut Backward) -> Result<()> {
        let (x, dy) = (backward.operands[0], backward.cotangent(0)?);
        let repeated: Shape =
            (0..x.rank()).filter(|&axis| x.shape()[axis] != self.shape[axis]).collect();
        backward.give(0, || dy.sum(&repeated))
    }
}

/// Takes evenly spaced indices along each axis.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Slice {
    /// One for each axis.
    pub spans: Vec<Span>,
}

fn sliced_type(x: &Type, spans: &[Span]) -> Result<Type> {
    let fits = spans.iter().zip(&x.shape).all(|(span, &size)| span.fits(size));
    ensure!(fits && spans.len() == x.rank(), "the slice {spans:?} does not lie within {x}");
    Ok(Type { dtype: x.dtype, shape: spans.iter().map(|span| span.len).collect() })
}

impl Primitive for Slice {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x] = arity(operands)?;
        one(sliced_type(x, &self.spans)?)
    }

    fn evaluate(&self, x: &[Tensor], _: &[Type]) -> Result<Vec<Tensor>> {
        read_strided(&x[0], &Layout::row_major(x[0].shape()).sliced(&self.spans))
    }
}

impl Slice {
    pub(super) fn backward(&self, backward: &mut Backward) -> Result<()> {
        backward.part = Some((self.spans.clone(), backward.cotangent(0)?));
        Ok(())
    }
}

/// The first operand with a slice of it replaced by the second.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct UpdateSlice {
    /// One for each axis.
    pub spans: Vec<Span>,
}

impl Primitive for UpdateSlice {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x, update] = arity(operands)?;
        require_type(update, &sliced_type(x, &self.spans)?, "the update")?;
        one(x.clone())
    }

    fn evaluate(&self, x: &[Tensor], _: &[Type]) -> Result<Vec<Tensor>> {
        write_part(&x[0], &self.spans, &x[1])
    }
}

impl UpdateSlice {
    pub(super) fn backward(&self, backward: &mut Backward) -> Result<()> {
        let (update, dy) = (backward.operands[1], backward.cotangent(0)?);
        backward.give(1, || dy.slice(self.spans.clone()))?;
        backward.give(0, || dy.update_slice(self.spans.clone(), update.zeros_like()?))
    }
}

/// Joins the operands along an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Concat {
    /// The one axis along which their sizes may differ.
    pub axis: usize,
}

impl Primitive for Concat {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let axis = self.axis;
        let first = *operands.first().ok_or_else(|| Error::invalid("nothing to concatenate"))?;
        require_axis(first, axis)?;
        let mut result = first.clone();
        for part in &operands[1..] {
            require_same_dtype(first, part)?;
            let agrees = |other| other == axis || part.shape[other] == first.shape[other];
            ensure!(
                part.rank() == first.rank() && (0..first.rank()).all(agrees),
                "cannot concatenate {first} and {part} along axis {axis}"
            );
            result.shape[axis] = result.shape[axis].saturating_add(part.shape[axis]);
        }
        one(result)
    }

    fn evaluate(&self, parts: &[Tensor], results: &[Type]) -> Result<Vec<Tensor>> {
        let mut data = Buffer::zeroed(results[0].bytes())?;
        let mut start = 0;
        for part in parts {
            let span = Span::new(start, part.shape()[self.axis]);
            let place = Layout::row_major(&results[0].shape).narrowed(self.axis, span);
            copy_elements(part, 0.., &mut data, place.positions());
            start += span.len;
        }
        Ok(vec![Tensor::from_buffer(results[0].clone(), data)?])
    }
}

impl Concat {
    pub(super) fn backward(&self, backward: &mut Backward) -> Result<()> {
        let (dy, mut start) = (backward.cotangent(0)?, 0);
        for index in 0..backward.operands.len() {
            let span = Span::new(start, backward.operands[index].shape()[self.axis]);
            backward.give(index, || dy.narrow(self.axis, span))?;
            start += span.len;
        }
        Ok(())
    }
}

/// How many elements to add along one axis.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Padding {
    /// Before the first element.
    pub before: usize,
    /// After the last.
    pub after: usize,
    /// Between each two.
    pub between: usize,
}

impl Padding {
    /// Padding at the ends only.
    pub const fn ends((before, after): (usize, usize)) -> Self {
        Self { before, after, between: 0 }
    }

    /// Where the `len` original elements lie in the result.
    pub const fn span(&self, len: usize) -> Span {
        Span { start: self.before, step: self.between.wrapping_add(1) as isize, len }
    }
}

/// Surrounds the elements of the first operand with the second, a scalar.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pad {
    /// One for each axis.
    pub padding: Vec<Padding>,
}

impl Pad {
    /// Where the elements of an operand of `shape` lie in the result.
    pub fn spans(&self, shape: &[usize]) -> Vec<Span> {
        self.padding.iter().zip(shape).map(|(padding, &len)| padding.span(len)).collect()
    }
}

impl Primitive for Pad {
    fn infer(&self, operands: &[&Type]) -> Result<Types> {
        let [x, fill] = arity(operands)?;
        require_type(fill, &x.with_shape(&[]), "the value to pad with")?;
        ensure!(self.padding.len() == x.rank(), "{x} is padded along {} axes", self.padding.len());
        let padded = |(&len, padding): (&usize, &Padding)| {
            let gaps = len.saturating_sub(1).saturating_mul(padding.between);
            [padding.before, padding.after, gaps].into_iter().fold(len, usize::saturating_add)
        };
        one(Type { dtype: x.dtype, shape: x.shape.iter().zip(&self.padding).map(padded).collect() })
    }

    fn evaluate(&self, x: &[Tensor], results: &[Type]) -> Result<Vec<Tensor>> {
        let filled = Tensor::from_fn(results[0].clone(), |_| Ok(x[1].get(0)))?;
        write_part(&filled, &self.spans(x[0].shape()), &x[0])
    }
}

impl Pad {
    pub(super) fn backward(&self, backward: &mut Backward) -> Result<()> {
        let (x, dy) = (backward.operands[0], backward.cotangent(0)?);
        let (spans, axes) = (self.spans(&x.shape()), (0..x.rank()).collect::<Shape>());
        backward.give(0, || dy.slice(spans.clone()))?;
        backward.give(1, || dy.update_slice(spans, x.zeros_like()?)?.sum(&axes)?.reshape(&[]))
    }
}

/// A method that would change nothing returns `self` and adds no node.
impl<'p> Expr<'p> {
    /// See [`Reshape`].
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        if self.shape()[..] == *shape {
            return Ok(self);
        }
        self.apply(Reshape { shape: Shape::from_slice(shape) })
    }

    /// See [`Transpose`].
    pub fn transpose(self, axes: &[usize]) -> Result<Self> {
        if axes.iter().copied().eq(0..self.rank()) {
            return Ok(self);
        }
        self.apply(Transpose { axes: Shape::from_slice(axes) })
    }

    /// Moves axis `from` so that it becomes axis `to`.
    pub fn move_axis(self, from: usize, to: usize) -> Result<Self> {
        require_axis(&self.ty(), from.max(to))?;
        let mut axes: Shape = (0..self.rank()).filter(|&axis| axis != from).collect();
        axes.insert(to, from);
        self.transpose(&axes)
    }

    /// Swaps the last two axes.
    pub fn transpose_matrices(self) -> Result<Self> {
        require_axis(&self.ty(), 1)?;
        self.move_axis(self.rank() - 1, self.rank() - 2)
    }

    /// Broadcasts to `shape` by NumPy's rules.
    pub fn broadcast_to(self, shape: &[usize]) -> Result<Self> {
        let mut own = self.shape();
        if own[..] == *shape {
            return Ok(self);
        }
        ensure!(own.len() <= shape.len(), "cannot broadcast {} to {shape:?}", self.ty());
        own.insert_many(0, std::iter::repeat_n(1, shape.len() - own.len()));
        let aligned = self.reshape(&own)?;
        if own[..] == *shape {
            return Ok(aligned);
        }
        aligned.apply(Broadcast { shape: Shape::from_slice(shape) })
    }

    /// Spans that select everything.
    pub fn whole_spans(self) -> Vec<Span> {
        self.shape().iter().map(|&size| Span::new(0, size)).collect()
    }

    /// See [`Slice`].
    pub fn slice(self, spans: Vec<Span>) -> Result<Self> {
        if spans == self.whole_spans() { Ok(self) } else { self.apply(Slice { spans }) }
    }

    /// Slices along one axis.
    pub fn narrow(self, axis: usize, span: Span) -> Result<Self> {
        require_axis(&self.ty(), axis)?;
        let mut spans = self.whole_spans();
        spans[axis] = span;
        self.slice(spans)
    }

    /// Reverses the order of the elements along `axis`.
    pub fn reverse(self, axis: usize) -> Result<Self> {
        require_axis(&self.ty(), axis)?;
        let len = self.shape()[axis];
        self.narrow(axis, Span { start: len.saturating_sub(1), step: -1, len })
    }

    /// See [`UpdateSlice`].
    pub fn update_slice(self, spans: Vec<Span>, update: Self) -> Result<Self> {
        self.builder.apply_one(UpdateSlice { spans }, &[self, update])
    }

    /// See [`Pad`].
    pub fn pad(self, padding: Vec<Padding>, fill: impl Operand<'p>) -> Result<Self> {
        if padding.len() == self.rank() && padding.iter().all(|&p| p == Padding::default()) {
            return Ok(self);
        }
        self.builder.apply_one(Pad { padding }, &[self, fill.beside(self)?])
    }
}

impl<'p> Builder<'p> {
    /// See [`Concat`].
    pub fn concat(self, parts: &[Expr<'p>], axis: usize) -> Result<Expr<'p>> {
        self.apply_one(Concat { axis }, parts)
    }
}
