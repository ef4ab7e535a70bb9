"""`PoplarExecutor`: a model that is compiled at its first call."""

import functools
import os
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from . import _export, _recipes, optim
from ._arguments import Outline, Signature, outline_of, with_tensors
from ._batches import micro_batch, tensor_names
from ._capture.model import Capture, capture, named_tensors
from ._capture.recorder import ACTIVE
from ._compiled import Compiled
from ._latency import Timers
from ._logging import Progress, logger
from ._strategies import require
from ._weights import refresh
from .enums import ConnectionType
from .options import Options
from .poptorch_core import Error, _as_poptorch_errors

_Path = str | os.PathLike[str]
_Hooks = OrderedDict[int, Callable[[], Any]]
_PRE_COMPILE_HOOKS, _POST_COMPILE_HOOKS = _Hooks(), _Hooks()
# The training executor of each module that has one, by the module's id.
_TRAINERS: weakref.WeakValueDictionary[int, "PoplarExecutor"] = weakref.WeakValueDictionary()


def _register(hooks: _Hooks, hook: Callable[[], Any]) -> RemovableHandle:
    if not callable(hook):
        raise RuntimeError(f"a hook must be callable, not {hook!r}")
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


def registerPreCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    """Calls `hook` before each compilation, until the handle is removed."""
    return _register(_PRE_COMPILE_HOOKS, hook)


def registerPostCompileHook(hook: Callable[[], Any]) -> RemovableHandle:
    """Calls `hook` after each compilation, until the handle is removed."""
    return _register(_POST_COMPILE_HOOKS, hook)


@functools.cache
def _announce_the_host() -> None:
    logger.warning("Tremula drives no IPU: the host CPU stands in for the hardware")


