//! The packed form of an int8 matrix, which is the same for every instruction set.
//!
//! It is cut into panels of 16 columns. A panel is a [`Header`], and then a line for each four
//! rows, in which the four bytes of a column are adjacent. Zeros fill what the matrix does not.

use std::slice;

use tremula_base::Layout;

use crate::{Context, View};

pub(super) const PANEL_COLUMNS: usize = 16;

/// The rows whose products one instruction adds up.
pub(super) const QUAD: usize = 4;

/// The bytes of four rows of a panel.
pub(super) const LINE: usize = QUAD * PANEL_COLUMNS;

/// What is known of a panel. It takes two lines, so that those after it stay aligned.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Header {
    pub(super) column_sums: [i32; PANEL_COLUMNS],
    /// The greatest magnitude in each column.
    pub(super) peaks: [i32; PANEL_COLUMNS],
}

/// The size of a panel of `k` rows.
pub(super) fn panel_size(k: usize) -> usize {
    size_of::<Header>() + k.div_ceil(QUAD) * LINE
}

/// The size of a packed matrix of `[k, n]`.
pub fn packed_byte_count(shape: &[usize]) -> usize {
    shape[1].div_ceil(PANEL_COLUMNS) * panel_size(shape[0])
}

/// Packs the matrix that `layout` describes in `source`.
///
/// # Panics
/// If the layout does not fit, or `packed` is not of [`packed_byte_count`].
pub fn pack_bytes(context: Context, source: &[u8], layout: &Layout, packed: &mut [u8]) {
    assert!(layout.fits_in(source.len()) && packed.len() == packed_byte_count(&layout.shape));
    let (dtype, flat) = (tremula_base::DType::I8, Layout::row_major(&[packed.len()]));
    let from = View::new(source.as_ptr().cast_mut(), dtype, layout);
    // SAFETY: both were checked above, and the borrows keep them apart.
    unsafe { pack_into(context, [from, View::new(packed.as_mut_ptr(), dtype, &flat)]) }
}

/// See [`Kernel::PackBytes`](crate::Kernel::PackBytes), whose contract this has.
pub(crate) unsafe fn pack_into(context: Context, [matrix, packed]: [View; 2]) {
    let ([k, n], [down, across]) = (matrix.sizes(), matrix.strides());
    context.split(n.div_ceil(PANEL_COLUMNS), k * PANEL_COLUMNS, |panels| {
        for panel in panels {
            let (first, start) = (panel * PANEL_COLUMNS, (panel * panel_size(k)) as isize);
            // SAFETY: the caller vouches for the output, and this panel is this task's alone.
            let bytes = unsafe { slice::from_raw_parts_mut(packed.at::<i8>(start), panel_size(k)) };
            bytes.fill(0);
            let (front, lines) = bytes.split_at_mut(size_of::<Header>());
            let mut header = Header { column_sums: [0; PANEL_COLUMNS], peaks: [0; PANEL_COLUMNS] };
            for row in 0..k {
                for column in 0..PANEL_COLUMNS.min(n - first) {
                    let offset = row as isize * down + (first + column) as isize * across;
                    // SAFETY: the element lies in the matrix.
                    let x = unsafe { *matrix.at::<i8>(offset) };
                    lines[row / QUAD * LINE + column * QUAD + row % QUAD] = x;
                    let sum = &mut header.column_sums[column];
                    *sum = sum.wrapping_add(x.into());
                    header.peaks[column] = header.peaks[column].max(i32::from(x).abs());
                }
            }
            // SAFETY: `front` is of the size of a header.
            unsafe { front.as_mut_ptr().cast::<Header>().write_unaligned(header) };
        }
    });
}
