//! Ops whose results have sizes that follow from data. They are worked out on elements that are at
//! hand, which a session sees to by [running](crate::staged) what leads to them first.

use std::cmp::Ordering;

use tremula_ir::{DType, Error, Expr, Layout, Result, Scalar, Tensor, ensure, interrupt};

use super::util::{merged, require_tabulable, unsqueezed};
use super::{Operator, Outputs, general, op, outputs};
use crate::frame::Value;
use crate::node::Node;

pub(crate) const OPERATORS: &[Operator] = &[
    general("NonZero", 9, 1, non_zero),
    op("Compress", 9, 2, compress).with("axis"),
    general("Unique", 11, 1, unique).with("axis sorted"),
    general("NonMaxSuppression", 10, 5, suppress).with("center_point_box=0|1"),
];

fn true_positions(x: &Tensor) -> Vec<i64> {
    (0..).zip(x.scalars()).filter(|(_, x)| x.is_true()).map(|(position, _)| position).collect()
}

fn non_zero(node: Node<'_>) -> Result<Outputs> {
    let x = node.elements(0)?;
    let (positions, strides) = (true_positions(&x), Layout::row_major(x.shape()).strides);
    let ty = x.ty().with_dtype(DType::I64).with_shape(&[strides.len(), positions.len()]);
    let coordinate = |index: usize| {
        let (axis, position) = (index / positions.len(), positions[index % positions.len()]);
        Ok((position / strides[axis] as i64 % x.shape()[axis] as i64).into())
    };
    outputs([Tensor::from_fn(ty, coordinate)?])
}

/// The first input and the node's axis, or else all its elements along one axis.
fn along_axis(node: Node<'_>) -> Result<(Expr<'_>, usize)> {
    let x = node.input(0)?;
    match node.int("axis")? {
        Some(_) => Ok((x, node.axis(0, x.rank())?)),
        None => Ok((x.reshape(&[x.count()])?, 0)),
    }
}

