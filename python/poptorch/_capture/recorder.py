"""The dispatch mode that turns each ATen call into calls of the record."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, NoReturn

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from .._host_calls import HostCall
from .._strategies import Placement
from ..poptorch_core import Error
from . import schemas
from .aliases import View, unseen_write
from .graph import OPERATORS, Graph, Value
from .places import current_module, current_place
from .rewrites import REWRITES
from .stand_ins import StandIns, map_tensors

ACTIVE: contextvars.ContextVar["Recorder | None"] = contextvars.ContextVar("recorder", default=None)

_NOT_COMPUTING = ("prim", "profiler")


class Recorder(TorchDispatchMode):
    """Runs nothing. Each op gives tensors without data, whose values are in `graph`."""

    def __init__(self, boundary: FrameType, excludes: Sequence[str], placement: Placement) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph()
        self.tensors = StandIns(self.graph, self.report)
        self.placement = placement
        # What cannot be compiled, in order and without repeats.
        self.problems: dict[str, None] = {}
        self.losses: list[tuple[Value, str]] = []
        # What to print after each call: a title, a value, and whether its gradient too.
        self.prints: list[tuple[str, Value, bool]] = []
        self.host_calls: list[HostCall] = []
        self.strides_groups = False
        # The path of each module, by its id.
        self.module_paths: dict[int, str] = {}
        self._boundary, self._excludes = boundary, excludes
        # The op that the model called, and then those that it is being decomposed through.
        self._ops: list[OpOverload] = []
        self._has_gradient = True

    def report(self, problem: str) -> None:
        """Notes something that cannot be compiled. Recording goes on, to find the rest."""
        self.problems[f"{problem}, at {self.graph.place}"] = None

    def refusal(self) -> Error:
        listed = "".join(f"\n  - {problem}" for problem in self.problems)
        location = next(iter(self.problems)).rpartition(", at ")[2]
        return Error(f"Tremula cannot compile this model:{listed}", location=location)

    def give_up(self, problem: str) -> NoReturn:
        self.report(problem)
        raise self.refusal()

    def locate(self) -> None:
        """Takes note of the line and the gradient mode of what the model calls now."""
        self.graph.place = current_place(self._boundary, self._excludes)
        self.graph.module = current_module(self._boundary, self.module_paths)
        self._has_gradient = torch.is_grad_enabled()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Lets one of PopTorch's own ops add to the record directly."""
        self.locate()
        self.graph.stage = self.placement.stage_of_next_op(self.graph.place)
        with _disable_current_modes():
            yield

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if op.namespace in _NOT_COMPUTING:
            return op(*args, **(kwargs or {}))
        if not self._ops:
            self.locate()
            self.graph.stage = self.placement.stage_of_next_op(self.graph.place)
        self._ops.append(op)
        try:
            return self._call(op, args, kwargs or {})
        finally:
            self._ops.pop()

    def _call(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = schemas.name_of(op)
        if name in REWRITES:
            with self:
                result = REWRITES[name](self, *schemas.by_name(op, args, kwargs).values())
            if result is not NotImplemented:
                return result
        if name in OPERATORS:
            return self.record(op, args, kwargs)
        if schemas.written(op) and (form := schemas.functional_form(op)):
            return self._write_results(op, form, args, kwargs)
        if schemas.depends_on_values(op) and not op._can_decompose():
            return self._on_constants(op, args, kwargs)
        # A primitive may be implemented by the very op that was decomposed into it.
        is_circular = op in self._ops[:-1] and self._ops[-2].namespace == "prims"
        for decomposition in [] if is_circular else schemas.decompositions(op):
            with self:
                result = decomposition(*args, **kwargs)
            if result is not NotImplemented:
                return result
        self.report(f"the op {self._describe(op)}")
        return self.record(op, args, kwargs)

    def _describe(self, op: OpOverload) -> str:
        inner, outer = schemas.name_of(op), schemas.name_of(self._ops[0])
        return inner if inner == outer else f"{inner}, which {outer} needs"

    def record(
        self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], **extra: Any
    ) -> Any:
        """Adds `op` as it is, with any `extra` arguments, and gives its results."""
        name, arguments = schemas.name_of(op), schemas.by_name(op, args, kwargs)
        results = self.tensors.infer(op, args, kwargs)
        if op.is_view and name in OPERATORS:
            return self._view(name, arguments, results)
        tensors = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
        made = iter(self.add(name, arguments | extra, tensors))
        return map_tensors(lambda _: next(made), results)

    def add(self, op: str, arguments: dict[str, Any], types: Sequence[Any]) -> list[torch.Tensor]:
        """Adds a call on tensors. Its results are like `types`, which are tensors or values."""
        if any(like.dtype.is_complex for like in types):
            self.report("complex numbers")
        operands = {name: map_tensors(self.tensors.read, x) for name, x in arguments.items()}
        values = [self._as_autograd_sees(x) for x in self.graph.add(op, operands, types)]
        return [self.tensors.holding(*pair) for pair in zip(values, types, strict=True)]

    def _as_autograd_sees(self, value: Value) -> Value:
        return value if self._has_gradient else self.graph.detached(value)

    def _view(self, name: str, arguments: dict[str, Any], result: torch.Tensor) -> torch.Tensor:
        parent = self.tensors.alias_of(arguments.pop("self"))
        if name == "as_strided":
            parent, arguments["storage_offset"] = (
                parent.owner.in_memory_order(),
                result.storage_offset(),
            )
        view = View(parent, name, arguments, result)
        self.tensors.bind(result, view if self._has_gradient else View(view, "detach", {}, result))
        return result

    def _write_results(
        self, op: OpOverload, form: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Computes what an in-place op or one with `out=` would write, and writes it."""
        names, arguments = schemas.written(op), schemas.by_name(op, args, kwargs)
        with self:
            rest = {name: x for name, x in kwargs.items() if name not in names}
            results = tree_leaves(form(*schemas.positional(op, args), **rest))
        targets = [arguments[name] for name in names]
        changes_shape = torch.Tag.inplace_view in op.tags
        for target, result in zip(tree_leaves(targets), results, strict=True):
            if changes_shape or (target.shape != result.shape and names[0] in kwargs):
                self.tensors.become(target, result)
            else:
                self.write(target, result)
        return None if not op._schema.returns else targets[0] if len(names) == 1 else tuple(targets)

    def write(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if target.shape != source.shape or not torch.can_cast(source.dtype, target.dtype):
            what, where = (f"{x.dtype} of shape {list(x.shape)}" for x in (source, target))
            raise RuntimeError(f"a result that is a {what} cannot be written to a {where}")
        alias = self.tensors.alias_of(target)
        if alias.owner.protection:
            self.report(f"a write to {alias.owner.protection}")
        elif alias.owner.depth < self.graph.depth:
            self.report("a write, within for_loop or cond, to a tensor from outside it")
        value = self.graph.cast(self.tensors.read(source), target.dtype)
        alias.write(value if self._has_gradient else unseen_write(self.graph, alias.read(), value))

    def contents(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The elements of a tensor that is computed from constants alone."""
        with _disable_current_modes():
            known = self.graph.evaluate(self.tensors.read(tensor))
            return known if known is None else known.to(tensor.dtype)

    def _on_constants(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A branch or a shape may depend on constants, but on nothing that varies."""
        known = map_tensors(self.contents, args)
        if sum(x is None for x in tree_leaves(known)) == sum(x is None for x in tree_leaves(args)):
            return map_tensors(self.tensors.constant, op(*known, **kwargs))
        gives_number = torch.Tag.data_dependent_output in op.tags
        what = "a branch or a Python number" if gives_number else "a shape"
        self.report(f"{what} that depends on a tensor's values ({schemas.name_of(self._ops[0])})")
        ones = map_tensors(lambda x: torch.ones(x.shape, dtype=x.dtype), args)
        return map_tensors(self.tensors.unknown, op(*ones, **kwargs))

    def mark_loss(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor equal to `tensor` that is a loss, and that later losses will know as one."""
        with self.paused():
            value = self.graph.apply("alias", self.tensors.read(tensor))
            self.losses.append((value, self.graph.place))
            marked = replace(value, losses=value.losses | {value.id})
            return self.tensors.holding(marked, tensor)
