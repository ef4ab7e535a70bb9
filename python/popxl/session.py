"""Running an Ir."""

import numbers
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from popart import (
    DeviceConnectionType,
    DeviceInfo,
    DeviceManager,
    PyWeightsIO,
    _compile,
    _native,
    _options,
    getLogger,
    popart_runtime_error,
)
from popart._internal.ir import ExecutionContext

from ._hooks import _Private
from ._transfers import Connections, Transfers
from .ir import Ir
from .streams import DeviceToHostStream, HostToDeviceStream
from .tensor import Constant, HostScalarTensor, Tensor, Variable
from .utils import _stored, to_numpy

h2dStreamBufferMaps: TypeAlias = Mapping[HostToDeviceStream, HostScalarTensor]
d2hStreamBufferMaps: TypeAlias = Mapping[DeviceToHostStream, NDArray[Any]]


def _device_of(description: str | DeviceInfo, ir: Ir) -> DeviceInfo:
    if isinstance(description, DeviceInfo):
        return description
    manager, description = DeviceManager(), os.environ.get("POPXL_OFFLINE_DEVICE") or description
    needed = (ir._graphs.highest_ipu() + 1) * ir.instance_replication_factor
    ipus = 1 << (needed - 1).bit_length()
    if description == "cpu":
        return manager.createCpuDevice()
    if description == "ipu_model":
        return manager.createIpuModelDevice({"numIPUs": ipus})
    if description == "ipu_hw":
        return manager.acquireAvailableDevice(ipus, connectionType=DeviceConnectionType.OnDemand)
    if re.fullmatch(r"ipu(\d+|:.+)", str(description)):
        return manager.createOfflineIpuFromSystemString(description, ipus)
    raise ValueError(
        f"Incorrect device type provided: {description!r}. "
        'Use "cpu", "ipu_model", "ipu_hw", a system such as "ipu:POD16", or a popart.DeviceInfo'
    )


def _compiled(ir: Ir, device: DeviceInfo) -> dict[ExecutionContext, _native.Loaded]:
    """The program of each entry point that has one, unless compiling is off."""
    options = ir._pb_ir.getSessionOptions()
    _options.check(options, has_batch_loop=False)
    if options.enableInplaceAmbiguityChecking:
        ir._graphs.require_unambiguous()
    loaded: dict[ExecutionContext, _native.Loaded] = {}
    settings = _compile.settings_of(options, "POPXL_CACHE_DIR")
    ipu = settings.ipu.on(device)._replace(interface="Popxl", layers=ir._graphs.ipu_hints()[1])
    settings = settings._replace(distributed=options.enableDistributedReplicatedGraphs, ipu=ipu)
    checks_scales = options.throwIfLog2ScaleTensorNotInRange
    for entry in ExecutionContext:
        program, warnings = ir._graphs.program(
            entry.value, settings.stochastic_rounding, checks_scales
        )
        for warning in warnings:
            getLogger("session").warn(warning)
        if program is None or not options.compileEngine:
            continue
        if entry is ExecutionContext.Normal:
            loaded[entry] = _compile.load(program, settings, "popxl")
        else:
            # A session has one entry in the cache, and logs one line about it.
            loaded[entry] = _native.Loaded(
                program, settings._replace(cache_dir=None), lambda _: None
            )
    return loaded


