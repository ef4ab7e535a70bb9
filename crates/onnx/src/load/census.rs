//! Counting a model's messages before they are decoded.
//!
//! Two bytes of a file can stand for a message of hundreds, so its size says little.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use tremula_ir::{Error, Result, memory};

use crate::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto};

/// The most nodes in all the graphs and functions of a file.
const MAX_NODES: usize = 1 << 21;

/// The decoder refuses messages that nest deeper.
const MAX_DEPTH: usize = 100;

/// About the size of a string or of a small message.
const OTHER_SIZE: usize = 64;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
}

impl Kind {
    /// The kind and the decoded size of a field, if it is one of the large messages.
    fn field(self, tag: u32) -> Option<(Self, usize)> {
        use Kind::*;
        Some(match (self, tag) {
            (Model, 25) => (Function, size_of::<FunctionProto>()),
            (Model, 7) | (Attribute, 6 | 11) => (Graph, size_of::<GraphProto>()),
            (Graph, 1) | (Function, 7) => (Node, size_of::<NodeProto>()),
            (Node, 5) | (Function, 11) => (Attribute, size_of::<AttributeProto>()),
            (Graph, 5 | 15) | (Attribute, 5 | 10) => (Tensor, size_of::<TensorProto>()),
            _ => return None,
        })
    }
}

#[derive(Default)]
struct Census {
    nodes: usize,
    bytes: usize,
}

impl Census {
    /// Stops at damage, which is the decoder's to report.
    fn count(&mut self, mut message: &[u8], kind: Kind, depth: usize) -> Option<()> {
        while !message.is_empty() && depth < MAX_DEPTH {
            let (tag, wire_type) = decode_key(&mut message).ok()?;
            if wire_type != WireType::LengthDelimited {
                skip_field(wire_type, tag, &mut message, DecodeContext::default()).ok()?;
                continue;
            }
            let length = decode_varint(&mut message).ok()?;
            let (contents, field) = (message.split_off(..length as usize)?, kind.field(tag));
            self.bytes += field.map_or(OTHER_SIZE, |(_, size)| size);
            if let Some((kind, _)) = field {
                self.nodes += usize::from(kind == Kind::Node);
                self.count(contents, kind, depth + 1);
            }
        }
        Some(())
    }
}

pub(super) fn require_decodable(model: &[u8]) -> Result<()> {
    let mut census = Census::default();
    census.count(model, Kind::Model, 0);
    let Census { nodes, bytes } = census;
    if nodes > MAX_NODES {
        return Err(Error::unsupported(format!(
            "the model has {nodes} nodes; the limit is {MAX_NODES}"
        )));
    }
    memory::require_room(bytes, "the model's graph")
}
