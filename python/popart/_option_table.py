"""Every session option: its default, its class, and what it does here or why it does nothing.

`SessionOptions`, its checks, the cache key and docs/options.md all come from this table.
"""

from enum import Enum
from typing import Any, NamedTuple

from . import _enums as enums
from . import _settings as settings
from ._profiling import OPTION_ROWS


class Effect(Enum):
    """The class of an option."""

    ACTS = "Acts"
    ALWAYS_ON = "Always on"
    IPU_ESTIMATE = "IPU estimate"
    NO_MEANING = "No meaning"


class Option(NamedTuple):
    """An attribute of `SessionOptions`, or an entry of one of its dicts if named `dict:key`."""

    name: str
    default: Any
    effect: Effect
    note: str


def _rows(effect: Effect, note: str, defaults: dict[str, Any]) -> list[Option]:
    return [Option(name, default, effect, note) for name, default in defaults.items()]


def _acts(note: str, defaults: dict[str, Any]) -> list[Option]:
    return _rows(Effect.ACTS, note, defaults)


def _always_on(note: str, defaults: dict[str, Any]) -> list[Option]:
    return _rows(Effect.ALWAYS_ON, note, defaults)


def _no_meaning(note: str, defaults: dict[str, Any]) -> list[Option]:
    return _rows(Effect.NO_MEANING, note, defaults)


