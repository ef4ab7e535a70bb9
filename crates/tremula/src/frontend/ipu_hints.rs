//! What the ops of a model say to the IPU estimate.

use std::collections::BTreeMap;

use tremula_ipu::LayerSettings;
use tremula_onnx::notes::{self, VIRTUAL_GRAPH};
use tremula_onnx::proto::NodeProto;

/// The attributes that `popart.Builder` sets.
const MEMORY_PROPORTION: &str = "__available_memory";
const PARTIALS: &str = "__partials_type";

/// The fields of [`tremula_ipu::Settings`] that come from a model, and not from its options.
#[derive(Clone, Default)]
pub struct IpuHints {
    /// The IPU of each stage.
    pub stage_ipus: Vec<usize>,
    /// What single ops have of their own.
    pub layers: BTreeMap<String, LayerSettings>,
}

impl IpuHints {
    /// Adds what a node of a `popart` model says. Its virtual graph counts if `is_manual`.
    pub(super) fn note(&mut self, node: &NodeProto, is_manual: bool) {
        let attribute = |name| node.attribute.iter().find(|attribute| attribute.name == name);
        let partials = attribute(PARTIALS).and_then(|attribute| attribute.s.as_ref());
        let layer = LayerSettings {
            ipu: None,
            memory_proportion: attribute(MEMORY_PROPORTION).and_then(|x| x.f).map(shortest),
            half_partials: partials.map(|name| name.eq_ignore_ascii_case(b"half")),
        };
        if layer != LayerSettings::default() {
            self.layers.insert(notes::place(node), layer);
        }
        let stage = notes::stage(node).and_then(|stage| u16::try_from(stage).ok());
        let ipu = notes::int(node, VIRTUAL_GRAPH).and_then(|ipu| usize::try_from(ipu).ok());
        if let Some((stage, ipu)) = stage.map(usize::from).zip(ipu).filter(|_| is_manual) {
            self.stage_ipus.resize(self.stage_ipus.len().max(stage + 1), 0);
            self.stage_ipus[stage] = ipu;
        }
    }
}

/// The decimal that a float32 attribute was written as.
fn shortest(number: f32) -> f64 {
    number.to_string().parse().unwrap_or(number.into())
}
