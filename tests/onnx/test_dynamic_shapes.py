"""Models whose shapes depend on data, or that take and give more than tensors."""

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
    i64,
    indices,
    model,
    node,
    onnx_runtime,
    table,
)

import tremula

YES = np.array(True)
FLOATS = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
SEQUENCE = helper.make_sequence_type_proto(FLOATS)


def boxes(*shape):
    return np.abs(floats(*shape, 4))


@table(
    [
        case("NonZero", 13, floats(3, 4, 5) > 0),
        case("NonZero", 13, f32([0, np.nan, -0.0, 2])),
        case("NonZero", 9, np.zeros((2, 0), "float32")),
        case("Compress", 11, floats(3, 4), np.array([True, False, True]), axis=-1),
        case("Compress", 9, floats(3, 4), floats(7) > 0),
        case("Compress", 11, floats(3, 4), np.zeros(3, bool), axis=0),
        case("Unique", 11, indices(0, 9, 40), outputs=4, sorted=0),
        case("Unique", 11, indices(0, 2, 2, 9, 2).astype("float32"), outputs=4, axis=-2),
        case("NonMaxSuppression", 11, boxes(2, 60), floats(2, 3, 60), i64([9]), f32([0.2])),
        case("NonMaxSuppression", 11, boxes(1, 5), floats(1, 1, 5)),
        case(
            "NonMaxSuppression",
            10,
            boxes(1, 80),
            floats(1, 2, 80),
            Fixed(i64([100])),
            f32([0.4]),
            f32([0.3]),
            center_point_box=1,
        ),
    ]
)
def test_ops_whose_sizes_follow_from_data(proto, inputs, oracle):
    check(proto, inputs, oracle)


def kept_rows():
    """Multiplies those rows of `x` that start with a positive number by a weight."""
    nodes = [
        node("Gather", "x,zero", "first", axis=1),
        node("Greater", "first,nought", "wanted"),
        node("NonZero", "wanted", "where"),
        node("Squeeze", "where,axes", "rows"),
        node("Gather", "x,rows", "kept"),
        node("Transpose", "w", "weight"),
        node("MatMul", "kept,weight", "y"),
        node("ReduceSum", "x", "total"),
    ]
    constants = {"zero": i64(0), "nought": f32(0), "axes": i64([0]), "w": floats(40, 64)}
    return model(graph(nodes, {"x": floats(50, 64)}, "y,total", constants), 13)


def test_what_follows_a_cut_is_specialised_for_each_size():
    proto = kept_rows()
    session = tremula.Session(proto)
    for x in [*(floats(50, 64, seed=seed % 4) for seed in range(6)), -np.ones((50, 64), "f")]:
        check(proto, {"x": x}, session=session)


def test_a_large_tensor_may_decide_a_shape():
    nodes = [node("ArgMax", "x", "end"), node("Slice", "x,start,end", "y")]
    proto = model(graph(nodes, {"x": floats(100_000)}, "y", {"start": i64([0])}), 13)
    session = tremula.Session(proto)
    for seed in range(3):
        check(proto, {"x": floats(100_000, seed=seed)}, session=session)


def growing_loop(condition):
    """Appends multiples of its last row to `x`, which an outer value scales."""
    steps = [
        node("Slice", "rows,last,end", "row"),
        node("Mul", "row,factor", "new"),
        node("Concat", "rows,new", "more", axis=0),
        node("ReduceMax", "new", "top", keepdims=0),
        node("Less", "top,limit", "again") if condition else node("Identity", "go", "again"),
    ]
    body = graph(steps, {"i": i64(0), "go": YES}, "again,more,top")
    body.input.append(helper.make_value_info("rows", FLOATS))
    nodes = [node("Loop", ("" if condition else "count") + ",yes,x", "y,tops", body=body)]
    inputs = {"x": floats(1, 70), "factor": f32(2), "count": i64(0)}
    constants = {"yes": YES, "last": i64([-1]), "end": i64([10**9]), "limit": f32(1000)}
    return model(graph(nodes, inputs, "y,tops", constants), 16)


@pytest.mark.parametrize("condition", [False, True])
def test_a_loop_may_grow_what_it_carries(condition):
    proto = growing_loop(condition)
    session = tremula.Session(proto)
    for factor, count in [(2, 3), (1.07, 90), (2, 1)]:
        inputs = {"x": floats(1, 70), "factor": f32(factor), "count": i64(count)}
        check(proto, inputs, session=session)


