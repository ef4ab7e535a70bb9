"""Finding the line of the user's source that is running, and the module that it runs for."""

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from types import FrameType

import torch

_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_NOT_USERS = (_OWN, _TORCH, contextlib.__file__)
_LAYERS = os.path.join(_TORCH, "nn", "modules")
_MODULE_CALL = torch.nn.Module._call_impl.__code__


def current_place(boundary: FrameType, excludes: Sequence[str]) -> str:
    """The innermost line of the user's below `boundary`, or else that of PyTorch's layer."""
    frame: FrameType | None = sys._getframe(1)
    layer = None
    while frame is not None and frame is not boundary:
        file = frame.f_code.co_filename
        if not file.startswith(_NOT_USERS) and not any(part in file for part in excludes):
            return f"{file}:{frame.f_lineno}"
        if layer is None and file.startswith(_LAYERS):
            layer = f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return layer or "the model"


def current_module(boundary: FrameType, paths: Mapping[int, str]) -> str:
    """The path of the innermost module that is being called, of those whose ids are in `paths`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not boundary:
        if frame.f_code is _MODULE_CALL and id(frame.f_locals["self"]) in paths:
            return paths[id(frame.f_locals["self"])]
        frame = frame.f_back
    return ""