fn compress(node: Node<'_>) -> Result<Expr<'_>> {
    let ((x, axis), condition) = (along_axis(node)?, node.elements(1)?);
    let is_vector = condition.dtype() == DType::Bool && condition.shape().len() == 1;
    ensure!(is_vector, "the condition should be a vector of Booleans, not {}", condition.ty());
    x.gather(axis, node.builder().vector(&true_positions(&condition))?)
}

/// The order of numbers, in which all NaNs are equal and come last.
fn order(a: Scalar, b: Scalar) -> Ordering {
    a.partial_cmp(&b).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

fn unique(node: Node<'_>) -> Result<Outputs> {
    let (x, axis) = along_axis(node)?;
    let slices = merged(unsqueezed(x.move_axis(axis, 0)?, 1)?, 1, x.rank())?;
    let slices = node.frame.elements(&slices.into())?;
    let (count, width) = (slices.shape()[0], slices.shape()[1]);
    require_tabulable(if width == 0 { count } else { 0 })?;
    let compare = |&a: &usize, &b: &usize| {
        let mut pairs =
            (0..width).map(|i| order(slices.get(a * width + i), slices.get(b * width + i)));
        pairs.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    };
    let mut sorted: Vec<usize> = (0..count).collect();
    sorted.sort_by(compare);
    // The sort is stable, so each group starts with its first occurrence.
    let mut groups: Vec<&[usize]> = sorted.chunk_by(|a, b| compare(a, b).is_eq()).collect();
    if node.int_or("sorted", 1)? == 0 {
        groups.sort_by_key(|group| group[0]);
    }
    let mut inverse = vec![0; count];
    for (number, group) in (0i64..).zip(&groups) {
        group.iter().for_each(|&member| inverse[member] = number);
    }
    let firsts: Vec<i64> = groups.iter().map(|group| group[0] as i64).collect();
    let counts: Vec<i64> = groups.iter().map(|group| group.len() as i64).collect();
    let [firsts, inverse, counts] = [firsts, inverse, counts].map(|x| node.builder().vector(&x));
    let firsts = firsts?;
    outputs([x.gather(axis, firsts)?, firsts, inverse?, counts?])
}

/// A box, as its least and its greatest coordinate along each of two axes.
#[derive(Clone, Copy)]
struct Bounds([(f32, f32); 2]);

impl Bounds {
    fn new(numbers: &[f32], is_centred: bool) -> Self {
        let along = |axis: usize| {
            let (a, b) = (numbers[axis], numbers[axis + 2]);
            if is_centred { (a - b / 2.0, a + b / 2.0) } else { (a.min(b), a.max(b)) }
        };
        Self([along(0), along(1)])
    }

    fn area(self) -> f32 {
        self.0.iter().map(|(low, high)| (high - low).max(0.0)).product()
    }

    /// Whether the area in both is more than `share` of the area in either.
    fn overlaps(self, other: Self, share: f32) -> bool {
        let within = |axis: usize| {
            (self.0[axis].0.max(other.0[axis].0), self.0[axis].1.min(other.0[axis].1))
        };
        let shared = Self([within(0), within(1)]).area();
        shared > 0.0 && shared / (self.area() + other.area() - shared) > share
    }
}

/// Which boxes of one class are kept.
struct Suppression {
    most: usize,
    overlap: f32,
    least_score: Option<f32>,
}

impl Suppression {
    fn keep(&self, boxes: &[Bounds], scores: &[f32]) -> Vec<usize> {
        let is_candidate = |&at: &usize| self.least_score.is_none_or(|least| scores[at] > least);
        let mut candidates: Vec<usize> = (0..boxes.len()).filter(is_candidate).collect();
        candidates
            .sort_by(|&a, &b| order(f64::from(scores[b]).into(), f64::from(scores[a]).into()));
        let mut kept: Vec<usize> = Vec::new();
        for candidate in candidates {
            if kept.len() == self.most {
                break;
            }
            if !kept.iter().any(|&other| boxes[other].overlaps(boxes[candidate], self.overlap)) {
                kept.push(candidate);
            }
        }
        kept
    }
}

fn suppress(node: Node<'_>) -> Result<Outputs> {
    let floats = |index| node.frame.elements(&Value::from(node.input(index)?.cast(DType::F32)?));
    let (boxes, scores) = (floats(0)?, floats(1)?);
    let (classes, count) = match (boxes.shape(), scores.shape()) {
        (&[batch, count, 4], &[images, classes, scored]) if (batch, count) == (images, scored) => {
            (classes, count)
        }
        _ => {
            let problem = format!("the boxes {} do not fit the scores {}", boxes.ty(), scores.ty());
            return Err(Error::invalid(problem));
        }
    };
    let setting = |index| -> Result<Option<Scalar>> {
        Ok(node
            .has_input(index)
            .then(|| node.elements(index))
            .transpose()?
            .and_then(|x| x.scalars().next()))
    };
    let rule = Suppression {
        most: setting(2)?.map_or(0, |most| most.to_i64().max(0) as usize),
        overlap: setting(3)?.map_or(0.0, |share| share.to_f64() as f32),
        least_score: setting(4)?.map(|score| score.to_f64() as f32),
    };
    ensure!((0.0..=1.0).contains(&rule.overlap), "iou_threshold cannot be {}", rule.overlap);
    let is_centred = node.flag("center_point_box")?;
    let boxes = boxes.as_slice::<f32>()?.chunks(4).map(|x| Bounds::new(x, is_centred));
    let (boxes, mut selected): (Vec<_>, Vec<i64>) = (boxes.collect(), Vec::new());
    for (row, scores) in scores.as_slice::<f32>()?.chunks(count.max(1)).enumerate() {
        interrupt::check()?;
        let (image, class) = (row / classes, row % classes);
        let kept = rule.keep(&boxes[image * count..][..count], scores);
        selected.extend(kept.into_iter().flat_map(|at| [image, class, at].map(|x| x as i64)));
    }
    outputs([Tensor::new(&[selected.len() / 3, 3], &selected)?])
}
