"""`Options`. docs/poptorch.md says what each does here."""

import ast
import copy
import json
import os
import re
from typing import Any

import torch

from . import _option_groups as groups
from ._option_groups import Settings, TensorLocationSettings, checked, positive
from ._strategies import PipelinedExecution, Strategy, require
from .enums import CommGroupType, ConnectionType, OutputMode, SyncPattern

__all__ = ["ConfigFileError", "Options", "TensorLocationSettings"]


class ConfigFileError(Exception):
    """A line of a file of options cannot be read."""


def _period(mode: OutputMode | None, period: int | None) -> int:
    if mode is not OutputMode.EveryN:
        return 1
    is_sound = isinstance(period, int) and period > 0
    require(is_sound, "EveryN anchor must have output_return_period set to valid positive integer")
    return period or 1


class Options(Settings):
    """How a model is compiled and run. Setters chain, until an executor or a loader takes them."""

    def __init__(self) -> None:
        super().__init__(
            device_iterations=1,
            replication_factor=1,
            input_group_size=1,
            input_cgt=CommGroupType.Consecutive,
            auto_round_num_ipus=False,
            broadcast_buffers=True,
            output_mode=OutputMode.Default,
            output_return_period=1,
            anchored_tensors={},
            execution_strategy=PipelinedExecution(),
            available_memory_proportion={},
            connection_type=ConnectionType.Always,
            sync_pattern=SyncPattern.Full,
            cache_dir=None,
            synthetic_data=False,
            stable_norm=True,
            updatable_named_buffers=[],
            log_cycle_count=False,
            show_compilation_progress_bar=True,
            source_location_excludes=[],
        )
        self.Training, self.Precision = groups.TrainingOptions(), groups.PrecisionOptions()
        self.TensorLocations, self.Jit = groups.TensorLocationOptions(), groups.JitOptions()
        self.Distributed, self._Popart = groups.DistributedOptions(), groups.PopartOptions()
        for name, value in json.loads(os.environ.get("POPTORCH_DEFAULT_OPTIONS") or "{}").items():
            self._apply_default(name, value)

    def _apply_default(self, name: str, value: Any) -> None:
        setter: Any = self
        for part in name.split("."):
            setter = getattr(setter, part)
        setter(*value) if isinstance(value, list) else setter(value)

    def clone(self) -> "Options":
        """A copy that can be changed."""
        clone = copy.deepcopy(self)
        clone._freeze(False)
        return clone

    def loadFromFile(self, filepath: str | os.PathLike[str]) -> "Options":
        """Makes the call on each line of a file, such as `Training.gradientAccumulation(4)`.

        The arguments are Python expressions, and may name `poptorch`, `popart` and `torch`.
        """
        names = {name: __import__(name) for name in ("poptorch", "popart", "torch")}
        try:
            with open(filepath, encoding="utf-8-sig") as file:
                lines = [(number, line.strip()) for number, line in enumerate(file, 1)]
        except UnicodeDecodeError as error:
            raise ConfigFileError(f"{filepath} must be saved as UTF-8: {error}") from None
        for number, line in lines:
            try:
                if line and not line.startswith("#"):
                    call = ast.parse(f"options.{line}", mode="eval")
                    eval(compile(call, filepath, "eval"), {**names, "options": self})
            except SyntaxError as error:
                raise ConfigFileError(
                    f"{error.msg} at line {number} of {filepath}: {line}"
                ) from None
        return self

    def deviceIterations(self, device_iterations: int) -> "Options":
        """One call makes this many weight updates, or runs this many batches."""
        return self._set("device_iterations", positive("device_iterations", device_iterations))

    def replicationFactor(self, replication_factor: int) -> "Options":
        """The number of data-parallel copies of the model in this process."""
        return self._set("replication_factor", positive("replication_factor", replication_factor))

    def inputReplicaGrouping(
        self, input_group_size: int, input_group_type: CommGroupType
    ) -> "Options":
        """So many replicas, adjacent or evenly spread, share each micro-batch."""
        kinds = (CommGroupType.Consecutive, CommGroupType.Orthogonal)
        require(input_group_type in kinds, "input groups must be Consecutive or Orthogonal")
        self._set("input_group_size", positive("input_group_size", input_group_size))
        return self._set("input_cgt", input_group_type, CommGroupType)

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> "Options":
        """Whether a number of IPUs that is no power of two is a warning, rather than an error."""
        return self._set("auto_round_num_ipus", auto_round_num_ipus, bool)

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> "Options":
        """If false, a replicated model may change its buffers, and each replica keeps its own."""
        return self._set("broadcast_buffers", broadcast_buffers, bool)

    def randomSeed(self, random_seed: int) -> "Options":
        """Seeds PyTorch at once, and the step's random numbers and rounding."""
        torch.manual_seed(self._set("random_seed", random_seed, int).random_seed)
        return self

    def setExecutionStrategy(self, strategy: Strategy) -> "Options":
        """How blocks become stages, and whether those overlap."""
        return self._set("execution_strategy", strategy, Strategy)

    def outputMode(
        self, output_mode: OutputMode, output_return_period: int | None = None
    ) -> "Options":
        """Which micro-batches' results a call returns."""
        period = _period(output_mode, output_return_period)
        return self._set("output_mode", output_mode, OutputMode)._set(
            "output_return_period", period
        )

    def defaultOutputMode(self) -> bool:
        """Whether the output mode is left to the executor."""
        return self.output_mode is OutputMode.Default

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int = 1,
    ) -> "Options":
        """Also returns a parameter, its gradient or its next value, for `getAnchoredTensor`."""
        checked("output_mode", output_mode, OutputMode | None)
        anchor = (
            checked("long_name", long_name, str),
            output_mode,
            _period(output_mode, output_return_period),
        )
        return self._set("anchored_tensors", {**self.anchored_tensors, short_name: anchor})

    def enableExecutableCaching(self, path: str | os.PathLike[str] | None) -> "Options":
        """Keeps compiled steps in a folder and reuses them. None turns that off."""
        checked("path", path, str | os.PathLike | None)
        return self._set("cache_dir", None if path is None else os.fspath(path))

    def setAvailableMemoryProportion(
        self, available_memory_proportion: dict[str, float]
    ) -> "Options":
        """For the IPU estimate. The keys are `IPU0`, `IPU1` and so on."""
        name, proportions = "available_memory_proportion", {}
        for key, proportion in checked(name, available_memory_proportion, dict).items():
            require(
                bool(re.fullmatch(r"IPU\d+", str(key))), f"{key!r} is not of the form IPU<number>"
            )
            proportions[int(key[3:])] = checked(name, proportion, float)
        return self._set(name, proportions)

    def enableSyntheticData(self, enabled: bool) -> "Options":
        """Whether inputs are generated, rather than copied from the host."""
        return self._set("synthetic_data", enabled, bool)

    def enableStableNorm(self, enabled: bool) -> "Options":
        """If false, norms take the variance as `E[x²] - E[x]²`."""
        return self._set("stable_norm", enabled, bool)

    def updatableNamedBuffers(self, buffers: list[str]) -> "Options":
        """The buffers that `copyNamedBuffersToDevice` copies."""
        return self._set("updatable_named_buffers", list(checked("buffers", buffers, list | tuple)))

    def connectionType(self, connection_type: ConnectionType) -> "Options":
        """When the executor attaches. With `Never` it compiles but does not run."""
        return self._set("connection_type", connection_type, ConnectionType)

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> "Options":
        """The executor compiles but does not run."""
        return self._set("ipu_version", ipu_version, int).connectionType(ConnectionType.Never)

    def showCompilationProgressBar(self, show: bool = True) -> "Options":
        """Whether compiling shows its progress on a terminal."""
        return self._set("show_compilation_progress_bar", show, bool)

    def sourceLocationExcludes(self, excludes: list[str]) -> "Options":
        """Errors name no line of a file whose path holds one of these."""
        return self._set("source_location_excludes", list(checked("excludes", excludes, list)))

    def appendToLocationExcludes(self, *excludes: str) -> "Options":
        """Adds to `sourceLocationExcludes`."""
        return self.sourceLocationExcludes([*self.source_location_excludes, *excludes])

    def logCycleCount(self, log_cycle_count: bool) -> "Options":
        """Whether the executor's `cycleCount` may be called."""
        return self._set("log_cycle_count", log_cycle_count, bool)

    def syncPattern(self, sync_pattern: SyncPattern) -> "Options":
        """Stored only."""
        return self._set("sync_pattern", sync_pattern, SyncPattern)

    def useIpuId(self, ipu_id: int) -> "Options":
        """Stored only."""
        return self._set("ipu_id", ipu_id, int)

    def useIpuModel(self, use_model: bool) -> "Options":
        """Stored only."""
        return self._set("use_model", use_model, bool)

    def modelName(self, name: str) -> "Options":
        """Names the folder of the model's profile."""
        return self._set("model_name", name, str)

    def logDir(self, log_dir: str) -> "Options":
        """Stored only."""
        return self._set("log_dir", log_dir, str | os.PathLike)

    def maxRepeatLogs(self, max_lines: int | None) -> "Options":
        """Stored only."""
        return self._set("max_repeat_logs", max_lines, int | None)

    def enableProfiling(self, profile_dir: str | None = None) -> "Options":
        """Writes a profile into a folder within `profile_dir`, or within the current one."""
        return self._set("profile_dir", profile_dir, str | os.PathLike | None)

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> "Options":
        """Stored only."""
        return self._set("relax_optimizer_checks", relax, bool)

    def disableModuleNamescope(self) -> "Options":
        """A profile then names lines of source, and not modules."""
        return self._set("module_namescope_enabled", False)

    def _micro_batches_in_a_call(self) -> int:
        """How many different micro-batches one call takes."""
        replicas, group = self.replication_factor, self.input_group_size
        require(replicas % group == 0, f"{replicas} replicas do not make input groups of {group}")
        return int(self.device_iterations * self.Training.gradient_accumulation * replicas // group)
