//! Algebraic simplification, constant folding and merging of equal nodes, in one sweep.
//!
//! No rule here changes rounding, except that small whole powers become products and that a sum
//! with scattered terms is taken in another order. Dropping an addition of zero can keep the sign of
//! a zero that the addition would have lost.

use rustc_hash::FxHashMap;
use tremula_ir::ops::{Broadcast, Cast, Concat, Conv, Reshape, Slice, Transpose, broadcast_shapes};
use tremula_ir::{
    Binary, Builder, Compare, DType, Expr, Exprs, GraphId, Literal, Op, Origin, ProgramBuilder,
    Result, Shape, Span, Tensor, ValueId, Values,
};

use super::fold::Constants;
use super::pattern::{either_order, is_view, number, operand_if, producer, unbroadcast, uniform};
use super::rebuild::{Operands, just, rebuild};
use crate::debug;

pub(super) fn run(program: &ProgramBuilder, id: GraphId) -> Result<()> {
    let (constants, capped, origin) = Default::default();
    let nodes = program.program()[id].nodes().len();
    let seen = FxHashMap::with_capacity_and_hasher(nodes, Default::default());
    let mut simplifier = Simplifier { builder: program.graph(id), constants, seen, capped, origin };
    rebuild(program, id, |node, operands| {
        simplifier.origin = node.origin.clone();
        simplifier.add(node.op.clone(), operands)
    })
}

/// A simpler way to get a node's result.
type Rewrite<'p> = Box<dyn FnOnce(&mut Simplifier<'p>) -> Result<Expr<'p>> + 'p>;

struct Simplifier<'p> {
    builder: Builder<'p>,
    constants: Constants,
    seen: FxHashMap<(Op, Values), Exprs<'p>>,
    /// For `x`, an earlier `min(x, bound)` and that bound.
    capped: FxHashMap<ValueId, (Expr<'p>, f64)>,
    origin: Origin,
}

impl<'p> Simplifier<'p> {
    /// Adds the simplest equivalent of a node.
    fn add(&mut self, op: Op, operands: &[Expr<'p>]) -> Result<Exprs<'p>> {
        if !op.is_pure() && !matches!(op, Op::Constant(_)) {
            return self.builder.apply(op, operands);
        }
        let key = (op, operands.iter().map(|x| x.id()).collect());
        if let Some(results) = self.seen.get(&key) {
            return Ok(Exprs::from_slice(results));
        }
        let rewrite = rewrite(&key.0, operands).or_else(|| self.compare_capped(&key.0, operands));
        let results = match rewrite.filter(|_| debug::may_rewrite(&self.origin)) {
            Some(rewrite) => just(rewrite(self)?),
            None => self.add_or_fold(&key.0, operands)?,
        };
        if key.0 == Op::Binary(Binary::Min) && results[0].dtype().is_float() {
            self.capped
                .extend(number(operands[1]).map(|cap| (operands[0].id(), (results[0], cap))));
        }
        self.seen.insert(key, Exprs::from_slice(&results));
        Ok(results)
    }

    /// `x == low` → `min(x, high) == low`, so that the gradient of a clamp needs only its result.
    fn compare_capped(&self, op: &Op, x: &[Expr<'p>]) -> Option<Rewrite<'p>> {
        let is_equality = *op == Op::Compare(Compare::Equal);
        let (capped, high) = *is_equality.then(|| self.capped.get(&x[0].id()))??;
        let (op, operands) = (op.clone(), [capped, x[1]]);
        // Not through `add`, which would follow a chain of bounds as deep as it goes.
        let compare = move |simplifier: &mut Self| Ok(simplifier.add_or_fold(&op, &operands)?[0]);
        (number(x[1])? < high).then(|| by(compare))?
    }

    fn add_or_fold(&mut self, op: &Op, operands: &[Expr<'p>]) -> Result<Exprs<'p>> {
        let results = self.builder.apply(op.clone(), operands)?;
        let [result] = results[..] else { return Ok(results) };
        if let Some(literal) = result.literal() {
            self.constants.insert(result, literal);
        } else if result.count() == 0 {
            return self.constant(Tensor::zeros(result.dtype(), &result.shape())?).map(just);
        } else if let Some(literal) = self.constants.fold(op, operands, result.ty()) {
            // Views of weights stay, because kernels read and pack through strides for nothing.
            if !is_view(op) || (literal.tensor().is_some() && !matches!(op, Op::Broadcast(_))) {
                return self.constant(literal).map(just);
            }
            self.constants.insert(result, literal);
        }
        Ok(results)
    }

    fn one(&mut self, op: impl Into<Op>, operands: &[Expr<'p>]) -> Result<Expr<'p>> {
        Ok(self.add(op.into(), operands)?[0])
    }

    fn constant(&mut self, literal: impl Into<Literal>) -> Result<Expr<'p>> {
        let (op, _) = producer(self.builder.constant(literal)).expect("a constant is a node");
        self.one(op, &[])
    }

    fn broadcast(&mut self, x: Expr<'p>, shape: &[usize]) -> Result<Expr<'p>> {
        self.one(Broadcast { shape: Shape::from_slice(shape) }, &[x])
    }
}

fn by<'p>(build: impl FnOnce(&mut Simplifier<'p>) -> Result<Expr<'p>> + 'p) -> Option<Rewrite<'p>> {
    Some(Box::new(build))
}

fn same(x: Expr<'_>) -> Option<Rewrite<'_>> {
    by(move |_| Ok(x))
}

fn node<'p>(op: impl Into<Op>, operands: &[Expr<'p>]) -> Option<Rewrite<'p>> {
    let (op, operands) = (op.into(), Operands::from_slice(operands));
    by(move |simplifier| simplifier.one(op, &operands))
}

fn rewrite<'p>(op: &Op, x: &[Expr<'p>]) -> Option<Rewrite<'p>> {
    let direct = match op {
        Op::Reshape(Reshape { shape }) | Op::Broadcast(Broadcast { shape })
            if *shape == x[0].shape() =>
        {
            same(x[0])
        }
        Op::Reshape(_) => node(op.clone(), &[operand_if(x[0], |op| matches!(op, Op::Reshape(_)))?]),
        Op::Broadcast(_) => {
            node(op.clone(), &[operand_if(x[0], |op| matches!(op, Op::Broadcast(_)))?])
        }
        Op::Transpose(op) => merge_transposes(&op.axes, x[0]),
        Op::Slice(op) if op.spans == x[0].whole_spans() => same(x[0]),
        Op::Concat(op) => drop_empty_parts(*op, x),
        Op::Reduce(op) if op.axes.iter().all(|&axis| x[0].shape()[axis] == 1) => same(x[0]),
        Op::Gather(op) => gather_as_slice(op.axis, x[0], x[1]),
        Op::Conv(op) => merge_padding(op, x[0], x[1]),
        Op::Cast(op) => merge_casts(op.to, x[0]),
        Op::Select(_) => {
            uniform(x[0]).and_then(|holds| same(x[if holds.is_true() { 1 } else { 2 }]))
        }
        Op::Binary(Binary::Pow) => small_power(x[0], x[1]),
        Op::Binary(Binary::Add) => {
            drop_identity(Binary::Add, x[0], x[1]).or_else(|| add_sparsely(x[0], x[1]))
        }
        Op::Binary(op) => drop_identity(*op, x[0], x[1]),
        _ => None,
    };
    direct.or_else(|| sink_broadcasts(op, x))
}

