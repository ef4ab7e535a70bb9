"""The IPU estimate of BERT-base in training, against figures that follow from its shapes."""

import pytest

import popart
from benchmarks.ipu_estimate import IPUS, LAYERS, LENGTH, MICRO_BATCHES, VOCABULARY, WIDTH, Bert
from tests.estimates import assert_trades_time_for_memory, estimate

TILES, FLOPS_PER_CYCLE = 1472, 64
FLOPS_PER_TOKEN = 6 * (LAYERS * (12 * WIDTH + 2 * LENGTH) + WIDTH + VOCABULARY) * WIDTH


def estimated(bert, **settings):
    return estimate(lambda: bert.session(**settings).prepareDevice(loadEngine=False))


def test_a_small_micro_batch_has_the_memory_and_the_cycles_that_its_shapes_demand():
    bert = Bert(sequences=1)
    found = estimated(bert)
    assert found.fits
    assert len(found.ipus) == IPUS
    assert found.held("weights") == pytest.approx(2 * bert.parameters, rel=0.01)
    assert found.held("optimizer_state") == pytest.approx(8 * bert.parameters, rel=0.01)
    assert [dict(ipu["at_peak"])["stashes"] > 0 for ipu in found.ipus] == [True] * 3 + [False]
    for ipu in found.ipus:
        assert ipu["peak_bytes"] <= TILES * ipu["fullest_tile_bytes"] < 1.1 * ipu["peak_bytes"]
    at_the_peak_rate = MICRO_BATCHES * LENGTH * FLOPS_PER_TOKEN / (IPUS * TILES * FLOPS_PER_CYCLE)
    assert 2 * at_the_peak_rate < found.cycles < 10 * at_the_peak_rate


def test_a_large_micro_batch_does_not_fit_and_recomputing_saves_what_was_said():
    bert = Bert(sequences=16)
    over = estimated(bert)
    assert not over.fits
    assert over.remedies[0]["saved_tile_bytes"] > 1.2 * over.remedies[1]["saved_tile_bytes"]
    assert not any("float16" in remedy["change"] for remedy in over.remedies)
    (remedy,) = (x for x in over.remedies if x["option"] == "autoRecomputation=Pipeline")
    recomputed = estimated(bert, autoRecomputation=popart.RecomputationType.Pipeline)
    assert_trades_time_for_memory(over, recomputed)
    assert (remedy["fullest_tile_bytes"], remedy["cycles"]) == (recomputed.tile, recomputed.cycles)
