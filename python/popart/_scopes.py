"""What a builder attaches to nodes: by scope to those to come, or by their outputs to old ones."""

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from . import _native
from ._enums import RecomputeType
from ._exceptions import popart_exception
from ._settings import TensorLocation

# One output of a node, or all of them.
Outputs = str | Iterable[str]

# The original's names, so that its models and ours can be exchanged.
VIRTUAL_GRAPH, PIPELINE_STAGE, PHASE = "__ipu_number", "__pipeline_stage", "__execution_phase"
RECOMPUTE, COMM_GROUP = "__recompute_output_in_backward_pass", "__collectiveCommGroup"
_PARTIALS = "__partials_type"
_SERIALIZATIONS = ("input_channels", "reducing_dim", "output_channels", "none")


def _ids(outputs: Outputs) -> list[str]:
    return [outputs] if isinstance(outputs, str) else sorted(outputs)


def _getter(kind: type, is_vector: bool) -> Any:
    noun = {int: "an integer", float: "a float", str: "a string"}[kind] + " vector" * is_vector

    def get(self: "Scopes", attributeName: str, nodeOutputNames: Outputs) -> Any:
        value = self._attribute(attributeName, nodeOutputNames)
        elements = value if isinstance(value, list) else [value]
        if isinstance(value, list) != is_vector or not all(type(x) is kind for x in elements):
            raise popart_exception(f"Node {attributeName} is not {noun}.")
        return value

    get.__doc__ = f"The value of an attribute of a node, which must be {noun}."
    return get