/// `op(broadcast(a), broadcast(b))` → `broadcast(op(a, b))`, which computes fewer elements.
fn sink_broadcasts<'p>(op: &Op, operands: &[Expr<'p>]) -> Option<Rewrite<'p>> {
    if !op.is_elementwise() || op.rounds_stochastically() {
        return None;
    }
    let (sources, whole): (Operands, _) =
        (operands.iter().map(|&x| unbroadcast(x)).collect(), operands[0].shape());
    let least = sources
        .iter()
        .try_fold(Shape::new(), |shape, x| broadcast_shapes(&shape, &x.shape()).ok())?;
    let op = (least != whole).then(|| op.clone())?;
    by(move |simplifier| {
        let operands = sources
            .iter()
            .map(|&x| simplifier.broadcast(x, &least))
            .collect::<Result<Operands>>()?;
        let result = simplifier.one(op, &operands)?;
        simplifier.broadcast(result, &whole)
    })
}

fn merge_transposes<'p>(axes: &[usize], x: Expr<'p>) -> Option<Rewrite<'p>> {
    if axes.is_sorted() {
        return same(x);
    }
    let (Op::Transpose(first), source) = producer(x)? else { return None };
    node(Transpose { axes: axes.iter().map(|&axis| first.axes[axis]).collect() }, &source)
}

fn drop_empty_parts<'p>(op: Concat, parts: &[Expr<'p>]) -> Option<Rewrite<'p>> {
    let kept: Operands = parts.iter().copied().filter(|part| part.shape()[op.axis] > 0).collect();
    match kept[..] {
        [only] => same(only),
        [_, _, ..] if kept.len() < parts.len() => node(op, &kept),
        _ => None,
    }
}

