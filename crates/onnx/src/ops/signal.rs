//! Windows, spectra and mel filters.

use std::f64::consts::TAU;

use tremula_ir::{DType, Expr, Result, Span, Tensor, Type, Unary, ensure};

use super::fourier::Complex;
use super::util::{
    dims, iota_along, product, require_float, require_tabulable, resized, shape_of_min_rank,
    to_size, unsqueezed,
};
use super::{Operator, op};
use crate::node::{Node, resolve_axis};

const WINDOW: &str = "output_datatype:type periodic";

pub(super) const OPERATORS: &[Operator] = &[
    op("HannWindow", 17, 1, |node| cosine_window(node, &[0.5, -0.5])).with(WINDOW),
    op("BlackmanWindow", 17, 1, |node| cosine_window(node, &[0.42, -0.5, 0.08])).with(WINDOW),
    op("HammingWindow", 17, 1, hamming_window).with("alpha beta output_datatype:type periodic"),
    op("MelWeightMatrix", 17, 5, mel_weights).with("output_datatype:type"),
    op("DFT", 17, 3, dft).with("axis inverse onesided").widened(),
    op("STFT", 17, 4, stft).with("onesided").widened(),
];

fn known_size(node: Node<'_>, index: usize) -> Result<usize> {
    to_size(node.known_scalar(index)?.to_i64())
}

fn output_dtype(node: Node<'_>) -> Result<DType> {
    Ok(node.dtype("output_datatype")?.unwrap_or(DType::F32))
}

/// The sum over `k` of `weights[k] · cos(k · phase)`, for a phase that turns once.
fn cosine_window<'p>(node: Node<'p>, weights: &[f64]) -> Result<Expr<'p>> {
    let (size, builder) = (known_size(node, 0)?, node.builder());
    let period = size as f64 - if node.int_or("periodic", 1)? != 0 { 0.0 } else { 1.0 };
    let phase = (builder.iota(size)?.cast(DType::F64)? * (TAU / period))?;
    let mut sum = builder.scalar(DType::F64, weights[0])?;
    for (harmonic, &weight) in weights.iter().enumerate().skip(1) {
        sum = (sum + (phase * harmonic as f64)?.unary(Unary::Cos)? * weight)?;
    }
    sum.cast(output_dtype(node)?)
}

