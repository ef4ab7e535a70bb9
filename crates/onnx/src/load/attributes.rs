//! Reading a node's attributes, and refusing those that its importer would not act on.

use tremula_ir::{Element, Error, Origin, Result, Tensor};

use super::resolve::{Context, Resolver, Scope, describe};
use super::tensors::Stored;
use crate::body::Attribute;
use crate::ops::Accepted;
use crate::proto::{AttributeProto, AttributeType, NodeProto};
use crate::{Domain, Operator};

/// Before opset 6, element types went by these names. They are in the order of their numbers.
const EARLY_TYPES: &str =
    "UNDEFINED FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 STRING BOOL FLOAT16 DOUBLE UINT32 UINT64";

impl<'a> Context<'a> {
    /// The attributes of `node` by name, with references to those of a function followed.
    ///
    /// Names that start with two underscores are notes by tools, which ONNX gives no meaning.
    pub fn attributes_of(
        &self,
        node: &'a NodeProto,
    ) -> impl Iterator<Item = (&'a str, &'a AttributeProto)> {
        let meaningful =
            node.attribute.iter().filter(|attribute| !attribute.name.starts_with("__"));
        meaningful.filter_map(|attribute| {
            let value = match attribute.ref_attr_name.as_str() {
                "" => attribute,
                argument => self.arguments.iter().find(|(name, _)| *name == argument)?.1,
            };
            Some((attribute.name.as_str(), value))
        })
    }
}

impl<'a> Resolver<'a> {
    pub fn attributes(
        &mut self,
        node: &'a NodeProto,
        (operator, opset): (&'static Operator, i64),
        origin: &Origin,
        scope: &Scope<'_, 'a>,
    ) -> Result<Vec<(&'static str, Attribute)>> {
        let (op, place) = (operator.name(), || describe(origin));
        let mut attributes = Vec::new();
        let is_early = operator.domain() == Domain::Onnx && opset < 6;
        for (name, proto) in scope.context.attributes_of(node) {
            // A hint that the op may overwrite its inputs.
            if is_early && name == "consumed_inputs" {
                continue;
            }
            let Some((name, accepted)) = operator.attribute(name) else {
                self.refusals.add(format!("attribute {name} of {op}"), place);
                continue;
            };
            let Some(mut value) = self.attribute(proto, origin, scope)? else { continue };
            if let (Accepted::ElementType, Attribute::Text(name), true) =
                (accepted, &value, is_early)
            {
                let code =
                    EARLY_TYPES.split(' ').position(|known| known.eq_ignore_ascii_case(name));
                value = code.map_or(value, |code| Attribute::Int(code as i64));
            }
            match (accepted, &value) {
                (Accepted::ElementType, &Attribute::Int(code)) if code != 0 => {
                    self.refusals.dtype(code, place);
                }
                (Accepted::OneOf(choices), value) => {
                    let is_choice = |word: &String| choices.split('|').any(|choice| choice == word);
                    for word in words(value).iter().filter(|word| !is_choice(word)) {
                        self.refusals.add(format!("{op} with {name}={word}"), place);
                    }
                }
                _ => {}
            }
            attributes.push((name, value));
        }
        Ok(attributes)
    }

    /// The value of an attribute, unless it is a tensor whose element type is refused.
    fn attribute(
        &mut self,
        proto: &'a AttributeProto,
        origin: &Origin,
        scope: &Scope<'_, 'a>,
    ) -> Result<Option<Attribute>> {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Ok(Some(match (proto.r#type(), &proto.t, &proto.g) {
            (AttributeType::Int, ..) => Attribute::Int(proto.i()),
            (AttributeType::Float, ..) => Attribute::Float(proto.f()),
            (AttributeType::String, ..) => Attribute::Text(text(proto.s())),
            (AttributeType::Ints, ..) => Attribute::Ints(proto.ints.clone()),
            (AttributeType::Floats, ..) => Attribute::Floats(proto.floats.clone()),
            (AttributeType::Strings, ..) => {
                Attribute::Texts(proto.strings.iter().map(|bytes| text(bytes)).collect())
            }
            (AttributeType::Graph, _, Some(graph)) => {
                Attribute::Graph(self.subgraph(graph, scope)?)
            }
            (AttributeType::Tensor, Some(tensor), _) => match self.tensor(tensor, origin)? {
                Some(stored) => Attribute::Tensor(stored.read()?),
                None => return Ok(None),
            },
            // Only Optional has one, for the type of what it does not hold.
            (AttributeType::TypeProto, ..) => return Ok(None),
            (kind, ..) => {
                let name = &proto.name;
                return Err(Error::invalid(format!(
                    "attribute {name:?} has no usable {kind:?} value"
                )));
            }
        }))
    }

    /// The value of a `Constant` node, unless it is refused.
    pub fn constant(
        &mut self,
        node: &'a NodeProto,
        origin: &Origin,
        scope: &Scope<'_, 'a>,
    ) -> Result<Option<Stored<'a>>> {
        fn ready<T: Element>(shape: &[usize], elements: &[T]) -> Result<Option<Stored<'static>>> {
            Ok(Some(Stored::Ready(Tensor::new(shape, elements)?.into())))
        }
        let attributes: Vec<_> = scope.context.attributes_of(node).collect();
        let [(name, value)] = attributes[..] else {
            return Err(Error::invalid("a constant needs exactly one value"));
        };
        match (name, &value.t) {
            ("value", Some(tensor)) => self.tensor(tensor, origin),
            ("value_int", _) => ready(&[], &[value.i()]),
            ("value_float", _) => ready(&[], &[value.f()]),
            ("value_ints", _) => ready(&[value.ints.len()], &value.ints),
            ("value_floats", _) => ready(&[value.floats.len()], &value.floats),
            _ => {
                self.refusals.add(format!("attribute {name} of Constant"), || describe(origin));
                Ok(None)
            }
        }
    }
}

/// An attribute's value as the operator table writes choices.
fn words(value: &Attribute) -> Vec<String> {
    match value {
        Attribute::Int(number) => vec![number.to_string()],
        Attribute::Text(text) => vec![text.clone()],
        Attribute::Texts(texts) => texts.clone(),
        _ => Vec::new(),
    }
}
