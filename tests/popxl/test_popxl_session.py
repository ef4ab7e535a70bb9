import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import popart
import popxl
from popxl import ops
from tests.popxl.programs import evaluate
from tests.profiles import written

ONES = np.ones(2, np.float32)


def accumulator(start=(0.0, 0.0), transfers=1, repeats=1):
    """A program that adds each load to a variable and stores the sum."""
    ir = popxl.Ir()
    ir.num_host_transfers = transfers
    with ir.main_graph:
        x, y = popxl.h2d_stream((2,), popxl.float32), popxl.d2h_stream((2,), popxl.float32)
        total, unused = popxl.variable(start), popxl.variable(7)

        @popxl.in_sequence()
        def body(total: popxl.TensorByRef):
            total += ops.host_load(x)
            ops.host_store(y, total)

        graph = ir.create_graph(body, total)
        if repeats == 1:
            ops.call(graph, total)
        else:
            ops.repeat(graph, repeats, total)
    options = ir._pb_ir.getSessionOptions()
    return SimpleNamespace(ir=ir, x=x, y=y, total=total, unused=unused, options=options)


def test_host_data():
    assert popxl.utils.to_numpy(1).dtype == np.int32
    assert popxl.utils.to_numpy([1.0], downcast=False).dtype == np.float64
    assert popxl.utils.to_numpy(np.ones((2, 3)).T, popxl.half).flags.c_contiguous
    assert popxl.dtype.as_dtype(float) is popxl.dtype.as_dtype(ONES) is popxl.float32
    with pytest.raises(ValueError, match="does not stand for a dtype"):
        popxl.dtype.as_dtype(object())


@pytest.mark.parametrize("grouped", [False, True])
def test_each_transfer_takes_the_next_slice_and_wraps(grouped):
    program = accumulator(transfers=3, repeats=4)
    program.options.groupHostSync = grouped
    with popxl.Session(program.ir, "ipu_model") as session:
        sums = session.run({program.x: [[1.0, 1.0], [2.0, 2.0], [4.0, 4.0]]})[program.y]
    np.testing.assert_array_equal(sums[:, 0], [8, 3, 7])


def test_the_host_and_the_device_have_their_own_copies():
    program = accumulator()
    session, feed = popxl.Session(program.ir, weights_to_host_on_exit=False), {program.x: ONES}
    with session:
        session.run(feed)
        with session:
            np.testing.assert_array_equal(session.get_tensor_data(program.total), [1, 1])
        np.testing.assert_array_equal(session.run(feed)[program.y], [2, 2])
    np.testing.assert_array_equal(session.get_tensor_data(program.total), [1, 1])
    session.write_variable_data(program.total, ONES * 5)
    with session:
        np.testing.assert_array_equal(session.run(feed)[program.y], [6, 6])
        session.write_variable_data(program.unused, 8)
        outputs = session.create_host_outputs()
        session.run_with_outputs(feed, outputs)
        np.testing.assert_array_equal(outputs[program.y], [6, 6])
        assert session.get_tensors_data([program.unused]) == {program.unused: 8}


def test_leaving_saves_the_weights_unless_something_failed():
    program = accumulator()
    session = popxl.Session(program.ir)
    with session:
        session.run({program.x: ONES})
    session.__enter__().run({program.x: ONES})
    session.__exit__(KeyError, KeyError(), None)
    assert not session.is_attached
    np.testing.assert_array_equal(session.get_tensor_data(program.total), [1, 1])


def test_a_device_that_is_attached_stays_so():
    program = accumulator((1.0, 2.0))
    session = popxl.Session(program.ir, popart.DeviceManager().acquireAvailableDevice())
    np.testing.assert_array_equal(session.run({program.x: ONES})[program.y], [2, 3])
    with session:
        pass
    assert session.is_attached


def test_a_memory_map_is_the_hosts_copy(tmp_path):
    ONES.tofile(tmp_path / "total")
    for mode in "r+", "r":
        program = accumulator(np.memmap(tmp_path / "total", np.float32, mode))
        with popxl.Session(program.ir) as session:
            session.run({program.x: ONES})
        np.testing.assert_array_equal(np.fromfile(tmp_path / "total", np.float32), [2, 2])
    with session, pytest.raises(ValueError, match="read-only"):
        session.weights_to_host()


