"""The options that act on the IPU estimate, for every front end."""

import numbers
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from ._devices import _TILES_IN_A_MODEL, _TILES_IN_HARDWARE, DeviceInfo
from ._enums import DeviceType, SubgraphCopyingStrategy
from ._options import SessionOptions

# A place in the model, and its own IPU, memory proportion and choice of half partials.
Layer: TypeAlias = tuple[str, int | None, float | None, bool | None]
Interface: TypeAlias = Literal["Popart", "Popxl", "Poptorch", "TensorFlow"]

PROPORTION = "availableMemoryProportion"


class IpuSettings(NamedTuple):
    """What the bindings read. Text is parsed there, so a fault in it stops only the estimate."""

    interface: Interface = "Popart"
    version: str = "ipu2"
    # Empty for all that the chip has.
    tiles: str = ""
    io_tiles: str = "0"
    matmul_proportion: str = "0.6"
    convolution_proportion: str = "0.6"
    ipu_proportions: Sequence[tuple[int, str]] = ()
    # For each replica. None is one for each stage.
    ipus: int | None = None
    stage_ipus: Sequence[int] = ()
    layers: Sequence[Layer] = ()
    outlining: bool = True
    copies_just_in_time: bool = False
    # For a front end whose program holds the optimizer's state whole on the host.
    shards_state: bool = False

    def on(self, device: DeviceInfo) -> "IpuSettings":
        """The same for the IPUs of `device`. A simulator's default size means a whole chip."""
        if device.type is DeviceType.Cpu:
            return self
        is_whole = device.tilesPerIPU in (_TILES_IN_A_MODEL, _TILES_IN_HARDWARE)
        tiles = "" if is_whole else str(device.tilesPerIPU)
        return self._replace(version=device.ipuVersion, tiles=tiles)


def ipu_settings_of(options: SessionOptions) -> IpuSettings:
    """Those among a session's options."""
    return IpuSettings(
        io_tiles=str(options.numIOTiles),
        matmul_proportion=str(options.matmulOptions.get(PROPORTION, 0.6)),
        convolution_proportion=str(options.convolutionOptions.get(PROPORTION, 0.6)),
        outlining=options.enableOutlining,
        copies_just_in_time=options.subgraphCopyingStrategy is SubgraphCopyingStrategy.JustInTime,
    )


def own_proportion(given: Any) -> float | None:
    """The proportion that an op was given, alone or first in a list, if it was given one."""
    first = next(iter(given), None) if isinstance(given, list | tuple) else given
    return float(first) if isinstance(first, numbers.Real) and float(first) >= 0 else None
