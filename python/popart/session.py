"""Running ONNX models."""

import contextlib
import copy
import json
import operator
import os
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tremula._core import _Job

from . import _compile, _export, _flow, _native, _options
from ._dataflow import DataFlow
from ._devices import DeviceInfo
from ._enums import DeviceConnectionType, DeviceType, IrSerializationFormat, VirtualGraphMode
from ._exceptions import popart_exception, popart_runtime_error
from ._logging import getLogger
from ._options import SessionOptions
from ._patterns import Patterns
from ._recipe import Recipe
from ._stepio import PyStepIO, PyStepIOCallback, PyWeightsIO
from ._tensor_settings import EVERY_REPLICA, REPLICATION_FACTOR
from ._traffic import Traffic
from .tensorinfo import InputShapeInfo, TensorInfo

_STEP_IOS = (PyStepIO, PyStepIOCallback)
_SECTIONS = ("showExecutionSteps", "showVarStorage", "showPerIpuMemoryUsage")


def _require(value: object, kind: type, name: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} should be a {kind.__name__}, not {type(value).__name__}")


def _without_handle(first: Any, second: Any, programHandle: str = "") -> Any:
    handle, stepio = (first, second) if isinstance(first, str) else (programHandle, first)
    if handle:
        raise popart_runtime_error(f"the session has no program with the handle {handle!r}")
    if not isinstance(stepio, _STEP_IOS):
        _require(stepio, PyStepIO, "stepio")
    return stepio


