//! The walk over a computation, and what the importer of one instruction is given.

use rustc_hash::FxHashMap;
use tremula_ir::{Binary, Builder, Error, Expr, Origin, Result, Shape, Type, ensure};

use crate::module::Import;
use crate::proto::{self, Computation, Instruction, sizes};
use crate::{metadata, ops};

/// The result of an instruction.
#[derive(Clone)]
pub(crate) enum Value<'p> {
    Array(Expr<'p>),
    Tuple(Vec<Value<'p>>),
}

impl<'p> Value<'p> {
    pub(crate) fn tuple(parts: impl IntoIterator<Item = Expr<'p>>) -> Self {
        Self::Tuple(parts.into_iter().map(Self::Array).collect())
    }

    pub(crate) fn array(&self) -> Result<Expr<'p>> {
        match self {
            Self::Array(x) => Ok(*x),
            Self::Tuple(_) => Err(Error::invalid("expected an array, found a tuple")),
        }
    }

    /// The arrays, depth first.
    pub(crate) fn leaves(&self) -> Vec<Expr<'p>> {
        match self {
            Self::Array(x) => vec![*x],
            Self::Tuple(parts) => parts.iter().flat_map(Self::leaves).collect(),
        }
    }

    /// Whether it nests as `shape` says, which keeps tuples of tuples from multiplying.
    fn has_structure_of(&self, shape: &proto::Shape) -> bool {
        let Self::Tuple(parts) = self else { return !shape.is_tuple() };
        let mut pairs = parts.iter().zip(&shape.tuple_shapes);
        parts.len() == shape.tuple_shapes.len() && pairs.all(|(x, shape)| x.has_structure_of(shape))
    }

    /// The same structure around the next `leaves`, of which there must be enough.
    pub(crate) fn refilled(&self, leaves: &mut dyn Iterator<Item = Expr<'p>>) -> Self {
        match self {
            Self::Array(_) => Self::Array(leaves.next().expect("there is a leaf for each array")),
            Self::Tuple(parts) => Self::Tuple(parts.iter().map(|x| x.refilled(leaves)).collect()),
        }
    }
}

/// The graph that a computation is added to.
#[derive(Clone)]
pub(crate) struct Frame<'a, 'p> {
    pub(crate) import: &'a Import<'a>,
    pub(crate) builder: Builder<'p>,
    /// What random ops derive their keys from. Each run of the graph has another.
    pub(crate) key: Option<Expr<'p>>,
    /// That of the instruction at hand, or before there is one, of its caller.
    pub(crate) origin: Origin,
}

impl<'p> Frame<'_, 'p> {
    /// Adds a computation. An instruction that cannot be imported is noted, and gives zeros.
    pub(crate) fn run(&self, body: &Computation, arguments: &[Value<'p>]) -> Result<Value<'p>> {
        self.import.visit(body)?;
        let mut values: FxHashMap<i64, Value> = FxHashMap::default();
        let undefined = || Error::invalid("the HLO module reads an undefined value");
        for hlo in &body.instructions {
            let value = if hlo.opcode == "parameter" {
                arguments.get(hlo.parameter_number as usize).cloned().ok_or_else(undefined)?
            } else {
                let operands = hlo.operand_ids.iter().map(|id| values.get(id).cloned());
                let operands = operands.collect::<Option<_>>().ok_or_else(undefined)?;
                let origin = metadata::origin(&hlo.metadata, &self.origin);
                Node { frame: Self { origin, ..*self }, body, hlo, operands }.add()?
            };
            values.insert(hlo.id, value);
        }
        self.builder.owner().set_origin(self.origin.clone());
        values.remove(&body.root_id).ok_or_else(undefined)
    }

    /// A key that no other op has. Philox needs keys to differ, not to look random.
    pub(crate) fn draw_key(&self) -> Result<Expr<'p>> {
        let key = self.key.ok_or_else(|| Error::internal("a random op has no key"))?;
        let draw = self.import.draws.get() + 1;
        self.import.draws.set(draw);
        key.binary(Binary::Xor, self.builder.vector(&[0, draw])?)
    }
}

/// One instruction with its operands.
pub(crate) struct Node<'a, 'p> {
    pub(crate) frame: Frame<'a, 'p>,
    /// The computation that holds it.
    pub(crate) body: &'a Computation,
    pub(crate) hlo: &'a Instruction,
    pub(crate) operands: Vec<Value<'p>>,
}

impl<'a, 'p> Node<'a, 'p> {
    fn add(&self) -> Result<Value<'p>> {
        let Frame { import, builder, origin, .. } = &self.frame;
        builder.owner().set_origin(origin.clone());
        ops::import(self).and_then(|value| self.checked(value)).or_else(|error| {
            import.may_go_on()?;
            import.problems.borrow_mut().push((origin.clone(), error.message().to_owned()));
            self.hlo.shape.placeholder(*builder)
        })
    }

    fn checked(&self, value: Value<'p>) -> Result<Value<'p>> {
        if let Value::Array(x) = value {
            let (found, expected) = (x.ty(), self.ty()?);
            ensure!(found == expected, "{} gives {found}, not {expected}", self.hlo.opcode);
        }
        let is_as_stated = value.has_structure_of(&self.hlo.shape);
        ensure!(is_as_stated, "{} does not give the tuple that it states", self.hlo.opcode);
        Ok(value)
    }

    pub(crate) fn builder(&self) -> Builder<'p> {
        self.frame.builder
    }

    /// The type of the result, if that is an array.
    pub(crate) fn ty(&self) -> Result<Type> {
        self.hlo.shape.ty()
    }

    pub(crate) fn dimensions(&self) -> Shape {
        sizes(&self.hlo.dimensions)
    }

    /// The operands, if they are all arrays.
    pub(crate) fn all(&self) -> Result<Vec<Expr<'p>>> {
        self.operands.iter().map(Value::array).collect()
    }

    /// The operands, if they are `N` arrays.
    pub(crate) fn arrays<const N: usize>(&self) -> Result<[Expr<'p>; N]> {
        let (opcode, count) = (&self.hlo.opcode, self.operands.len());
        let other =
            |_| Error::unsupported(format!("{opcode} of {count} operands is not supported"));
        self.all()?.try_into().map_err(other)
    }

    pub(crate) fn callee(&self, index: usize) -> Result<&'a Computation> {
        let id = self.hlo.called_computation_ids.get(index);
        self.frame.import.module.computation(id.copied().unwrap_or(-1))
    }

    /// The instruction that gave operand `index`.
    pub(crate) fn source(&self, index: usize) -> Option<&'a Instruction> {
        self.body.instruction(*self.hlo.operand_ids.get(index)?)
    }
}
