"""`IPUConfig` and `TF_POPLAR_FLAGS`: their checks, and each option's effect or lack of one."""

import copy
import os
import re
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from keras_cases import (
    IPUStrategy,
    assert_same_weights,
    batches,
    compiled,
    configure,
    keras,
    labelled,
    layers,
    mlp,
    normal,
    on_device,
    step_of,
    twins,
)
from tensorflow.python import ipu
from tensorflow.python.ipu.config import (
    DeviceConnectionType,
    IPUConfig,
    SchedulingAlgorithm,
    StochasticRoundingBehaviour,
)

import tremula
from popart._option_table import Effect
from tests.profiles import written
from tremula._tensorflow.option_table import ATTRIBUTES
from tremula._tensorflow.options_page import page

SGD = keras.optimizers.legacy.SGD
DATA = labelled(16, 5)
ESR = "floating_point_behaviour.esr"
NORM_GROUP = "norms.experimental.distributed_batch_norm_replica_group_size"
OFFLINE = {"device_connection.version": "ipu2"}


def test_the_manual_page_is_current():
    assert (Path(__file__).parents[2] / "docs/tensorflow-options.md").read_text() == page()


def test_attributes_are_checked_by_name_and_type():
    config = IPUConfig()
    with pytest.raises(ValueError, match=r"Did you mean 'norms\.use_stable_statistics'"):
        config.norms.use_stable_statistic = True
    with pytest.raises(ValueError, match="not a valid attribute"):
        _ = config.nonsense
    with pytest.raises(ValueError, match="category"):
        config.norms = 1
    for name, value in (("allow_recompute", 1), ("selection_order", True), ("select_ipus", 1.0)):
        with pytest.raises(TypeError, match=name):
            setattr(config, name, value)
    assert [str(x) for x in DeviceConnectionType][2] == "DeviceConnectionType.PRE_COMPILE"


def test_configs_are_independent_and_survive_a_round_trip():
    config = configure(2, {ESR: StochasticRoundingBehaviour.ON})
    duplicate, restored = copy.deepcopy(config), IPUConfig()
    config.matmuls.poplar_options["partialsType"] = "half"
    restored.from_json(config.to_json())
    assert str(restored) == str(config)
    assert config.auto_select_ipus == [2]
    for other in (duplicate, IPUConfig(), ipu.config.get_ipu_config()):
        assert other.matmuls.poplar_options == {}
    ipu.config.reset_ipu_configuration()
    with pytest.raises(RuntimeError, match="No IPU"):
        ipu.config.get_ipu_config()


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"select_ipus": [1, 1]}, "unique"),
        ({"device_connection.type": DeviceConnectionType.NEVER}, "version"),
        ({NORM_GROUP: 0}, "at least 1"),
        ({NORM_GROUP: 2, "io_tiles.num_io_tiles": 32}, "I/O tiles"),
        ({"io_tiles.place_ops_on_io_tiles": True}, "I/O tiles"),
        ({"experimental.multi_replica_distribution.process_index": 1}, "range"),
        ({"optimizations.minimum_remote_tensor_size": -1}, "negative"),
    ],
)
def test_contradictions_are_refused_when_configuring(options, phrase):
    with pytest.raises(ValueError, match=phrase):
        configure([], options)


@pytest.mark.parametrize(
    "flags", ["--no_such_flag", "use_ipu_model", "--synthetic_data_initializer=random"]
)
def test_bad_flags_are_refused_when_configuring(monkeypatch, flags):
    monkeypatch.setenv("TF_POPLAR_FLAGS", flags)
    with pytest.raises(ValueError, match=flags.partition("=")[0]):
        configure()


def test_only_one_way_of_selecting_can_be_used():
    with pytest.raises(Exception, match="Only one"):
        configure(1, {"select_ipus": 0})


def test_several_processes_need_a_launcher():
    configure(1, {"experimental.multi_replica_distribution.process_count": 2})
    with pytest.raises(ValueError, match="poprun"):
        on_device(tf.square, tf.ones(1))


@pytest.mark.parametrize(
    ("trap", "function"),
    [
        ("inv", lambda x: tf.sqrt(x - 1)),
        ("div0", lambda x: 1 / x),
        ("oflo", lambda x: tf.exp(x + 99)),
    ],
)
def test_each_trap_catches_only_its_own_fault_and_names_the_layer(trap, function):
    model = keras.Sequential([layers.Lambda(function, name="faulty")])
    configure(1, {f"floating_point_behaviour.{x}": x != trap for x in ("inv", "div0", "oflo")})
    assert not np.isfinite(on_device(model, tf.zeros([1, 2]))).any()
    configure(1, {f"floating_point_behaviour.{trap}": True})
    with pytest.raises(tremula.Error, match="faulty"):
        on_device(model, tf.zeros([1, 2]))


def test_float16_overflow_saturates_or_gives_nan():
    large = tf.constant([6e4], tf.float16)
    assert on_device(tf.square, large) == 65504
    configure(1, {"floating_point_behaviour.nanoo": True})
    assert np.isnan(on_device(tf.square, large))


