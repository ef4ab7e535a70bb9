"""The command reads what NumPy and safetensors write, and they read what it writes."""

import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from safetensors.numpy import load_file, save_file
from small_models import command, declare, identity, make_model, refusal, save, sum_and_difference
from training_models import linear, rows, trainer

import tremula

CUBE = np.arange(24).reshape(2, 3, 4)
INTEGERS = [f"{sign}int{bits}" for sign in ["", "u"] for bits in [8, 16, 32, 64]]

ARRAYS = {dtype: CUBE.astype(dtype) for dtype in ["bool", *INTEGERS, "f2", "f4", "f8"]} | {
    "no axes": np.array(2.5),
    "one axis": np.arange(3),
    "empty": np.zeros((0, 3), np.float32),
    "/encoder/layer.0/Add:0": CUBE,
    "../naïve 名前 = 'a\\b'.npy": CUBE,
}
LAYOUTS = {
    "fortran": np.asfortranarray(CUBE),
    "big-endian": CUBE.astype(">f4"),
    "both": np.asfortranarray(CUBE.astype(">i2")),
}


@pytest.fixture(autouse=True)
def _workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def copy_all(arrays, source, target):
    """Runs a model that copies each input `NAME` to an output `NAME'`."""
    nodes = [helper.make_node("Identity", [name], [f"{name}'"]) for name in arrays]
    inputs, outputs = (
        [declare(name + mark, x.dtype.newbyteorder("="), x.shape) for name, x in arrays.items()]
        for mark in ["", "'"]
    )
    model = save(make_model(nodes, inputs, outputs), "copy.onnx")
    command("run", model, "--input", source, "--output", target)


def assert_copied(arrays, outputs):
    assert len(outputs) == len(arrays)
    for name, x in arrays.items():
        native = x.astype(x.dtype.newbyteorder("="))
        np.testing.assert_array_equal(outputs[f"{name}'"], native, strict=True)


@pytest.mark.parametrize("savez", [np.savez, np.savez_compressed])
def test_npz(savez):
    savez("in.npz", **ARRAYS, **LAYOUTS)
    copy_all(ARRAYS | LAYOUTS, "in.npz", "out.NPZ")
    assert_copied(ARRAYS | LAYOUTS, dict(np.load("out.NPZ")))


def test_an_archive_with_the_records_of_one_above_four_gibibytes(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    np.savez_compressed("in.npz", **LAYOUTS)
    assert b"PK\x06\x06" in Path("in.npz").read_bytes()
    copy_all(LAYOUTS, "in.npz", "out.npz")
    assert_copied(LAYOUTS, dict(np.load("out.npz")))


def test_an_archive_that_was_written_to_a_pipe():
    """Its sizes follow each array, since the writer could not go back."""
    script = "import numpy, sys; numpy.savez(sys.stdout.buffer, x=numpy.arange(3))"
    Path("in.npz").write_bytes(subprocess.check_output([sys.executable, "-c", script]))
    copy_all({"x": np.arange(3)}, "in.npz", "out.npz")
    assert_copied({"x": np.arange(3)}, dict(np.load("out.npz")))


@pytest.mark.parametrize("name", ["mes données = 1", "Zo\u0308e\u0301 (2) 名前", "caf\udce9"])
def test_every_path_may_have_spaces_and_accents(name):
    """The last name is in Latin-1, and so is no Unicode."""
    Path(name).mkdir()
    model, data, checkpoint, tuned, outputs, cache = (
        Path(name, name + suffix)
        for suffix in [".onnx", ".npz", ".safetensors", " 2.onnx", " 2.npz", " cache"]
    )
    onnx.save(
        linear(), "plain.onnx", save_as_external_data=True, location="poids é", size_threshold=0
    )
    Path("plain.onnx").rename(model)
    Path("poids é").rename(model.with_name("poids é"))
    np.savez(data, **rows(8))
    files = ["--data", data, "--checkpoint", checkpoint, "--export", tuned, "--cache-dir", cache]
    command("train", model, *files)
    command("run", tuned, "--input", f"x={data}", "--output", outputs, "--cache-dir", cache)
    resumed = trainer(model, tremula.AdamW(1e-3), cache_dir=cache)
    resumed.load_checkpoint(checkpoint)
    expected = resumed.predict({"x": rows(8)["x"]})["logits"]
    np.testing.assert_allclose(np.load(outputs)["logits"], expected, rtol=1e-6, atol=1e-6)


def test_safetensors():
    arrays = ARRAYS | {"bfloat16": CUBE.astype(ml_dtypes.bfloat16)}
    save_file(arrays, "in.safetensors", metadata={"format": "np"})
    copy_all(arrays, "in.safetensors", "out.safetensors")
    assert_copied(arrays, load_file("out.safetensors"))


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy(version):
    with open("in.bin", "wb") as file:
        np.lib.format.write_array(file, LAYOUTS["both"], version)
    copy_all({"x": LAYOUTS["both"]}, "in.bin", "out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), CUBE.astype(np.int16), strict=True)


@pytest.mark.parametrize("name", ["in.npy", "in.npz", "in.safetensors"])
def test_a_truncated_file_is_refused(name):
    np.save("in.npy", CUBE)
    np.savez("in.npz", x=CUBE)
    save_file({"x": CUBE}, "in.safetensors")
    whole, model = Path(name).read_bytes(), save(identity("int64"), "same.onnx")
    for size in [0, 20, len(whole) - 30]:
        Path(name).write_bytes(whole[:size])
        assert name in refusal("run", model, "--input", name)


def test_the_checksum_of_an_archive_is_verified():
    np.savez("in.npz", x=CUBE)
    damaged = Path("in.npz").read_bytes().replace(CUBE.tobytes(), (CUBE + 1).tobytes())
    Path("in.npz").write_bytes(damaged)
    assert "damaged" in refusal("run", save(identity("int64"), "same.onnx"), "--input", "in.npz")


@pytest.mark.parametrize("dtype", [object, str, complex, [("a", "i4")]])
def test_an_array_of_other_things_is_refused(dtype):
    np.save("in.npy", np.zeros(2, dtype))
    model = save(identity("int64"), "same.onnx")
    assert "not supported" in refusal("run", model, "--input", "in.npy")


def test_outputs_that_cannot_be_written_are_refused_and_replace_nothing():
    pair = save(sum_and_difference(), "pair.onnx")
    assert "one tensor, not 2" in refusal("run", pair, "--output", "out.npy")
    assert ".safetensors" in refusal("run", pair, "--output", "out.txt")

    save_file({"x": CUBE.astype(ml_dtypes.bfloat16)}, "in.safetensors")
    Path("out.npz").write_text("older")
    arguments = ["run", save(identity("bfloat16"), "same.onnx"), "-i", "in.safetensors", "-o"]
    assert "bfloat16" in refusal(*arguments, "out.npz")
    assert "cannot write" in refusal(*arguments, "absent/out.safetensors")
    assert Path("out.npz").read_text() == "older"
