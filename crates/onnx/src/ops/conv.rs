//! Convolution and its transpose.

use tremula_ir::{DType, Expr, Result, Shape, Span, Type, Unary, Window, ensure};

use super::util::{dims, per_channel, plus, product, require_float, require_unrollable};
use super::window::{
    auto_pad, explicit_windows, extent, sizes, split_padding, window_attributes, windows,
};
use super::{Operator, Outputs, general, op, outputs};
use crate::node::Node;

pub(super) const OPERATORS: &[Operator] = &[
    op("Conv", 1, 3, conv).with(window_attributes!("group")),
    op("ConvTranspose", 1, 3, conv_transpose)
        .with(window_attributes!("group output_padding output_shape"))
        .widened(),
    general("CausalConvWithState", 27, 4, causal_conv).with("activation=none|silu|swish dilation"),
];

pub(super) fn require_matching_ranks(x: Expr<'_>, weights: Expr<'_>) -> Result<()> {
    let fits = x.rank() > 2 && weights.rank() == x.rank();
    ensure!(fits, "cannot convolve {} with {}", x.ty(), weights.ty());
    Ok(())
}

pub(super) fn conv(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, weights) = (node.input(0)?, node.input(1)?);
    require_matching_ranks(x, weights)?;
    let windows = windows(node, &weights.shape()[2..], &x.shape()[2..])?;
    biased(x.conv(weights, windows, node.count("group", Some(1))?)?, node.optional(2)?)
}

pub(super) fn biased<'p>(x: Expr<'p>, bias: Option<Expr<'p>>) -> Result<Expr<'p>> {
    plus(x, bias.map(|bias| per_channel(bias, x)).transpose()?)
}

fn conv_transpose(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, weights, groups) = (node.input(0)?, node.input(1)?, node.count("group", Some(1))?);
    require_matching_ranks(x, weights)?;
    let shape = weights.shape();
    let fits = shape[0] == x.shape()[1] && shape[0].is_multiple_of(groups);
    ensure!(
        fits,
        "the channels of {} and {} do not match in {groups} groups",
        x.ty(),
        weights.ty()
    );
    let mut windows = explicit_windows(node, &shape[2..])?;
    require_unrollable(product(windows.iter().map(|window| window.stride)), "stride phases")?;
    let lengths = fit_padding(node, &mut windows, &x.shape()[2..])?;
    let result = x.conv_transposed(weights, &windows, groups, &lengths)?;
    biased(result, node.optional(2)?)
}

/// The spatial sizes of the result. If the node dictates them, the padding is set to match.
fn fit_padding(node: Node<'_>, windows: &mut [Window], inputs: &[usize]) -> Result<Shape> {
    let (rank, mode) = (windows.len(), auto_pad(node)?);
    let extra = sizes(node, "output_padding", rank, 0, 0)?;
    let dictated = match node.ints("output_shape")?.map_or(0, <[i64]>::len) {
        0 => None,
        // Early exporters included the batch and the channels.
        len if len == rank + 2 => Some(sizes(node, "output_shape", len, 0, 0)?[2..].into()),
        _ => Some(sizes(node, "output_shape", rank, 0, 0)?),
    };
    let mut lengths = Shape::new();
    for (axis, window) in windows.iter_mut().enumerate() {
        ensure!(inputs[axis] > 0, "a spatial axis of the input is empty");
        let full = (inputs[axis] - 1) * window.stride + extent(window) + extra[axis];
        let same =
            matches!(mode, Some("SAME_UPPER" | "SAME_LOWER")).then(|| inputs[axis] * window.stride);
        if let Some(length) = dictated.as_ref().map(|lengths| lengths[axis]).or(same) {
            window.padding = split_padding(full.saturating_sub(length), mode);
            lengths.push(length);
        } else {
            let padding = window.padding.0 + window.padding.1;
            ensure!(padding <= full, "cannot remove {padding} of {full} elements as padding");
            lengths.push(full - padding);
        }
    }
    Type::new(DType::U8, &lengths).checked()?;
    Ok(lengths)
}

/// A depthwise convolution that continues from the samples of an earlier call, and gives its last.
pub(super) fn causal_conv(node: Node<'_>) -> Result<Outputs> {
    let (x, weights, builder) = (require_float(node.input(0)?)?, node.input(1)?, node.builder());
    let ([batch, channels, length], [filters, depth, size]) = (dims(x)?, dims(weights)?);
    let fits = (filters, depth) == (channels, 1) && size > 0;
    ensure!(fits, "{} is not a filter for each channel of {}", weights.ty(), x.ty());
    let window = Window { dilation: node.count("dilation", Some(1))?, ..Window::of_size(size) };
    let history = product([size - 1, window.dilation]);
    let state = x.ty().with_shape(&[batch, channels, history]);
    let past = node.optional(3)?.map_or_else(|| builder.full(&state, 0), Ok)?;
    ensure!(past.ty() == state, "the past state should be {state}, not {}", past.ty());
    let samples = builder.concat(&[past, x], 2)?;
    let present = samples.narrow(2, Span::new(length, history))?;
    if x.count() == 0 {
        return outputs([x, present]);
    }
    let sums = samples.widen()?.conv(weights.widen()?, vec![window], channels)?;
    let y = biased(sums, node.optional(2)?.map(Expr::widen).transpose()?)?;
    let y = if node.text_or("activation", "none")? == "none" { y } else { y.unary(Unary::Silu)? };
    outputs([y.cast(x.dtype())?, present])
}
