"""PopTorch's own ops. Outside compilation each is plain PyTorch."""

import contextlib
import contextvars
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from popart._estimate import own_proportion

from ._capture.graph import Body
from ._capture.recorder import ACTIVE, Recorder
from ._host_calls import HostCall
from ._strategies import require
from .enums import MatMulSerializationMode, OverlapMode
from .poptorch_core import Error

_T = TypeVar("_T")


def isRunningOnIpu() -> bool:
    """Whether the model is being compiled."""
    return ACTIVE.get() is not None


def identity_loss(x: Tensor, reduction: str) -> Tensor:
    """Reduces `x` by "sum", "mean" or "none", and makes that the loss."""
    require(reduction in ("sum", "mean", "none"), f"Unsupported reduction type {reduction!r}")
    loss: Tensor = x if reduction == "none" else getattr(x, reduction)()
    recorder = ACTIVE.get()
    return recorder.mark_loss(loss) if recorder else loss


def _checkpoint(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return type(x)(map(_checkpoint, x))
    recorder = ACTIVE.get()
    if recorder is None or not isinstance(x, Tensor):
        return x
    with recorder.paused():
        return recorder.add("checkpoint.poptorch", {"self": x}, [x])[0]


def recomputationCheckpoint(*tensors: Any) -> Any:
    """Gives its arguments, which are kept while what lies between such points is recomputed."""
    return _checkpoint(tensors[0] if len(tensors) == 1 else tensors)


def serializedMatMul(
    lhs: Tensor,
    rhs: Tensor,
    mode: MatMulSerializationMode,
    factor: int = 0,
    keep_precision: bool = False,
) -> Tensor:
    """`lhs @ rhs`. The kernel works in slices that fit its caches, whatever `factor` is."""
    require(isinstance(mode, MatMulSerializationMode), f"{mode!r} is no MatMulSerializationMode")
    require(isinstance(factor, int), f"the factor {factor!r} is no integer")
    return lhs @ rhs


def nop(tensor: Tensor) -> Tensor:
    """Gives `tensor`."""
    return tensor


def set_available_memory(tensor: Tensor, available_memory_proportion: float) -> Tensor:
    """Gives `tensor`. In the IPU estimate, the product that it comes from has the proportion."""
    recorder, proportion = ACTIVE.get(), own_proportion(available_memory_proportion)
    if recorder is not None and proportion is not None and isinstance(tensor, Tensor):
        recorder.graph.limit_memory(recorder.tensors.alias_of(tensor).owner.value, proportion)
    return tensor


def set_overlap_for_input(input_tensors: _T, mode: OverlapMode) -> _T:
    """Gives its tensors. A copy from the host is a copy in memory, with nothing to overlap."""
    require(isinstance(mode, OverlapMode), f"{mode!r} is no OverlapMode")
    return input_tensors


def set_overlap_for_output(output_tensors: _T, mode: OverlapMode) -> _T:
    """Gives its tensors, as `set_overlap_for_input` does."""
    return set_overlap_for_input(output_tensors, mode)


class NameScope(contextlib.nullcontext[None]):
    """A context without effect. Errors name an op by its source line."""

    def __init__(self, name: str) -> None:
        require(isinstance(name, str), f"the name {name!r} is no string")
        super().__init__()


class Attribute(contextlib.nullcontext[None]):
    """A context without effect: its attributes steer the IPU's code generation."""

    def __init__(self, **kwargs: dict[str, Any]) -> None:
        super().__init__()


class MultiConv(contextlib.nullcontext[None]):
    """A context without effect. Each convolution uses all threads, one after another."""

    def _ignored(self, value: Any) -> "MultiConv":
        return self

    availableMemoryProportions = partialsTypes = enableConvDithering = _ignored
    planType = perConvReservedTiles = cycleBackOff = _ignored


# The ops of PopART plug-ins that are known, by domain and name.
_CUSTOM_OPS: dict[tuple[str, str], Callable[..., list[Tensor]]] = {
    ("ai.graphcore", "RemapCE"): lambda x: [x.clone()],
}


def custom_op(
    inputs: Sequence[Tensor],
    name: str,
    domain: str,
    domain_version: int,
    example_outputs: Sequence[Tensor],
    attributes: dict[str, Any] | None = None,
) -> list[Tensor]:
    """The results of a well-known PopART plug-in. C++ code for the IPU cannot be loaded."""
    if (domain, name) in _CUSTOM_OPS:
        return _CUSTOM_OPS[domain, name](*inputs)
    known = ", ".join(f"{domain}.{name}" for domain, name in _CUSTOM_OPS)
    problem = f"the custom op {domain}.{name} (the known ones are {known})"
    if (recorder := ACTIVE.get()) is None:
        raise Error(f"Tremula cannot run {problem}")
    recorder.locate()
    recorder.report(problem)
    return [torch.zeros_like(example) for example in example_outputs]


def ipu_print_tensor(
    tensor: Tensor, title: str = "", print_gradient: bool = True, **formatting: Any
) -> Tensor:
    """Gives `tensor`. A compiled model prints it, and its gradient, when the call ends."""
    if (recorder := ACTIVE.get()) is None:
        return tensor
    with recorder.paused():
        (copy,) = recorder.add("alias", {"self": tensor}, [tensor])
        if recorder.graph.depth:
            recorder.report("ipu_print_tensor within for_loop or cond")
        recorder.prints.append((title, recorder.tensors.read(copy), print_gradient))
    return copy


def _listed(results: Any) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def _body(
    recorder: Recorder, function: Callable[..., Any], args: Sequence[Any], carries: bool
) -> Body:
    """Records `function` apart. If it `carries` its arguments, they are its parameters."""
    graph, tensors = recorder.graph, recorder.tensors
    with graph.body() as calls:
        with recorder.paused():
            # Any of them may come to need a gradient in a later round.
            may_train = bool(tensors.trained)
            parameters = [
                graph.value(x, is_active=may_train and x.is_floating_point())
                for x in (args if carries else [])
            ]
            args = [tensors.holding(x) for x in parameters] if carries else args
        results = _listed(function(*args))
        with recorder.paused():
            return Body(parameters, calls, [tensors.read(x) for x in results])


def _types(values: Sequence[Any]) -> list[tuple[torch.dtype, list[int]]]:
    return [(x.dtype, list(x.shape)) for x in values]


def for_loop(count: int, body: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
    """Calls `body` on `inputs`, and then on its own results, `count` times in all."""
    if not isinstance(inputs, list) or not all(isinstance(x, Tensor) for x in inputs):
        raise ValueError("the inputs of for_loop must be a list of tensors")
    if (recorder := ACTIVE.get()) is None or count < 1:
        for _ in range(count):
            inputs = _listed(body(*inputs))
        return inputs
    recorded = _body(recorder, body, inputs, carries=True)
    if (found := _types(recorded.outputs)) != _types(inputs):
        raise Error(f"the body of for_loop takes {_types(inputs)} but returns {found}")
    with recorder.paused():
        arguments = {"count": count, "carried": inputs, "body": recorded}
        return recorder.add("for_loop.poptorch", arguments, recorded.outputs)


def cond(
    condition: Tensor,
    then_body: Callable[..., Any],
    then_inps: Sequence[Tensor],
    else_body: Callable[..., Any],
    else_inps: Sequence[Tensor],
) -> list[Tensor]:
    """The results of one of the bodies on its inputs. Only that one runs."""
    if (recorder := ACTIVE.get()) is None or not isinstance(condition, Tensor):
        return _listed(then_body(*then_inps) if condition else else_body(*else_inps))
    then = _body(recorder, then_body, then_inps, carries=False)
    otherwise = _body(recorder, else_body, else_inps, carries=False)
    if (types := _types(then.outputs)) != _types(otherwise.outputs):
        raise Error(f"the branches of cond return {types} and {_types(otherwise.outputs)}")
    with recorder.paused():
        arguments = {"condition": condition, "then": then, "otherwise": otherwise}
        return recorder.add("cond.poptorch", arguments, then.outputs)


class CPU:
    """A function of tensors that runs in Python, in the middle of a step. No gradient passes it."""

    def __init__(self, layer_to_call: Callable[..., Any], ID: str) -> None:
        self._function, self._name = layer_to_call, ID

    def __call__(self, *inputs: Tensor) -> Any:
        if (recorder := ACTIVE.get()) is None:
            return self._function(*inputs)
        with recorder.paused(), torch._C.DisableTorchFunction():
            # The function alone knows the types of its results.
            zeros = [torch.zeros(x.shape, dtype=x.dtype) for x in inputs]
            examples = contextvars.Context().run(self._function, *zeros)
            types = [recorder.graph.value(x) for x in _listed(examples)]
            operands = [recorder.graph.detached(recorder.tensors.read(x)) for x in inputs]
            results = recorder.add(
                "on_host.poptorch", {"name": self._name, "inputs": operands}, types
            )
            recorder.host_calls.append(
                HostCall(self._name, self._function, len(inputs), len(types))
            )
        return results[0] if isinstance(examples, Tensor) else tuple(results)


def dynamic_slice(tensor: Tensor, dim: int, start: Tensor, size: int, step: int) -> Tensor:
    """Every `step`-th of the `size` elements along `dim` from `start`, which is a tensor."""
    if (recorder := ACTIVE.get()) is None:
        block = tensor.narrow(dim, int(start), size)
    else:
        like = tensor.narrow(dim, 0, size)
        with recorder.paused():
            arguments = {"self": tensor, "dim": dim, "start": start}
            (block,) = recorder.add("dynamic_slice.poptorch", arguments, [like])
    return block[(slice(None),) * (dim % tensor.dim()) + (slice(None, None, step),)]


def dynamic_update(input: Tensor, src: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    """`input` with the `size` elements along `dim` from `start` replaced by `src`."""
    if src.shape != input.narrow(dim, 0, size).shape:
        raise Error(f"{list(src.shape)} is not {size} slices of {list(input.shape)} along {dim}")
    if (recorder := ACTIVE.get()) is None:
        return input.slice_scatter(src, dim, int(start), int(start) + size)
    with recorder.paused():
        arguments = {"self": input, "src": src, "dim": dim, "start": start}
        return recorder.add("dynamic_update.poptorch", arguments, [input])[0]
