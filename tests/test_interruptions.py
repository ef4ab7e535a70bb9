"""Ctrl-C and `fork` in the middle of a call. Each case runs in a process of its own."""

import signal
import subprocess
import sys
import time

import numpy as np
import onnx.parser
import pytest
from small_models import COMMAND, save

PATIENCE = 60

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import tremula

signal.signal(signal.SIGINT, signal.default_int_handler)
ONE = np.ones((1, 1), np.float32)

def is_interrupted(call, *arguments):
    '''Presses Ctrl-C every half second, for as long as the call lasts.'''
    has_ended = threading.Event()
    def press():
        while not has_ended.wait(0.5):
            os.kill(os.getpid(), signal.SIGINT)
    threading.Thread(target=press, daemon=True).start()
    try:
        try:
            call(*arguments)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    except KeyboardInterrupt:
        return True
    finally:
        has_ended.set()

def in_child(work):
    '''Forks, and gives what `work` returns there.'''
    if (child := os.fork()) == 0:
        signal.alarm(30)
        os._exit(work())
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def meanwhile(call):
    '''Repeats `call` on another thread, from its first return on.'''
    has_begun = threading.Event()
    def repeat():
        while True:
            call()
            has_begun.set()
    threading.Thread(target=repeat, daemon=True).start()
    has_begun.wait()
"""


@pytest.fixture(autouse=True)
def _workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(code):
    # A daemon thread may still be in a call, so the interpreter is not shut down.
    command = [sys.executable, "-W", "ignore", "-c", f"{PRELUDE}{code}\nos._exit(0)"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")


def model(nodes, constants=""):
    text = f"""
        <ir_version: 10, opset_import: ["": 21]>
        main (float[N,M] x) => (float[N,M] y) <float[1] w = {{2}} {constants}> {{ {nodes} }}
    """
    return save(onnx.parser.parse_model(text), "model.onnx")


def endless_run():
    """Its loop runs for hours, unless `x` is empty."""
    return model(
        """size = Size(x)  count = Mul(size, many)  scaled = Mul(x, w)
        y = Loop(count, , scaled) <
            body = step (int64 i, bool c, float[N,M] a) => (bool c, float[N,M] b) { b = Sin(a) }
        >""",
        ", int64 many = {4000000}",
    )


def endless_run_in_pieces():
    """The same, and each iteration makes a shape that depends on data."""
    return model(
        """size = Size(x)  count = Mul(size, many)
        y = Loop(count, , x) <
            body = step (int64 i, bool c, float[N,M] a) => (bool c, float[N,M] b) {
                distinct = Unique(a)  top = ReduceMax <keepdims = 0> (distinct)  b = Min(a, top)
            }
        >""",
        ", int64 many = {4000000}",
    )


@pytest.mark.parametrize("make", [endless_run, endless_run_in_pieces])
def test_ctrl_c_stops_a_run_and_the_session_lives_on(make):
    make()
    script("""
session = tremula.Session("model.onnx", threads=2)
assert is_interrupted(session.run, {"x": np.ones((10, 100), np.float32)})
assert session.run({"x": ONE[:0]})["y"].shape == (0, 1)
""")


def chain(link, doublings, shape):
    """Repeats the nodes `link` from `a` to `b`, through functions that each call the next twice."""
    opsets = 'opset_import: ["": 21, "own": 1]'
    functions = [f'<domain: "own", {opsets}> f0 (a) => (b) {{ {link} }}'] + [
        f'<domain: "own", {opsets}> f{n + 1} (a) => (c) {{ b = own.f{n}(a) c = own.f{n}(b) }}'
        for n in range(doublings)
    ]
    main = f"main (float[{shape}] x) => (float[{shape}] y) {{ y = own.f{doublings}(x) }}"
    text = f"<ir_version: 10, {opsets}> {main} {' '.join(functions)}"
    return save(onnx.parser.parse_model(text), "model.onnx")


def long_compilation():
    """It opens quickly, and unrolls into 131,072 iterations."""
    link = """count = Constant <value = int64 {64}> ()
        b = Loop(count, , a) <
            body = step (int64 i, bool c, float[N,M] p) => (bool c, float[N,M] q) { q = Softmax(p) }
        >"""
    return chain(link, 11, "N,M")


def test_ctrl_c_stops_a_compilation_and_caches_nothing():
    long_compilation()
    script("""
