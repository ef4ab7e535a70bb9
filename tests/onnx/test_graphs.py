"""Models of several nodes: subgraphs, functions, sequences, and where tensors are stored."""

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper
from onnx_cases import check, f32, floats, graph, i64, model, node, onnx_runtime

import tremula

X = floats(2, 6)
YES, NO = np.array(True), np.array(False)


def test_an_initializer_that_is_an_input_may_be_overridden():
    body = graph([node("Add", "x,w", "y")], {"x": X, "w": X}, "y", {"w": floats(2, 6, seed=1)})
    proto = model(body, 13)
    session = tremula.Session(proto)
    for inputs in [{"x": X}, {"x": X, "w": X}, {"x": X}]:
        check(proto, inputs, session=session)


def test_one_session_follows_the_inputs_that_decide_a_shape():
    nodes = [node("Concat", "rows,rest", "shape", axis=0), node("Reshape", "x,shape", "y")]
    proto = model(graph(nodes, {"x": X, "rows": i64([1])}, "y", {"rest": i64([-1])}), 13)
    session = tremula.Session(proto)
    for rows in [3, 4, 3]:
        check(proto, {"x": X, "rows": i64([rows])}, session=session)


def test_outputs_may_be_inputs_or_constants():
    nodes = [node("Constant", "", "c", value_ints=[1, 2]), node("Shape", "x", "s")]
    check(model(graph(nodes, {"x": X}, "x,c,s"), 13), {"x": X})


def test_nodes_may_be_out_of_order():
    nodes = [node("Mul", "a,b", "y"), node("Neg", "a", "b"), node("Exp", "x", "a")]
    check(model(graph(nodes, {"x": X}, "y"), 13), {"x": X})


@pytest.mark.parametrize(
    "otherwise",
    [
        node("Reshape", "e,shape", "b"),
        node("Transpose", "e", "b"),
        node(
            "If",
            "c",
            "b",
            **dict.fromkeys(
                ["then_branch", "else_branch"], graph([node("Abs", "x", "d")], {}, "d")
            ),
        ),
    ],
    ids=["same shape", "other shape", "nested"],
)
def test_branches_read_values_of_the_outer_graph(otherwise):
    branches = {
        "then_branch": graph([node("Add", "x,one", "a")], {}, "a", {"one": f32(1)}),
        "else_branch": graph([otherwise], {}, "b"),
    }
    nodes = [node("Exp", "x", "e"), node("Shape", "x", "shape"), node("If", "c", "y", **branches)]
    proto = model(graph(nodes, {"x": X, "c": YES}, "y"), 16)
    session = tremula.Session(proto)
    for condition in [YES, NO]:
        check(proto, {"x": X, "c": condition}, session=session)


def test_an_input_may_decide_a_shape_inside_a_branch():
    branches = {
        "then_branch": graph([node("Reshape", "x,shape", "a")], {}, "a"),
        "else_branch": graph([node("Neg", "x", "n"), node("Reshape", "n,shape", "b")], {}, "b"),
    }
    nodes = [node("ReduceMax", "x", "top"), node("Cast", "top", "c", to=TensorProto.BOOL)]
    inputs = {"x": floats(300, 300), "shape": i64([-1, 9])}
    check(model(graph([*nodes, node("If", "c", "y", **branches)], inputs, "y"), 16), inputs)


def test_a_loop_stops_at_its_count_or_its_condition():
    steps = [
        node("Less", "i,last", "more"),
        node("Add", "sum,x", "next"),
        node("Neg", "sum", "seen"),
    ]
    body = graph(steps, {"i": i64(0), "go": YES, "sum": X}, "more,next,seen")
    nodes = [node("Loop", "count,yes,x", "y,all", body=body)]
    proto = model(
        graph(nodes, {"x": X, "count": i64(0)}, "y,all", {"yes": YES, "last": i64(3)}), 16
    )
    for count in [2, 9]:
        check(proto, {"x": X, "count": i64(count)})


