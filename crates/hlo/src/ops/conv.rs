//! Matrix products and convolutions.
//!
//! HLO has one convolution, and writes both gradients as it, with dilated operands. They are turned
//! back into the forms that multiply no inserted zeros.

use tremula_ir::ops::{Conv, ConvWeightGradient};
use tremula_ir::{Expr, Result, Shape, Span, Window, ensure};

use super::movement::placed;
use crate::frame::Node;
use crate::proto::{PaddingDimension, WindowDimension, sizes};
use crate::views::{other_axes, padded, permuted, picked, reshaped};

pub(super) fn dot<'p>(node: &Node<'_, 'p>) -> Result<Expr<'p>> {
    let ([a, b], ty, numbers) = (node.arrays()?, node.ty()?, &node.hlo.dot_dimension_numbers);
    let as_matrices = |x: Expr<'p>, batch: &[u64], summed: &[u64], sums_rows: bool| {
        let (batch, summed) = (sizes(batch), sizes(summed));
        let free = other_axes(x.rank(), &[&batch[..], &summed].concat());
        let (rows, columns) = if sums_rows { (summed, free) } else { (free, summed) };
        let count = |axes: &[usize]| axes.iter().map(|&axis| x.shape()[axis]).product();
        let mut shape: Shape = picked(&x.shape(), &batch);
        shape.extend([count(&rows), count(&columns)]);
        reshaped(permuted(x.cast(ty.dtype)?, &[&batch[..], &rows, &columns].concat())?, &shape)
    };
    let a =
        as_matrices(a, &numbers.lhs_batch_dimensions, &numbers.lhs_contracting_dimensions, false);
    let b =
        as_matrices(b, &numbers.rhs_batch_dimensions, &numbers.rhs_contracting_dimensions, true);
    a?.matmul(b?)?.reshape(&ty.shape)
}

pub(super) fn convolution<'p>(node: &Node<'_, 'p>) -> Result<Expr<'p>> {
    let ([x, kernel], ty, hlo) = (node.arrays()?, node.ty()?, node.hlo);
    let (n, windows) = (&hlo.convolution_dimension_numbers, &hlo.window.dimensions[..]);
    let axes = |first, second, spatial: &[u64]| sizes(&[&[first, second], spatial].concat());
    let x_axes =
        axes(n.input_batch_dimension, n.input_feature_dimension, &n.input_spatial_dimensions);
    let kernel_axes = axes(
        n.kernel_output_feature_dimension,
        n.kernel_input_feature_dimension,
        &n.kernel_spatial_dimensions,
    );
    let places =
        axes(n.output_batch_dimension, n.output_feature_dimension, &n.output_spatial_dimensions);
    let lengths: Shape = picked(&ty.shape, &places[2..]);

    let x = permuted(x.cast(ty.dtype)?, &x_axes)?;
    let mut reversed = (2..).zip(windows).filter(|(_, window)| window.window_reversal);
    let kernel = permuted(kernel.cast(ty.dtype)?, &kernel_axes)?;
    let kernel = reversed.try_fold(kernel, |kernel, (axis, _)| kernel.reverse(axis))?;
    let groups = hlo.feature_group_count.max(1) as usize;

    // The gradient of weights sums over the batch, which then is the first axis and the feature.
    if hlo.batch_group_count > 1 || (n.input_feature_dimension == 0 && groups == 1) {
        let swapped = |axes: &[usize]| [&[axes[1], axes[0]], &axes[2..]].concat();
        let swap = swapped(&(0..x.rank()).collect::<Shape>());
        let (x, dy) = (permuted(x, &swap)?, permuted(kernel, &swap)?);
        let gradient = weight_gradient(x, dy, windows, &lengths, hlo.batch_group_count.max(1))?;
        return placed(gradient, &swapped(&places));
    }
    let result = match spreading(windows) {
        Some(windows) => {
            x.conv_transposed(swap_channels(kernel, groups)?, &windows, groups, &lengths)
        }
        None => sliding(x, windows).and_then(|(x, windows)| x.conv(kernel, windows, groups)),
    };
    placed(result?, &places)
}

