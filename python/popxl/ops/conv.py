"""Convolution and pooling over `[batch, channels, spatial...]`.

Padding lists the amounts before each spatial axis, then those after.
"""

from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

from popxl.tensor import Tensor

from ._apply import checked, choice, ints, onnx
from ._layers import partials, proportion

PadType: TypeAlias = Literal["not_set", "same_upper", "same_lower", "valid"]
_Sizes: TypeAlias = Iterable[int] | None

_PAD_TYPES = {
    "not_set": "NOTSET",
    "same_upper": "SAME_UPPER",
    "same_lower": "SAME_LOWER",
    "valid": "VALID",
}


def _window(stride: _Sizes, padding: _Sizes, dilation: _Sizes, pad_type: str) -> dict[str, Any]:
    """The attributes of a window. Defaults are left out, so that they fit any number of axes."""
    pad_type = choice("the padding type", pad_type, _PAD_TYPES)
    attributes: dict[str, Any] = {"auto_pad": _PAD_TYPES[pad_type]}
    for name, given, default in (
        ("strides", stride, 1),
        ("pads", padding, 0),
        ("dilations", dilation, 1),
    ):
        sizes = [] if given is None else ints(given)
        if any(size != default for size in sizes):
            attributes[name] = sizes
    return attributes


def conv(
    t: Tensor,
    weight: Tensor,
    stride: _Sizes = (1, 1),
    padding: _Sizes = (0, 0, 0, 0),
    dilation: _Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Iterable[float] | None = None,
    partials_types: Iterable[str] | None = None,
    enable_conv_dithering: Iterable[int] | None = None,
) -> Tensor:
    """Correlates `t` with weights of the shape `[out, in / groups, taps...]`."""
    window = _window(stride, padding, dilation, pad_type)
    sums = partials(*partials_types or ()) | proportion(available_memory_proportions)
    return onnx("Conv", t, weight, group=groups, **window, **sums)


def conv_transpose(
    t: Tensor,
    weight: Tensor,
    stride: _Sizes = (1, 1),
    padding: _Sizes = (0, 0, 0, 0),
    dilation: _Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: _Sizes = (),
    output_shape: _Sizes = (),
    available_memory_proportions: Iterable[float] | None = None,
    partials_types: Iterable[str] | None = None,
    enable_conv_dithering: Iterable[int] | None = None,
) -> Tensor:
    """Spreads `t` through weights of the shape `[in, out / groups, taps...]`."""
    window = _window(stride, padding, dilation, pad_type)
    if extra := ints(output_padding or ()):
        window["output_padding"] = extra
    if sizes := ints(output_shape or ()):
        window["output_shape"] = sizes[2 - checked(t).rank :]
    sums = partials(*partials_types or ()) | proportion(available_memory_proportions)
    return onnx("ConvTranspose", t, weight, group=groups, **window, **sums)


def _pool(op: str, t: Tensor, out_pads: _Sizes, in_dilations: _Sizes, **attributes: Any) -> Tensor:
    if any(ints(out_pads or ())) or any(size != 1 for size in ints(in_dilations or ())):
        raise NotImplementedError("Tremula does not support out_pads or in_dilations in a pool")
    return onnx(op, checked(t), **attributes)


def average_pool(
    t: Tensor,
    kernel_size: Iterable[int],
    stride: _Sizes = None,
    padding: _Sizes = None,
    out_pads: _Sizes = None,
    dilation: _Sizes = None,
    in_dilations: _Sizes = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
) -> Tensor:
    """The mean under each position of a window, without the padding. The stride defaults to 1."""
    window = _window(stride, padding, dilation, auto_pad)
    window.update(kernel_shape=ints(kernel_size), ceil_mode=int(ceil_mode))
    return _pool("AveragePool", t, out_pads, in_dilations, **window)


def max_pool(
    t: Tensor,
    kernel_size: Iterable[int],
    stride: _Sizes = None,
    padding: _Sizes = None,
    out_pads: _Sizes = None,
    dilation: _Sizes = None,
    in_dilations: _Sizes = None,
    auto_pad: PadType = "not_set",
    ceil_mode: bool = False,
    storage_order: Literal["row", "column"] = "row",
) -> Tensor:
    """The greatest element under each position of a window. The stride defaults to 1."""
    # The order concerns only the indices of the maxima, which are not returned.
    choice("the storage order", storage_order, ("row", "column"))
    window = _window(stride, padding, dilation, auto_pad)
    window.update(kernel_shape=ints(kernel_size), ceil_mode=int(ceil_mode))
    return _pool("MaxPool", t, out_pads, in_dilations, **window)
