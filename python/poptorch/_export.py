"""Exported executables. A file holds the record of the forward pass, which any release compiles."""

import io
import os
import pickle
import pickletools
import uuid
import zlib
from pathlib import Path
from typing import Any, TypeAlias

import torch

from ._arguments import Outline
from ._capture.graph import Record
from ._capture.model import LOSS, Capture
from ._compiled import Compiled
from ._optimizer_state import link_of, with_device_state
from ._strategies import require
from .options import Options
from .poptorch_core import Error

_FORMAT, _VERSION = "tremula.poptorch", 1

# What a pickle of plain data is made of. None of these imports or calls anything.
_PLAIN_OPCODES = """
    PROTO FRAME STOP MARK MEMOIZE BINGET NONE BININT BININT1 BININT2 LONG1 SHORT_BINUNICODE
    SHORT_BINBYTES BINBYTES BINBYTES8 EMPTY_LIST APPEND APPENDS EMPTY_DICT SETITEMS
""".split()  # noqa: SIM905

_FIELDS: dict[str, Any] = {
    "recorded": bytes,
    "micro_batches": int,
    "owners": bytes | None,
    "random_state": list | None,
}

Owners: TypeAlias = tuple[torch.nn.Module, Options, torch.optim.Optimizer | None]


def _pickled(contents: Any) -> bytes:
    with io.BytesIO() as buffer:
        torch.save(contents, buffer)
        return buffer.getvalue()


def _unpickled(contents: bytes) -> Any:
    return torch.load(io.BytesIO(contents), weights_only=False)


def _checksum(contents: dict[str, Any]) -> int:
    """PyTorch does not check its archives' own checksums, so it would load damaged weights."""
    checksum = 0
    for part in (contents[name] for name in _FIELDS):
        checksum = zlib.crc32(part if isinstance(part, bytes) else repr(part).encode(), checksum)
    return checksum


def _envelope(data: bytes) -> dict[str, Any]:
    """The dictionary of plain data that a file holds, or an empty one. This runs no code."""
    try:
        is_plain = all(opcode.name in _PLAIN_OPCODES for opcode, _, _ in pickletools.genops(data))
        contents = pickle.loads(data) if is_plain else None
    except Exception:
        return {}
    return contents if isinstance(contents, dict) else {}


def _is_whole(contents: dict[str, Any]) -> bool:
    """Files of the first release have no checksum."""
    if set(contents) - {"checksum"} != {"format", "version", *_FIELDS}:
        return False
    if not all(isinstance(contents[name], kind) for name, kind in _FIELDS.items()):
        return False
    if not all(isinstance(word, int) for word in contents["random_state"] or []):
        return False
    return "checksum" not in contents or contents["checksum"] == _checksum(contents)


def write(
    path: str | os.PathLike[str],
    compiled: Compiled,
    options: Options,
    owners: Owners | None,
    random_state: list[int] | None,
) -> None:
    """The module is pickled apart, so that reading the rest does not need its class."""
    state = owners and owners[2] and with_device_state(owners[2], {})
    capture = {**vars(compiled.capture), "record": tuple(compiled.capture.record)}
    contents = {
        "format": _FORMAT,
        "version": _VERSION,
        "recorded": _pickled((capture, compiled.outlines)),
        "micro_batches": options._micro_batches_in_a_call(),
        "owners": owners and _pickled((owners, state)),
        "random_state": random_state,
    }
    contents["checksum"] = _checksum(contents)
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            pickle.dump(contents, file, protocol=4)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Exported:
    """A file that `write` made."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        contents = _envelope(Path(path).read_bytes())
        version = contents.get("version") if contents.get("format") == _FORMAT else None
        if isinstance(version, int) and version > _VERSION:
            raise Error(f"{path} was exported by a later release of Tremula")
        if version != _VERSION or not _is_whole(contents):
            raise Error(f"{path} is not an executable that Tremula exported, or it is damaged")
        self._path, self._contents = path, contents
        self.random_state: list[int] | None = contents["random_state"]

    def owners(self) -> Owners:
        has_model = self._contents["owners"] is not None
        require(has_model, f"{self._path} was exported without its model: use loadExecutable")
        (model, options, optimizer), state = _unpickled(self._contents["owners"])
        if state and state["ipu_state"] is not None:
            link_of(optimizer).waiting = state["ipu_state"], state["ipu_param"]
        return model, options, optimizer

    def recorded(self, options: Options, is_training: bool) -> tuple[Capture, dict[str, Outline]]:
        fields, outlines = _unpickled(self._contents["recorded"])
        capture = Capture(**{**fields, "record": Record(*fields["record"])})
        if is_training != (LOSS in dict(capture.record.outputs)):
            raise Error(
                f"{self._path} was not exported for {'training' if is_training else 'inference'}"
            )
        if (then := self._contents["micro_batches"]) != (now := options._micro_batches_in_a_call()):
            raise Error(
                f"{self._path} takes {then} micro-batches in a call, but the options make {now}"
            )
        return capture, outlines
