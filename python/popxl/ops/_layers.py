"""Products, softmax and norms."""

from typing import Any

from popart._estimate import own_proportion
from popxl import dtypes
from popxl.tensor import Tensor

from ._apply import axis_of, checked, choice, graphcore, onnx, own
from ._unary import cast


def partials(*types: dtypes.dtype | str | None) -> dict[str, Any]:
    """The attribute for the first of `types`, unless that leaves it to the session's options."""
    if not types or types[0] is None:
        return {}
    name = dtypes.dtype.as_dtype(types[0].lower() if isinstance(types[0], str) else types[0]).name
    return {"partials": choice("the type of partial sums", name, ("float16", "float32"))}


def proportion(given: Any) -> dict[str, Any]:
    """The attribute for an op's available memory proportion, if it was given one."""
    share = own_proportion(given)
    return {} if share is None else {"memory_proportion": share}


def matmul(
    lhs: Tensor,
    rhs: Tensor,
    available_memory_proportion: float | None = None,
    output_type: dtypes.dtype | None = None,
    partials_type: dtypes.dtype | None = None,
) -> Tensor:
    """The matrix product, by NumPy's rules. It is rounded once, to `output_type` if given."""
    sums = partials(partials_type) | proportion(available_memory_proportion)
    if output_type is None or output_type is checked(lhs).dtype:
        return onnx("MatMul", lhs, rhs, **sums)
    if lhs.dtype is checked(rhs).dtype is dtypes.float16 and "float16" not in sums.values():
        lhs, rhs = cast(lhs, dtypes.float32), cast(rhs, dtypes.float32)
    return cast(onnx("MatMul", lhs, rhs, **sums), output_type)


def softmax(t: Tensor, axis: int) -> Tensor:
    """Softmax over `axis` and all later axes together."""
    return onnx("Softmax", t, axis=axis_of(t, axis))


def group_norm(
    t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-5
) -> Tensor:
    """Normalises each group of adjacent channels of `[N, C, ...]`, then scales and shifts each."""
    is_uniform = checked(t).dtype is checked(weight).dtype is checked(bias).dtype
    if num_groups == 1 and t.rank == 2 and is_uniform:
        return own("LayerNorm", t, weight, bias, epsilon=float(eps))
    return graphcore(
        "GroupNormalization", t, weight, bias, num_groups=num_groups, epsilon=float(eps)
    )


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """`group_norm` with one group, so `weight` and `bias` lie along axis 1."""
    return group_norm(t, weight, bias, 1, eps)


def batch_norm_inference(
    t: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Tensor:
    """Normalises each channel by the given statistics, which it leaves as they are."""
    return onnx("BatchNormalization", t, scale, bias, mean, var, epsilon=float(epsilon))
