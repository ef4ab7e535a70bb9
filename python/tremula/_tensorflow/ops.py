"""The IPU's own ops. Most differ from TensorFlow's only in how they use tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import tensorflow as tf

from . import markers, tracing


def _across_replicas(reduction: str, x: Any, group_size: int | None) -> Any:
    if not tracing.in_progress():
        with tf.control_dependencies([tracing.refuse_on_host(f"`cross_replica_{reduction}`")]):
            return tf.identity(x)
    if group_size is not None and (not isinstance(group_size, int) or group_size < 0):
        raise ValueError(f"replica_group_size must be a positive integer, not {group_size!r}")
    return markers.across_replicas(reduction, x, group_size)


def cross_replica_sum(x: Any, replica_group_size: int | None = None, name: Any = None) -> Any:
    """The sum over all replicas, or over groups of neighbours."""
    return _across_replicas("sum", x, replica_group_size)


def cross_replica_mean(x: Any, replica_group_size: int | None = None, name: Any = None) -> Any:
    """The mean over all replicas, or over groups of neighbours."""
    return _across_replicas("mean", x, replica_group_size)


def assume_equal_across_replicas(tensors: Any, inplace: bool = False) -> Any:
    """`tensors`. Replicas may take different branches here, so nothing needs the promise."""
    return tensors


def recomputation_checkpoint(tensors: Any, name: Any = None) -> Any:
    """`tensors`, kept for the backward pass while what leads up to them is recomputed."""
    return tf.nest.map_structure(markers.checkpoint, tensors) if tracing.in_progress() else tensors


def outlined_function(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    """A decorator that changes nothing."""
    return func or (lambda func: func)


def gelu(x: Any, approximate: bool = True, name: Any = None) -> Any:
    """GELU, by default in the form with a hyperbolic tangent."""
    return tf.nn.gelu(x, approximate, name)


def swish(x: Any, name: Any = None) -> Any:
    """`x * sigmoid(x)`."""
    return x * tf.sigmoid(x)


def embedding_lookup(
    params: Any,
    ids: Any,
    serialization_factor: int = 1,
    indices_are_sorted: bool = False,
    name: Any = None,
) -> Any:
    """The rows `ids` of `params`."""
    return tf.gather(params, ids, name=name)


def serialized_matmul(
    a: Any,
    b: Any,
    serialization_factor: int,
    serialization_dimension: str,
    transpose_a: bool = False,
    transpose_b: bool = False,
    name: Any = None,
) -> Any:
    """The matrix product, in one piece."""
    return tf.matmul(a, b, transpose_a, transpose_b, name=name)


def normalise_image(
    image: Any, channel_offsets: Any, channel_scales: Any, scale: float = 1, name: Any = None
) -> Any:
    """`(image * scale - offsets) * scales`, with a fourth channel of zeros. Bytes give float16."""
    image = tf.convert_to_tensor(image)
    if image.shape[-1] != 3:
        raise ValueError(f"The image has {image.shape[-1]} channels, expected 3")
    wide, offsets, scales = (
        tf.cast(x, tf.float32) for x in (image, channel_offsets, channel_scales)
    )
    padded = tf.pad((wide * scale - offsets) * scales, [(0, 0)] * (image.shape.rank - 1) + [(0, 1)])
    return tf.cast(padded, image.dtype if image.dtype.is_floating else tf.float16)


@dataclass
class PipelineStageOptions:
    """Poplar's options for one stage. Their memory proportion acts on the estimate."""

    convolution_options: dict[str, str] | None = None
    matmul_options: dict[str, str] | None = None
    slice_options: dict[str, str] | None = None


def move_variable_initialization_to_cpu(graph: Any = None) -> None:
    """Does nothing: variables are always initialised by the host."""


def precompiled_user_op(*args: Any, **kwargs: Any) -> NoReturn:
    """Refuses, since such an op is C++ for Poplar."""
    raise NotImplementedError("A custom op for Poplar cannot be loaded: write it in TensorFlow ops")


def ipu_scope(device: str) -> NoReturn:
    """Refuses, since only a strategy compiles."""
    raise NotImplementedError("ipu_scope is not supported: give a tf.function to IPUStrategy.run")
