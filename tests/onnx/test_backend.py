"""What `tremula.onnx_backend` offers beside the running of node tests."""

import pytest
from onnx_cases import f32, node, single

import tremula
from tremula import onnx_backend

A, B = f32([5, 7]), f32([1, 2])


def test_inputs_and_outputs_have_positions_and_names():
    prepared = onnx_backend.prepare(single("Sub", 14, A, B)[0], threads=1)
    assert prepared.run([A, B])[0].tolist() == [4, 5]
    assert prepared.run({"x1": A, "x0": B})["y0"].tolist() == [-4, -5]
    with pytest.raises(tremula.Error, match="3 inputs"):
        prepared.run([A, B, B])


def test_a_node_runs_in_the_opset_that_is_asked_for():
    softmax, x = node("Softmax", "x", "y"), f32([[[0, 0], [0, 0]]])
    assert onnx_backend.run_node(softmax, [x])[0].max() == 0.5
    assert onnx_backend.run_node(softmax, [x], opset_version=11)[0].max() == 0.25


def test_other_devices_and_ops_are_not_compatible():
    proto = single("Neg", 13, A)[0]
    assert onnx_backend.is_compatible(proto)
    assert not onnx_backend.is_compatible(proto, "CUDA:0")
    assert not onnx_backend.is_compatible(single("Levitate", 13, A)[0])
