//! How a model uses its initializers, which tells weights from constants before shapes are known.

use rustc_hash::{FxHashMap, FxHashSet};
use tremula_ir::Result;

use crate::body::{Attribute, Body, Slot, Step};
use crate::ops::STATISTICS;
use crate::{Domain, Model, dtype_from_onnx};

/// What the nodes that lead to one tensor do with an initializer.
#[derive(Clone, Debug, Default)]
pub struct Usage {
    /// Whether the tensor has a gradient with respect to it.
    pub has_gradient: bool,
    /// Whether it is where a layer takes its weights or its bias.
    pub is_layer_parameter: bool,
    /// Whether it holds running statistics of batch normalisation.
    pub is_statistic: bool,
    /// Whether a batch normalisation in training mode updates it.
    pub is_updated: bool,
    /// Whether one would, but reads it through other nodes, so that the update is lost.
    pub loses_update: bool,
    /// How many normalisations take it as their scale or their bias. A batch norm that is applied
    /// several times counts once.
    pub norms: usize,
    /// Whether an `Identity` gives it a second name, as exporters do when they merge weights.
    pub is_aliased: bool,
}

impl Usage {
    /// Whether it has the several roles that are left when an exporter merges equal tensors.
    pub fn looks_merged(&self) -> bool {
        self.norms + usize::from(self.is_statistic) > 1 || self.is_aliased
    }
}

/// Ops whose outputs are piecewise constant or follow from shapes.
const WITHOUT_GRADIENT: &str = "And ArgMax ArgMin Ceil ConstantOfShape Detach DynamicQuantizeLinear \
    Equal EyeLike Floor Greater GreaterOrEqual Hardmax IsInf IsNaN Less LessOrEqual Not OneHot Or \
    QuantizeLinear Range Round Bernoulli Multinomial RandomNormalLike RandomUniformLike SequenceLength Shape Sign Size Xor \
    BlackmanWindow DequantizePacked GatherBlockQuantized HammingWindow HannWindow MelWeightMatrix Pack \
    TfIdfVectorizer Unpack";

/// Ops whose later inputs are settings or tables, not weights.
const ONLY_FIRST_INPUT: &str = "CastLike Clip Dropout NegativeLogLikelihoodLoss Pad Resize \
    RotaryEmbedding SoftmaxCrossEntropyLoss Upsample MatMulBnb4 MatMulNBits MaxRoiPool STFT";

/// Ops that only rearrange or convert their first input.
const TRANSPARENT: &str = "Cast Identity Reshape Squeeze Transpose Unsqueeze";

const NORMS: &str = "BatchNormalization GroupNormalization InstanceNormalization \
    LayerNormalization RMSNormalization SimplifiedLayerNormalization";

impl Step {
    pub fn is(&self, names: &str) -> bool {
        names.split_ascii_whitespace().any(|name| name == self.operator.name())
    }

    fn int(&self, name: &str) -> Option<i64> {
        self.attributes.iter().find_map(|(own, attribute)| match attribute {
            Attribute::Int(value) if *own == name => Some(*value),
            _ => None,
        })
    }

    pub fn bodies(&self) -> impl Iterator<Item = &Body> {
        self.attributes.iter().filter_map(|(_, attribute)| match attribute {
            Attribute::Graph(body) => Some(body),
            _ => None,
        })
    }

    /// Whether it is a batch normalisation in training mode.
    pub fn normalises_by_batch(&self) -> bool {
        let flag = |name| self.int(name).is_some_and(|value| value != 0);
        // Before opset 14, asking for the statistics is what selects training.
        let wants_statistics = self.opset < 14 && self.outputs.iter().skip(1).any(Option::is_some);
        self.is("BatchNormalization")
            && (flag("training_mode") || (wants_statistics && !flag("is_test")))
    }

    /// How many of its inputs, from the first on, a gradient reaches.
    fn differentiable_inputs(&self) -> usize {
        let target = self.int("to").and_then(|code| dtype_from_onnx(code.try_into().ok()?));
        match self.operator.name() {
            _ if self.is(WITHOUT_GRADIENT) => 0,
            _ if self.is(ONLY_FIRST_INPUT) => 1,
            "Cast" if target.is_some_and(|dtype| !dtype.is_float()) => 0,
            "BatchNormalization" => STATISTICS[0],
            // The tables of angles follow.
            "GroupQueryAttention" => 5,
            _ => self.inputs.len(),
        }
    }

    /// Whether input `index` is where a layer takes weights or a bias.
    fn takes_parameter(&self, index: usize, products: &FxHashSet<Slot>) -> bool {
        match self.operator.name() {
            "Einsum" | "FusedGemm" | "FusedMatMul" | "Gemm" | "GroupedMatMul" | "MatMul" => true,
            "GemmFastGelu" | "TransposeMatMul" => true,
            "CausalConvWithState" | "FusedConv" => matches!(index, 1 | 2),
            "DeformConv" => matches!(index, 1 | 3),
            "Attention" => self.operator.domain() == Domain::Microsoft && matches!(index, 1 | 2),
            "MultiHeadAttention" => index == 3,
            "MoE" => index >= 2,
            "BiasAdd" | "BiasGelu" | "BiasSplitGelu" | "FastGelu" => index == 1,
            "EmbedLayerNormalization" => (2..=6).contains(&index),
            "SkipLayerNormalization" | "SkipSimplifiedLayerNormalization" => index >= 2,
            "Conv" | "ConvTranspose" | "PRelu" => index > 0,
            "GRU" | "LSTM" | "RNN" => matches!(index, 1..=3 | 7),
            "Gather" => index == 0,
            "Add" => self.inputs.iter().flatten().any(|slot| products.contains(slot)),
            _ => self.is(NORMS) && matches!(index, 1 | 2),
        }
    }
}

