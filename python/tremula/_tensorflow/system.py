"""The configuration of the process, and what it comes to for the compiler."""

import functools
import logging
import os
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from popart._compile import Settings
from popart._estimate import PROPORTION, IpuSettings
from popart._profiling import profiling_of
from tremula._core import _Job

from .enums import StochasticRoundingBehaviour
from .flags import Flags, read_flags
from .option_table import ATTRIBUTES, OPTIONS

logger = logging.getLogger("tensorflow")

_PROCESSES = "experimental.multi_replica_distribution.process_count"
_PROCESS = "experimental.multi_replica_distribution.process_index"


class Placement(NamedTuple):
    """What a model's own options say to the IPU estimate."""

    # The IPU of each stage, if not its number.
    stage_ipus: tuple[int, ...] = ()
    # The memory proportion of each stage, or an empty text.
    stage_proportions: tuple[str, ...] = ()
    shards_state: bool = False

    def ipu_proportions(self) -> list[tuple[int, str]]:
        """The proportions that are set, each with the IPU of its stage."""
        ipus, proportions = dict(enumerate(self.stage_ipus)), enumerate(self.stage_proportions)
        return [(ipus.get(stage, stage), share) for stage, share in proportions if share]


@dataclass(frozen=True)
class System:
    """A snapshot of an `IPUConfig` and of the flags."""

    values: dict[str, Any]
    flags: Flags

    def __getitem__(self, name: str) -> Any:
        """An attribute, or as `attribute:key` an entry of a dict."""
        attribute, _, key = name.partition(":")
        value = self.values[attribute]
        return value.get(key, OPTIONS[name].default) if key else value

    def devices(self) -> list[int]:
        """The number of IPUs in each device."""
        return [*self["auto_select_ipus"], *(1 for _ in self["select_ipus"])]

    def ipus_in(self, device: str) -> int:
        """The number of IPUs in a device such as `/device:IPU:0`."""
        found = re.search(r"IPU:(\d+)$", device, re.IGNORECASE)
        if not found:
            raise ValueError(f"{device!r} does not name an IPU device, as '/device:IPU:0' does")
        return dict(enumerate(self.devices())).get(int(found[1]), 0)

    def local_replicas(self, device: str, ipus_per_replica: int) -> int:
        """How many replicas fit in a device."""
        needed, present = power_of_two(ipus_per_replica), self.ipus_in(device)
        if needed > present:
            raise ValueError(
                f"The device {device} has {present} IPUs attached, but the program requires a "
                f"minimum of {needed} IPUs: set `auto_select_ipus` in the IPUConfig"
            )
        return present // needed

    def processes(self) -> int:
        """How many processes hold replicas."""
        return max(int(self[_PROCESSES]), 1)

    def behaviour(self, name: str) -> bool:
        """Whether one of the floating-point switches is on."""
        return bool(self[f"floating_point_behaviour.{name}"] or self._sets_all())

    def rounding(self) -> StochasticRoundingBehaviour:
        """Which results round stochastically."""
        chosen: StochasticRoundingBehaviour = self["floating_point_behaviour.esr"]
        return StochasticRoundingBehaviour.ON if self._sets_all() else chosen

    def settings(self, *, has_stages: bool, overlaps: bool, placement: Placement) -> Settings:
        """The options of the core, but for those that `executable.Recipe` has."""
        if self.processes() > 1:
            self._check_job()
        recomputation: Literal["Stages", "Automatic"] = "Stages" if has_stages else "Automatic"
        inlining = self._choice("compilation_poplar_options:opt.enableInlining", "true", "false")
        matmuls, convolutions = (
            self._choice(f"{kind}.poplar_options:partialsType", "half", "float")
            for kind in ("matmuls", "convolutions")
        )
        profiling = profiling_of(self["compilation_poplar_options"])
        return Settings(
            inline_calls=inlining == "true",
            group_host_transfers=self["optimizations.merge_infeed_io_copies"],
            stochastic_rounding=self.rounding() is not StochasticRoundingBehaviour.OFF,
            half_matmuls=matmuls == "half",
            half_convolutions=convolutions == "half",
            nan_on_overflow=self.behaviour("nanoo"),
            traps=False,
            stable_norms=self["norms.use_stable_statistics"],
            timed=profiling.is_timed,
            report_dir=profiling.directory,
            cache_dir=self.flags.cache_dir,
            key=[
                (name, repr(sorted(value.items()) if isinstance(value, dict) else value))
                for name, value in self.values.items()
                if not name.startswith("device_connection.") and name != _PROCESS
            ],
            pipelining=has_stages and overlaps,
            recomputation=recomputation if self["allow_recompute"] else "Marked",
            scheduling=self["scheduling.algorithm"].name.title().replace("_", ""),
            bucket_bytes=self["optimizations.maximum_cross_replica_sum_buffer_size"],
            offload_dir=os.environ.get("TREMULA_OFFLOAD_DIR") or None,
            distributed=self.processes() > 1,
            ipu=self._for_estimate(placement),
        )

    def _for_estimate(self, placement: Placement) -> IpuSettings:
        proportion = f"poplar_options:{PROPORTION}"
        return IpuSettings(
            interface="TensorFlow",
            version=str(self["device_connection.version"] or self["ipu_model.version"]),
            io_tiles=str(self["io_tiles.num_io_tiles"]),
            matmul_proportion=str(self[f"matmuls.{proportion}"]),
            convolution_proportion=str(self[f"convolutions.{proportion}"]),
            ipu_proportions=placement.ipu_proportions(),
            stage_ipus=placement.stage_ipus,
            shards_state=placement.shards_state,
            outlining=bool(self["optimizations.enable_graph_outlining"]),
        )

    def _sets_all(self) -> bool:
        return bool(self["floating_point_behaviour.set_all"])

    def _choice(self, name: str, *choices: str) -> str:
        if self[name] not in choices:
            raise ValueError(f"{name} in the IPUConfig is one of {choices}, not {self[name]!r}")
        return str(self[name])

    def _check_job(self) -> None:
        job = _Job()
        if (job.rank, job.size) != (self[_PROCESS], self[_PROCESSES]):
            raise ValueError(
                f"The IPUConfig is for process {self[_PROCESS]} of {self[_PROCESSES]}, but this is "
                f"process {job.rank} of {job.size}: start the program with poprun"
            )