def test_a_branch_may_hold_a_cut():
    found = [node("NonZero", "x", "at"), node("Cast", "at", "a", to=TensorProto.FLOAT)]
    branches = {
        "then_branch": graph(found, {}, "a"),
        "else_branch": graph([node("Neg", "x", "b")], {}, "b"),
    }
    nodes = [node("If", "c", "z", **branches), node("Sqrt", "z", "y")]
    x = np.minimum(floats(4, 50), 0)
    proto = model(graph(nodes, {"x": x, "c": YES}, "y"), 16)
    session = tremula.Session(proto)
    for condition in [True, False, True]:
        check(proto, {"x": x, "c": np.array(condition)}, session=session)


def with_inputs(nodes, inputs, outputs, **initializers):
    body = graph(nodes, {}, outputs, initializers)
    body.input.extend(helper.make_value_info(name, ty) for name, ty in inputs.items())
    return model(body, 18)


def test_sequences_are_lists():
    square = helper.make_graph(
        [node("Mul", "item,item", "square")],
        "body",
        [helper.make_value_info("item", FLOATS)],
        [helper.make_value_info("square", FLOATS)],
    )
    nodes = [node("SequenceInsert", "s,x", "all"), node("SequenceMap", "all", "y", body=square)]
    proto = with_inputs(nodes, {"s": SEQUENCE, "x": FLOATS}, "y")
    session = tremula.Session(proto)
    assert [x.is_sequence for x in session.inputs] == [True, False]
    for items in [[floats(2), floats(3, 4)], [floats(1)]]:
        inputs = {"s": items, "x": floats(5)}
        (expected,) = onnx_runtime(proto, inputs)
        for found, item in zip(session.run(inputs)["y"], expected, strict=True):
            np.testing.assert_array_equal(found, item, strict=True)
    assert len(session.run({"s": [], "x": floats(5)})["y"]) == 1


def test_an_empty_optional_value_is_none_or_left_out():
    branches = {
        "then_branch": graph([node("OptionalGetElement", "o", "a")], {}, "a"),
        "else_branch": graph([node("Identity", "fallback", "b")], {}, "b"),
    }
    nodes = [
        node("OptionalHasElement", "o", "has"),
        node("If", "has", "y", **branches),
        node("Identity", "o", "same"),
    ]
    optional = {"o": helper.make_optional_type_proto(FLOATS)}
    session = tremula.Session(with_inputs(nodes, optional, "y,same", fallback=f32([7])))
    assert session.run({"o": f32([1, 2])})["y"].tolist() == [1, 2]
    for inputs in [{}, {"o": None}]:
        outputs = session.run(inputs)
        assert (outputs["y"].tolist(), outputs["same"]) == ([7], None)


def test_random_ops_follow_the_seed_and_differ_between_runs():
    proto = model(graph([node("RandomNormalLike", "x", "y")], {"x": floats(4000)}, "y"), 13)

    def draws(seed):
        session = tremula.Session(proto, options=tremula.Options(seed=seed))
        return np.stack([session.run({"x": floats(4000)})["y"] for _ in range(2)])

    first = draws(1)
    np.testing.assert_array_equal(first, draws(1))
    assert np.abs(np.cov(np.concatenate([first, draws(2)])) - np.eye(4)).max() < 0.1


def test_an_error_after_a_cut_names_its_node():
    nodes = [node("NonZero", "x", "at"), node("Reshape", "at,shape", "y", name="pairs")]
    session = tremula.Session(model(graph(nodes, {"x": floats(3)}, "y", {"shape": i64([2])}), 13))
    with pytest.raises(tremula.Error, match='Reshape "pairs"'):
        session.run({"x": f32([1, 1, 1])})
    assert session.run({"x": f32([1, 0, 1])})["y"].tolist() == [0, 2]


def test_a_trainer_refuses_shapes_that_follow_from_its_weights():
    nodes = [node("Greater", "w,x", "wanted"), node("Compress", "w,wanted", "y")]
    proto = model(graph(nodes, {"x": floats(4)}, "y", {"w": floats(4, seed=1)}), 13)
    with pytest.raises(tremula.Error, match="Compress"):
        trainer(proto).step({"x": floats(4), "target": floats(2)})


def trainer(proto):
    return tremula.Trainer(proto, tremula.MSE("y", "target"), tremula.SGD(0.1))


def test_what_follows_a_cut_in_constants_is_compiled():
    nodes = [
        node("NonZero", "mask", "at"),
        node("Squeeze", "at,first", "rows"),
        node("Gather", "w,rows", "kept"),
        node("MatMul", "x,kept", "y"),
    ]
    constants = {"mask": np.arange(70_000) < 8, "first": i64([0]), "w": floats(8, 8)}
    inputs = {"x": floats(8, 8)}
    session = tremula.Session(proto := model(graph(nodes, inputs, "y", constants), 16))
    check(proto, inputs, session=session)
    assert sum(x["flops"] for x in session.profile(inputs, runs=1).layers.values()) == 2 * 8**3
