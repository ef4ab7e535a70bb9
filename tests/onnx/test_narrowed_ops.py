"""A narrow `precision` must leave integers and coordinates inside an op as they are."""

import numpy as np
import pytest
from onnx_cases import (
    Fixed,
    check,
    f32,
    floats,
    graph,
    indices,
    model,
    node,
    onnx_runtime,
    reference,
    single,
)

import tremula

pytestmark = pytest.mark.parametrize("precision", ["float16", "bfloat16"])


def session(proto, precision):
    return tremula.Session(proto, options=tremula.Options(precision=precision))


def bytes_of(*shape):
    return indices(0, 256, *shape, dtype="uint8")


@pytest.mark.parametrize(
    ("proto", "inputs"),
    [
        single("MatMulInteger", 10, bytes_of(2, 4, 64), bytes_of(2, 64, 5)),
        single("ConvInteger", 10, bytes_of(1, 4, 6, 6), Fixed(bytes_of(4, 1, 3, 3)), group=4),
    ],
)
def test_products_of_bytes_stay_exact(precision, proto, inputs):
    check(proto, inputs, reference, session(proto, precision))


def test_a_computed_grid_reads_the_right_pixels(precision):
    nodes = [
        node("MatMul", "corners,identity", "grid"),
        node("GridSample", "x,grid", "y", padding_mode="border", align_corners=1),
    ]
    inputs = {"x": floats(1, 1, 4, 2600), "corners": f32([[[[1, -1], [1, 1]]]])}
    proto = model(graph(nodes, inputs, "y", {"identity": np.eye(2, dtype="float32")}), 20)
    found = session(proto, precision).run(inputs)["y"]
    np.testing.assert_allclose(found, onnx_runtime(proto, inputs)[0], rtol=1e-2)


def test_quantisation_saturates_at_the_top_of_its_range(precision):
    nodes = [node("MatMul", "x,identity", "same"), node("QuantizeLinear", "same,step,zero", "y")]
    constants = {
        "identity": np.eye(2, dtype="float32"),
        "step": f32(1e-4),
        "zero": np.uint16(32768),
    }
    inputs = {"x": f32([[5, 0]])}
    proto = model(graph(nodes, inputs, "y", constants), 21)
    check(proto, inputs, session=session(proto, precision))
