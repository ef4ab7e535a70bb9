//! What a `popart` session reads from a model's messages, and edits there, before it loads them.

use std::collections::{HashMap, HashSet};

use tremula_ir::{Error, Grouping, Result, ensure};
use tremula_onnx::notes::{self, OWN_GRADIENT};
use tremula_onnx::proto::{ModelProto, NodeProto};

use super::attributes::NodeAttributes;
use super::inlining::inline_calls_with_effects;
use super::ipu_hints::IpuHints;
use super::source::for_each_graph;
use super::{Attribute, Flow, reserved};

/// Followed by a weight's id, the key of its groups: a `CommGroupType`, a size and a stride.
const GROUPS: &str = "popart/groups/";

/// A `PrintTensor` node of the main graph.
#[derive(Clone)]
pub struct Print {
    /// The id of its input.
    pub input: String,
    /// The id of the tensor that is printed: its output, or the gradient of that.
    pub anchor: String,
    /// How to print.
    pub attributes: NodeAttributes,
}

#[derive(Default)]
pub(super) struct Survey {
    pub metadata: HashMap<String, String>,
    pub prints: Vec<Print>,
    /// The variables that `CopyVarUpdate` overwrites, each with its next value.
    pub copies: Vec<(String, String)>,
    /// Likewise the running statistics of batch normalisations.
    pub statistics: Vec<(String, String)>,
    /// The weights that hold one value for each group of replicas.
    pub groups: HashMap<String, Grouping>,
    pub ipu_hints: IpuHints,
}

impl Survey {
    pub fn new(model: &mut ModelProto, flow: &Flow) -> Result<Self> {
        let entries = model.metadata_props.iter().map(|x| (x.key.clone(), x.value.clone()));
        let mut survey = Self { metadata: entries.collect(), ..Self::default() };
        for (key, value) in &survey.metadata {
            let Some(id) = key.strip_prefix(GROUPS) else { continue };
            let groups = grouping(value, flow.replicas());
            survey.groups.insert(id.to_owned(), groups.map_err(|x| x.within(format!("'{id}'")))?);
        }
        let Some(graph) = &mut model.graph else { return Ok(survey) };
        inline_calls_with_effects(graph)?;
        let anchors = flow.anchors.iter().filter_map(|(id, _)| id.strip_prefix(reserved::GRADIENT));
        let anchors: HashSet<_> = anchors.collect();
        for node in &mut graph.node {
            survey.note(node);
            if node.op_type == "PrintTensor" || node.output.iter().any(|id| anchors.contains(&**id))
            {
                node.attribute.push(Attribute::Int(1).to_proto(OWN_GRADIENT));
            }
        }
        let mut is_nested = false;
        for_each_graph(graph, &mut |graph| {
            let is_nested = std::mem::replace(&mut is_nested, true);
            graph
                .node
                .iter()
                .for_each(|node| survey.ipu_hints.note(node, flow.placement.is_manual));
            graph.node.iter_mut().try_for_each(|node| adapt(node, flow, is_nested))
        })?;
        Ok(survey)
    }

    fn note(&mut self, node: &NodeProto) {
        let pairs = |inputs, outputs| {
            let pairs = node.input.iter().skip(inputs).zip(node.output.iter().skip(outputs));
            pairs.filter(|(_, next)| !next.is_empty()).map(|(id, next)| (id.clone(), next.clone()))
        };
        match &*node.op_type {
            "BatchNormalization" => self.statistics.extend(pairs(3, 1)),
            "CopyVarUpdate" => self.copies.extend(pairs(0, 0)),
            "PrintTensor" => self.prints.extend(pairs(0, 0).map(|(input, anchor)| Print {
                input,
                anchor,
                attributes: Attribute::all_of(node),
            })),
            _ => {}
        }
    }
}

fn adapt(node: &mut NodeProto, flow: &Flow, is_nested: bool) -> Result<()> {
    let (op, id) = (&*node.op_type, node.output.first().unwrap_or(&node.name));
    ensure!(
        op == "Dropout" || node.attribute.iter().all(|attribute| attribute.name != "seed"),
        "{op} '{id}': Optional seed attribute is not supported. Use session::setRandomSeed instead."
    );
    ensure!(
        !is_nested || !["CopyVarUpdate", "PrintTensor"].contains(&op),
        "{op} '{id}' is in a loop or a branch: Tremula runs it only in the main graph and in calls"
    );
    if flow.strided_groups && op == "GroupNormalization" && node.domain == "ai.graphcore" {
        node.attribute.push(Attribute::Int(1).to_proto("strided"));
    }
    Ok(())
}

fn grouping(text: &str, replicas: usize) -> Result<Grouping> {
    let numbers: Option<Vec<u32>> = text.split(' ').map(|word| word.parse().ok()).collect();
    match numbers.as_deref() {
        Some(&[kind, size, 0]) => notes::comm_group(kind.into(), size.into(), replicas),
        Some(&[_, size, stride]) => {
            let grouping = Grouping { stride: stride as usize, size: size as usize };
            grouping.check(replicas).map(|()| grouping)
        }
        _ => Err(Error::invalid(format!("{text:?} does not describe groups of replicas"))),
    }
}