@pytest.mark.parametrize("rounding", StochasticRoundingBehaviour)
def test_what_is_equal_on_all_replicas_rounds_alike(rounding):
    configure(2, {ESR: rounding, "experimental.enable_prng_stability": False})
    queue = ipu.ipu_outfeed_queue.IPUOutfeedQueue(ipu.ipu_outfeed_queue.IPUOutfeedMode.LAST)

    def function(iterator):
        own = next(iterator)
        shared = ipu.cross_replica_ops.cross_replica_mean(own)
        queue.enqueue([tf.cast(x, tf.float16) for x in (own, shared)])

    on_device(function, iter(tf.data.Dataset.from_tensors(tf.fill([256], 1 + 2.0**-12)).repeat()))
    own, shared = (x.numpy() for x in queue.dequeue())
    np.testing.assert_array_equal(*shared)
    assert (shared > 1).any() == (rounding.name != "OFF")
    assert (own > 1).any() == (own[0] != own[1]).any() == (rounding.name == "ON")


@pytest.mark.parametrize("kind", ["matmuls", "convolutions"])
def test_half_partials_act_on_their_own_kind_of_product(kind):
    def sums(x, ones):
        convolved = tf.nn.conv2d(x[None, None], ones[None, None], 1, "VALID")
        return {"matmuls": (x @ ones)[0, 0], "convolutions": convolved[0, 0, 0, 0]}

    x = np.full((1, 1040), 2.0**-6, np.float16)
    x[0, :16] = 64
    configure(1, {f"{kind}.poplar_options": {"partialsType": "half"}})
    found = on_device(sums, x, np.ones((1040, 1), np.float16))
    assert found == {name: 1024 if name == kind else 1040 for name in found}


def test_stable_statistics_survive_a_large_mean():
    def deviations(x):
        batch_norm = tf.compat.v1.nn.fused_batch_norm(x[None, ..., None], [1.0], [0.0])[0]
        return [tf.math.reduce_std(y) for y in (batch_norm, layer_norm(x))]

    x, layer_norm = normal(2, 64) + 1e4, layers.LayerNormalization()
    assert not np.isclose(on_device(deviations, x), 1, atol=0.01).any()
    configure(1, {"norms.use_stable_statistics": True})
    np.testing.assert_allclose(on_device(deviations, x), 1, atol=0.01)


def test_distributed_batch_norm_equals_one_large_batch_but_leaves_layer_norm_alone():
    def build(rate=0.1):
        norms = [
            layers.BatchNormalization(momentum=0.5),
            layers.Flatten(),
            layers.LayerNormalization(),
        ]
        body = [layers.Conv2D(2, 2, use_bias=False, input_shape=(3, 3, 1)), *norms, layers.Dense(3)]
        return compiled(keras.Sequential(body), SGD(rate))

    configure(2, {NORM_GROUP: 2})
    (model, reference), data = twins(lambda: build(0.05), build), labelled(8, 3, 3, 1)
    model.fit(batches(data, 2), verbose=0)
    reference.fit(batches(data, 4), verbose=0)
    assert_same_weights(model, reference)


