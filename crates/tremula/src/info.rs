//! What a model declares of its inputs and outputs.

use std::fmt::{self, Display};

use tremula_base::DType;
use tremula_onnx::Declaration;

/// The name and the declared type of an input or an output.
///
/// It is displayed as `input_ids: int64[batch,sequence]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    declaration: Declaration,
    shape: Option<Vec<Dim>>,
}

/// The declared size of one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dim {
    /// Always this size.
    Fixed(usize),
    /// Any size, under a name such as `batch`.
    Symbolic(String),
    /// Any size.
    Unknown,
}

impl TensorInfo {
    pub(crate) fn new(declaration: &Declaration) -> Self {
        let convert = |dim: &tremula_onnx::Dim| match dim {
            tremula_onnx::Dim::Fixed(size) => Dim::Fixed(*size),
            tremula_onnx::Dim::Symbolic(name) => Dim::Symbolic(name.clone()),
            tremula_onnx::Dim::Unknown => Dim::Unknown,
        };
        let shape = declaration.shape.as_ref().map(|dims| dims.iter().map(convert).collect());
        Self { declaration: declaration.clone(), shape }
    }

    /// The name of the tensor.
    pub fn name(&self) -> &str {
        &self.declaration.name
    }

    /// The element type, if the model declares it.
    pub fn dtype(&self) -> Option<DType> {
        self.declaration.dtype
    }

    /// Whether it is a sequence of tensors, each of which has the element type and the shape.
    pub fn is_sequence(&self) -> bool {
        self.declaration.is_sequence
    }

    /// Whether it is of ONNX's optional type, and so may be empty.
    pub fn is_optional(&self) -> bool {
        self.declaration.may_be_absent
    }

    /// The size of each axis, if the model declares the rank.
    pub fn shape(&self) -> Option<&[Dim]> {
        self.shape.as_deref()
    }
}

impl Display for TensorInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.name(), self.declaration)
    }
}
