//! The list of kernels, and what each asks of its operands.

use serde::{Deserialize, Serialize};
use tremula_base::{Binary, Result, Rounding, Trap, Window};

use crate::{
    Attention, Context, ElementProgram, Epilogue, Packing, View, bytes, conv, copy,
    depthwise_gradient, elementwise, gemm, half_product, indexing, matmul, pool_gradient, random,
    rows, sequential, sliding, trap,
};

/// What to compute. Operands are listed inputs first, and no operand is empty unless stated.
///
/// Those that do arithmetic on anything but float32 say so. "Rows" have adjacent elements along
/// the last axis. An "image" is `[batch, depth, height, width, channel]` with rows of channels, and
/// is dense and row-major if it is an output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kernel {
    /// `source, target` of any one type and shape, as [`copy_layouts`](crate::copy_layouts) gives.
    Copy,
    /// The program's inputs, then its outputs, of any types and one shape of rank 2 or more. An
    /// output may be the very memory of inputs that have its layout and its size of element.
    Map(ElementProgram),
    /// The program's inputs, then the output, of any types, as
    /// [`reduce_layouts`](crate::reduce_layouts) gives.
    Reduce {
        /// What is reduced.
        program: ElementProgram,
        /// `Add`, `Mul`, `Max` or `Min`.
        op: Binary,
        /// How many axes are reduced.
        axes: usize,
        /// Whether they are the last ones. Otherwise one kept axis follows them.
        is_innermost: bool,
    },
    /// Matrices `[.., m, k]` and `[.., k, n]`, the epilogue's operands, and rows `[.., m, n]`.
    /// If the second are not packed, each of `k` and `n` may be split over several axes.
    MatMul {
        /// When the second are packed.
        packing: Packing,
        /// What is done to the result.
        epilogue: Epilogue,
    },
    /// Matrices `[.., k, n]`, and room for as many elements as [`packed_count`](crate::packed_count).
    Pack,
    /// An image, weights `[group, taps · inputs, outputs]`, the epilogue's operands, and an image.
    Conv {
        /// Along depth, height and width.
        windows: [Window; 3],
        /// The number of groups.
        groups: usize,
        /// As for [`MatMul`](Self::MatMul).
        packing: Packing,
        /// What is done to the result.
        epilogue: Epilogue,
    },
    /// See [`Winograd`](crate::Winograd).
    Winograd(crate::Winograd),
    /// An image, dense weights `[taps, channels]`, the epilogue's operands, and an image.
    Depthwise {
        /// Along depth, height and width.
        windows: [Window; 3],
        /// What is done to the result.
        epilogue: Epilogue,
    },
    /// The input of a [`Depthwise`](Self::Depthwise) with these windows, the image of the gradient
    /// of its result, and the dense gradient of its weights.
    DepthwiseGradient([Window; 3]),
    /// An image and an image.
    Pool {
        /// Along depth, height and width.
        windows: [Window; 3],
        /// `Add` or `Max`.
        op: Binary,
    },
    /// The image that was pooled, the gradient of the result, and the gradient of the image.
    PoolGradient {
        /// Along depth, height and width.
        windows: [Window; 3],
        /// `Add` or `Max`.
        op: Binary,
    },
    /// Rows and rows.
    Softmax {
        /// Whether the result is the logarithm.
        log: bool,
    },
    /// Rows, one row of scales, one row of biases, and rows. For the gradient of the input, the
    /// third operand is the rows of the gradient of the result.
    LayerNorm {
        /// Added to the variance.
        epsilon: f32,
        /// Whether the mean is subtracted.
        centre: bool,
        /// Whether the variance is taken as `mean(x²) - mean(x)²`.
        is_fast: bool,
        /// Whether this computes the gradient.
        is_gradient: bool,
    },
    /// See [`Attention`].
    Attention(Attention),
    /// The inputs of an [`Attention`], then rows: the gradient of its result, and those of `q`,
    /// `k` and `v` to fill.
    AttentionGradient(Attention),
    /// Rows `[outer, size, inner]` of any type, dense int64 indices, and a dense output. Any of
    /// them may be empty.
    Gather,
    /// Dense int64 indices, dense updates, and the dense `[outer, size, inner]` to update, of any
    /// type. Any of them may be empty.
    Scatter(Option<Binary>),
    /// A tensor of any type with no negative stride, dense int64 starts, and the block to fill.
    DynamicSlice,
    /// A block of any type, dense int64 starts, and the dense tensor to update.
    DynamicUpdate,
    /// An input and an output of any one type, summed along the last axis.
    CumSum,
    /// `[.., n]` of any type, values `[.., k]`, and int64 indices `[.., k]`.
    TopK {
        /// Whether the greatest come first.
        largest: bool,
    },
    /// A dense uint32 key, and dense uint32 words.
    RandomBits,
    /// Rows `[.., m, k]`, rows `[.., k, n]`, a uint64 seed if there is a site, and a dense,
    /// row-major `[.., m, n]`, whose sums round to float16 as they go.
    HalfProduct {
        /// The terms after which counting to 16 starts again. It divides `k`.
        run: usize,
        /// How the sums round.
        rounding: Rounding,
    },
    /// A dense tensor of any float type, then its sources, which may be empty. Nothing is written.
    Trap(Trap),
    /// A dense uint32 key, and dense Booleans: whether each random half-word is at least this.
    RandomMask(u16),
    /// A dense tensor, which may be empty; its dense uint8 form; its step; and its uint8 zero.
    Quantise,
    /// See [`ByteProduct`](crate::ByteProduct).
    ByteProduct(crate::ByteProduct),
    /// An int8 matrix, and room for [`packed_byte_count`](crate::packed_byte_count) bytes.
    PackBytes,
}

