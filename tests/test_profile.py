"""Profiles of sessions and trainers, their three outputs, and `tremula profile`."""

import json
import re
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import jobs
import numpy as np
import pytest
from onnx import TensorProto, helper
from small_models import (
    COMMAND,
    WIDTH,
    batch,
    command,
    declare,
    identity,
    make_model,
    refusal,
    save,
)
from training_models import convolutional, images, residual, rows, scaled, snapshot, trainer

import tremula
from tests.profiles import MARKUP, UNPRINTABLE, chain, chain_batch, figures_in, slices_in

LAYERS = ["net/first/MatMul", "net/second/MatMul"]


@pytest.fixture(autouse=True)
def _workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def session(names=LAYERS, width=WIDTH, count=32):
    return tremula.Session(chain(names, width, count), threads=2)


def figures_of(profile):
    profile.write_html("page.html")
    return figures_in("page.html")


def test_layers_have_their_work_and_their_part_of_the_time():
    profile = session().profile(batch(32), runs=3)
    assert list(profile.layers) == ["net/first", "net/second"]
    for layer in profile.layers.values():
        assert layer["flops"] == 2 * 32 * WIDTH * WIDTH
        assert layer["bytes"] == 4 * (2 * 32 * WIDTH + WIDTH * WIDTH)
        assert layer["seconds"] > 0
    assert sum(layer["seconds"] for layer in profile.layers.values()) <= profile.seconds
    assert re.search(r"Time, measured.*runs: 3.*Memory, planned.*IPU estimate", str(profile), re.S)


def test_the_peak_is_the_weights_the_inputs_the_outputs_and_what_is_live():
    profile = session().profile(batch(32), runs=1)
    activation, memory = 4 * 32 * WIDTH, figures_of(profile)["memory"]
    parts = dict(memory["parts"])
    assert (parts["inputs and outputs"], parts["temporaries"]) == (2 * activation, activation)
    # Packing pads a weight to whole panels.
    assert 1 <= parts["constants"] / (2 * 4 * WIDTH * WIDTH) < 1.25
    assert profile.peak_bytes == sum(parts.values())
    assert [(x["name"], x["bytes"]) for x in memory["temporaries"]] == [
        ('MatMul "net/first/MatMul"', activation)
    ]


def test_a_gradient_is_charged_to_its_layer():
    layers = trainer(chain(LAYERS)).profile(chain_batch(), runs=1).layers
    # The first layer's input needs no gradient.
    product = 2 * 4 * 8 * 8
    assert (layers["net/first"]["flops"], layers["net/second"]["flops"]) == (
        2 * product,
        3 * product,
    )
    assert layers["the optimizer"]["seconds"] > 0


def test_a_gradient_that_tensorflow_nests_under_its_op_is_charged_to_the_layer():
    names = ["net/dense/MatMul", "gradient_tape/net/dense/MatMul/MatMul_1", "net/dense/inner/Mul"]
    layers = session(names).profile(batch(32), runs=1).layers
    assert list(layers) == ["net/dense", "net/dense/inner"]


@pytest.mark.parametrize("options", [{}, {"replicas": 2, "shard_optimizer": True}])
def test_profiling_leaves_a_trainer_as_it_was(options):
    profiled, plain = (scaled(convolutional(), **options) for _ in range(2))
    for step in range(2):
        profiled.profile(images(4), runs=2)
        assert profiled.step(images(4, step)) == plain.step(images(4, step))
    assert snapshot(profiled) == snapshot(plain)


def test_the_steps_of_a_profile_cannot_diverge():
    loss = tremula.MSE("logits")
    steep = tremula.Trainer(chain(LAYERS), loss, tremula.SGD(3.0))
    data = {"x": np.ones((4, 8), np.float32), "labels": np.zeros((4, 8), np.float32)}
    assert steep.profile(data, runs=20).seconds > 0
    with pytest.raises(tremula.Error, match="the loss is"):
        [steep.step(data) for _ in range(20)]


def test_profiling_takes_none_of_a_sessions_random_numbers():
    x, y = (declare(name, "float32", [4]) for name in "xy")
    model = make_model([helper.make_node("RandomNormalLike", ["x"], ["y"])], [x], [y])
    profiled, plain, data = tremula.Session(model), tremula.Session(model), {"x": [0, 0, 0, 0]}
    for _ in range(2):
        summary = str(profiled.profile(data, runs=2, host_memory=1))
        np.testing.assert_array_equal(profiled.run(data)["y"], plain.run(data)["y"])
    assert re.search("no remedy could be tried: .*; at RandomNormalLike", summary)
    assert re.search("No IPU estimate: .*random ops", summary)
    with pytest.raises(tremula.Error, match="ask for at least one"):
        profiled.profile(data, runs=0)


