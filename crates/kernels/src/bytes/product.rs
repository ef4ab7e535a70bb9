//! The product of quantised matrices, and what is done to each tile before it leaves the cache.

use std::slice;

use serde::{Deserialize, Serialize};
use tremula_base::DType;

use super::dot::{Sums, TILE_PANELS, TILE_ROWS, Tile, multiply};
use super::pack::{PANEL_COLUMNS, panel_size};
use crate::activation::Destination;
use crate::isa::{Isa, with_isa};
use crate::{Context, Epilogue, View};

const TILE_COLUMNS: usize = TILE_PANELS * PANEL_COLUMNS;

/// `(a - a_zero) · (b - b_zero)`, in int32 or converted to float32.
///
/// The operands are uint8 rows `[m, k]`, a [packed](crate::pack_bytes) int8 `[k, n]`, one uint8
/// zero, dense int8 zeros `[n]` if there are any, dense float32 factors `[n]` if there are any, the
/// epilogue's, and a dense, row-major `[m, n]`. Only a float32 result has factors or an epilogue.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ByteProduct {
    /// Whether the right operand has zeros.
    pub has_zeros: bool,
    /// Whether each column is multiplied by a factor, before the epilogue.
    pub has_factors: bool,
    /// What is done last.
    pub epilogue: Epilogue,
}

/// The operands of one run, other than those that a [`Tile`] has.
struct Finish<'a> {
    left_zero: i32,
    right_zeros: Option<&'a [i8]>,
    factors: Option<&'a [f32]>,
    destination: Destination,
    out: View<'a>,
}

impl ByteProduct {
    /// # Safety
    /// As for [`Kernel::run`](crate::Kernel::run).
    pub(crate) unsafe fn run(self, context: Context, operands: &[View]) {
        let (left, right, out) = (operands[0], operands[1], operands[operands.len() - 1]);
        let ([m, k], [_, n], [row_stride, _]) = (left.sizes(), out.sizes(), left.strides());
        let last_own = 2 + usize::from(self.has_zeros) + usize::from(self.has_factors);
        // SAFETY: the caller vouches for the operands.
        let finish = unsafe {
            Finish {
                left_zero: (*operands[2].at::<u8>(0)).into(),
                right_zeros: self.has_zeros.then(|| slice::from_raw_parts(operands[3].at(0), n)),
                factors: (self.has_factors)
                    .then(|| slice::from_raw_parts(operands[last_own].at(0), n)),
                destination: Destination::new(self.epilogue, &operands[last_own - 1..]),
                out,
            }
        };
        // Tiles go down the rows first, so that their panels stay in the cache.
        let (down, target) = (m.div_ceil(TILE_ROWS), context.target);
        context.split(down * n.div_ceil(TILE_COLUMNS), 4 * k + 512, |tiles| {
            let mut sums = Sums::default();
            for index in tiles {
                let (row, column) = (index % down * TILE_ROWS, index / down * TILE_COLUMNS);
                let start = |at: usize| left.at::<u8>((row + at).min(m - 1) as isize * row_stride);
                let tile = Tile {
                    rows: std::array::from_fn(|at| start(at).cast_const()),
                    row_count: TILE_ROWS.min(m - row),
                    panels: right.at((column / PANEL_COLUMNS * panel_size(k)) as isize),
                    panel_count: TILE_COLUMNS.min(n - column).div_ceil(PANEL_COLUMNS),
                    k,
                };
                // SAFETY: the tile lies in the operands, and its outputs are this task's alone.
                unsafe {
                    multiply(target, &tile, &mut sums);
                    with_isa!(target, |isa| finish.tile(isa, &tile, [row, column], &mut sums));
                }
            }
        });
    }
}

impl Finish<'_> {
    /// Takes the zeros' terms out of the sums, and stores them from the given row and column on.
    #[inline(always)]
    unsafe fn tile<I: Isa>(&self, isa: I, tile: &Tile, [row, column]: [usize; 2], sums: &mut Sums) {
        let [_, n] = self.out.sizes();
        let (width, mut excess) = (TILE_COLUMNS.min(n - column), Sums::default()[0]);
        for (panel, excess) in excess.iter_mut().enumerate().take(tile.panel_count) {
            // SAFETY: the tile has this panel.
            let header = unsafe { tile.header(panel) };
            *excess = header.column_sums;
            excess.iter_mut().for_each(|sum| *sum = sum.wrapping_mul(self.left_zero));
        }
        for (at, sums) in sums.iter_mut().enumerate().take(tile.row_count) {
            let sums = sums.as_flattened_mut();
            for (sum, &excess) in sums.iter_mut().zip(excess.as_flattened()) {
                *sum = sum.wrapping_sub(excess);
            }
            // SAFETY: the row has `k` bytes, and the caller vouches for the output.
            unsafe {
                if let Some(zeros) = self.right_zeros {
                    let bytes = slice::from_raw_parts(tile.rows[at], tile.k).iter();
                    let total =
                        bytes.fold(0i32, |sum, &x| sum.wrapping_add(i32::from(x) - self.left_zero));
                    for (sum, &zero) in sums.iter_mut().zip(&zeros[column..]) {
                        *sum = sum.wrapping_sub(total.wrapping_mul(zero.into()));
                    }
                }
                self.store(isa, (((row + at) * n) as isize, column), &sums[..width]);
            }
        }
    }

    #[inline(always)]
    unsafe fn store<I: Isa>(&self, isa: I, (offset, column): (isize, usize), sums: &[i32]) {
        if self.out.dtype == DType::I32 {
            let to = self.out.at::<i32>(offset + column as isize);
            // SAFETY: the caller vouches for that part of the output.
            return unsafe { to.copy_from_nonoverlapping(sums.as_ptr(), sums.len()) };
        }
        const ONES: &[f32] = &[1.0; TILE_COLUMNS];
        let factors = self.factors.map_or(ONES, |factors| &factors[column..]);
        let mut row = [0.0; TILE_COLUMNS];
        for ((to, &sum), &factor) in row.iter_mut().zip(sums).zip(factors) {
            *to = sum as f32 * factor;
        }
        let terms = std::iter::once(&row[..sums.len()]);
        // SAFETY: as above.
        unsafe { self.destination.moved(offset, column).store_sum(isa, sums.len(), terms) }
    }
}
