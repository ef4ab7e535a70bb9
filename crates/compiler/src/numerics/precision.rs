//! Converts a float32 program to half or to mixed precision.
//!
//! Products narrow their operands, and what follows a narrow value is narrow too. Sums, and what is
//! computed from them alone, stay wide. Anything else stays as it is until it meets a narrow value,
//! so masks, positions and lookups in float32 tables lose nothing on the way there.

use rustc_hash::{FxHashMap, FxHashSet};
use tremula_ir::ops::RoundTo;
use tremula_ir::{
    Binary, Builder, DType, Expr, Exprs, Graph, GraphId, Literal, LiteralSource, Op, Overflow,
    Program, ProgramBuilder, Result, Rounding, Scalar, Tensor, Unary, ValueId, bf16, f16, verify,
};

use crate::passes::functionalise;
use crate::passes::pattern::is_view;
use crate::passes::rebuild::{Operands, copy_outputs};

/// A constant with more elements is taken for a weight, and is not searched for large ones.
const MAX_SEARCHED: usize = 64 << 10;

/// The floats that a float32 program is converted to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// Nothing is converted.
    #[default]
    Float32,
    /// Variables and activations are float16.
    Float16,
    /// Variables and activations are bfloat16.
    BFloat16,
    /// Activations and products are float16. Variables, losses and statistics stay float32.
    MixedFloat16,
    /// Activations and products are bfloat16. Variables, losses and statistics stay float32.
    MixedBFloat16,
}

impl Precision {
    /// The type of activations.
    pub fn activation_dtype(self) -> DType {
        match self {
            Self::Float32 => DType::F32,
            Self::Float16 | Self::MixedFloat16 => DType::F16,
            Self::BFloat16 | Self::MixedBFloat16 => DType::BF16,
        }
    }

    /// The type that a variable of `dtype` has after conversion.
    pub fn variable_dtype(self, dtype: DType) -> DType {
        if dtype == DType::F32 && !self.is_mixed() { self.activation_dtype() } else { dtype }
    }

    /// The contents of a variable after conversion, clamped to the finite range of its type.
    pub fn convert_variable(self, contents: &Tensor) -> Result<Tensor> {
        match self.variable_dtype(contents.dtype()) {
            dtype if dtype == contents.dtype() => Ok(contents.clone()),
            dtype => Ok(clamping(dtype).evaluate(std::slice::from_ref(contents))?.swap_remove(0)),
        }
    }

    fn is_mixed(self) -> bool {
        matches!(self, Self::MixedFloat16 | Self::MixedBFloat16)
    }
}

/// Converts the float32 arithmetic of a forward program, before it is differentiated.
///
/// Inputs, outputs and streams keep their order, names and types, and so do the inputs and outputs
/// of called graphs. Only variables change: see [`Precision::convert_variable`]. Constants beyond
/// the narrow type's range, such as masks of -3.4e38, are clamped to it.
pub fn convert_precision(program: Program, precision: Precision) -> Result<Program> {
    convert_precision_except(program, precision, &[])
}

/// As [`convert_precision`], but the variables named in `kept` keep their types.
pub fn convert_precision_except(
    program: Program,
    precision: Precision,
    kept: &[String],
) -> Result<Program> {
    if precision == Precision::Float32 {
        return Ok(program);
    }
    verify(&program)?;
    let program = ProgramBuilder::from(program);
    functionalise::run(&program)?;
    let graphs = program.program().callees_first(GraphId::MAIN);
    graphs.into_iter().try_for_each(|id| convert_graph(&program, id, precision, kept))?;
    Ok(program.finish())
}

fn convert_graph(
    program: &ProgramBuilder,
    id: GraphId,
    precision: Precision,
    kept: &[String],
) -> Result<()> {
    let (old, builder) = (program.take_graph(id), program.graph(id));
    let mut inputs = Vec::new();
    for input in &old.inputs {
        let ty = old.ty(input.value);
        let converts = input.variable && !kept.contains(&input.name);
        let dtype = if converts { precision.variable_dtype(ty.dtype) } else { ty.dtype };
        inputs.push(builder.add_input(&input.name, ty.with_dtype(dtype), input.variable)?);
    }
    let (statistics, large, narrowed) = Default::default();
    let mut converter = Converter { builder, precision, statistics, large, narrowed };
    let exact = leading_to_integers(&old);
    let mut outputs = builder.replay(&old, &inputs, |node, operands| {
        let were: Vec<DType> = node.operands.iter().map(|&x| old.ty(x).dtype).collect();
        let is_exact = node.results.iter().any(|result| exact.contains(result));
        converter.convert(&node.op, operands, &were, is_exact)
    })?;
    for (value, output) in outputs.iter_mut().zip(&old.outputs) {
        let updated = output.updates.map(|input| inputs[input].dtype());
        *value = value.cast(updated.unwrap_or(old.ty(output.value).dtype))?;
    }
    copy_outputs(&old, builder, &outputs)
}

