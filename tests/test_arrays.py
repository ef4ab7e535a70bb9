"""Arrays as users pass them to a session, and as it returns them."""

import gc

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from small_models import declare, identity, make_model
from training_models import linear, rows, snapshot, trainer

import tremula

INTEGERS = [f"{sign}int{bits}" for sign in ["", "u"] for bits in [8, 16, 32, 64]]
DTYPES = ["bool", *INTEGERS, "float16", ml_dtypes.bfloat16, "float32", "float64"]
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)

LAYOUTS = {
    "strided": GRID[::2, 1::2],
    "reversed": GRID[::-1, ::-1],
    "fortran": np.asfortranarray(GRID),
    "broadcast": np.broadcast_to(GRID[1], (3, 6)),
    "big-endian": GRID.astype(">f4"),
    "read-only": np.frombuffer(GRID.tobytes(), np.float32),
    "unaligned": np.frombuffer(b"\0" + GRID.tobytes(), np.float32, offset=1),
    "empty": GRID[:0],
    "no axes": np.array(2.5, np.float32),
    "scalar": np.float32(2.5),
    "buffer": memoryview(GRID),
}


def through(dtype, value):
    return tremula.Session(identity(dtype)).run({"x": value})["y"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_element_type_comes_back(dtype):
    x = GRID.astype(dtype)
    np.testing.assert_array_equal(through(dtype, x), x, strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_read(layout):
    expected = np.array(LAYOUTS[layout], np.float32)
    np.testing.assert_array_equal(through("float32", LAYOUTS[layout]), expected, strict=True)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float32", [[1, 2], [3, 4]]),
        ("float16", (0.1, 2)),
        ("bfloat16", [1.5]),
        ("float32", 0.1),
        ("int32", [-3, 4]),
        ("int64", [2.0]),
        ("int64", []),
        ("int64", [np.arange(2), np.arange(2)]),
        ("uint64", [2**64 - 1, 1]),
        ("bool", [True, 0]),
    ],
)
def test_lists_and_numbers_take_the_type_of_the_model(dtype, value):
    np.testing.assert_array_equal(through(dtype, value), np.array(value, dtype), strict=True)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int64", [1.5]),
        ("int64", [float("nan")]),
        ("int8", [128]),
        ("uint8", [-1]),
        ("int4", [100]),
        ("int4", [1.5]),
        ("bool", [2]),
        ("float32", [[1], [2, 3]]),
        ("float32", ["1"]),
        ("float32", None),
        ("float32", GRID.astype(np.complex64)),
    ],
)
def test_values_that_do_not_fit_are_refused(dtype, value):
    with pytest.raises(tremula.Error, match='input "x"'):
        through(dtype, value)


@pytest.mark.parametrize("value", [GRID.astype(np.float64), np.float64(1), np.arange(3)])
def test_an_array_is_never_cast(value):
    with pytest.raises(tremula.Error, match=r"hint: .*float32"):
        through("float32", value)


def test_any_byte_but_zero_is_true():
    node = helper.make_node("Not", ["x"], ["y"])
    model = make_model([node], [declare("x", "bool", [3])], [declare("y", "bool", [3])])
    x = np.array([0, 1, 2], np.uint8).view(bool)
    assert tremula.Session(model).run({"x": x})["y"].tolist() == [True, False, False]


def test_outputs_are_the_callers_own():
    session = tremula.Session(identity("float32"))
    x = GRID.copy()
    first, second = (session.run({"x": x})["y"] for _ in range(2))
    first += 1
    del session
    gc.collect()
    np.testing.assert_array_equal([first - 1, second, x], [GRID] * 3)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: np.repeat(x, 2, axis=0)[::2],
        np.asfortranarray,
        lambda x: x.astype(x.dtype.newbyteorder(">")),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        np.ndarray.tolist,
    ],
    ids=["strided", "fortran", "big-endian", "read-only", "unaligned", "list"],
)
@pytest.mark.parametrize("loss", [tremula.CrossEntropy("logits"), tremula.MSE("logits", "labels")])
def test_a_trainer_takes_every_form_of_batch_and_weights(form, loss):
    batch = rows(6)
    if isinstance(loss, tremula.MSE):
        batch["labels"] = batch["x"][:, :3] / 3

    def trained(form):
        def formed(arrays):
            return {name: form(array) for name, array in arrays.items()}

        own = trainer(linear(), loss=loss)
        own.set_weights(formed({name: -x for name, x in own.weights().items()}))
        losses = own.step(formed(batch)), own.evaluate(formed(batch))
        own.set_optimizer_state(formed({"fc.weight/exp_avg": GRID[:3, :4] / 7}))
        return losses, own.predict(formed({"x": batch["x"]}))["logits"].tobytes(), snapshot(own)

    assert trained(form) == trained(np.ascontiguousarray)
