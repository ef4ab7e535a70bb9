"""Every generated method writes valid ONNX, and a session agrees with ONNX Runtime on it."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from popart_cases import Fixed, body, build, check_gradients, ints, prepared, run, sampler

import popart
import tremula
from popart import _ops_page

floats = sampler()
X, IMAGE, CHANNELS, MASK = floats(2, 3, 4), floats(2, 4, 6, 6), floats(4), floats(3, 4) > 0.5
PICKS = np.array([[[1, 0, 1, 0]]], np.int32)
SCALES = Fixed([1, 1, 2, 2], np.float32)
ALL = range(7, 12)
REDUCTIONS = "sum mean max min prod sumsquare l1 l2 logsum logsumexp"


BOXES = np.array([[0.5, 1, 4, 5], [-2, 2.2, 7.5, 3]], np.float32)
BYTES = (X * 200).astype(np.uint8)
FILTERS = Fixed(BYTES[..., :2] // 8, np.uint8)
STEPS = [Fixed(0.013, np.float32), Fixed(9, np.uint8)]
ROW, TRUE = ("FLOAT", [4]), Fixed(True, bool)
COUNTERS = ("INT64", []), ("BOOL", [])
TWICE = body(lambda ops: [ops.add(["input/1"] * 2)])
TANH = body(lambda ops: [ops.tanh(["input/1"])])
STEP = body(lambda ops, h, x: [ops.tanh([ops.add([h, x])]), ops.mul([h, x])], ROW, ROW)
ROUND = body(
    lambda ops, i, go, h: [ops.identity([go]), ops.sin([ops.add([h, "input"])]), ops.neg([h])],
    *COUNTERS,
    ROW,
)
UNTIL = body(
    lambda ops, i, go, h: [
        ops.less([ops.reducesum([h], keepdims=0), ops.constant(np.float32(20))]),
        ops.add([h, "input"]),
    ],
    *COUNTERS,
    ROW,
)


def recurrent(gates, x=X):
    return [x, floats(1, gates * 5, 4), floats(1, gates * 5, 5)]


# Methods, the opsets to try, the operands, and the arguments that follow them.
CASES = [
    ("abs ceil exp floor identity log neg reciprocal relu sigmoid sqrt tanh", ALL, [X], []),
    ("softplus softsign shape sin cos tan asin acos atan elu selu leakyrelu", ALL, [X], []),
    ("hardsigmoid softmax logsoftmax hardmax flatten transpose argmax argmin", ALL, [X], []),
    ("sinh cosh asinh atanh erf sign isnan shrink", range(9, 12), [X], []),
    ("acosh", range(9, 12), [X + 1], []),
    ("isinf thresholdedrelu", [10, 11], [X], []),
    ("round", [11], [X * 9], []),
    ("add sub mul div pow greater less prelu", ALL, [X, CHANNELS], []),
    ("equal", ALL, [PICKS, PICKS[..., ::-1].copy()], []),
    ("logical_and logical_or logical_xor", ALL, [MASK, MASK[0]], []),
    ("logical_not", ALL, [MASK], []),
    ("mod", [10, 11], [X, CHANNELS], [1]),
    ("sum mean max min", ALL, [X, floats(2, 3, 4), X], []),
    ("where", range(9, 12), [MASK, X, CHANNELS], []),
    ("matmul", ALL, [X, floats(4, 5)], []),
    ("gemm", ALL, [floats(4, 3), floats(4, 5), floats(5)], [0.5, 2, 1]),
    ("cast", ALL, [X * 9], ["INT32"]),
    ("clip", range(7, 11), [X], [0.7, 0.3]),
    ("clip", [11], [X, None, Fixed(0.5, np.float32)], []),
    ("dropout", ALL, [X], [1, 0.25]),
    ("conv", ALL, [IMAGE, floats(6, 2, 3, 3), floats(6)], [[1, 1], 2, [], [1, 0, 1, 0], [2, 1]]),
    ("convtranspose", ALL, [IMAGE, floats(4, 2, 3, 3)], []),
    ("maxpool", [7], [IMAGE], [[2, 2]]),
    ("maxpool", range(8, 12), [IMAGE], [2, [2, 2]]),
    ("averagepool", ALL, [IMAGE], [[3, 2]]),
    ("globalaveragepool globalmaxpool", ALL, [IMAGE], []),
    ("batchnormalization", ALL, [IMAGE, *floats(4, 4)], [1]),
    ("instancenormalization", ALL, [IMAGE, *floats(2, 4)], []),
    ("lrn", ALL, [IMAGE], [3]),
    (" ".join(f"reduce{name}" for name in REDUCTIONS.split()), ALL, [X], [[0, 2], 0]),
    ("topk", range(7, 10), [X], [2]),
    ("topk", [10, 11], [X, Fixed([2])], []),
    ("cumsum", [11], [X, Fixed(1)], [1, 1]),
    ("constant", ALL, None, [X]),
    ("constantofshape", range(9, 12), [Fixed([2, 3])], [np.array([7], np.int32)]),
    ("onehot", range(9, 12), [Fixed([0, 2]), Fixed(3), Fixed([0, 5], np.float32)], []),
    ("reshape", ALL, [X, Fixed([0, -1])], []),
    ("tile", ALL, [X, Fixed([2, 1, 2])], []),
    ("expand", range(8, 12), [CHANNELS, Fixed([3, 1])], []),
    ("squeeze", ALL, [PICKS], [[0]]),
    ("unsqueeze", ALL, [X], [[1]]),
    ("concat", ALL, [X, X], [1]),
    ("split", ALL, [X], [2, 2, [1, 3]]),
    ("slice", range(7, 10), [X], [[3], [1], [2]]),
    ("slice", [10, 11], [X, Fixed([1]), Fixed([3]), Fixed([2])], []),
    ("pad", range(7, 11), [X], [[0, 1, 0, 0, 0, 2], "constant", 3]),
    ("pad", [11], [X, Fixed([0, 1, 0, 0, 0, 2])], ["edge"]),
    ("depthtospace spacetodepth", ALL, [IMAGE], [2]),
    ("gather", ALL, [X, PICKS], [1]),
    ("gatherelements", [11], [X, PICKS], [1]),
    ("scatter", [9, 10], [X, PICKS, floats(1, 1, 4)], []),
    ("scatterelements", [11], [X, PICKS, floats(1, 1, 4)], []),
    ("upsample", [7, 8], [IMAGE], [[1, 1, 2, 2]]),
    ("upsample", [9], [IMAGE, SCALES], []),
    ("resize", [10], [IMAGE, SCALES], []),
    ("resize", [11], [IMAGE, Fixed([], np.float32), SCALES], []),
    ("lstm", ALL, recurrent(4), [3, [], [], [], None, "forward", 5]),
    ("gru", ALL, recurrent(3), [2, [], [], [], None, "forward", 5]),
    ("rnn", ALL, recurrent(1), [2, [], [], [], None, "forward", 5]),
    ("lstm", [11], recurrent(4, floats(70, 2, 4)), [3, [], [], [], None, "forward", 5]),
    (
        "gru",
        [11],
        [*recurrent(3, floats(70, 2, 4)), floats(1, 30), ints(70, 9)],
        [2, [], [], [], None, "reverse", 5],
    ),
    ("maxroipool", ALL, [IMAGE, Fixed(np.c_[[1, 0], BOXES], np.float32)], [[2, 3], 0.8]),
    ("roialign", [10, 11], [IMAGE, Fixed(BOXES, np.float32), Fixed([1, 0])], ["avg", 2, 3]),
    ("roialign", [11], [IMAGE, Fixed(BOXES, np.float32), Fixed([1, 0])], ["avg", 2, 3, 2, 0.8]),
    ("roialign", [11], [IMAGE, Fixed(BOXES, np.float32), Fixed([1, 0])], ["max", 2, 3]),
    ("size globallppool lpnormalization", ALL, [IMAGE], []),
    ("lppool", ALL, [IMAGE], [[2, 2]]),
    ("meanvariancenormalization", range(9, 12), [IMAGE], []),
    ("eyelike", range(9, 12), [floats(3, 4)], [None, 1]),
    ("reversesequence", [10, 11], [X, Fixed([2, 1, 2])], []),
    ("quantizelinear", [10, 11], [X, Fixed(0.01, np.float32)], []),
    ("dequantizelinear", [10, 11], [BYTES, Fixed(0.01, np.float32)], []),
    ("dynamicquantizelinear", [11], [Fixed(X, np.float32)], []),
    ("matmulinteger", [10, 11], [BYTES, Fixed(BYTES[0].T, np.uint8)], []),
    ("qlinearmatmul", [10, 11], [BYTES, *STEPS, Fixed(BYTES[0].T // 8, np.uint8), *STEPS * 2], []),
    ("convinteger", [10, 11], [BYTES, FILTERS], []),
    ("qlinearconv", [10, 11], [BYTES, *STEPS, FILTERS, *STEPS * 2], []),
    ("tfidfvectorizer", range(9, 12), [PICKS[0]], [2, 1, 1, "TF", [0, 1], [1, 0], [1, 1, 0]]),
    ("det", [11], [floats(2, 3, 3)], []),
    ("maxunpool", range(9, 12), [floats(1, 1, 2), Fixed([[[1, 2]]])], [[2], [], [2]]),
    ("bitshift", [11], [BYTES, Fixed(2, np.uint8)], ["RIGHT"]),
    ("gathernd", [11], [X, Fixed([[1, 2], [0, 0]])], []),
    ("scatternd", [11], [X, Fixed([[1, 2]]), floats(1, 4)], []),
    ("range", [11], [Fixed(1), Fixed(9), Fixed(3)], []),
    ("logical_if", ALL, [np.array(True), CHANNELS], [1, TWICE, TANH]),
    ("logical_if", [11], [np.array(False), CHANNELS], [1, TWICE, TANH]),
    ("loop", [11], [Fixed(3), TRUE, CHANNELS], [2, ROUND]),
    ("loop", [11], [Fixed(70), TRUE, CHANNELS], [2, ROUND]),
    ("loop", [11], [Fixed(30), TRUE, CHANNELS], [1, UNTIL]),
    ("scan", [8], [None, floats(2, 4), X], [2, STEP, 1, [1]]),
    ("scan", range(9, 12), [CHANNELS, floats(3, 4)], [2, STEP, 1, [], [1], [1]]),
    ("scan", [11], [CHANNELS, floats(4, 70)], [2, STEP, 1, [1], [], [], [1]]),
]
EACH = pytest.mark.parametrize(
    ("method", "versions", "operands", "arguments"),
    [pytest.param(name, *rest, id=name) for names, *rest in CASES for name in names.split()],
)
# These have tests of their own.
RANDOM = "randomuniform randomuniformlike randomnormal randomnormallike multinomial"
DATA_DEPENDENT = "nonzero compress unique nonmaxsuppression"
SEQUENCES = (
    "sequenceempty sequenceconstruct sequenceinsert sequenceerase sequenceat sequencelength "
    "splittosequence concatfromsequence"
)


@EACH
def test_op_matches_onnx_runtime(prepare, step, method, versions, operands, arguments):
    for version in versions:
        builder, feeds, outputs = build(version, method, operands, arguments)
        # Before opset 9, the full check lets a Constant hold only floats.
        is_strict = version >= 9 or not any(isinstance(x, Fixed) for x in operands or ())
        onnx.checker.check_model(builder.getModelProto(), full_check=is_strict)
        expected = onnxruntime.InferenceSession(builder.getModelProto()).run(outputs, feeds)
        anchors = step(prepare(builder, outputs), feeds)
        for output, value in zip(outputs, expected, strict=True):
            assert builder.getTensorShape(output) == list(value.shape)
            np.testing.assert_allclose(anchors[output], value, rtol=1e-4, atol=1e-5)


def test_opset_6_has_its_own_attributes(prepare, step):
    builder, feeds, (y,) = build(6, "add", [X, floats(3)], [1, 1])
    onnx.checker.check_model(builder.getModelProto())
    x, row = feeds.values()
    np.testing.assert_allclose(step(prepare(builder, [y]), feeds)[y], x + row[:, None])


@EACH
def test_gradient_matches_differences(method, versions, operands, arguments):
    # A dropout draws another mask for each batch.
    if method != "dropout":
        check_gradients(*build(versions[-1], method, operands, arguments))


def test_every_method_that_runs_has_a_case():
    page = _ops_page.page()
    assert (Path(__file__).parents[2] / "docs" / "popart-ops.md").read_text() == page
    refused = page.rpartition("any of these")[2]
    for version in ALL:
        opset = popart.Builder(opsets={"ai.onnx": version}).aiOnnx
        offered = {name for name in dir(opset) if name[0] != "_" and f"`{name}`" not in refused}
        tried = " ".join(names for names, versions, *_ in CASES if version in versions)
        # ONNX Runtime does not take the ops that ONNX has withdrawn.
        withdrawn = "scatter upsample" * (version >= 10)
        others = f"domain version {RANDOM} {SEQUENCES} {DATA_DEPENDENT} {withdrawn} loop"
        assert offered <= set(f"{tried} {others}".split())


@pytest.mark.parametrize(
    ("method", "operands", "arguments"),
    [
        ("nonzero", [MASK], []),
        ("compress", [X, MASK[0]], [2]),
        ("unique", [X.round()], [1]),
        ("nonmaxsuppression", [BOXES[None], floats(1, 1, 2), np.array([2])], []),
    ],
)
def test_a_shape_may_depend_on_constants_but_not_on_inputs(method, operands, arguments):
    builder, _, outputs = build(11, method, [Fixed(x, x.dtype) for x in operands], arguments)
    (expected,) = onnxruntime.InferenceSession(builder.getModelProto()).run(outputs, {})
    np.testing.assert_array_equal(run(prepared(builder, outputs), {})[outputs[0]], expected)
    with pytest.raises(popart.popart_exception, match="a shape depends on the elements"):
        build(11, method, operands, arguments)


def test_sequences():
    builder = popart.Builder(opsets={"ai.onnx": 11})
    ops, x = builder.aiOnnx, builder.addInputTensor(popart.TensorInfo(X))
    first = ops.constant(np.array(0))
    rest = ops.sequenceerase([ops.splittosequence([x], 1), first])
    longer = ops.sequenceinsert([rest, ops.sequenceat([ops.sequenceconstruct([x]), first])])
    y, count = ops.concatfromsequence([longer], 1), ops.sequencelength([ops.sequenceempty()])
    anchors = run(prepared(builder, [y, count]), {x: X})
    np.testing.assert_array_equal(anchors[y], np.concatenate([X[:, 1:], X], 1))
    assert anchors[count] == 0


def test_a_long_loop_stays_a_loop():
    builder, _, outputs = build(11, "loop", [Fixed(10**6), TRUE, CHANNELS], [2, ROUND])
    session = prepared(builder, outputs[:1], reportOptions={"showExecutionSteps": "true"})
    assert "Repeat 1000000 times" in session.getSummaryReport()


def test_random_ops_have_their_distributions_and_follow_the_seed():
    builder, size = popart.Builder(), 4000
    ops, x = builder.aiOnnx, builder.addInputTensor("FLOAT16", [size])
    odds = ops.constant(np.log([[0.2, 0.8]], dtype=np.float32))
    moments = {
        ops.randomuniform([size], high=3, low=1): (2, 1 / 3),
        ops.randomuniformlike([x]): (0.5, 1 / 12),
        ops.randomnormal([size], mean=5, scale=2): (5, 4),
        ops.randomnormallike([x], dtype=1): (0, 1),
        ops.multinomial([odds], sample_size=size): (0.8, 0.16),
        builder.customOp("RandomNormal", 1, "", [], {"shape": [size]})[0]: (0, 1),
    }
    session = prepared(builder, list(moments), 2)
    session.setRandomSeed(5)
    state, first, second = session.getRNGState(), run(session, {}), run(session, {})
    session.setRNGState(state)
    replayed = run(session, {})
    for id, (mean, variance) in moments.items():
        draws = first[id].astype(float)
        assert abs(draws.mean() - mean) < 0.05 * variance**0.5
        assert draws.var() == pytest.approx(variance, rel=0.08)
        assert not np.array_equal(draws[0], draws[1])
        assert not np.array_equal(first[id], second[id])
        np.testing.assert_array_equal(first[id], replayed[id])


def test_bernoulli_draws_in_both_kinds_of_session():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 15]>
        coins (float[4000] p) => (float[4000] heads) { heads = Bernoulli(p) }
    """).SerializeToString()
    feeds = {"p": np.full(4000, 0.3, np.float32)}
    assert run(prepared(model, ["heads"]), feeds)["heads"].mean() == pytest.approx(0.3, abs=0.03)
    assert tremula.Session(model).run(feeds)["heads"].mean() == pytest.approx(0.3, abs=0.03)


def test_each_iteration_of_a_loop_draws_anew():
    draw = body(lambda ops, i, go: [go, ops.randomuniform([1])], *COUNTERS)
    for count in 5, 100:
        builder, _, (y,) = build(11, "loop", [Fixed(count), TRUE], [1, draw])
        assert len(np.unique(run(prepared(builder, [y]), {})[y])) == count


def test_a_seed_attribute_is_refused():
    builder = popart.Builder()
    y = builder.aiOnnx.randomnormal([2], seed=3)
    with pytest.raises(popart.popart_exception, match="Optional seed attribute is not supported"):
        prepared(builder, [y])


def test_ops_that_cannot_run_are_refused_by_the_session():
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [2])
    text = builder.aiOnnx.stringnormalizer([x])
    (cube,) = builder.customOp("Cube", 1, "com.acme", [text], {"n": 3})
    with pytest.raises(popart.popart_exception, match=r"(?s)StringNormalizer.*com\.acme\.Cube"):
        prepared(builder, [builder.aiOnnx.relu([cube])])
