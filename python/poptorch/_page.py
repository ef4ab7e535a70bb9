"""The class of every option, and the tables of docs/poptorch.md. Run it to update them."""

import itertools
import re
import sys
from pathlib import Path

from popart._option_table import Effect

from ._capture.graph import OPERATORS

# For each class, the setters and what they do here.
OPTIONS: dict[Effect, dict[str, str]] = {
    Effect.ACTS: {
        "deviceIterations": "One call makes this many updates, or runs this many batches.",
        "Training.gradientAccumulation": (
            "Each update takes this many micro-batches from each replica."
        ),
        "replicationFactor": (
            "Data-parallel copies, each on a group of threads with its own buffers and random "
            "numbers."
        ),
        "inputReplicaGrouping": "Several replicas share each micro-batch.",
        "Training.accumulationAndReplicationReductionType": (
            "Gradients of all micro-batches, replicas and processes are summed or averaged."
        ),
        "Training.setMeanAccumulationAndReplicationReductionStrategy": (
            "`Running` averages as it goes, so that a float16 accumulator does not overflow."
        ),
        "Training.setAutomaticLossScaling": (
            "The loss scale follows the sizes of the float16 gradients."
        ),
        "setExecutionStrategy": (
            "With `PipelinedExecution`, stages overlap on groups of threads and each is "
            "recomputed. Under the others they run in turn."
        ),
        "autoRoundNumIPUs": (
            "A number of IPUs that is no power of two is a warning rather than an error."
        ),
        "broadcastBuffers": "If false, a replicated model may change its own buffers.",
        "randomSeed": (
            "Seeds PyTorch at once, and dropout, random ops, stochastic rounding and shuffling. "
            "The default is `torch.initial_seed()`."
        ),
        "outputMode": "Which micro-batches' results a call returns.",
        "anchorTensor": "Also returns a parameter, its gradient or its next value.",
        "enableSyntheticData": "Inputs are generated: floats are normal, and integers zero.",
        "enableStableNorm": (
            "If false, norms take the variance as `E[x²] - E[x]²`. Unlike on an IPU, the default "
            "is true."
        ),
        "enableExecutableCaching": (
            "Compiled plans are kept in a folder and reused. `POPTORCH_CACHE_DIR` does the same."
        ),
        "Precision.enableStochasticRounding": (
            "float16 results round to either neighbour, with the odds that keep their expected "
            "value."
        ),
        "Precision.setPartialsType": (
            "With `torch.half`, the running sums of float16 products and convolutions round every "
            "16 terms."
        ),
        "Precision.enableFloatingPointExceptions": (
            "An invalid operation, a division by zero or an overflow raises, naming the op and "
            "its line."
        ),
        "TensorLocations.setOptimizerLocation TensorLocations.setWeightLocation": (
            "With sharding, each replica holds and updates its share of the optimizer's state. "
            "Off-chip tensors lie in files if `TREMULA_OFFLOAD_DIR` names a folder."
        ),
        "TensorLocations.setActivationLocation": (
            "Off-chip activations wait outside the arena for the backward pass."
        ),
        "Distributed.configureProcessId Distributed.setEnvVarNames Distributed.disable": (
            "This process's share of the data, and of the job's replicas."
        ),
        "updatableNamedBuffers": "What `copyNamedBuffersToDevice` copies.",
        "connectionType useOfflineIpuTarget": "With `Never`, a model compiles but does not run.",
        "showCompilationProgressBar": "A terminal shows the phase of a compilation.",
        "sourceLocationExcludes appendToLocationExcludes": "Errors name no line of these files.",
        "logCycleCount": "Allows `cycleCount()`, which gives the [IPU estimate](ipu-estimate.md).",
        "disableModuleNamescope": "A profile's layers are lines of source, and not modules.",
        "enableProfiling modelName": (
            "Writes a [profile](profiling.md#from-an-ipu-program) into a folder of that name."
        ),
        "_Popart.set _Popart.setEngineOptions": (
            "Sets a [session option](options.md). Inputs are whole tensors in memory, so the "
            "buffering depths have nothing to fetch ahead."
        ),
    },
    Effect.ALWAYS_ON: {
        "_Popart.setPatterns": (
            "A tied table is stored once and has one gradient, as `TiedGather` and "
            "`TiedGatherAccumulate` ask. No pattern changes a result."
        ),
    },
    Effect.IPU_ESTIMATE: {
        "setAvailableMemoryProportion TensorLocations.numIOTiles": (
            "They act only on the [IPU estimate](ipu-estimate.md)."
        ),
    },
    Effect.NO_MEANING: {
        "useIpuId useIpuModel syncPattern Training.setConvolutionDithering": (
            "The host has no IPUs and no tiles."
        ),
        "TensorLocations.setAccumulatorLocation": (
            "Accumulators last only for one update, and lie in the arena."
        ),
        "logDir maxRepeatLogs": "These shape the original's logs.",
        "relaxOptimizerAttributesChecks": "Unknown attributes of an optimizer draw no warning.",
        "Precision.halfFloatCasting Precision.runningStatisticsAlwaysFloat Jit.traceModel": (
            "The original had dropped these too. They warn."
        ),
    },
}


def _code(names: list[str], separator: str) -> str:
    return separator.join(f"`{name}`" for name in names)


def _options() -> list[str]:
    rows = [(effect, *row) for effect, notes in OPTIONS.items() for row in notes.items()]
    lines = [f"| {_code(names.split(), '<br>')} | {x.value} | {note} |" for x, names, note in rows]
    return ["| Option | Class | Here |", "|---|---|---|", *lines]


def _ops() -> list[str]:
    lines = ["| Family | Ops |", "|---|---|"]
    for family, ops in itertools.groupby(OPERATORS, key=OPERATORS.__getitem__):
        if names := sorted({op.partition(".")[0] for op in ops if not op.endswith(".poptorch")}):
            lines.append(f"| {family} | {_code(names, ', ')} |")
    return lines


def with_tables(page: str) -> str:
    """`page` with each generated table written anew."""
    for name, lines in (("options", _options()), ("ops", _ops())):
        mark = f"<!-- Generated {name}: python -m poptorch._page docs/poptorch.md -->\n"
        before, after = page.split(mark)
        page = before + mark + "\n".join(lines) + "\n" + re.sub(r"\A(\|.*\n)*", "", after)
    return page


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_tables(path.read_text(encoding="utf-8")), encoding="utf-8")
