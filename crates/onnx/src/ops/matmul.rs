//! Matrix products.

use tremula_ir::{Binary, DType, Expr, Result, Shape, ensure};

use super::indexing::{checked, unwrapped};
use super::util::{dims, iota_along, plus, scaled, squeezed, unsqueezed};
use super::{Operator, VARIADIC, op};
use crate::frame::require_supported_rank;
use crate::node::Node;

pub(super) const OPERATORS: &[Operator] = &[
    op("MatMul", 1, 2, |node| node.input(0)?.matmul(node.input(1)?)),
    op("Gemm", 1, 3, gemm).with("alpha beta broadcast transA transB"),
    op("GroupedMatMul", 29, 4, grouped).with("transB").widened(),
    op("Einsum", 12, VARIADIC, einsum).with("equation").widened(),
];

pub(super) fn gemm(node: Node<'_>) -> Result<Expr<'_>> {
    let (mut a, mut b) = (node.input(0)?, node.input(1)?);
    let (alpha, beta, dtype) =
        (node.float_or("alpha", 1.0)?, node.float_or("beta", 1.0)?, a.dtype());
    dims::<2>(b)?;
    if node.opset() < 29 {
        dims::<2>(a)?;
    }
    if node.flag("transA")? && a.rank() > 1 {
        a = a.transpose_matrices()?;
    }
    if node.flag("transB")? {
        b = b.transpose_matrices()?;
    }
    // A plain product with a bias keeps its type, which the compiler rounds once as an epilogue.
    let wide = match (alpha, beta) {
        (1.0, 0.0 | 1.0) => dtype,
        _ if dtype.is_int() && (alpha.fract(), beta.fract()) != (0.0, 0.0) => DType::F64,
        _ => dtype.computed_as(),
    };
    let product = scaled(a.cast(wide)?.matmul(b.cast(wide)?)?, alpha)?;
    let addend = node.optional(2)?.filter(|_| beta != 0.0);
    let addend = addend.map(|c| scaled(c.cast(wide)?, beta)?.broadcast_to(&product.shape()));
    plus(product, addend.transpose()?)?.cast(dtype)
}

/// Each row times each of the matrices that it selects.
fn grouped(node: Node<'_>) -> Result<Expr<'_>> {
    let (x, mut weights, selected) = (node.input(0)?, node.input(1)?, node.input(2)?);
    if node.flag("transB")? {
        weights = weights.transpose_matrices()?;
    }
    let ([rows, depth], [groups, _, columns]) = (dims(x)?, dims(weights)?);
    let [own_rows, choices] = dims(selected)?;
    ensure!(own_rows == rows, "the indices {} do not fit {}", selected.ty(), x.ty());
    let selected = checked(unwrapped(selected, groups)?, groups)?;
    // Few rows fetch their matrices. For more, one product with every matrix is cheaper.
    let products = if selected.count() < groups {
        x.reshape(&[rows, 1, 1, depth])?.matmul(weights.gather(0, selected)?)?
    } else {
        let all = unsqueezed(x, 0)?.matmul(weights)?.reshape(&[groups * rows, columns])?;
        all.gather(0, ((selected * rows as i64)? + iota_along(node.builder(), rows, 0, 2))?)?
    };
    let biases = |bias| {
        ensure!(
            dims(bias)? == [groups, columns],
            "{} is not a bias for each group",
            Expr::ty(bias)
        );
        Expr::gather(bias, 0, selected)
    };
    plus(products.reshape(&[rows, choices, columns])?, node.optional(3)?.map(biases).transpose()?)
}

/// The name of an axis in an equation. Those that an ellipsis stands for sort first, in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// Counted from the end of the ellipsis, so negative.
    Elided(isize),
    Letter(char),
}

/// A tensor with a label for each axis.
struct Term<'p> {
    tensor: Expr<'p>,
    labels: Vec<Label>,
}

/// The labels of one term of an equation, whose ellipsis stands for `elided` axes.
fn parse_labels(term: &str, elided: usize) -> Result<Vec<Label>> {
    let ((before, after), elided) = term.split_once("...").map_or(((term, ""), 0), |x| (x, elided));
    let is_letters = before.chars().chain(after.chars()).all(|c| c.is_ascii_alphabetic());
    ensure!(is_letters, "{term:?} is not a term of an equation");
    let ellipsis = (-(elided as isize)..0).map(Label::Elided);
    let labels = before.chars().map(Label::Letter).chain(ellipsis);
    let labels: Vec<_> = labels.chain(after.chars().map(Label::Letter)).collect();
    require_supported_rank(labels.len())?;
    Ok(labels)
}

fn einsum(node: Node<'_>) -> Result<Expr<'_>> {
    let (inputs, equation) = (node.inputs()?, node.text_or("equation", "")?.replace(' ', ""));
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(l, r)| (l, Some(r)));
    require_supported_rank(inputs.len())?;
    ensure!(left.split(',').count() == inputs.len(), "{equation:?} has not {} terms", inputs.len());
    let mut terms = Vec::new();
    for (text, tensor) in left.split(',').zip(inputs) {
        let labels = parse_labels(text, (tensor.rank() + 3).saturating_sub(text.len()))?;
        ensure!(labels.len() == tensor.rank(), "the term {text:?} does not fit {}", tensor.ty());
        terms.push(Term { tensor, labels });
    }
    let result = result_labels(&terms, right)?;
    let mut total = terms.remove(0).without_repeats()?;
    while !terms.is_empty() {
        let next = terms.remove(0).without_repeats()?;
        let later = terms.iter().flat_map(|term| &term.labels);
        total = total.times(next, &later.chain(&result).copied().collect::<Vec<_>>())?;
    }
    total.summed_unless(|label| result.contains(&label))?.arranged(&result)
}

