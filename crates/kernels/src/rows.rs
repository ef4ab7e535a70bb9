//! Softmax, layer normalisation and its gradient, which work on one row at a time.

use std::slice;

use crate::isa::Several;
use crate::isa::{Isa, with_isa};
use crate::math::{exp_nonpositive, update_each};
use crate::{Context, View};

/// Combines `term` of each vector of `row`, with `identity` standing in past its end.
#[inline(always)]
fn accumulate<I: Isa>(
    isa: I,
    row: &[f32],
    identity: f32,
    term: impl Fn(I::Vector) -> I::Vector,
    combine: impl Fn(I::Vector, I::Vector) -> I::Vector,
) -> I::Vector {
    // Four chains hide the latency of `combine`, and shorten the sums.
    let mut totals = [isa.splat(identity); 4];
    let mut groups = row.chunks_exact(4 * I::LANES);
    for group in &mut groups {
        for (index, total) in totals.iter_mut().enumerate() {
            *total = combine(*total, term(isa.load(&group[index * I::LANES..])));
        }
    }
    let mut total = combine(combine(totals[0], totals[1]), combine(totals[2], totals[3]));
    for part in groups.remainder().chunks(I::LANES) {
        total = combine(total, isa.keep_first(term(isa.load(part)), part.len(), identity));
    }
    total
}

#[inline(always)]
fn sum_of<I: Isa>(isa: I, row: &[f32], term: impl Fn(I::Vector) -> I::Vector) -> f32 {
    isa.sum_of_lanes(accumulate(
        isa,
        row,
        0.0,
        term,
        #[inline(always)]
        |a, b| isa.add(a, b),
    ))
}

/// The greatest element that is not NaN. A NaN still reaches the sum, and so the whole row.
#[inline(always)]
fn greatest<I: Isa>(isa: I, row: &[f32]) -> f32 {
    isa.greatest_lane(accumulate(
        isa,
        row,
        f32::NEG_INFINITY,
        |x| x,
        #[inline(always)]
        |a, x| isa.max(x, a),
    ))
}

/// Replaces each `x` by `exp(x - greatest)`, and returns their sum.
#[inline(always)]
pub(crate) fn exponentiate_in_place<I: Isa>(isa: I, row: &mut [f32], greatest: f32) -> f32 {
    // Long rows are summed in pieces, so that late terms are not lost beside a large sum.
    const PIECE: usize = 1024;
    let mut total = 0.0;
    for piece in row.chunks_mut(PIECE) {
        update_each!(isa, piece, |all, x| exp_nonpositive(all, all.sub(x, all.splat(greatest))));
        total += sum_of(isa, piece, |x| x);
    }
    total
}

#[inline(always)]
pub(crate) fn scale_in_place<I: Isa>(isa: I, row: &mut [f32], factor: f32) {
    isa.update(
        row,
        #[inline(always)]
        |x| isa.mul(x, isa.splat(factor)),
    );
}

#[inline(always)]
fn softmax_in_place<I: Isa>(isa: I, row: &mut [f32]) {
    let total = exponentiate_in_place(isa, row, greatest(isa, row));
    scale_in_place(isa, row, 1.0 / total);
}

#[inline(always)]
fn log_softmax_in_place<I: Isa>(isa: I, row: &mut [f32]) {
    let shift = isa.splat(greatest(isa, row));
    let (zero, one) = (isa.splat(0.0), isa.splat(1.0));
    // Beside the peak's one, small terms would be lost, and with them a small logarithm.
    let peaks = sum_of(
        isa,
        row,
        #[inline(always)]
        |x| isa.if_equal(isa.sub(x, shift), zero, (one, zero)),
    );
    let rest = sum_of(
        isa,
        row,
        #[inline(always)]
        |x| {
            let shifted = isa.sub(x, shift);
            isa.if_equal(shifted, zero, (zero, exp_nonpositive(Several(isa), [shifted])[0]))
        },
    );
    let log_total = isa.splat((rest + (peaks - 1.0)).ln_1p());
    isa.update(
        row,
        #[inline(always)]
        |x| isa.sub(isa.sub(x, shift), log_total),
    );
}

/// See [`Kernel::Softmax`](crate::Kernel::Softmax), whose contract this has.
pub(crate) unsafe fn softmax(context: Context, log: bool, [x, out]: [View; 2]) {
    let ([len], target) = (x.sizes(), context.target);
    context.split(x.item_count(1), 4 * len, |rows| {
        with_isa!(target, |isa| for index in rows.clone() {
            // SAFETY: both rows are valid, and this one of the output is this task's alone.
            let row = unsafe {
                out.item::<f32>(1, index).copy_from(x.item(1, index), len);
                slice::from_raw_parts_mut(out.item(1, index), len)
            };
            if log { log_softmax_in_place(isa, row) } else { softmax_in_place(isa, row) }
        });
    });
}

/// How a row's mean and variance are taken: see [`Kernel::LayerNorm`](crate::Kernel::LayerNorm).
#[derive(Clone, Copy)]
pub(crate) struct Statistics {
    pub(crate) epsilon: f32,
    pub(crate) centre: bool,
    pub(crate) is_fast: bool,
}

