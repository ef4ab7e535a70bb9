"""The interface of `onnx.backend`, which ONNX's conformance tests drive. It needs `onnx`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.base import BackendRep, namedtupledict

from tremula._core import Error, Session

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_SESSION_ARGUMENTS = ("threads", "cache_dir", "options")


class _Prepared(BackendRep):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._outputs = [output.name for output in session.outputs]
        self._results: Any = namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes the inputs in order, by name, or alone. The results have positions and names."""
        named = _by_name([x.name for x in self._session.inputs], inputs)
        results = self._session.run({name: _unwrapped(x) for name, x in named.items()})
        outputs: tuple[Any, ...] = self._results(*(results[name] for name in self._outputs))
        return outputs


def _by_name(names: list[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) > len(names):
        raise Error(f"{len(values)} inputs are given, but only {names} are taken")
    return dict(zip(names, values, strict=False))


def _unwrapped(value: Any) -> Any:
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def supports_device(device: str) -> bool:
    """Whether `device` is the CPU."""
    return device.partition(":")[0] == "CPU"


def prepare(model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
    """Opens a model. Of the keywords, only those that `tremula.Session` has mean anything."""
    if not supports_device(device):
        raise Error(f"the device must be 'CPU', not {device!r}")
    arguments = {name: kwargs[name] for name in _SESSION_ARGUMENTS if name in kwargs}
    return _Prepared(Session(model, **arguments))


def is_compatible(model: Any, device: str = "CPU", **kwargs: Any) -> bool:
    """Whether the model can be opened. `prepare` says why not."""
    try:
        prepare(model, device, **kwargs)
    except Error:
        return False
    return True


def run_model(model: Any, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
    """Opens a model and runs it once."""
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Any,
    device: str = "CPU",
    outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Runs one node in `opset_version`, which defaults to the newest. Output types are inferred."""
    named = _by_name([name for name in node.input if name], inputs)
    declared = [_declared(name, value) for name, value in named.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    newest = onnx.defs.onnx_opset_version() if node.domain in ("", "ai.onnx") else 1
    opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", newest))
    graph = helper.make_graph([node], "node", declared, outputs)
    return run_model(helper.make_model(graph, opset_imports=[opset]), named, device, **kwargs)


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    """Tensors need no declaration, but the other kinds of value do."""
    if value is None:
        return helper.make_value_info(name, helper.make_optional_type_proto(onnx.TypeProto()))
    if isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value):
        return helper.make_value_info(name, helper.make_sequence_type_proto(onnx.TypeProto()))
    return helper.make_empty_tensor_value_info(name)