impl Kernel {
    /// The name that reports use.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Copy => "Copy",
            Self::Map(_) => "Map",
            Self::Reduce { .. } => "Reduce",
            Self::MatMul { .. } => "MatMul",
            Self::Pack | Self::PackBytes => "Pack",
            Self::Quantise => "Quantise",
            Self::ByteProduct(_) => "ByteProduct",
            Self::Conv { .. } => "Conv",
            Self::Winograd(kernel) => kernel.name(),
            Self::Depthwise { .. } => "Depthwise",
            Self::DepthwiseGradient(_) => "DepthwiseGradient",
            Self::Pool { .. } => "Pool",
            Self::Softmax { .. } => "Softmax",
            Self::LayerNorm { .. } => "LayerNorm",
            Self::Attention(_) => "Attention",
            Self::Gather => "Gather",
            Self::Scatter(_) => "Scatter",
            Self::DynamicSlice => "DynamicSlice",
            Self::DynamicUpdate => "DynamicUpdate",
            Self::CumSum => "CumSum",
            Self::TopK { .. } => "TopK",
            Self::RandomBits => "RandomBits",
            Self::HalfProduct { .. } => "HalfProduct",
            Self::Trap(_) => "Trap",
            Self::RandomMask(_) => "RandomMask",
            Self::PoolGradient { .. } => "PoolGradient",
            Self::AttentionGradient(_) => "AttentionGradient",
        }
    }

    /// How many operands, counted from the last, the kernel writes to.
    pub fn output_count(&self) -> usize {
        match self {
            Self::Map(program) => program.outputs.len(),
            Self::Trap(_) => 0,
            Self::TopK { .. } => 2,
            Self::AttentionGradient(_) | Self::Quantise => 3,
            _ => 1,
        }
    }

    /// Runs the kernel. It fails on an index out of range, an integer division by zero or a trap.
    ///
    /// # Safety
    /// The operands must be as the variant describes, aligned, and valid for their layouts. Outputs
    /// must be writable and, unless the variant allows it, overlap nothing. No other thread may
    /// write to an operand or read an output meanwhile.
    pub unsafe fn run(&self, context: Context, operands: &[View]) -> Result<()> {
        fn exactly<'a, const N: usize>(operands: &[View<'a>]) -> [View<'a>; N] {
            operands.try_into().expect("the plan gives a kernel the operands that it takes")
        }
        // SAFETY: each of these has this function's contract.
        unsafe {
            match *self {
                Self::Copy => copy::copy(context, exactly(operands)),
                Self::Map(ref program) => elementwise::map(context, program, operands)?,
                Self::Reduce { ref program, op, axes, is_innermost } => {
                    elementwise::reduce(context, (program, op), (axes, is_innermost), operands)?;
                }
                Self::MatMul { packing, epilogue } => {
                    matmul::matmul(context, packing, epilogue, operands)
                }
                Self::Conv { windows, groups, packing, epilogue } => {
                    conv::conv(context, (windows, groups), packing, epilogue, operands);
                }
                Self::Pack => gemm::pack_into(context, exactly(operands)),
                Self::Quantise => bytes::quantise(context, exactly(operands)),
                Self::ByteProduct(kernel) => kernel.run(context, operands),
                Self::PackBytes => bytes::pack_into(context, exactly(operands)),
                Self::Winograd(kernel) => kernel.run(context, operands),
                Self::Depthwise { windows, epilogue } => {
                    sliding::depthwise(context, windows, epilogue, operands)
                }
                Self::DepthwiseGradient(windows) => {
                    depthwise_gradient::depthwise_gradient(context, windows, exactly(operands))
                }
                Self::Pool { windows, op } => sliding::pool(context, windows, op, operands),
                Self::Softmax { log } => rows::softmax(context, log, exactly(operands)),
                Self::LayerNorm { epsilon, centre, is_fast, is_gradient } => {
                    let statistics = rows::Statistics { epsilon, centre, is_fast };
                    rows::layer_norm(context, statistics, is_gradient, exactly(operands))
                }
                Self::Attention(attention) => attention.run(context, operands),
                Self::Gather => indexing::gather(context, exactly(operands))?,
                Self::Scatter(combine) => indexing::scatter(combine, exactly(operands))?,
                Self::DynamicSlice => indexing::copy_block_at(context, exactly(operands), false)?,
                Self::DynamicUpdate => {
                    let [block, starts, whole] = exactly(operands);
                    indexing::copy_block_at(context, [whole, starts, block], true)?;
                }
                Self::CumSum => sequential::cumsum(context, exactly(operands)),
                Self::HalfProduct { run, rounding } => {
                    half_product::half_product(context, (run, rounding), operands)
                }
                Self::Trap(ref settings) => trap::trap(context, settings, operands)?,
                Self::TopK { largest } => sequential::top_k(context, largest, exactly(operands)),
                Self::RandomBits => random::random_bits(context, exactly(operands)),
                Self::RandomMask(threshold) => {
                    random::random_mask(context, threshold, exactly(operands))
                }
                Self::PoolGradient { windows, op } => {
                    pool_gradient::pool_gradient(context, windows, op, exactly(operands))
                }
                Self::AttentionGradient(attention) => attention.run_gradient(context, operands),
            }
        }
        Ok(())
    }
}
