//! Matrix products and convolutions, in the one form that the planner splits.

use smallvec::SmallVec;
use tremula_ir::ops::Conv;
use tremula_ir::{Graph, Node, Op};

/// `groups` products of `rows × terms` by `terms × columns`, summed over the taps of a window.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub groups: u64,
    /// For a convolution, the positions of the result in all of the batch.
    pub rows: u64,
    pub terms: u64,
    pub columns: u64,
    /// The spatial axes along which the window has several taps.
    pub axes: SmallVec<[Axis; 2]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Axis {
    positions: u64,
    taps: u64,
    stride: u64,
}

impl Shape {
    /// That of `node`, if it is a product.
    pub fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let size = |sizes: &[usize]| sizes.iter().product::<usize>() as u64;
        let operand = |index: usize| &graph.ty(node.operands[index]).shape[..];
        let result = &graph.ty(*node.results.first()?).shape;
        let shape = match &node.op {
            Op::MatMul(_) | Op::HalfProduct(_) | Op::ByteProduct(_) => {
                let (batch, &[rows, columns]) = result.split_last_chunk()?;
                let (rows, columns, terms) = (rows as u64, columns as u64, *operand(0).last()?);
                let axes = SmallVec::new();
                Self { groups: size(batch), rows, terms: terms as u64, columns, axes }
            }
            Op::Conv(conv) => Self::of_convolution(conv, operand(0), result),
            // Each tap of each input channel is a row, and the sum is over the positions.
            Op::ConvWeightGradient(op) => {
                let unfolded = Self::of_convolution(&op.of, operand(0), operand(1)).unfolded();
                Self { rows: unfolded.terms, terms: unfolded.rows, ..unfolded }
            }
            _ => return None,
        };
        [shape.groups, shape.rows, shape.terms, shape.columns]
            .iter()
            .all(|&n| n > 0)
            .then_some(shape)
    }

    fn of_convolution(conv: &Conv, input: &[usize], result: &[usize]) -> Self {
        let axes = conv.windows.iter().zip(&result[2..]).filter(|(window, _)| window.size > 1);
        let axes = axes.map(|(window, &positions)| Axis {
            positions: positions as u64,
            taps: window.size as u64,
            stride: window.stride.min(window.size) as u64,
        });
        Self {
            groups: conv.groups as u64,
            rows: (result[0] * result[2..].iter().product::<usize>()) as u64,
            terms: (input[1] / conv.groups) as u64,
            columns: (result[1] / conv.groups) as u64,
            axes: axes.collect(),
        }
    }

    pub fn taps(&self) -> u64 {
        self.axes.iter().map(|axis| axis.taps).product()
    }

    /// The same as a matrix product, whose left operand repeats each element for every tap.
    pub fn unfolded(&self) -> Self {
        Self { terms: self.terms * self.taps(), axes: SmallVec::new(), ..*self }
    }

    /// The unfolded product with its operands swapped.
    pub fn swapped(&self) -> Self {
        Self { rows: self.columns, columns: self.rows, ..self.unfolded() }
    }

    /// The rows of input under the windows of `rows` results, which form a patch as square as can be.
    pub fn rows_under(&self, rows: u64) -> f64 {
        let (mut under, mut left) = (1.0, rows as f64);
        for (index, axis) in self.axes.iter().enumerate() {
            let side = match self.axes.len() - index {
                1 => left,
                2 => left.sqrt(),
                more => left.powf(1.0 / more as f64),
            };
            let side = side.min(axis.positions as f64);
            under *= (side - 1.0) * axis.stride as f64 + axis.taps as f64;
            left /= side;
        }
        under * left
    }
}
