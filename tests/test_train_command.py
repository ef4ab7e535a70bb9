"""`tremula train`."""

import contextlib
import json
import os
import pty
import random
import re
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from small_models import COMMAND, command, declare, make_model, refusal, save
from training_models import convolutional, images, in_onnxruntime, linear, node, normal, rows

TRAIN = ["train", "model.onnx", "--data", "data.npz", "--batch-size", "8", "--threads", "1"]
STATE = Path("state.safetensors")
SAVING = [*TRAIN, "--checkpoint", str(STATE), "--resume"]


@pytest.fixture(autouse=True)
def _workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(convolutional(), "model.onnx")
    np.savez("data.npz", **images(60))


@contextlib.contextmanager
def running(*arguments, **streams):
    streams = {"stdout": subprocess.PIPE} | streams
    with subprocess.Popen([*COMMAND, *arguments], text=True, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process):
    deadline = time.monotonic() + 60
    while not condition() and process.poll() is None:
        assert time.monotonic() < deadline


def saved():
    return STATE.read_bytes() if STATE.exists() else b""


def unfinished_files():
    return set(Path().glob(".tremula-*"))


def test_it_trains_validates_and_exports():
    np.savez("data.npz", **images(300))
    held_out = images(101, seed=1)
    for name, array in held_out.items():
        np.save(f"held_{name}.npy", array)
    validation = ["--validation", "x=held_x.npy", "--validation", "labels=held_labels.npy"]
    options = ["--epochs", 6, "--lr", 0.02, "--schedule", "cosine", "--export", "tuned.onnx"]
    lines = command(*TRAIN, *validation, *options).stdout.splitlines()
    assert lines[0] == "training 5 weights on 300 rows, from step 0 to 228"
    last = re.fullmatch(r"epoch 6/6: loss \S+, validation loss \S+, accuracy (\S+)%", lines[-2])
    guesses = in_onnxruntime("tuned.onnx", {"x": held_out["x"]}).argmax(axis=1)
    assert float(last[1]) == pytest.approx(100 * (guesses == held_out["labels"]).mean(), abs=0.01)
    assert float(last[1]) > 80


def test_it_trains_a_head_on_a_split():
    head = ["--head", "features", "--head-classes", 3, "--head-pool", "mean", "--freeze", "conv.*"]
    printed = command(*TRAIN, *head, "--validation-split", 0.2, "--drop-last").stdout
    assert "training 4 weights on 48 rows" in printed
    assert "accuracy" in printed


def test_choices_may_be_spelled_as_elsewhere():
    names = ["--loss", "--optimizer", "--schedule", "--precision", "--loss-scale", "--set"]

    def trained(*values):
        STATE.unlink(missing_ok=True)
        command(*SAVING, *(f"{name}={value}" for name, value in zip(names, values, strict=True)))
        return saved()

    usual = trained("cross-entropy", "adamw", "cosine", "mixed_float16", "auto", "beta2=0.9")
    assert (
        trained("Cross_Entropy", "AdamW", "COSINE", "Mixed-Float16", "Auto\r", "beta2 = .9")
        == usual
    )


