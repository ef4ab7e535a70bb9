"""Each option does what its class says."""

import copy
import inspect
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch_models import (
    Function,
    Regression,
    assert_same_weights,
    assert_trains_as_pytorch,
    in_stages,
    infer,
    options,
    plan_of,
)

import popart
import poptorch
from poptorch import AutoStage, _page
from poptorch._option_groups import Settings

X = torch.linspace(-1, 1, 160).view(20, 8)


def figure(executor, name):
    return int(re.search(rf"{name}: (\d+) B", plan_of(executor))[1])


def with_popart(chosen, **values):
    for key, value in values.items():
        chosen._Popart.set(key.replace("__", "."), value)
    return chosen


def test_the_table_has_every_option_and_the_manual_is_current():
    def setters(group):
        methods = inspect.getmembers(type(group), inspect.isfunction)
        return {name for name, _ in methods if not name.startswith("_")} - set(dir(Settings))

    chosen = poptorch.Options()
    groups = {name: x for name, x in vars(chosen).items() if isinstance(x, Settings)}
    names = setters(chosen) | {
        f"{name}.{x}" for name, group in groups.items() for x in setters(group)
    }
    listed = [name for notes in _page.OPTIONS.values() for row in notes for name in row.split()]
    assert sorted(listed) == sorted(names - {"clone", "loadFromFile", "defaultOutputMode"})
    page = (Path(__file__).parents[2] / "docs" / "poptorch.md").read_text()
    assert _page.with_tables(page) == page


def test_options_chain_freeze_clone_and_pickle():
    chosen = options(2, 3).modelName("name")
    assert (chosen.exists("random_seed"), chosen.toDict()["gradient_accumulation"]) == (False, 3)
    poptorch.DataLoader(chosen, range(9))
    for change in (lambda: chosen.deviceIterations(1), lambda: chosen._Popart.set("a", 1)):
        with pytest.raises(AttributeError, match="Can't modify frozen Options"):
            change()
    clone = pickle.loads(pickle.dumps(chosen)).clone()
    clone.Training.gradientAccumulation(5)
    clone.replication_factor = 2
    assert (clone.Training.gradient_accumulation, clone.replication_factor) == (5, 2)
    assert (chosen.Training.gradient_accumulation, clone.device_iterations) == (3, 2)


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("deviceIterations('2')", AssertionError),
        ("replicationFactor(0)", AssertionError),
        ("outputMode(poptorch.OutputMode.EveryN)", AssertionError),
        ("setAvailableMemoryProportion({'0': 0.3})", AssertionError),
        ("TensorLocations.numIOTiles(33)", AssertionError),
        ("Precision.setPartialsType(torch.double)", ValueError),
        ("Training.accumulationAndReplicationReductionType(poptorch.ReductionType(2))", ValueError),
        ("Jit.traceModel(True)", ValueError),
        ("deviceIterations(2", poptorch.ConfigFileError),
    ],
)
def test_bad_values_are_refused(tmp_path, line, error):
    (tmp_path / "options").write_text(f"# A comment\n\nmodelName('a')\n{line}\n")
    with pytest.raises(error):
        poptorch.Options().loadFromFile(tmp_path / "options")


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_of_options_may_come_from_any_editor(tmp_path, encoding, end):
    lines = ["modelName('café') ", "", "\t# A comment", "  deviceIterations( 2 )  # Another"]
    path = tmp_path / "mes réglages"
    path.write_bytes(end.join(lines).encode(encoding))
    chosen = poptorch.Options().loadFromFile(path)
    assert (chosen.model_name, chosen.device_iterations) == ("café", 2)
    path.write_bytes(end.join(lines).encode("utf-16"))
    with pytest.raises(poptorch.ConfigFileError, match="réglages must be saved as UTF-8"):
        poptorch.Options().loadFromFile(path)