class Scopes:
    """The scopes, attributes and hints of `Builder`."""

    _writer: _native.ModelWriter

    def __init__(self) -> None:
        self._names: list[str] = []
        self._scoped: dict[str, Any] = {}

    @contextlib.contextmanager
    def nameScope(self, name: str) -> Iterator["Scopes"]:
        """Prefixes the ids made in the block with `name/`."""
        self._names.append(name)
        try:
            yield self
        finally:
            self._names.pop()

    def getNameScope(self, name: str = "") -> str:
        """`name` with the prefix of the current scopes."""
        return "/".join([*self._names, name])

    def virtualGraph(self, *args: Any, **kwargs: Any) -> Any:
        """Places on an IPU the ops of a block, `(value)`, or one op, `(nodeOutputNames, value)`."""
        return self._mark(VIRTUAL_GRAPH, operator.index, None, *args, **kwargs)

    def pipelineStage(self, *args: Any, **kwargs: Any) -> Any:
        """Puts in a stage the ops of a block, `(value)`, or one op, `(nodeOutputNames, value)`."""
        return self._mark(PIPELINE_STAGE, operator.index, None, *args, **kwargs)

    def executionPhase(self, *args: Any, **kwargs: Any) -> Any:
        """Records the phase of a block or of one op, as `virtualGraph` takes them."""
        return self._mark(PHASE, operator.index, 0, *args, **kwargs)

    def recomputeOutput(self, *args: Any, **kwargs: Any) -> Any:
        """Gives a block or one op a `RecomputeType`, as `virtualGraph` takes them."""
        return self._mark(RECOMPUTE, int, RecomputeType.Undefined, *args, **kwargs)

    def outputTensorLocation(self, *args: Any, **kwargs: Any) -> Any:
        """Records a `TensorLocation` for a block or for one op, as `virtualGraph` takes them."""
        name, usual = "__output_tensor_location", TensorLocation()
        return self._mark(name, TensorLocation._numbers, usual, *args, **kwargs)

    def schedulePriority(self, value: float) -> AbstractContextManager["Scopes"]:
        """Records a priority for the ops of a block."""
        return self._scope("__schedule_priority", float(value))

    def outlineAttributes(self, attributes: Mapping[str, str]) -> AbstractContextManager["Scopes"]:
        """Records keys and values for the ops of a block."""
        return self._scope("__outline", [str(x) for pair in attributes.items() for x in pair])

    def commGroup(self, type: Any = 0, groupSize: int = 0) -> AbstractContextManager["Scopes"]:
        """Sets the replicas that the collectives of a block join, by their `CommGroupType`."""
        return self._scope(COMM_GROUP, [int(type), operator.index(groupSize)])

    def getVirtualGraph(self, nodeOutputNames: Outputs | None = None) -> int:
        """The virtual graph of the current scope, or of a node."""
        return self._current(VIRTUAL_GRAPH, "Virtual graph", nodeOutputNames)

    def getPipelineStage(self, nodeOutputNames: Outputs | None = None) -> int:
        """The pipeline stage of the current scope, or of a node."""
        return self._current(PIPELINE_STAGE, "Pipeline stage", nodeOutputNames)

    def getExecutionPhase(self, nodeOutputNames: Outputs | None = None) -> int:
        """The execution phase of the current scope, or of a node."""
        return self._current(PHASE, "Execution phase", nodeOutputNames)

    def hasVirtualGraph(self) -> bool:
        """Whether the current scope has a virtual graph."""
        return VIRTUAL_GRAPH in self._scoped

    def hasPipelineStage(self) -> bool:
        """Whether the current scope has a pipeline stage."""
        return PIPELINE_STAGE in self._scoped

    def hasExecutionPhase(self) -> bool:
        """Whether the current scope has an execution phase."""
        return PHASE in self._scoped

    def addNodeAttribute(
        self, attributeName: str, attributeValue: Any, nodeOutputNames: Outputs
    ) -> None:
        """Gives a node an attribute: a number, a string, or a list of either."""
        if self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise popart_exception(f"Node already has attribute {attributeName}.")
        self._set(nodeOutputNames, attributeName, attributeValue)

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> bool:
        """Whether a node has an attribute."""
        return attributeName in self.getAllNodeAttributeNames(nodeOutputNames)

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: Outputs) -> None:
        """Takes an attribute from a node."""
        if not self.nodeHasAttribute(attributeName, nodeOutputNames):
            raise popart_exception(f"Cannot remove attribute {attributeName} as it does not exist.")
        self._set(nodeOutputNames, attributeName, None)

    def getAllNodeAttributeNames(self, nodeOutputNames: Outputs) -> list[str]:
        """The names of a node's attributes."""
        return list(self._writer.describe_node(_ids(nodeOutputNames))[1])

    getInt64NodeAttribute = _getter(int, False)
    getInt64VectorNodeAttribute = _getter(int, True)
    getFloatNodeAttribute = _getter(float, False)
    getFloatVectorNodeAttribute = _getter(float, True)
    getStringNodeAttribute = _getter(str, False)
    getStringVectorNodeAttribute = _getter(str, True)

    def recomputeOutputInBackwardPass(
        self, nodeOutputName: Outputs, value: RecomputeType = RecomputeType.Recompute
    ) -> None:
        """Has the backward pass compute a node again, or with `Checkpoint` keep its outputs."""
        self._set(nodeOutputName, RECOMPUTE, int(value))

    def getRecomputeOutputInBackwardPass(self, nodeOutputName: Outputs) -> bool:
        """Whether a node is marked to be computed again."""
        return bool(self._attribute(RECOMPUTE, nodeOutputName) == int(RecomputeType.Recompute))

    def setAvailableMemoryProportion(
        self, nodeOutputName: Outputs, availableMemoryProportion: float
    ) -> None:
        """Sets the share of a tile's memory that an op may use, in the IPU estimate."""
        if not 0 < availableMemoryProportion <= 1:
            raise popart_exception("availableMemoryProportion must be in (0,1]")
        self._set(nodeOutputName, "__available_memory", float(availableMemoryProportion))

    def setInplacePreferences(self, nodeOutputName: Outputs, prefs: Mapping[str, float]) -> None:
        """Records priorities for the in-place variants of an op."""
        self._set(nodeOutputName, "__inplace_op_names", list(prefs))
        self._set(nodeOutputName, "__inplace_op_priorities", [float(x) for x in prefs.values()])

    def setSerializeMatMul(
        self, nodeOutputName: Outputs, mode: str, factor: int = 0, keep_precision: bool = False
    ) -> None:
        """Records how an IPU would cut a matrix product into parts."""
        if mode not in _SERIALIZATIONS:
            raise popart_exception(
                f"Unsupported mat mul serialization mode '{mode}': the modes are {_SERIALIZATIONS}"
            )
        values = {"mode": mode, "factor": operator.index(factor), "precision": int(keep_precision)}
        for name, value in values.items():
            self._set(nodeOutputName, f"__serialize_matmul_{name}", value)

    def setPartialsType(self, nodeOutputName: Outputs, partialsType: str) -> None:
        """Sets one op's partial sums in the IPU estimate. Results follow the session's options."""
        if partialsType.upper() not in ("FLOAT", "HALF"):
            raise popart_exception(f'a partials type is "FLOAT" or "HALF", not {partialsType!r}')
        self._set(nodeOutputName, _PARTIALS, partialsType)

    def getPartialsType(self, nodeOutputName: Outputs) -> str:
        """The type that `setPartialsType` recorded, or `FLOAT`."""
        return str(self._writer.describe_node(_ids(nodeOutputName))[1].get(_PARTIALS, "FLOAT"))

    def setEnableConvDithering(self, nodeOutputName: Outputs, value: bool) -> None:
        """Records whether an IPU would dither a convolution's layout."""
        self._set(nodeOutputName, "__enable_conv_dithering", int(value))

    def excludePatterns(self, nodeOutputName: Outputs, patternNames: Iterable[str]) -> None:
        """Records patterns that are not to rewrite an op."""
        self._set(nodeOutputName, "__exclude_patterns", list(patternNames))

    @contextlib.contextmanager
    def _scope(self, name: str, value: Any) -> Iterator["Scopes"]:
        outer, self._scoped = self._scoped, self._scoped | {name: value}
        try:
            yield self
        finally:
            self._scoped = outer

    def _mark(self, name: str, convert: Any, usual: Any, *args: Any, **kwargs: Any) -> Any:
        def block(value: Any = usual) -> AbstractContextManager["Scopes"]:
            return self._scope(name, convert(value))

        def node(nodeOutputNames: Outputs, value: Any = usual or 0) -> None:
            self._set(nodeOutputNames, name, convert(value))

        names_node = "nodeOutputNames" in kwargs or (args and isinstance(args[0], Iterable))
        return node(*args, **kwargs) if names_node else block(*args, **kwargs)

    def _current(self, name: str, noun: str, outputs: Outputs | None) -> int:
        if outputs is not None:
            return int(self._attribute(name, outputs))
        if name not in self._scoped:
            raise popart_exception(f"{noun} not set in current scope.")
        return int(self._scoped[name])

    def _attribute(self, name: str, outputs: Outputs) -> Any:
        attributes = self._writer.describe_node(_ids(outputs))[1]
        if name not in attributes:
            raise popart_exception(f"Node does not have an attribute {name}.")
        return attributes[name]

    def _set(self, outputs: Outputs, name: str, value: Any) -> None:
        self._writer.set_attribute(_ids(outputs), name, value)
