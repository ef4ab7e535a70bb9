"""A trace, compiled, with the device's copy of the variables that it captured.

TensorFlow's variables hold the truth, except while one executable is *resident*: from its first run
until `release_variables`, which must come before anything else can look at them.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from tensorflow.python.ops import gen_resource_variable_ops

from popart._compile import named
from tremula._core import _Job, _TracedStep

from . import seeds, system
from .enums import DeviceConnectionType, StochasticRoundingBehaviour
from .feeds import FEEDS, Transfers
from .tracing import Trace


class Update(NamedTuple):
    """An optimizer's trace, whose arguments are the gradients of the variables `trained`.

    The step that goes with it returns, after its own outputs, the loss and those gradients.
    """

    trace: Trace
    trained: list[Any]


class Loops(NamedTuple):
    """How often one run repeats a trace, and how its work is laid out."""

    replicas: int
    iterations: int = 1
    micro_batches: int = 1
    accumulation: str = "SUM"
    # Whether outputs return from every repetition, and not only from the last.
    keeps_all: bool = False
    overlaps_stages: bool = True
    # None leaves it to the configuration.
    offloads_state: bool | None = None
    placement: system.Placement = system.Placement()


class Recipe(NamedTuple):
    """What the bindings read. A function is its HLO and the names of what it captured."""

    function: tuple[bytes, list[str]]
    update: tuple[tuple[bytes, list[str]], list[str]] | None
    loops: Loops
    all_replicas: int
    identical_keys: bool
    norm_group_size: int
    generated: str | int | None
    off_chip_bytes: int | None
    # For an invalid operation, a division by zero and an overflow.
    traps: tuple[bool, bool, bool]
    rounds_only_identical: bool


_resident: "Executable | None" = None


def release_variables() -> None:
    """Brings TensorFlow's variables up to date."""
    global _resident
    executable, _resident = _resident, None
    if executable is not None:
        executable._write_back()


