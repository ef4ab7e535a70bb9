"""Builds small ONNX models, and compares Tremula's results on them with an oracle's."""

from dataclasses import dataclass

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import tremula

INT_MAX, INT_MIN = 2**63 - 1, -(2**63)
TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-6}


@dataclass
class Fixed:
    """An operand that is an initializer, not an input."""

    value: np.ndarray


def floats(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def positive(*shape):
    return np.abs(floats(*shape)) + np.float32(0.5)


def indices(low, high, *shape, dtype="int64"):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def f32(values):
    return np.array(values, "float32")


def i64(values):
    return np.array(values, "int64")


def ints(*values):
    return Fixed(i64(values))


def node(op, inputs, outputs, **attributes):
    """A node whose inputs and outputs are separated by commas."""
    return helper.make_node(
        op, inputs.split(",") if inputs else [], outputs.split(","), **attributes
    )


def graph(nodes, inputs, outputs, initializers=None):
    """A graph whose inputs have the types of the arrays in `inputs`. Its outputs have none."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in outputs.split(",")]
    constants = [numpy_helper.from_array(x, name) for name, x in (initializers or {}).items()]
    return helper.make_graph(nodes, "graph", declared, results, constants)


def model(graph, opset, domains=(), functions=()):
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(name, 1) for name in domains)]
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10)


def single(op, opset, /, *operands, outputs=1, domain="", **attributes):
    """A model of one node, and its inputs. An operand of `None` is left out."""
    named = {f"x{index}": x for index, x in enumerate(operands)}
    inputs = {name: x for name, x in named.items() if isinstance(x, np.ndarray)}
    constants = {name: x.value for name, x in named.items() if isinstance(x, Fixed)}
    reads = ",".join("" if x is None else name for name, x in named.items())
    writes = ",".join(f"y{index}" for index in range(outputs))
    body = graph([node(op, reads, writes, domain=domain, **attributes)], inputs, writes, constants)
    return model(body, opset, [domain] if domain else []), inputs


def onnx_runtime(proto, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, inputs)


def reference(proto, inputs):
    return ReferenceEvaluator(proto).run(None, inputs)


def case(op, opset, /, *operands, oracle=onnx_runtime, expect=None, **attributes):
    """A row for `check`. Where no oracle implements the op, `expect` is its only result."""
    if expect is not None:
        oracle = lambda *_: [expect]  # noqa: E731
    name = "-".join([op, str(opset), *(f"{key}={value}" for key, value in attributes.items())])
    return pytest.param(*single(op, opset, *operands, **attributes), oracle, id=name[:120])


def table(cases):
    """Runs a test on each row of `cases`."""
    return pytest.mark.parametrize(("proto", "inputs", "oracle"), cases)


def check(proto, inputs, oracle=onnx_runtime, session=None):
    results = (session or tremula.Session(proto)).run(inputs)
    for output, expected in zip(proto.graph.output, oracle(proto, inputs), strict=True):
        found, expected = results[output.name], np.asarray(expected)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), output.name
        if tolerance := TOLERANCES.get(expected.dtype.name):
            np.testing.assert_allclose(found, expected, tolerance, tolerance, err_msg=output.name)
        else:
            np.testing.assert_array_equal(found, expected, err_msg=output.name)
