"""`tremula.Session`: opening models, signatures, threads and processes."""

import importlib.metadata
import multiprocessing
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import helper
from small_models import (
    WIDTH,
    assert_matches_onnxruntime,
    batch,
    declare,
    identity,
    make_model,
    perceptron,
    reshape,
    save,
    sieve,
    sum_and_difference,
)

import tremula

PLANS_KEPT = 256


@pytest.mark.parametrize(
    "form",
    [
        lambda path: path,
        str,
        lambda path: path.read_bytes(),
        lambda path: bytearray(path.read_bytes()),
        onnx.load,
    ],
    ids=["path", "str", "bytes", "bytearray", "proto"],
)
def test_every_form_of_a_model_opens(form, tmp_path):
    model = perceptron()
    session = tremula.Session(form(save(model, tmp_path / "mon modèle.onnx")))
    assert_matches_onnxruntime(model, batch(3), session.run(batch(3)))


def test_inputs_and_outputs_are_described():
    session = tremula.Session(reshape())
    described = [(x.name, x.dtype, x.shape) for x in session.inputs + session.outputs]
    assert described == [
        ("x", np.float32, (12,)),
        ("shape", np.int64, (2,)),
        ("y", np.float32, (None, None)),
    ]
    assert tremula.Session(perceptron()).inputs[0].shape == ("batch", WIDTH)
    assert tremula.Session(identity("bool")).inputs[0].shape is None
    assert "shape: int64[2]" in repr(session)


def test_the_version_is_that_of_the_package():
    assert tremula.__version__ == importlib.metadata.version("tremula")


def test_inputs_come_in_any_order_and_outputs_in_the_models():
    session = tremula.Session(sum_and_difference())
    for inputs in [{"a": [[5, 5, 5]], "b": [[1, 2, 3]]}, {"b": [[1, 2, 3]], "a": [[5, 5, 5]]}]:
        outputs = [(name, x.tolist()) for name, x in session.run(inputs).items()]
        assert outputs == [("sum", [[6, 7, 8]]), ("difference", [[4, 3, 2]])]


def test_an_input_with_an_initializer_is_optional():
    model = perceptron(rows=2)
    model.graph.input.append(declare("b1", "float32", [WIDTH]))
    session = tremula.Session(model)
    assert [x.name for x in session.inputs] == ["x"]
    for inputs in [batch(2), batch(2) | {"b1": np.ones(WIDTH, np.float32)}, batch(2)]:
        assert_matches_onnxruntime(model, inputs, session.run(inputs))


def test_a_model_may_have_no_inputs():
    node = helper.make_node("Neg", ["c"], ["y"])
    model = make_model([node], [], [declare("y", "int64", [3])], {"c": np.arange(3)})
    assert tremula.Session(model).run({})["y"].tolist() == [0, -1, -2]


def test_only_a_static_model_is_compiled_on_opening(tmp_path):
    tremula.Session(perceptron(), cache_dir=tmp_path)
    assert not list(tmp_path.iterdir())
    session = tremula.Session(perceptron(rows=2), cache_dir=tmp_path)
    assert len(list(tmp_path.glob("*.plan"))) == 1
    session.run(batch(2))
    assert len(list(tmp_path.glob("*.plan"))) == 1


def test_each_shape_gets_its_plan():
    model = perceptron()
    session = tremula.Session(model)
    for rows in [1, 7, 0, 64, 7, 1]:
        assert_matches_onnxruntime(model, batch(rows), session.run(batch(rows)))


def test_elements_that_decide_a_shape_are_part_of_the_signature():
    session = tremula.Session(reshape())
    for start, shape in enumerate([(3, 4), (2, 6), (3, 4)]):
        x = np.arange(start, start + 12, dtype=np.float32)
        y = session.run({"x": x, "shape": shape})["y"]
        np.testing.assert_array_equal(y, x.reshape(shape), strict=True)


def test_the_least_recently_used_plan_goes_and_the_weights_stay(tmp_path):
    cache = tmp_path / "cache"
    session = tremula.Session(perceptron(), cache_dir=cache)
    for rows in [*range(1, PLANS_KEPT + 1), 1, PLANS_KEPT + 1]:
        session.run(batch(rows))

    # With the cache gone, whatever has left memory is written to it anew.
    shutil.rmtree(cache)
    session.run(batch(1))
    session.run(batch(3))
    assert not cache.exists()
    session.run(batch(2))
    assert [path.suffix for path in cache.iterdir()] == [".plan"]


@pytest.mark.parametrize("make", [perceptron, sieve])
def test_threads_share_a_session(make):
    alone, shared = (tremula.Session(make(), threads=threads) for threads in [1, 3])
    name = alone.inputs[0].name
    batches = [{name: batch(1 + index % 7 * 20)["x"] * (-1) ** index} for index in range(100)]
    with ThreadPoolExecutor(4) as pool:
        for inputs, outputs in zip(batches, pool.map(shared.run, batches), strict=True):
            np.testing.assert_array_equal(outputs["y"], alone.run(inputs)["y"])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_use_and_open_sessions():
    model = perceptron()
    session = tremula.Session(model, threads=2)
    expected = session.run(batch(200))["y"]

    def work():
        np.testing.assert_array_equal(session.run(batch(200))["y"], expected)
        fresh = tremula.Session(model, threads=2)
        np.testing.assert_array_equal(session.run(batch(99))["y"], fresh.run(batch(99))["y"])

    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(timeout=30)
    assert child.exitcode == 0
    np.testing.assert_array_equal(session.run(batch(200))["y"], expected)


@pytest.mark.parametrize("threads", [0, -1, 10**6])
def test_an_impossible_thread_count_is_refused(threads):
    with pytest.raises(tremula.Error, match="threads must be"):
        tremula.Session(perceptron(), threads=threads)


def test_arguments_of_the_wrong_kind_are_type_errors():
    with pytest.raises(TypeError, match="a path, bytes or a ModelProto"):
        tremula.Session(3)
    with pytest.raises(TypeError, match="map names to arrays"):
        tremula.Session(perceptron()).run([batch(1)["x"]])
