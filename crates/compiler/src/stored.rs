//! A compiled program as bytes, for the cache.
//!
//! Whoever looks an entry up has the source program at hand, so weights are stored as recipes over
//! its constants. The bytes hold for one build of the compiler.

use std::borrow::Cow;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tremula_ir::{
    DType, Digest, Error, Layout, Literal, LiteralSource, Op, Program, ProgramBuilder, Result,
    Tensor, Type,
};
use tremula_kernels::Target;
use tremula_runtime::Plan;

use crate::weights::Form;
use crate::{Compiled, Weight};

#[derive(Serialize, Deserialize)]
struct Stored<'a> {
    plan: Cow<'a, Plan>,
    /// Each refers only to those before it.
    recipes: Vec<Recipe>,
    weights: Vec<(usize, Form)>,
}

#[derive(Serialize, Deserialize)]
enum Recipe {
    InSource(Digest),
    Bytes(Type, Vec<u8>),
    Derived(Type, Op, Vec<usize>),
}

fn constants_of(source: &Program) -> FxHashMap<Digest, &Literal> {
    source.constants.iter().map(|literal| (literal.digest(), literal)).collect()
}

struct Writer<'a> {
    source: FxHashMap<Digest, &'a Literal>,
    indices: FxHashMap<Digest, usize>,
    recipes: Vec<Recipe>,
}

impl Writer<'_> {
    fn add(&mut self, literal: &Literal) -> Result<usize> {
        let (digest, ty) = (literal.digest(), literal.ty().clone());
        if let Some(&index) = self.indices.get(&digest) {
            return Ok(index);
        }
        let recipe = match literal.source() {
            _ if self.source.contains_key(&digest) => Recipe::InSource(digest),
            LiteralSource::Derived(op, operands) => Recipe::Derived(
                ty,
                op.clone(),
                operands.iter().map(|x| self.add(x)).collect::<Result<_>>()?,
            ),
            LiteralSource::Memory(_) | LiteralSource::File(..) => {
                Recipe::Bytes(ty, literal.evaluate()?.as_bytes().to_vec())
            }
        };
        self.recipes.push(recipe);
        self.indices.insert(digest, self.recipes.len() - 1);
        Ok(self.recipes.len() - 1)
    }
}

impl Compiled {
    /// The bytes that [`from_bytes`](Self::from_bytes) reads, given the same `source`.
    pub fn to_bytes(&self, source: &Program) -> Result<Vec<u8>> {
        let mut writer = Writer {
            source: constants_of(source),
            indices: FxHashMap::default(),
            recipes: Vec::new(),
        };
        let weights = self
            .weights
            .iter()
            .map(|weight| Ok((writer.add(&weight.literal)?, weight.form.clone())));
        let weights = weights.collect::<Result<_>>()?;
        let stored = Stored { plan: Cow::Borrowed(&self.plan), recipes: writer.recipes, weights };
        postcard::to_stdvec(&stored).map_err(Error::internal)
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote for `source` and `target`.
    ///
    /// Indices and sizes are checked. Whether each kernel is given what it takes is not.
    pub fn from_bytes(bytes: &[u8], source: &Program, target: Target) -> Result<Self> {
        let mismatch = || Error::invalid("the stored plan is not one of this program");
        let stored: Stored = postcard::from_bytes(bytes).map_err(|_| mismatch())?;
        let (source, mut literals) = (constants_of(source), Vec::<Literal>::new());
        let earlier =
            |literals: &[Literal], index: usize| literals.get(index).cloned().ok_or_else(mismatch);
        for recipe in stored.recipes {
            literals.push(match recipe {
                Recipe::InSource(digest) => (*source.get(&digest).ok_or_else(mismatch)?).clone(),
                Recipe::Bytes(ty, bytes) => Tensor::from_bytes(ty.dtype, &ty.shape, &bytes)?.into(),
                Recipe::Derived(ty, op, operands) => {
                    let operands = operands.into_iter().map(|index| earlier(&literals, index));
                    let operands: Vec<_> = operands.collect::<Result<_>>()?;
                    if !op.is_pure() || result_type(&op, &operands)? != ty {
                        return Err(mismatch());
                    }
                    Literal::derived(op, operands, ty)?
                }
            });
        }
        let weights = stored
            .weights
            .into_iter()
            .map(|(index, form)| Ok(Weight { literal: earlier(&literals, index)?, form }));
        let (plan, weights): (_, Vec<_>) =
            (stored.plan.into_owned(), weights.collect::<Result<_>>()?);
        let sizes =
            weights.iter().map(|weight| is_well_formed(weight).then(|| weight.size(target)));
        let is_sound =
            plan.is_well_formed() && sizes.eq(plan.weight_sizes.iter().copied().map(Some));
        if is_sound { Ok(Self { plan, weights }) } else { Err(mismatch()) }
    }
}

/// Whether the form of `weight` is one that its literal can take.
fn is_well_formed(weight: &Weight) -> bool {
    let ty = weight.literal.ty();
    let fits = |x: &Layout| x.is_well_formed() && x.fits_in(ty.count());
    let has = |dtype, x: &Layout| fits(x) && x.count() > 0 && ty.dtype == dtype;
    match &weight.form {
        Form::AsIs => true,
        Form::Arranged(layout) => fits(layout),
        Form::Packed(layout, matrices) => {
            let count = ty.with_shape(matrices).checked().map(|matrices| matrices.count());
            has(DType::F32, layout) && matrices.len() >= 2 && count.ok() == Some(layout.count())
        }
        Form::PackedBytes(layout) => fits(layout) && ty.dtype == DType::I8 && layout.rank() == 2,
        Form::Winograd(layout, _) => {
            has(DType::F32, layout) && matches!(layout.shape[..], [3, 3, _, _])
        }
    }
}

fn result_type(op: &Op, operands: &[Literal]) -> Result<Type> {
    let program = ProgramBuilder::default();
    let operands: Vec<_> = operands.iter().map(|x| program.main().constant(x.clone())).collect();
    program.main().apply_one(op.clone(), &operands).map(|result| result.ty())
}
