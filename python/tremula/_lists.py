"""Inputs that are not arrays yet. Lists and Python's numbers have no element type of their own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tremula._core import Error

_NUMBER_KINDS = "biuf"
_EXACT_KINDS = "biu"


def to_array(name: str, value: Any, dtype: np.dtype[Any] | None) -> NDArray[Any]:
    """Converts input `name`, to `dtype` only if `value` has no element type."""
    if value is None:
        raise Error(f'input "{name}" is None, and not an array')
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise Error(f'input "{name}" is not an array: {error}') from None
    is_typed = hasattr(value, "dtype") or not isinstance(value, list | tuple | range | int | float)
    if is_typed or dtype is None or array.dtype.kind not in _NUMBER_KINDS:
        return array
    # The integers of `ml_dtypes` are of the kind "V".
    if dtype.kind not in _EXACT_KINDS and not dtype.name.startswith(("int", "uint")):
        return array.astype(dtype)
    return _to_integers(name, value, dtype)


def typed_like(
    values: Mapping[str, Any], present: Mapping[str, NDArray[Any]]
) -> dict[str, NDArray[Any]]:
    """Converts each value, to the element type of the `present` array of its name if need be."""
    dtypes = {name: array.dtype for name, array in present.items()}
    return {name: to_array(name, value, dtypes.get(name)) for name, value in values.items()}


def _to_integers(name: str, value: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    # As objects, since NumPy would round a mixture of large integers through float64.
    exact = np.asarray(value, dtype=object)
    try:
        array = exact.astype(dtype)
        if np.array_equal(array.astype(object), exact):
            return array
    except (OverflowError, ValueError):
        pass
    raise Error(f'input "{name}" should be {dtype}, which cannot hold all of its values')
