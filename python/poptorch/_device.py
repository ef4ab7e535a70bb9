"""A compiled step with its variables: what stands for the IPU."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy
import torch

import popart
from popart import _native
from popart._compile import cycle_count, load, settings_of
from popart._estimate import IpuSettings
from popart._flow import flow_of, scaled_out
from popart._options import check
from popart._recipe import Recipe
from tremula._core import _Job

from ._capture.model import LOSS, Capture
from ._host_calls import Exchange
from ._latency import Timers
from ._tensors import NamedType, elements, empty, memory, named_type
from .options import Options
from .poptorch_core import Error, _as_poptorch_errors

_SEED, _ITERATIONS = "tremula/seed", "tremula/iterations"
_ANY_DEVICE = popart.DeviceInfo(popart.DeviceType.Cpu, _fits_anything=True)
_MASK = (1 << 32) - 1


class Fetch(NamedTuple):
    """A tensor that returns to the host."""

    # "output", "gradient", "variable" or "updated".
    kind: str
    name: str
    # The name of an `OutputMode`.
    mode: str
    period: int = 1


class Device:
    """Builds the step. `load` compiles it, and then its variables are zeros."""

    def __init__(
        self,
        capture: Capture,
        fetches: Sequence[Fetch],
        session: popart.SessionOptions,
        options: Options,
        recipe: Recipe | None,
    ) -> None:
        record, self._host_calls = capture.record, capture.host_calls
        self._replicas = session.replicatedGraphCount
        with _as_poptorch_errors():
            check(session, is_training=recipe is not None)
            settings, batches = (
                settings_of(session, "POPTORCH_CACHE_DIR"),
                popart.DataFlow(options.device_iterations, {}),
            )
            flow = flow_of(batches, popart.InputShapeInfo(), _ANY_DEVICE, session, settings)
            settings = settings._replace(ipu=_for_estimate(settings.ipu, capture, options))
            self._settings = scaled_out(settings, session, flow, has_stages=True)
            training = None if recipe is None else (LOSS, recipe)
            self._step, variables, fetched = _native.recorded_step(record, flow, fetches, training)
        self._variables = {
            name: (i, (ty[0], list(ty[1]))) for i, (name, ty, _) in enumerate(variables)
        }
        self.weights = {name: ty for _, name, ty, role in record.sources if role == "variable"}
        changing = [name for name, _, changes in variables if changes]
        self.changing_weights = [name for name in changing if name in self.weights]
        self.optimizer_state = [x for x in changing if x not in (*self.weights, _SEED, _ITERATIONS)]
        self._inputs = [ty for *_, ty, role in record.sources if role == "data"]
        self._results = [
            _stacked(ty, count * session.replicatedGraphCount) for ty, count in fetched
        ]
        # When the last run started and ended, by `time.perf_counter`.
        self.last_run: tuple[float, float] | None = None

    def load(self, name: str) -> None:
        with _as_poptorch_errors():
            self._loaded = load(self._step, self._settings, name)
        self._loaded.time_transfers()
        del self._step

    def run(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """Runs the step on arrays, and gives each fetch with its values joined along axis 0."""
        results = [empty(ty) for ty in self._results]
        sinks = [memory(result) for result in results]
        self.last_run, start = None, time.perf_counter()
        with _as_poptorch_errors():
            if self._host_calls:
                host = Exchange(self._host_calls, inputs, self._inputs, sinks, self._replicas)
                self._loaded.run_with_callbacks(host.load, host.store, [0] * host.streams)
            else:
                self._loaded.run(list(enumerate(inputs)), list(enumerate(sinks, len(inputs))))
        self.last_run = (start, time.perf_counter())
        return results

    def timers(self) -> Timers:
        """When the last run took each input and gave each fetch."""
        start, end = self._require_run()
        # The streams of host calls come first.
        first = sum(call.operands + call.results for call in self._host_calls)
        streams = self._loaded.transfer_times()[first:]
        streams = [[(start + a, start + b) for a, b in stream] for stream in streams]
        inputs, outputs = streams[: len(self._inputs)], streams[len(self._inputs) :]
        return Timers(inputs, outputs, start, end)

    def cycle_count(self) -> int:
        start, end = self._require_run()
        with _as_poptorch_errors():
            return cycle_count(self._loaded, round(1e9 * (end - start)))

    def _require_run(self) -> tuple[float, float]:
        if self.last_run is None:
            raise Error("Cannot read timers: the model has not run yet")
        return self.last_run

    def set_recipe(self, recipe: Recipe) -> torch.Tensor:
        """Sends an optimizer's numbers, and gives them as the step reads them."""
        with _as_poptorch_errors():
            numbers = _native.hyper_parameters(recipe)
            self._loaded.set_inputs([numbers])
        return torch.from_numpy(numbers)

    def write(self, name: str, tensor: torch.Tensor) -> None:
        index, (dtype, shape) = self._variables[name]
        if list(tensor.shape) != shape:
            raise Error(f"{name} has the shape {list(tensor.shape)}, but was compiled as {shape}")
        with _as_poptorch_errors():
            self._loaded.write_variable(index, elements(tensor, getattr(torch, dtype)))

    def read(self, name: str) -> torch.Tensor:
        tensor = empty(self._variables[name][1])
        self.read_into(name, tensor)
        return tensor

    def read_into(self, name: str, tensor: torch.Tensor) -> None:
        index, ty = self._variables[name]
        is_exact = (
            tensor.dtype is not torch.float64 and named_type(tensor.dtype, tensor.shape) == ty
        )
        if is_exact and tensor.is_contiguous():
            with _as_poptorch_errors():
                self._loaded.read_variable(index, memory(tensor))
        else:
            tensor.data.copy_(self.read(name))

    def seed(self, seed: int) -> None:
        """All processes of a job take the first one's seed, so that they round alike."""
        words = numpy.array([seed & _MASK, seed >> 32 & _MASK])
        words = _Job.broadcast(words, 0) if self._settings.distributed else words
        self.random_state = [*words.tolist(), 0]

    @property
    def random_state(self) -> list[int]:
        """The two words of the seed, and the number of iterations so far."""
        if _SEED not in self._variables:
            return [0, 0, 0]
        return [*self.read(_SEED).tolist(), int(self.read(_ITERATIONS))]

    @random_state.setter
    def random_state(self, state: Sequence[int]) -> None:
        if len(state) != 3:
            raise Error(f"a state of the random numbers has 3 integers, not {len(state)}")
        if _SEED in self._variables:
            self.write(_SEED, torch.tensor(state[:2]))
            self.write(_ITERATIONS, torch.tensor(state[2]))

    def report(self) -> str:
        """The steps of the plan, and its memory."""
        return self._loaded.report(True, True, True, False)


def _for_estimate(settings: IpuSettings, capture: Capture, options: Options) -> IpuSettings:
    return settings._replace(
        interface="Poptorch",
        version=f"ipu{options.ipu_version if options.exists('ipu_version') else 2}",
        io_tiles=str(options.TensorLocations.toDict().get("numIOTiles", settings.io_tiles)),
        ipu_proportions=[(ipu, str(x)) for ipu, x in options.available_memory_proportion.items()],
        stage_ipus=capture.ipus,
        layers=[(place, None, x, None) for place, x in capture.memory_proportions.items()],
    )


def _stacked(ty: tuple[str, Sequence[int]], count: int) -> NamedType:
    dtype, shape = ty
    if not shape:
        return dtype, [count] if count > 1 else []
    return dtype, [count * shape[0], *shape[1:]]
