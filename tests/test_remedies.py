"""What a session or a trainer is told when it needs too much memory."""

import re

import numpy as np
import pytest

import tremula
from tests.estimates import Estimate, assert_trades_time_for_memory
from tests.profiles import figures_in
from tests.small_models import batch, command, perceptron, refusal, save
from tests.training_models import residual, rows, trainer

ROWS = 4 * 127


@pytest.fixture
def page(tmp_path):
    def write(profile):
        profile.write_html(tmp_path / "profile.html")
        return tmp_path / "profile.html"

    return write


def with_options(width=32, **options):
    return trainer(residual(4, width), options=tremula.Options(**options), threads=1)


def options_in(text):
    """`tremula.Options`' keywords, as a remedy spells them."""
    return eval(f"dict({text})")


def remedies_in(page):
    return figures_in(page)["memory"]["budget"]["remedies"]["Ok"]


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ({}, {"recompute", "accumulation"}),
        ({"replicas": 2, "recompute": "auto", "width": 96}, {"shard_optimizer", "offload_dir"}),
    ],
)
def test_each_remedy_for_a_trainer_saves_what_it_says(page, monkeypatch, tmp_path, start, expected):
    monkeypatch.chdir(tmp_path)
    over = with_options(**start).profile(rows(ROWS), runs=1, host_memory=1)
    named = set()
    for remedy in remedies_in(page(over)):
        options = options_in(remedy["option"])
        after = with_options(**start | options).profile(rows(ROWS), runs=1)
        saved = over.peak_bytes - after.peak_bytes
        assert remedy["saved_bytes"] == pytest.approx(saved, rel=0.001), remedy
        named |= set(options)
    assert named >= expected


def test_a_session_is_told_the_fewest_parts_that_fit(page):
    session = tremula.Session(perceptron(), threads=1)
    budget = session.profile(batch(ROWS // 4), runs=1).peak_bytes
    over = session.profile(batch(ROWS), runs=1, host_memory=budget)
    (split,) = (x for x in remedies_in(page(over)) if x["option"] == "the batch size")
    assert split["change"] == "run the batch in 4 parts"
    assert split["saved_bytes"] == over.peak_bytes - budget


def test_a_fixed_batch_is_not_split(page):
    over = tremula.Session(perceptron(ROWS)).profile(batch(ROWS), runs=1, host_memory=1)
    assert not any("parts" in remedy["change"] for remedy in remedies_in(page(over)))


def test_a_budget_that_cannot_be_met_names_tensors_and_options_that_meet_it():
    budget = 200_000
    with pytest.raises(tremula.Error, match="memory budget") as refusal:
        with_options(memory_budget=budget).step(rows(ROWS))
    tensors, remedies = str(refusal.value).split("planned again")
    assert re.search(r"127.0 KiB .*block\.\d/", tensors)
    enough = re.findall(r"iB  (.*) \(fits\)", remedies)
    assert any("accumulation" in options for options in enough)
    for options in enough:
        trained = with_options(memory_budget=budget, **options_in(options))
        assert np.isfinite(trained.step(rows(ROWS)))
        assert trained.memory()["arena"] <= budget


def test_the_native_options_move_the_ipu_estimate(page):
    def estimated(options=(), **how):
        trained = with_options(64, **dict(options))
        return Estimate(page(trained.profile(rows(4 * ROWS), runs=1, **how)))

    plain = estimated()
    assert_trades_time_for_memory(plain, estimated(memory_proportion=0.001))
    assert_trades_time_for_memory(plain, estimated({"recompute": "auto"}))
    spread = estimated(ipus=4)
    assert len(spread.ipus) == 4
    assert spread.tile < plain.tile


@pytest.mark.parametrize(
    ("model", "arguments"),
    [
        (perceptron(), ["--dim", "batch=1048576"]),
        (residual(4, 32), ["--dim", "n=65536", "--training"]),
    ],
)
def test_a_model_that_is_too_large_to_run_still_gets_remedies(tmp_path, model, arguments):
    path = save(model, tmp_path / "model.onnx")
    finished = command("profile", path, *arguments, TREMULA_MEMORY_LIMIT="30M")
    assert "no times: out of memory" in finished.stderr
    assert re.search(r"OVER the budget of 30.0 MiB.*\n(.*\n)*.* fits .*batch", finished.stdout)


def test_a_run_that_is_out_of_memory_points_to_the_profile(tmp_path):
    path = save(residual(4, 32), tmp_path / "model.onnx")
    message = refusal("bench", path, "--dim", "n=262144", TREMULA_MEMORY_LIMIT="30M")
    assert "a profile names the largest tensors" in message


def test_the_micro_batch_is_halved_until_the_model_fits_an_ipu(page):
    def estimated(**options):
        return Estimate(page(with_options(64, **options).profile(rows(2**20), runs=0)))

    (remedy,) = (x for x in estimated().remedies if x["option"] == "accumulation")
    parts = int(re.search(r"\d+", remedy["change"])[0])
    assert parts > 2
    assert estimated(accumulation=parts).fits
    assert not estimated(accumulation=parts // 2).fits
