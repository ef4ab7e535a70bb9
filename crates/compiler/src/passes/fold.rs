//! Constant folding. A folded weight is a recipe, which is followed only when a plan is loaded.

use rustc_hash::FxHashMap;
use tremula_ir::{Binary, Expr, Literal, Op, Type, ValueId};

use super::pattern::{is_view, under_views};
use crate::weights::{SMALL, is_worth_a_weight};

/// The interpreter takes about a millisecond for a product of this many multiply-adds.
const MAX_PRODUCT_WORK: usize = 256 << 10;

/// The values of a graph under construction that are known to be constant.
#[derive(Default)]
pub(super) struct Constants(FxHashMap<ValueId, Literal>);

impl Constants {
    pub(super) fn get(&self, x: Expr) -> Option<&Literal> {
        self.0.get(&x.id())
    }

    pub(super) fn insert(&mut self, x: Expr, literal: Literal) {
        self.0.insert(x.id(), literal);
    }

    /// The constant that `result`, a new node's only one, is equal to, if it is worth having.
    pub(super) fn fold(&self, op: &Op, operands: &[Expr], result: Type) -> Option<Literal> {
        if !op.is_pure() || !operands.iter().all(|&x| self.get(x).is_some()) {
            return None;
        }
        let is_small = result.count() <= SMALL && operands.iter().all(|x| x.count() <= SMALL);
        let can_fail = match op {
            Op::Gather(_) | Op::Scatter(_) | Op::DynamicSlice(_) | Op::DynamicUpdate(_) => true,
            Op::Binary(Binary::Div | Binary::Rem | Binary::Pow) => result.dtype.is_int(),
            _ => false,
        };
        let is_worthwhile = match op {
            Op::MatMul(_) => result.count() * operands[0].shape().last()? <= MAX_PRODUCT_WORK,
            Op::Slice(_) => is_worth_a_weight(result.count(), operands[0].count()),
            Op::Conv(_) | Op::Pool(_) | Op::Attention(_) | Op::ByteProduct(_) => false,
            _ if can_fail || op.is_composite() => is_small,
            Op::Iota(_) | Op::Pad(_) => true,
            // An outer product, such as a causal mask, is cheaper to compute than to keep.
            _ => {
                is_view(op)
                    || result.count()
                        <= SMALL.max(operands.iter().map(|&x| under_views(x).count()).sum())
            }
        };
        let sources = operands.iter().filter_map(|&x| self.get(x).cloned()).collect();
        let literal = is_worthwhile.then(|| Literal::derived(op.clone(), sources, result))?.ok()?;
        // One that fails is left for the run, which can say where, and might never reach it.
        if can_fail { literal.evaluate().ok().map(Literal::new) } else { Some(literal) }
    }
}