def test_the_environment_sets_defaults(monkeypatch):
    defaults = '{"deviceIterations": 4, "Training.gradientAccumulation": [2]}'
    monkeypatch.setenv("POPTORCH_DEFAULT_OPTIONS", defaults)
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "3")
    chosen = poptorch.Options()
    assert (chosen.device_iterations, chosen.Training.gradient_accumulation) == (4, 2)
    assert (chosen.Distributed.numProcesses, chosen.Distributed.disable().numProcesses) == (3, 1)


def test_one_error_lists_what_popart_lacks():
    chosen = with_popart(options(), nothing=1, autoRecomputation=9, accumulationFactor=2)
    chosen._Popart.setPatterns({"TiedGather": True, "Untied": True})
    with pytest.raises(
        poptorch.Error, match=r"(?s)nothing.*autoRecomputation.*accumulationFactor.*Untied"
    ):
        infer(lambda _, x: x, X, chosen=chosen)


@pytest.mark.parametrize("counts", [(5, 1, 1), (1, 5, 1), (1, 1, 4), (2, 5, 2)])
def test_iterations_accumulation_and_replicas_train_as_the_whole_batch(counts):
    assert_trains_as_pytorch(Regression(), X, chosen=options(*counts))


def test_the_number_of_ipus_is_checked(caplog):
    with pytest.raises(poptorch.Error, match="not a power of 2"):
        infer(lambda _, x: x, X, chosen=options(replicas=5).autoRoundNumIPUs(False))
    assert infer(lambda _, x: x, X, chosen=options(replicas=5)).equal(X)
    assert "reserving 8" in caplog.text


def test_the_seed_decides_random_numbers_and_replicas_draw_their_own():
    def draw(seed):
        chosen = options(2, replicas=2).randomSeed(seed)
        return torch.rand(1).item(), *infer(lambda _, x: torch.rand(()), X, chosen=chosen).tolist()

    assert draw(1) == draw(1)
    assert len({*draw(1), *draw(2)}) == 10


def test_replicas_keep_their_own_buffers_only_when_told_to():
    def run(chosen):
        return infer(
            lambda self, x: self.total.add_(x),
            torch.arange(4.0),
            chosen=chosen,
            total=torch.zeros(1),
        )

    with pytest.raises(poptorch.Error, match="broadcasting buffers"):
        run(options(2, replicas=2))
    assert run(options(2, replicas=2).broadcastBuffers(False)).tolist() == [0, 1, 2, 4]


def test_sharding_divides_the_optimizers_state_from_its_threshold():
    def stored(least):
        chosen, location = options(replicas=4), poptorch.TensorLocationSettings()
        location.useReplicatedTensorSharding().minElementsForReplicatedTensorSharding(least)
        chosen.TensorLocations.setOptimizerLocation(location)
        return figure(assert_trains_as_pytorch(Regression(), X, chosen=chosen), "variables")

    # Each of three matrices has a velocity of 256 bytes, of which a replica keeps a quarter.
    assert stored(65) - stored(64) == 3 * (256 - 64)


def test_merged_collectives_are_fewer():
    def count(is_merged):
        chosen = with_popart(
            options(replicas=2),
            replicatedCollectivesSettings__prepareScheduleForMergingCollectives=is_merged,
            replicatedCollectivesSettings__mergeAllReduceCollectives=is_merged,
        )
        return plan_of(assert_trains_as_pytorch(Regression(), X, chosen=chosen)).count("AllReduce")

    assert (count(False), count(True)) == (6, 1)


def in_blocks(self, x):
    y = x
    for layer in self.layers:
        with poptorch.Block():
            y = layer(y)
    poptorch.Block.start("2")
    return nn.functional.mse_loss(y, x)


