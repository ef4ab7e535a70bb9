//! Random numbers. They have the distribution that XLA asks for, and Tremula's own bits.

use tremula_ir::ops::RandomMask;
use tremula_ir::{Binary, DType, Expr, Result, Span, Type};

use crate::frame::{Node, Value};
use crate::proto::Instruction;
use crate::views::uniform;

const UNIFORM: i32 = 1;

pub(super) fn rng<'p>(node: &Node<'_, 'p>) -> Result<Expr<'p>> {
    let ([a, b], ty, key) = (node.arrays()?, node.ty()?, node.frame.draw_key()?);
    if node.hlo.distribution != UNIFORM {
        let standard = key.random_normal(&ty.with_dtype(ty.dtype.computed_as()), 0.0, 1.0)?;
        return ((standard * b.widen())? + a.widen())?.cast(ty.dtype);
    }
    if !ty.dtype.is_float() {
        let range = (b.cast(DType::U64)? - a.cast(DType::U64))?.max(1)?;
        let words = random_words(key, &ty.with_dtype(DType::U64))?;
        return words.binary(Binary::Rem, range)?.cast(ty.dtype)? + a;
    }
    // No more bits than the type holds, so that no number rounds up to 1.
    let bits = match ty.dtype {
        DType::F16 => 11,
        DType::BF16 => 8,
        _ => 24,
    };
    let whole = key.random_bits(&ty.shape)?.binary(Binary::ShiftRight, 32 - bits)?;
    let fractions = (whole.cast(ty.dtype.computed_as())? * 0.5f64.powi(bits as i32))?;
    ((fractions * (b.widen()? - a.widen()))? + a.widen())?.cast(ty.dtype)
}

/// The mask of a dropout, if `node` is `uniform(0, 1) >= rate` and nothing else reads those numbers.
pub(super) fn mask<'p>(node: &Node<'_, 'p>, rate: Expr<'p>) -> Option<Result<Expr<'p>>> {
    let (rate, shape) = (uniform(rate)?.to_f64(), rate.shape());
    let source = node.source(0).filter(|x| x.opcode == "rng" && x.distribution == UNIFORM)?;
    let bound = |index: usize| {
        let literal = node.body.instruction(*source.operand_ids.get(index)?)?.literal.as_ref()?;
        uniform(literal.add_to(node.builder()).ok()?.array().ok()?).map(|x| x.to_f64())
    };
    let reads = |reader: &&Instruction| reader.operand_ids.contains(&source.id);
    let is_only_reader = node.body.instructions.iter().filter(reads).count() == 1;
    // The threshold has 16 bits, which is too coarse for a rare event.
    let fits = (1e-2..=0.99).contains(&rate) && (bound(0)?, bound(1)?) == (0.0, 1.0);
    let op = RandomMask { shape, threshold: (rate * 65536.0).round() as u16 };
    (fits && is_only_reader).then(|| node.builder().apply_one(op, &[node.frame.draw_key()?]))
}

/// Gives the next state and the bits. The state is a `uint64` key and then a counter.
pub(super) fn bit_generator<'p>(node: &Node<'_, 'p>) -> Result<Value<'p>> {
    let ([state], ty) = (node.arrays()?, node.hlo.shape.tuple_shapes[1].ty()?);
    let (builder, len) = (node.builder(), state.count());
    let mut key = builder.vector(&[0u32, 0])?;
    for index in 0..len {
        let word = state.narrow(0, Span::new(index, 1))?;
        let halves = word.binary(Binary::ShiftRight, builder.vector(&[0u64, 32])?)?;
        key = key.binary(Binary::Xor, halves.cast(DType::U32)?)?.random_bits(&[2])?;
    }
    let advance = (0..len).map(|index| if index == 1 { ty.count() as u64 } else { 0 });
    let next = (state + builder.vector(&advance.collect::<Vec<_>>())?)?;
    Ok(Value::tuple([next, random_words(key, &ty)?]))
}

fn random_words<'p>(key: Expr<'p>, ty: &Type) -> Result<Expr<'p>> {
    if ty.dtype.size() <= 4 {
        return key.random_bits(&ty.shape)?.cast(ty.dtype);
    }
    let halves = key.random_bits(&[2, ty.count()])?.cast(ty.dtype)?;
    let half = |index| halves.narrow(0, Span::new(index, 1));
    half(0)?.binary(Binary::ShiftLeft, 32)?.binary(Binary::Or, half(1))?.reshape(&ty.shape)
}
