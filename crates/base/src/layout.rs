//! Strided layouts: where each element of a tensor lies in memory.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::{DType, Shape, Type};

/// The distance between neighbours along each axis, in elements.
pub type Strides = SmallVec<[isize; 4]>;

/// The `len` indices `start`, `start + step` and so on along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Span {
    /// The first index.
    pub start: usize,
    /// The distance to the next, which may be negative.
    pub step: isize,
    /// How many there are.
    pub len: usize,
}

impl Span {
    /// `len` adjacent indices.
    pub const fn new(start: usize, len: usize) -> Self {
        Self { start, step: 1, len }
    }

    /// Whether the indices are distinct and all below `size`.
    pub fn fits(&self, size: usize) -> bool {
        let last = self.start as i128 + (self.len as i128 - 1) * self.step as i128;
        self.len == 0 || (self.step != 0 && self.start < size && (0..size as i128).contains(&last))
    }
}

/// Element `i` of a tensor lies `offset + Σ i[axis] · strides[axis]` elements into its storage.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layout {
    /// The position of the first element.
    pub offset: usize,
    /// The size of each axis.
    pub shape: Shape,
    /// Zero along a broadcast axis, and negative along a reversed one.
    pub strides: Strides,
}

impl Layout {
    /// The dense row-major layout.
    pub fn row_major(shape: &[usize]) -> Self {
        Self::dense(shape, &(0..shape.len()).collect::<Shape>())
    }

    /// The dense layout whose axes nest in `order`, outermost first.
    pub fn dense(shape: &[usize], order: &[usize]) -> Self {
        let mut strides: Strides = smallvec![0; shape.len()];
        let mut stride = 1;
        for &axis in order.iter().rev() {
            strides[axis] = stride;
            stride *= shape[axis].max(1) as isize;
        }
        Self { offset: 0, shape: Shape::from_slice(shape), strides }
    }

    /// The number of axes.
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    pub fn count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size and the stride of each axis.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// Whether moving along `axis` reaches other elements.
    pub fn varies_along(&self, axis: usize) -> bool {
        self.shape[axis] > 1 && self.strides[axis] != 0
    }

    /// The number of elements, counting repeats along broadcast axes once.
    pub fn distinct_count(&self) -> usize {
        self.axes().map(|(size, stride)| if stride == 0 { size.min(1) } else { size }).product()
    }

    /// The axes from outermost to innermost in memory. Those that do not vary keep their place.
    pub fn order(&self) -> Shape {
        let mut varying: Shape = (0..self.rank()).filter(|&axis| self.varies_along(axis)).collect();
        varying.sort_by_key(|&axis| Reverse(self.strides[axis].unsigned_abs()));
        let mut sorted = varying.into_iter();
        let place = |axis| if self.varies_along(axis) { sorted.next() } else { Some(axis) };
        (0..self.rank()).filter_map(place).collect()
    }

    /// Whether both layouts put every element in the same place, offsets apart.
    pub fn has_strides_of(&self, other: &Self) -> bool {
        let agree = |((size, stride), &other)| size <= 1 || stride == other;
        self.shape == other.shape && self.axes().zip(&other.strides).all(agree)
    }

    /// Whether the elements lie side by side in some order of the axes.
    pub fn is_dense(&self) -> bool {
        self.has_strides_of(&Self::dense(&self.shape, &self.order()))
    }

    /// The layout whose axis `i` is this one's `axes[i]`. Axes left out are fixed at index 0.
    pub fn permuted(&self, axes: &[usize]) -> Self {
        Self {
            offset: self.offset,
            shape: axes.iter().map(|&axis| self.shape[axis]).collect(),
            strides: axes.iter().map(|&axis| self.strides[axis]).collect(),
        }
    }

    /// The part that `span` selects along `axis`.
    pub fn narrowed(mut self, axis: usize, span: Span) -> Self {
        if span.len > 0 {
            self.offset = self.offset.wrapping_add_signed(span.start as isize * self.strides[axis]);
        }
        if span.len > 1 {
            self.strides[axis] *= span.step;
        }
        self.shape[axis] = span.len;
        self
    }

    /// The part that `spans` select, one for each axis.
    pub fn sliced(&self, spans: &[Span]) -> Self {
        spans.iter().enumerate().fold(self.clone(), |part, (axis, &span)| part.narrowed(axis, span))
    }

