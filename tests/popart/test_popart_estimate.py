"""How each option moves the IPU estimate, and what it says of a model that does not fit."""

import contextlib

import numpy as np
import pytest
from popart_cases import options_of, run

import popart
from tests.estimates import assert_trades_time_for_memory, estimate

ROWS, WIDTH, LAYERS = 512, 128, 8
PARAMETERS = LAYERS * WIDTH * WIDTH
LOW = {"availableMemoryProportion": "0.05"}
STANDARD = popart.RecomputationType.Standard
MANUAL = {"virtualGraphMode": popart.VirtualGraphMode.Manual}
ACCUMULATED = {"enableGradientAccumulation": True, "accumulationFactor": 8}


def session(device=(), ipu_of=None, edit=lambda *_: None, dtype=np.float32, **settings):
    """Layers that Adam trains on IPUs with few tiles. `edit` is given each product."""
    builder, identity = popart.Builder(), np.eye(WIDTH, dtype=dtype)
    x = builder.addInputTensor(popart.TensorInfo(dtype, [ROWS, WIDTH]), "x")
    for layer in range(LAYERS):
        with builder.virtualGraph(ipu_of(layer)) if ipu_of else contextlib.nullcontext():
            weight = builder.addInitializedInputTensor(identity, f"w{layer}")
            product = builder.aiOnnx.matmul([x, weight], f"product{layer}")
            edit(builder, layer, product)
            x = builder.aiOnnx.tanh([product])
            if layer == LAYERS - 1:
                x = builder.aiGraphcore.l1loss([x], 1.0)
    device = popart.DeviceManager().createIpuModelDevice({"tilesPerIPU": 16, **dict(device)})
    flow, options = popart.DataFlow(1, [x]), options_of(**settings)
    trained = popart.TrainingSession(
        builder.getModelProto(), flow, x, popart.Adam({}), device, userOptions=options
    )
    trained.prepareDevice()
    return trained


def location(*where):
    return popart.TensorLocationSettings(popart.TensorLocation(*where), 0, 0)


@pytest.fixture(scope="module")
def plain():
    return estimate(session)


def test_weights_and_state_are_counted_exactly_and_no_tile_beats_its_peak(plain):
    assert plain.held("weights") == pytest.approx(4 * PARAMETERS, abs=256)
    assert plain.held("optimizer_state") == pytest.approx(8 * PARAMETERS, abs=256)
    assert 12 * PARAMETERS < plain.always_live < plain.ipus[0]["peak_bytes"] <= 16 * plain.tile
    least_cycles = (3 * LAYERS - 1) * 2 * ROWS * WIDTH * WIDTH / (32 * 16)
    assert least_cycles < plain.figures["cycles"]["compute"] < 3 * least_cycles
    assert plain.fits
    assert not plain.remedies


def test_the_report_labels_the_estimate_with_its_errors():
    report = session().getSummaryReport()
    assert "IPU estimate: fits on 1 x C600" in report
    assert report.count("with a median error of") == 2
    assert "Totals for a whole model are uncalibrated" in report


def test_a_lower_proportion_trades_time_for_memory(plain):
    assert_trades_time_for_memory(plain, estimate(session, matmulOptions=LOW))
    assert estimate(session, convolutionOptions=LOW).tile == plain.tile


def test_a_proportion_of_one_op_acts_on_it_and_on_its_gradients():
    def edit(builder, layer, product):
        if layer == 3:
            builder.setAvailableMemoryProportion(product, 0.05)

    before, after = (
        estimate(session, enableOutlining=False, **x).temporaries() for x in [{}, {"edit": edit}]
    )
    lowered = [name for name in before if after[name] < before[name]]
    assert len(lowered) == 2
    assert all("product3" in name for name in lowered)


def test_half_partials_are_faster_from_mk2_on():
    def compute(version, partials):
        device = {"ipuVersion": version}
        found = estimate(session, device, dtype=np.float16, partialsTypeMatMuls=partials)
        return sum(
            layer["cycles"]["compute"] for layer in found.figures["layers"] if layer["split"]
        )

    assert compute("ipu2", "half") < 0.8 * compute("ipu2", "float")
    assert compute("ipu1", "half") == pytest.approx(compute("ipu1", "float"), rel=0.05)


@pytest.mark.parametrize(
    ("system", "name", "tiles", "kib"),
    [
        ("ipu1", "Mk1", 1216, 256),
        ("ipu:POD16", "Mk2", 1472, 624),
        ("ipu:BOW-POD16", "Bow", 1472, 624),
        ("ipu21", "C600", 1472, 624),
    ],
)
def test_the_device_names_the_chip(system, name, tiles, kib):
    machine = estimate(session, {"ipuVersion": system, "tilesPerIPU": 4}).figures["machine"]
    assert (machine["name"], machine["tiles"], machine["tile_bytes"]) == (name, tiles, kib << 10)


def test_recomputing_trades_time_for_memory(plain):
    recomputed = estimate(session, autoRecomputation=STANDARD)
    assert_trades_time_for_memory(plain, recomputed)
    assert recomputed.held("activations") < 0.8 * plain.held("activations")


