//! What a model declares of its inputs and outputs, and checking a caller's inputs against that.

use std::collections::{HashMap, HashSet};
use std::fmt::{self, Display};

use tremula_ir::{DType, Error, Result, TensorRef, Type};

use crate::Model;
use crate::staged::Datum;

/// An input or an output. It is displayed as its type, such as `int64[batch,sequence]`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Declaration {
    /// The name of the tensor.
    pub name: String,
    /// The element type, if it is declared.
    pub dtype: Option<DType>,
    /// The shape, if even the rank is declared.
    pub shape: Option<Vec<Dim>>,
    /// Whether this is an input with an initializer, which serves unless it is given.
    pub optional: bool,
    /// Whether this is a sequence of tensors, each of the type above.
    pub is_sequence: bool,
    /// Whether this is of ONNX's optional type, which may be empty.
    pub may_be_absent: bool,
}

/// The declared size of one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dim {
    /// Always this size.
    Fixed(usize),
    /// Any size, under a name such as `batch`.
    Symbolic(String),
    /// Any size.
    Unknown,
}

/// An input that a caller supplies.
#[derive(Clone, Copy)]
pub struct Given<'a> {
    /// The name of the input.
    pub name: &'a str,
    /// Its element type and shape.
    pub ty: &'a Type,
    /// Its elements as little-endian bytes, which are read only if they decide a shape.
    pub bytes: Option<&'a [u8]>,
}

impl<'a> Given<'a> {
    /// An input whose elements are at hand.
    pub fn tensor(name: &'a str, tensor: &'a TensorRef<'_>) -> Self {
        Self { name, ty: tensor.ty(), bytes: Some(tensor.as_bytes()) }
    }

    /// An input of which only the type is known.
    pub fn of_type(name: &'a str, ty: &'a Type) -> Self {
        Self { name, ty, bytes: None }
    }
}

impl Declaration {
    /// Whether it is always one tensor.
    pub fn is_tensor(&self) -> bool {
        !self.is_sequence && !self.may_be_absent
    }

    fn mismatch(&self, given: &str) -> Error {
        Error::input(format!("input {:?} should be {self}, not {given}", self.name))
    }

    fn check_tensor(&self, given: &Type) -> Result<()> {
        if self.is_sequence { Err(self.mismatch("a tensor")) } else { self.check(given) }
    }

    fn check_datum(&self, given: &Datum) -> Result<()> {
        match given {
            Datum::Tensor(tensor) => self.check_tensor(tensor.ty()),
            Datum::Sequence(_) if !self.is_sequence => Err(self.mismatch("a sequence")),
            Datum::Sequence(items) => items.iter().try_for_each(|item| self.check(item.ty())),
            Datum::Absent if self.may_be_absent => Ok(()),
            Datum::Absent => Err(self.mismatch("empty")),
        }
    }

    /// The type, if all of it is declared and no size is free.
    pub fn fixed_type(&self) -> Option<Type> {
        let fixed = |dim: &Dim| if let Dim::Fixed(size) = *dim { Some(size) } else { None };
        let shape = self.shape.as_ref()?.iter().map(fixed).collect::<Option<_>>()?;
        Some(Type { dtype: self.dtype?, shape })
    }

    fn check(&self, given: &Type) -> Result<()> {
        let mismatch = |detail: String| self.mismatch(&format!("{given}: {detail}"));
        if let Some(dtype) = self.dtype.filter(|&dtype| dtype != given.dtype) {
            return Err(mismatch("the element types differ".to_owned())
                .hint(format!("convert it to {dtype}, as NumPy's astype(\"{dtype}\") does")));
        }
        let Some(dims) = &self.shape else { return Ok(()) };
        if dims.len() != given.rank() {
            return Err(mismatch(format!("its rank is {}, not {}", given.rank(), dims.len()))
                .hint_if(dims.len() == given.rank() + 1, "it may lack a leading batch axis"));
        }
        for (axis, (dim, size)) in dims.iter().zip(&given.shape).enumerate() {
            if matches!(dim, Dim::Fixed(fixed) if fixed != size) {
                return Err(mismatch(format!("axis {axis} has size {size}, not {dim}")));
            }
        }
        Ok(())
    }
}

