"""Generated models, and the ways in which the tests of sessions and the command run them."""

import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

COMMAND = [sys.executable, "-m", "tremula"]
WIDTH = 160  # Wide enough for the cache to keep the packed weights.


def declare(name, dtype, shape):
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


def make_model(nodes, inputs, outputs, constants=None):
    initializers = [numpy_helper.from_array(x, name) for name, x in (constants or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", 21)]
    opsets += [helper.make_opsetid(domain, 1) for domain in {x.domain for x in nodes} - {""}]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def perceptron(rows="batch", seed=0):
    """Two layers from `x` to `y`."""
    random = np.random.default_rng(seed)
    shapes = {"w1": (WIDTH, WIDTH), "b1": (WIDTH,), "w2": (WIDTH, WIDTH)}
    nodes = [
        helper.make_node("Gemm", ["x", "w1", "b1"], ["sum"]),
        helper.make_node("Relu", ["sum"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "w2"], ["y"]),
    ]
    x, y = (declare(name, "float32", [rows, WIDTH]) for name in "xy")
    constants = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return make_model(nodes, [x], [y], constants)


def sieve():
    """The perceptron, on those rows of `all` that start with a positive number."""
    model = perceptron()
    nodes = [
        helper.make_node("Gather", ["all", "zero"], ["first"], axis=1),
        helper.make_node("Greater", ["first", "threshold"], ["kept"]),
        helper.make_node("Compress", ["all", "kept"], ["x"], axis=0),
        *model.graph.node,
    ]
    constants = {"zero": np.int64(0), "threshold": np.float32(0)}
    constants |= {x.name: numpy_helper.to_array(x) for x in model.graph.initializer}
    inputs = [declare("all", "float32", ["batch", WIDTH])]
    return make_model(nodes, inputs, [declare("y", "float32", ["kept", WIDTH])], constants)


def batch(rows):
    return {"x": np.random.default_rng(rows).standard_normal((rows, WIDTH), np.float32)}


def identity(dtype, shape=None, names=("x", "y")):
    x, y = (declare(name, dtype, shape) for name in names)
    return make_model([helper.make_node("Identity", names[:1], names[1:])], [x], [y])


def sum_and_difference():
    nodes = [
        helper.make_node("Add", ["a", "b"], ["sum"]),
        helper.make_node("Sub", ["a", "b"], ["difference"]),
    ]
    a, b, *outputs = (declare(x, "float32", ["rows", 3]) for x in ["a", "b", "sum", "difference"])
    return make_model(nodes, [a, b], outputs)


def reshape():
    """All its inputs have fixed types, but the elements of `shape` decide that of `y`."""
    inputs = [declare("x", "float32", [12]), declare("shape", "int64", [2])]
    node = helper.make_node("Reshape", ["x", "shape"], ["y"])
    return make_model([node], inputs, [declare("y", "float32", [None, None])])


def save(model, path):
    onnx.save(model, path)
    return path


def assert_matches_onnxruntime(model, inputs, outputs):
    reference = onnxruntime.InferenceSession(model.SerializeToString())
    names = [output.name for output in model.graph.output]
    assert sorted(outputs) == sorted(names)
    for name, expected in zip(names, reference.run(names, inputs), strict=True):
        tolerance = 1e-5 * np.abs(expected).max(initial=0)
        np.testing.assert_allclose(outputs[name], expected, rtol=0, atol=tolerance, strict=True)


def command(*arguments, status=0, **environment):
    finished = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=60,
        check=False,
    )
    assert finished.returncode == status, finished.stderr
    return finished


def refusal(*arguments, status=1, **environment):
    """What a failing command says."""
    finished = command(*arguments, status=status, RUST_BACKTRACE="1", **environment)
    assert finished.stderr.startswith("error: ")
    assert not any(word in finished.stderr for word in ["Traceback", "backtrace", "internal"])
    assert finished.stdout == ""
    return finished.stderr
