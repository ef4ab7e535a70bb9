"""Recording a whole model: its inputs, its variables, its results and its loss."""

import dataclasses
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase
from torch.utils._pytree import tree_map

from .._host_calls import HostCall
from .._logging import logger
from .._strategies import Placement
from ..options import Options
from ..poptorch_core import Error
from .aliases import Owner
from .graph import Graph, Record, Value
from .groups import own_groups
from .recorder import Recorder
from .surroundings import recording, unchanged

LOSS = "loss"


@dataclass
class Capture:
    """A forward pass, and what its host has to know of it."""

    record: Record
    # What `forward` returned, with a tensor that holds `i` in place of the output `output/i`.
    results: Any
    # The input `i` that is changed in place has the output `changed/i`.
    changed_inputs: list[int]
    # The title of each output `print/i`, and whether its gradient is printed too.
    prints: list[tuple[str, bool]]
    # The buffers that the model's own code writes to.
    written_buffers: list[str]
    # The IPU of each stage.
    ipus: list[int]
    host_calls: list[HostCall]
    # For the IPU estimate. A file of the first release has none.
    memory_proportions: dict[str, float] = dataclasses.field(default_factory=dict)


def named_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers. One that is tied has its first name."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    first_names = {id(tensor): name for name, tensor in reversed(tensors)}
    return {name: tensor for name, tensor in tensors if first_names[id(tensor)] == name}


def capture(
    model: torch.nn.Module,
    call: Callable[[list[torch.Tensor]], Any],
    inputs: Sequence[torch.Tensor],
    options: Options,
    trained: Collection[torch.Tensor] | None,
) -> Capture:
    """Records `call` on tensors like `inputs`. Without `trained` tensors it needs no loss."""
    placement = Placement(options.execution_strategy)
    recorder = Recorder(sys._getframe(), options.source_location_excludes, placement)
    recorder.strides_groups = bool(options._Popart.options.get("groupNormStridedChannelGrouping"))
    if not options.exists("module_namescope_enabled"):
        recorder.module_paths = {id(module): path for path, module in model.named_modules()}
    graph, tensors = recorder.graph, recorder.tensors
    tensors.names = {id(tensor): name for name, tensor in named_tensors(model).items()}
    tensors.trained = {id(tensor) for tensor in trained or () if tensor.requires_grad}
    values = [graph.source(f"input/{index}", x, "data") for index, x in enumerate(inputs)]
    stand_ins = [tensors.holding(value) for value in values]
    owners = [tensors.alias_of(stand_in).owner for stand_in in stand_ins]
    with own_groups(model, recorder, options, trained is not None), unchanged(model):
        returned = _run(recorder, lambda: call(stand_ins))

    outputs: list[Value] = []

    def add_output(tensor: torch.Tensor) -> int:
        outputs.append(tensors.read(tensor))
        return len(outputs) - 1

    results = _numbered(returned, add_output)
    named = [(f"output/{index}", _narrowed(graph, x)) for index, x in enumerate(outputs)]
    changed = [index for index, owner in enumerate(owners) if _is_written(owner)]
    named += [(f"changed/{index}", owners[index].value) for index in changed]
    named += [(f"print/{index}", x) for index, (_, x, _) in enumerate(recorder.prints)]
    if trained is not None:
        named.append((LOSS, _loss(recorder, model)))
    recorder.problems.update(dict.fromkeys(tensors.sharing_memory(named_tensors(model).values())))
    if recorder.problems:
        raise recorder.refusal()

    updates = [(name, x.value.id) for name, x in tensors.variables.items() if _is_written(x)]
    active = [name for name, owner in tensors.variables.items() if owner.first.is_active]
    record = Record(
        graph.sources, graph.calls, [(name, x.id) for name, x in named], updates, active
    )
    written = [name for name, _ in updates if not _belongs_to_norm(model, name)]
    prints = [(title, gradient and x.is_active) for title, x, gradient in recorder.prints]
    return Capture(
        record,
        results,
        changed,
        prints,
        written,
        placement.ipus or [0],
        recorder.host_calls,
        graph.memory_proportions,
    )


def _run(recorder: Recorder, forward: Callable[[], Any]) -> Any:
    try:
        with recording(recorder):
            return forward()
    except Exception:
        # It ran on with made-up results, so the first problem is the likely cause.
        if recorder.problems:
            raise recorder.refusal() from None
        raise


def _is_written(owner: Owner) -> bool:
    return owner.value is not owner.first


def _has_backward_hooks(module: Any) -> bool:
    """Its own, or those that were registered for all modules."""
    return any(module._get_backward_hooks()) or bool(module._get_backward_pre_hooks())


def _belongs_to_norm(model: torch.nn.Module, name: str) -> bool:
    return isinstance(model.get_submodule(name.rpartition(".")[0]), _NormBase)


def _narrowed(graph: Graph, output: Value) -> Value:
    return graph.cast(output, torch.int32) if output.dtype is torch.int64 else output


def map_results(function: Callable[[Any], Any], results: Any) -> Any:
    """`results` with `function` applied to each leaf. A dataclass is no leaf."""
    # The common cases come first, as this runs in every call.
    if isinstance(results, torch.Tensor):
        return function(results)
    if type(results) in (tuple, list):
        return type(results)([map_results(function, item) for item in results])

    def visit(leaf: Any) -> Any:
        if not dataclasses.is_dataclass(leaf) or isinstance(leaf, type):
            return function(leaf)
        names = [field.name for field in dataclasses.fields(leaf) if field.init]
        return replace(leaf, **{x: map_results(function, getattr(leaf, x)) for x in names})

    return tree_map(visit, results)


def _numbered(results: Any, number: Callable[[torch.Tensor], int]) -> Any:
    def numbered(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return torch.tensor(number(leaf))
        if leaf is None or isinstance(leaf, int | float | str):
            return leaf
        logger.warning("forward returns a %s, which comes back as None", type(leaf).__name__)
        return None

    return map_results(numbered, results)


def _loss(recorder: Recorder, model: torch.nn.Module) -> Value:
    """The one loss that feeds no other, as a float32 scalar."""
    feeding = frozenset().union(*(loss.losses for loss, _ in recorder.losses))
    final = [(loss, place) for loss, place in recorder.losses if loss.id not in feeding]
    # One that no gradient can flow from is only a metric.
    final = [(loss, place) for loss, place in final if loss.is_active] or final
    if len(final) != 1 and recorder.problems:
        raise recorder.refusal()
    if not final:
        raise Error("Couldn't find a loss in graph: use a PyTorch loss, or poptorch.identity_loss")
    if len(final) > 1:
        places = ", ".join(place for _, place in final)
        raise Error(
            f"Multiple independent losses found, at {places}: combine them and pass the result to "
            "poptorch.identity_loss"
        )
    ((loss, recorder.graph.place),) = final
    hooked = (path for path, x in model.named_modules() if _has_backward_hooks(x))
    hooks = [f"a backward hook, at the module {path or type(model).__name__}" for path in hooked]
    recorder.problems.update(dict.fromkeys([*sorted(loss.faults), *hooks]))
    return recorder.graph.apply("sum", loss, replace(loss, dtype=torch.float32, shape=()))
