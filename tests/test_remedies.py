"""What a session or a trainer is told when it needs too much memory."""

import re

import numpy as np
import pytest

import tremula
from tests.estimates import Estimate, assert_trades_time_for_memory
from tests.profiles import figures_in
from tests.small_models import batch, perceptron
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
        ({"replicas": 2, "recompute": "auto", "width": 96}, {"shard_optimizer"}),
    ],
)
def test_each_remedy_for_a_trainer_saves_what_it_says(page, start, expected):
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
