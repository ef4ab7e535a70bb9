//! The attributes with which PopART places a node, and marks it for recomputation.
//!
//! Their names start with two underscores, so ONNX itself gives them no meaning.

use tremula_ir::{Error, Expr, Grouping, Result, Tags};

use crate::proto::NodeProto;
use crate::write::attribute;

/// The IPU that a node runs on.
pub const VIRTUAL_GRAPH: &str = "__ipu_number";
/// The pipeline stage of a node. It defaults to its virtual graph.
pub const PIPELINE_STAGE: &str = "__pipeline_stage";
/// Tremula's own mark for a node whose outputs are asked for their gradients in training.
///
/// They are then values of their own, even if the op only passes a tensor on.
pub const OWN_GRADIENT: &str = "__own_gradient";
const RECOMPUTATION: &str = "__recompute_output_in_backward_pass";

/// What the error of a run that an `Abort` node stopped names as the op at fault.
pub const ABORT: &str = "Abort Program";

/// The values of PopART's `RecomputeType` that ask for something.
const CHECKPOINT: i64 = 1;
const RECOMPUTE: i64 = 2;

/// How the origins of the nodes that come from `node` describe it.
pub fn place(node: &NodeProto) -> String {
    let name = std::iter::once(&node.name).chain(&node.output).find(|name| !name.is_empty());
    let own = format!("{} {:?}", node.op_type, name.map_or("", String::as_str));
    match module(node) {
        Some(module) => format!("{own} in {module:?}"),
        None => own,
    }
}

/// The PyTorch module that `node` comes from. The exporter notes it as the last entry but one of a
/// list such as `['', 'blocks', 'blocks.1.fc', 'linear_5']`.
fn module(node: &NodeProto) -> Option<&str> {
    let scopes = node.metadata_props.iter().find(|x| x.key == "pkg.torch.onnx.name_scopes")?;
    let module = scopes.value.strip_prefix("['")?.rsplit("', '").nth(1)?;
    (!module.is_empty()).then_some(module)
}

/// The integer attribute `name` of `node`, if it has one.
pub fn int(node: &NodeProto, name: &str) -> Option<i64> {
    node.attribute.iter().find(|attribute| attribute.name == name)?.i
}

/// The pipeline stage of `node`, if it has been given one or a virtual graph.
pub fn stage(node: &NodeProto) -> Option<i64> {
    int(node, PIPELINE_STAGE).or_else(|| int(node, VIRTUAL_GRAPH))
}

/// Puts `node` in a pipeline stage.
pub fn set_stage(node: &mut NodeProto, stage: usize) {
    set(node, PIPELINE_STAGE, stage as i64);
}

/// Makes the outputs of `node` kept when the forward pass is recomputed.
pub fn set_checkpoint(node: &mut NodeProto) {
    set(node, RECOMPUTATION, CHECKPOINT);
}

fn set(node: &mut NodeProto, name: &str, value: i64) {
    node.attribute.retain(|attribute| attribute.name != name);
    node.attribute.push(attribute::int(name, value));
}

pub(crate) fn tags(node: &NodeProto) -> Result<Tags> {
    let narrow = |stage: i64| {
        let invalid = format!("it has been assigned to an invalid virtual graph or stage, {stage}");
        u16::try_from(stage).map_err(|_| Error::invalid(invalid))
    };
    let recompute = int(node, RECOMPUTATION) == Some(RECOMPUTE);
    Ok(Tags { stage: stage(node).map(narrow).transpose()?, recompute, ..Tags::default() })
}

/// What training does with the outputs of a node.
#[derive(Clone, Copy)]
pub(crate) struct Marks {
    is_checkpoint: bool,
    has_own_gradient: bool,
}

impl Marks {
    pub fn of(node: &NodeProto) -> Self {
        let is_checkpoint = int(node, RECOMPUTATION) == Some(CHECKPOINT);
        Self { is_checkpoint, has_own_gradient: int(node, OWN_GRADIENT).is_some() }
    }

    pub fn apply(self, output: Expr<'_>) -> Result<Expr<'_>> {
        match self {
            Self { is_checkpoint: true, .. } => output.checkpoint(),
            Self { has_own_gradient: true, .. } if output.dtype().is_float() => output * 1,
            _ => Ok(output),
        }
    }
}

/// The tags of a node inside a subgraph or a function. The outer node's stage holds throughout.
pub(crate) fn nested(inner: Tags, outer: Tags) -> Tags {
    let recompute = inner.recompute || outer.recompute;
    Tags { stage: outer.stage.or(inner.stage), recompute, ..inner }
}

/// The groups that PopART's `CommGroup` of type `kind` and of `size` makes of `replicas`.
pub fn comm_group(kind: i64, size: i64, replicas: usize) -> Result<Grouping> {
    let size = usize::try_from(size).unwrap_or(0);
    let grouping = match kind {
        0 => Grouping::consecutive(replicas),
        1 => Grouping::consecutive(size),
        2 => Grouping { stride: replicas.checked_div(size).unwrap_or(0), size },
        3 => Grouping::consecutive(1),
        _ => return Err(Error::invalid(format!("there is no CommGroupType {kind}"))),
    };
    grouping.check(replicas).map(|()| grouping)
}