/// The IR's windows for `x`, which is `[batch, channels, spatial..]`, and `x` with zeros inserted
/// and ends cut as `windows` ask.
fn sliding<'p>(x: Expr<'p>, windows: &[WindowDimension]) -> Result<(Expr<'p>, Vec<Window>)> {
    sliding_over(x, windows, x.builder().scalar(x.dtype(), 0)?)
}

/// As [`sliding`], with `fill` in place of zeros.
pub(super) fn sliding_over<'p>(
    x: Expr<'p>,
    windows: &[WindowDimension],
    fill: Expr<'p>,
) -> Result<(Expr<'p>, Vec<Window>)> {
    let spatial = windows.iter().map(|window| PaddingDimension {
        edge_padding_low: window.padding_low.min(0),
        edge_padding_high: window.padding_high.min(0),
        interior_padding: window.base_dilation.saturating_sub(1),
    });
    let padding: Vec<_> = [PaddingDimension::default(); 2].into_iter().chain(spatial).collect();
    let window = |window: &WindowDimension| Window {
        size: window.size as usize,
        stride: window.stride as usize,
        dilation: window.window_dilation as usize,
        padding: (window.padding_low.max(0) as usize, window.padding_high.max(0) as usize),
    };
    Ok((padded(x, &padding, fill)?, windows.iter().map(window).collect()))
}

/// The windows of the convolution that this one is the transpose of, if it dilates its input.
fn spreading(windows: &[WindowDimension]) -> Option<Vec<Window>> {
    let forward = |window: &WindowDimension| {
        let (size, dilation) = (window.size as usize, window.window_dilation as usize);
        let before = usize::try_from(((size - 1) * dilation) as i64 - window.padding_low).ok()?;
        let stride = window.base_dilation as usize;
        (window.stride == 1).then_some(Window { size, stride, dilation, padding: (before, 0) })
    };
    let dilates = windows.iter().any(|window| window.base_dilation > 1);
    dilates.then(|| windows.iter().map(forward).collect())?
}

/// Weights `[out, in / groups, taps..]` as `[in, out / groups, taps..]`, with the taps reversed.
fn swap_channels(kernel: Expr<'_>, groups: usize) -> Result<Expr<'_>> {
    let (shape, kernel) = (kernel.shape(), (2..kernel.rank()).try_fold(kernel, Expr::reverse)?);
    let (outputs, inputs, taps) = (shape[0] / groups, shape[1], &shape[2..]);
    let grouped = kernel.reshape(&[&[groups, outputs, inputs], taps].concat())?.move_axis(2, 1)?;
    grouped.reshape(&[&[groups * inputs, outputs], taps].concat())
}

/// HLO slides `dy` over `x`, so its stride is the forward dilation and its dilation the stride.
fn weight_gradient<'p>(
    x: Expr<'p>,
    dy: Expr<'p>,
    windows: &[WindowDimension],
    taps: &[usize],
    groups: u64,
) -> Result<Expr<'p>> {
    let (mut x, mut windows) = sliding(x, windows)?;
    for (axis, (window, &size)) in (2..).zip(windows.iter_mut().zip(taps)) {
        let Window { size: positions, stride: dilation, dilation: stride, padding } = *window;
        // The forward window must take exactly as many positions as `dy` has.
        ensure!((1..=i32::MAX as usize).contains(&size), "a window cannot have {size} taps");
        let reach =
            ((size - 1) * dilation + (positions - 1) * stride + 1).saturating_sub(padding.0);
        let length = x.shape()[axis];
        x = x.narrow(axis, Span::new(0, length.min(reach)))?;
        let padding = (padding.0, reach.saturating_sub(length));
        *window = Window { size, stride, dilation, padding };
    }
    let of = Conv { windows, groups: groups as usize };
    x.builder().apply_one(ConvWeightGradient { of }, &[x, dy])
}
