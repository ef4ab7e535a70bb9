//! Lowering of matrix products, and what convolutions share with them.

use rustc_hash::FxHashMap;
use tremula_ir::{Graph, Layout, Node, Op, Shape, Type, ValueId};
use tremula_kernels::{Epilogue, Kernel, Packing, collapse, packed_count};

use super::draft::{Draft, Storage, View};
use super::fusion::Tail;
use crate::weights::{Form, Weight, is_worth_a_weight};

/// A matrix is packed in a step of its own if at least so many products, of at most so many rows,
/// would each spend much of their time on that. A recurrent layer has such products.
const MIN_SHARING_PRODUCTS: usize = 4;
const MAX_SHARING_ROWS: usize = 128;

/// The right operands of `graph` that are worth that step, none of them packed yet.
pub(super) fn shared_right_operands(graph: &Graph) -> FxHashMap<ValueId, Option<View>> {
    let mut counts = FxHashMap::<ValueId, usize>::default();
    for node in graph.nodes().iter().filter(|node| matches!(node.op, Op::MatMul(_))) {
        if let [..=MAX_SHARING_ROWS, _] = graph.ty(node.operands[0]).shape[..] {
            *counts.entry(node.operands[1]).or_default() += 1;
        }
    }
    let shared = counts.into_iter().filter(|&(_, count)| count >= MIN_SHARING_PRODUCTS);
    shared.map(|(value, _)| (value, None)).collect()
}

impl Draft<'_, '_> {
    /// Lowers a product and its tail, after which the result has `final_shape`.
    pub(super) fn matmul(&mut self, node: &Node, tail: &Tail, final_shape: &[usize]) -> View {
        let (left, right) = (self.view(node.operands[0]), self.view(node.operands[1]));
        let left = self.left_operand(&left);
        let (right, packing) = match self.shared_packing(&left, node.operands[1]) {
            Some(packed) => (packed, Packing::Shared),
            None => self.right_operand(&right, right.shape()),
        };
        let result = self.allocate_row_major(self.graph.ty(node.results[0]));
        let (epilogue, extras) = self.epilogue(tail, &result, None);
        self.kernel(
            Kernel::MatMul { packing, epilogue },
            [left, right].into_iter().chain(extras).chain([result.clone()]),
        );
        result.with(Layout::row_major(final_shape))
    }

    /// `view` as a left operand. The kernel transposes as it goes, but a constant need not be.
    fn left_operand(&mut self, view: &View) -> View {
        let last = view.layout.rank() - 1;
        match view.storage {
            Storage::Buffer(_) if view.layout.strides[last - 1] == 1 => view.clone(),
            _ => self.adjacent_along(view, last),
        }
    }

    /// The packed form of `right`, if it changes and many products read it.
    fn shared_packing(&mut self, left: &View, right: ValueId) -> Option<View> {
        let (source, slot) = (self.view(right), self.packings.get(&right)?);
        let has_rows = left.is_adjacent_along(left.layout.rank() - 1);
        if !has_rows || !matches!(source.storage, Storage::Buffer(_)) {
            return None;
        }
        if slot.is_none() {
            let count = packed_count(self.shared.target, source.shape());
            let packed = self.allocate_row_major(&Type::new(source.dtype, &[count]));
            self.aside("Pack", |draft| draft.kernel(Kernel::Pack, [source, packed.clone()]));
            self.packings.insert(right, Some(packed));
        }
        self.packings[&right].clone()
    }

    /// The elements of `view` as matrices of the given shape, and when they are packed.
    pub(super) fn right_operand(&mut self, view: &View, matrices: &[usize]) -> (View, Packing) {
        match &view.storage {
            Storage::Constant(literal)
                if is_worth_a_weight(view.layout.count(), literal.ty().count()) =>
            {
                let form = Form::Packed(view.layout.clone(), Shape::from_slice(matrices));
                let storage =
                    Storage::Weight(self.shared.weight(Weight { literal: literal.clone(), form }));
                let layout = Layout::row_major(&[packed_count(self.shared.target, matrices)]);
                (View { storage, dtype: view.dtype, layout }, Packing::Constant)
            }
            _ => (nested(view, matrices), Packing::AsNeeded),
        }
    }

    /// The dense vector that `value` repeats, which runs along `axis` or else the last.
    pub(super) fn vector_along(&mut self, value: ValueId, axis: Option<usize>) -> View {
        let view = self.view(value);
        self.row_major(&view.permuted(&[axis.unwrap_or(view.layout.rank() - 1)]))
    }

    /// The epilogue for `tail`, and its operands. The bias runs along `channels`, or the last axis.
    pub(super) fn epilogue(
        &mut self,
        tail: &Tail,
        result: &View,
        channels: Option<usize>,
    ) -> (Epilogue, Vec<View>) {
        let mut operands = Vec::from_iter(tail.bias.map(|bias| self.vector_along(bias, channels)));
        if let Some(residual) = tail.residual.map(|residual| self.view(residual)) {
            let residual = self.reshaped(&residual, result.shape());
            operands.push(self.dense(&residual, &result.layout.order()));
        }
        let (bias, residual) = (tail.bias.is_some(), tail.residual.is_some());
        (Epilogue { bias, residual, activation: tail.activation }, operands)
    }
}

/// `view`, whose axes count the batch, the rows and the columns of `matrices` in turn, with each of
/// the last two in as few axes as can be.
fn nested(view: &View, matrices: &[usize]) -> View {
    let (mut end, layouts) = (view.layout.rank(), std::slice::from_ref(&view.layout));
    let [columns, rows] = [1, 2].map(|from_last| {
        let count = matrices[matrices.len() - from_last];
        let start =
            (0..=end).rfind(|&start| view.shape()[start..end].iter().product::<usize>() == count);
        let axes: Shape = (start.expect("the axes make up the matrices")..end).collect();
        end -= axes.len();
        collapse(layouts, &axes, 1).swap_remove(0)
    });
    let mut layout = view.layout.permuted(&(0..end).collect::<Shape>());
    for part in [rows, columns] {
        layout.shape.extend(part.shape);
        layout.strides.extend(part.strides);
    }
    view.with(layout)
}
