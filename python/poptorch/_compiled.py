"""A model that has been recorded and compiled, with its weights and its optimizer."""

from collections.abc import Sequence
from typing import Any

import torch

from . import _optimizer_state, optim
from ._arguments import Outline
from ._batches import Traffic
from ._capture.model import Capture, named_tensors
from ._device import Device
from ._logging import Progress
from ._optimizer_state import Tensors, link_of
from ._recipes import Translation
from ._session_options import check_placement, session_options
from ._weights import Weights
from .options import Options
from .poptorch_core import Error


class Compiled:
    """Everything that an executor has once it is compiled."""

    def __init__(
        self,
        model: torch.nn.Module,
        options: Options,
        optimizer: torch.optim.Optimizer | None,
        recorded: tuple[Capture, dict[str, Outline]],
        progress: Progress,
    ) -> None:
        self.capture, self.outlines = capture, _ = recorded
        is_training = optimizer is not None
        _check(capture, options, is_training)
        self._names = {id(tensor): name for name, tensor in named_tensors(model).items()}
        every_name = (
            model.named_parameters(remove_duplicate=False),
            model.named_buffers(remove_duplicate=False),
        )
        aliases = {name: self._names[id(x)] for named in every_name for name, x in named}
        self.traffic = Traffic(capture, options, aliases, is_training)
        self._optimizer, recipe, needs_running_mean = optimizer, None, False
        if optimizer is not None:
            scales = options.Training.automatic_loss_scaling
            self._translation = Translation(optimizer, self._names, capture.record.trained, scales)
            recipe = self._translation.recipe(optimizer)
            needs_running_mean = self._translation.needs_running_mean
        session = session_options(options, capture.ipus, is_training, needs_running_mean)
        progress.advance()
        self.device = Device(capture, self.traffic.fetches, session, options, recipe)
        progress.advance()
        kind = "training" if is_training else "inference"
        self.device.load(options.model_name if options.exists("model_name") else kind)
        progress.advance()
        self.weights = Weights(model, self.device)
        self.device.seed(
            options.random_seed if options.exists("random_seed") else torch.initial_seed()
        )
        if optimizer is not None:
            self._adopt_host_state(optimizer)
            self.set_optimizer(optimizer)

    def run(self, inputs: Sequence[torch.Tensor]) -> Any:
        self.weights.follow_training()
        arrays = self.traffic.outgoing(inputs)
        if self._optimizer is not None:
            if self._link.is_loaded:
                self.set_optimizer(self._optimizer)
            # Tells a scheduler of learning rates that the optimizer has stepped.
            vars(self._optimizer)["_opt_called"] = True
            self.weights.mark_stale()
        return self.traffic.incoming(self.device.run(arrays), inputs)

    def set_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._numbers = self.device.set_recipe(self._translation.recipe(optimizer))
        if self._optimizer is not optimizer:
            self.release_optimizer()
        self._optimizer, self._link = optimizer, link_of(optimizer)
        self._link.fetch, self._link.names = self.optimizer_state, self._names
        if not isinstance(optimizer, optim.Optimizer):
            _optimizer_state.add_hooks(optimizer)
        if self._link.is_loaded:
            self._adopt_host_state(optimizer)
            self._link.is_loaded = False
        self._send_waiting_state()

    def release_optimizer(self, keep_state: bool = False) -> None:
        """The optimizer stops reading its state from the device, and may get a copy of it."""
        if self._optimizer is not None and self._link.fetch == self.optimizer_state:
            if keep_state and not self._link.is_loaded:
                self._hand_over_state(self._optimizer)
            self._link.fetch = None

    def _hand_over_state(self, optimizer: torch.optim.Optimizer) -> None:
        """One of PyTorch's own optimizers gets it in the form in which its `step` carries on."""
        state = self.optimizer_state()
        if isinstance(optimizer, optim.Optimizer):
            self._link.waiting = state
            return
        for weight in (x for group in optimizer.param_groups for x in group["params"]):
            if own := _optimizer_state.for_pytorch(optimizer, state[0], weight):
                optimizer.state[weight] = own

    def optimizer_state(self) -> tuple[Tensors, Tensors]:
        state = {name: self.device.read(name) for name in self.device.optimizer_state}
        return state, {"hyper_parameters": self._numbers}

    def _send_waiting_state(self) -> None:
        if self._link.waiting is None:
            return
        state, self._link.waiting = self._link.waiting[0], None
        slots = {
            name for name in (*state, *self.device.optimizer_state) if name.startswith("optimizer/")
        }
        if misfits := sorted(slots - (state.keys() & set(self.device.optimizer_state))):
            raise Error(
                f"the optimizer's loaded state does not fit the model: {', '.join(misfits[:5])}"
            )
        for name in state.keys() & set(self.device.optimizer_state):
            self.device.write(name, state[name])

    def _adopt_host_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Carries on from the steps that the optimizer has made in PyTorch itself."""
        state = _optimizer_state.from_pytorch(optimizer, self._names)
        for name in state.keys() & set(self.device.optimizer_state):
            self.device.write(name, state[name])


def _check(capture: Capture, options: Options, is_training: bool) -> None:
    check_placement(options, capture.ipus, is_training)
    if capture.written_buffers and options.replication_factor > 1 and options.broadcast_buffers:
        raise Error(
            f"PopTorch does not support broadcasting buffers, and the model changes "
            f"{', '.join(capture.written_buffers)}: use Options.broadcastBuffers(False) to let "
            "each replica keep its own"
        )
    if capture.changed_inputs and options.input_group_size > 1:
        raise Error("a model cannot change in place an input that several replicas share")