def test_sharding_divides_the_state_among_replicas():
    replicas = {"enableReplicatedGraphs": True, "replicatedGraphCount": 4}
    sharded = location(popart.TensorStorage.OnChip, popart.ReplicatedTensorSharding.On)
    whole, shared = (
        estimate(session, {"numIPUs": 4}, **replicas, **more)
        for more in [{}, {"optimizerStateTensorLocationSettings": sharded}]
    )
    assert shared.held("optimizer_state") == pytest.approx(2 * PARAMETERS, abs=256)
    assert shared.tile < whole.tile
    assert whole.figures["cycles"]["links"] > 0


@pytest.mark.parametrize(
    ("option", "off_chip"),
    [("optimizerState", 8 * PARAMETERS), ("weight", 4 * PARAMETERS), ("activation", ROWS * WIDTH)],
)
def test_off_chip_tensors_trade_time_for_memory(plain, option, off_chip):
    settings = {f"{option}TensorLocationSettings": location(popart.TensorStorage.OffChip)}
    moved = estimate(session, **settings)
    assert_trades_time_for_memory(plain, moved)
    assert moved.figures["off_chip_bytes"] >= off_chip > plain.figures["off_chip_bytes"]


@pytest.mark.parametrize(("mode", "ipu_of"), [("Manual", lambda x: x // 4), ("Auto", None)])
def test_sharding_over_ipus_divides_the_model(plain, mode, ipu_of):
    mode = getattr(popart.VirtualGraphMode, mode)
    spread = estimate(session, {"numIPUs": 2}, ipu_of, virtualGraphMode=mode)
    weights = [dict(ipu["at_peak"])["weights"] for ipu in spread.ipus]
    assert weights == pytest.approx([2 * PARAMETERS] * 2, rel=0.3)
    assert spread.tile < 0.75 * plain.tile
    assert spread.figures["cycles"]["links"] > plain.figures["cycles"]["links"] == 0


def test_a_pipeline_is_faster_and_recomputing_shrinks_its_stashes():
    def staged(**settings):
        return estimate(
            session, {"numIPUs": 4}, lambda x: x // 2, **MANUAL, **ACCUMULATED, **settings
        )

    in_turn, overlapped = staged(), staged(enablePipelining=True)
    recomputed = staged(enablePipelining=True, autoRecomputation=popart.RecomputationType.Pipeline)
    assert in_turn.cycles / 4 < overlapped.cycles < in_turn.cycles / 2
    assert in_turn.held("stashes") == 0 < recomputed.held("stashes") < overlapped.held("stashes")


def test_outlining_shares_code_and_io_tiles_hide_transfers(plain):
    assert estimate(session, enableOutlining=False).held("code") > plain.held("code")
    hidden = estimate(session, numIOTiles=2)
    assert hidden.figures["cycles"]["host"] < plain.figures["cycles"]["host"]
    assert hidden.tile > plain.tile


def test_a_model_that_does_not_fit_runs_and_each_remedy_saves_what_it_says():
    small = {"tilesPerIPU": 6}
    over = estimate(session, small)
    assert not over.fits
    applied = {
        "recompute activations": {"autoRecomputation": STANDARD},
        "lower the available memory proportion to 0.1": {
            "matmulOptions": {"availableMemoryProportion": "0.1"}
        },
        "keep the optimizer's state off chip": {
            "optimizerStateTensorLocationSettings": location(popart.TensorStorage.OffChip)
        },
        "split the model evenly over 2 IPUs": {
            "device": small | {"numIPUs": 2},
            "virtualGraphMode": popart.VirtualGraphMode.Auto,
        },
    }
    remedies = {remedy["change"]: remedy for remedy in over.remedies}
    for change, settings in applied.items():
        saved = over.tile - estimate(session, **{"device": small} | settings).tile
        assert remedies[change]["saved_tile_bytes"] == pytest.approx(saved, rel=0.02), change
    assert over.remedies[0]["fits"]
    assert "smaller micro-batch" in over.figures["advice"]

    trained = session(small)
    trained.weightsFromHost()
    (loss,) = run(trained, {"x": np.ones((ROWS, WIDTH), np.float32)}).values()
    assert loss > 0
    report = trained.getSummaryReport()
    assert "DOES NOT FIT" in report
    assert f"float32[{ROWS},{WIDTH}]" in report.split("largest tensors at the peak of IPU 0")[1]
    assert "autoRecomputation" in report


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"matmulOptions": {"availableMemoryProportion": "lots"}}, 'cannot be "lots"'),
        ({"matmulOptions": {"availableMemoryProportion": "nan"}}, "not NaN"),
        ({"device": {"ipuVersion": "ipu9"}}, 'no IPU called "ipu9"'),
        ({"device": {"tilesPerIPU": 5000}}, "not 5000"),
        ({"numIOTiles": 32}, "leave none of 16 tiles"),
    ],
)
def test_a_wrong_option_stops_only_the_estimate(settings, why):
    assert why in session(**settings).getSummaryReport().split("No IPU estimate")[1]
