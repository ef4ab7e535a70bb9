"""The `autoReport` options, cycle counts, and the profile in the summary report."""

import gc
import json
import re

import numpy as np
import pytest

import popart
from tests.profiles import MARKUP, UNPRINTABLE, chain, written

FEEDS = {"x": np.ones((4, 8), np.float32)}


@pytest.fixture(autouse=True)
def _workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def session_of(model=None, name="inference", **settings):
    options = popart.SessionOptions()
    for option, value in settings.items():
        setattr(options, option, value)
    session = popart.InferenceSession(
        (model or chain(["net/only/MatMul"])).SerializeToString(),
        popart.DataFlow(1, ["logits"]),
        popart.DeviceManager().createCpuDevice(),
        userOptions=options,
        name=name,
    )
    session.prepareDevice()
    session.weightsFromHost()
    return session


def test_a_profile_is_written_at_compilation_and_ends_with_every_run(step):
    session = session_of(engineOptions={"autoReport.all": "true", "autoReport.directory": "out"})
    assert written("out/inference")["time"] is None
    for _ in range(3):
        step(session, FEEDS)
    assert written("out/inference")["time"]["runs"] == 2
    del session
    gc.collect()
    figures = written("out/inference")
    assert figures["time"]["runs"] == 3
    assert "net/only" in {layer["name"] for layer in figures["layers"]}


def test_the_environment_overrides_the_options_and_each_session_has_a_folder(
    step, monkeypatch, tmp_path
):
    options = {"autoReport.outputGraphProfile": "true", "autoReport.directory": "env"}
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", json.dumps(options))
    for _ in range(2):
        step(session_of(name="../up", engineOptions={"autoReport.directory": "own"}), FEEDS)
    assert [path.name for path in tmp_path.iterdir()] == ["env"]
    folders = list((tmp_path / "env").iterdir())
    assert [written(folder)["time"] for folder in folders] == [None, None]


def test_nothing_is_written_unless_it_is_asked_for(step, tmp_path):
    step(session_of(engineOptions={"debug.instrument": "true", "autoReport.directory": "a"}), FEEDS)
    assert not list(tmp_path.iterdir())


def test_wrong_report_options_only_warn(step, monkeypatch, caplog, tmp_path):
    step(session_of(engineOptions={"autoReport.all": "yes"}), FEEDS)
    assert "autoReport.all should be" in caplog.text
    monkeypatch.setenv("POPLAR_ENGINE_OPTIONS", "{autoReport.all: true}")
    step(session_of(), FEEDS)
    assert "POPLAR_ENGINE_OPTIONS should be a JSON" in caplog.text
    assert not list(tmp_path.iterdir())
    with pytest.raises(popart.popart_exception, match=r"debug\.instrument.* should be"):
        session_of(engineOptions={"debug.instrument": "yes"})


def test_a_folder_that_cannot_be_written_warns_once(step, capfd, tmp_path):
    (tmp_path / "file").touch()
    session = session_of(engineOptions={"autoReport.all": "true", "autoReport.directory": "file"})
    for _ in range(2):
        step(session, FEEDS)
    assert len(re.findall("not written.*file/inference", capfd.readouterr().err)) == 1


@pytest.mark.parametrize("wanted", ["true", "false"])
def test_a_program_runs_in_a_folder_that_is_gone(step, capfd, tmp_path, wanted):
    tmp_path.rmdir()
    step(session_of(engineOptions={"autoReport.all": wanted}), FEEDS)
    assert ("not written" in capfd.readouterr().err) == (wanted == "true")


def test_the_cycle_count_is_the_estimate_that_the_report_has(step):
    counts = []
    for layers in [1, 4]:
        model = chain([f"layer.{i}/MatMul" for i in range(layers)])
        session = session_of(model, instrumentWithHardwareCycleCounter=True)
        step(session, FEEDS)
        counts.append(session.getCycleCount())
        assert f"Total cycles: {counts[-1]} (IPU estimate)" in session.getSummaryReport()
    assert counts[0] < counts[1]


def test_the_summary_report_has_layers_whose_names_stay_text(step):
    sections = dict.fromkeys(["showExecutionSteps", "showVarStorage"], "true")
    timed = {"debug.instrument": "true"}
    session = session_of(
        chain(MARKUP), engineOptions=timed, reportOptions=sections, constantWeights=False
    )
    step(session, FEEDS)
    report = session.getSummaryReport()
    assert re.search(rf"GFLOP/s.* layer\n.*{re.escape(MARKUP[1])}", report, re.S)
    assert not UNPRINTABLE.search(report)