class Executable:
    """See the module."""

    def __init__(self, trace: Trace, update: Update | None, loops: Loops, name: str) -> None:
        self.loops = loops
        self._system = system.current()
        self._identical_keys = seeds.current().identical_replicas
        self._names: dict[int, str] = {}
        self._captured: dict[str, Any] = {}
        settings = self._system.settings(
            has_stages=len(trace.found.stages) > 1,
            overlaps=loops.overlaps_stages,
            placement=loops.placement,
        )
        self.step = _TracedStep(self._recipe(trace, update), named(settings, name))
        self._variables = self.step.variables()
        # The memory of each variable when it last agreed with the device's copy. While this refers
        # to it, TensorFlow puts any new value elsewhere.
        self._agreed: dict[str, NDArray[Any]] = {}
        self._seeds: seeds.Seeds | None = None

    def is_for(self, loops: Loops) -> bool:
        """Whether this is what would be compiled now for `loops`."""
        now = (loops, system.current(), seeds.current().identical_replicas)
        return now == (self.loops, self._system, self._identical_keys)

    def takes_data(self) -> bool:
        """Whether a run reads its infeeds."""
        return self._system.flags.generated is None and not self._only_compiles()

    def drops_outfeeds(self) -> bool:
        """Whether the flags keep what is fed out from the host."""
        return self._system.flags.drops_outfeeds

    def run(self, ready: Transfers, refill: Callable[[str], Transfers]) -> list[NDArray[Any]]:
        """Runs once, and gives each output as `[repetition, replica, ..]`.

        `refill` is given the name of an infeed that has used up what was `ready`.
        """
        if self._system["device_connection.type"] is DeviceConnectionType.NEVER:
            raise RuntimeError("The program is compiled, but cannot run: the connection is NEVER")
        stored = self._zeros() if self._only_compiles() else self._execute(ready, refill)
        feeds = defaultdict(list)
        for stream, array in stored:
            feeds[stream.rpartition("/")[0]].append(array)
        outputs = feeds.pop("output", [])
        for name, arrays in feeds.items():
            if (queue := FEEDS.get(name)) is not None:
                queue._deliver([x[:0] for x in arrays] if self.drops_outfeeds() else arrays)
        return outputs

    def _recipe(self, trace: Trace, update: Update | None) -> Recipe:
        def named(tensors: Sequence[Any]) -> list[str]:
            for tensor in tensors:
                # A handle has its variable's name, which need not be unique.
                own = str(getattr(tensor, "_name", None) or "variable").removesuffix(":0")
                name = self._names.setdefault(id(tensor), f"{own} #{len(self._names)}")
                self._captured[name] = tensor
            return [self._names[id(tensor)] for tensor in tensors]

        def function(trace: Trace) -> tuple[bytes, list[str]]:
            return trace.hlo, named(trace.captured())

        config, offloads = self._system, self.loops.offloads_state
        if offloads is None:
            offloads = config["device_connection.enable_remote_buffers"]
        return Recipe(
            function=function(trace),
            update=update and (function(update.trace), named([x.handle for x in update.trained])),
            loops=self.loops,
            all_replicas=self.loops.replicas * config.processes(),
            identical_keys=self._identical_keys,
            norm_group_size=config["norms.experimental.distributed_batch_norm_replica_group_size"],
            generated=config.flags.generated,
            off_chip_bytes=config["optimizations.minimum_remote_tensor_size"] if offloads else None,
            traps=(config.behaviour("inv"), config.behaviour("div0"), config.behaviour("oflo")),
            rounds_only_identical=(
                config.rounding() is StochasticRoundingBehaviour.REPLICA_IDENTICAL_ONLY
            ),
        )

    def _only_compiles(self) -> bool:
        connection = self._system["device_connection.type"]
        return connection in (DeviceConnectionType.PRE_COMPILE, DeviceConnectionType.NEVER)

    def _zeros(self) -> list[tuple[str, NDArray[Any]]]:
        loops = self.loops
        count = loops.iterations * loops.micro_batches if loops.keeps_all else 1
        return [
            (name, np.zeros((count, loops.replicas, *shape), dtype))
            for name, (dtype, shape) in self.step.outgoing()
        ]

    def _execute(
        self, ready: Transfers, refill: Callable[[str], Transfers]
    ) -> list[tuple[str, NDArray[Any]]]:
        global _resident
        if _resident is not self:
            release_variables()
            self._take_changes()
        self._take_seed()
        _resident = self
        try:
            return self.step.run(ready, lambda stream: refill(stream.rpartition("/")[0]))
        except BaseException:
            # A run that stops half way leaves no one state, so TensorFlow's last values stand.
            if self.step.is_interrupted:
                _resident = None
                self._agreed.clear()
            raise

    def _memory_of(self, name: str, dtype: str) -> NDArray[Any]:
        tensor = self._captured[name]
        if tensor.dtype == tf.resource:
            tensor = gen_resource_variable_ops.read_variable_op(tensor, dtype)
        # `_numpy` shares the memory of any tensor but a scalar.
        shared = tensor if tensor.ndim else tf.raw_ops.Reshape(tensor=tensor, shape=[1])
        memory: NDArray[Any] = shared._numpy().reshape(tuple(tensor.shape))
        return memory

    def _take_changes(self) -> None:
        for name, dtype, _, _ in self._variables:
            memory, agreed = self._memory_of(name, dtype), self._agreed.get(name)
            if agreed is None or memory.ctypes.data != agreed.ctypes.data:
                self.step.write(name, memory)
                self._agreed[name] = memory

    def _write_back(self) -> None:
        for name, dtype, is_written, _ in self._variables:
            if is_written:
                value = tf.convert_to_tensor(self.step.read(name))
                gen_resource_variable_ops.assign_variable_op(self._captured[name], value)
                self._agreed[name] = self._memory_of(name, dtype)

    def _take_seed(self) -> None:
        if self._seeds is seeds.current():
            return
        self._seeds = seeds.current()
        seed = np.array(self._seeds.draw(), np.uint64)
        # Replicas that train together must round their weights alike.
        if self._system.processes() > 1 and self.step.has_collectives:
            seed = _Job.broadcast(seed, 0)
        self.step.set_seed(int(seed))