def test_a_loop_over_no_rows_need_not_be_able_to_take_the_first():
    steps = [node("Identity", "go", "more"), node("Gather", "x,i", "row")]
    body = graph(steps, {"i": i64(0), "go": YES}, "more")
    body.output.append(helper.make_tensor_value_info("row", TensorProto.FLOAT, [6]))
    nodes = [node("Shape", "x", "count", end=1), node("Loop", "count,yes", "y", body=body)]
    for x in [X, X[:0]]:
        proto = model(graph(nodes, {"x": x}, "y", {"yes": YES}), 16)
        np.testing.assert_array_equal(tremula.Session(proto).run({"x": x})["y"], x, strict=True)


def test_an_old_subgraph_lists_its_initializers_as_inputs():
    branch = graph([node("Add", "x,one", "a")], {"one": f32(1)}, "a", {"one": f32(1)})
    nodes = [node("If", "c", "y", then_branch=branch, else_branch=branch)]
    proto = model(graph(nodes, {"x": X, "c": YES}, "y"), 8)
    proto.ir_version = 3
    np.testing.assert_array_equal(tremula.Session(proto).run({"x": X, "c": YES})["y"], X + 1)


def test_a_sequence_holds_one_element_type():
    inputs = {"x": X, "n": i64([1])}
    nodes = [node("SequenceConstruct", "x,n", "s"), node("SequenceLength", "s", "y")]
    with pytest.raises(tremula.Error, match="a sequence cannot hold both"):
        tremula.Session(model(graph(nodes, inputs, "y"), 13)).run(inputs)


def test_scan_along_other_axes_and_backwards():
    steps = [node("Add", "sum,column", "next"), node("Neg", "next", "seen")]
    body = graph(steps, {"sum": X[:, 0], "column": X[:, 0]}, "next,seen")
    order = {"scan_input_axes": [1], "scan_input_directions": [1], "scan_output_axes": [-1]}
    nodes = [node("Scan", "start,x", "y,all", body=body, num_scan_inputs=1, **order)]
    check(model(graph(nodes, {"x": X}, "y,all", {"start": floats(2)}), 16), {"x": X})


def test_sequences():
    nodes = [
        node("SplitToSequence", "x", "columns", axis=1, keepdims=0),
        node("SequenceErase", "columns,two", "fewer"),
        node("SequenceAt", "fewer,last", "column"),
        node("SequenceInsert", "fewer,column,two", "more"),
        node("ConcatFromSequence", "more", "y", axis=-1, new_axis=1),
        node("SplitToSequence", "x,four", "parts", axis=-1),
        node("SequenceAt", "parts,last", "z"),
        node("SequenceLength", "parts", "n"),
    ]
    constants = {"two": i64(2), "four": i64(4), "last": i64(-1)}
    check(model(graph(nodes, {"x": X}, "y,z,n", constants), 13), {"x": X})


def test_functions_pass_on_attributes_and_leave_out_inputs():
    def function(name, inner, attribute, **defaults):
        inner.attribute.add(name=attribute, ref_attr_name="slope", type=AttributeProto.FLOAT)
        opsets = [helper.make_opsetid("", 16), helper.make_opsetid("local", 1)]
        nodes = [inner, node("Clip", "t,,top", "b")]
        return helper.make_function("local", name, ["a", "top"], ["b"], nodes, opsets, **defaults)

    default = [helper.make_attribute("slope", 0.5)]
    functions = [
        function("Inner", node("LeakyRelu", "a", "t"), "alpha", attribute_protos=default),
        function("Outer", node("Inner", "a", "t", domain="local"), "slope", attributes=["slope"]),
    ]
    nodes = [
        node("Outer", "x,one", "t", domain="local", slope=3.0),
        node("Inner", "t", "y", domain="local"),
    ]
    check(model(graph(nodes, {"x": X}, "y", {"one": f32(1)}), 16, ["local"], functions), {"x": X})