def test_with_no_runs_a_profile_has_the_same_memory_and_estimate():
    for subject, data in [(session(), batch(32)), (trainer(chain(LAYERS)), chain_batch())]:
        planned, run = (subject.profile(data, runs=runs, host_memory=1) for runs in [0, 1])
        assert planned.ipu_cycles == run.ipu_cycles
        assert planned.peak_bytes == pytest.approx(run.peak_bytes, abs=64)
        assert (planned.seconds, figures_of(planned)["time"]) == (0, None)
        assert "OVER the budget" in str(planned)
        assert "measured" not in str(planned)


def test_recomputation_lowers_the_live_peak_and_shows_as_a_pass():
    plain, recomputed = (
        figures_of(scaled(residual(8), **options).profile(rows(256), runs=1))
        for options in [{}, {"recompute": ["h.*"]}]
    )
    assert max(recomputed["memory"]["live"]) < 0.7 * max(plain["memory"]["live"])
    for figures in [plain, recomputed]:
        memory, passes = figures["memory"], {step["pass"] for step in figures["steps"]}
        assert 0.7 < max(memory["live"]) / dict(memory["parts"])["temporaries"] <= 1
        assert ("recomputed" in passes) == (figures is recomputed)


def test_the_trace_has_each_micro_batch_of_each_stage_and_no_overlap_on_a_track():
    profile = scaled(pipeline_stages=2, accumulation=4).profile(rows(16), runs=2)
    profile.write_trace("trace.json")
    tracks, batches = defaultdict(list), defaultdict(list)
    for event in slices_in("trace.json"):
        tracks[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
        if "micro-batch" in event["args"]:
            batches[event["name"]].append(event["args"]["micro-batch"])
    assert len(batches) >= 3
    assert all(found == [0, 1, 2, 3] for found in batches.values())
    for spans in tracks.values():
        assert all(end <= start + 1e-3 for (_, end), (start, _) in pairwise(sorted(spans)))
    assert len({event["tid"] for event in slices_in("trace.json", "estimated")}) == 2


def test_the_chip_and_the_size_of_a_model_decide_the_estimate():
    small = session()
    mk1, mk2 = (small.profile(batch(32), runs=1, ipu=chip) for chip in ["mk1", "mk2"])
    assert (mk1.fits_ipu, mk2.fits_ipu) == (True, True)
    assert 0 < mk2.ipu_cycles != mk1.ipu_cycles
    assert "uncalibrated" in str(mk2)
    assert figures_of(mk1)["ipu"]["Ok"]["machine"]["tiles"] == 1216


def test_a_product_of_bytes_is_estimated_as_one_of_float16():
    def compute_cycles(op, left, right, result):
        x, y = declare("x", left, [64, 256]), declare("y", result, [64, 256])
        weights = {"w": np.ones((256, 256), right)}
        model = make_model([helper.make_node(op, ["x", "w"], ["y"])], [x], [y], weights)
        profile = tremula.Session(model).profile({"x": np.ones((64, 256), left)}, runs=0)
        return figures_of(profile)["ipu"]["Ok"]["cycles"]["compute"]

    halves = compute_cycles("MatMul", *["float16"] * 3)
    assert compute_cycles("MatMulInteger", "uint8", "int8", "int32") == pytest.approx(halves, 0.1)


def test_neither_transfers_nor_the_c600_count_as_calibrated():
    def calibrated(chip):
        profile = session().profile(batch(32), runs=0, ipu=chip)
        cycles = figures_of(profile)["ipu"]["Ok"]["cycles"]
        share = re.search(r"(\d+)% of the cycles", " ".join(str(profile).split()))[1]
        return int(share), 100 * (1 - cycles["host"] / sum(cycles.values()))

    share, on_chip = calibrated("mk2")
    assert 0 < share <= on_chip + 0.5 < 100
    assert calibrated("c600")[0] == 0


def test_a_host_budget_is_met_or_names_the_largest_tensors():
    trained = scaled(residual(8))
    assert "within the budget of 1" in str(trained.profile(rows(256), runs=1, host_memory="1G"))
    over = str(trained.profile(rows(256), runs=1, host_memory=1000))
    assert re.search(r"held all along:\n.*(up|down)\.\d.*OVER the budget", over, re.S)


def test_names_stay_text_in_every_output():
    model, data = chain(MARKUP), chain_batch()
    for profile in [
        tremula.Session(model).profile({"x": data["x"]}, runs=1),
        trainer(model).profile(data, runs=1, host_memory=1),
    ]:
        profile.write_html("page.html")
        profile.write_trace("trace.json")
        page, trace = Path("page.html").read_text(), Path("trace.json").read_text()
        assert (page.count("<script"), page.count("</script"), page.count("<img")) == (2, 2, 0)
        assert not any(map(UNPRINTABLE.search, [str(profile), page, trace]))
        assert not UNPRINTABLE.search(json.dumps(json.loads(trace), ensure_ascii=False))
        layers = {layer["name"] for layer in figures_in("page.html")["layers"]}
        assert {MARKUP[1], MARKUP[2]} <= layers
        assert MARKUP[1] in {event["args"]["layer"] for event in slices_in("trace.json")}
        assert MARKUP[1] in str(profile)


def test_a_model_that_runs_in_pieces_has_times_and_says_why_it_has_no_estimate():
    nodes = [
        helper.make_node("Greater", ["x", "zero"], ["keep"], name="before/Greater"),
        helper.make_node("Compress", ["x", "keep"], ["kept"]),
        helper.make_node("Exp", ["kept"], ["y"], name="after/Exp"),
    ]
    x, y = declare("x", "float32", [4]), declare("y", "float32", [None])
    model = make_model(nodes, [x], [y], {"zero": np.float32(0)})
    profile = tremula.Session(model).profile({"x": [1, -1, 2, 3]}, runs=2)
    assert profile.layers["after"]["bytes"] == 2 * 3 * 4
    assert profile.layers["before"]["seconds"] > 0
    assert (profile.ipu_cycles, profile.fits_ipu) == (None, None)
    assert "No IPU estimate: the model runs as several plans" in str(profile)


def test_a_sequence_is_given_as_a_list():
    items = helper.make_tensor_sequence_value_info("items", TensorProto.FLOAT, [2])
    nodes = [
        helper.make_node("ConcatFromSequence", ["items"], ["all"], axis=0),
        helper.make_node("Exp", ["all"], ["y"], name="exp"),
    ]
    model = make_model(nodes, [items], [declare("y", "float32", [None])])
    profile = tremula.Session(model).profile({"items": [[1, 2], [3, 4], [5, 6]]}, runs=1)
    assert profile.layers["exp"]["bytes"] == 2 * 6 * 4


def test_a_model_with_nothing_to_do_has_a_profile():
    profile = tremula.Session(identity("float32", [0])).profile({"x": []}, runs=1)
    profile.write_trace("trace.json")
    assert profile.seconds > 0 == profile.peak_bytes
    assert not re.search("NaN|inf ", str(profile))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runs": -1}, "runs"),
        ({"ipus": 0}, "from 1 to 1024"),
        ({"ipus": 5000}, "from 1 to 1024"),
        ({"ipus": -1}, "ipus"),
        ({"ipu": "mk3"}, "mk3"),
        ({"memory_proportion": float("nan")}, "above 0 and at most 1"),
        ({"host_memory": "plenty"}, "plenty"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(tremula.Error, match=message):
        session().profile(batch(32), **options)


def test_a_file_that_cannot_be_written_is_named():
    with pytest.raises(tremula.Error, match=r"missing/page\.html"):
        session().profile(batch(32), runs=1).write_html("missing/page.html")


def test_the_command_profiles_inference_and_training():
    save(residual(), "model.onnx")
    common = ["profile", "model.onnx", "--dim", "n=8", "--runs", 2, "--html", "page.html"]
    printed = command(*common, "--trace", "trace.json", "--ipu", "bow").stdout
    assert re.search(r"inference of model\.onnx.*block\.0.*fits on 1 x Bow", printed, re.S)
    assert {event["args"]["pass"] for event in slices_in("trace.json")} == {"forward"}
    command(*common, "--training", "--optimizer", "sgd", "--replicas", 2)
    passes = {step["pass"] for step in figures_in("page.html")["steps"]}
    assert passes == {"forward", "backward", "update", "exchange"}


def test_the_command_refuses_mistakes_before_it_runs():
    before = save(chain(LAYERS), Path("model.onnx")).read_bytes()
    assert "--html" in refusal("profile", "model.onnx", "--html", "model.onnx")
    assert "--trace" in refusal("profile", "model.onnx", "--html", "a", "--trace", "a")
    assert "--training" in refusal("profile", "model.onnx", "--lr", 0.1, status=2)
    assert "replicas" in refusal("profile", "model.onnx", "--replicas", 2)
    assert Path("model.onnx").read_bytes() == before


def test_the_first_process_of_a_job_reports_for_all():
    save(residual(), "model.onnx")
    arguments = ["profile", "model.onnx", "--dim", "n=8", "--training", "--html", "page.html"]
    result = jobs.run([*jobs.mpiexec(), *COMMAND, *arguments], cwd=Path.cwd())
    assert (result.returncode, result.stdout.count("Profile of")) == (0, 1), result.stderr
    assert "all-reduce" in {step["kernel"] for step in figures_in("page.html")["steps"]}


def test_layers_are_the_modules_that_the_exporter_noted():
    model = chain(["node_0", "node_1", "node_2"])
    for node, modules in zip(model.graph.node, [["body", "body.fc"], ["body.fc"], []], strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(["", *modules, "mm"]))
    layers = tremula.Session(model).profile({"x": chain_batch()["x"]}, runs=1).layers
    assert {name: x["flops"] for name, x in layers.items()} == {"body.fc": 1024, "node_2": 512}
