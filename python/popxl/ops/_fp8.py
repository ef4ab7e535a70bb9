"""Ops on 8-bit floats. Each takes `log2_scale`, an int32 scalar tensor in `[-32, 32)`."""

from collections.abc import Iterable

from popxl import dtypes
from popxl.tensor import Tensor

from ._apply import checked, own
from ._layers import matmul
from .conv import PadType, _Sizes, conv, conv_transpose

_FP8 = (dtypes.float8_143, dtypes.float8_152)
_WIDE = (dtypes.float16, dtypes.float32)


def _require(role: str, dtype: dtypes.dtype, allowed: tuple[dtypes.dtype, ...]) -> None:
    if dtype not in allowed:
        names = " or ".join(f"popxl.{option.name}" for option in allowed)
        raise TypeError(f"{role} must be of type {names}, not {dtype}")


def _scaled(t: Tensor, log2_scale: Tensor, dtype: dtypes.dtype) -> Tensor:
    if checked(log2_scale).rank:
        raise ValueError(f"log2_scale must be a scalar tensor, not {log2_scale}")
    _require("log2_scale", log2_scale.dtype, (dtypes.int32,))
    return own("Pow2Scale", t, own("CheckScale", log2_scale), dtype=dtype.name)


def _widened(t: Tensor) -> Tensor:
    _require(str(t), checked(t).dtype, _FP8)
    return own("FromFp8", t, fp8=t.dtype.name)


def pow2scale_cast_to_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """`t * 2 ** log2_scale`, rounded to the nearest 8-bit float. What is too large saturates."""
    _require(str(t), checked(t).dtype, _WIDE)
    _require("data_type", data_type, _FP8)
    return own("ToFp8", _scaled(t, log2_scale, dtypes.float32), fp8=data_type.name)


def pow2scale_cast_from_fp8(t: Tensor, log2_scale: Tensor, data_type: dtypes.dtype) -> Tensor:
    """The 8-bit floats `t` times `2 ** log2_scale`, as float16 or float32."""
    _require("data_type", data_type, _WIDE)
    return _scaled(_widened(t), log2_scale, data_type)


def matmul_pow2scaled(
    lhs: Tensor, rhs: Tensor, log2_scale: Tensor, available_memory_proportion: float | None = None
) -> Tensor:
    """The product of 8-bit floats times `2 ** log2_scale`, as float16."""
    result = matmul(_widened(lhs), _widened(rhs), available_memory_proportion)
    return _scaled(result, log2_scale, dtypes.float16)


def conv_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: _Sizes = (1, 1),
    padding: _Sizes = (0, 0, 0, 0),
    dilation: _Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    available_memory_proportions: Iterable[float] | None = None,
    enable_conv_dithering: Iterable[int] | None = None,
) -> Tensor:
    """`conv` of 8-bit floats times `2 ** log2_scale`, as float16."""
    window = stride, padding, dilation, groups, pad_type
    result = conv(_widened(t), _widened(weight), *window, available_memory_proportions)
    return _scaled(result, log2_scale, dtypes.float16)


def conv_transpose_pow2scaled(
    t: Tensor,
    weight: Tensor,
    log2_scale: Tensor,
    stride: _Sizes = (1, 1),
    padding: _Sizes = (0, 0, 0, 0),
    dilation: _Sizes = (1, 1),
    groups: int = 1,
    pad_type: PadType = "not_set",
    output_padding: _Sizes = (),
    output_shape: _Sizes = (),
    available_memory_proportions: Iterable[float] | None = None,
    enable_conv_dithering: Iterable[int] | None = None,
) -> Tensor:
    """`conv_transpose` of 8-bit floats times `2 ** log2_scale`, as float16."""
    window = stride, padding, dilation, groups, pad_type, output_padding, output_shape
    result = conv_transpose(_widened(t), _widened(weight), *window, available_memory_proportions)
    return _scaled(result, log2_scale, dtypes.float16)