@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint16", "uint32", "int64", "float16", "float64"]
)
def test_initializers_without_raw_data(dtype):
    values = np.array([0, 1, -3]).astype(dtype)
    body = graph([node("Concat", "x,w", "y", axis=0)], {"x": values}, "y")
    code = helper.np_dtype_to_tensor_dtype(values.dtype)
    body.initializer.append(helper.make_tensor("w", code, [3], values))
    check(model(body, 13), {"x": values})


@pytest.mark.parametrize("external", [False, True])
def test_weights_in_a_file(tmp_path, external):
    nodes = [node("MatMul", "x,w", "p"), node("Reshape", "p,shape", "y")]
    proto = model(graph(nodes, {"x": X}, "y", {"w": floats(6, 400), "shape": i64([8, -1])}), 13)
    expected = onnx_runtime(proto, {"x": X})
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=external, size_threshold=0)
    check(proto, {"x": X}, lambda *_: expected, tremula.Session(tmp_path / "m.onnx"))


def test_everything_unsupported_is_listed_at_once():
    branch = graph([node("StringSplit", "x", "u")], {}, "u")
    nodes = [
        node("RegexFullMatch", "x", "a", name="first"),
        node("RegexFullMatch", "x", "b"),
        node("Cast", "x", "c", to=TensorProto.STRING),
        node("Pad", "x,a", "d", mode="mirror"),
        node("Relu", "x", "e", slope=2),
        node("Fused", "x", "f", domain="vendor"),
        node("If", "x", "y", then_branch=branch, else_branch=branch),
    ]
    with pytest.raises(tremula.Error) as refusal:
        tremula.Session(model(graph(nodes, {"x": X}, "y"), 13, ["vendor"]))
    for part in [
        'op RegexFullMatch: 2 times, first at RegexFullMatch "first"',
        "op StringSplit: 2 times",
        "op vendor.Fused: once",
        "element type string",
        "Pad with mode=mirror",
        "attribute slope of Relu",
    ]:
        assert part in str(refusal.value)


def halving_loop(last, count="count"):
    """Halves `x` up to ten times, with no first condition. The body's condition is `last`."""
    carried = {"i": i64(0), "go": YES, "h": f32(0)}
    body = graph([node("Mul", "h,half", "next"), last], carried, "more,next")
    loop = node("Loop", f"{count},,x", "y", body=body)
    return model(graph([loop], {"x": f32(0)}, "y", {"count": i64(10), "half": f32(0.5)}), 16)


@pytest.mark.parametrize(
    "last", [node("Greater", "next,half", "more"), node("Identity", "go", "more")]
)
def test_a_loop_without_a_first_condition_obeys_its_body(last):
    check(halving_loop(last), {"x": f32(8)})


def test_a_loop_that_floats_decide_is_not_compiled_for_each_of_them(tmp_path):
    proto = halving_loop(node("Greater", "next,half", "more"), count="")
    session, entries = tremula.Session(proto, cache_dir=tmp_path), []
    for x in [8, 3, 100]:
        check(proto, {"x": f32(x)}, session=session)
        entries.append(len(list(tmp_path.glob("*.plan"))))
    assert entries[0] == entries[-1] > 0


def test_nested_loops_that_are_too_much_to_unroll_still_run():
    nodes = [node("Add", f"h{step},one", f"h{step + 1}") for step in range(10)]
    for level in range(3):
        first, last = (f"{'h' * (level + 1)}{end}" for end in (0, 10))
        carried = {f"i{level}": i64(0), f"go{level}": YES, first: f32(0)}
        keep = node("Identity", f"go{level}", f"more{level}")
        body = graph([keep, *nodes], carried, f"more{level},{last}")
        nodes = [node("Loop", f"count,yes,h{first}", f"h{last}", body=body)]
    constants = {"count": i64(64), "yes": YES, "one": f32(1)}
    proto = model(graph(nodes, {"hhhh0": f32(0)}, "hhhh10", constants), 16)
    check(proto, {"hhhh0": f32(0)}, lambda *_: [f32(10 * 64**3)])
