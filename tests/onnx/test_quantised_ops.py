"""Quantisation, integer products and the types that are narrower than a byte or a half."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx_cases import (
    Fixed,
    case,
    check,
    f32,
    floats,
    graph,
    indices,
    model,
    node,
    reference,
    single,
    table,
)

import tremula


def of_bytes(dtype, *shape):
    limits = np.iinfo(dtype)
    return indices(limits.min, limits.max + 1, *shape, dtype=dtype)


def point(dtype, value):
    return np.array(value, dtype)


PAIRS = [("uint8", "int8"), ("uint8", "uint8"), ("int8", "int8"), ("int8", "uint8")]


# Without VNNI, ONNX Runtime's sums of pairs of large products saturate, so it is no oracle here.
@pytest.mark.parametrize(("left", "right"), PAIRS)
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((2, 9, 700), (700, 70)), ((5,), (5, 3)), ((2, 3, 600), (2, 600, 4)), ((3, 0), (0, 2))],
)
def test_integer_products_are_exact(left, right, a_shape, b_shape):
    a, b = of_bytes(left, *a_shape), of_bytes(right, *b_shape)
    zeros = point(left, 3), of_bytes(right, b_shape[-1])
    expected = (a.astype("int32") - zeros[0]) @ (b.astype("int32") - zeros[1])
    for weights in [b, Fixed(b)]:
        check(*single("MatMulInteger", 10, a, weights, *zeros), lambda *_: [expected])


def small(dtype, *shape):
    return of_bytes(dtype, *shape) // 4


def linear_conv(channels, outputs, **attributes):
    x = (of_bytes("uint8", 2, channels, 9, 8), f32(1 / 64), point("uint8", 120))
    shape = (outputs, channels // attributes.get("group", 1), 3, 2)
    scales = f32(2.0 ** -indices(5, 8, outputs))
    weights = map(Fixed, (small("int8", *shape), scales, np.zeros(outputs, "int8")))
    rest = (f32(1 / 8), point("uint8", 100), Fixed(indices(-99, 99, outputs, dtype="int32")))
    return case("QLinearConv", 10, *x, *weights, *rest, **attributes)


@table(
    [
        case("DynamicQuantizeLinear", 11, floats(37, 301), outputs=3),
        case("DynamicQuantizeLinear", 11, -np.abs(floats(5)), outputs=3),
        case("DynamicQuantizeLinear", 11, np.zeros(5, "float32"), outputs=3),
        case("QuantizeLinear", 13, floats(4, 9) * 99, f32([0.5] * 4), small("int8", 4), axis=0),
        case("QuantizeLinear", 10, f32([0.5, 1.5, 2.5, -1, np.inf]), f32(1)),
        case("QuantizeLinear", 21, floats(3, 10), f32([[0.1, 0.2, 0.3]] * 3), block_size=4),
        case("DequantizeLinear", 13, of_bytes("int8", 4, 9), floats(9), small("int8", 9), axis=-1),
        case("DequantizeLinear", 10, indices(-9999, 9999, 7, dtype="int32"), f32(0.3)),
        case("ConvInteger", 10, small("uint8", 1, 4, 7), small("uint8", 6, 2, 3), group=2),
        case(
            "ConvInteger",
            10,
            of_bytes("uint8", 2, 40, 6, 7),
            Fixed(small("uint8", 9, 40, 3, 3)),
            point("uint8", 77),
            point("uint8", 5),
            pads=[1, 2, 0, 1],
            strides=[2, 1],
            dilations=[1, 2],
        ),
        linear_conv(5, 7, auto_pad="SAME_UPPER", strides=[2, 2]),
        linear_conv(6, 6, group=6, pads=[1, 1, 1, 1]),
    ]
)
def test_ops_agree_with_onnx_runtime(proto, inputs, oracle):
    check(proto, inputs, oracle)


def test_a_dynamically_quantised_layer():
    nodes = [
        node("DynamicQuantizeLinear", "x", "bytes,step,zero"),
        node("MatMulInteger", "bytes,w,zero,w_zero", "sums"),
        node("Cast", "sums", "wide", to=TensorProto.FLOAT),
        node("Mul", "step,w_step", "unit"),
        node("Mul", "wide,unit", "product"),
        node("Add", "bias,product", "shifted"),
        node("Relu", "shifted", "y"),
    ]
    constants = {
        "w": small("int8", 130, 75),
        "w_zero": np.zeros(75, "int8"),
        "w_step": np.abs(floats(75)) / 99,
        "bias": floats(75),
    }
    inputs = {"x": floats(2, 19, 130)}
    check(model(graph(nodes, inputs, "y", constants), 13), inputs)


TINY_FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]


def code(name):
    return helper.np_dtype_to_tensor_dtype(np.dtype(getattr(ml_dtypes, name)))


@pytest.mark.parametrize("name", TINY_FLOATS)
@pytest.mark.parametrize("saturate", [0, 1])
def test_every_half_converts_to_a_tiny_float_and_back(name, saturate):
    nodes = [
        node("Cast", "x", "tiny", to=code(name), saturate=saturate),
        node("Cast", "tiny", "y", to=TensorProto.FLOAT),
    ]
    inputs = {"x": np.arange(2**16, dtype="uint16").view("float16").astype("float32")}
    proto = model(graph(nodes, inputs, "y"), 24)
    with np.errstate(all="ignore"):
        (expected,) = reference(proto, inputs)
    np.testing.assert_array_equal(tremula.Session(proto).run(inputs)["y"], expected)


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "float4_e2m1fn"])
def test_packed_weights_of_an_odd_count(name):
    weights = indices(-2, 2, 101, 99).astype(getattr(ml_dtypes, name))
    nodes = [node("DequantizeLinear", "w,scale", "wide"), node("MatMul", "x,wide", "y")]
    inputs = {"x": floats(3, 101)}
    proto = model(graph(nodes, inputs, "y", {"w": weights, "scale": f32(0.25)}), 25)
    check(proto, inputs, lambda *_: [inputs["x"] @ (weights.astype("float32") / 4)])


def test_arithmetic_on_a_tiny_type_is_refused():
    x = floats(3).astype(ml_dtypes.float8_e4m3fn)
    with pytest.raises(tremula.Error, match="float8_e4m3fn"):
        tremula.Session(single("Add", 21, x, x)[0])
