//! Constructors for the messages of a graph.

use tremula_ir::{DType, Tensor};

use crate::packing::{is_packed, pack};
use crate::proto::{
    AttributeProto, Bytes, Dimension, DimensionValue, NodeProto, TensorProto, TensorShapeProto,
    TensorTypeProto, TypeProto, TypeValue, ValueInfoProto,
};
use crate::{Dim, dtype_to_onnx};

/// A node of the default domain.
pub fn node(
    op: &str,
    inputs: &[&str],
    outputs: &[&str],
    attribute: Vec<AttributeProto>,
) -> NodeProto {
    let owned = |names: &[&str]| names.iter().map(|&name| name.to_owned()).collect();
    let (input, output) = (owned(inputs), owned(outputs));
    NodeProto { op_type: op.to_owned(), input, output, attribute, ..NodeProto::default() }
}

/// Attributes of each kind.
pub mod attribute {
    use crate::proto::{AttributeProto, AttributeType};

    fn empty(name: &str, kind: AttributeType) -> AttributeProto {
        AttributeProto { name: name.to_owned(), r#type: kind.into(), ..AttributeProto::default() }
    }

    /// An integer.
    pub fn int(name: &str, value: i64) -> AttributeProto {
        AttributeProto { i: Some(value), ..empty(name, AttributeType::Int) }
    }

    /// A list of integers.
    pub fn ints(name: &str, values: &[i64]) -> AttributeProto {
        AttributeProto { ints: values.to_vec(), ..empty(name, AttributeType::Ints) }
    }

    /// A float.
    pub fn float(name: &str, value: f32) -> AttributeProto {
        AttributeProto { f: Some(value), ..empty(name, AttributeType::Float) }
    }

    /// A string.
    pub fn text(name: &str, value: &str) -> AttributeProto {
        AttributeProto { s: Some(value.into()), ..empty(name, AttributeType::String) }
    }
}

/// The declaration of an input or an output.
pub fn declare(name: &str, dtype: DType, shape: &[Dim]) -> ValueInfoProto {
    let dimension = |dim: &Dim| {
        let value = match dim {
            Dim::Fixed(size) => Some(DimensionValue::Value(*size as i64)),
            Dim::Symbolic(symbol) => Some(DimensionValue::Param(symbol.clone())),
            Dim::Unknown => None,
        };
        Dimension { value, ..Dimension::default() }
    };
    let shape = Some(TensorShapeProto { dim: shape.iter().map(dimension).collect() });
    let value = Some(TypeValue::Tensor(TensorTypeProto { elem_type: dtype_to_onnx(dtype), shape }));
    let r#type = Some(TypeProto { value, ..TypeProto::default() });
    ValueInfoProto { name: name.to_owned(), r#type, ..ValueInfoProto::default() }
}

/// An initializer that shares the elements of `tensor`.
pub fn tensor_message(name: &str, tensor: Tensor) -> TensorProto {
    struct Elements(Tensor);
    impl AsRef<[u8]> for Elements {
        fn as_ref(&self) -> &[u8] {
            self.0.as_bytes()
        }
    }
    TensorProto {
        name: name.to_owned(),
        dims: tensor.shape().iter().map(|&size| size as i64).collect(),
        data_type: dtype_to_onnx(tensor.dtype()),
        raw_data: Some(match is_packed(tensor.ty()) {
            true => pack(&tensor).into(),
            false => Bytes::from_owner(Elements(tensor)),
        }),
        ..TensorProto::default()
    }
}
