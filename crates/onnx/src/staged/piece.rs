//! As many nodes as can be one program, given the values that reach them.

use rustc_hash::FxHashMap;
use tremula_ir::{
    Builder, DType, Error, Expr, ProgramBuilder, Result, Tensor, Type, ValueId, interrupt,
};

use super::{Backend, Datum, Place, Scope};
use crate::Mode;
use crate::body::Slot;
use crate::frame::{Frame, Value, require_supported_rank};
use crate::specialise::is_worth_baking;

/// The nodes from some position up to `end`.
pub(super) struct Piece<P> {
    pub end: usize,
    /// `None` for one node that must be evaluated eagerly, whatever its inputs.
    pub compiled: Option<Compiled<P>>,
}

pub(super) struct Compiled<P> {
    /// Their tensors are the program's inputs, after the key if there is one.
    reads: Vec<Read>,
    draws: bool,
    /// `None` if the piece only passes values on.
    plan: Option<P>,
    results: Vec<(Slot, Datum<Source>)>,
}

/// What a value must be like for a piece to suit it.
struct Read {
    slot: Slot,
    /// `None` for an input whose initializer serves.
    types: Option<Datum<Type>>,
    /// The elements, if they decide a shape.
    baked: Option<Tensor>,
}

/// Where a tensor of a result comes from.
enum Source {
    Input(usize),
    Output(usize),
    Constant(Tensor),
}

/// Where an earlier piece at the same place ended, and what it baked. A new one starts from that.
pub(super) struct Precedent {
    end: usize,
    baked: Vec<Slot>,
}

impl Precedent {
    pub fn none(place: Place<'_>) -> Self {
        Self { end: place.outline.order.len(), baked: Vec::new() }
    }
}

impl Read {
    fn suits(&self, scope: &Scope<'_>) -> bool {
        match (scope.get(self.slot), &self.types) {
            (Some(datum), Some(types)) => {
                is_like(datum, types)
                    && self.baked.as_ref().is_none_or(|x| *x == datum.tensors()[0])
            }
            (datum, types) => datum.is_none() && types.is_none(),
        }
    }
}

fn is_like(datum: &Datum, types: &Datum<Type>) -> bool {
    match (datum, types) {
        (Datum::Tensor(tensor), Datum::Tensor(ty)) => tensor.ty() == ty,
        (Datum::Sequence(items), Datum::Sequence(types)) => items.iter().map(Tensor::ty).eq(types),
        (Datum::Absent, Datum::Absent) => true,
        _ => false,
    }
}

impl<P> Piece<P> {
    pub fn suits(&self, scope: &Scope<'_>) -> bool {
        self.compiled.iter().flat_map(|x| &x.reads).all(|read| read.suits(scope))
    }

    pub fn precedent(&self) -> Precedent {
        let reads = self.compiled.iter().flat_map(|compiled| &compiled.reads);
        let baked = reads.filter(|read| read.baked.is_some()).map(|read| read.slot);
        Precedent { end: self.end, baked: baked.collect() }
    }

    /// Each attempt that stops for want of elements bakes them into the next, or ends it there.
    pub fn new(
        place: Place<'_>,
        scope: &Scope<'_>,
        Precedent { mut end, mut baked }: Precedent,
        backend: &dyn Backend<Plan = P>,
    ) -> Result<Self> {
        while end > place.start {
            let program = ProgramBuilder::default();
            let mut draft = Draft::new(place, scope, &baked, program.main(), end)?;
            let Err((position, error)) = draft.import(end) else {
                let (results, reads, draws) = (draft.results(end)?, draft.reads, draft.draws);
                let has_effect = (place.start..end).any(|at| place.step(at).has_effect());
                let has_work = has_effect || !program.main().graph().outputs.is_empty();
                let plan = has_work.then(|| backend.compile(program.finish())).transpose()?;
                return Ok(Self { end, compiled: Some(Compiled { reads, draws, plan, results }) });
            };
            // An interruption is no reason to cut the graph here for good.
            interrupt::check()?;
            let (wanted, is_blocked) = (draft.wanted(position), draft.frame.is_blocked());
            match wanted {
                Some(wanted) if !wanted.is_empty() => baked.extend(wanted),
                Some(_) if !is_blocked => return Err(error),
                _ => end = position,
            }
        }
        Ok(Self { end: place.start + 1, compiled: None })
    }
}

impl<P> Compiled<P> {
    pub fn run(
        &self,
        backend: &dyn Backend<Plan = P>,
        scope: &Scope<'_>,
    ) -> Result<Vec<(Slot, Datum)>> {
        let key = self.draws.then(|| backend.next_key()).transpose()?;
        let read = self.reads.iter().filter_map(|read| scope.get(read.slot));
        let inputs: Vec<&Tensor> = key.iter().chain(read.flat_map(Datum::tensors)).collect();
        let views: Vec<_> = inputs.iter().map(|input| input.view()).collect();
        let outputs =
            self.plan.as_ref().map_or(Ok(Vec::new()), |plan| backend.run(plan, &views))?;
        let tensor = |source: &Source| {
            Ok(match source {
                Source::Input(index) => inputs[*index].clone(),
                Source::Output(index) => outputs[*index].clone(),
                Source::Constant(tensor) => tensor.clone(),
            })
        };
        self.results.iter().map(|(slot, sources)| Ok((*slot, sources.try_map(tensor)?))).collect()
    }
}