/// The float32 arithmetic that ends in integers: coordinates, steps of quantisation, and products
/// that are cast directly. A narrow float holds only the first few hundred or thousand integers.
fn leading_to_integers(graph: &Graph) -> FxHashSet<ValueId> {
    let casts = graph.nodes().iter().filter(|node| matches!(node.op, Op::Cast(_)));
    let casts = casts.filter(|node| graph.ty(node.results[0]).dtype.is_int());
    let mut pending: Vec<_> = casts.map(|node| (node.operands[0], true)).collect();
    let mut found = FxHashSet::default();
    while let Some((value, is_direct)) = pending.pop() {
        let is_single = graph.ty(value).dtype == DType::F32;
        let Some(node) = graph.producer(value).filter(|_| is_single) else { continue };
        let is_view = is_view(&node.op);
        let passes = is_view || matches!(node.op, Op::Unary(_) | Op::Binary(_) | Op::Concat(_));
        if passes && found.insert(value) {
            pending.extend(node.operands.iter().map(|&x| (x, is_direct && is_view)));
        } else if is_direct && matches!(node.op, Op::MatMul(_) | Op::Conv(_)) {
            found.insert(value);
        }
    }
    found
}

/// How a node treats the operands that were float32.
#[derive(Clone, Copy, PartialEq)]
enum Treatment {
    /// They are narrowed.
    Narrow,
    /// They are float32, and so is the result.
    Wide,
    /// Likewise, and the result is a statistic.
    Statistic,
    /// They are float32, and the result is narrowed.
    WideThenNarrow,
}

struct Converter<'p> {
    builder: Builder<'p>,
    precision: Precision,
    /// Values that are float32 because a narrow float would not hold them well.
    statistics: FxHashSet<ValueId>,
    /// Float32 values that a constant beyond the narrow range went into.
    large: FxHashSet<ValueId>,
    narrowed: FxHashMap<ValueId, Expr<'p>>,
}

impl<'p> Converter<'p> {
    fn convert(
        &mut self,
        op: &Op,
        operands: &[Expr<'p>],
        were: &[DType],
        is_exact: bool,
    ) -> Result<Exprs<'p>> {
        let was_single = |&(_, &was): &(&Expr, &DType)| was == DType::F32;
        let floats: Operands = operands.iter().zip(were).filter(was_single).map(|x| *x.0).collect();
        let treatment = if is_exact { Treatment::Wide } else { self.treatment(op, &floats) };
        let prepare = |(&x, &was): (&Expr<'p>, &DType)| match (was, treatment) {
            (DType::F32, Treatment::Narrow) => self.narrow(x),
            _ => x.cast(was),
        };
        let operands = operands.iter().zip(were).map(prepare).collect::<Result<Operands>>()?;
        let mut results = self.builder.apply(op.clone(), &operands)?;
        let reads_large = floats.iter().any(|x| self.large.contains(&x.id()));
        for result in results.iter_mut().filter(|x| x.dtype() == DType::F32) {
            if treatment == Treatment::Statistic {
                self.statistics.insert(result.id());
            } else if reads_large || self.is_large_constant(*result) {
                self.large.insert(result.id());
            }
            if treatment == Treatment::WideThenNarrow {
                *result = self.narrow(*result)?;
            }
        }
        Ok(results)
    }