def power_of_two(ipus: int) -> int:
    """The least power of two that is no less than `ipus`."""
    return 1 << (ipus - 1).bit_length()


_configured: System | None = None


def configured() -> System | None:
    """What the last `configure` was given."""
    return _configured


def current() -> System:
    """The configuration. A program that makes none gets the defaults and one IPU."""
    if _configured is not None:
        return _configured
    defaults = {name: option.default for name, option in ATTRIBUTES.items()}
    return System({**defaults, "auto_select_ipus": [1]}, read_flags())


def configure(values: dict[str, Any], *, may_replace: bool) -> None:
    """Sets the configuration. What was compiled for another is compiled again at its next use."""
    global _configured
    system = System(values, read_flags())
    if _configured is not None and _configured.devices() and system != _configured:
        if not may_replace:
            raise RuntimeError("The IPU system is already configured, and differently")
        logger.warning("The IPU configuration has changed, so programs will be compiled again")
    if system.devices():
        _announce()
    _configured = system


def reset_ipu_configuration() -> None:
    """Forgets the configuration. Variables keep their values."""
    global _configured
    _configured = None


def get_num_of_ipus_in_device(ipu_device: str, device: str = "cpu") -> int:
    """The number of logical IPUs in a device such as `/device:IPU:0`."""
    return current().ipus_in(ipu_device)


@functools.cache
def _announce() -> None:
    logger.warning("Tremula drives no IPU: the host CPU stands in for the hardware")