@pytest.mark.parametrize(
    ("strategy", "stages"),
    [
        (poptorch.PipelinedExecution(AutoStage.AutoIncrement), 3),
        (poptorch.PipelinedExecution(["0", "1"], poptorch.Stage("2").ipu(3)), 2),
        (poptorch.PipelinedExecution(poptorch.Stage("0", "1", "2")), 0),
        (poptorch.ShardedExecution("0", "1", "2"), 0),
        (poptorch.SerialPhasedExecution(poptorch.Phase("0", "1").ipus(1), "2"), 0),
        (poptorch.ParallelPhasedExecution(["0", "1"], ["2"]), 0),
    ],
)
def test_strategies_change_the_plan_but_not_the_results(strategy, stages):
    chosen = options(2, 5).setExecutionStrategy(strategy)
    plan = plan_of(
        assert_trains_as_pytorch(Function(in_blocks, layers=Regression().layers), X, chosen=chosen)
    )
    assert len(re.findall(r"Sequence: stage \d\n", plan)) == stages


def test_a_pipelines_memory_does_not_grow_with_accumulation():
    def peak(accumulation):
        executor = poptorch.trainingModel(in_stages(Regression()), options(1, accumulation))
        executor.compile(torch.ones(4 * accumulation, 8))
        assert "Pipeline of" in plan_of(executor)
        return figure(executor, "peak")

    assert peak(8) == peak(64)


def test_pipelined_inference():
    model = in_stages(Regression())
    executor = poptorch.inferenceModel(model, options(4))
    torch.testing.assert_close(executor(X)[0], model(X)[0].detach())
    assert "Pipeline of" in plan_of(executor)


def test_bad_placements_are_refused():
    def outside(_, x):
        poptorch.BlockFunction(ipu_id=0)(torch.neg)(x)
        return x + 1

    model = in_stages(Regression())
    with pytest.raises(poptorch.Error, match="No active Block"):
        infer(outside, X)
    with pytest.raises(poptorch.Error, match=r"gradientAccumulation.*\(5\)"):
        poptorch.trainingModel(copy.deepcopy(model), options(1, 4))(X)
    with pytest.raises(poptorch.Error, match=r"deviceIterations.*\(3\)"):
        poptorch.inferenceModel(model, options(2))(X)
    with pytest.raises(AssertionError, match="Unknown block 1"):
        poptorch.inferenceModel(
            model, options().setExecutionStrategy(poptorch.ShardedExecution("0"))
        )(X)
    with pytest.raises(AssertionError, match="needs an ipu_id"):
        poptorch.inferenceModel(poptorch.BeginBlock(torch.neg))(X)
    with pytest.raises(AssertionError, match="two stages"):
        poptorch.PipelinedExecution("0", ["0"])
    with pytest.raises(poptorch.Error, match="already been assigned to a block"):
        in_stages(model)
    poptorch.removeBlocks(model)
    assert poptorch.inferenceModel(model)(X)[0].shape == X.shape


def test_checkpoints_lower_the_peak_and_repeat_dropout():
    def train(has_checkpoints):
        torch.manual_seed(0)
        model = Regression(depth=12)
        for index, layer in enumerate(model.layers):
            layer.append(nn.Dropout(0.1))
            if has_checkpoints and index % 3 == 2:
                layer.register_forward_hook(lambda *call: poptorch.recomputationCheckpoint(call[2]))
        executor = poptorch.trainingModel(model)
        executor(X.repeat(20, 1))
        return executor

    plain, recomputed = train(False), train(True)
    assert figure(recomputed, "peak") < figure(plain, "peak")
    assert_same_weights(plain, recomputed, atol=1e-7)


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_gradient_is_consumed_as_soon_as_it_exists(accumulation):
    executor = poptorch.trainingModel(Regression(width=64, depth=8), options(1, accumulation))
    executor.compile(torch.ones(2, 64))
    matrix = 64 * 64 * 4
    accumulators = 8 * matrix if accumulation > 1 else 0
    assert figure(executor, "peak") - accumulators < 2 * matrix


