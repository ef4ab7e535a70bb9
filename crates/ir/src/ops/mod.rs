//! The ops. Each file holds an op's attributes, type rule, meaning, gradient and builder
//! methods.
//!
//! A *primitive* is defined by a plain loop. A *composite* is defined by its decomposition into
//! other ops, which is also what runs when no kernel takes it. A *structural* op refers to
//! something outside its graph or to storage, and the [`Interpreter`](crate::Interpreter) gives
//! its meaning. No op broadcasts or converts its operands; the builder methods do.

mod attention;
mod code;
mod collective;
mod control;
mod control_gradients;
mod conv;
mod conv_transposed;
mod derivatives;
mod elementwise;
mod indexing;
mod loss;
mod matmul;
mod movement;
mod mutation;
mod norm;
mod numerics;
mod pipeline;
mod pool;
mod quantised;
mod random;
mod reduce;
mod remote;
mod softmax;
mod sources;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use self::attention::{Attention, AttentionGradient, Extras};
pub use self::code::CodeCopy;
pub use self::collective::{Collective, ReplicaIndex};
pub use self::control::{Call, If, Loop};
pub use self::conv::{Conv, ConvWeightGradient};
pub use self::elementwise::{BitCast, Cast, Checkpoint, Select, StopGradient, broadcast_shapes};
pub use self::indexing::{DynamicSlice, DynamicUpdate, Gather, Scatter};
pub use self::loss::CrossEntropy;
pub use self::matmul::MatMul;
pub use self::movement::{
    Broadcast, Concat, Pad, Padding, Reshape, Slice, Transpose, UpdateSlice, inverse_permutation,
};
pub use self::mutation::{View, Write};
pub use self::norm::{LayerNorm, LayerNormGradient, Normalise};
pub(crate) use self::numerics::spring;
pub use self::numerics::{HalfProduct, RoundTo, RoundingKey};
pub use self::pipeline::{Pipeline, Stage, Wire};
pub use self::pool::{Pool, PoolGradient};
pub use self::quantised::{ByteProduct, Quantise};
pub use self::random::{RandomBits, RandomMask};
pub use self::reduce::{CumSum, Reduce, TopK};
pub use self::remote::{RemoteLoad, RemoteStore};
pub use self::softmax::Softmax;
pub use self::sources::{Constant, Iota, Load, Store};
use crate::gradient::Backward;
use crate::{
    Binary, Compare, Error, Expr, Exprs, GraphId, Interpreter, Program, ProgramBuilder, Result,
    Tensor, Trap, Type, Unary, ValueId, ensure,
};

/// The types of a node's results.
pub type Types = SmallVec<[Type; 1]>;

trait Primitive {
    fn infer(&self, operands: &[&Type]) -> Result<Types>;

    /// The operands have passed `infer`, which gave `results`.
    fn evaluate(&self, operands: &[Tensor], results: &[Type]) -> Result<Vec<Tensor>>;
}

trait Composite {
    fn infer(&self, operands: &[&Type]) -> Result<Type>;

    /// The operands have passed `infer`, and narrow floats among them have been widened.
    fn expand<'p>(&self, operands: &[Expr<'p>]) -> Result<Expr<'p>>;
}

/// A composite that may have several results.
trait Decomposed {
    fn infer_all(&self, operands: &[&Type]) -> Result<Types>;

    fn expand_all<'p>(&self, operands: &[Expr<'p>]) -> Result<Exprs<'p>>;
}

impl<T: Composite> Decomposed for T {
    fn infer_all(&self, operands: &[&Type]) -> Result<Types> {
        one(self.infer(operands)?)
    }

    fn expand_all<'p>(&self, operands: &[Expr<'p>]) -> Result<Exprs<'p>> {
        Ok(Exprs::from_slice(&[self.expand(operands)?]))
    }
}

trait Structural {
    fn infer(&self, program: &Program, operands: &[&Type]) -> Result<Types>;
}

macro_rules! ops {
    (
        primitives: $($primitive:ident)*;
        composites: $($composite:ident)*;
        structural: $($structural:ident)*;
    ) => {
        /// What a node does.
        #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[allow(missing_docs)]
        pub enum Op {
            $($primitive($primitive),)*
            $($composite($composite),)*
            $($structural($structural),)*
        }

        impl Op {
            /// The name of the op, without its attributes.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$primitive(_) => stringify!($primitive),)*
                    $(Self::$composite(_) => stringify!($composite),)*
                    $(Self::$structural(_) => stringify!($structural),)*
                }
            }

            fn class(&self) -> Class<'_> {
                match self {
                    $(Self::$primitive(op) => Class::Primitive(op),)*
                    $(Self::$composite(op) => Class::Composite(op),)*
                    $(Self::$structural(op) => Class::Structural(op),)*
                }
            }
        }

        ops!(@from $($primitive)* $($composite)* $($structural)*);
    };
    (@from $($name:ident)*) => {$(
        impl From<$name> for Op {
            fn from(op: $name) -> Self {
                Self::$name(op)
            }
        }
    )*};
}

