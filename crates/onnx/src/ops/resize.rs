//! Resizing, one axis at a time: a weighted sum of gathers with constant indices.

use tremula_ir::{DType, Error, Expr, Result, Scalar, Shape, Tensor, Type, Unary, ensure};

use super::util::{
    aligned_at, plus, repeated, require_tabulable, require_unrollable, resolve_axes, saturated,
    to_size,
};
use super::{Operator, op};
use crate::node::{Node, required};

pub(super) const OPERATORS: &[Operator] = &[
    op("Resize", 10, 4, resize).with(
        "antialias axes cubic_coeff_a exclude_outside extrapolation_value \
         coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|\
         align_corners|asymmetric|tf_half_pixel_for_nn|tf_crop_and_resize \
         keep_aspect_ratio_policy=stretch|not_larger|not_smaller mode=nearest|linear|cubic \
         nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil",
    ),
    op("Upsample", 1, 2, resize)
        .with("height_scale width_scale scales mode=nearest|linear|bilinear"),
];

/// How one axis is resized.
#[derive(Clone, Copy)]
struct Stretch {
    axis: usize,
    from: usize,
    to: usize,
    /// As a fraction, which keeps coordinates exact when it is the ratio of two sizes.
    scale: (f64, f64),
    /// The part of the input that `tf_crop_and_resize` samples, from 0 to 1.
    region: (f64, f64),
}

/// Upsample, and Resize before opset 11, have only scales, and no choice of coordinates.
fn is_early(node: Node<'_>) -> bool {
    node.opset() < 11 || node.step.operator.name() == "Upsample"
}

fn coordinate_mode(node: Node<'_>) -> Result<&str> {
    let default = if is_early(node) { "asymmetric" } else { "half_pixel" };
    node.text_or("coordinate_transformation_mode", default)
}