def test_a_killed_run_ends_as_an_unbroken_one():
    run = [*SAVING, "--epochs", "40", "--schedule", "cosine", "--export", "tuned.onnx"]
    command(*run)
    unbroken = saved(), Path("tuned.onnx").read_bytes()
    STATE.unlink()
    moments, kills, kills_in_a_save = random.Random(0), 0, 0
    # With a save after each step, most moments are inside one.
    while (kills < 5 or not kills_in_a_save) and kills < 40:
        before, litter = saved(), unfinished_files()
        with running(*run, "--checkpoint-every", "1") as process:
            wait_until(lambda before=before: saved() != before, process)
            time.sleep(moments.uniform(0, 0.003))
            if kills % 2:
                wait_until(lambda litter=litter: unfinished_files() - litter, process)
        kills += process.returncode == -signal.SIGKILL
        kills_in_a_save += bool(unfinished_files() - litter)
        if saved() == unbroken[0]:
            STATE.unlink()
    assert kills_in_a_save
    command(*run)
    assert (saved(), Path("tuned.onnx").read_bytes()) == unbroken
    assert all(path.stat().st_size == 0 for path in unfinished_files())


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_with_a_checkpoint(stop):
    with running(*SAVING, "--epochs", "1000000") as process:
        wait_until(STATE.exists, process)
        process.send_signal(stop)
        step = int(re.search(r"stopped at step (\d+)", process.stdout.read())[1])
        assert process.wait() == 130
    run = [*SAVING, "--epochs", step // 8 + 1]
    resumed = command(*run).stdout.splitlines()
    assert f"from step {step} to" in resumed[0]
    state = saved()
    STATE.unlink()
    assert (command(*run).stdout.splitlines()[-1], saved()) == (resumed[-1], state)


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with running(*TRAIN, "--epochs", "1000000", stdout=subprocess.DEVNULL, stderr=terminal):
        os.close(terminal)
        shown = b""
        while not re.search(rb"\d+/8000000, loss \S+, \S+ steps/s, .* left", shown):
            shown += os.read(screen, 4096)
    os.close(screen)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--seed", 1], "other --seed"),
        (["--lr", 0.5], "another optimizer or schedule"),
        (["--no-dropout"], "other --no-dropout"),
        (["--half-partials"], "other --half-partials\n"),
        (["--validation-split", 0.5], "other data"),
        (["--freeze", "fc.bias"], "does not fit"),
    ],
)
def test_it_resumes_only_the_same_run(change, message):
    command(*SAVING)
    before = saved()
    assert message in refusal(*SAVING, "--epochs", 2, *change)
    assert saved() == before


def test_a_checkpoint_is_neither_overwritten_nor_trusted_blindly():
    command(*SAVING)
    assert "--resume" in refusal(*SAVING[:-1])
    STATE.write_bytes(saved()[:-1] + b"\x55")
    assert "damaged" in refusal(*SAVING)


def test_a_full_disk_leaves_the_last_checkpoint_whole():
    command(*SAVING)
    before = saved()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)

    with running(*SAVING, "--epochs", "2", preexec_fn=limit, stderr=subprocess.PIPE) as process:
        assert "error: cannot write state.safetensors" in process.communicate()[1]
    assert (process.returncode, saved(), unfinished_files()) == (1, before, set())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.zeros(59, int)}, "the same number of rows"),
        ({"labels": np.full(60, 3)}, "out of range"),
        ({"x": np.full((60, 2, 5, 5), np.inf, np.float32)}, '"x" in data.npz holds inf'),
    ],
)
def test_bad_data_is_reported(change, message):
    np.savez("data.npz", **images(60) | change)
    assert message in command(*SAVING, status=1).stderr
    assert not STATE.exists()


def test_mistakes_are_reported_before_training():
    assert 'no tensor called "y"' in refusal(*SAVING, "--target", "y")
    assert "cannot write" in refusal(*TRAIN, "--export", "absent/tuned.onnx")
    assert 'no setting "momentum"' in refusal(*SAVING, "--momentum", 0.9)


def test_a_checkpoint_names_each_setting_that_is_not_at_its_default():
    head = ["--head", "features", "--head-classes", 3, "--head-pool", "mean"]
    numerics = ["--precision", "mixed_bfloat16", "--stochastic-rounding", "--seed", 0]
    command(*SAVING, *head, *numerics, "--ignore-index", -100)
    header = json.loads(saved()[8 : 8 + int.from_bytes(saved()[:8], "little")])
    kept = {key: x for key, x in header["__metadata__"].items() if key.startswith("command/")}
    assert re.fullmatch("[0-9a-f]{32}", kept.pop("command/data"))
    assert kept == {
        "command/batch_size": "8",
        "command/epoch_loss": "0",
        "command/head": "features",
        "command/head_classes": "3",
        "command/head_pool": "mean",
        "command/ignore_index": "-100",
        "command/output": "logits",
        "command/precision": "mixed_bfloat16",
        "command/stochastic_rounding": "true",
    }
    assert "other --ignore-index" in refusal(*SAVING, *head, *numerics)