OPTIONS = (
    *_acts(
        "In `popart`, initializers are constants. If off, they can be read and written.",
        {"constantWeights": True},
    ),
    *_acts(
        "In `popart`, 64-bit integer inputs and anchors cross to and from the host as 32-bit ones.",
        {"enableSupportedDataTypeCasting": True},
    ),
    *_acts(
        "Compiled plans are kept in the folder `cachePath` and reused.",
        {"enableEngineCaching": False, "cachePath": "session_cache"},
    ),
    *_acts(
        "In `popxl`, where it is on, a write that nothing orders with another use is an error.",
        {"enableInplaceAmbiguityChecking": False},
    ),
    *_acts(
        "In `popxl`, a `log2_scale` outside [-32, 32) fails the run.",
        {"throwIfLog2ScaleTensorNotInRange": True},
    ),
    *_acts("If off, nothing is compiled and running fails.", {"compileEngine": True}),
    *_acts(
        "A graph's copies from the host become one step at its start, and those to the host one "
        "step at its end.",
        {"groupHostSync": False},
    ),
    *_acts(
        "In training, each update takes the gradients of this many micro-batches.",
        {"enableGradientAccumulation": False, "accumulationFactor": 1},
    ),
    *_acts(
        "Accumulated gradients are summed or averaged. `Running` averages as it goes, so that a "
        "float16 accumulator does not overflow.",
        {
            "accumulationAndReplicationReductionType": enums.ReductionType.Sum,
            "meanAccumulationAndReplicationReductionStrategy": enums.MeanReductionStrategy.Post,
        },
    ),
    *_acts(
        "The accumulators, or the optimizer's state, have no host copy and are in no checkpoint.",
        {
            "disableGradAccumulationTensorStreams": False,
            "disableOptimizerStateTensorStreams": False,
        },
    ),
    *_acts(
        "The loss scale is halved when too many float16 gradient elements reach the bin edge, and "
        "doubled otherwise.",
        {"automaticLossScalingSettings": settings.AutomaticLossScalingSettings()},
    ),
    *_acts(
        "In `popart`, inputs are generated, and the step IO may be empty. `popxl` refuses it.",
        {"syntheticDataMode": enums.SyntheticDataMode.Off},
    ),
    *_acts(
        "float16 results round to either neighbour, with the odds that keep their expected value.",
        {"enableStochasticRounding": False, "engineOptions:prng.enableStochasticRounding": "false"},
    ),
    *_acts(
        "If any is `half`, the running sums of float16 matrix products and convolutions alike are "
        "rounded every 16 terms. A session warns if only one kind was asked for.",
        {
            "partialsTypeMatMuls": "",
            "matmulOptions:partialsType": "float",
            "convolutionOptions:partialsType": "float",
        },
    ),
    *_acts(
        "An invalid operation, a division by zero or an overflow fails the run, naming the op.",
        {"enableFloatingPointChecks": False, "engineOptions:debug.floatPointOpException": "false"},
    ),
    *_acts(
        "A float16 result that overflows is NaN. Otherwise it saturates at ±65504.",
        {"engineOptions:debug.nanOverflowMode": "false"},
    ),
    *_acts(
        "Norms subtract the mean before they square. Otherwise the variance is `E[x²] - E[x]²`.",
        {"enableStableNorm": False},
    ),
    *_acts(
        "Called graphs are merged into their callers.",
        {"engineOptions:opt.enableInlining": "true"},
    ),
    *(
        row
        for note, defaults in OPTION_ROWS.items()
        for row in _acts(note, {f"engineOptions:{key}": x for key, x in defaults.items()})
    ),
    *_acts(
        "Each adds a section to the summary report.",
        {
            "reportOptions:showExecutionSteps": "false",
            "reportOptions:showVarStorage": "false",
            "reportOptions:showPerIpuMemoryUsage": "false",
        },
    ),
    *_acts(
        "This many replicas run, each on its own data, and their gradients are combined.",
        {"enableReplicatedGraphs": False, "replicatedGraphCount": 1},
    ),
    *_acts(
        "The replicas are shared among the processes of a job. `popdist` sets these.",
        {
            "enableDistributedReplicatedGraphs": False,
            "globalReplicationFactor": 1,
            "globalReplicaOffset": 0,
        },
    ),
    *_acts(
        "With any of the three `merge` fields, collectives of one kind are merged into few steps.",
        {"replicatedCollectivesSettings": settings.ReplicatedCollectivesSettings()},
    ),
    *_acts(
        "In `popart`, stages overlap on groups of threads, with the results of the plain loop.",
        {"enablePipelining": False},
    ),
    *_acts(
        "In `popart`, `Manual` checks the virtual graphs, which are also the default stages. With "
        "`Auto`, a pipeline has one stage of about equal work for each IPU of a replica.",
        {"virtualGraphMode": enums.VirtualGraphMode.Off},
    ),
    *_acts(
        "In `popart`, the backward pass computes activations again: those chosen for the lowest "
        "peak (`Standard`), norms, every stage but the last (`Pipeline`), or all.",
        {"autoRecomputation": enums.RecomputationType.NoRecompute},
    ),
    *_acts(
        "In `popart`, `OffChip` tensors lie outside the arena, and in files under "
        "`TREMULA_OFFLOAD_DIR` if that is set. With sharding on for weights or for state, each "
        "replica holds and updates its share of the optimizer's state.",
        {
            "weightTensorLocationSettings": settings.TensorLocationSettings(),
            "optimizerStateTensorLocationSettings": settings.TensorLocationSettings(),
            "activationTensorLocationSettings": settings.TensorLocationSettings(),
        },
    ),
    *_acts(
        "In `popart`, a weight or a tensor of optimizer state that is named here has this storage. "
        "Sharding, and the place of activations, are not set for single tensors.",
        {"tensorLocationSettingsOverride": {}},
    ),
    *_acts(
        "If the greatest depth is over 1, callbacks are asked for that many inputs ahead.",
        {
            "enablePrefetchDatastreams": True,
            "defaultBufferingDepth": 1,
            "defaultPrefetchBufferingDepth": 1,
            "bufferingDepthMap": {},
            "prefetchBufferingDepthMap": {},
        },
    ),
    *_acts(
        "In `popart`, channel `c` of a group normalisation belongs to group `c mod G`.",
        {"groupNormStridedChannelGrouping": False},
    ),
    *_acts(
        "In `popart`, it allows `getCycleCount`, which gives the [IPU estimate](ipu-estimate.md).",
        {"instrumentWithHardwareCycleCounter": False},
    ),
    *_always_on(
        "Every step keeps the names of its ops.",
        {"engineOptions:debug.retainDebugInformation": "true"},
    ),
    *_always_on(
        "Results are the same on every run.", {"engineOptions:target.deterministicWorkers": "true"}
    ),
    *_always_on("Softmax subtracts the maximum.", {"enableNonStableSoftmax": False}),
    *_always_on(
        "A gradient is accumulated or applied as soon as it exists, unless clipping needs all.",
        {"scheduleNonWeightUpdateGradientConsumersEarly": False, "decomposeGradSum": False},
    ),
    *_always_on("The loss scale is kept in float32.", {"ensureFp32LossScaleTensor": False}),
    *_always_on(
        "Loops, host copies and all else that runs are steps of the plan.",
        {"useHostCopyOps": False, "enableExplicitMainLoops": False, "explicitRecomputation": False},
    ),
    *_rows(
        Effect.IPU_ESTIMATE,
        "The share of a tile's memory that a product may use while it runs.",
        {
            "convolutionOptions:availableMemoryProportion": "0.6",
            "matmulOptions:availableMemoryProportion": "0.6",
        },
    ),
    *_rows(
        Effect.IPU_ESTIMATE,
        "Whether equal ops share their code, and when shared code is given its inputs.",
        {
            "enableOutlining": True,
            "subgraphCopyingStrategy": enums.SubgraphCopyingStrategy.OnEnterAndExit,
        },
    ),
    *_rows(
        Effect.IPU_ESTIMATE,
        "These tiles do not compute, and transfers overlap with the work of the others.",
        {"numIOTiles": 0},
    ),
    *_no_meaning(
        "Entries that this page does not list tune Poplar's code generation or its reports.",
        {
            "engineOptions": {},
            "convolutionOptions": {},
            "lstmOptions": {},
            "matmulOptions": {},
            "gclOptions": {},
            "reportOptions": {},
        },
    ),
    *_no_meaning(
        "A CPU has no tiles, and a host copy is a copy in memory.",
        {
            "rearrangeAnchorsOnHost": True,
            "rearrangeStreamsOnHost": False,
            "enableMergeExchange": True,
            "enableEfficientOverlapIOTopoCons": False,
            "enableFullyConnectedPass": True,
        },
    ),
    *_no_meaning(
        "These tune outlining. On the host all steps share the same kernels.",
        {
            "outlineThreshold": 1.0,
            "outlineSequenceBreakCost": 10000.0,
            "enableOutliningCopyCostPruning": True,
            "useLoopCandidateCreator": False,
        },
    ),
    *_no_meaning(
        "These steer the original's scheduler and passes, which Tremula does not have.",
        {
            "timeLimitScheduler": 1e9,
            "swapLimitScheduler": 10**9,
            "kahnTieBreaker": "greedy",
            "transitiveClosureOptimizationThreshold": 100000,
            "aliasZeroCopy": False,
            "enableConstantFoldingOfMultipleConsumers": True,
            "strictOpVersions": True,
            "opxAliasChecking": False,
            "opxModifyChecking": False,
            "experimentalSettings": settings.ExperimentalSettings(),
        },
    ),
    *_no_meaning(
        "These control dumps of the original's internal graphs.",
        {
            "logDir": "",
            "dotChecks": set(),
            "dotOpNames": False,
            "firstDotOp": 0,
            "finalDotOp": 10000,
            "separateCallOpPdfs": True,
            "exportPoplarComputationGraph": False,
            "exportPoplarVertexGraph": False,
            "serializedPoprithmsShiftGraphsDir": "",
        },
    ),
    *_no_meaning("A cache entry never holds variables.", {"enableVariablesCaching": True}),
    *_no_meaning(
        "Random ops have no hidden state to save.", {"enableLoadAndOffloadRNGState": False}
    ),
    *_no_meaning(
        "These group and order an IPU's weight updates. Here each follows its gradient.",
        {
            "mergeVarUpdate": enums.MergeVarUpdateType.Off,
            "mergeVarUpdateMemThreshold": 1000000,
            "delayVarUpdates": True,
            "accumulateOuterFragmentSettings": settings.AccumulateOuterFragmentSettings(),
        },
    ),
    *_no_meaning(
        "The products of an LSTM follow `partialsTypeMatMuls`.",
        {"lstmOptions:partialsType": "float"},
    ),
    *_no_meaning(
        "Only C++ custom ops use IPU code, and a session refuses those by name.",
        {"customCodelets": [], "customCodeletCompileFlags": ""},
    ),
    *_no_meaning(
        "A session has one program and one set of weights, and `run` refuses a program handle.",
        {"createImplicitPipeliningFwdOnlyProgram": False, "updatableNamedBuffers": []},
    ),
    *_no_meaning(
        "Stages pass on just what later ones read, and automatic ones get equal work.",
        {"stashAllTensorsInferencePipeline": False, "virtualGraphSplitRatios": []},
    ),
    *_no_meaning(
        "An accumulator exists only during a run, in the arena.",
        {"accumulatorTensorLocationSettings": settings.TensorLocationSettings()},
    ),
    *_no_meaning(
        "These pass a model or a batch through an IPU's memory in parts. Here off-chip locations, "
        "recomputation and accumulation save memory.",
        {
            "executionPhaseSettings": settings.ExecutionPhaseSettings(),
            "batchSerializationSettings": settings.BatchSerializationSettings(),
        },
    ),
    *_no_meaning(
        "Only whole runs are counted.", {"hardwareInstrumentations": {enums.Instrumentation.Outer}}
    ),
)
