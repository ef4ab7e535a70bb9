//! The attributes that describe the sliding windows of convolution and pooling.

use tremula_ir::{Binary, Expr, Result, Shape, Window, ensure};

use super::util::{iota_along, product};
use crate::node::Node;

/// The attributes of an op with windows, after its own. Some exporters write an empty `auto_pad`.
macro_rules! window_attributes {
    ($own:literal) => {
        concat!(
            $own,
            " auto_pad=NOTSET|SAME_UPPER|SAME_LOWER|VALID| dilations kernel_shape pads strides"
        )
    };
}
pub(super) use window_attributes;

/// A list of `len` sizes, each `default` if the attribute is absent, and none below `least`.
pub(super) fn sizes(
    node: Node<'_>,
    name: &str,
    len: usize,
    default: usize,
    least: i64,
) -> Result<Shape> {
    let Some(sizes) = node.ints(name)?.filter(|sizes| !sizes.is_empty()) else {
        return Ok(Shape::from_elem(default, len));
    };
    ensure!(sizes.len() == len, "attribute {name:?} should have {len} elements, but is {sizes:?}");
    let is_sound = |size| (least..=i32::MAX.into()).contains(size);
    ensure!(sizes.iter().all(is_sound), "attribute {name:?} cannot be {sizes:?}");
    Ok(sizes.iter().map(|&size| size as usize).collect())
}

/// The distance from the first tap to the last, plus one.
pub fn extent(window: &Window) -> usize {
    (window.size - 1) * window.dilation + 1
}

/// The node's `auto_pad`, unless it has explicit padding.
pub(super) fn auto_pad(node: Node<'_>) -> Result<Option<&str>> {
    let Some(mode) =
        Some(node.text_or("auto_pad", "")?).filter(|mode| !["", "NOTSET"].contains(mode))
    else {
        return Ok(None);
    };
    let is_padded = node.ints("pads")?.is_some_and(|pads| pads.iter().any(|&pad| pad != 0));
    ensure!(!is_padded, "it has both pads and auto_pad={mode}");
    Ok(Some(mode))
}

/// Shares `total` between the two ends. An odd element goes last only for `SAME_UPPER`.
pub(super) fn split_padding(total: usize, mode: Option<&str>) -> (usize, usize) {
    let (less, more) = (total / 2, total - total / 2);
    if mode == Some("SAME_UPPER") { (less, more) } else { (more, less) }
}

/// Windows of size `kernel`, with the node's strides, dilations and explicit padding.
pub(super) fn explicit_windows(node: Node<'_>, kernel: &[usize]) -> Result<Vec<Window>> {
    let rank = kernel.len();
    let is_sound = kernel.iter().all(|size| (1..=i32::MAX as usize).contains(size));
    ensure!(is_sound, "a kernel cannot have the shape {kernel:?}");
    if node.ints("kernel_shape")?.is_some() {
        let declared = sizes(node, "kernel_shape", rank, 0, 1)?;
        ensure!(
            declared[..] == *kernel,
            "kernel_shape is {declared:?}, but the weights have {kernel:?}"
        );
    }
    let (strides, dilations) =
        (sizes(node, "strides", rank, 1, 1)?, sizes(node, "dilations", rank, 1, 1)?);
    let pads = sizes(node, "pads", 2 * rank, 0, 0)?;
    let window = |axis: usize| Window {
        size: kernel[axis],
        stride: strides[axis],
        dilation: dilations[axis],
        padding: (pads[axis], pads[rank + axis]),
    };
    Ok((0..rank).map(window).collect())
}

/// The node's windows of size `kernel` over spatial axes of `lengths`.
pub(super) fn windows(node: Node<'_>, kernel: &[usize], lengths: &[usize]) -> Result<Vec<Window>> {
    let mut windows = explicit_windows(node, kernel)?;
    if let mode @ Some("SAME_UPPER" | "SAME_LOWER") = auto_pad(node)? {
        for (window, &length) in windows.iter_mut().zip(lengths) {
            let last_start = length.div_ceil(window.stride).saturating_sub(1) * window.stride;
            window.padding =
                split_padding((last_start + extent(window)).saturating_sub(length), mode);
        }
    }
    Ok(windows)
}

/// For each axis, where each tap lies at each point of `grid`, counted from the start of the padding.
///
/// The results are `[taps, points]`, in the graph of `x`.
pub(super) fn tap_coordinates<'p>(
    x: Expr<'p>,
    windows: &[Window],
    grid: &[usize],
) -> Result<Vec<Expr<'p>>> {
    let kernel: Shape = windows.iter().map(|window| window.size).collect();
    let coordinate = |sizes: &[usize], axis: usize, along: usize| {
        let numbers = iota_along(x.builder(), product(sizes.iter().copied()), along, 2)?;
        let inner = product(sizes[axis + 1..].iter().copied()).max(1);
        (numbers / inner as i64)?.binary(Binary::Rem, sizes[axis].max(1) as i64)
    };
    let along = |(axis, window): (usize, &Window)| {
        (coordinate(&kernel, axis, 0)? * window.dilation as i64)?
            + coordinate(grid, axis, 1)? * window.stride as i64
    };
    windows.iter().enumerate().map(along).collect()
}
