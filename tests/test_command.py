"""The subcommands of `tremula`, other than `cache`."""

import os
import re
import signal
import subprocess
import sysconfig
import time
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from small_models import (
    COMMAND,
    assert_matches_onnxruntime,
    batch,
    command,
    identity,
    perceptron,
    refusal,
    reshape,
    save,
    sum_and_difference,
)

import tremula


@pytest.fixture(autouse=True)
def _workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(perceptron(), "model.onnx")
    save(sum_and_difference(), "pair.onnx")
    np.save("données.npy", batch(4)["x"])


def test_the_console_script_is_installed():
    script = Path(sysconfig.get_path("scripts")) / "tremula"
    printed = subprocess.check_output([script, "--version"], text=True)
    assert printed == f"tremula {tremula.__version__}\n"


def test_help_and_misuse():
    assert "Usage: tremula run" in command("run", "--help").stdout
    assert "--frobnicate" in refusal("run", "model.onnx", "--frobnicate", status=2)


@pytest.mark.parametrize("argument", ["données.npy", "x=données.npy"])
def test_run_writes_the_outputs(argument):
    finished = command("run", "model.onnx", "--input", argument, "--output", "out.npz")
    assert finished.stdout == finished.stderr == ""
    assert_matches_onnxruntime(perceptron(), batch(4), dict(np.load("out.npz")))


def test_run_gathers_inputs_from_several_files():
    np.save("k=1.npy", np.float32([[5, 5, 5]]))
    np.savez("rest.npz", b=np.float32([[1, 2, 3]]))
    printed = command("run", "pair.onnx", "-i", "a=k=1.npy", "-i", "rest.npz").stdout
    assert re.search(r"sum +float32\[1,3\] +\[6.0000, 7.0000, 8.0000\]", printed)
    assert "--input a=k=1.npy" in refusal("run", "pair.onnx", "-i", "k=1.npy")
    assert "twice" in refusal("run", "pair.onnx", "-i", "b=k=1.npy", "-i", "rest.npz")
    assert "absent.npy" in refusal("run", "pair.onnx", "-i", "a=absent.npy")


def test_run_summarises_a_large_output():
    np.save("x.npy", np.float32([np.nan, *range(9)]))
    printed = command("run", save(identity("float32"), "same.onnx"), "-i", "x.npy").stdout
    assert "min 0.0000, mean 4.0000, max 8.0000, 1 NaN" in printed


def test_compile_fills_the_cache_for_a_shape_however_it_is_given():
    assert command("compile", "model.onnx", "--dim", "batch=4").stdout.startswith("compiled in")
    shapes = ["4x160", "4,160", "(4, 160)", "[4,160]\r", "4 \N{MULTIPLICATION SIGN} 160"]
    for option in [*(f"--shape=x={shape}" for shape in shapes), "--input=données.npy"]:
        assert command("compile", "model.onnx", option).stdout.startswith("loaded from the cache")
    command("run", "model.onnx", "--input", "données.npy")
    assert "1 plan and 2 weights" in command("cache", "list").stdout


def test_one_shape_settles_the_symbolic_sizes_of_other_inputs():
    assert "b: float32[7,3]" in command("compile", "pair.onnx", "--shape", "a=7x3").stdout


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ([], "--dim batch=SIZE"),
        (["--dim=bach=1"], '"bach"'),
        (["--shape=z=1"], '"z"'),
        (["--shape=x=1x2"], "float32[batch,160]"),
        (["--dim=batch=1", "--shape=x=2x160"], "as 1 and as 2"),
        ([f"--dim=batch={2**62}"], "too large"),
    ],
)
def test_compile_says_what_is_wrong_with_the_shapes(options, phrase):
    assert phrase in refusal("compile", "model.onnx", *options)


def test_compile_needs_the_elements_that_decide_a_shape():
    model = save(reshape(), "reshape.onnx")
    assert "shape" in refusal("compile", model)
    np.save("shape.npy", np.array([3, 4]))
    command("compile", model, "--input", "shape=shape.npy")


def test_bench_reports_times_and_steps():
    printed = command("bench", "model.onnx", "--dim=batch=8", "--runs=3", "--threads=1", "--steps")
    for pattern in ["3 on 1 thread", r"best +[\d.]+ ms", r"\d+% of the peak", r"total +\d"]:
        assert re.search(pattern, printed.stdout)


def test_a_model_whose_shapes_depend_on_data_is_run_and_timed_but_not_compiled():
    text = """
        <ir_version: 10, opset_import: ["": 21]>
        found (float[99] x) => (int64[1,N] y) { r = Round(x)  at = NonZero(r)  y = Neg(at) }
    """
    save(onnx.parser.parse_model(text), "found.onnx")
    np.save("x.npy", np.eye(99, dtype="float32")[7])
    assert "[-7]" in command("run", "found.onnx", "--input=x.npy").stdout
    printed = command("bench", "found.onnx", "--runs=2", "--steps").stdout
    assert "Round" in printed
    assert "Neg" in printed
    assert "no one plan" in refusal("compile", "found.onnx")


def test_the_peak_is_one_line():
    assert re.fullmatch(r"peak: [\d.]+ GFLOP/s\n", command("bench", "--peak", "--threads=1").stdout)


def test_the_debug_variable_times_each_step():
    finished = command("run", "model.onnx", "-i", "données.npy", TREMULA_DEBUG="time")
    assert re.search(r"step +ms +GFLOP/s", finished.stderr)


def test_inspect_describes_the_model():
    printed = command("inspect", "model.onnx").stdout
    for pattern in ["ai.onnx 21", r"parameters +51360", r"input +x +float32\[batch,", r"Gemm +1"]:
        assert re.search(pattern, printed)


def test_inspect_prints_the_graph_or_the_plan():
    assert "float32[9,160]" in command("inspect", "model.onnx", "--graph", "--dim=batch=9").stdout
    plan = command("inspect", "model.onnx", "--plan", "--dim=batch=9").stdout
    for pattern in [r"step +kernel", r"arena +\d", r"weights +2\d\d.\d KiB"]:
        assert re.search(pattern, plan)
    assert "--plan" in refusal("inspect", "model.onnx", "--dim=batch=9")


def test_names_cannot_control_the_terminal():
    model = save(identity("float32", [4, "\x1b[2J"], ("in\x07", "out\x9b\r\nfake")), "odd.onnx")
    printed = command("inspect", model).stdout + refusal("compile", model)
    printed += command("run", model, "-i", "données.npy").stdout
    printed += command("inspect", model, "--graph", "--plan", "-i", "données.npy").stdout
    assert all(line.isprintable() and not line.startswith("fake") for line in printed.split("\n"))


def test_a_closed_pipe_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [*COMMAND, "inspect", "model.onnx"]
    finished = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (finished.returncode, finished.stderr) == (0, b"")


def test_ctrl_c_ends_the_command():
    process = subprocess.Popen(
        [*COMMAND, "bench", "model.onnx", "--dim=batch=64", f"--runs={10**8}", "--cache-dir=made"],
        # A shell starts background jobs with the signal ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        while not Path("made").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=10) == -signal.SIGINT
    finally:
        process.kill()
