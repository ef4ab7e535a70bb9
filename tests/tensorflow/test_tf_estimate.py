"""How `IPUConfig` and the options of a Keras model move the IPU estimate."""

import numpy as np
import pytest
from keras_cases import IPUStrategy, batches, compiled, configure, keras, layers
from tensorflow.python import ipu

from tests.estimates import assert_trades_time_for_memory, estimate

ROWS, WIDTH = 2048, 128
LOW = {"availableMemoryProportion": "0.002"}


def estimated(settings=None, ipus=1, depth=2, **pipelining):
    configure(ipus, settings)
    steps = 4 if pipelining else 1
    with IPUStrategy().scope():
        dense = [layers.Dense(WIDTH, "tanh") for _ in range(depth)]
        model = keras.Sequential([keras.Input([WIDTH]), *dense])
        compiled(model, keras.optimizers.legacy.Adam(), steps_per_execution=steps)
        if pipelining:
            model.set_pipeline_stage_assignment(list(range(depth)))
            model.set_pipelining_options(steps, **pipelining)
        rows = ROWS * steps * ipus
        data = batches((np.zeros((rows, WIDTH), np.float32), np.zeros(rows, np.int32)), ROWS)
        found = estimate(model.fit, data, verbose=0)
    ipu.config.reset_ipu_configuration()
    return found


def test_the_configuration_acts():
    plain = estimated(depth=6)
    assert plain.held("optimizer_state") == pytest.approx(2 * plain.held("weights"), rel=0.01)
    assert_trades_time_for_memory(plain, estimated({"matmuls.poplar_options": LOW}, depth=6))
    assert_trades_time_for_memory(plain, estimated({"allow_recompute": True}, depth=6))
    assert estimated({"ipu_model.version": "ipu1"}).figures["machine"]["name"] == "Mk1"


def test_the_options_of_a_pipeline_act():
    plain = estimated(ipus=4, device_mapping=[1, 0])
    assert [dict(x["at_peak"])["stashes"] > 0 for x in plain.ipus] == [False, True]
    stages = [ipu.pipelining_ops.PipelineStageOptions(matmul_options=x) for x in (LOW, {})]
    changed = estimated(
        ipus=4,
        device_mapping=[1, 0],
        forward_propagation_stages_poplar_options=stages,
        replicated_optimizer_state_sharding=True,
    )
    assert changed.held("optimizer_state") < 0.55 * plain.held("optimizer_state")
    lowered = [x["ipu"] for x in changed.figures["layers"] if x["split"] and "rounds" in x["split"]]
    assert set(lowered) == {1}


def test_weights_and_recurrent_layers_go_by_their_names():
    configure()
    with IPUStrategy().scope():
        model = keras.Sequential([keras.Input([70, 16]), layers.LSTM(64, name="memory")])
        found = estimate(model.predict, np.zeros((2, 70, 16), np.float32), batch_size=2, verbose=0)
    ipu.config.reset_ipu_configuration()
    assert any("memory/lstm_cell/recurrent_kernel" in x["name"] for x in found.ipus[0]["largest"])
    products = [x["name"] for x in found.figures["layers"] if x["split"]]
    assert products
    assert all("/memory/" in name for name in products)