    /// The layout with its axes of size 1 repeated to fill `shape`.
    pub fn broadcast(&self, shape: &[usize]) -> Self {
        let stride = |((size, stride), &to)| if size == to { stride } else { 0 };
        let strides = self.axes().zip(shape).map(stride).collect();
        Self { offset: self.offset, shape: Shape::from_slice(shape), strides }
    }

    /// The same elements in row-major order under another shape, if strides can describe that.
    pub fn reshaped(&self, shape: &[usize]) -> Option<Self> {
        let mut result = Self { offset: self.offset, ..Self::row_major(shape) };
        if self.count() <= 1 {
            return Some(result);
        }
        let mut runs = self.merged_axes();
        for (axis, &size) in shape.iter().enumerate().rev().filter(|(_, size)| **size != 1) {
            let (run, stride) = runs.pop()?;
            if !run.is_multiple_of(size) {
                return None;
            }
            result.strides[axis] = stride;
            if run > size {
                runs.push((run / size, stride * size as isize));
            }
        }
        Some(result)
    }

    /// Sizes and strides with axes of size 1 dropped, and neighbours that step evenly joined.
    fn merged_axes(&self) -> SmallVec<[(usize, isize); 4]> {
        let mut runs: SmallVec<[(usize, isize); 4]> = SmallVec::new();
        for (size, stride) in self.axes().filter(|&(size, _)| size != 1) {
            match runs.last_mut() {
                Some(outer) if outer.1 == stride * size as isize => {
                    *outer = (outer.0 * size, stride)
                }
                _ => runs.push((size, stride)),
            }
        }
        runs
    }

    /// The position in storage of the element with row-major index `index`.
    #[inline]
    pub fn position(&self, mut index: usize) -> usize {
        let mut position = self.offset;
        for (size, stride) in self.axes().rev().filter(|&(size, _)| size > 1) {
            position = position.wrapping_add_signed((index % size) as isize * stride);
            index /= size;
        }
        position
    }

    /// The position in storage of every element, in row-major order.
    pub fn positions(&self) -> impl Iterator<Item = usize> + use<> {
        let mut runs = self.merged_axes();
        let (len, stride) = runs.pop().unwrap_or((1, 0));
        let (shape, strides) = runs.into_iter().unzip();
        let rows = Self { offset: self.offset, shape, strides };
        (0..rows.count()).flat_map(move |row| {
            let start = rows.position(row);
            (0..len).map(move |index| start.wrapping_add_signed(index as isize * stride))
        })
    }

    /// Whether it has a stride for each axis, and sizes that the other methods can compute with.
    pub fn is_well_formed(&self) -> bool {
        let is_countable = Type::new(DType::U8, &self.shape).checked().is_ok();
        is_countable && self.strides.len() == self.rank()
    }

    /// Whether every element lies within storage of `count` elements.
    pub fn fits_in(&self, count: usize) -> bool {
        let reaches = || self.axes().map(|(size, stride)| (size as i128 - 1) * stride as i128);
        let lowest = self.offset as i128 + reaches().filter(|&reach| reach < 0).sum::<i128>();
        let highest = self.offset as i128 + reaches().filter(|&reach| reach > 0).sum::<i128>();
        self.count() == 0 || (lowest >= 0 && highest < count as i128)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn positions(layout: &Layout) -> Vec<usize> {
        layout.positions().collect()
    }

    #[test]
    fn a_reshape_keeps_the_order_of_elements_or_declines() {
        let channels_last = Layout::dense(&[2, 6, 4, 5], &[0, 2, 3, 1]);
        for shape in [&[2, 6, 20][..], &[2, 2, 3, 1, 4, 5], &[2, 6, 2, 10]] {
            assert_eq!(
                positions(&channels_last.reshaped(shape).unwrap()),
                positions(&channels_last)
            );
        }
        assert_eq!(channels_last.reshaped(&[2, 120]), None);
        assert_eq!(channels_last.reshaped(&[12, 20]), None);
    }

    #[test]
    fn a_reversed_slice_walks_backwards() {
        let rows = Span { start: 2, step: -2, len: 2 };
        let part = Layout::row_major(&[3, 4]).sliced(&[rows, Span::new(1, 2)]);
        assert_eq!(positions(&part), [9, 10, 1, 2]);
        assert!(part.fits_in(11) && !part.fits_in(10) && !part.is_dense());
    }

    #[test]
    fn order_lists_axes_from_the_outermost() {
        assert_eq!(Layout::dense(&[2, 3, 4], &[2, 0, 1]).order()[..], [2, 0, 1]);
        assert_eq!(Layout::row_major(&[3, 1]).broadcast(&[3, 4]).order()[..], [0, 1]);
    }
}