def test_a_tied_table_is_stored_once_and_has_one_dense_gradient():
    def forward(self, tokens):
        return nn.functional.cross_entropy(self.head(self.table(tokens)), tokens)

    model = Function(forward, table=nn.Embedding(500, 64), head=nn.Linear(64, 500, bias=False))
    model.head.weight = nn.init.normal_(model.table.weight, std=0.1)
    executor, table = assert_trains_as_pytorch(model, torch.tensor([3, 7])), 500 * 64 * 4
    # The table and its velocity.
    assert figure(executor, "variables") // table == 2
    assert figure(executor, "peak") // table == 1


def test_options_for_the_ipu_alone_leave_the_plan_as_it_is():
    chosen = with_popart(
        options(1, 2).setAvailableMemoryProportion({"IPU0": 0.1}),
        defaultBufferingDepth=3,
        subgraphCopyingStrategy=int(popart.SubgraphCopyingStrategy.JustInTime),
        scheduleNonWeightUpdateGradientConsumersEarly=True,
        accumulateOuterFragmentSettings__schedule=3,
        accumulateOuterFragmentSettings__excludedVirtualGraphs=["0"],
    )
    chosen._Popart.setPatterns({"TiedGather": True, "UpdateInplacePrioritiesForIpu": True})
    plans = (
        plan_of(assert_trains_as_pytorch(Regression(), X, chosen=x))
        for x in (chosen, options(1, 2))
    )
    assert len(set(plans)) == 1


def test_a_cached_plan_serves_other_weights(tmp_path, monkeypatch, capfd):
    monkeypatch.setitem(popart._logging._thresholds, "session", 0)
    for message in ("Starting compilation", "Loading serialized"):
        assert_trains_as_pytorch(
            Regression(), X, chosen=options().enableExecutableCaching(tmp_path)
        )
        assert message in capfd.readouterr().err


def test_stochastic_rounding_keeps_the_mean():
    def mean(is_stochastic):
        chosen = options()
        chosen.Precision.enableStochasticRounding(is_stochastic)
        return (
            infer(lambda _, x: x.half(), torch.full([9999], 2048.5), chosen=chosen).float().mean()
        )

    assert (mean(False), mean(True)) == (2048, pytest.approx(2048.5, abs=0.05))


@pytest.mark.parametrize(("partials", "total"), [(torch.float, 2050), (torch.half, 2048)])
def test_half_partials_round_the_running_sum(partials, total):
    x, chosen = torch.zeros(1, 64, dtype=torch.half), options()
    x[0, 0], x[0, 16], x[0, 32] = 2048, 1, 1
    chosen.Precision.setPartialsType(partials)
    assert infer(lambda _, x, y: x @ y.t(), x, torch.ones_like(x), chosen=chosen) == total


def test_floating_point_exceptions_name_the_op():
    chosen = options()
    chosen.Precision.enableFloatingPointExceptions(True)
    with pytest.raises(poptorch.Error, match=f"sqrt in {__file__}"):
        infer(lambda _, x: x.sqrt(), X, chosen=chosen)


def test_synthetic_data_replaces_the_inputs():
    found = infer(lambda _, x: x * 1, torch.zeros(9999), chosen=options().enableSyntheticData(True))
    assert found.std() == pytest.approx(1, abs=0.05)


def test_norms():
    x, norm = torch.randn(2, 4, 50), nn.GroupNorm(2, 4)

    def run(x, chosen):
        return poptorch.inferenceModel(norm, chosen)(x)

    errors = [
        (run(x + 500, options().enableStableNorm(on)) - norm(x)).abs().max() for on in (True, False)
    ]
    assert errors[0] < 1e-3 < errors[1]
    strided = run(x, with_popart(options(), groupNormStridedChannelGrouping=True))
    torch.testing.assert_close(strided, norm(x[:, [0, 2, 1, 3]])[:, [0, 2, 1, 3]].detach())