session = tremula.Session("model.onnx", cache_dir="cache")
assert is_interrupted(session.run, {"x": np.ones((2, 3), np.float32)})
assert not os.path.exists("cache")
""")


def test_ctrl_c_stops_the_opening_of_a_model_with_fixed_shapes():
    chain("b = Softmax(a)", 17, "2,3")
    script("""
assert is_interrupted(tremula.Session, "model.onnx", 1, "cache")
assert not os.path.exists("cache")
""")


def test_ctrl_c_never_leaves_a_training_step_half_taken():
    model("a = Mul(x, w)  y = Sin(a)")
    script("""
def trainer():
    return tremula.Trainer("model.onnx", tremula.MSE("y", "t"), tremula.Adam(0.1), train="w")

def train(trainer, steps):
    while trainer.steps < steps:
        trainer.step({"x": x, "t": x})

x, stopped, unbroken = np.ones((1000, 1000), np.float32), trainer(), trainer()
assert is_interrupted(train, stopped, 10**9)
train(unbroken, stopped.steps)
assert stopped.weights() == unbroken.weights()
""")


def test_a_handler_of_the_users_may_use_the_object_that_was_busy():
    endless_run()
    script("""
trainer = tremula.Trainer("model.onnx", tremula.MSE("y", "t"), tremula.SGD(0.1), train="w")
seen = []
signal.signal(signal.SIGALRM, lambda *_: seen.append(trainer.steps))
signal.setitimer(signal.ITIMER_REAL, 0.05)
assert is_interrupted(trainer.predict, {"x": np.ones((10, 100), np.float32)})
assert seen == [0]
""")


def test_a_second_ctrl_c_stops_a_popxl_run():
    script("""
import popxl, popxl.ops as ops

ir = popxl.Ir()
with ir.main_graph:
    x = popxl.variable(np.ones(1000, np.float32))
    ops.var_updates.copy_var_update_(x, ops.repeat(ir.create_graph(ops.sin, x), 2**31 - 1, x)[0])
with popxl.Session(ir, "ipu_model") as session:
    assert is_interrupted(session.run)
""")


@pytest.mark.parametrize("make", [endless_run, long_compilation])
def test_ctrl_c_ends_the_command_in_one_long_call(make):
    np.save("x.npy", np.ones((10, 100), np.float32))
    process = subprocess.Popen(
        [*COMMAND, "run", make(), "--input=x.npy", "--no-cache"],
        # A shell starts background jobs with the signal ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        time.sleep(0.5)
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == -signal.SIGINT
    finally:
        process.kill()


@pytest.mark.parametrize(
    "nodes",
    ["y = MatMul(x, w)", "places = NonZero(x)  p = MatMul(x, w)  y = Gather(p, places)"],
    ids=["whole", "in pieces"],
)
def test_a_child_can_use_a_session_that_other_threads_were_compiling_and_running(nodes):
    weight = np.random.default_rng(0).standard_normal((600, 600), np.float32)
    product = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        main (float[N,600] x) => (float[] y) {{ {nodes} }}
    """)
    product.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    save(product, "model.onnx")
    script("""
x = np.eye(40, 600, dtype=np.float32)
sessions = [tremula.Session("model.onnx", threads=2)]
expected = sessions[0].run({"x": x})["y"]

def open_and_run():
    # A first run holds the session's weights locked while it packs them.
    sessions[0] = session = tremula.Session("model.onnx", threads=2)
    session.run({"x": x})

meanwhile(open_and_run)
meanwhile(lambda: sessions[0].run({"x": x}))
for _ in range(15):
    time.sleep(0.002)
    assert in_child(lambda: 7 * np.array_equal(sessions[0].run({"x": x})["y"], expected)) == 7
""")


def test_a_child_is_told_if_a_trainer_was_in_the_middle_of_a_step():
    model("y = Mul(x, w)")
    script("""
trainer = tremula.Trainer("model.onnx", tremula.MSE("y", "t"), tremula.SGD(0.1), train="w")
batch = dict.fromkeys("xt", np.ones((1000, 1000), np.float32))

def step():
    try:
        trainer.step(batch)
        return 1
    except tremula.Error as error:
        return 2 if "when the process forked" in str(error) else 3

assert step() == in_child(step) == 1
meanwhile(step)
while (outcome := in_child(step)) == 1:
    pass
assert outcome == 2
""")
