"""Keras's train, test and predict functions, compiled."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
import tf_keras
from numpy.typing import NDArray

from . import feeds, system, tracing
from .executable import Executable, Loops, Update, release_variables
from .keras_options import Accumulation, options_of
from .keras_stages import require_consecutive

_INFEED = "batch"
# So much data is fetched before a run, and again whenever it has been used up.
_BYTES_AHEAD = 64 << 20

_optimizers = tf_keras.optimizers
_STOCK_MINIMIZE = (_optimizers.Optimizer.minimize, _optimizers.legacy.Optimizer.minimize)


class _Traced(NamedTuple):
    """One step of a model. With an update, its outputs are the logs, the loss and the gradients."""

    step: tracing.Trace
    update: Update | None
    batch_bytes: int
    # The op, if any, for which the update cannot be given the sum of the replicas' gradients.
    misuse: str | None


class StepFunction:
    """What `make_train_function` and its siblings give. `kind` is "train", "test" or "predict"."""

    def __init__(self, model: Any, kind: str) -> None:
        self._model, self.kind = model, kind
        self._traces: dict[str, _Traced] = {}
        self._executables: dict[str, Executable] = {}

    def __call__(self, iterator: Any) -> Any:
        if isinstance(iterator, Batches):
            return iterator.advance()
        # `train_on_batch` and its siblings give one batch.
        spec = iterator.element_spec
        if (replicas := self.replicas(spec)) > 1:
            raise ValueError(f"One batch cannot be shared among {replicas} replicas")
        try:
            return self.batches(iterator, self.compile(spec, 1)).advance()
        finally:
            release_variables()

    def replicas(self, spec: Any) -> int:
        """How many replicas this process has, for batches of `spec`."""
        stages = len(self._traced(spec).step.found.stages)
        mapping = self._options(spec).device_mapping
        if stages and mapping is not None and len(mapping) != stages:
            raise ValueError(f"The device_mapping {mapping} is not one for each of {stages} stages")
        ipus = max(tf.nest.flatten(mapping)) + 1 if stages and mapping else max(stages, 1)
        device = self._model.distribute_strategy.extended.ipu_device
        return system.current().local_replicas(device, ipus)

    def compile(self, spec: Any, steps: int) -> Executable:
        """The program that takes `steps` batches on each replica."""
        traced, options = self._traced(spec), self._options(spec)
        micro_batches = self._micro_batches(spec)
        if steps % micro_batches:
            raise RuntimeError(
                f"The number of steps per execution, {steps}, must be divisible by the "
                f"{micro_batches} gradient accumulation steps per replica"
            )
        if traced.misuse and self.replicas(spec) * system.current().processes() > 1:
            raise ValueError(
                "With replicas and gradient accumulation, an optimizer may only scale gradients "
                f"before they are summed over the replicas, but it gives one to {traced.misuse}"
            )
        is_asynchronous = options_of(self._model).asynchronous_callbacks
        loops = Loops(
            replicas=self.replicas(spec),
            iterations=steps // micro_batches,
            micro_batches=micro_batches,
            accumulation=options.method,
            keeps_all=self.kind == "predict" or is_asynchronous or options.averages_logs,
            overlaps_stages=options.overlaps and (self.kind != "train" or bool(traced.update)),
            offloads_state=options.offloads_state,
            placement=system.Placement(
                tuple(max([0, *tf.nest.flatten(x)]) for x in options.device_mapping or ()),
                tuple(options.stage_proportions),
                options.shards_state,
            ),
        )
        known = self._executables.get(key := self._key(spec))
        if known is None or not known.is_for(loops):
            known = self._executables[key] = Executable(
                traced.step, traced.update, loops, self.kind
            )
        return known

    def batches(self, iterator: Any, executable: Executable) -> "Batches":
        """An epoch of `executable` on `iterator`."""
        spec = iterator.element_spec
        traced, options = self._traced(spec), self._options(spec)
        round_length = (options.steps or 1) if options.averages_logs else 1
        reports_each = options_of(self._model).asynchronous_callbacks

        def results(outputs: list[NDArray[Any]]) -> list[Any]:
            if executable.drops_outfeeds():
                outputs = [np.zeros_like(array) for array in outputs]
            loops = executable.loops
            steps = loops.iterations * loops.micro_batches
            ends = range(1, steps + 1) if reports_each else [steps if loops.keeps_all else 1]
            if self.kind == "predict":
                length = 1 if reports_each else steps
                reports = [[_rows(x[end - length : end]) for x in outputs] for end in ends]
            else:
                reports = [[_log(x[:end][-round_length:, -1]) for x in outputs] for end in ends]
            return [self._structured(traced, report) for report in reports]

        return Batches(iterator, executable, traced.batch_bytes, results)

    @staticmethod
    def _structured(traced: _Traced, outputs: list[Any]) -> Any:
        if traced.update is None:
            return traced.step.structured(outputs)
        return traced.step.structured([*outputs, *[None] * (1 + len(traced.update.trained))])[0]

    def _options(self, spec: Any) -> Accumulation:
        has_stages = bool(self._traced(spec).step.found.stages)
        return options_of(self._model).in_force(has_stages=has_stages)

    def _micro_batches(self, spec: Any) -> int:
        traced, steps = self._traced(spec), self._options(spec).steps
        if self.kind != "train":
            return 1
        if steps is None and traced.step.found.stages:
            raise ValueError(
                "The model has pipeline stages, so training needs "
                "`set_pipelining_options(gradient_accumulation_steps_per_replica=...)`"
            )
        if (steps or 1) > 1 and (obstacle := _obstacle_to_accumulation(self._model)):
            raise obstacle
        return steps or 1

    def _accumulates(self) -> bool:
        options = options_of(self._model)
        return max(options.accumulation.steps or 1, options.pipelining.steps or 1) > 1

    def _key(self, spec: Any) -> str:
        """What a trace depends on."""
        return repr((spec, self.kind == "train" and self._accumulates()))

    def _traced(self, spec: Any) -> _Traced:
        key = self._key(spec)
        if key not in self._traces:
            if self._model.run_eagerly:
                raise RuntimeError("Keras models cannot run eagerly on an IPU: unset `run_eagerly`")
            is_split = self.kind == "train" and not _obstacle_to_accumulation(self._model)
            step, update = self._trace_split(spec) if is_split else (self._trace_whole(spec), None)
            misuse = None if update is None else _first_misuse(update.trace)
            if misuse and not self._accumulates():
                step, update, misuse = self._trace_whole(spec), None, None
            require_consecutive(step.found.stages)
            leaves = [x for x in tf.nest.flatten(spec) if isinstance(x, tf.TensorSpec)]
            size = sum(leaf.shape.num_elements() * leaf.dtype.size for leaf in leaves)
            self._traces[key] = _Traced(step, update, size, misuse)
        return self._traces[key]

    def _trace_whole(self, spec: Any) -> tracing.Trace:
        step = tracing.with_control_flow(getattr(self._model, f"{self.kind}_step"))
        strategy = self._model.distribute_strategy
        return tracing.trace(strategy, lambda: step(feeds.receive(_INFEED, spec)))

    def _trace_split(self, spec: Any) -> tuple[tracing.Trace, Update]:
        """Traces the step up to its gradients, and the optimizer by itself."""
        model, optimizer = self._model, self._model.optimizer
        trained: list[Any] = []

        def step() -> tuple[Any, Any, list[Any]]:
            losses: list[Any] = []
            pairs: list[tuple[Any, Any]] = []

            def minimize(loss: Any, *args: Any, **kwargs: Any) -> None:
                losses.append(tf.reduce_sum(loss))
                type(optimizer).minimize(optimizer, loss, *args, **kwargs)

            vars(optimizer).update(
                minimize=minimize, apply_gradients=lambda x, **_: pairs.extend(x)
            )
            try:
                logs = tracing.with_control_flow(model.train_step)(feeds.receive(_INFEED, spec))
            finally:
                del vars(optimizer)["minimize"], vars(optimizer)["apply_gradients"]
            trained[:] = _with_gradients(pairs)
            gradients = [tf.convert_to_tensor(x) for x, _ in pairs if x is not None]
            return logs, losses[0], gradients

        def update(*gradients: Any) -> None:
            apply = tracing.with_control_flow(optimizer.apply_gradients)
            apply(list(zip(gradients, trained, strict=True)))

        strategy = model.distribute_strategy
        traced = tracing.trace(strategy, step)
        gradients = traced.function.structured_outputs[2]
        specs = [tf.TensorSpec(x.shape, y.dtype) for x, y in zip(trained, gradients, strict=True)]
        return traced, Update(tracing.trace(strategy, update, specs, is_reduced=True), trained)


def _obstacle_to_accumulation(model: Any) -> Exception | None:
    """Why the step cannot be cut between its gradients and its update, if it cannot."""
    step = getattr(model.train_step, "__func__", None)
    if step is not tf_keras.Model.train_step:
        return RuntimeError("Gradient accumulation cannot be used with an overridden `train_step`")
    if getattr(model.optimizer.minimize, "__func__", None) not in _STOCK_MINIMIZE:
        return ValueError("Gradient accumulation cannot be used with an overridden `minimize`")
    if not model.distribute_strategy.extended.reduces_on_device:
        return ValueError("Gradient accumulation needs `add_ipu_cross_replica_reductions=True`")
    if model.built and not model.trainable_variables:
        return ValueError("The model has no trainable variables to accumulate gradients for")
    return None


def _first_misuse(update: tracing.Trace) -> str | None:
    return update.found.gradients.first_misuse(update.function.graph)


def _with_gradients(pairs: list[tuple[Any, Any]]) -> list[Any]:
    """The variables that have a gradient."""
    missing = [variable.name for gradient, variable in pairs if gradient is None]
    if len(missing) == len(pairs):
        raise ValueError(f"No gradients provided for any variable: {missing}")
    if missing:
        system.logger.warning("Gradients do not exist for variables %s", missing)
    return [variable for gradient, variable in pairs if gradient is not None]


def _rows(outputs: NDArray[Any]) -> NDArray[Any]:
    """`[step, replica, row, ..]` in the order of the dataset."""
    return outputs.reshape(np.prod(outputs.shape[:3]), *outputs.shape[3:])


def _log(values: NDArray[Any]) -> Any:
    return values[0] if len(values) == 1 else sum(values) / len(values)


class Batches:
    """What a data handler gives Keras in place of an iterator: one epoch's runs."""

    def __init__(
        self,
        iterator: Iterator[Any],
        executable: Executable,
        batch_bytes: int,
        results: Callable[[list[NDArray[Any]]], list[Any]],
    ) -> None:
        self._iterator, self._executable, self._results = iterator, executable, results
        self._steps_ahead = max(_BYTES_AHEAD // max(batch_bytes * executable.loops.replicas, 1), 1)
        self._unreported: deque[Any] = deque()

    def advance(self) -> Any:
        """The next logs or predictions, which may be left from the last run."""
        if not self._unreported:
            self._unreported.extend(self._results(self._run()))
        return self._unreported.popleft()

    def _run(self) -> list[NDArray[Any]]:
        loops = self._executable.loops
        remaining = loops.iterations * loops.micro_batches

        def fetch() -> feeds.Transfers:
            nonlocal remaining
            steps = min(remaining, self._steps_ahead)
            remaining -= steps
            return feeds.take(self._iterator, _INFEED, steps * loops.replicas)

        def refill(name: str) -> feeds.Transfers:
            try:
                if name == _INFEED:
                    return fetch()
                return feeds.take(feeds.FEEDS[name].iterator, name, loops.replicas)
            except StopIteration:
                # Keras would take `StopIteration` for an orderly end, but this run is lost.
                raise ValueError("The dataset ran out in the middle of an execution") from None

        return self._executable.run(fetch() if self._executable.takes_data() else {}, refill)
