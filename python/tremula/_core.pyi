from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tremula._settings import BCE, L1, MSE, CrossEntropy, LinearHead, Optimizer, Options

__version__: str

class _ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...

class Error(Exception):
    """A model, an input or a file is not usable. The message says where and why."""

@final
class TensorInfo:
    """The name and the declared type of an input or an output."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> np.dtype[Any] | None: ...
    @property
    def shape(self) -> tuple[int | str | None, ...] | None: ...
    @property
    def is_sequence(self) -> bool: ...
    @property
    def is_optional(self) -> bool: ...

@final
class Profile:
    """Where the time and the memory of a run go. `str(profile)` is a summary for a terminal."""

    @property
    def seconds(self) -> float:
        """The measured mean time of a run. It is 0 with `runs=0`."""
    @property
    def layers(self) -> dict[str, dict[str, float]]:
        """For each layer's name, its measured `seconds`, and its `flops` and `bytes`, in a run."""
    @property
    def peak_bytes(self) -> int:
        """The planned peak of the host's memory, with weights, inputs and outputs."""
    @property
    def ipu_cycles(self) -> int | None:
        """The estimated cycles of a run on the IPUs, if an estimate could be made."""
    @property
    def fits_ipu(self) -> bool | None:
        """Whether every tile is estimated to have room, if an estimate could be made."""
    def write_html(self, path: str | PathLike[str]) -> None: ...
    def write_trace(self, path: str | PathLike[str]) -> None: ...

@final
class Session:
    """An ONNX model that is ready to run. Any number of threads may run it at once."""

    def __new__(
        cls,
        model: str | PathLike[str] | bytes | bytearray | memoryview | _ModelProto,
        threads: int | None = None,
        cache_dir: str | PathLike[str] | None = None,
        *,
        options: Options | None = None,
    ) -> Session: ...
    @property
    def inputs(self) -> list[TensorInfo]: ...
    @property
    def outputs(self) -> list[TensorInfo]: ...
    def run(self, inputs: Mapping[str, ArrayLike | None]) -> dict[str, Any]:
        """Runs the model and returns every output: an array, or for some models a list or None."""
    def profile(
        self,
        inputs: Mapping[str, ArrayLike | None],
        *,
        runs: int | None = None,
        ipu: str | None = None,
        ipus: int | None = None,
        memory_proportion: float | None = None,
        host_memory: int | str | None = None,
    ) -> Profile:
        """Measures runs on `inputs`, and estimates what one would take on IPUs."""

@final
class Schedule:
    """A learning rate for each step. `warmup` steps first rise along a line to `lr`."""

    @staticmethod
    def constant(lr: float, *, warmup: int = 0) -> Schedule: ...
    @staticmethod
    def cosine(lr: float, steps: int, *, warmup: int = 0, end: float = 0.0) -> Schedule: ...
    @staticmethod
    def linear(lr: float, steps: int, *, warmup: int = 0, end: float = 0.0) -> Schedule: ...
    @staticmethod
    def step(lr: float, step_size: int, gamma: float = 0.1, *, warmup: int = 0) -> Schedule: ...
    def __call__(self, step: int) -> float: ...

@final
class Trainer:
    """Trains an ONNX model. A call that fails leaves the trainer as it was."""

    def __new__(
        cls,
        model: str | PathLike[str] | bytes | bytearray | memoryview | _ModelProto,
        loss: CrossEntropy | MSE | L1 | BCE | str,
        optimizer: Optimizer,
        *,
        freeze: Iterable[str] | None = None,
        train: Iterable[str] | None = None,
        head: LinearHead | None = None,
        options: Options | None = None,
        threads: int | None = None,
        cache_dir: str | PathLike[str] | None = None,
    ) -> Trainer: ...
    def step(self, batch: Mapping[str, ArrayLike]) -> float:
        """Updates the weights once, and returns the loss that `batch` had before."""
    def evaluate(self, batch: Mapping[str, ArrayLike]) -> float:
        """The loss of `batch`, with no dropout and with running statistics."""
    def predict(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]: ...
    def profile(
        self,
        batch: Mapping[str, ArrayLike],
        *,
        runs: int | None = None,
        ipu: str | None = None,
        ipus: int | None = None,
        memory_proportion: float | None = None,
        host_memory: int | str | None = None,
    ) -> Profile:
        """Measures steps on `batch`, undoes them, and estimates what one would take on IPUs."""
    @property
    def trainable(self) -> list[str]: ...
    @property
    def untrained(self) -> dict[str, str]: ...
    @property
    def steps(self) -> int: ...
    @property
    def lr(self) -> float: ...
    @property
    def rank(self) -> int: ...
    @property
    def processes(self) -> int: ...
    def memory(self) -> dict[str, int]:
        """The bytes held in this process, by what they are for."""
    def set_hyperparameters(self, **settings: Any) -> None: ...
    def weights(self) -> dict[str, NDArray[Any]]: ...
    def set_weights(self, weights: Mapping[str, ArrayLike]) -> None: ...
    def optimizer_state(self) -> dict[str, NDArray[Any]]: ...
    def set_optimizer_state(self, state: Mapping[str, ArrayLike]) -> None: ...
    def save_checkpoint(self, path: str | PathLike[str]) -> None: ...
    def load_checkpoint(self, path: str | PathLike[str]) -> None: ...
    def export(self, path: str | PathLike[str]) -> None: ...

@final
class _Job:
    """The place of this process in its launcher's job; process 0 of 1 without a launcher.

    The first collective starts MPI. Every process must make the same calls in the same order.
    """

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def local_size(self) -> int: ...
    @staticmethod
    def join() -> None: ...
    @staticmethod
    def has_joined() -> bool: ...
    @staticmethod
    def leave() -> None: ...
    @staticmethod
    def barrier() -> None: ...
    @staticmethod
    def all_reduce(array: ArrayLike, op: Literal["sum", "mean", "min", "max"]) -> NDArray[Any]:
        """Reduces in the order of the processes. The mean of integers is rounded down."""
    @staticmethod
    def broadcast(array: ArrayLike, root: int) -> NDArray[Any]: ...
    @staticmethod
    def all_gather(array: ArrayLike) -> NDArray[Any]:
        """Joins along the first axis, whose size may differ. Scalars make a vector."""

def run_command(arguments: Sequence[str]) -> int: ...

@final
class _TracedStep:
    """Traced functions, compiled. `tremula._tensorflow.executable` has the recipe."""

    has_collectives: bool
    # Whether the last run stopped half way, which leaves the variables undefined.
    is_interrupted: bool

    def __init__(self, recipe: Any, settings: Any) -> None: ...
    def variables(self) -> list[tuple[str, str, bool, bool]]:
        """The name and element type of each, whether it is written, and whether it is off chip."""
    def outgoing(self) -> list[tuple[str, tuple[str, list[int]]]]: ...
    def write(self, name: str, value: NDArray[Any]) -> None: ...
    def read(self, name: str) -> NDArray[Any]: ...
    def set_seed(self, seed: int) -> None: ...
    def run(
        self,
        ready: dict[str, list[NDArray[Any]]],
        refill: Callable[[str], dict[str, list[NDArray[Any]]]],
    ) -> list[tuple[str, NDArray[Any]]]: ...
    def report(self) -> str: ...
