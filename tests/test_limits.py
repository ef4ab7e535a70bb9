"""Small files that ask for too much are refused at once, and before the memory is used."""

import io
import os
import struct
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from onnx import helper
from small_models import COMMAND, command, declare, identity, make_model, refusal, save

import tremula

MILLION = 2**20
MEBIBYTE_IN_KIBIBYTES = 1024

# Each has a tensor of four tebibytes, and says what that is.
GREEDY = {
    "constant of shape": ("y = ConstantOfShape(shape)", "outputs"),
    "expand": ("y = Expand(x, shape)", "outputs"),
    "tile": ("y = Tile(x, shape)", "outputs"),
    "temporary": ("a = Expand(x, shape) b = CumSum(a, one) y = ReduceMax(b)", "temporary"),
    "weight": ("w = Pad(c, pads) i = Cast <to = 7> (x) y = GatherElements(w, i)", "weights"),
}


@pytest.fixture(autouse=True)
def _workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("TREMULA_MEMORY_LIMIT", raising=False)
    np.save("x.npy", np.ones((1, 1), np.float32))


def parsed(nodes, size=MILLION):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        greedy (float[1,1] x) => (float[?,?] y)
        <int64[2] shape = {{{size}, {size}}}, int64[4] pads = {{0, 0, {size}, {size}}},
         int64 one = {{1}}, float[1,1] c = {{1}}>
        {{ {nodes} }}
    """)


def frugal_refusal(*arguments, **environment):
    """What a command says that fails without having used much memory."""
    # A child starts with the peak of the process that forked it, so a small one stands between.
    script = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:]); "
    script += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    measured = [COMMAND[0], "-c", script, *COMMAND, *map(str, arguments)]
    done = subprocess.run(measured, capture_output=True, text=True, env=os.environ | environment)
    assert done.stderr.startswith("error: ")
    assert int(done.stdout) < 150 * MEBIBYTE_IN_KIBIBYTES
    return done.stderr


@pytest.mark.parametrize("name", GREEDY)
def test_a_tiny_model_cannot_ask_for_terabytes(name):
    nodes, what = GREEDY[name]
    message = frugal_refusal("run", save(parsed(nodes), "model.onnx"), "-i", "x.npy")
    assert "out of memory" in message
    with pytest.raises(tremula.Error, match=rf"(?s){what}.* TiB.*TREMULA_MEMORY_LIMIT"):
        tremula.Session("model.onnx").run({"x": [[1]]})


def test_a_window_without_a_kernel_is_not_spelled_out_over_millions_of_taps():
    x = declare("x", "float64", [1, 1, 16, MILLION])
    model = make_model(
        [helper.make_node("Conv", ["x", "x"], ["y"])], [x], [declare("y", "float64", None)]
    )
    assert "262144 taps" in frugal_refusal("compile", save(model, "model.onnx"), "--no-cache")


def test_a_shape_beyond_any_machine_is_refused():
    with pytest.raises(tremula.Error, match="too large"):
        tremula.Session(parsed("y = Expand(x, shape)", size=2**40))


def test_the_limit_can_be_set_and_counts_all_tensors_together():
    model = save(parsed("y = Expand(x, shape)", size=1024), "model.onnx")
    arguments = ["run", model, "-i", "x.npy", "-o", "y.npy"]
    command(*arguments, TREMULA_MEMORY_LIMIT=" 4.5 mib\r\n")
    assert "the limit is 3.0 MiB" in refusal(*arguments, TREMULA_MEMORY_LIMIT="3M")
    assert "TREMULA_MEMORY_LIMIT: " in refusal(*arguments, TREMULA_MEMORY_LIMIT="plenty")
    copy = ["run", save(identity("float32"), "copy.onnx"), "-i", "y.npy"]
    assert "with 4.0 MiB in use" in refusal(*copy, TREMULA_MEMORY_LIMIT="7M")


def npy_header(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


def test_an_archive_cannot_unpack_to_more_than_the_limit():
    with zipfile.ZipFile("bomb.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("x.npy", npy_header((50 * MILLION,)) + bytes(200 * MILLION))
    arguments = ["run", save(identity("float32"), "copy.onnx"), "-i", "bomb.npz"]
    message = frugal_refusal(*arguments, TREMULA_MEMORY_LIMIT="100M")
    assert "array would take 200.0 MiB" in message


def lying_archive():
    """Its directory agrees with its array's header that there is a gibibyte."""
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header := npy_header((256 * MILLION,)))
        archive.getinfo("x.npy").file_size = len(header) + 2**30
    return file.getvalue()


def lying_safetensors():
    header = b'{"x":{"dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776]}}'
    return struct.pack("<Q", len(header)) + header


@pytest.mark.parametrize(
    ("contents", "phrase"),
    [
        (npy_header((MILLION, MILLION)), "truncated"),
        (npy_header((2**62, 2**62)), "too large"),
        (npy_header((1,) * 65) + bytes(4), "65 axes"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "header is too long"),
        (lying_archive(), "truncated"),
        (lying_safetensors(), "not a whole"),
        (struct.pack("<Q", 2**32 - 1) + b"{}", "not a whole"),
    ],
    ids=["npy", "overflow", "rank", "npy header", "npz", "safetensors", "safetensors header"],
)
def test_a_header_that_lies_is_not_believed(contents, phrase):
    Path("data").write_bytes(contents)
    assert phrase in frugal_refusal("run", save(identity("float32"), "copy.onnx"), "-i", "data")


def test_too_many_nodes_are_refused_before_they_are_decoded():
    empty_nodes = b"\x0a\x00" * (2**21 + 1)
    # Field 7 of a model is its graph, and the length is a variable-length integer.
    Path("model.onnx").write_bytes(b"\x3a\x82\x80\x80\x02" + empty_nodes)
    assert "2097153 nodes" in frugal_refusal("inspect", "model.onnx")


def test_a_model_has_up_to_32_axes():
    session = tremula.Session(identity("float32"))
    assert session.run({"x": np.ones([1] * 32, np.float32)})["y"].ndim == 32
    with pytest.raises(tremula.Error, match="33 axes"):
        session.run({"x": np.ones([1] * 33, np.float32)})


def test_subgraphs_nest_up_to_31_deep():
    def nested(depth):
        graph = helper.make_graph([], "leaf", [], [declare("c", "bool", [])])
        model = make_model([], [declare("c", "bool", [])], [])
        # Filled in place, since protobuf's own copying refuses such depths.
        inner = model.graph
        for level in range(depth):
            inner.output.add(name=f"y{level}")
            node = inner.node.add(op_type="If", input=["c"], output=[f"y{level}"])
            node.attribute.append(helper.make_attribute("else_branch", graph))
            inner = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        inner.output.add(name="c")
        return model

    assert tremula.Session(nested(31)).run({"c": True})["y0"]
    with pytest.raises(tremula.Error, match="nest more than 31 deep"):
        tremula.Session(nested(32))