class Session:
    """A compiled Ir. Use it inside `with session:`, which attaches and moves the weights.

    The host and the device each have a copy of every variable.
    """

    def __init__(
        self, ir: Ir, device_desc: str | DeviceInfo = "cpu", weights_to_host_on_exit: bool = True
    ) -> None:
        if not isinstance(ir, Ir):
            raise TypeError(f"a Session is made from an Ir, not {type(ir).__name__}")
        self._ir, self._device = ir, _device_of(device_desc, ir)
        ir._sync_replicas()
        is_distributed = ir._pb_ir.getSessionOptions().enableDistributedReplicatedGraphs
        self._homes = ir._graphs.variables(is_distributed)
        self._programs = _compiled(ir, self._device)
        self._loaded = self._programs.get(ExecutionContext.Normal)
        ir._is_frozen = True
        self._transfers, self._pb_session = Transfers(ir), _PbSession(self)
        self._read_only = [x for x in ir._variables if not x._host_copy.flags.writeable]
        self._saves_on_exit = weights_to_host_on_exit and not self._read_only
        # What was last fetched of the variables that are read from every replica.
        self._of_all_replicas: dict[Variable, NDArray[Any]] = {}
        # For each `with` block under way, whether it found the device attached. Programs pop this.
        self._was_attached_stack: list[bool] = []
        self._has_weights = self._host_is_stale = False
        if self.is_attached and self._loaded is not None:
            self.weights_from_host()

    @property
    def ir(self) -> Ir:
        """The Ir that the session runs."""
        return self._ir

    @property
    def is_attached(self) -> bool:
        """Whether the device is attached."""
        return self._device.isAttached

    def __enter__(self) -> "Session":
        attaches = not self.is_attached
        if attaches:
            self._engine()
            self._device.attach()
        if attaches or not self._has_weights:
            self.weights_from_host()
        self._was_attached_stack.append(not attaches)
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *details: object) -> None:
        was_attached = self._was_attached_stack.pop()
        try:
            is_due = not self._was_attached_stack and exception_type is None
            if is_due and self._saves_on_exit and self.is_attached:
                self.weights_to_host()
        finally:
            if not was_attached:
                self._device.detach()

    def expected_inputs(self) -> list[HostToDeviceStream]:
        """The streams that a run needs data for."""
        return list(self._transfers.inputs)

    def create_host_outputs(self) -> dict[DeviceToHostStream, NDArray[Any]]:
        """An array of the right type and shape for each stream that a run stores to."""
        return self._transfers.new_outputs()

    def run(
        self, inputs: h2dStreamBufferMaps | None = None, downcast_inputs: bool = True
    ) -> dict[DeviceToHostStream, NDArray[Any]]:
        """Executes the main graph once, and returns new arrays with what it stored."""
        loaded, outputs = self._attached(), self._transfers.new_outputs()
        sinks = [(stream._index, _stored(array)) for stream, array in outputs.items()]
        self._run(loaded, self._transfers.sources(inputs or {}, downcast_inputs), sinks)
        return outputs

    def run_with_outputs(
        self,
        inputs: h2dStreamBufferMaps | None = None,
        outputs: d2hStreamBufferMaps | None = None,
        downcast_inputs: bool = True,
    ) -> None:
        """Executes the main graph once, and writes what it stores into `outputs`."""
        loaded, sources = self._attached(), self._transfers.sources(inputs or {}, downcast_inputs)
        self._run(loaded, sources, self._transfers.sinks(outputs or {}))

    def _run(self, loaded: _native.Loaded, sources: Connections, sinks: Connections) -> None:
        if not self._has_weights:
            self.weights_from_host()
        self._host_is_stale = self._ir._host_is_stale = True
        if self._ir._prints is None:
            loaded.run(sources, sinks)
        else:
            with self._ir._prints.collected() as printed:
                loaded.run(sources, sinks + printed)

    def weights_from_host(self) -> None:
        """Copies every variable from the host to the device."""
        loaded = self._attached()
        for index, variable in enumerate(self._ir._variables):
            self._homes.write(loaded, index, _stored(variable._host_copy))
        self._run_entry(ExecutionContext.WeightsFromHostFragment)
        self._of_all_replicas.clear()
        self._has_weights, self._host_is_stale, self._ir._host_is_stale = True, False, False

    def weights_to_host(self) -> None:
        """Copies every variable from the device to the host."""
        loaded = self._attached()
        if self._read_only:
            raise ValueError(f"the host's copy of {self._read_only[0]} is a read-only memory map")
        if not self._has_weights:
            return
        self._run_entry(ExecutionContext.WeightsToHostFragment)
        for index, variable in enumerate(self._ir._variables):
            self._homes.read(loaded, index, _stored(variable._host_copy), False)
            if isinstance(variable._host_copy, np.memmap):
                variable._host_copy.flush()
            if _is_read_from_all(variable):
                values = self._of_all_replicas[variable] = _on_each_replica(variable)
                self._homes.read(loaded, index, _stored(values), True)
        self._host_is_stale = self._ir._host_is_stale = False

    def _run_entry(self, entry: ExecutionContext) -> None:
        if entry in self._programs:
            self._homes.run_entry(self._engine(), self._programs[entry])

    def get_tensor_data(self, tensor: Variable | Constant) -> NDArray[Any]:
        """The contents of a constant or a variable, from the device if attached and newer there."""
        if not isinstance(tensor, Variable | Constant):
            raise TypeError(f"only a Variable or a Constant has data to get, not {tensor!r}")
        self._require_own(tensor)
        if isinstance(tensor, Constant):
            return tensor._data.copy()
        if self.is_attached and self._host_is_stale:
            self.weights_to_host()
        if _is_read_from_all(tensor):
            fetched = self._of_all_replicas.get(tensor)
            return _on_each_replica(tensor) if fetched is None else fetched.copy()
        data = tensor._host_copy
        return data if isinstance(data, np.memmap) else data.copy()

    def get_tensors_data(
        self, tensors: Iterable[Variable | Constant]
    ) -> dict[Variable | Constant, NDArray[Any]]:
        """`get_tensor_data` of each."""
        return {tensor: self.get_tensor_data(tensor) for tensor in tensors}

    def write_variable_data(self, tensor: Variable, data: HostScalarTensor) -> None:
        """`write_variables_data` for one variable."""
        self.write_variables_data({tensor: data})

    def write_variables_data(self, tensors: Mapping[Variable, HostScalarTensor]) -> None:
        """Sets the host's copies and, if attached, sends every variable to the device.

        Updates on the device that have not been read back are lost.
        """
        self._write_host_copies(tensors)
        if self.is_attached:
            self.weights_from_host()

    def _write_host_copies(self, tensors: Mapping[Any, HostScalarTensor]) -> None:
        arrays = {tensor: self._new_contents(tensor, data) for tensor, data in tensors.items()}
        for tensor, array in arrays.items():
            tensor._host_copy[...] = array

    def _full_input_shape(self, shape: Iterable[int]) -> tuple[int, ...]:
        return self._transfers.host_shape(shape)

    def _engine(self) -> _native.Loaded:
        if self._loaded is None:
            raise popart_runtime_error("there is no compiled engine, as compileEngine is off")
        return self._loaded

    def _attached(self) -> _native.Loaded:
        if not self._device.isAttached:
            raise ValueError(
                "Must be attached to device before calling a runtime function: "
                "call it inside `with session:`"
            )
        return self._engine()

    def _require_own(self, tensor: Tensor) -> None:
        if tensor.ir is not self._ir:
            raise ValueError(f"{tensor} belongs to another Ir")

    def _new_contents(self, tensor: Variable, data: HostScalarTensor) -> NDArray[Any]:
        if not isinstance(tensor, Variable):
            raise TypeError(f"only a Variable can be written, not {tensor!r}")
        self._require_own(tensor)
        if _is_read_from_all(tensor):
            raise NotImplementedError(
                f'{tensor} is retrieved from "all_replicas", so it cannot be written'
            )
        is_number = isinstance(data, numbers.Number) and not isinstance(data, np.generic)
        data = np.asarray(data) if isinstance(data, np.memmap) else data
        array = to_numpy(data, tensor.dtype if is_number else None, downcast=False, copy=False)
        if array.dtype != tensor.dtype._numpy:
            raise TypeError(f"{tensor} cannot be written with data of the type {array.dtype}")
        if array.shape != tensor.shape_on_host:
            raise ValueError(f"{tensor} cannot be written with data of the shape {array.shape}")
        if not tensor._host_copy.flags.writeable:
            raise ValueError(f"the host's copy of {tensor} is a read-only memory map")
        return array