#[derive(Default)]
struct Survey {
    usages: FxHashMap<Slot, Usage>,
    /// For each output of a transparent op, the value that it began as.
    sources: FxHashMap<Slot, Slot>,
    /// The outputs of products with a constant.
    products: FxHashSet<Slot>,
    /// The weights and the statistics of each batch norm, which tell one layer from another.
    batch_norms: FxHashSet<Vec<Option<Slot>>>,
}

impl Survey {
    fn source(&self, slot: Slot) -> Slot {
        self.sources.get(&slot).copied().unwrap_or(slot)
    }

    fn visit(&mut self, model: &Model, step: &Step) {
        step.bodies().flat_map(|body| &body.steps).for_each(|inner| self.visit(model, inner));
        let is_repeat = step.is("BatchNormalization")
            && !self.batch_norms.insert(step.inputs.iter().skip(1).copied().collect());
        let mut reads_constant = false;
        for (index, &slot) in step.inputs.iter().enumerate() {
            let Some(slot) = slot else { continue };
            let source = self.source(slot);
            if index == 0 && step.is(TRANSPARENT) {
                self.sources.extend(step.writes().map(|output| (output, source)));
            }
            if model.constants[source.0].is_none() {
                continue;
            }
            reads_constant = true;
            let usage = self.usages.entry(source).or_default();
            let is_statistic = step.is("BatchNormalization") && STATISTICS.contains(&index);
            usage.is_layer_parameter |= step.takes_parameter(index, &self.products);
            usage.is_statistic |= is_statistic;
            let updates = is_statistic && step.normalises_by_batch();
            usage.is_updated |= updates;
            usage.loses_update |= updates && slot != source;
            usage.norms += usize::from(step.is(NORMS) && matches!(index, 1 | 2) && !is_repeat);
            usage.is_aliased |= slot == source && step.is("Identity");
        }
        if reads_constant && step.is("MatMul Gemm Conv") {
            self.products.extend(step.writes());
        }
    }
}

/// Adds to `reached` all that a gradient reaches from it through `steps`.
fn follow_gradients<'s>(
    steps: impl DoubleEndedIterator<Item = &'s Step>,
    reached: &mut FxHashSet<Slot>,
) {
    for step in steps.rev() {
        if step.writes().any(|slot| reached.contains(&slot)) {
            reached.extend(step.inputs.iter().take(step.differentiable_inputs()).flatten());
            for body in step.bodies() {
                reached.extend(&body.outputs);
                follow_gradients(body.steps.iter(), reached);
            }
        }
    }
}

impl Model {
    /// How the nodes that lead to `tensor` use each of the [initializers](Self::initializers).
    pub fn usages(&self, tensor: &str) -> Result<Vec<Usage>> {
        let wanted = self.slot(tensor).map_err(|error| self.locate(error))?;
        let steps = self.main.steps_towards(&[wanted], |_| false);
        let mut survey = Survey::default();
        steps.iter().for_each(|step| survey.visit(self, step));
        let mut reached = FxHashSet::from_iter([wanted]);
        follow_gradients(steps.into_iter(), &mut reached);
        let usage = |(name, _)| {
            let slot = self.slot(name)?;
            let usage = survey.usages.remove(&slot).unwrap_or_default();
            Ok(Usage { has_gradient: reached.contains(&slot), ..usage })
        };
        self.initializers().map(usage).collect()
    }

    /// Whether `loss` has a gradient with respect to `tensor`, if that is a float.
    pub fn has_gradient(&self, loss: &str, tensor: &str) -> bool {
        let mut reached = FxHashSet::from_iter(self.names.get(loss).copied());
        follow_gradients(self.main.steps.iter(), &mut reached);
        self.names.get(tensor).is_some_and(|slot| reached.contains(slot))
    }

    /// A batch normalisation in training mode that drops the statistics which it updates.
    ///
    /// One that hands them to the caller is in training mode on purpose.
    pub(crate) fn stray_training_step(&self) -> Option<&Step> {
        fn find<'b>(body: &'b Body, outputs: &[Slot]) -> Option<&'b Step> {
            body.steps.iter().find_map(|step| {
                let is_returned = step.writes().skip(1).any(|slot| outputs.contains(&slot));
                let own = (step.normalises_by_batch() && !is_returned).then_some(step);
                own.or_else(|| step.bodies().find_map(|inner| find(inner, &inner.outputs)))
            })
        }
        self.summary.op_counts.get("BatchNormalization")?;
        find(&self.main, &self.main.outputs)
    }
}
