//! From a file or a message to a [`Model`]: all the work that does not depend on shapes.

mod attributes;
mod census;
mod dtypes;
mod file;
mod refusals;
mod resolve;
mod source;
mod tensors;

use std::collections::HashSet;

use tremula_ir::{Error, Result};

pub use self::dtypes::{dtype_from_onnx, dtype_to_onnx};
use self::refusals::Refusals;
use self::resolve::Resolver;
pub(crate) use self::resolve::domain_name;
pub use self::source::Source;
use self::tensors::TensorReader;
use crate::proto::{
    Dimension, DimensionValue, Message, ModelProto, TypeProto, TypeValue, ValueInfoProto,
};
use crate::{Declaration, Dim, Model, Summary};

pub(crate) fn from_proto(proto: &ModelProto, threads: usize) -> Result<Model> {
    load(proto, TensorReader::new(None), threads)
}

fn load<'a>(proto: &'a ModelProto, reader: TensorReader<'a>, threads: usize) -> Result<Model> {
    let no_graph = || Error::invalid("not an ONNX model, or a truncated one: it has no graph");
    let graph = proto.graph.as_ref().ok_or_else(no_graph)?;
    if proto.opset_import.is_empty() {
        return Err(Error::invalid("the model imports no opset")
            .hint("opsets are stored last, so the file may be truncated"));
    }
    let mut resolver = Resolver::new(proto, reader);
    let initializers: Vec<String> = graph.initializer.iter().map(|x| x.name.clone()).collect();
    let initialized: HashSet<&String> = initializers.iter().collect();
    let mut declare = |role, info: &ValueInfoProto| Declaration {
        optional: role == "input" && initialized.contains(&info.name),
        ..declaration(info, role, &mut resolver.refusals)
    };
    let inputs = graph.input.iter().map(|info| declare("input", info)).collect();
    let outputs = graph.output.iter().map(|info| declare("output", info)).collect();
    let resolved = resolver.main_graph(graph);
    // What is unsupported may be why resolving failed, so it is reported first.
    resolver.refusals.into_result()?;
    let (main, names) = resolved?;
    let constants = tensors::read_all(resolver.constants, threads)?;
    let summary = Summary {
        producer: format!("{} {}", proto.producer_name, proto.producer_version).trim().to_owned(),
        ir_version: proto.ir_version,
        opsets: (proto.opset_import.iter())
            .map(|opset| (domain_name(&opset.domain).to_owned(), opset.version))
            .collect(),
        ..resolver.summary
    };
    Ok(Model { path: None, main, constants, names, initializers, inputs, outputs, summary })
}

/// The message of a sequence's type and of an optional value's.
#[derive(Clone, PartialEq, Message)]
struct Container {
    #[prost(message, optional, tag = "1")]
    elem_type: Option<TypeProto>,
}

fn declaration(info: &ValueInfoProto, role: &str, refusals: &mut Refusals) -> Declaration {
    let mut declared = Declaration { name: info.name.clone(), ..Declaration::default() };
    let place = || format!("{role} {:?}", info.name);
    let mut ty = info.r#type.clone();
    let refused = loop {
        let inner = match ty.and_then(|ty| ty.value) {
            None => return declared,
            Some(TypeValue::Tensor(tensor)) => {
                if tensor.elem_type != 0 {
                    declared.dtype = refusals.dtype(tensor.elem_type.into(), place);
                }
                declared.shape = tensor.shape.map(|shape| shape.dim.iter().map(dim).collect());
                return declared;
            }
            Some(TypeValue::Optional(inner)) if declared.is_tensor() => {
                declared.may_be_absent = true;
                inner
            }
            Some(TypeValue::Sequence(inner)) if !declared.is_sequence => {
                declared.is_sequence = true;
                inner
            }
            Some(TypeValue::Sequence(_) | TypeValue::Optional(_)) => break "a nested container",
            Some(TypeValue::Map(_)) => break "a map",
            Some(TypeValue::Opaque(_)) => break "an opaque value",
            Some(TypeValue::SparseTensor(_)) => break "a sparse tensor",
        };
        let Ok(container) = Container::decode(inner) else { break "a damaged type" };
        ty = container.elem_type;
    };
    refusals.add(format!("{refused} as an {role} of the model"), place);
    declared
}

fn dim(dimension: &Dimension) -> Dim {
    match &dimension.value {
        // Some exporters write -1 for a free size.
        Some(DimensionValue::Value(size)) => {
            usize::try_from(*size).map_or(Dim::Unknown, Dim::Fixed)
        }
        Some(DimensionValue::Param(name)) if !name.is_empty() => Dim::Symbolic(name.clone()),
        _ => Dim::Unknown,
    }
}