fn resize(node: Node<'_>) -> Result<Expr<'_>> {
    let input = node.input(0)?;
    let mut stretches = stretches(node, &input.shape())?;
    let mut result = input.ty();
    stretches.iter().for_each(|stretch| result.shape[stretch.axis] = stretch.to);
    if result.clone().checked()?.count() == 0 {
        return node.builder().full(&result, 0);
    }
    ensure!(input.count() > 0, "cannot resize {} to {result}", input.ty());
    // Shrinking comes first, so that the other axes have less to do.
    stretches.sort_by_key(|stretch| stretch.to > stretch.from);
    let is_nearest = node.text_or("mode", "nearest")? == "nearest";
    let mut x = match input.dtype() {
        _ if is_nearest => input,
        dtype if dtype.is_float() => input.widen()?,
        _ => input.cast(DType::F64)?,
    };
    let mut outside = Vec::new();
    for stretch in stretches {
        let sources = stretch.sources(coordinate_mode(node)?)?;
        x = if is_nearest {
            nearest(node, x, stretch, &sources)
        } else {
            blend(node, x, stretch, &sources)
        }?;
        if coordinate_mode(node)? == "tf_crop_and_resize" {
            outside.push((stretch, sources));
        }
    }
    for (Stretch { axis, from, .. }, sources) in outside {
        let inside: Vec<_> =
            sources.iter().map(|at| (0.0..=from as f64 - 1.0).contains(at)).collect();
        let inside = aligned_at(node.builder().vector(&inside)?, axis, x.rank())?;
        x = x.where_else(inside, node.float_or("extrapolation_value", 0.0)?)?;
    }
    if x.dtype().is_float() && !result.dtype.is_float() {
        return saturated(x.unary(Unary::Round)?, result.dtype);
    }
    x.cast(result.dtype)
}

/// The elements of an optional input, which is also left out by being empty.
fn numbers(node: Node<'_>, index: usize) -> Result<Vec<f64>> {
    if !node.has_input(index) || node.input_type(index)?.count() == 0 {
        return Ok(Vec::new());
    }
    Ok(node.known(index)?.scalars().map(Scalar::to_f64).collect())
}

fn stretches(node: Node<'_>, shape: &[usize]) -> Result<Vec<Stretch>> {
    let all_axes = || Ok((0..shape.len()).collect::<Shape>());
    let axes = node.ints("axes")?.map_or_else(all_axes, |axes| resolve_axes(axes, shape.len()))?;
    let (scales, sizes) = match node.floats("scales")? {
        Some(scales) => (scales.iter().map(|&scale| scale.into()).collect(), Vec::new()),
        None if node.opset() < 7 && !node.has_input(1) => {
            let scale = |name| required(node.float(name)?, name);
            (vec![1.0, 1.0, scale("height_scale")?, scale("width_scale")?], Vec::new())
        }
        None if is_early(node) => (numbers(node, 1)?, numbers(node, 2)?),
        None => (numbers(node, 2)?, numbers(node, 3)?),
    };
    ensure!(
        [[axes.len(), 0], [0, axes.len()]].contains(&[scales.len(), sizes.len()]),
        "it needs either scales or sizes for {} axes, but has {scales:?} and {sizes:?}",
        axes.len()
    );
    let regions = regions(node, axes.len())?;
    let mut stretches = Vec::new();
    for (index, (axis, region)) in axes.into_iter().zip(regions).enumerate() {
        let from = shape[axis];
        let (to, scale) = match scales.get(index) {
            Some(&scale) => (scaled_size(from, scale, region)?, (scale, 1.0)),
            None => (to_size(sizes[index] as i64)?, (sizes[index], from as f64)),
        };
        stretches.push(Stretch { axis, from, to, scale, region });
    }
    if scales.is_empty() {
        keep_aspect_ratio(node.text_or("keep_aspect_ratio_policy", "stretch")?, &mut stretches);
    }
    stretches.retain(|s| s.from != s.to || s.scale.0 != s.scale.1 || s.region != (0.0, 1.0));
    Ok(stretches)
}

fn regions(node: Node<'_>, count: usize) -> Result<Vec<(f64, f64)>> {
    if coordinate_mode(node)? != "tf_crop_and_resize" {
        return Ok(vec![(0.0, 1.0); count]);
    }
    let ends = numbers(node, 1)?;
    let is_sound = ends.len() == 2 * count && ends.iter().all(|end| end.is_finite());
    ensure!(is_sound, "{ends:?} is not a region along {count} axes");
    Ok((0..count).map(|index| (ends[index], ends[count + index])).collect())
}

fn scaled_size(size: usize, scale: f64, region: (f64, f64)) -> Result<usize> {
    ensure!(scale > 0.0 && scale.is_finite(), "a scale cannot be {scale}");
    if region != (0.0, 1.0) {
        // The specification scales the region, and its reference implementation the whole axis.
        return Err(Error::unsupported("a region with scales is ambiguous").hint("give sizes"));
    }
    // In float32, 10 elements scaled by 0.7 give 7.
    Ok((size as f32 * scale as f32) as usize)
}

fn keep_aspect_ratio(policy: &str, stretches: &mut [Stretch]) {
    let scales = stretches.iter().map(|stretch| stretch.scale);
    let order = |a: &(f64, f64), b: &(f64, f64)| (a.0 / a.1).total_cmp(&(b.0 / b.1));
    let common = match policy {
        "not_larger" => scales.min_by(order),
        "not_smaller" => scales.max_by(order),
        _ => None,
    };
    let Some(scale) = common else { return };
    for stretch in stretches {
        stretch.scale = scale;
        stretch.to = (stretch.from as f64 * scale.0 / scale.1).round() as usize;
    }
}

impl Stretch {
    /// The coordinate in the input of each element of the result.
    fn sources(self, mode: &str) -> Result<Vec<f64>> {
        require_tabulable(self.to)?;
        let (from, to, (start, end)) = (self.from as f64, self.to as f64, self.region);
        let unscaled = |at: f64| match self.scale {
            // A scale such as 0.6 is inexact. In float32, 3 / 0.6 is still 5 and not just below.
            (scale, 1.0) => f64::from(at as f32 / scale as f32),
            (numerator, denominator) => at * denominator / numerator,
        };
        let source = |at: f64| match mode {
            "asymmetric" => unscaled(at),
            "tf_half_pixel_for_nn" => unscaled(at + 0.5),
            "align_corners" | "pytorch_half_pixel" if self.to == 1 => 0.0,
            "align_corners" => at * (from - 1.0) / (to - 1.0),
            "tf_crop_and_resize" if self.to == 1 => (start + end) / 2.0 * (from - 1.0),
            "tf_crop_and_resize" => (start + (end - start) * at / (to - 1.0)) * (from - 1.0),
            "half_pixel_symmetric" => (from - unscaled(to)) / 2.0 + unscaled(at + 0.5) - 0.5,
            _ => unscaled(at + 0.5) - 0.5,
        };
        Ok((0..self.to).map(|at| source(at as f64)).collect())
    }

    fn clamp(self, index: f64) -> i64 {
        (index as i64).clamp(0, self.from as i64 - 1)
    }
}

fn nearest<'p>(node: Node<'p>, x: Expr<'p>, stretch: Stretch, sources: &[f64]) -> Result<Expr<'p>> {
    let default = match is_early(node) {
        true if stretch.scale.0 < stretch.scale.1 => "ceil",
        true => "floor",
        false => "round_prefer_floor",
    };
    let round: fn(f64) -> f64 = match node.text_or("nearest_mode", default)? {
        "floor" => f64::floor,
        "ceil" => f64::ceil,
        "round_prefer_ceil" => |at| (at + 0.5).floor(),
        _ => |at| (at - 0.5).ceil(),
    };
    let indices: Vec<i64> = sources.iter().map(|&at| stretch.clamp(round(at))).collect();
    let times = stretch.to / stretch.from;
    let repeats = |(at, &index): (usize, &i64)| index as usize == at / times;
    if times * stretch.from == stretch.to && indices.iter().enumerate().all(repeats) {
        return repeated(x, stretch.axis, times);
    }
    x.gather(stretch.axis, x.builder().vector(&indices)?)
}

/// The weight of a sample at `distance`, by Keys' cubic kernel if it has the coefficient `a`.
fn kernel(distance: f64, cubic: Option<f64>) -> f64 {
    match (distance.abs(), cubic) {
        (d, None) => (1.0 - d).max(0.0),
        (d @ ..1.0, Some(a)) => ((a + 2.0) * d - (a + 3.0)) * d * d + 1.0,
        (d @ ..2.0, Some(a)) => a * (((d - 5.0) * d + 8.0) * d - 4.0),
        _ => 0.0,
    }
}

fn blend<'p>(node: Node<'p>, x: Expr<'p>, stretch: Stretch, sources: &[f64]) -> Result<Expr<'p>> {
    let is_cubic = node.text_or("mode", "nearest")? == "cubic";
    let cubic = is_cubic.then_some(node.float_or("cubic_coeff_a", -0.75)?);
    let width =
        if node.flag("antialias")? { (stretch.scale.1 / stretch.scale.0).max(1.0) } else { 1.0 };
    let reach = (width * if is_cubic { 2.0 } else { 1.0 }).ceil();
    let taps = (2.0 * reach) as usize;
    require_unrollable(taps, "taps")?;
    require_tabulable(taps * sources.len())?;
    let excludes_outside = node.flag("exclude_outside")?;
    let sample = |at: f64, tap: usize| at.floor() + 1.0 - reach + tap as f64;
    let weight = |at: f64, tap: usize| match sample(at, tap) {
        index if excludes_outside && stretch.clamp(index) as f64 != index => 0.0,
        index => kernel((index - at) / width, cubic),
    };
    let totals: Vec<f64> =
        sources.iter().map(|&at| (0..taps).map(|tap| weight(at, tap)).sum()).collect();
    let (builder, mut sum) = (x.builder(), None);
    for tap in 0..taps {
        let indices: Vec<i64> = sources.iter().map(|&at| stretch.clamp(sample(at, tap))).collect();
        let weights = Tensor::from_fn(Type::new(x.dtype(), &[stretch.to]), |at| {
            Ok((weight(sources[at], tap) / totals[at]).into())
        })?;
        let weights = aligned_at(builder.constant(weights), stretch.axis, x.rank())?;
        sum = Some(plus((x.gather(stretch.axis, builder.vector(&indices)?)? * weights)?, sum)?);
    }
    sum.ok_or_else(|| Error::internal("a filter has no taps"))
}