    fn treatment(&self, op: &Op, floats: &[Expr<'p>]) -> Treatment {
        let any_in = |set: &FxHashSet<ValueId>| floats.iter().any(|x| set.contains(&x.id()));
        let has_narrow = floats.iter().any(|x| x.dtype() != DType::F32);
        let is_whole_statistic = |x: &Expr| self.statistics.contains(&x.id()) && !is_broadcast(*x);
        match op {
            Op::MatMul(_) | Op::Conv(_) | Op::Attention(_) => Treatment::Narrow,
            Op::Collective(_) if any_in(&self.statistics) => Treatment::Statistic,
            Op::BitCast(_) | Op::Quantise(_) => Treatment::Wide,
            _ if !op.is_pure() => Treatment::Wide,
            _ if has_narrow && self.needs_range(op, floats) => Treatment::Statistic,
            _ if !has_narrow && any_in(&self.statistics) => Treatment::Statistic,
            _ if !has_narrow => Treatment::Wide,
            // A clamped factor or divisor would change every result, not only the large ones.
            Op::Binary(Binary::Mul | Binary::Div) if any_in(&self.large) => {
                Treatment::WideThenNarrow
            }
            _ if self.precision.is_mixed() && floats.iter().any(is_whole_statistic) => {
                Treatment::Statistic
            }
            _ if any_in(&self.statistics) => Treatment::WideThenNarrow,
            _ => Treatment::Narrow,
        }
    }

    /// Whether `op` is part of a statistic or, in mixed precision, of a loss.
    fn needs_range(&self, op: &Op, floats: &[Expr]) -> bool {
        use Unary::{Exp, Expm1, Log, Log1p};
        match op {
            Op::Reduce(reduce) => matches!(reduce.op, Binary::Add | Binary::Mul),
            Op::Binary(Binary::Mul) => floats[0].id() == floats[1].id(),
            Op::Binary(Binary::Pow) => true,
            Op::Unary(Exp | Expm1 | Log | Log1p) | Op::CumSum(_) | Op::CrossEntropy(_) => {
                self.precision.is_mixed()
            }
            Op::Softmax(softmax) => softmax.log && self.precision.is_mixed(),
            _ => false,
        }
    }

    fn is_large_constant(&self, x: Expr) -> bool {
        let is_half = self.precision.activation_dtype() == DType::F16;
        let limit = if is_half { f16::MAX.to_f32() } else { bf16::MAX.to_f32() };
        x.literal().is_some_and(|literal| exceeds(&literal, limit, 4))
    }

    /// `x` in the narrow type, which is made once.
    fn narrow(&mut self, x: Expr<'p>) -> Result<Expr<'p>> {
        let dtype = self.precision.activation_dtype();
        if let Some(known) = self.narrowed.get(&x.id()).or((x.dtype() == dtype).then_some(&x)) {
            return Ok(*known);
        }
        let narrow = if let Some(literal) = x.literal() {
            self.builder.constant(narrow_literal(literal, dtype)?)
        } else if let Some((view, source)) = whole_view(x) {
            // Under the view, so that a weight is narrowed once however it is read.
            self.builder.apply_one(view, &[self.narrow(source)?])?
        } else if self.large.contains(&x.id()) {
            self.builder.apply_one(clamping(dtype), &[x])?
        } else {
            x.cast(dtype)?
        };
        self.narrowed.insert(x.id(), narrow);
        Ok(narrow)
    }
}

fn is_broadcast(x: Expr) -> bool {
    matches!(whole_view(x), Some((Op::Broadcast(_), _)))
}

/// The op and its operand, if `x` shows all the elements of another value.
fn whole_view(x: Expr<'_>) -> Option<(Op, Expr<'_>)> {
    let graph = x.builder().graph();
    let node = graph.producer(x.id())?;
    (is_view(&node.op) && !matches!(node.op, Op::Slice(_)))
        .then(|| (node.op.clone(), x.builder().expr(node.operands[0])))
}

/// Whether a finite number beyond `limit` is in `literal`, or within `depth` of its sources.
fn exceeds(literal: &Literal, limit: f32, depth: usize) -> bool {
    match literal.source() {
        LiteralSource::Memory(tensor) if tensor.ty().count() <= MAX_SEARCHED => {
            let elements = tensor.as_slice::<f32>().unwrap_or_default();
            elements.iter().any(|x| x.is_finite() && x.abs() > limit)
        }
        LiteralSource::Derived(_, sources) if depth > 0 => {
            sources.iter().any(|source| exceeds(source, limit, depth - 1))
        }
        _ => false,
    }
}

/// The op that narrows to `dtype` and keeps finite numbers finite.
fn clamping(dtype: DType) -> Op {
    RoundTo { to: dtype, rounding: Rounding { overflow: Overflow::Saturate, site: None } }.into()
}

/// A constant in the narrow type. A weight is not read until a plan is loaded.
fn narrow_literal(literal: Literal, dtype: DType) -> Result<Literal> {
    let ty = literal.ty().with_dtype(dtype);
    let underflows = |x: &Scalar| x.is_true() && !x.cast(dtype).is_true();
    if let Some(tiny) = literal.uniform_value().filter(underflows) {
        // It may be the epsilon that keeps a divisor from zero.
        let least = if dtype == DType::F16 { 2f64.powi(-24) } else { 2f64.powi(-133) };
        return Tensor::from_fn(ty, |_| Ok(least.copysign(tiny.to_f64()).into())).map(Into::into);
    }
    Literal::derived(clamping(dtype), vec![literal], ty)
}
