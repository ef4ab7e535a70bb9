//! Running a model that no one program can stand for, because shapes depend on its data.
//!
//! A graph is cut before each node that needs elements which are not yet known. The nodes between
//! two cuts are a [piece](piece), which is compiled for the types of the values that reach it. A
//! node that cannot be in any piece, such as `NonZero` or a loop whose condition decides a shape,
//! is [evaluated](eager) on its actual inputs, and its subgraphs are run in pieces in their turn.

mod eager;
mod outline;
mod piece;

use std::collections::VecDeque;
use std::sync::{Arc, MutexGuard};

use rustc_hash::FxHashMap;
use tremula_ir::{Error, ForkSafeMutex, Program, Result, Tensor, TensorRef, interrupt};

use self::outline::Outline;
use self::piece::{Piece, Precedent};
use crate::Model;
use crate::body::{Body, Slot};

/// The pieces that are kept for one place in a graph: enough for a loop that grows a short text.
const CAPACITY: usize = 256;

/// A value of a run.
#[derive(Clone, Debug)]
pub enum Datum<T = Tensor> {
    /// A tensor.
    Tensor(T),
    /// A sequence of tensors.
    Sequence(Vec<T>),
    /// An optional value that is empty. One that is not is what it holds.
    Absent,
}

impl<T> Datum<T> {
    /// The tensors that it is made of.
    pub fn tensors(&self) -> &[T] {
        match self {
            Self::Tensor(tensor) => std::slice::from_ref(tensor),
            Self::Sequence(tensors) => tensors,
            Self::Absent => &[],
        }
    }

    /// The value of the same kind that has `convert` of each tensor.
    pub fn try_map<'a, U, E>(
        &'a self,
        mut convert: impl FnMut(&'a T) -> Result<U, E>,
    ) -> Result<Datum<U>, E> {
        Ok(match self {
            Self::Tensor(tensor) => Datum::Tensor(convert(tensor)?),
            Self::Sequence(items) => {
                Datum::Sequence(items.iter().map(convert).collect::<Result<_, E>>()?)
            }
            Self::Absent => Datum::Absent,
        })
    }
}

/// What compiles and runs the pieces.
pub trait Backend {
    /// A compiled program.
    type Plan;

    /// Compiles a program.
    fn compile(&self, program: Program) -> Result<Self::Plan>;

    /// Runs a plan on the inputs of its program.
    fn run(&self, plan: &Self::Plan, inputs: &[TensorRef<'_>]) -> Result<Vec<Tensor>>;

    /// A `uint32[2]` key for random ops, which no earlier call has given.
    fn next_key(&self) -> Result<Tensor>;
}

/// The pieces of one model that have been used lately.
pub struct Stages<P>(ForkSafeMutex<Known<P>>);

/// Graphs are told apart by their addresses.
struct Known<P> {
    outlines: FxHashMap<usize, Arc<Outline>>,
    /// By graph and first position, with the most recently used first.
    pieces: FxHashMap<(usize, usize), VecDeque<Arc<Piece<P>>>>,
}

impl<P> Default for Known<P> {
    fn default() -> Self {
        Self { outlines: FxHashMap::default(), pieces: FxHashMap::default() }
    }
}

impl<P> Default for Stages<P> {
    fn default() -> Self {
        Self(ForkSafeMutex::new(Known::default()))
    }
}

/// The values of one run of a graph, and those of the graphs around it.
struct Scope<'s> {
    values: FxHashMap<Slot, Datum>,
    outer: Option<&'s Scope<'s>>,
}

impl Scope<'_> {
    fn get(&self, slot: Slot) -> Option<&Datum> {
        std::iter::successors(Some(self), |scope| scope.outer).find_map(|x| x.values.get(&slot))
    }
}

impl<P> Stages<P> {
    /// Checks `inputs`, and gives the outputs of `model`, which must always be the same.
    pub fn run(
        &self,
        model: &Model,
        backend: &dyn Backend<Plan = P>,
        inputs: Vec<(&str, Datum)>,
    ) -> Result<Vec<Datum>> {
        let run = || {
            model.check_data(&inputs)?;
            model.require_inference()?;
            let absent = model.inputs.iter().filter(|input| input.may_be_absent);
            let values = absent.map(|input| (input.name.as_str(), Datum::Absent)).chain(inputs);
            let values = values.map(|(name, datum)| Ok((model.slot(name)?, datum)));
            let scope = Scope { values: values.collect::<Result<_>>()?, outer: None };
            Driver { model, backend, stages: self }.run(&model.main, scope)
        };
        run().map_err(|error| model.locate(error))
    }

    fn lock(&self) -> MutexGuard<'_, Known<P>> {
        self.0.lock_or_start_afresh()
    }
}

struct Driver<'a, P> {
    model: &'a Model,
    backend: &'a dyn Backend<Plan = P>,
    stages: &'a Stages<P>,
}

impl<P> Driver<'_, P> {
    fn run(&self, body: &Body, mut scope: Scope<'_>) -> Result<Vec<Datum>> {
        interrupt::check()?;
        // The main graph moves with its model, and the others do not.
        let graph = if scope.outer.is_some() { std::ptr::from_ref(body).addr() } else { 0 };
        let outline = || Arc::new(Outline::new(self.model, body));
        let outline = self.stages.lock().outlines.entry(graph).or_insert_with(outline).clone();
        let mut position = 0;
        while position < outline.order.len() {
            let place = Place { model: self.model, body, outline: &outline, start: position };
            let piece = self.piece_for(graph, place, &scope)?;
            let results = match &piece.compiled {
                Some(compiled) => compiled.run(self.backend, &scope)?,
                None => eager::evaluate(place, &scope, &|inner, arguments| {
                    let values = inner.inputs.iter().copied().zip(arguments).collect();
                    self.run(inner, Scope { values, outer: Some(&scope) })
                })?,
            };
            position = piece.end;
            scope.values.retain(|&slot, _| outline.is_read_from(slot, position));
            scope.values.extend(results);
        }
        body.outputs.iter().map(|&slot| self.output(slot, &scope)).collect()
    }

    fn output(&self, slot: Slot, scope: &Scope<'_>) -> Result<Datum> {
        match (scope.get(slot), &self.model.constants[slot.0]) {
            (Some(datum), _) => Ok(datum.clone()),
            (None, Some(literal)) => literal.evaluate().map(Datum::Tensor),
            (None, None) => Err(Error::internal("an output of a graph was not computed")),
        }
    }

    fn piece_for(
        &self,
        graph: usize,
        place: Place<'_>,
        scope: &Scope<'_>,
    ) -> Result<Arc<Piece<P>>> {
        let precedent = {
            let mut known = self.stages.lock();
            let pieces = known.pieces.entry((graph, place.start)).or_default();
            let found = pieces.iter().position(|piece| piece.suits(scope));
            if let Some(piece) = found.and_then(|position| pieces.remove(position)) {
                pieces.push_front(piece.clone());
                return Ok(piece);
            }
            pieces.front().map_or_else(|| Precedent::none(place), |piece| piece.precedent())
        };
        let piece = Arc::new(Piece::new(place, scope, precedent, self.backend)?);
        let mut known = self.stages.lock();
        let pieces = known.pieces.entry((graph, place.start)).or_default();
        pieces.push_front(piece.clone());
        pieces.truncate(CAPACITY);
        Ok(piece)
    }
}

/// A position in the outline of a graph.
#[derive(Clone, Copy)]
struct Place<'a> {
    model: &'a Model,
    body: &'a Body,
    outline: &'a Outline,
    start: usize,
}