fn hamming_window(node: Node<'_>) -> Result<Expr<'_>> {
    let (alpha, beta) = if node.opset() < 29 { (25.0 / 46.0, 21.0 / 46.0) } else { (0.54, 0.46) };
    cosine_window(node, &[node.float_or("alpha", alpha)?, -node.float_or("beta", beta)?])
}

/// A triangle for each band, with its corners on whole bins of the spectrum.
fn mel_weights(node: Node<'_>) -> Result<Expr<'_>> {
    let (bands, length, rate) = (known_size(node, 0)?, known_size(node, 1)?, known_size(node, 2)?);
    let (low, high) = (node.known_scalar(3)?.to_f64(), node.known_scalar(4)?.to_f64());
    let bins = length / 2 + 1;
    require_tabulable(product([bins, bands.max(1)]))?;
    let bin_at = |hertz: f64| ((length + 1) as f64 * hertz / rate as f64).floor();
    ensure!(
        0.0 <= low && low <= high && bin_at(high) <= bins as f64,
        "the bands from {low} to {high} Hz do not lie in a spectrum sampled at {rate} Hz"
    );
    // Mels are proportional to this, and the factor cancels.
    let pitch = |hertz: f64| (hertz / 700.0).ln_1p();
    let step = (pitch(high) - pitch(low)) / (bands + 2) as f64;
    let corner = |index: usize| bin_at(700.0 * (pitch(low) + index as f64 * step).exp_m1());
    let mut corners: Vec<_> = (0..bands + 2).map(corner).collect();
    corners[0] = bin_at(low);
    let weights = Tensor::from_fn(Type::new(output_dtype(node)?, &[bins, bands]), |index| {
        let (bin, band) = ((index / bands) as f64, index % bands);
        let peak = corners[band + 1];
        let foot = corners[if bin < peak { band } else { band + 2 }];
        Ok(if bin == peak { 1.0 } else { (1.0 - ((bin - peak) / (foot - peak)).abs()).max(0.0) }
            .into())
    })?;
    Ok(node.builder().constant(weights))
}

fn dft(node: Node<'_>) -> Result<Expr<'_>> {
    let x = require_float(node.input(0)?)?;
    let parts = shape_of_min_rank(x, 2)?.len() - 1;
    let axis = match node.has_input(2) {
        true => resolve_axis(node.known_scalar(2)?.to_i64(), x.rank())?,
        false => node.axis(if node.opset() < 20 { 1 } else { -2 }, x.rank())?,
    };
    ensure!(axis < parts, "the last axis of {} holds the parts of numbers", x.ty());
    let (given, is_inverse) = (x.shape()[axis], node.flag("inverse")?);
    let is_one_sided = node.flag("onesided")?;
    let length = match node.has_input(1) {
        true => known_size(node, 1)?,
        false if is_inverse && is_one_sided => 2 * given.saturating_sub(1),
        false => given,
    };
    ensure!(length > 0, "a transform cannot have the length 0");
    require_tabulable(length)?;
    let x = Complex::from_pairs(x.move_axis(axis, parts - 1)?)?;
    let x = x.map(|part| resized(part, parts - 1, length))?;
    let y = match (is_inverse, is_one_sided) {
        (false, _) => spectrum(x, is_one_sided)?,
        (true, false) => x.inverse_transform()?.to_pairs()?,
        (true, true) => real_signal(x, length)?,
    };
    y.move_axis(parts - 1, axis)
}

/// The transform along the last axis, as pairs. A real signal's is symmetric, so one side may do.
fn spectrum(x: Complex<'_>, is_one_sided: bool) -> Result<Expr<'_>> {
    ensure!(!is_one_sided || x.imaginary.is_none(), "a complex signal has no one-sided spectrum");
    x.transform(if is_one_sided { x.len() / 2 + 1 } else { x.len() })?.to_pairs()
}

/// The signal of `length` whose spectrum starts as `side` does.
fn real_signal(side: Complex<'_>, length: usize) -> Result<Expr<'_>> {
    let last = side.real.rank() - 1;
    // A bin stands also for its mirror image, unless it is its own.
    let bins = length / 2 + 1;
    let count = |bin: usize| if bin == 0 || 2 * bin == length { 1u8 } else { 2 };
    let counts = side.real.builder().vector(&(0..bins).map(count).collect::<Vec<_>>())?;
    let weighted = |part| {
        let part = Expr::narrow(part, last, Span::new(0, bins))?;
        resized((part * counts.cast(part.dtype()))?, last, length)
    };
    let signal = side.map(weighted)?.inverse_transform()?.real;
    signal.reshape(&[&signal.shape()[..], &[1]].concat())
}

fn stft(node: Node<'_>) -> Result<Expr<'_>> {
    let (signal, window) = (require_float(node.input(0)?)?, node.optional(2)?);
    // PyTorch's exporter leaves the last axis out of a real signal.
    let signal = if signal.rank() == 2 { unsqueezed(signal, 2)? } else { signal };
    let ([_, samples, _], step) = (dims(signal)?, known_size(node, 1)?);
    let length = match node.has_input(3) {
        true => known_size(node, 3)?,
        false => window.map_or(samples, Expr::count),
    };
    ensure!(
        step > 0 && (1..=samples).contains(&length),
        "cannot take frames of {length} from {samples} samples in steps of {step}"
    );
    if let Some(window) = window {
        ensure!(dims(window)? == [length], "the window {} has not {length} elements", window.ty());
    }
    let starts = iota_along(node.builder(), (samples - length) / step + 1, 0, 2)?;
    let positions = ((starts * step as i64)? + node.builder().iota(length))?;
    let frames = Complex::from_pairs(signal)?.map(|part| {
        let frames = part.gather(1, positions)?;
        window.map_or(Ok(frames), |window| frames * window)
    })?;
    spectrum(frames, node.int_or("onesided", 1)? != 0)
}
