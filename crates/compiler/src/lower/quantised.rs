//! Lowering of arithmetic on bytes.

use tremula_ir::{Layout, Node, Type};
use tremula_kernels::{ByteProduct, Kernel, packed_byte_count};

use super::draft::{Draft, Storage, View};
use super::fusion::Tail;
use crate::weights::{Form, Weight, is_worth_a_weight};

impl Draft<'_, '_> {
    pub(super) fn quantise(&mut self, x: &View, types: &[&Type]) -> Vec<View> {
        let x = self.row_major(x);
        let results: Vec<View> = types.iter().map(|ty| self.allocate_row_major(ty)).collect();
        self.kernel(Kernel::Quantise, [x].into_iter().chain(results.iter().cloned()));
        results
    }

    /// Lowers a product of bytes and its tail, after which the result is of `final_type`.
    pub(super) fn byte_product(&mut self, node: &Node, tail: &Tail, final_type: &Type) -> View {
        let x: Vec<View> = node.operands.iter().map(|&operand| self.view(operand)).collect();
        let mut operands = vec![self.adjacent_along(&x[0], 1), self.packed_bytes(&x[1])];
        operands.extend(x[2..].iter().map(|zeros| self.row_major(zeros)));
        operands.extend(tail.factor.map(|factor| self.vector_along(factor, None)));
        let shape = &self.graph.ty(node.results[0]).shape;
        let result = self.allocate_row_major(&final_type.with_shape(shape));
        let (epilogue, extras) = self.epilogue(tail, &result, None);
        let kernel =
            ByteProduct { has_zeros: x.len() > 3, has_factors: tail.factor.is_some(), epilogue };
        let operands = operands.into_iter().chain(extras).chain([result.clone()]);
        self.kernel(Kernel::ByteProduct(kernel), operands);
        result.with(Layout::row_major(&final_type.shape))
    }

    fn packed_bytes(&mut self, matrix: &View) -> View {
        let ty = Type::new(matrix.dtype, &[packed_byte_count(matrix.shape())]);
        match &matrix.storage {
            Storage::Constant(literal)
                if is_worth_a_weight(matrix.layout.count(), literal.ty().count()) =>
            {
                let form = Form::PackedBytes(matrix.layout.clone());
                let index = self.shared.weight(Weight { literal: literal.clone(), form });
                let layout = Layout::row_major(&ty.shape);
                View { storage: Storage::Weight(index), dtype: ty.dtype, layout }
            }
            _ => {
                let packed = self.allocate_row_major(&ty);
                let operands = [matrix.clone(), packed.clone()];
                self.aside("Pack", |draft| draft.kernel(Kernel::PackBytes, operands));
                packed
            }
        }
    }
}
