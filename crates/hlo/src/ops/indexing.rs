//! Ops that take their indices from data.
//!
//! As in XLA, a slice that would lie out of range is moved until it fits, and a scatter skips it.

use tremula_ir::ops::{Padding, Scatter};
use tremula_ir::{Binary, Compare, DType, Expr, Result, Shape, Span, Unary};

use super::movement::placed;
use super::operands::scattered_slice;
use super::reduce::reducer;
use crate::frame::Node;
use crate::proto::{IndexingDimensions, sizes};
use crate::views::{along, other_axes, permuted, picked};

/// The vector of the scalars `starts`, at which a block of `shape` fits in `x`.
fn fitted<'p>(x: Expr<'p>, starts: &[Expr<'p>], shape: &[usize]) -> Result<Expr<'p>> {
    let builder = x.builder();
    let mut vector = builder.vector(&vec![0i64; x.rank()])?;
    for (axis, start) in starts.iter().enumerate() {
        // Only this axis has room, so the start is cut to zero for all the others.
        let mut room = vec![0; x.rank()];
        room[axis] = (x.shape()[axis] - shape[axis]) as i64;
        if room[axis] > 0 {
            let start = start.cast(DType::I64)?.broadcast_to(&[x.rank()])?;
            vector = (vector + start.min(builder.vector(&room)?)?.max(0))?;
        }
    }
    Ok(vector)
}

pub(super) fn dynamic_slice<'p>(node: &Node<'_, 'p>) -> Result<Expr<'p>> {
    let (operands, shape) = (node.all()?, node.ty()?.shape);
    operands[0].dynamic_slice(fitted(operands[0], &operands[1..], &shape)?, &shape)
}

pub(super) fn dynamic_update<'p>(node: &Node<'_, 'p>) -> Result<Expr<'p>> {
    let operands = node.all()?;
    let (x, update) = (operands[0], operands[1]);
    x.dynamic_update(fitted(x, &operands[2..], &update.shape())?, update)
}

/// A gather or a scatter as one along the rows of a table.
///
/// The table is the operand with its indexed axes first and merged. What is taken from it has the
/// batch axes of the indices, and then one axis for each of the operand's, in the table's order.
struct Rows<'p> {
    /// The operand's axes in the table's order.
    axes: Shape,
    table_shape: Shape,
    /// The row of each slice's elements, with slices moved to where they fit.
    indices: Expr<'p>,
    /// Whether a slice did not have to be moved.
    fits: Expr<'p>,
    /// The shape of what is taken.
    taken: Shape,
    /// The same without the axes that HLO collapses, and where HLO has each of these.
    kept: (Shape, Shape),
}

impl<'p> Rows<'p> {
    /// `slice` is the shape of one slice of `x`.
    fn new(
        x: Expr<'p>,
        starts: Expr<'p>,
        numbers: &IndexingDimensions,
        slice: &[usize],
    ) -> Result<Self> {
        let (builder, shape) = (x.builder(), x.shape());
        let (batch, starts) = starts_by_axis(starts, numbers)?;
        let indexed: Shape = starts.iter().map(|(axis, _)| *axis).collect();
        let rest = other_axes(x.rank(), &indexed);
        let rank = batch.len() + indexed.len();
        let aligned = [&batch[..], &vec![1; indexed.len()]].concat();

        let (mut indices, mut fits) =
            (builder.scalar(DType::I64, 0)?, builder.scalar(DType::Bool, 1)?);
        for (place, (axis, start)) in (batch.len()..).zip(starts) {
            let start = start.broadcast_to(&batch)?.reshape(&aligned)?;
            let moved = start.min((shape[axis] - slice[axis]) as i64)?.max(0)?;
            let offsets = builder.iota(slice[axis])?.reshape(&along(rank, place, slice[axis]))?;
            indices = ((indices * shape[axis] as i64)? + (moved + offsets))?;
            fits = fits.binary(Binary::And, moved.compare(Compare::Equal, start))?;
        }

        let axes: Shape = indexed.iter().chain(&rest).copied().collect();
        let rows = indexed.iter().map(|&axis| shape[axis]).product();
        let table_shape = [rows].into_iter().chain(rest.iter().map(|&axis| shape[axis])).collect();
        let taken: Shape =
            batch.iter().copied().chain(axes.iter().map(|&axis| slice[axis])).collect();
        let indices = indices.broadcast_to(&taken[..rank])?;
        let kept = kept_axes(&batch, &axes, slice, numbers);
        Ok(Self { axes, table_shape, indices, fits, taken, kept })
    }

