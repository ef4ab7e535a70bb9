//! Lowering of convolution, pooling and their gradients, which run with channels last.

use tremula_ir::ops::{Conv, Pad, Padding, Pool};
use tremula_ir::{DType, Layout, Node, Shape, Tensor, Type, Window};
use tremula_kernels::{Epilogue, Kernel};

use super::draft::{Draft, View, with_innermost};
use super::fusion::Tail;

const CHANNELS: usize = 1;

/// With fewer channels than this, the run under one tap is too short to be worth its overhead.
const FEW_CHANNELS: usize = 16;

fn channels_last(rank: usize) -> Shape {
    with_innermost(0..rank, CHANNELS)
}

/// `view` as `[batch, depth, height, width, channel]`.
fn as_image(view: &View) -> View {
    let mut layout = view.layout.permuted(&channels_last(view.layout.rank()));
    while layout.rank() < 5 {
        layout.shape.insert(1, 1);
        layout.strides.insert(1, 0);
    }
    view.with(layout)
}

/// `view` as `[pixel, channel]`, if strides can describe that.
fn as_matrix(view: &View) -> Option<View> {
    let (pixels, channels) = (view.layout.count() / view.shape()[CHANNELS], view.shape()[CHANNELS]);
    as_image(view).layout.reshaped(&[pixels, channels]).map(|layout| view.with(layout))
}

fn in_three_dimensions(windows: &[Window]) -> [Window; 3] {
    let mut all = [Window::of_size(1); 3];
    all[3 - windows.len()..].copy_from_slice(windows);
    all
}

/// Whether a 3 × 3 filter finds so much padding in this input that the direct kernel, which passes
/// over it, is faster than Winograd's method. Smaller batches were not measured.
fn is_mostly_padding(input: &[usize]) -> bool {
    input[0] >= 8 && input[2..].iter().all(|&size| size <= 2)
}

impl Draft<'_, '_> {
    pub(super) fn pool(&mut self, op: &Pool, x: &View, ty: &Type) -> View {
        let (x, result) =
            (self.adjacent_along(x, CHANNELS), self.allocate(ty, &channels_last(ty.rank())));
        let kernel = Kernel::Pool { windows: in_three_dimensions(&op.windows), op: op.op };
        self.kernel(kernel, [as_image(&x), as_image(&result)]);
        result
    }

    pub(super) fn pool_gradient(&mut self, op: &Pool, x: &View, dy: &View) -> View {
        let (x, dy) = (self.adjacent_along(x, CHANNELS), self.adjacent_along(dy, CHANNELS));
        let result = self.allocate(&x.ty(), &channels_last(x.layout.rank()));
        let kernel = Kernel::PoolGradient { windows: in_three_dimensions(&op.windows), op: op.op };
        self.kernel(kernel, [&x, &dy, &result].map(as_image));
        result
    }

    /// For each group, `dyᵀ` times the patches of `x`, which are read in place as they are packed.
    /// The result has its input channels last, unless it is depthwise.
    pub(super) fn conv_weight_gradient(
        &mut self,
        op: &Conv,
        x: &View,
        dy: &View,
        ty: &Type,
    ) -> View {
        if let Some(result) = self.winograd_weight_gradient(op, [x, dy], ty) {
            return result;
        }
        let (groups, outputs) = (op.groups, ty.shape[0]);
        let (pixels, columns) = (dy.layout.count() / outputs, ty.count() / outputs);
        let dy = &self.dense(dy, &channels_last(ty.rank()));
        if groups > 1 && groups == outputs && ty.shape[CHANNELS] == 1 {
            let x = self.adjacent_along(x, CHANNELS);
            let result = self.allocate(ty, &with_innermost(0..ty.rank(), 0));
            let kernel = Kernel::DepthwiseGradient(in_three_dimensions(&op.windows));
            self.kernel(kernel, [as_image(&x), as_image(dy), result.clone()]);
            return result;
        }
        let by_pixel = Layout::dense(&[groups, outputs / groups, pixels], &[2, 0, 1]);
        let left = dy.with(Layout { offset: dy.layout.offset, ..by_pixel });
        let padded = self.padded(x, &op.windows);
        let patches = padded.with(patches(&padded.layout, op, dy.shape()));
        let (right, packing) = self.right_operand(&patches, &[groups, pixels, columns]);
        let result = self.allocate(ty, &channels_last(ty.rank()));
        let products = result.with(Layout::row_major(&[groups, outputs / groups, columns]));
        self.kernel(
            Kernel::MatMul { packing, epilogue: Epilogue::default() },
            [left, right, products],
        );
        result
    }

