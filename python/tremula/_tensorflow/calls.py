"""`IPUStrategy.run`: one compiled program for each function and kind of arguments."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import tensorflow as tf

from tremula._core import Error

from . import system, tracing
from .executable import Executable, Loops, release_variables
from .feeds import FEEDS, Infeed, Transfers, take


class Calls:
    """The programs that one strategy has compiled."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self._programs: dict[Hashable, _Program] = {}
        # The signatures that compile only with their integer scalars as constants.
        self._needs_constants: set[Hashable] = set()

    def run(self, function: Any, arguments: tuple[Any, Any]) -> Any:
        """Calls `function` on the device, with positional and named `arguments`."""
        leaves = [_prepared(leaf) for leaf in tf.nest.flatten(arguments)]
        structure = repr(tf.nest.map_structure(lambda _: None, arguments))
        signature = (function, structure, *(_kind_of(leaf, leaves) for leaf in leaves))
        scalars = {i: int(leaf) for i, leaf in enumerate(leaves) if _is_integer_scalar(leaf)}

        def program(constants: dict[int, int]) -> _Program:
            key = (signature, *constants.items())
            found = self._programs.get(key)
            found = found or _Program(self._strategy, function, arguments, leaves, set(constants))
            found.compile()
            self._programs[key] = found
            return found

        if signature not in self._needs_constants:
            try:
                plain = program({})
            except Error:
                # One of the scalars may be a shape, or the length of a loop.
                if not scalars:
                    raise
            else:
                return plain.run(leaves)
        specialised = program(scalars)
        self._needs_constants.add(signature)
        return specialised.run(leaves)


def _prepared(leaf: Any) -> Any:
    if isinstance(leaf, tf.data.Iterator):
        return Infeed(leaf)
    if isinstance(leaf, np.ndarray | np.generic):
        leaf = tf.convert_to_tensor(leaf)
    if isinstance(leaf, tf.Tensor):
        _refuse_float64(leaf, "input")
    return leaf


def _refuse_float64(tensor: Any, role: str) -> None:
    if tensor.dtype == tf.float64:
        raise TypeError(f"Unsupported data type for {role}: float64. Cast it to float32.")


def _is_integer_scalar(leaf: Any) -> bool:
    return isinstance(leaf, tf.Tensor) and leaf.dtype.is_integer and leaf.shape.rank == 0


def _kind_of(leaf: Any, leaves: list[Any]) -> Hashable:
    """What a trace depends on. A program keeps its first arguments alive, so ids stay unique."""
    if isinstance(leaf, tf.Tensor):
        return leaf.dtype, tuple(leaf.shape)
    if isinstance(leaf, Infeed):
        first_place = next(index for index, other in enumerate(leaves) if other is leaf)
        return repr(leaf.element_spec), first_place
    return repr(leaf) if isinstance(leaf, int | float | str | bytes | None) else id(leaf)


class _Program:
    def __init__(
        self,
        strategy: Any,
        function: Any,
        arguments: tuple[Any, Any],
        leaves: list[Any],
        constants: set[int],
    ) -> None:
        self._device = strategy.extended.ipu_device
        self._first_leaves = leaves
        self._places = [
            i for i, leaf in enumerate(leaves) if isinstance(leaf, tf.Tensor) and i not in constants
        ]

        def body(*tensors: Any) -> Any:
            given = dict(zip(self._places, tensors, strict=True))
            given |= {i: tf.constant(leaves[i].numpy()) for i in constants}
            filled = [given.get(i, leaf) for i, leaf in enumerate(leaves)]
            args, kwargs = tf.nest.pack_sequence_as(arguments, filled)
            return function(*args, **kwargs)

        specs = [tf.TensorSpec(leaves[i].shape, leaves[i].dtype) for i in self._places]
        self._trace = tracing.trace(strategy, body, specs)
        for output in self._trace.function.outputs:
            _refuse_float64(output, "output")
        self._executable: Executable | None = None

    def compile(self) -> Executable:
        loops = Loops(system.current().local_replicas(self._device, 1), overlaps_stages=False)
        if self._executable is None or not self._executable.is_for(loops):
            self._executable = Executable(self._trace, None, loops, "function")
        return self._executable

    def run(self, leaves: list[Any]) -> Any:
        executable = self.compile()
        replicas = executable.loops.replicas
        ready = {
            f"argument/{n}": [leaves[i]._numpy()] * replicas for n, i in enumerate(self._places)
        }
        # The trace knows the infeeds that it was first given.
        pairs = zip(self._first_leaves, leaves, strict=True)
        infeeds = {first.name: now for first, now in pairs if isinstance(first, Infeed)}

        def refill(name: str) -> Transfers:
            try:
                return take((infeeds.get(name) or FEEDS[name]).iterator, name, replicas)
            except StopIteration:
                raise tf.errors.OutOfRangeError(None, None, "An infeed ran out of data") from None

        try:
            outputs = executable.run(ready, refill)
        finally:
            release_variables()
        return self._trace.structured([tf.convert_to_tensor(array[0, 0]) for array in outputs])
