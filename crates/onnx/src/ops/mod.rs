//! The table of supported ops. Each file holds one family: its rows and its importer functions.

mod activation;
mod attention;
mod bits;
mod cast;
mod control;
mod conv;
mod cumulative;
mod determinant;
mod dynamic;
mod elementwise;
mod fourier;
mod generate;
mod gguf;
mod graphcore;
mod grid;
mod indexing;
mod integer;
mod linear_attention;
mod looping;
mod loops;
mod loss;
mod matmul;
mod microsoft;
mod ngrams;
mod norm;
mod optimizers;
mod patches;
mod pool;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod resize;
mod roi;
mod roots;
mod sequence;
mod shape;
mod signal;
mod slice;
mod training;
mod util;
mod window;

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};
use tremula_ir::{Expr, Result};

pub(crate) use self::dynamic::OPERATORS as DATA_DEPENDENT;
pub(crate) use self::shape::IDENTITY;
pub(crate) use self::training::STATISTICS;
use crate::frame::Value;
use crate::node::Node;

const FAMILIES: &[&[Operator]] = &[
    activation::OPERATORS,
    attention::OPERATORS,
    bits::OPERATORS,
    cast::OPERATORS,
    control::OPERATORS,
    conv::OPERATORS,
    cumulative::OPERATORS,
    determinant::OPERATORS,
    dynamic::OPERATORS,
    elementwise::OPERATORS,
    generate::OPERATORS,
    gguf::OPERATORS,
    graphcore::OPERATORS,
    graphcore::ctc::OPERATORS,
    graphcore::elementwise::OPERATORS,
    graphcore::layers::OPERATORS,
    graphcore::movement::OPERATORS,
    grid::OPERATORS,
    indexing::OPERATORS,
    integer::OPERATORS,
    linear_attention::OPERATORS,
    loops::OPERATORS,
    loss::OPERATORS,
    matmul::OPERATORS,
    microsoft::attention::OPERATORS,
    microsoft::blocks::OPERATORS,
    microsoft::decoder::OPERATORS,
    microsoft::experts::OPERATORS,
    microsoft::layers::OPERATORS,
    microsoft::quantized::OPERATORS,
    ngrams::OPERATORS,
    norm::OPERATORS,
    optimizers::OPERATORS,
    patches::OPERATORS,
    pool::OPERATORS,
    quantize::OPERATORS,
    random::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    resize::OPERATORS,
    roi::OPERATORS,
    sequence::OPERATORS,
    shape::OPERATORS,
    signal::OPERATORS,
    slice::OPERATORS,
    training::OPERATORS,
];

/// Every op that can be imported.
pub fn operators() -> impl Iterator<Item = &'static Operator> {
    FAMILIES.iter().copied().flatten()
}

/// The op `name` of `domain`, if it can be imported.
pub fn find(domain: &str, name: &str) -> Option<&'static Operator> {
    static BY_NAME: LazyLock<FxHashMap<[&str; 2], &Operator>> =
        LazyLock::new(|| operators().map(|op| ([op.domain.name(), op.name], op)).collect());
    BY_NAME.get(&[crate::load::domain_name(domain), name]).copied()
}

/// A family of ops that is versioned as a whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Domain {
    /// The ONNX standard.
    Onnx,
    /// PopART's own ops.
    Graphcore,
    /// ONNX Runtime's own ops.
    Microsoft,
    /// Ops that may join the standard.
    Preview,
    /// The standard's optimizers.
    Training,
}

impl Domain {
    /// The name that models use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Onnx => "ai.onnx",
            Self::Graphcore => "ai.graphcore",
            Self::Microsoft => "com.microsoft",
            Self::Preview => "ai.onnx.preview",
            Self::Training => "ai.onnx.preview.training",
        }
    }

    /// The versions that are supported. A later one may change what any op means.
    pub const fn opsets(self) -> RangeInclusive<i64> {
        match self {
            Self::Onnx => 1..=29,
            Self::Graphcore | Self::Microsoft | Self::Preview | Self::Training => 1..=1,
        }
    }
}

/// The outputs of a node, as far as it names them or further.
type Outputs = SmallVec<[Value; 1]>;