/// One attempt at a piece.
struct Draft<'a> {
    place: Place<'a>,
    scope: &'a Scope<'a>,
    baked: &'a [Slot],
    frame: Frame<'a>,
    reads: Vec<Read>,
    draws: bool,
}

impl<'a> Draft<'a> {
    fn new(
        place: Place<'a>,
        scope: &'a Scope<'a>,
        baked: &'a [Slot],
        builder: Builder<'a>,
        end: usize,
    ) -> Result<Self> {
        let draws = (place.start..end).any(|position| place.step(position).is_random());
        let key = draws.then(|| builder.input("key", Type::new(DType::U32, &[2]))).transpose()?;
        let frame = Frame::new(place.model, builder, Mode::AsWritten).in_session(key);
        Ok(Self { place, scope, baked, frame, reads: Vec::new(), draws })
    }

    /// Imports the nodes up to `end`, or gives the position of the one that fails.
    fn import(&mut self, end: usize) -> Result<(), (usize, Error)> {
        let Self { place, scope, baked, frame, reads, .. } = self;
        let mut outside = |slot: Slot| {
            let Some(datum) = scope.get(slot) else {
                let may_be_given = place.model.main.inputs.contains(&slot);
                reads.extend(may_be_given.then_some(Read { slot, types: None, baked: None }));
                return Ok(None);
            };
            let (read, value) = enter(frame.builder, slot, datum, baked.contains(&slot))?;
            reads.push(read);
            Ok(Some(value))
        };
        (place.start..end).try_for_each(|position| {
            place.import(frame, position, &mut outside).map_err(|error| (position, error))
        })
    }

    /// The values whose elements the node at `position` asked for, unless they are not to be baked.
    fn wanted(&self, position: usize) -> Option<Vec<Slot>> {
        // Evaluating a plain node eagerly is slower than compiling it for its inputs.
        let is_plain = self.place.step(position).bodies().next().is_none();
        let must_bake = position == self.place.start && is_plain;
        let key = std::iter::repeat_n(None, self.draws.into());
        let tensors = |read: &Read| read.types.as_ref().map_or(0, |types| types.tensors().len());
        let owners =
            self.reads.iter().flat_map(|read| std::iter::repeat_n(Some(read), tensors(read)));
        let owners: Vec<Option<&Read>> = key.chain(owners).collect();
        let slot = |input: usize| match owners[input]? {
            Read { slot, types: Some(Datum::Tensor(ty)), .. } => {
                (must_bake || is_worth_baking(ty)).then_some(*slot)
            }
            _ => None,
        };
        self.frame.deciding_inputs().into_iter().map(slot).collect()
    }

    /// Adds the outputs for what lives beyond `end`.
    fn results(&self, end: usize) -> Result<Vec<(Slot, Datum<Source>)>> {
        let main = self.frame.builder;
        let inputs: FxHashMap<ValueId, usize> =
            main.graph().inputs.iter().enumerate().map(|(index, x)| (x.value, index)).collect();
        let source = |value: ValueId| -> Result<Source> {
            if let Some(&index) = inputs.get(&value) {
                return Ok(Source::Input(index));
            }
            if let Some(tensor) = main.expr(value).literal().as_ref().and_then(|x| x.tensor()) {
                return Ok(Source::Constant(tensor.clone()));
            }
            main.output("a later part", main.expr(value))?;
            Ok(Source::Output(main.graph().outputs.len() - 1))
        };
        let result = |slot: Slot| {
            let values = match self.frame.value(slot)? {
                Value::Sequence(items) => Datum::Sequence(items.to_vec()),
                Value::Absent => Datum::Absent,
                tensor => Datum::Tensor(tensor.to_tensor(main)?.id()),
            };
            Ok((slot, values.try_map(|&value| source(value))?))
        };
        self.place.results(end).map(result).collect()
    }
}

/// Adds an input for each tensor of `datum`.
fn enter(builder: Builder<'_>, slot: Slot, datum: &Datum, bakes: bool) -> Result<(Read, Value)> {
    let types =
        datum.try_map(|x| require_supported_rank(x.shape().len()).map(|()| x.ty().clone()))?;
    let inputs = types.try_map(|ty| builder.input("", ty.clone()).map(Expr::id))?;
    let baked = matches!(datum, Datum::Tensor(_) if bakes).then(|| datum.tensors()[0].clone());
    let value = match (inputs, &baked) {
        (_, Some(tensor)) => tensor.clone().into(),
        (Datum::Tensor(input), None) => Value::Tensor(input),
        (Datum::Sequence(inputs), None) => Value::Sequence(inputs.into()),
        (Datum::Absent, None) => Value::Absent,
    };
    Ok((Read { slot, types: Some(types), baked }, value))
}