ops! {
    primitives: Unary Binary Compare Select Cast Iota Reshape Transpose Broadcast Slice UpdateSlice
        Concat Pad Gather Scatter DynamicSlice DynamicUpdate Reduce CumSum TopK MatMul RandomBits
        RandomMask StopGradient Checkpoint RoundTo HalfProduct BitCast Quantise ByteProduct;
    composites: Conv Pool Softmax LayerNorm Normalise Attention CrossEntropy ConvWeightGradient
        PoolGradient LayerNormGradient AttentionGradient;
    structural: Constant Load Store Call Loop If View Write RoundingKey Trap Collective
        ReplicaIndex RemoteLoad RemoteStore Pipeline CodeCopy;
}

enum Class<'a> {
    Primitive(&'a dyn Primitive),
    Composite(&'a dyn Decomposed),
    Structural(&'a dyn Structural),
}

impl Op {
    /// Whether the results follow from the operands and the attributes alone.
    pub fn is_pure(&self) -> bool {
        !matches!(self.class(), Class::Structural(_))
    }

    /// Whether the op is defined by its decomposition.
    pub fn is_composite(&self) -> bool {
        matches!(self.class(), Class::Composite(_))
    }

    /// Whether each element of the result follows from the same element of each operand.
    pub fn is_elementwise(&self) -> bool {
        use Op::*;
        matches!(self, Unary(_) | Binary(_) | Compare(_) | Select(_) | Cast(_) | RoundTo(_))
    }

    /// Whether the op is elementwise, yet depends on the index of each element.
    pub fn rounds_stochastically(&self) -> bool {
        matches!(self, Self::RoundTo(op) if op.rounding.site.is_some())
    }

    /// The graphs that the op runs.
    pub fn callees(&self) -> SmallVec<[GraphId; 2]> {
        match self {
            Self::Call(Call { graph, .. }) | Self::Loop(Loop { body: graph, .. }) => {
                SmallVec::from_slice(&[*graph])
            }
            Self::If(branches) => SmallVec::from_buf([branches.then, branches.otherwise]),
            Self::Pipeline(pipeline) => pipeline.stages.iter().map(|x| x.graph).collect(),
            _ => SmallVec::new(),
        }
    }

    /// The types of the results of the op on `operands`, which are values of `graph`.
    pub(crate) fn infer_in(
        &self,
        program: &Program,
        graph: GraphId,
        operands: &[ValueId],
    ) -> Result<Types> {
        let (graph, mut types) = (&program[graph], SmallVec::<[&Type; 4]>::new());
        operands.iter().for_each(|&x| types.push(graph.ty(x)));
        let results = match self.class() {
            Class::Primitive(op) => op.infer(&types)?,
            Class::Composite(op) => op.infer_all(&types)?,
            Class::Structural(op) => op.infer(program, &types)?,
        };
        results.iter().try_for_each(Type::check)?;
        Ok(results)
    }

    /// Computes a pure op, slowly and plainly.
    pub fn evaluate(&self, operands: &[Tensor]) -> Result<Vec<Tensor>> {
        let types: SmallVec<[&Type; 4]> = operands.iter().map(Tensor::ty).collect();
        match self.class() {
            Class::Primitive(op) => op.evaluate(operands, &op.infer(&types)?),
            Class::Composite(op) => {
                op.infer_all(&types)?;
                let program = ProgramBuilder::default();
                let inputs = types.iter().map(|&ty| program.main().input("", ty.clone()));
                for result in self.expand(&inputs.collect::<Result<Vec<_>>>()?)? {
                    program.main().output("", result)?;
                }
                Interpreter::new(&program.finish()).run(operands)
            }
            Class::Structural(_) => Err(Error::internal(format!("{self} is not a pure op"))),
        }
    }

    /// Adds the decomposition of a composite whose `operands` have the types that it takes.
    ///
    /// Narrow floats are computed in float32 and rounded once.
    pub fn expand<'p>(&self, operands: &[Expr<'p>]) -> Result<Exprs<'p>> {
        let wide = operands.iter().map(|x| x.widen()).collect::<Result<Vec<_>>>()?;
        let results = self.expand_unwidened(&wide)?;
        results.into_iter().map(|result| result.cast(operands[0].dtype())).collect()
    }

    /// As [`expand`](Self::expand), but in the type of the operands, so that each part rounds.
    pub fn expand_unwidened<'p>(&self, operands: &[Expr<'p>]) -> Result<Exprs<'p>> {
        match self.class() {
            Class::Composite(op) => op.expand_all(operands),
            _ => Err(Error::internal(format!("{self} has no decomposition"))),
        }
    }

    /// Gives the gradients of a node's operands from those of its results.
    pub(crate) fn backward(&self, backward: &mut Backward) -> Result<()> {
        use Op::*;
        match self {
            Unary(op) => derivatives::unary_backward(*op, backward),
            Binary(op) => derivatives::binary_backward(*op, backward),
            Select(_) => self::Select::backward(backward),
            Cast(_) | RoundTo(_) | Checkpoint(_) => {
                backward.cotangent(0).and_then(|dy| backward.give(0, || Ok(dy)))
            }
            Reshape(_) => self::Reshape::backward(backward),
            Transpose(op) => op.backward(backward),
            Broadcast(op) => op.backward(backward),
            Slice(op) => op.backward(backward),
            UpdateSlice(op) => op.backward(backward),
            Concat(op) => op.backward(backward),
            Pad(op) => op.backward(backward),
            Gather(op) => op.backward(backward),
            Scatter(op) => op.backward(backward),
            DynamicSlice(_) => self::DynamicSlice::backward(backward),
            DynamicUpdate(_) => self::DynamicUpdate::backward(backward),
            Reduce(op) => op.backward(backward),
            CumSum(op) => op.backward(backward),
            TopK(op) => op.backward(backward),
            MatMul(_) | HalfProduct(_) => self::MatMul::backward(backward),
            Conv(op) => op.backward(backward),
            Pool(op) => op.backward(backward),
            Softmax(op) => op.backward(backward),
            LayerNorm(op) => op.backward(backward),
            Normalise(op) => op.backward(backward),
            Attention(op) => op.backward(backward),
            CrossEntropy(_) => self::CrossEntropy::backward(backward),
            ConvWeightGradient(_)
            | PoolGradient(_)
            | LayerNormGradient(_)
            | AttentionGradient(_) => backward.through_decomposition(self),
            Call(op) => op.backward(backward),
            Loop(op) => op.backward(backward),
            If(op) => op.backward(backward),
            Collective(op) => op.backward(backward),
            Pipeline(_) => Err(Error::internal("a pipeline is differentiated")),
            View(view) => view.copying().backward(backward),
            // These have no float operand, no float result, or no gradient by definition.
            Compare(_) | Iota(_) | RandomBits(_) | RandomMask(_) | StopGradient(_)
            | Constant(_) | Load(_) | Store(_) | Write(_) | RoundingKey(_) | Trap(_)
            | ReplicaIndex(_) | RemoteLoad(_) | RemoteStore(_) | CodeCopy(_) | BitCast(_)
            | Quantise(_) | ByteProduct(_) => Ok(()),
        }
    }
}