def _is_read_from_all(variable: Variable) -> bool:
    return variable.retrieval_mode == "all_replicas" and variable.replica_grouping.group_size > 1


def _on_each_replica(variable: Variable) -> NDArray[Any]:
    """A new array with the host's value of each replica's group."""
    grouping, values = variable.replica_grouping, np.asarray(variable._host_copy)
    return (values if grouping.num_groups > 1 else values[np.newaxis])[grouping.assignment]


class _PbSession(_Private):
    """What programs reach as `session._pb_session`."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def writeWeights(self, weights: PyWeightsIO) -> None:
        """Sets the host's copies of the variables with the given ids. Arrays count as flat."""
        shaped = {}
        for id, array in weights._arrays.items():
            tensor = self._session.ir.main_graph.get_tensor(id)
            shaped[tensor] = array
            if isinstance(tensor, Variable) and array.size == tensor._host_copy.size:
                shaped[tensor] = array.reshape(tensor.shape_on_host)
        self._session._write_host_copies(shaped)

    def weightsFromHost(self) -> None:
        """See `Session.weights_from_host`."""
        self._session.weights_from_host()

    def setEngineIsLoaded(self, isLoaded: bool) -> None:
        """Changes nothing: a plan stays loaded while its device is detached."""

    def getSummaryReport(self) -> str:
        """The profile's summary, the plan's steps, and the size and lifetime of its code."""
        return self._session._engine().report(True, True, False, False, profile=True)
