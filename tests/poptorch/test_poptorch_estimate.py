"""How PopTorch's options move the IPU estimate."""

import pytest
import torch
from torch_models import Function, Regression, options

import poptorch
from tests.estimates import assert_trades_time_for_memory, estimate

ROWS, WIDTH, DEPTH = 16384, 256, 4


def estimated(chosen, model=None):
    model = model or Regression(WIDTH, DEPTH)
    trained = poptorch.trainingModel(model, chosen, poptorch.optim.AdamW(model.parameters()))
    rows = ROWS * chosen.Training.gradient_accumulation * chosen.replication_factor
    return estimate(trained.compile, torch.empty(rows, WIDTH))


def on_ipus(*ipus):
    model = Regression(WIDTH, DEPTH)
    for layer, ipu in zip(model.layers, ipus, strict=True):
        poptorch.BeginBlock(layer, ipu_id=ipu)
    return model


@pytest.fixture(scope="module")
def plain():
    return estimated(options())


def test_a_lower_proportion_trades_time_for_memory(plain):
    lower = estimated(options().setAvailableMemoryProportion({"IPU0": 0.03}))
    assert_trades_time_for_memory(plain, lower)
    assert estimated(options().setAvailableMemoryProportion({"IPU1": 0.03})).tile == plain.tile


def test_set_available_memory_acts_on_the_product_before_it():
    def limited(proportion):
        def forward(self, x):
            return poptorch.set_available_memory(self.layer(x), proportion)

        model = poptorch.inferenceModel(Function(forward, layer=torch.nn.Linear(WIDTH, WIDTH)))
        return estimate(model.compile, torch.empty(ROWS, WIDTH))

    assert_trades_time_for_memory(limited(0.6), limited(0.03))


def test_recomputing_trades_time_for_memory():
    chosen = options()
    chosen._Popart.set("autoRecomputation", 1)
    kept, recomputed = (estimated(x, Regression(WIDTH, 9)) for x in (options(), chosen))
    assert_trades_time_for_memory(kept, recomputed)


def test_sharding_divides_the_state_among_replicas(plain):
    chosen, where = options(replicas=2), poptorch.TensorLocationSettings()
    chosen.TensorLocations.setOptimizerLocation(
        where.useOnChipStorage(True).useReplicatedTensorSharding(True)
    )
    state = estimated(chosen).held("optimizer_state")
    assert state == pytest.approx(plain.held("optimizer_state") / 2, rel=0.01)


def test_blocks_choose_the_ipus_and_the_target_the_chip():
    found = estimated(options(accumulation=8).useOfflineIpuTarget(1), on_ipus(0, 1, 1, 1))
    first, second = (dict(ipu["at_peak"]) for ipu in found.ipus)
    assert second["weights"] == pytest.approx(3 * first["weights"], rel=0.01)
    assert first["stashes"] > 0
    assert found.figures["machine"]["name"] == "Mk1"