/// The types of a node with one result.
fn one(ty: Type) -> Result<Types> {
    Ok(SmallVec::from_buf([ty]))
}

/// The operands of an op that takes exactly `N`.
fn arity<'a, const N: usize>(operands: &[&'a Type]) -> Result<[&'a Type; N]> {
    let found = operands.len();
    operands.try_into().map_err(|_| Error::invalid(format!("expected {N} operands, found {found}")))
}

fn require_axis(ty: &Type, axis: usize) -> Result<()> {
    ensure!(axis < ty.rank(), "{ty} has no axis {axis}");
    Ok(())
}

fn require_float(ty: &Type) -> Result<()> {
    ensure!(ty.dtype.is_float(), "expected a floating-point tensor, found {ty}");
    Ok(())
}

fn require_same_dtype(a: &Type, b: &Type) -> Result<()> {
    ensure!(a.dtype == b.dtype, "the element types of {a} and {b} differ");
    Ok(())
}

fn require_type(found: &Type, expected: &Type, role: &str) -> Result<()> {
    ensure!(found == expected, "{role} should be {expected}, not {found}");
    Ok(())
}

/// The element counts before, along and after `axis`.
fn around_axis(shape: &[usize], axis: usize) -> (usize, usize, usize) {
    (shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product())
}