@pytest.mark.parametrize(
    "arguments",
    [
        [*TRAIN, "--checkpoint", "new", "--export", "./new"],
        [*TRAIN, "--checkpoint", "new", "--export", "dangling"],
        [*TRAIN, "--checkpoint", "new.data", "--export", "new"],
        [*TRAIN, "--export", "data.npz"],
        [*TRAIN, "--export", "link.npz"],
        [*TRAIN, "--export", "model.onnx"],
        [*TRAIN, "--export", "weights"],
        [*TRAIN, "--validation", "x=x.npy", "--export", "x.npy"],
        ["run", "model.onnx", "--input", "x=x.npy", "--output", "./x.npy"],
    ],
)
def test_no_file_is_written_that_has_another_role(arguments):
    external = {"save_as_external_data": True, "size_threshold": 0, "location": "weights.data"}
    onnx.save(linear(), "model.onnx", **external)
    np.save("x.npy", rows(2)["x"])
    Path("link.npz").symlink_to("data.npz")
    Path("dangling").symlink_to("new")
    assert "are the same file" in refusal(*arguments)


@pytest.mark.parametrize(
    "arguments", [[*TRAIN, "--export"], ["run", "model.onnx", "--input", "x.npy", "--output"]]
)
def test_a_replaced_file_keeps_its_mode_and_its_links(arguments):
    save(linear(), "model.onnx")
    np.savez("data.npz", **rows(8))
    np.save("x.npy", rows(2)["x"])
    link, file = Path("links/out.npz"), Path("private.npz")
    file.touch(0o600)
    link.parent.mkdir()
    link.symlink_to("../private.npz")
    command(*arguments, link)
    assert link.is_symlink()
    assert file.stat().st_size > 0
    assert file.stat().st_mode & 0o777 == 0o600


def test_a_special_file_is_not_replaced():
    os.mkfifo("pipe")
    assert "special file" in refusal(*TRAIN, "--export", "pipe")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("labels", 3, 'row 77 of "labels" holds 3, out of range'),
        ("ids", 9, 'row 77 of "ids" in bad.npz holds 9: index 9 is out of range'),
        ("x", np.nan, 'row 77 of "x" in bad.npz holds NaN'),
    ],
)
@pytest.mark.parametrize(
    "sources",
    [
        ["--data", "bad.npz"],
        ["--data", "bad.npz", "--validation-split", 0.5],
        ["--data", "data.npz", "--validation", "bad.npz"],
    ],
)
def test_a_bad_row_is_named_before_the_first_step(sources, name, value, message):
    nodes = [node("Gather", ["table", "ids"], ["found"]), node("Add", ["found", "x"], ["logits"])]
    inputs = [declare("ids", "int64", ["n"]), declare("x", "float32", ["n", 3])]
    logits = declare("logits", "float32", ["n", 3])
    save(make_model(nodes, inputs, [logits], normal(0, table=(9, 3))), "model.onnx")
    data = {"ids": np.arange(99) % 9, "labels": np.arange(99) % 3} | normal(0, x=(99, 3))
    np.savez("data.npz", **data)
    data[name][77] = value
    np.savez("bad.npz", **data)
    said = refusal("train", "model.onnx", *sources, "--export", "tuned.onnx")
    assert message in said
    assert "bad.npz" in said


def test_batches_that_do_not_fit_are_reported_before_the_first_step():
    np.savez("narrow.npz", x=np.zeros((8, 2, 5, 4), np.float32), labels=np.zeros(8, int))
    assert "a batch of 8 from narrow.npz" in refusal(*SAVING, "--validation", "narrow.npz")
    save(linear(rows=8), "model.onnx")
    np.savez("data.npz", **rows(60))
    assert "--drop-last" in refusal(*SAVING)


def test_it_lists_what_it_would_train():
    listing = command("train", "model.onnx", "--list-weights", "--freeze", "conv.*").stdout
    fates = dict(line.split(maxsplit=1) for line in listing.splitlines())
    assert fates["fc.weight"] == "trained"
    assert fates["conv.weight"] == "not trained: it is frozen"


def test_a_head_can_read_the_old_logits():
    head = ["--head", "logits", "--head-classes", 3]
    assert "--head-output" in refusal(*SAVING, *head)
    assert "training 7 weights" in command(*SAVING, *head, "--head-output", "scores").stdout
