//! The changes that can save an IPU's memory, and the options that make them.

use tremula_compiler::{Pipelining, Recomputation};

use super::Choices;

/// Below this, the code that a lower proportion adds can outweigh what it saves.
pub(super) const LOW_PROPORTION: f64 = 0.1;
/// As the front ends' default.
const LEAST_OFFLOADED_ELEMENTS: usize = 8192;

/// What a program was written against.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Interface {
    /// `Session`, `Trainer` and the command.
    #[default]
    Native,
    Popart,
    Popxl,
    Poptorch,
    TensorFlow,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Change {
    LowerProportion,
    Recompute,
    RecomputeStages,
    HalfPrecision,
    HalfPartials,
    ShardState,
    OffChipState,
    OffChipActivations,
    CopyJustInTime,
    CodeOnDemand,
    /// By this factor.
    SmallerMicroBatch(usize),
    SmallerBatch(usize),
    /// To this many.
    MoreIpus(usize),
    /// The same, where there is a pipeline.
    MoreStages(usize),
}

impl Change {
    pub fn apply(self, Choices { options, settings, parts }: &mut Choices) {
        match self {
            Self::LowerProportion => {
                *settings = std::mem::take(settings).with_proportions_up_to(LOW_PROPORTION);
            }
            Self::RecomputeStages => options.recomputation = Recomputation::Stages,
            Self::Recompute => options.recomputation = Recomputation::Automatic,
            Self::HalfPrecision => settings.what_if.half_precision = true,
            Self::HalfPartials => settings.half_partials = true.into(),
            Self::ShardState => settings.what_if.sharded_state = true,
            Self::OffChipState => settings.what_if.off_chip_state = true,
            Self::OffChipActivations => {
                options.offloaded_activations = Some(LEAST_OFFLOADED_ELEMENTS);
            }
            Self::CopyJustInTime => settings.copies_just_in_time = true,
            Self::CodeOnDemand => settings.what_if.code_on_demand = true,
            Self::SmallerMicroBatch(factor) | Self::SmallerBatch(factor) => *parts = factor,
            Self::MoreIpus(ipus) | Self::MoreStages(ipus) => {
                (settings.ipus, options.pipelining) = (Some(ipus), Pipelining::Automatic(ipus));
                settings.stage_ipus.clear();
                settings.layers.values_mut().for_each(|layer| layer.ipu = None);
            }
        }
    }

    pub fn describe(self) -> String {
        match self {
            Self::LowerProportion => {
                return format!("lower the available memory proportion to {LOW_PROPORTION}");
            }
            Self::MoreIpus(ipus) | Self::MoreStages(ipus) => {
                return format!("split the model evenly over {ipus} IPUs");
            }
            Self::SmallerMicroBatch(factor) => {
                return format!("accumulate over {factor} times as many micro-batches");
            }
            Self::SmallerBatch(factor) => return format!("run 1/{factor} of the batch at a time"),
            Self::Recompute => "recompute activations",
            Self::RecomputeStages => "recompute each stage",
            Self::HalfPrecision => "use float16 for weights and activations",
            Self::HalfPartials => "use half partials",
            Self::ShardState => "shard the optimizer's state over the replicas",
            Self::OffChipState => "keep the optimizer's state off chip",
            Self::OffChipActivations => "keep activations off chip",
            Self::CopyJustInTime => "copy the inputs of subgraphs just in time",
            Self::CodeOnDemand => "load the code of called graphs on demand",
        }
        .to_owned()
    }

    /// How `interface` asks for the change, if it can.
    pub fn option_in(self, interface: Interface) -> Option<&'static str> {
        // In the order of the interfaces.
        let options = match self {
            Self::LowerProportion => [
                "memory_proportion",
                "availableMemoryProportion",
                "available_memory_proportion",
                "setAvailableMemoryProportion",
                "availableMemoryProportion",
            ],
            Self::Recompute => [
                "recompute=\"auto\"",
                "autoRecomputation=Standard",
                "",
                "_Popart.set(\"autoRecomputation\", 1)",
                "allow_recompute",
            ],
            Self::RecomputeStages => [
                "recompute=\"stages\"",
                "autoRecomputation=Pipeline",
                "",
                "_Popart.set(\"autoRecomputation\", 3)",
                "allow_recompute",
            ],
            Self::HalfPrecision => [
                "precision=\"float16\"",
                "float16 tensors",
                "popxl.float16",
                "model.half()",
                "a float16 policy",
            ],
            Self::HalfPartials => [
                "half_partials=True",
                "partialsTypeMatMuls, partialsType",
                "partialsTypeMatMuls",
                "Precision.setPartialsType",
                "partialsType",
            ],
            Self::ShardState => [
                "shard_optimizer=True",
                "optimizerStateTensorLocationSettings",
                "",
                "TensorLocations.setOptimizerLocation",
                "replicated_optimizer_state_sharding",
            ],
            Self::OffChipState => [
                "offload=[\"optimizer\"]",
                "optimizerStateTensorLocationSettings",
                "",
                "TensorLocations.setOptimizerLocation",
                "offload_weight_update_variables",
            ],
            Self::OffChipActivations => [
                "offload=[\"activations\"]",
                "activationTensorLocationSettings",
                "",
                "TensorLocations.setActivationLocation",
                "",
            ],
            Self::CopyJustInTime => {
                let option = "subgraphCopyingStrategy";
                ["", option, option, "_Popart.set(\"subgraphCopyingStrategy\", 1)", ""]
            }
            Self::CodeOnDemand => ["", "", "ops.remote_code_load", "", ""],
            Self::SmallerMicroBatch(_) => ["accumulation", "", "", "", ""],
            Self::SmallerBatch(_) => ["the batch size", "", "", "", ""],
            Self::MoreIpus(_) | Self::MoreStages(_) => {
                let has_pipeline = matches!(self, Self::MoreStages(_));
                let native = if has_pipeline { "pipeline_stages" } else { "ipus" };
                [native, "virtualGraphMode", "popxl.ipu", "BeginBlock", "PipelineStage"]
            }
        };
        Some(options[interface as usize]).filter(|option| !option.is_empty())
    }
}
