"""The record of a forward pass: calls over values that never change."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import torch

from popart import _native

from .._tensors import NamedType, elements, empty, memory, named_type

# The family of each op that Rust imports, by a name such as `add.Tensor` or `relu`.
OPERATORS = {name: family for family, name in _native.aten_ops()}

# These are made of built-in types alone, as they are also what an exported file holds.
# The number, the name, the type, and "data", "variable" or a constant's elements.
Source: TypeAlias = tuple[int, str, NamedType, str | bytes]
# The op, its arguments, its results, its place in the source and its stage.
Call: TypeAlias = tuple[str, dict[str, Any], list[tuple[int, NamedType]], str, int | None]


class Record(NamedTuple):
    """A forward pass, as the bindings read it."""

    sources: list[Source]
    calls: list[Call]
    outputs: list[tuple[str, int]]
    updates: list[tuple[str, int]]
    # The parameters that the optimizer may change.
    trained: list[str]


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor of the record, and what is known of its history."""

    id: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    # Whether a gradient can flow from it to a trained parameter.
    is_active: bool = False
    # What would make that gradient differ from PyTorch's.
    faults: frozenset[str] = frozenset()
    # The losses that it was computed from.
    losses: frozenset[int] = frozenset()
    is_constant: bool = False

    def with_fault(self, fault: str) -> "Value":
        return replace(self, is_active=True, faults=self.faults | {fault})


class Body(NamedTuple):
    """The calls under a loop or a condition."""

    parameters: list[Value]
    calls: list[Call]
    outputs: list[Value]


Typed: TypeAlias = Value | torch.Tensor


def _values_in(argument: Any) -> Iterator[Value]:
    if isinstance(argument, Value):
        yield argument
    elif isinstance(argument, Body):
        yield from argument.outputs
    elif isinstance(argument, list | tuple):
        for item in argument:
            yield from _values_in(item)


def _encoded(argument: Any) -> Any:
    """A tensor becomes `(number,)` and a body a dict. Devices, types and the like are dropped."""
    if isinstance(argument, Value):
        return (argument.id,)
    if isinstance(argument, Body):
        parameters, outputs = ([x.id for x in xs] for xs in (argument.parameters, argument.outputs))
        return {"parameters": parameters, "calls": argument.calls, "outputs": outputs}
    if isinstance(argument, list | tuple):
        return [_encoded(item) for item in argument]
    return argument if isinstance(argument, int | float | str) else None


def _reads_only_type(op: str, argument: str) -> bool:
    return argument == "self" and (op == "copy" or OPERATORS.get(op) == "New and random tensors")


class Graph:
    """A record in the making."""

    def __init__(self) -> None:
        self.sources: list[Source] = []
        self.calls: list[Call] = []
        # Where the calls that are added now come from, and where they run.
        self.place, self.module = "the model", ""
        self.stage: int | None = None
        # The number of loops and conditions around those calls.
        self.depth = 0
        # The available memory proportions of products, by how the core describes their places.
        self.memory_proportions: dict[str, float] = {}
        self._ids = itertools.count()
        self._constant_calls: dict[int, tuple[Call, list[Value]]] = {}

    def value(self, like: Typed, **history: Any) -> Value:
        """A new value with the type of `like`, which the caller has to define."""
        return Value(next(self._ids), like.dtype, tuple(like.shape), **history)

    def source(self, name: str, like: torch.Tensor, role: str, is_active: bool = False) -> Value:
        value = self.value(like, is_active=is_active)
        self.sources.append((value.id, name, named_type(value.dtype, value.shape), role))
        return value

    def constant(self, tensor: torch.Tensor) -> Value:
        value = self.value(tensor, is_constant=True)
        ty = named_type(value.dtype, value.shape)
        self.sources.append((value.id, "", ty, elements(tensor).tobytes()))
        return value

    def add(self, op: str, arguments: dict[str, Any], types: Sequence[Typed]) -> list[Value]:
        """Adds a call whose results have the given types."""
        operands = list(_values_in(list(arguments.values())))
        read = list(_values_in([x for k, x in arguments.items() if not _reads_only_type(op, k)]))
        active = [] if op == "detach" else [x for x in read if x.is_active]
        faults = frozenset().union(*(x.faults for x in active))
        losses = frozenset().union(*(x.losses for x in read))
        is_constant = op in OPERATORS and all(x.is_constant for x in operands)
        is_constant = is_constant and not op.endswith(".poptorch")

        def result(like: Typed) -> Value:
            if active and like.dtype.is_floating_point:
                return self.value(like, is_active=True, faults=faults, losses=losses)
            return self.value(like, losses=losses, is_constant=is_constant)

        results = [result(like) for like in types]
        encoded = {name: _encoded(argument) for name, argument in arguments.items()}
        declared = [(x.id, named_type(x.dtype, x.shape)) for x in results]
        place = f"{self.place} ({self.module})" if self.module else self.place
        self.calls.append((op, encoded, declared, place, self.stage))
        if is_constant:
            self._constant_calls.update({x.id: (self.calls[-1], operands) for x in results})
        return results

    def apply(self, op: str, x: Value, like: Typed | None = None, **arguments: Any) -> Value:
        """Adds a call on `x` with one result, of its type or that of `like`."""
        return self.add(op, {"self": x, **arguments}, [x if like is None else like])[0]

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return x if x.dtype == dtype else self.apply("_to_copy", x, replace(x, dtype=dtype))

    def detached(self, x: Value) -> Value:
        return self.apply("detach", x) if x.is_active else x

    def limit_memory(self, value: Value, proportion: float) -> None:
        """Gives a proportion to the last product that was made no later than `value`."""
        for op, _, results, place, _ in reversed(self.calls):
            if results[0][0] <= value.id and OPERATORS.get(op) == "Products and convolution":
                self.memory_proportions[f"{op.split('.')[0]} in {place}"] = proportion
                return

    @contextlib.contextmanager
    def body(self) -> Iterator[list[Call]]:
        """Diverts the calls that are added into a list of their own."""
        outer, self.calls = self.calls, []
        self.depth += 1
        try:
            yield self.calls
        finally:
            self.calls, self.depth = outer, self.depth - 1

    def evaluate(self, value: Value) -> torch.Tensor | None:
        """The elements of `value`, if they follow from constants alone."""
        if not value.is_constant:
            return None
        needed = self._ancestors([value])
        calls = {
            call[2][0][0]: call for call, _ in filter(None, map(self._constant_calls.get, needed))
        }
        sources = [source for source in self.sources if source[0] in needed]
        record = Record(sources, [calls[first] for first in sorted(calls)], [], [], [])
        tensor = empty(named_type(value.dtype, value.shape))
        return tensor if _native.evaluate(record, value.id, memory(tensor)) else None

    def _ancestors(self, values: Iterable[Value]) -> set[int]:
        found, pending = set(), list(values)
        while pending:
            id = pending.pop().id
            if id not in found and id in self._constant_calls:
                pending += self._constant_calls[id][1]
            found.add(id)
        return found
