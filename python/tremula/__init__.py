"""Compiles ONNX models ahead of time, and runs or trains them on the CPU."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from tremula._core import Error, Profile, Schedule, Session, TensorInfo, Trainer, __version__
from tremula._settings import (
    BCE,
    L1,
    LAMB,
    MSE,
    SGD,
    AdaDelta,
    AdaGrad,
    Adam,
    AdaMax,
    AdamW,
    CrossEntropy,
    LinearHead,
    Optimizer,
    Options,
    RMSProp,
)

__all__ = [
    "BCE",
    "L1",
    "LAMB",
    "MSE",
    "SGD",
    "AdaDelta",
    "AdaGrad",
    "AdaMax",
    "Adam",
    "AdamW",
    "CrossEntropy",
    "Error",
    "LinearHead",
    "Optimizer",
    "Options",
    "Profile",
    "RMSProp",
    "Schedule",
    "Session",
    "TensorInfo",
    "Trainer",
    "__version__",
]


def __getattr__(name: str) -> _ModuleType:
    # It needs `onnx`, so it is imported only on demand.
    if name == "onnx_backend":
        return _import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