    pub(super) fn conv(&mut self, op: &Conv, node: &Node, tail: &Tail) -> View {
        if !is_mostly_padding(&self.graph.ty(node.operands[0]).shape)
            && let Some(result) = self.winograd_conv(op, node, tail)
        {
            return result;
        }
        let (x, weights, ty) = (
            self.view(node.operands[0]),
            self.view(node.operands[1]),
            self.graph.ty(node.results[0]),
        );
        let (x, windows) = self.conv_input(op, &x);
        let result = self.allocate(ty, &channels_last(ty.rank()));
        let (epilogue, extras) = self.epilogue(tail, &result, Some(CHANNELS));
        let (groups, outputs, inputs) = (op.groups, weights.shape()[0], weights.shape()[1]);
        let (mut input, mut output) = (as_image(&x), as_image(&result));

        let (kernel, weights) = if inputs == 1 && outputs == groups {
            (
                Kernel::Depthwise { windows, epilogue },
                self.dense(&weights, &with_innermost(0..ty.rank(), 0)),
            )
        } else {
            let depth = weights.layout.count() / outputs;
            let (weights, packing) =
                self.right_operand(&by_group(&weights, groups), &[groups, depth, outputs / groups]);
            let is_pointwise = groups == 1 && windows == [Window::of_size(1); 3];
            if let Some(matrices) = as_matrix(&x).zip(as_matrix(&result)).filter(|_| is_pointwise) {
                (input, output) = matrices;
                (Kernel::MatMul { packing, epilogue }, weights)
            } else {
                (Kernel::Conv { windows, groups, packing, epilogue }, weights)
            }
        };
        self.kernel(kernel, [input, weights].into_iter().chain(extras).chain([output]));
        result
    }

    /// The input with channels last, and the windows to slide over it.
    ///
    /// One with few channels is padded in memory, so that a whole row of taps is one run.
    fn conv_input(&mut self, op: &Conv, x: &View) -> (View, [Window; 3]) {
        let mut windows = in_three_dimensions(&op.windows);
        let is_narrow = op.groups == 1 && x.shape()[CHANNELS] < FEW_CHANNELS;
        if !is_narrow || windows[2].padding == (0, 0) || windows[2].dilation > 1 {
            return (self.adjacent_along(x, CHANNELS), windows);
        }
        windows.iter_mut().for_each(|window| window.padding = (0, 0));
        (self.padded(x, &op.windows), windows)
    }

    /// `x` with channels last and the padding of `windows` in memory.
    fn padded(&mut self, x: &View, windows: &[Window]) -> View {
        if windows.iter().all(|window| window.padding == (0, 0)) {
            return self.adjacent_along(x, CHANNELS);
        }
        let spatial = windows.iter().map(|window| Padding::ends(window.padding));
        let pad = Pad { padding: [Padding::default(); 2].into_iter().chain(spatial).collect() };
        let sizes = x
            .shape()
            .iter()
            .zip(&pad.padding)
            .map(|(size, padding)| padding.before + size + padding.after);
        let ty = Type { dtype: x.dtype, shape: sizes.collect() };
        let zero =
            View::of_constant(Tensor::zeros(DType::F32, &[]).expect("a scalar is small").into());
        self.aside("Pad", |draft| draft.pad(&pad, x, &zero, (&ty, &channels_last(ty.rank()))))
    }
}

/// Weights `[out, in, taps..]` as `[group, taps.., in, out / groups]`.
fn by_group(weights: &View, groups: usize) -> View {
    let rank = weights.layout.rank();
    let axes: Shape = [0].into_iter().chain(2..rank).chain([1, 0]).collect();
    let mut layout: Layout = weights.layout.permuted(&axes);
    layout.shape[rank] /= groups;
    layout.shape[0] = groups;
    layout.strides[0] *= layout.shape[rank] as isize;
    weights.with(layout)
}

/// The elements under each window as `[group, image, positions.., taps.., channel]`, given the
/// layout of the padded input and the shape of the output.
fn patches(padded: &Layout, op: &Conv, output: &[usize]) -> Layout {
    let (channels, steps) = (padded.shape[CHANNELS] / op.groups, &padded.strides);
    let spatial = || op.windows.iter().zip(&steps[2..]);
    let positions = spatial()
        .zip(&output[2..])
        .map(|((window, step), &count)| (count, window.stride as isize * step));
    let taps = spatial().map(|(window, step)| (window.size, window.dilation as isize * step));
    let outer = [(op.groups, channels as isize * steps[CHANNELS]), (output[0], steps[0])];
    let (shape, strides) =
        outer.into_iter().chain(positions).chain(taps).chain([(channels, steps[CHANNELS])]).unzip();
    Layout { offset: padded.offset, shape, strides }
}
