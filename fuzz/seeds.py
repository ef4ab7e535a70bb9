"""Generates the starting inputs. Nothing here is stored in the repository."""

import io
import itertools
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import tremula

MAX_SIZE = 16 << 10
TESTS = Path(__file__).parents[1] / "tests"

# What no importer makes: mutation, remote buffers, collectives, code copies and pipelines.
PROGRAMS = [
    """stream "seen" to_host : float32[4]
    stream "data" from_host : float32[4]
    graph "main"
      %0 = variable "w" : float32[4]
      CodeCopy(graph:1,from:None,to:Executable)
      Loop(body:1,count:3,by_ref:[0]) %0
      %1 = Load(stream:1)
      Call(graph:1,by_ref:[0]) %1
      Store(stream:0) %1
    graph "body"
      %0 = input "w" : float32[4]
      %1 = View(Slice(spans:[(start:3,step:-2,len:2)])) %0
      %2 = constant [1.0, 10.0] : float32[2]
      %3 = Binary(Add) %1 %2
      %4 = Write() %1 %3""",
    """replicas 2
    remote "sums" 3 : int64[]
    graph "main"
      %0 = input "x" : float32[2,3]
      %1 = ReplicaIndex()
      %2 = RemoteLoad(buffer:0) %1
      RemoteStore(buffer:0) %1 %2
      %3 = Collective(exchange:ReduceScatter(Add),grouping:(stride:1,size:2)) %0
      %4 = Collective(exchange:AllGather,grouping:(stride:1,size:2)) %3
      %5 = Collective(exchange:AllReduce(Max),grouping:(stride:1,size:2)) %4
      output "y" %5""",
    """stream "seen" to_host : float32[2]
    graph "main"
      %0 = input "x" : float32[2]
      Pipeline(stages:[(graph:1,inputs:[Operand(0)],lane:Some(0)),\
(graph:2,inputs:[Passed(stage:0,output:0)],lane:None)],count:3) %0
    graph "first"
      %0 = input "x" : float32[2]
      %1 = Unary(Exp) %0 @ "exp" ! (phase:Forward,stage:Some(0))
      output "y" %1
    graph "second"
      %0 = input "y" : float32[2]
      Store(stream:0) %0""",
]


def node_models() -> Iterator[onnx.ModelProto]:
    """A model for each of the `onnx` package's cases, whose small inputs are constants in turn."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    for index, case in enumerate(cases):
        if "_expanded" in case.name and index % 8:
            continue
        model = case.model
        for declared, value in zip(model.graph.input, case.data_sets[0][0], strict=False):
            is_small = isinstance(value, np.ndarray | np.generic) and value.size <= 8
            if is_small and (value.dtype.kind in "bi" or index % 2):
                model.graph.initializer.append(numpy_helper.from_array(value, declared.name))
        if index % 8 == 1:
            helper.set_model_props(model, {"tremula/executable": "{}"})
        yield model


def tested_models() -> list[onnx.ModelProto]:
    """The first model that each test of the importer opens. The test then goes no further."""
    models = []

    def note(model: Any, *_: Any, **__: Any) -> None:
        if isinstance(model, onnx.ModelProto):
            models.append(model)
        pytest.skip()

    with mock.patch.object(tremula, "Session", note):
        options = ["-qq", "--tb=no", "-rN", "--ignore-glob=*node_cases*", "--ignore-glob=*backend*"]
        pytest.main([*options, "-p", "no:cacheprovider", str(TESTS / "onnx")])
    return models


def linear() -> onnx.ModelProto:
    return onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        linear (float[N,2] x) => (float[N,2] y) <float[2,2] w = {1, 2, 3, 4}> { y = MatMul(x, w) }
    """)


def onnx_files() -> Iterator[bytes]:
    external = linear()
    external.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.eye(2, dtype="f"), "w"))
    onnx.external_data_helper.set_external_data(external.graph.initializer[0], "weights.bin", 8, 16)
    external.graph.initializer[0].ClearField("raw_data")
    functions = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "own": 1]>
        calls (float[2,3] x) => (float[2,3] y) { y = own.twice <slope = 0.5> (x) }
        <domain: "own", opset_import: ["": 21, "own": 1]>
        twice <slope> (a) => (c) { b = own.once <alpha: float = @slope> (a)  c = own.once (b) }
        <domain: "own", opset_import: ["": 21]>
        once <alpha> (a) => (b) { b = LeakyRelu <alpha: float = @alpha> (a) }
    """)
    for model in [external, functions, *node_models(), *tested_models()]:
        yield model.SerializeToString()
    yield (TESTS / "data" / "executable-v1.popef").read_bytes()


def hlo_files() -> Iterator[bytes]:
    """What TensorFlow traces for the functions of the tests, and for their gradients."""
    os.environ |= {"TF_USE_LEGACY_KERAS": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}
    sys.path.append(str(TESTS / "tensorflow"))
    import tensorflow as tf
    from test_tf_ops import DIFFERENTIABLE, MATRIX, PLAIN, with_gradients

    def traced(function: Any, *shapes: tuple[int, ...]) -> bytes:
        compiled = tf.function(function, jit_compile=True)
        return compiled.experimental_get_compiler_ir(*map(tf.ones, shapes))(stage="hlo_serialized")

    def differentiated(function: Any) -> Any:
        return lambda *arguments: with_gradients(function, arguments)

    for function, *shapes in itertools.chain(*DIFFERENTIABLE.values()):
        yield traced(function, *shapes)
        yield traced(differentiated(function), *shapes)
    total = tf.Variable(tf.ones(MATRIX))
    others = [
        lambda x: total.assign_add(tf.nn.dropout(x, 0.3) + tf.random.normal(MATRIX)),
        lambda x: x + tf.random.stateless_uniform(MATRIX, [1, 2], alg="auto_select"),
    ]
    yield from (traced(function, MATRIX) for function in [*PLAIN, *others])


def tensor_files(folder: Path) -> Iterator[bytes]:
    cube = np.arange(12).reshape(2, 3, 2)
    arrays = {"a": cube, "b": np.asfortranarray(cube, ">f4"), "c": cube[:0] > 0, "d": np.array(1.5)}
    for array, version in itertools.product(arrays.values(), [(1, 0), (3, 0)]):
        np.lib.format.write_array(file := io.BytesIO(), array, version)
        yield file.getvalue()
    for savez in [np.savez, np.savez_compressed]:
        savez(file := io.BytesIO(), **arrays)
        yield file.getvalue()
    yield safetensors.numpy.save({"a": cube, "b": cube > 3}, {"note": "text"})

    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(linear(), folder / "model.onnx")
    for rate in [0.1, tremula.Schedule.cosine(0.1, 9, warmup=2), tremula.Schedule.step(0.1, 2)]:
        trainer = tremula.Trainer(linear(), tremula.MSE("y", "target"), tremula.Adam(rate))
        trainer.step({"x": [[1, 2]], "target": np.ones((1, 2), np.float32)})
        trainer.save_checkpoint(folder / "checkpoint")
        yield (folder / "checkpoint").read_bytes()


def write(folder: Path) -> None:
    """Fills a folder for each target. The fuzzer derives more for `text` and `cache` from these."""
    sources = {
        "onnx": onnx_files(),
        "hlo": hlo_files(),
        "text": (text.encode() for text in PROGRAMS),
        "tensors": tensor_files(folder / "trainer"),
    }
    for target, files in sources.items():
        (folder / target).mkdir(parents=True, exist_ok=True)
        for index, contents in enumerate(files):
            if len(contents) <= MAX_SIZE:
                (folder / target / str(index)).write_bytes(contents)