/// A gather of adjacent, constant indices is a slice, which moves nothing.
fn gather_as_slice<'p>(axis: usize, x: Expr<'p>, indices: Expr<'p>) -> Option<Rewrite<'p>> {
    let (literal, mut shape) = (indices.literal()?, x.shape());
    let (positions, size) = (literal.tensor()?.as_slice::<i64>().ok()?, shape[axis] as i64);
    let first = positions.first().map(|&first| if first < 0 { first + size } else { first })?;
    let is_adjacent = positions.windows(2).all(|pair| pair[0].checked_add(1) == Some(pair[1]));
    let span = Span::new(usize::try_from(first).ok()?, positions.len());
    if !is_adjacent || !span.fits(shape[axis]) {
        return None;
    }
    let mut spans = x.whole_spans();
    spans[axis] = span;
    shape.remove(axis);
    shape.insert_from_slice(axis, &indices.shape());
    by(move |simplifier| {
        let part = simplifier.one(Slice { spans }, &[x])?;
        simplifier.one(Reshape { shape }, &[part])
    })
}

/// Zeros around a convolution's input become its own padding.
fn merge_padding<'p>(conv: &Conv, x: Expr<'p>, weights: Expr<'p>) -> Option<Rewrite<'p>> {
    let (Op::Pad(pad), source) = producer(x)? else { return None };
    let is_spatial = pad.padding[..2].iter().all(|&padding| padding == Default::default());
    if !is_spatial
        || number(source[1])? != 0.0
        || pad.padding.iter().any(|padding| padding.between > 0)
    {
        return None;
    }
    let mut conv = conv.clone();
    for (window, padding) in conv.windows.iter_mut().zip(&pad.padding[2..]) {
        window.padding = (window.padding.0 + padding.before, window.padding.1 + padding.after);
    }
    node(conv, &[source[0], weights])
}

/// A cast that loses nothing need not come before another.
fn merge_casts(to: DType, x: Expr<'_>) -> Option<Rewrite<'_>> {
    if x.dtype() == to {
        return same(x);
    }
    let source = operand_if(x, |op| matches!(op, Op::Cast(_)))?;
    let (from, through) = (source.dtype(), x.dtype());
    let widens = from.size() < through.size() && from.is_float() == through.is_float();
    let is_exact = from == DType::Bool || (widens && (through.is_signed() || !from.is_signed()));
    (is_exact && !from.is_tiny() && !through.is_tiny()).then(|| node(Cast { to }, &[source]))?
}

fn drop_identity<'p>(op: Binary, a: Expr<'p>, b: Expr<'p>) -> Option<Rewrite<'p>> {
    let (identity, commutes) = match op {
        Binary::Add | Binary::Or | Binary::Xor => (0.0, true),
        Binary::Sub => (0.0, false),
        Binary::Mul => (1.0, true),
        Binary::And if a.dtype() == DType::Bool => (1.0, true),
        Binary::Div => (1.0, false),
        _ => return None,
    };
    let unchanged = |x, other| (number(other)? == identity).then_some(x);
    same(if commutes { either_order((a, b), unchanged) } else { unchanged(a, b) }?)
}

/// `dense + (a few values put into zeros)` → those values added into `dense`, in place.
///
/// So the gradient of a gather or a slice is never made dense if there is another to add it to.
fn add_sparsely<'p>(a: Expr<'p>, b: Expr<'p>) -> Option<Rewrite<'p>> {
    either_order((b, a), |sparse, dense| {
        let (op, x) =
            producer(sparse).filter(|(op, _)| matches!(op, Op::Scatter(_) | Op::UpdateSlice(_)))?;
        match op {
            _ if number(x[0])? != 0.0 || dense.dtype().computed_as() != dense.dtype() => None,
            Op::Scatter(op) if op.combine == Some(Binary::Add) => node(op, &[dense, x[1], x[2]]),
            Op::UpdateSlice(op) => by(move |simplifier| {
                let part = simplifier.one(Slice { spans: op.spans.clone() }, &[dense])?;
                let sum = simplifier.one(Binary::Add, &[part, x[1]])?;
                simplifier.one(op, &[dense, sum])
            }),
            _ => None,
        }
    })
}

/// The powers that models use are much cheaper as products.
fn small_power<'p>(x: Expr<'p>, exponent: Expr<'p>) -> Option<Rewrite<'p>> {
    let (power, dtype) = (number(exponent)?, x.dtype());
    if !dtype.is_float() || ![1.0, 2.0, 3.0].contains(&power) {
        return None;
    }
    by(move |simplifier| {
        // A cube rounds twice, so a narrow one is computed wide.
        let wide = if power == 3.0 { dtype.computed_as() } else { dtype };
        let x = simplifier.one(Cast { to: wide }, &[x])?;
        let result = (1..power as usize)
            .try_fold(x, |product, _| simplifier.one(Binary::Mul, &[product, x]))?;
        simplifier.one(Cast { to: dtype }, &[result])
    })
}