class Session:
    """What inference and training share.

    Faults in the model, the anchors and the options are raised when a session is made. The options
    are copied.
    """

    def __init__(
        self,
        fnModel: bytes | str | os.PathLike[str],
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None,
        patterns: Patterns | None,
        userOptions: SessionOptions | None,
        name: str,
        training: tuple[str, Recipe] | None,
    ) -> None:
        shapes, patterns = inputShapeInfo or InputShapeInfo(), patterns or Patterns()
        options = userOptions or SessionOptions()
        _require(dataFlow, DataFlow, "dataFlow")
        _require(deviceInfo, DeviceInfo, "deviceInfo")
        _require(shapes, InputShapeInfo, "inputShapeInfo")
        _require(patterns, Patterns, "patterns")
        _require(options, SessionOptions, "userOptions")
        _options.check(options, is_training=training is not None)

        self._flow, self._device, self._options = (
            copy.copy(dataFlow),
            deviceInfo,
            copy.deepcopy(options),
        )
        settings = _compile.settings_of(options)
        settings.key.append(("patterns", repr(patterns)))
        self._settings, self._training, self._name = settings, training, str(name)
        self._sections = [_options.flag(options, f"reportOptions:{key}") for key in _SECTIONS]
        self._run_flow = _flow.flow_of(dataFlow, shapes, deviceInfo, options, settings)
        self._has_constant_weights = options.constantWeights and training is None
        self._counts_cycles = options.instrumentWithHardwareCycleCounter
        self._nanoseconds = self._seed = 0
        self._open(fnModel)
        getLogger("session").debug(f"created the session {name}")

    def _open(self, source: bytes | str | os.PathLike[str]) -> None:
        """Makes the session that of a model, and leaves it unprepared."""
        flow = self._run_flow
        model = _native.BatchedModel(source, flow, self._training)
        embedded = model.metadata().get(REPLICATION_FACTOR)
        if embedded not in (None, str(flow.replicas)):
            raise popart_exception(f"the model is for {embedded} replicas, not {flow.replicas}")
        self._source, self._model = source, model
        settings = _flow.scaled_out(self._settings, self._options, flow, model.has_stages())
        stage_ipus, layers = model.ipu_hints()
        ipus = 1 if self._options.virtualGraphMode is VirtualGraphMode.Off else flow.ipus
        ipu = settings.ipu.on(self._device)._replace(
            ipus=ipus, stage_ipus=stage_ipus, layers=layers
        )
        self._settings = settings._replace(ipu=ipu)
        self._program, uses = model.program()
        self._traffic = Traffic(model, uses, flow, self.replicationFactor)
        self._host_weights = dict(model.weights())
        self._loaded: _native.Loaded | None = None
        self._has_weights = not self._host_weights
        self._is_prepared = False

    @property
    def dataFlow(self) -> DataFlow:
        """The data flow that the session was made with."""
        return copy.copy(self._flow)

    @property
    def replicationFactor(self) -> int:
        """The number of replicas in this process."""
        return _flow.local_replicas(self._options)

    @property
    def accumulationFactor(self) -> int:
        """The number of micro-batches in a batch."""
        return int(self._options.accumulationFactor)

    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Compiles the model or takes it from the cache, and attaches if `loadEngine` is set."""
        if self._loaded is None and self._options.compileEngine:
            self._loaded = _compile.load(self._program, self._settings, self._name)
        self._is_prepared = True
        never = self._device.connectionType is DeviceConnectionType.Never
        if loadEngine and not never and self._device.type is not DeviceType.OfflineIpu:
            self._device.attach()

    def loadEngineAndConnectStreams(self) -> None:
        """Attaches a session that was prepared without `loadEngine`."""
        self._attached("loadEngineAndConnectStreams")

    def initAnchorArrays(self) -> dict[str, NDArray[Any]]:
        """An uninitialised array of the right type and shape for each anchor."""
        anchors = (stream for stream in self._traffic.streams if stream.to_host)
        return {stream.id: np.empty(stream.host_shape, stream.dtype) for stream in anchors}

    def getAllTensorIds(self) -> set[str]:
        """The ids of the model's tensors, of the anchors and of the optimizer's state."""
        streamed = (stream.id for stream in self._traffic.streams)
        return {*self._model.tensor_ids(), *streamed, *self._host_weights}

    def getInfo(self, id: str) -> TensorInfo:
        """The type of any tensor of the model in one micro-batch."""
        stream = next((stream for stream in self._traffic.streams if stream.id == id), None)
        if stream is not None:
            return TensorInfo._from_native((stream.dtype.name, stream.shape))
        if id in self._host_weights:
            return TensorInfo(self._host_weights[id])
        return TensorInfo._from_native(self._model.tensor_type(id))

    def run(self, stepio: Any = None, debugName: Any = "", *rest: str, **named: str) -> None:
        """Runs one step, reading the inputs of `stepio` and filling its outputs.

        The handle of a program may come first. The session's one program has the handle `""`.
        """
        if named or not isinstance(stepio, _STEP_IOS):
            stepio = _without_handle(stepio, debugName, **named)
        loaded = self._attached("run")
        if not self._has_weights:
            raise popart_runtime_error(
                "Must call weightsFromHost before run as the model has initializers"
            )
        start = time.perf_counter_ns() if self._counts_cycles else 0
        self._traffic.run(loaded, stepio)
        if start:
            self._nanoseconds = max(time.perf_counter_ns() - start, 1)

    def getCycleCount(self, id: str = "") -> int:
        """The cycles that a run would take on IPUs. It is an estimate, not a measurement."""
        if not self._counts_cycles:
            raise popart_runtime_error(
                "SessionOption 'instrumentWithHardwareCycleCounter' must be set to true"
            )
        if not self._nanoseconds:
            raise popart_runtime_error("Must call run before getCycleCount.")
        if id:
            raise popart_runtime_error(f"Invalid id '{id}' for a cycle count: only runs count")
        return _compile.cycle_count(self._attached("getCycleCount"), self._nanoseconds)

    def weightsFromHost(self) -> None:
        """Copies the host's weights to the device."""
        self._model.to_device(self._attached("weightsFromHost"), list(self._host_weights.values()))
        self._has_weights = True

    def weightsToHost(self) -> None:
        """Copies the device's weights to the host, if the device has been given any."""
        loaded = self._attached("weightsToHost")
        for index, array in enumerate(self._host_weights.values() if self._has_weights else ()):
            self._model.to_host(loaded, index, array)

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        """Fills the arrays from the host's weights, which `weightsToHost` brings up to date."""
        _require(weightsIo, PyWeightsIO, "weightsIo")
        weights = {id: self._as_read(id) for id in weightsIo._arrays if id in self._host_weights}
        for weight, array in self._paired(weightsIo, weights, "readWeights"):
            array[...] = weight.reshape(array.shape)

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        """Sets the host's weights from the arrays. `weightsFromHost` makes them take effect."""
        _require(weightsIo, PyWeightsIO, "weightsIo")
        for weight, array in self._paired(weightsIo, self._host_weights, "writeWeights"):
            weight[...] = array.reshape(weight.shape)

    def modelToHost(self, filename: str | os.PathLike[str]) -> None:
        """Writes the model with the device's weights, and any optimizer state as initializers."""
        self.weightsToHost()
        self._model.write_model(filename, list(self._host_weights.values()), None)

    def updateExternallySavedTensorLocations(
        self, fromLocation: str | os.PathLike[str], toLocation: str | os.PathLike[str]
    ) -> None:
        """Copies a file of external data, and has `modelToHost` write to the copy from now on."""
        self._model.relocate(fromLocation, os.fspath(toLocation))

    def broadcastWeights(self, rootRank: int = 0) -> None:
        """Gives every process the host's weights of one. `weightsFromHost` must follow."""
        for array in self._host_weights.values():
            array[...] = _Job.broadcast(array, rootRank)

    def compileAndExport(self, filename: str | os.PathLike[str]) -> None:
        """Compiles without attaching, and writes an executable to a file or into a folder."""
        self.prepareDevice(loadEngine=False)
        self.saveExecutable(filename)

    def saveExecutable(
        self,
        path: str | os.PathLike[str],
        savePopartMetadata: bool = True,
        saveVariables: bool = True,
    ) -> None:
        """Writes an executable, always with the graph, its description and the host's weights."""
        file, loss = _export.file_at(path), self._training and self._training[0]
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
        description = _export.description(self._run_flow, loss)
        self._model.write_model(file, list(self._host_weights.values()), description)

    def saveVariables(self, path: str | os.PathLike[str]) -> None:
        """Writes an executable with the device's weights."""
        if self._loaded is not None and self._device.isAttached:
            self.weightsToHost()
        self.saveExecutable(path)

    def loadExecutable(self, filename: str | os.PathLike[str]) -> None:
        """Takes the graph and the weights of an executable. `prepareDevice` must follow."""
        file = _export.file_at(filename)
        _export.require_match(file, self._run_flow, self._training and self._training[0])
        self._open(file)

    def resetHostWeights(
        self,
        modelProtoOrFilename: bytes | str | os.PathLike[str],
        ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False,
    ) -> None:
        """Sets the host's weights from a model's initializers. `weightsFromHost` must follow."""
        self._require_variables("resetHostWeights")
        ignores_others = bool(ignoreWeightsInModelWithoutCorrespondingHostWeight)
        self._host_weights.update(self._model.read_model(modelProtoOrFilename, ignores_others))
        self._has_weights = not self._host_weights

    def setRandomSeed(self, seedValue: int) -> None:
        """Restarts dropout, synthetic data and stochastic rounding from a 64-bit seed."""
        loaded, seed = self._attached("setRandomSeed"), operator.index(seedValue)
        if not 0 <= seed < 2**64:
            raise popart_exception(f"a seed is an unsigned 64-bit integer, which {seed} is not")
        self._seed = seed
        if not self._model.set_seed(loaded, seed):
            getLogger("session").warn("setRandomSeed does nothing: the session has nothing random")

    def getRandomSeed(self) -> int:
        """The seed that, given to `setRandomSeed`, leads to the draws that come next."""
        seed = self._model.seed(self._attached("getRandomSeed"))
        return self._seed if seed is None else seed

    def getRNGState(self) -> list[int]:
        """All the state of the random numbers: `getRandomSeed()` as two 32-bit words."""
        return list(divmod(self.getRandomSeed(), 2**32))

    def setRNGState(self, rngValue: list[int]) -> None:
        """Restores what `getRNGState` gave."""
        if len(rngValue) != 2 or not all(0 <= word < 2**32 for word in rngValue):
            raise popart_exception("the state of the random numbers is two 32-bit words")
        self.setRandomSeed(int(rngValue[0]) << 32 | int(rngValue[1]))

    def getReport(self) -> None:
        """Fails: this would be a profile of Poplar's, to be read with `pva`."""
        raise popart_exception("Tremula makes no pva report: use getSummaryReport")

    def getSerializedGraph(self) -> bytes:
        """The summary report with all its sections, in place of a Poplar graph."""
        return self._attached("getSerializedGraph").report(True, True, True, False).encode()

    def _serializeIr(self, format: IrSerializationFormat) -> str:
        """The model's own ops as JSON, without those that a session adds."""
        ops = [
            {
                "type": op,
                "inputs": [{"index": i, "name": id} for i, id in enumerate(inputs) if id],
                "outputs": [{"index": i, "name": id} for i, id in enumerate(outputs) if id],
                "attributes": {name: str(value) for name, value in attributes.items()},
            }
            for op, inputs, outputs, attributes in _native.Transformer(self._source).nodes()
        ]
        return json.dumps({"maingraph": ops})

    def getSummaryReport(self, resetProfile: bool = True) -> str:
        """The plan's memory, the IPU estimate, and the sections that `reportOptions` asks for.

        With instrumentation on, it has the times of the runs since the profile was last reset.
        """
        if self._loaded is None:
            raise popart_runtime_error(
                "Session must have been prepared before a report can be fetched"
            )
        steps, storage, devices = self._sections
        return self._loaded.report(steps, storage, devices, bool(resetProfile), profile=True)

    def _attached(self, method: str) -> _native.Loaded:
        if not self._is_prepared:
            raise popart_runtime_error(
                f"Devicex::prepare() must be called before Devicex::{method}: call prepareDevice"
            )
        if self._loaded is None:
            raise popart_runtime_error("there is no compiled engine, as compileEngine is off")
        if not self._device.isAttached:
            self._device.attach()
        return self._loaded

    def _require_variables(self, method: str) -> None:
        if self._has_constant_weights:
            raise popart_runtime_error(f"Cannot call {method} when constantWeights is set")

    def _as_read(self, id: str) -> NDArray[Any]:
        """A weight, with a row for each replica if its retrieval mode asks for that."""
        weight, replicas = self._host_weights[id], range(self._run_flow.replicas)
        if EVERY_REPLICA + id not in self._model.metadata():
            return weight
        if id not in self._model.groups():
            return np.broadcast_to(weight, (len(replicas), *weight.shape))
        stride, size = self._model.groups()[id]
        return weight[[x // (stride * size) * stride + x % stride for x in replicas]]

    def _paired(
        self, io: PyWeightsIO, weights: dict[str, NDArray[Any]], method: str
    ) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """Each of `weights` that `io` names, with the caller's array for it."""
        if not weights or not all(id in weights for id in io._arrays):
            self._require_variables(method)
        for id, array in io._arrays.items():
            weight = weights.get(id)
            if weight is None:
                raise popart_exception(f"'{id}' is not a weight, or is compiled in as a constant")
            if (array.dtype, array.size) != (weight.dtype, weight.size):
                raise popart_exception(
                    f"the weight '{id}' is {weight.dtype}{list(weight.shape)}, "
                    f"but its array is {array.dtype}{list(array.shape)}"
                )
        return [(weights[id], array) for id, array in io._arrays.items()]


class InferenceSession(Session):
    """Runs a model, given as bytes or a path, on `dataFlow.batchesPerStep()` batches at a time."""

    def __init__(
        self,
        fnModel: bytes | str | os.PathLike[str],
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        super().__init__(
            fnModel, dataFlow, deviceInfo, inputShapeInfo, patterns, userOptions, name, None
        )