#[derive(Clone, Copy)]
enum Importer {
    /// Gives one tensor.
    Single(fn(Node<'_>) -> Result<Expr<'_>>),
    /// Gives any number of values of any kind.
    General(fn(Node<'_>) -> Result<Outputs>),
}

/// The values that an attribute may have.
#[derive(Clone, Copy)]
pub(crate) enum Accepted {
    Any,
    ElementType,
    /// Words or numbers, separated by `|`.
    OneOf(&'static str),
}

/// For ops that take any number of inputs.
const VARIADIC: usize = usize::MAX;

/// An op that can be imported.
pub struct Operator {
    domain: Domain,
    name: &'static str,
    first_opset: i64,
    max_inputs: usize,
    attributes: &'static str,
    widened: bool,
    importer: Importer,
}

/// A row for an op that exists from `first_opset` on, and whose output is one tensor.
const fn op(
    name: &'static str,
    first_opset: i64,
    max_inputs: usize,
    import: fn(Node<'_>) -> Result<Expr<'_>>,
) -> Operator {
    Operator::new(name, first_opset, max_inputs, Importer::Single(import))
}

/// A row for an op that has several outputs, or one that may not be a tensor of the graph.
const fn general(
    name: &'static str,
    first_opset: i64,
    max_inputs: usize,
    import: fn(Node<'_>) -> Result<Outputs>,
) -> Operator {
    Operator::new(name, first_opset, max_inputs, Importer::General(import))
}

fn outputs<T: Into<Value>>(values: impl IntoIterator<Item = T>) -> Result<Outputs> {
    Ok(values.into_iter().map(Into::into).collect())
}

impl Operator {
    const fn new(
        name: &'static str,
        first_opset: i64,
        max_inputs: usize,
        importer: Importer,
    ) -> Self {
        let domain = Domain::Onnx;
        Self { domain, name, first_opset, max_inputs, attributes: "", widened: false, importer }
    }

    /// Lists the attributes that the importer acts on, separated by spaces. Others are refused.
    ///
    /// `name=a|b` takes only those values, and `name:type` only a supported element type.
    const fn with(self, attributes: &'static str) -> Self {
        Self { attributes, ..self }
    }

    /// Has the importer see narrow floats as float32, and rounds its one result to the type of the
    /// first input.
    pub(crate) const fn widened(self) -> Self {
        Self { widened: true, ..self }
    }

    const fn in_domain(self, domain: Domain) -> Self {
        Self { domain, ..self }
    }

    /// The domain that it belongs to.
    pub fn domain(&self) -> Domain {
        self.domain
    }

    /// The `op_type` of its nodes.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The versions of its domain in which it can be used.
    pub fn opsets(&self) -> RangeInclusive<i64> {
        self.first_opset..=*self.domain.opsets().end()
    }

    pub(crate) fn max_inputs(&self) -> usize {
        self.max_inputs
    }

    pub(crate) fn is_widened(&self) -> bool {
        self.widened
    }

    /// The table's own copy of the attribute's name and what it accepts, if it is listed.
    pub(crate) fn attribute(&self, name: &str) -> Option<(&'static str, Accepted)> {
        let parse = |entry: &'static str| match (entry.split_once('='), entry.strip_suffix(":type"))
        {
            (Some((name, choices)), _) => (name, Accepted::OneOf(choices)),
            (None, Some(name)) => (name, Accepted::ElementType),
            (None, None) => (entry, Accepted::Any),
        };
        self.attributes.split_ascii_whitespace().map(parse).find(|&(listed, _)| listed == name)
    }

    pub(crate) fn import(&self, node: Node<'_>) -> Result<Outputs> {
        match self.importer {
            Importer::General(import) => import(node),
            Importer::Single(import) if self.widened => {
                Ok(smallvec![import(node)?.cast(node.input_type(0)?.dtype)?.into()])
            }
            Importer::Single(import) => Ok(smallvec![import(node)?.into()]),
        }
    }
}

/// Pieces of graph that know nothing of ONNX, for importers of other op sets.
pub mod pieces {
    pub use super::activation::{hard_sigmoid, softplus};
    pub use super::elementwise::floored_remainder;
    pub use super::graphcore::ctc::{Emissions, ctc_beam_search, ctc_losses};
    pub use super::indexing::{checked, element_positions, gather_elements};
    pub use super::loss::total;
    pub use super::norm::grouped;
    pub use super::pool::positions_of_maxima;
    pub use super::roots::{flat_at_zero, root_of_squares};
    pub use super::slice::{clamped_span, pad_from_within};
    pub use super::util::{
        aligned_at, dims, iota_along, merged, pad_axis, per_channel, plus, repeated,
        require_unrollable, resolve_axes, scaled, select, stack, to_shape, to_size, unsqueezed,
    };
    pub use super::window::extent;
    pub use crate::node::resolve_axis;
}