class Trials:
    """Trains one model from the same weights under several configurations."""

    def __init__(self, build=mlp, data=DATA):
        with IPUStrategy().scope():
            self.model = compiled(build(), steps_per_execution=2)
        self._start, self._data = self.model.get_weights(), data

    def __call__(self, options=None, ipus=1):
        """The plan, and the weights after an epoch."""
        configure(ipus, options)
        self.model.set_weights(self._start)
        self.model.fit(batches(self._data, len(self._data[0]) // 4), verbose=0)
        return step_of(self.model).report(), [x.tobytes() for x in self.model.get_weights()]


def arena(plan):
    return int(re.search(r"temporaries at their peak: (\d+)", plan)[1])


def test_recomputation_and_scheduling_change_the_plan_but_no_result():
    def deep():
        return keras.Sequential([keras.Input([5]), *(layers.Dense(16, "tanh") for _ in range(12))])

    trial = Trials(deep, labelled(2048, 5))
    (plain, weights), (recomputed, same) = trial(), trial({"allow_recompute": True})
    assert same == weights
    assert arena(recomputed) < 0.8 * arena(plain)
    plans, results = zip(
        *(trial({"scheduling.algorithm": x}) for x in SchedulingAlgorithm), strict=True
    )
    assert all(result == weights for result in results)
    assert len(set(plans)) > 1
    assert arena(plans[0]) == min(map(arena, plans))


def test_buffer_sizes_and_merged_copies_change_the_steps_but_no_result():
    trial = Trials()
    plain, weights = trial(ipus=2)
    merged, same = trial({"optimizations.maximum_cross_replica_sum_buffer_size": 1 << 20}, 2)
    assert (plain.count("AllReduce"), merged.count("AllReduce"), same) == (6, 1, weights)
    apart, same = trial({"optimizations.merge_infeed_io_copies": False}, 2)
    assert (plain.count("StreamCopy") < apart.count("StreamCopy"), same) == (True, weights)


def test_optimizer_state_of_the_least_size_goes_off_chip(monkeypatch, tmp_path):
    monkeypatch.setenv("TREMULA_OFFLOAD_DIR", str(tmp_path))
    model, reference = twins(lambda: compiled(mlp(), SGD(0.1, momentum=0.9)))
    # The momenta of the three kernels have 160, 256 and 96 bytes.
    for enabled, least, expected in ((False, 128, 0), (True, 128, 2), (True, 200, 1)):
        options = {"device_connection.enable_remote_buffers": enabled}
        configure(1, options | {"optimizations.minimum_remote_tensor_size": least})
        for each in (model, reference):
            each.fit(batches(DATA, 4), verbose=0)
        assert sum(off_chip for *_, off_chip in step_of(model).variables()) == expected
    assert_same_weights(model, reference)


def test_report_options_write_a_profile_and_change_no_result(tmp_path):
    trial, report = Trials(), {"autoReport.all": "true", "autoReport.directory": str(tmp_path)}
    assert trial({"compilation_poplar_options": report})[1] == trial()[1]
    figures = written(tmp_path / "train")
    assert figures["time"]["runs"] == 2
    assert any("dense" in layer["name"] and layer["flops"] for layer in figures["layers"])


def another(default):
    if isinstance(default, Enum):
        return next(member for member in type(default) if member is not default)
    others = {dict: {"availableMemoryProportion": "0.1"}, str: "ipu1", float: 0.5, int: 32}
    return others.get(type(default), not default)


def test_options_without_meaning_change_only_the_cache_key(monkeypatch, tmp_path):
    monkeypatch.setenv(
        "TF_POPLAR_FLAGS", f" --executable_cache_path={tmp_path} --log_cycle_count=0"
    )
    idle = {x.name: another(x.default) for x in ATTRIBUTES.values() if x.effect is not Effect.ACTS}
    idle["convolutions.poplar_options"] |= {
        "gatherConvOutput": "true",
        "enableConvDithering": "true",
    }
    idle["compilation_poplar_options"] = {
        "target.deterministicWorkers": "portable",
        "opt.internalExchangeOptimisationTarget": "memory",
    }
    trial = Trials()
    plain, entries = trial(), set(tmp_path.iterdir())
    assert trial(idle) == plain
    assert set(tmp_path.iterdir()) > entries


def test_results_have_the_same_bits_on_one_core_and_on_all():
    trial, cores = Trials(data=labelled(4096, 5)), os.sched_getaffinity(0)
    _, on_all = trial()
    os.sched_setaffinity(0, {min(cores)})
    try:
        # Another configuration, so that the step is loaded again.
        assert trial({"ipu_model.tiles_per_ipu": 1})[1] == on_all
    finally:
        os.sched_setaffinity(0, cores)


def test_a_run_finds_what_was_only_compiled(monkeypatch, tmp_path):
    monkeypatch.setenv("TF_POPLAR_FLAGS", f"--executable_cache_path={tmp_path}")
    trial = Trials()
    start = [x.tobytes() for x in trial.model.get_weights()]
    _, untouched = trial({"device_connection.type": DeviceConnectionType.PRE_COMPILE, **OFFLINE})
    entries = set(tmp_path.iterdir())
    assert (untouched, trial.model.history.history) == (start, {"loss": [0]})
    assert trial()[1] != start
    assert set(tmp_path.iterdir()) == entries != set()
    with pytest.raises(RuntimeError, match="NEVER"):
        trial({"device_connection.type": DeviceConnectionType.NEVER, **OFFLINE})


def test_synthetic_data_trains_without_the_dataset(monkeypatch):
    trial = Trials(data=(DATA[0] * np.nan, DATA[1]))
    start = trial.model.get_weights()
    monkeypatch.setenv(
        "TF_POPLAR_FLAGS", "--use_synthetic_data --synthetic_data_initializer=random"
    )
    trial()
    assert trial.model.history.history == {"loss": [0]}
    assert np.abs(trial.model.get_weights()[0] - start[0]).min() > 0
    assert not trial.model.predict(DATA[0], batch_size=4, verbose=0).any()


def test_synthetic_infeeds_and_outfeeds_can_be_chosen_apart(monkeypatch):
    queue = ipu.ipu_outfeed_queue.IPUOutfeedQueue()

    def forward(iterator):
        queue.enqueue(next(iterator))

    def fed(flags):
        monkeypatch.setenv("TF_POPLAR_FLAGS", flags)
        on_device(forward, iter(tf.data.Dataset.range(5, 9)))
        return queue.dequeue().numpy().tolist()

    assert fed("--synthetic_data_categories=infeed --synthetic_data_initializer=7") == [7]
    assert fed("--synthetic_data_categories=outfeed") == []
    assert fed("--null_data_feed") == [0]
    assert fed("--use_ipu_model") == [5]
    assert ipu.utils.running_on_ipu_model()