@pytest.mark.parametrize(
    ("mistake", "exception", "message"),
    [
        (lambda s, p: s.run(), ValueError, "Unexpected/Missing input"),
        (
            lambda s, p: s.run_with_outputs({p.x: [ONES] * 3}),
            ValueError,
            "Unexpected/Missing output",
        ),
        (lambda s, p: s.run({p.x: np.ones((2, 2))}), ValueError, "is not large enough"),
        (lambda s, p: s.run({p.x: np.ones((3, 1))}), ValueError, "Shape mismatch for"),
        (lambda s, p: s.run({p.x: np.ones((3, 2), int)}), popart.popart_exception, "discrepancy"),
        (lambda s, p: s.write_variable_data(p.total, np.ones(2, "e")), TypeError, "type float16"),
        (lambda s, p: s.write_variable_data(p.total, ONES[:1]), ValueError, "shape"),
        (lambda s, p: s.get_tensor_data(p.x), TypeError, "only a Variable or a Constant"),
        (lambda s, p: popxl.Session(p.ir).run(), ValueError, "Must be attached to device before"),
        (lambda s, p: popxl.Session(p.ir, "gpu"), ValueError, "Incorrect device type provided"),
        (lambda s, p: p.ir.create_empty_graph(), popart.popart_exception, "cannot be changed"),
        (lambda s, p: setattr(p.ir, "replication_factor", 1), RuntimeError, "once a Session"),
    ],
)
def test_mistakes(mistake, exception, message):
    program = accumulator(transfers=3)
    with popxl.Session(program.ir) as session, pytest.raises(exception, match=message):
        mistake(session, program)


def test_unsupported_options_are_refused():
    program = accumulator()
    program.options.syntheticDataMode = popart.SyntheticDataMode.Zeros
    with pytest.raises(popart.popart_exception, match="syntheticDataMode"):
        popxl.Session(program.ir)


def test_an_offline_device_compiles_but_does_not_run(monkeypatch):
    monkeypatch.setenv("POPXL_OFFLINE_DEVICE", "ipu:POD16")
    session = popxl.Session(accumulator().ir, "ipu_hw")
    with pytest.raises(popart.popart_exception, match="Offline IPU device"):
        session.__enter__()


def test_weights_can_be_written_by_id():
    program = accumulator()
    with popxl.Session(program.ir) as session:
        session._pb_session.writeWeights(popart.PyWeightsIO({program.total.id: ONES * 3}))
        session._pb_session.weightsFromHost()
        assert program.total.in_sync_with_ipu
        np.testing.assert_array_equal(session.run({program.x: ONES})[program.y], [4, 4])
        assert not program.total.in_sync_with_ipu


def test_float16_saturates_and_rounds_stochastically_on_request():
    assert evaluate(lambda x: x * x, np.float16([300]))[0] == 65504
    halves = np.ones(256, np.float16), np.full(256, 2**-11, np.float16)
    (sums,) = evaluate(lambda a, b: a + b, *halves, enableStochasticRounding=True)
    assert set(sums.tolist()) == {1, 1 + 2**-10}


@pytest.mark.parametrize("inlining", ["true", "false"])
def test_inlining_removes_the_call(inlining):
    program = accumulator()
    program.options.engineOptions["opt.enableInlining"] = inlining
    steps = popxl.Session(program.ir)._pb_session.getSummaryReport()
    assert ("Call" in steps) == (inlining == "false")


def test_cache(tmp_path, capfd, monkeypatch):
    popart.getLogger().setLevel("INFO")

    def hits(start, **engine_options):
        program = accumulator((start, start))
        program.options.enableEngineCaching = True
        program.options.cachePath = tmp_path / "option"
        program.options.engineOptions = engine_options
        with popxl.Session(program.ir) as session:
            assert session.run({program.x: ONES})[program.y][0] == start + 1
        log = capfd.readouterr().err
        assert ("Starting compilation" in log) != ("Loading serialized PopART executable" in log)
        return "Loading" in log

    assert [hits(1.0), hits(2.0), hits(2.0, other="1")] == [False, True, False]
    shutil.rmtree(tmp_path / "option")
    assert not hits(1.0)
    monkeypatch.setenv("POPART_CACHE_DIR", str(tmp_path / "option"))
    monkeypatch.setenv("POPXL_CACHE_DIR", str(tmp_path / "popxl"))
    assert [hits(1.0), hits(1.0)] == [False, True]
    assert list((tmp_path / "popxl").glob("*.popef"))


def test_the_environment_asks_for_a_profile(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", '{"autoReport.all": "true"}')
    evaluate(lambda x: x @ x, np.ones((4, 4), np.float32))
    figures = written("popxl")
    assert (figures["time"]["runs"], figures["time"]["steps"]["flops"]) == (1, 2 * 4**3)
    assert figures["ipu"]["Ok"]["cycles"]["compute"] > 0
