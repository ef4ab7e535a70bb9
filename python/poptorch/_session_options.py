"""From PopTorch's options to PopART's, which `popart` translates for the core."""

from enum import Enum
from typing import Any

import popart

from ._logging import logger
from .enums import MeanReductionStrategy
from .options import Options
from .poptorch_core import Error

_MOST_IPUS = 64
_LOCATIONS = {
    "location_weight": "weightTensorLocationSettings",
    "location_activation": "activationTensorLocationSettings",
    "location_optimizer": "optimizerStateTensorLocationSettings",
    "location_accumulator": "accumulatorTensorLocationSettings",
}
# Keys of `_Popart.set` that do not reach the session: the recorder reads the first.
_OWN_KEYS = ("groupNormStridedChannelGrouping", "saveInitializersToFile")
# The layout of a call's inputs follows from PopTorch's options alone.
_LAYOUT_KEYS = ("accumulationFactor", "replicatedGraphCount", "globalReplicationFactor")


def check_placement(options: Options, ipus: list[int], is_training: bool) -> None:
    """Refuses what would not fit on IPUs. `ipus` has the IPU of each stage."""
    count = (max(ipus) + 1) * options.replication_factor
    rounded = 1 << (count - 1).bit_length()
    if count > _MOST_IPUS:
        raise Error(f"Too many IPUs requested ({count}): a process can have {_MOST_IPUS}")
    if count != rounded:
        problem = f"The model specifies the use of {count} IPUs, which is not a power of 2"
        if not options.auto_round_num_ipus:
            raise Error(f"{problem}: use autoRoundNumIPUs(True) to reserve {rounded}")
        logger.warning("%s: reserving %d", problem, rounded)
    if _is_pipelined(options, ipus):
        least = 2 * len(ipus) - 1 if is_training else len(ipus)
        name = "gradientAccumulation" if is_training else "deviceIterations"
        given = options.Training.gradient_accumulation if is_training else options.device_iterations
        if given < least:
            raise Error(
                f"A pipeline of {len(ipus)} IPU stages needs {name} to be greater than or equal to "
                f"the number of pipeline stages ({least}), but it is {given}"
            )


def _is_pipelined(options: Options, ipus: list[int]) -> bool:
    return bool(options.execution_strategy.overlaps_stages) and len(ipus) > 1


def session_options(
    options: Options, ipus: list[int], is_training: bool, needs_running_mean: bool
) -> popart.SessionOptions:
    session = popart.SessionOptions()
    session.constantWeights = session.enableSupportedDataTypeCasting = False
    _set_batches(session, options, is_training, needs_running_mean)
    _set_numerics(session, options)
    if options.cache_dir is not None:
        session.enableEngineCaching, session.cachePath = True, options.cache_dir
    if options.synthetic_data:
        session.syntheticDataMode = popart.SyntheticDataMode.RandomNormal
    if _is_pipelined(options, ipus):
        session.enablePipelining, session.virtualGraphMode = True, popart.VirtualGraphMode.Manual
        if is_training:
            session.autoRecomputation = popart.RecomputationType.Pipeline
    for name, location in options.TensorLocations.toDict().items():
        if name in _LOCATIONS:
            _set_location(getattr(session, _LOCATIONS[name]), location)
    _apply_popart_options(session, options)
    if options.exists("profile_dir"):
        report = {"autoReport.all": "true", "autoReport.directory": str(options.profile_dir or ".")}
        session.engineOptions = {**report, **session.engineOptions}
    return session


def _set_batches(
    session: popart.SessionOptions, options: Options, is_training: bool, needs_running_mean: bool
) -> None:
    training, replicas = options.Training, options.replication_factor
    session.enableReplicatedGraphs, session.replicatedGraphCount = replicas > 1, replicas
    if not is_training:
        return
    session.accumulationFactor = training.gradient_accumulation
    session.enableGradientAccumulation = training.gradient_accumulation > 1
    reduction = training.accumulation_and_replication_reduction_type.name
    session.accumulationAndReplicationReductionType = getattr(popart.ReductionType, reduction)
    strategy = training.meanAccumulationAndReplicationReductionStrategy
    if needs_running_mean or strategy is MeanReductionStrategy.Running:
        running = popart.MeanReductionStrategy.Running
        session.meanAccumulationAndReplicationReductionStrategy = running
    if options.Distributed.numProcesses > 1:
        session.enableDistributedReplicatedGraphs = True
        session.globalReplicationFactor = replicas * options.Distributed.numProcesses
        session.globalReplicaOffset = replicas * options.Distributed.processId


def _set_numerics(session: popart.SessionOptions, options: Options) -> None:
    precision = options.Precision
    session.enableStochasticRounding = precision.stochastic_rounding
    session.enableFloatingPointChecks = precision.floating_point_exceptions
    session.enableStableNorm = options.stable_norm
    if precision.partials_type.itemsize == 2:
        session.partialsTypeMatMuls = "half"
        session.convolutionOptions = {"partialsType": "half"}


def _set_location(settings: popart.TensorLocationSettings, chosen: dict[str, Any]) -> None:
    if not chosen.get("onChip", True):
        settings.location.storage = popart.TensorStorage.OffChip
    if chosen.get("useReplicatedTensorSharding"):
        settings.location.replicatedTensorSharding = popart.ReplicatedTensorSharding.On
    for name in ("minElementsForOffChip", "minElementsForReplicatedTensorSharding"):
        setattr(settings, name, chosen.get(name, getattr(settings, name)))


def _apply_popart_options(session: popart.SessionOptions, options: Options) -> None:
    """One error lists every key and pattern that is unknown, and every value that does not fit."""
    problems = []
    for key, value in options._Popart.options.items():
        try:
            if key in _LAYOUT_KEYS and value != getattr(session, key):
                raise ValueError("it disagrees with the options that lay out a batch")
            if key not in _OWN_KEYS:
                _set_field(session, key, value)
        except AttributeError:
            problems.append(f"Unknown option {key!r}")
        except (TypeError, ValueError) as error:
            problems.append(f"{key} cannot be {value!r}: {error}")
    for pattern in options._Popart.patterns:
        try:
            popart.Patterns([pattern])
        except popart.popart_exception as error:
            problems.append(str(error))
    if problems:
        raise Error(
            "_Popart was given what PopART lacks:" + "".join(f"\n  - {x}" for x in problems)
        )


def _set_field(owner: Any, key: str, value: Any) -> None:
    *path, name = key.split(".")
    for part in path:
        owner = getattr(owner, part)
    old = getattr(owner, name)
    if isinstance(old, Enum):
        value = type(old)(int(value))
    elif isinstance(old, dict):
        value = {**old, **value}
    setattr(owner, name, value)