class PoplarExecutor:
    """Calling it runs the compiled model. Attributes that it lacks are the module's."""

    def __init__(
        self, model: Any, options: Options | None, training: bool, optimizer: Any = None
    ) -> None:
        model = model.model if isinstance(model, PoplarExecutor) else model
        require(isinstance(model, torch.nn.Module), f"{type(model).__name__} is no torch.nn.Module")
        options = Options() if options is None else options
        require(isinstance(options, Options), f"{type(options).__name__} is no poptorch.Options")
        if training:
            if id(model) in _TRAINERS:
                raise RuntimeError(
                    "Model has already been wrapped in 'poptorch.trainingModel'. Call destroy() on "
                    "that executor before wrapping it again."
                )
            optimizer = optim.SGD(model.parameters(), lr=0.01) if optimizer is None else optimizer
            _recipes.check(optimizer)
            _TRAINERS[id(model)] = self
        elif options.Training.gradient_accumulation != 1:
            raise Error("You cannot use gradient accumulation for inference.")
        options._freeze()
        self._model: torch.nn.Module = model
        self._options, self._optimizer, self._signature = options, optimizer, Signature(model)
        self._compiled: Compiled | None = None
        self._is_attached, self._compile_seconds = False, 0.0

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __repr__(self) -> str:
        return repr(self._model)

    def __getstate__(self) -> dict[str, Any]:
        """A copy of an executor is not compiled yet."""
        return {**vars(self), "_compiled": None, "_is_attached": False}

    @property
    def model(self) -> torch.nn.Module:
        """The module."""
        return self._model

    @property
    def options(self) -> Options:
        """The options, which are frozen."""
        return self._options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if ACTIVE.get():
            return self._model(*args, **kwargs)
        if not self._is_attached:
            is_offline = self._options.connection_type is ConnectionType.Never
            require(
                not is_offline, "Trying to run a model on an offline device (ConnectionType.Never)"
            )
            self.compile(*args, **kwargs)
            self._is_attached = True
        compiled = self._require_compiled("run")
        named = self._signature.by_name(args, kwargs)
        return compiled.run([x for _, x in self._signature.tensors(named, compiled.outlines)])

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles the model for arguments like these, unless it is compiled already."""
        if self._compiled is None:
            self._compile(lambda: self._record(args, kwargs))

    def _record(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Capture, dict[str, Outline]]:
        named = self._signature.by_name(args, kwargs)
        outlines = {name: outline_of(argument) for name, argument in named.items()}
        inputs = self._signature.tensors(named, outlines)
        for name in (name for name, tensor in inputs if tensor.requires_grad):
            logger.warning("the input %s requires a gradient, and is detached", name)

        def call(tensors: list[torch.Tensor]) -> Any:
            new_args, new_kwargs = with_tensors((args, kwargs), iter(tensors))
            return self._model(*new_args, **new_kwargs)

        groups = self._optimizer and self._optimizer.param_groups
        trained = groups and [weight for group in groups for weight in group["params"]]
        refresh(named_tensors(self._model).values())
        parts = [micro_batch(name, tensor, self._options) for name, tensor in inputs]
        return capture(self._model, call, parts, self._options, trained), outlines

    def _compile(self, record: Callable[[], tuple[Capture, dict[str, Outline]]]) -> None:
        for hook in list(_PRE_COMPILE_HOOKS.values()):
            hook()
        _announce_the_host()
        start, options = time.perf_counter(), self._options
        with Progress(options.show_compilation_progress_bar) as progress, _as_poptorch_errors():
            self._compiled = Compiled(self._model, options, self._optimizer, record(), progress)
        self._compile_seconds = time.perf_counter() - start
        self._is_attached = options.connection_type is ConnectionType.Always
        for hook in list(_POST_COMPILE_HOOKS.values()):
            hook()

    def _require_compiled(self, action: str) -> Compiled:
        if self._compiled is None:
            raise Error(f"Cannot {action}: the model has not been compiled yet, or was destroyed")
        return self._compiled

    def isCompiled(self) -> bool:
        """Whether the model is compiled."""
        return self._compiled is not None

    def destroy(self) -> None:
        """Gives the module its weights and the optimizer its state, and frees the rest."""
        if self._compiled is not None:
            self._compiled.weights.refresh()
            self._compiled.release_optimizer(keep_state=True)
        self._compiled, self._is_attached = None, False
        if _TRAINERS.get(id(self._model)) is self:
            del _TRAINERS[id(self._model)]

    def isAttachedToDevice(self) -> bool:
        """Whether the executor holds its device."""
        return self._is_attached

    def detachFromDevice(self) -> None:
        """Lets go of the device. Weights and state last, and the next call attaches again."""
        self._require_compiled("detach").weights.refresh()
        if not self._is_attached:
            raise Error("Device is not attached")
        self._is_attached = False

    def attachToDevice(self) -> None:
        """Takes the device again."""
        self._require_compiled("attach")
        if self._is_attached:
            raise Error("Device is already attached")
        is_offline = self._options.connection_type is ConnectionType.Never
        require(not is_offline, "Trying to attach to an offline device (ConnectionType.Never)")
        self._is_attached = True

    def copyWeightsToHost(self) -> None:
        """Overwrites the module's parameters and buffers with the device's."""
        self._require_compiled("copy weights").weights.pull_all()

    def copyWeightsToDevice(self) -> None:
        """Overwrites the device's parameters and buffers with the module's."""
        self._require_compiled("copy weights").weights.push()

    def copyNamedBuffersToDevice(self) -> None:
        """Does that for the buffers in `Options.updatableNamedBuffers` alone."""
        compiled, names = (
            self._require_compiled("copy buffers"),
            self._options.updatable_named_buffers,
        )
        if not names:
            raise Error("No buffers marked as updatable: list them in updatableNamedBuffers")
        if unknown := [name for name in names if name not in dict(self._model.named_buffers())]:
            raise Error(f"the model has no buffer {', '.join(unknown)}")
        compiled.weights.push(name for name in names if name in compiled.device.weights)

    def load_state_dict(self, state_dict: Any, strict: bool = True) -> Any:
        """Loads weights into the module, and into the device if the model is compiled."""
        outcome = self._model.load_state_dict(state_dict, strict)
        if self._compiled is not None:
            self._compiled.weights.push()
        return outcome

    def setOptimizer(self, optimizer: torch.optim.Optimizer) -> None:
        """Sends the optimizer's numbers, such as its learning rate, to the device."""
        if self._optimizer is None:
            raise Error("an inference model has no optimizer")
        if optimizer is not self._optimizer:
            _recipes.check(optimizer)
        if self._compiled is not None:
            self._compiled.set_optimizer(optimizer)
        self._optimizer = optimizer

    def getTensorNames(self) -> list[str]:
        """The names that `Options.anchorTensor` takes."""
        compiled = self._require_compiled("list tensors")
        return tensor_names(list(compiled.device.weights), compiled.capture.record.trained)

    def getAnchoredTensor(self, short_name: str) -> torch.Tensor:
        """What an anchored tensor was in the last call."""
        anchored = self._require_compiled("read an anchor").traffic.anchored
        if short_name not in anchored:
            raise Error(
                f"No tensor with name {short_name} found: the last call gave {list(anchored)}"
            )
        return anchored[short_name]

    @property
    def rng_state(self) -> list[int]:
        """The state of the step's random numbers. It can be set."""
        return self._require_compiled("read the random state").device.random_state

    @rng_state.setter
    def rng_state(self, state: Sequence[int]) -> None:
        self._require_compiled("set the random state").device.random_state = state

    def save(self, filename: _Path, export_model: bool = True, save_rng_state: bool = True) -> None:
        """Writes the recorded model to a file, with the module and the optimizer if asked."""
        compiled = self._require_compiled("save")
        owners = (self._model, self._options, self._optimizer) if export_model else None
        random_state = self.rng_state if save_rng_state else None
        _export.write(filename, compiled, self._options, owners, random_state)

    def compileAndExport(
        self, filename: _Path, *args: Any, export_model: bool = True, **kwargs: Any
    ) -> None:
        """`compile`, and then `save`."""
        self.compile(*args, **kwargs)
        self.save(filename, export_model)

    def loadExecutable(self, filename: _Path) -> None:
        """Compiles what `save` wrote, without running `forward`, for this module's weights."""
        self._load(_export.Exported(filename))

    def _load(self, exported: _export.Exported) -> None:
        if self._compiled is not None:
            raise Error("Cannot load an executable: the model is compiled already")
        self._compile(lambda: exported.recorded(self._options, self._optimizer is not None))
        if exported.random_state is not None:
            self.rng_state = exported.random_state

    def compilationTime(self) -> timedelta:
        """How long compiling took."""
        self._require_compiled("tell the compilation time")
        return timedelta(seconds=self._compile_seconds)

    def getPerfCounters(self) -> dict[str, list[list[float]]]:
        """When the last call began and ended each transfer of each input and each output."""
        return self._timers().counters()

    def _timers(self) -> Timers:
        return self._require_compiled("read timers").device.timers()

    def getLatency(self) -> tuple[float, float, float]:
        """The least, most and mean seconds from a micro-batch's inputs to its outputs."""
        return self._timers().latency("whole")

    def getComputeLatency(self) -> tuple[float, float, float]:
        """The part of `getLatency` between the transfers."""
        return self._timers().latency("compute")

    def getHostIpuLatency(self) -> tuple[float, float, float]:
        """The part of `getLatency` in which inputs are copied."""
        return self._timers().latency("inputs")

    def getIpuHostLatency(self) -> tuple[float, float, float]:
        """The part of `getLatency` in which outputs are copied."""
        return self._timers().latency("outputs")

    def cycleCount(self) -> int:
        """The cycles that a call would take on IPUs. It is an estimate, not a measurement."""
        if not self._options.log_cycle_count:
            raise Error("Cycle count logging is disabled. Please set option logCycleCount to True")
        return self._require_compiled("count cycles").device.cycle_count()


def trainingModel(
    model: Any, options: Options | None = None, optimizer: Any = None
) -> PoplarExecutor:
    """An executor whose every call trains `model`. The default is SGD with a rate of 0.01."""
    return PoplarExecutor(model, options, True, optimizer)


def inferenceModel(model: Any, options: Options | None = None) -> PoplarExecutor:
    """An executor that only runs `model`."""
    return PoplarExecutor(model, options, False)


def load(filename: _Path, edit_opts_fn: Callable[[Options], Any] | None = None) -> PoplarExecutor:
    """The compiled executor that `save` wrote. The file holds pickles, so it must be trusted."""
    exported = _export.Exported(filename)
    model, options, optimizer = exported.owners()
    options = options.clone()
    if edit_opts_fn is not None:
        edit_opts_fn(options)
    executor = PoplarExecutor(model, options, optimizer is not None, optimizer)
    executor._load(exported)
    return executor