    fn table(&self, x: Expr<'p>) -> Result<Expr<'p>> {
        permuted(x, &self.axes)?.reshape(&self.table_shape)
    }

    /// What the slices cover of whole rows, which is their start where an axis has no index.
    fn spans(&self) -> Vec<Span> {
        self.taken.iter().map(|&len| Span::new(0, len)).collect()
    }
}

/// The batch shape of `starts`, and the int64 start along each axis of the operand that has one.
fn starts_by_axis<'p>(
    starts: Expr<'p>,
    numbers: &IndexingDimensions,
) -> Result<(Shape, Vec<(usize, Expr<'p>)>)> {
    let (vector_axis, mut shape) = (numbers.index_vector_dim as usize, starts.shape());
    if vector_axis == shape.len() {
        shape.push(1);
    }
    let starts = starts.cast(DType::I64)?.reshape(&shape)?;
    shape.remove(vector_axis);
    let mut by_axis = Vec::new();
    for (index, axis) in sizes(&numbers.start_index_map).into_iter().enumerate() {
        by_axis.push((axis, starts.narrow(vector_axis, Span::new(index, 1))?.reshape(&shape)?));
    }
    // Along a batching axis, each slice starts at its own place in the batch.
    let batching = sizes(&numbers.start_indices_batching_dims);
    for (axis, place) in sizes(&numbers.operand_batching_dims).into_iter().zip(batching) {
        let place = place - usize::from(place > vector_axis);
        let column = along(shape.len(), place, shape[place]);
        by_axis.push((axis, starts.builder().iota(shape[place])?.reshape(&column)?));
    }
    by_axis.sort_by_key(|(axis, _)| *axis);
    Ok((shape, by_axis))
}

/// The operand's axes that HLO's slices keep.
pub(super) fn window_axes(rank: usize, numbers: &IndexingDimensions) -> Shape {
    let dropped = [&numbers.collapsed_slice_dims[..], &numbers.operand_batching_dims].concat();
    other_axes(rank, &sizes(&dropped))
}

/// See [`Rows::kept`].
fn kept_axes(
    batch: &[usize],
    axes: &[usize],
    slice: &[usize],
    numbers: &IndexingDimensions,
) -> (Shape, Shape) {
    let (windows, offsets) = (window_axes(axes.len(), numbers), sizes(&numbers.offset_dims));
    let mut shape = Shape::from_slice(batch);
    let mut places = other_axes(batch.len() + offsets.len(), &offsets);
    for &axis in axes {
        if let Some(index) = windows.iter().position(|&window| window == axis) {
            shape.push(slice[axis]);
            places.push(offsets[index]);
        }
    }
    (shape, places)
}

pub(super) fn gather<'p>(node: &Node<'_, 'p>) -> Result<Expr<'p>> {
    let ([x, starts], hlo) = (node.arrays()?, node.hlo);
    let rows =
        Rows::new(x, starts, &hlo.gather_dimension_numbers, &sizes(&hlo.gather_slice_sizes))?;
    let taken = rows.table(x)?.gather(0, rows.indices)?.slice(rows.spans())?;
    placed(taken.reshape(&rows.kept.0)?, &rows.kept.1)
}

pub(super) fn scatter<'p>(node: &Node<'_, 'p>) -> Result<Expr<'p>> {
    let ([x, starts, mut updates], numbers) = (node.arrays()?, &node.hlo.scatter_dimension_numbers);
    let slice = scattered_slice(numbers, x.rank(), &updates.shape());
    let rows = Rows::new(x, starts, numbers, &slice)?;
    let function = node.callee(0)?;
    let combine = match function.as_one_op() {
        Some((root, _)) if root.opcode == "parameter" && root.parameter_number == 1 => None,
        Some((root, parameters)) if root.opcode == "subtract" && parameters == [0, 1] => {
            updates = updates.unary(Unary::Neg)?;
            Some(Binary::Add)
        }
        _ => Some(reducer(function)?),
    };
    let updates = permuted(updates, &rows.kept.1)?.reshape(&rows.taken)?;

    let whole = rows.table(x)?;
    let mut spans = whole.whole_spans();
    spans[1..].copy_from_slice(&rows.spans()[rows.indices.rank()..]);
    let part = scattered(whole.slice(spans.clone())?, &rows, updates, combine)?;
    let table =
        if part.shape() == whole.shape() { part } else { whole.update_slice(spans, part)? };
    placed(table.reshape(&picked::<_, Shape>(&x.shape(), &rows.axes))?, &rows.axes)
}

fn scattered<'p>(
    table: Expr<'p>,
    rows: &Rows<'p>,
    updates: Expr<'p>,
    combine: Option<Binary>,
) -> Result<Expr<'p>> {
    let (op, count) = (Scatter { axis: 0, combine }, table.shape()[0]);
    if let Some(identity) = combine.and_then(|op| op.identity(table.dtype().computed_as())) {
        let mut shape = rows.fits.shape();
        shape.resize(updates.rank(), 1);
        let updates = updates.widen()?.where_else(rows.fits.reshape(&shape)?, identity)?;
        return table.widen()?.scatter(op, rows.indices, updates)?.cast(table.dtype());
    }
    // A replacement has no value that changes nothing, so those to skip go to a spare row.
    let mut padding = vec![Padding::default(); table.rank()];
    padding[0].after = 1;
    let indices = rows.indices.where_else(rows.fits, count as i64)?;
    table.pad(padding, 0)?.scatter(op, indices, updates)?.narrow(0, Span::new(0, count))
}