/// Those after the arrow, or else the ellipsis and the letters that occur once, in order.
fn result_labels(terms: &[Term<'_>], explicit: Option<&str>) -> Result<Vec<Label>> {
    let all: Vec<Label> = terms.iter().flat_map(|term| term.labels.iter().copied()).collect();
    let is_elided = |label: &Label| matches!(label, Label::Elided(_));
    let occurs_once = |label: &Label| all.iter().filter(|&other| other == label).count() == 1;
    let mut implicit: Vec<_> =
        all.iter().copied().filter(|x| is_elided(x) || occurs_once(x)).collect();
    implicit.sort_unstable();
    implicit.dedup();
    let Some(text) = explicit else { return Ok(implicit) };
    let labels = parse_labels(text, implicit.iter().filter(|label| is_elided(label)).count())?;
    let is_sound = |(index, label)| all.contains(label) && !labels[..index].contains(label);
    ensure!(labels.iter().enumerate().all(is_sound), "the result {text:?} repeats or adds a label");
    Ok(labels)
}

impl<'p> Term<'p> {
    fn axis_of(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    fn sizes_of(&self, labels: &[Label]) -> Shape {
        let shape = self.tensor.shape();
        labels.iter().filter_map(|&label| Some(shape[self.axis_of(label)?])).collect()
    }

    /// The tensor with its axes in the order of `labels`.
    fn arranged(&self, labels: &[Label]) -> Result<Expr<'p>> {
        let axes: Shape = labels.iter().filter_map(|&label| self.axis_of(label)).collect();
        self.tensor.transpose(&axes)
    }

    fn summed_over(mut self, axes: &[usize]) -> Result<Self> {
        if !axes.is_empty() {
            self.tensor = squeezed(self.tensor.sum(axes)?, axes)?;
            axes.iter().rev().for_each(|&axis| _ = self.labels.remove(axis));
        }
        Ok(self)
    }

    fn summed_unless(self, is_kept: impl Fn(Label) -> bool) -> Result<Self> {
        let axes: Shape =
            (0..self.labels.len()).filter(|&axis| !is_kept(self.labels[axis])).collect();
        self.summed_over(&axes)
    }

    /// Takes the diagonal wherever a label repeats.
    fn without_repeats(mut self) -> Result<Self> {
        let (shape, builder) = (self.tensor.shape(), self.tensor.builder());
        let positions = |axis: usize| iota_along(builder, shape[axis], axis, shape.len());
        let mut repeats = Shape::new();
        for (axis, &label) in self.labels.iter().enumerate() {
            if let Some(first) = self.axis_of(label).filter(|&first| first < axis) {
                ensure!(shape[first] == shape[axis], "{} has no such diagonal", self.tensor.ty());
                self.tensor =
                    self.tensor.where_else(positions(first)?.equal(positions(axis))?, 0)?;
                repeats.push(axis);
            }
        }
        self.summed_over(&repeats)
    }

    /// The product with `other`, summed over all labels but `kept`, as one batched matrix product.
    fn times(self, other: Self, kept: &[Label]) -> Result<Self> {
        // An axis of size 1 broadcasts against the other term's, so it may as well be dropped.
        let survives = |own: Shape, theirs: Shape, label| match theirs[..] {
            [size] => own[0] != 1 || size == 1,
            _ => kept.contains(&label),
        };
        let spared = |a: &Self, b: &Self| -> Vec<Label> {
            let labels = a.labels.iter().copied();
            labels.filter(|&x| survives(a.sizes_of(&[x]), b.sizes_of(&[x]), x)).collect()
        };
        let own = spared(&self, &other);
        let a = self.summed_unless(|label| own.contains(&label))?;
        let theirs = spared(&other, &a);
        let b = other.summed_unless(|label| theirs.contains(&label))?;
        let (shared, rows): (Vec<_>, Vec<_>) = own.iter().partition(|label| theirs.contains(label));
        let (batch, inner): (Vec<_>, Vec<_>) =
            shared.iter().partition(|label| kept.contains(label));
        let columns: Vec<_> = theirs.into_iter().filter(|label| !own.contains(label)).collect();
        let agree = a.sizes_of(&shared) == b.sizes_of(&shared);
        ensure!(
            agree,
            "the sizes of {} and {} do not fit the equation",
            a.tensor.ty(),
            b.tensor.ty()
        );
        let (left, right) =
            (a.matrices(&batch, &rows, &inner)?, b.matrices(&batch, &inner, &columns)?);
        let product =
            if inner.is_empty() { left.binary(Binary::Mul, right) } else { left.matmul(right) };
        let shape = [&a.sizes_of(&batch)[..], &a.sizes_of(&rows), &b.sizes_of(&columns)].concat();
        Ok(Self { tensor: product?.reshape(&shape)?, labels: [batch, rows, columns].concat() })
    }

    fn matrices(&self, batch: &[Label], rows: &[Label], columns: &[Label]) -> Result<Expr<'p>> {
        let mut shape = self.sizes_of(batch);
        shape.extend([rows, columns].map(|labels| self.sizes_of(labels).iter().product()));
        self.arranged(&[batch, rows, columns].concat())?.reshape(&shape)
    }
}