impl Model {
    /// Checks that `given` has every input that is not optional, no others, and the declared types.
    ///
    /// Axes with the same symbolic size may differ: exporters often reuse a name by mistake.
    pub fn check_inputs(&self, given: &[Given<'_>]) -> Result<()> {
        let check = || {
            let declared = self.declarations_for(given.iter().map(|given| given.name))?;
            declared.iter().zip(given).try_for_each(|(x, given)| x.check_tensor(given.ty))
        };
        check().map_err(|error| self.locate(error))
    }

    /// As [`check_inputs`](Self::check_inputs), for values of any kind.
    pub(crate) fn check_data(&self, given: &[(&str, Datum)]) -> Result<()> {
        let declared = self.declarations_for(given.iter().map(|given| given.0))?;
        declared.iter().zip(given).try_for_each(|(x, (_, datum))| x.check_datum(datum))
    }

    /// The declaration of each of `names`, which must be all that a run needs.
    fn declarations_for<'n>(
        &self,
        names: impl Iterator<Item = &'n str> + Clone,
    ) -> Result<Vec<&Declaration>> {
        let by_name: HashMap<_, _> = self.inputs.iter().map(|x| (x.name.as_str(), x)).collect();
        let find = |name: &str| {
            by_name.get(name).copied().ok_or_else(|| {
                let required = self.inputs.iter().filter(|input| !input.optional);
                Error::input(format!("the model has no input called {name:?}"))
                    .hint(format!("it takes {}", list(required)))
            })
        };
        let declared = names.clone().map(find).collect::<Result<_>>()?;
        self.check_complete(names).map(|()| declared)
    }

    fn check_complete<'n>(&self, mut given: impl Iterator<Item = &'n str>) -> Result<()> {
        let mut names = HashSet::new();
        if let Some(repeated) = given.find(|&name| !names.insert(name)) {
            return Err(Error::input(format!("input {repeated:?} is given twice")));
        }
        let is_missing =
            |x: &&Declaration| !x.optional && !x.may_be_absent && !names.contains(x.name.as_str());
        let missing = self.inputs.iter().filter(is_missing);
        match missing.clone().count() {
            0 => Ok(()),
            1 => Err(Error::input(format!("missing input {}", list(missing)))),
            _ => Err(Error::input(format!("missing inputs {}", list(missing)))),
        }
    }

    /// Describes a symbolic size to which `given` gives two values, if there is one.
    pub(crate) fn symbol_conflict(&self, given: &[Given<'_>]) -> Option<String> {
        let mut bound = HashMap::new();
        for (declared, &Given { name, ty, .. }) in
            self.declarations_for(given.iter().map(|given| given.name)).ok()?.iter().zip(given)
        {
            for (dim, &size) in declared.shape.iter().flatten().zip(&ty.shape) {
                let Dim::Symbolic(symbol) = dim else { continue };
                let (first_size, first_name) = *bound.entry(symbol).or_insert((size, name));
                if first_size != size {
                    return Some(format!(
                        "the size {symbol:?} is {first_size} in input {first_name:?} but {size} in \
                         input {name:?}"
                    ));
                }
            }
        }
        None
    }
}

fn list<'a>(inputs: impl Iterator<Item = &'a Declaration>) -> String {
    let entries: Vec<_> = inputs.map(|input| format!("{:?} ({input})", input.name)).collect();
    if entries.is_empty() { "no inputs".to_owned() } else { entries.join(", ") }
}

impl Display for Declaration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let dims = |dims: &[Dim]| dims.iter().map(Dim::to_string).collect::<Vec<_>>().join(",");
        let shape = self.shape.as_deref().map_or_else(|| "...".to_owned(), dims);
        let optional = if self.may_be_absent { "optional " } else { "" };
        let sequence = if self.is_sequence { "sequence of " } else { "" };
        write!(f, "{optional}{sequence}{}[{shape}]", self.dtype.map_or("?", DType::name))
    }
}

impl Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => write!(f, "{size}"),
            Self::Symbolic(symbol) => f.write_str(symbol),
            Self::Unknown => f.write_str("?"),
        }
    }
}