/// The mean of a row, or zero if it is not centred, and the reciprocal of its deviation.
#[inline(always)]
fn moments<I: Isa>(isa: I, settings: Statistics, x: &[f32]) -> (I::Vector, f32) {
    let len = x.len() as f32;
    let mean = if settings.centre { sum_of(isa, x, |x| x) / len } else { 0.0 };
    let (shift, excess) = if settings.is_fast { (0.0, mean * mean) } else { (mean, 0.0) };
    let shift = isa.splat(shift);
    let squares = sum_of(
        isa,
        x,
        #[inline(always)]
        |x| isa.mul(isa.sub(x, shift), isa.sub(x, shift)),
    );
    // Cancellation can leave the difference below zero. A NaN passes.
    let variance = (squares / len - excess).clamp(0.0, f32::INFINITY);
    (isa.splat(mean), 1.0 / (variance + settings.epsilon).sqrt())
}

#[inline(always)]
fn normalise<I: Isa>(isa: I, settings: Statistics, [x, scale, bias]: [&[f32]; 3], out: &mut [f32]) {
    let (mean, factor) = moments(isa, settings, x);
    let factor = isa.splat(factor);
    isa.for_vectors(
        x.len(),
        #[inline(always)]
        |start, count| {
            let part = start..start + count;
            let standard = isa.mul(isa.sub(isa.load(&x[part.clone()]), mean), factor);
            let (scale, bias) = (isa.load(&scale[part.clone()]), isa.load(&bias[part.clone()]));
            isa.store(&mut out[part], isa.mul_add(standard, scale, bias));
        },
    );
}

/// See [`Kernel::LayerNorm`](crate::Kernel::LayerNorm), whose contract this has.
pub(crate) unsafe fn layer_norm(
    context: Context,
    settings: Statistics,
    is_gradient: bool,
    [x, scale, third, out]: [View; 4],
) {
    let ([len], target) = (x.sizes(), context.target);
    context.split(x.item_count(1), len, |rows| {
        with_isa!(target, |isa| for index in rows.clone() {
            // SAFETY: all four are valid, and this row of the output is this task's alone.
            let (inputs, out) = unsafe {
                let inputs = [
                    x.item(1, index),
                    scale.at(0),
                    third.item(1, if is_gradient { index } else { 0 }),
                ];
                let inputs = inputs.map(|start: *mut f32| slice::from_raw_parts(start, len));
                (inputs, slice::from_raw_parts_mut(out.item(1, index), len))
            };
            match is_gradient {
                true => normalise_gradient(isa, settings, inputs, out),
                false => normalise(isa, settings, inputs, out),
            }
        });
    });
}

/// The sum of `term` of each vector of two rows. It must be zero where both are.
#[inline(always)]
fn sum_of_pairs<I: Isa>(
    isa: I,
    a: &[f32],
    b: &[f32],
    term: impl Fn(I::Vector, I::Vector) -> I::Vector,
) -> f32 {
    let mut sum = isa.splat(0.0);
    isa.for_vectors(
        a.len(),
        #[inline(always)]
        |start, count| {
            sum = isa.add(
                sum,
                term(isa.load(&a[start..start + count]), isa.load(&b[start..start + count])),
            );
        },
    );
    isa.sum_of_lanes(sum)
}

#[inline(always)]
pub(crate) fn dot<I: Isa>(isa: I, a: &[f32], b: &[f32]) -> f32 {
    sum_of_pairs(
        isa,
        a,
        b,
        #[inline(always)]
        |a, b| isa.mul(a, b),
    )
}

/// `factor · (g - mean(g) - d · factor² · mean(g · d))`, for `g = dy · scale` and `d = x - mean`.
#[inline(always)]
fn normalise_gradient<I: Isa>(
    isa: I,
    settings: Statistics,
    [x, scale, dy]: [&[f32]; 3],
    out: &mut [f32],
) {
    let ((mean, factor), len) = (moments(isa, settings, x), x.len() as f32);
    isa.for_vectors(
        x.len(),
        #[inline(always)]
        |start, count| {
            let part = start..start + count;
            isa.store(
                &mut out[part.clone()],
                isa.mul(isa.load(&dy[part.clone()]), isa.load(&scale[part])),
            );
        },
    );
    let level = isa.splat(if settings.centre { sum_of(isa, out, |g| g) / len } else { 0.0 });
    let moment = sum_of_pairs(
        isa,
        out,
        x,
        #[inline(always)]
        |g, x| isa.mul(g, isa.sub(x, mean)),
    );
    let slope = isa.splat(-moment / len * factor * factor);
    isa.for_vectors(
        x.len(),
        #[inline(always)]
        |start, count| {
            let (deviation, part) =
                (isa.sub(isa.load(&x[start..start + count]), mean), &mut out[start..start + count]);
            isa.store(
                part,
                isa.mul(
                    isa.mul_add(deviation, slope, isa.sub(isa.load(part), level)),
                    isa.splat(factor),
                ),
            );
        },
    );
}
