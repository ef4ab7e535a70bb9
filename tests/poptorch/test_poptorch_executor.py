"""Executors: the layout of batches, output modes, weights, the life cycle and exported files."""

import contextlib
import copy
import io
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch_models import Function, Regression, assert_same_weights, eager_step, infer, options

import poptorch
from poptorch import OutputMode
from poptorch._device import Device
from poptorch._export import Exported
from tests.profiles import written

X = torch.linspace(-1, 1, 32).view(4, 8)


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (OutputMode.All, range(16)),
        (OutputMode.Default, [14, 15]),
        (OutputMode.Final, [14, 15]),
        (OutputMode.Sum, [56, 64]),
        (OutputMode.EveryN, [4, 5, 6, 7, 12, 13, 14, 15]),
    ],
)
def test_output_modes(mode, expected):
    def forward(self, x):
        return x, x[0] * 1, poptorch.identity_loss(self.w * x, "sum")

    model = Function(forward, w=nn.Parameter(torch.ones(1)))
    chosen = options(iterations=4, accumulation=2, replicas=2).outputMode(mode, 2)
    rows, scalars, _ = poptorch.trainingModel(model, chosen)(
        torch.arange(16.0).repeat_interleave(3)
    )
    assert scalars.tolist() == list(expected)
    assert rows.equal(scalars.repeat_interleave(3))


def test_batches_must_divide():
    assert infer(lambda _, x: x.sum(), X).shape == ()
    for x in (X[:3], X[0, 0]):
        with pytest.raises(AssertionError, match="Invalid batch dimension"):
            infer(lambda _, x: x, x, chosen=options(iterations=2))
    with pytest.raises(poptorch.Error, match="gradient accumulation"):
        poptorch.inferenceModel(Regression(), options(accumulation=2))


def test_a_result_is_a_plain_tensor_without_backward():
    _, loss = poptorch.trainingModel(Regression())(X)
    with pytest.raises(poptorch.Error, match="backward"):
        loss.backward()
    assert (f"{loss:.3f}", repr(loss)[:7]) == (f"{loss.item():.3f}", "tensor(")
    assert {type(x) for x in (loss + 1, copy.deepcopy(loss), pickle.loads(pickle.dumps(loss)))} == {
        torch.Tensor
    }


def trained_once():
    model = Regression()
    reference, held = copy.deepcopy(model), model.layers[0][0].weight
    executor = poptorch.trainingModel(model)
    executor(X)
    eager_step(reference, torch.optim.SGD(reference.parameters(), 0.01), X)
    return executor, reference, held


def saved_and_loaded(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "read",
    [
        lambda model: model.state_dict()["layers.0.0.weight"],
        lambda model: model.layers[0][0].weight.data,
        lambda model: torch.stack(list(model.parameters())[::2]),
        lambda model: torch.tensor(model.layers[0][0].weight),
        lambda model: torch.asarray(next(model.parameters()), copy=True, requires_grad=False),
        lambda model: nn.Parameter(model.layers[0][0].weight),
        lambda model: infer(lambda _, x: model(x)[0], X),
        lambda model: model(X)[0],
        lambda model: copy.deepcopy(model).layers[0][0].weight,
        lambda model: saved_and_loaded(model).layers[0][0].weight,
        lambda model: poptorch.inferenceModel(model)(X)[0],
    ],
)
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_any_use_on_the_host_sees_the_trained_weights(read):
    executor, reference, held = trained_once()
    torch.testing.assert_close(read(executor.model), read(reference))
    assert held is executor.layers[0][0].weight
    assert type(held) is nn.Parameter


def test_training_alone_copies_no_weights(monkeypatch):
    executor, reference, held = trained_once()
    with monkeypatch.context() as patch:
        patch.delattr(Device, "read_into")
        patch.delattr(Device, "write")
        executor(X)
        assert (held.shape, held.grad) == ((8, 8), None)
    eager_step(reference, torch.optim.SGD(reference.parameters(), 0.01), X)
    del executor
    torch.testing.assert_close(held, reference.layers[0][0].weight)


def test_inference_follows_training_but_not_edits_on_the_host():
    training, _, weight = trained_once()
    inference = poptorch.inferenceModel(training)
    for _ in range(2):
        torch.testing.assert_close(found := inference(X)[1], training(X)[1])
    before = inference(X)[1]
    assert before < found
    weight.data.zero_()
    assert inference(X)[1] == before
    inference.copyWeightsToDevice()
    torch.testing.assert_close(inference(X)[1], training.model(X)[1].detach())
    training.copyWeightsToHost()
    assert weight.all()


def test_named_buffers_are_copied_alone():
    model = Function(lambda self, x: x + self.a + self.b, a=torch.zeros(1), b=torch.zeros(1))
    executor = poptorch.inferenceModel(model, poptorch.Options().updatableNamedBuffers(["a"]))
    executor.compile(torch.zeros(1))
    model.a, model.b = torch.ones(1), torch.ones(1)
    executor.copyNamedBuffersToDevice()
    assert executor(torch.zeros(1)) == 1


def test_life_cycle():
    model, events = Regression(), []
    executor = poptorch.trainingModel(model)
    for name in ("copyWeightsToHost", "copyWeightsToDevice", "attachToDevice", "getTensorNames"):
        with pytest.raises(poptorch.Error, match="not been compiled"):
            getattr(executor, name)()
    with pytest.raises(RuntimeError, match="already been wrapped"):
        poptorch.trainingModel(model)
    with (
        poptorch.registerPreCompileHook(lambda: events.append(executor.isCompiled())),
        poptorch.registerPostCompileHook(lambda: events.append(executor.isCompiled())),
    ):
        first = executor(X)[1]
    assert events == [False, True]
    with pytest.raises(poptorch.Error, match="already attached"):
        executor.attachToDevice()
    executor.detachFromDevice()
    with pytest.raises(poptorch.Error, match="not attached"):
        executor.detachFromDevice()
    second = executor(X)[1]
    assert executor.isAttachedToDevice()
    executor.destroy()
    assert not executor.isCompiled()
    assert poptorch.trainingModel(model)(X)[1] < second < first


def test_an_offline_target_compiles_but_does_not_run():
    executor = poptorch.inferenceModel(Regression(), poptorch.Options().useOfflineIpuTarget())
    executor.compile(X)
    assert executor.isCompiled()
    with pytest.raises(AssertionError, match="offline device"):
        executor(X)


def test_timers():
    executor = poptorch.inferenceModel(Regression(), poptorch.Options().logCycleCount(True))
    executor(X)
    parts = executor.getHostIpuLatency(), executor.getComputeLatency(), executor.getIpuHostLatency()
    assert sum(part[2] for part in parts) == pytest.approx(executor.getLatency()[2])
    assert executor.cycleCount() > 0 < executor.compilationTime().total_seconds()


@pytest.mark.parametrize("replicas", [1, 2])
def test_each_micro_batch_has_its_own_latency(replicas):
    executor = poptorch.inferenceModel(Regression(), options(iterations=3, replicas=replicas))
    executor.compile(X.repeat(3, 1))
    with pytest.raises(poptorch.Error, match="has not run yet"):
        executor.getLatency()
    executor(X.repeat(3, 1))
    counters = executor.getPerfCounters()
    (starts,), ends = counters["input"], map(max, *counters["output_complete"])
    seconds = [end - start for start, end in zip(starts, ends, strict=True)]
    assert len(seconds) == 3
    assert executor.getLatency() == pytest.approx((min(seconds), max(seconds), sum(seconds) / 3))
    assert 0 < executor.getComputeLatency()[2] < executor.getLatency()[2]


def test_profiling_writes_a_folder_for_each_model(tmp_path):
    poptorch.trainingModel(Regression(), options().enableProfiling(tmp_path))(X)
    poptorch.inferenceModel(Regression(), options().enableProfiling(tmp_path).modelName("mine"))(X)
    for folder, passes in [("training", 3), ("mine", 1)]:
        layers = {layer["name"]: layer for layer in written(tmp_path / folder)["layers"]}
        assert layers["layers.1.0"]["flops"] == passes * 2 * 4 * 8 * 8
    by_line = options().enableProfiling(tmp_path).disableModuleNamescope()
    poptorch.inferenceModel(Regression(), by_line)(X)
    (products,) = (layer for layer in written(tmp_path / "inference")["layers"] if layer["flops"])
    assert re.search(r"torch_models\.py:\d+$", products["name"])


@pytest.mark.parametrize("is_wanted", [True, False])
def test_a_terminal_shows_progress(capsys, monkeypatch, is_wanted):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    infer(lambda _, x: x + 1, X, chosen=poptorch.Options().showCompilationProgressBar(is_wanted))
    assert (
        bool(re.search(r"Graph compilation: \[#+\] [\d.]+ s, done", capsys.readouterr().err))
        == is_wanted
    )


def test_anchors():
    model, name = Regression(), "layers.0.0.bias"
    chosen, reference = poptorch.Options(), copy.deepcopy(model)
    for prefix in ("", "Gradient___", "UpdatedVar___"):
        chosen.anchorTensor(prefix, prefix + name)
    executor = poptorch.trainingModel(model, chosen)
    executor(X)
    reference(X)[1].backward()
    bias = reference.get_parameter(name)
    expected = {"": bias, "Gradient___": bias.grad, "UpdatedVar___": bias - 0.01 * bias.grad}
    torch.testing.assert_close({key: executor.getAnchoredTensor(key) for key in expected}, expected)
    assert {prefix + name for prefix in expected} <= set(executor.getTensorNames())
    with pytest.raises(poptorch.Error, match="cannot anchor nothing"):
        poptorch.trainingModel(reference, poptorch.Options().anchorTensor("x", "nothing"))(X)


def with_dropout():
    model = Regression()
    model.layers.append(nn.Dropout())
    return poptorch.trainingModel(model, options(2), poptorch.optim.Adam(model.parameters()))


def test_a_saved_executor_carries_on_exactly(tmp_path):
    executor = with_dropout()
    executor(X)
    executor.save(tmp_path / "step")
    loaded = poptorch.load(tmp_path / "step", lambda chosen: chosen.outputMode(OutputMode.All))
    assert loaded.isCompiled()
    assert loaded(X)[1][-1] == executor(X)[1]
    assert_same_weights(loaded, executor, atol=0)
    assert [path.name for path in tmp_path.iterdir()] == ["step"]


def test_an_executable_of_the_first_version_carries_on_training():
    """It was saved after one step, from weights of zero."""
    reference = Regression(depth=1)
    for weight in reference.parameters():
        nn.init.zeros_(weight)
    optimizer = torch.optim.SGD(reference.parameters(), 0.1, 0.9)
    loaded = poptorch.load(Path(__file__).parents[1] / "data" / "poptorch-v1.poptorch")
    assert loaded.isCompiled()
    loaded(X)
    for _ in range(2):
        eager_step(reference, optimizer, X)
    assert_same_weights(loaded, reference)


def test_an_executable_without_its_model(tmp_path):
    path = tmp_path / "step"
    poptorch.inferenceModel(Regression()).compileAndExport(path, X, export_model=False)
    with pytest.raises(AssertionError, match="without its model"):
        poptorch.load(path)
    model = Regression()
    expected, model.forward = model(X), lambda x: None
    executor = poptorch.inferenceModel(model)
    executor.loadExecutable(path)
    torch.testing.assert_close(executor(X), expected)
    with pytest.raises(poptorch.Error, match="not exported for training"):
        poptorch.trainingModel(model).loadExecutable(path)
    with pytest.raises(poptorch.Error, match="has the shape"):
        poptorch.inferenceModel(Regression(width=4)).loadExecutable(path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(poptorch.Error, match="damaged"):
        poptorch.load(path)


def test_no_damage_to_an_executable_goes_unnoticed(tmp_path):
    path = tmp_path / "step"
    poptorch.inferenceModel(nn.ReLU()).compileAndExport(path, X, export_model=False)
    whole, expected = path.read_bytes(), Exported(path)._contents
    for index, byte in enumerate(whole):
        for damaged in [whole[:index], whole[:index] + bytes([byte ^ 1]) + whole[index + 1 :]]:
            path.unlink()
            path.write_bytes(damaged)
            # A few bytes, such as the length of a frame, have no bearing on the contents.
            with contextlib.suppress(poptorch.Error):
                assert Exported(path)._contents == expected


def test_a_foreign_pickle_is_refused_without_being_run(tmp_path):
    class Foreign:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "step").write_bytes(pickle.dumps(Foreign(), protocol=4))
    with pytest.raises(poptorch.Error, match="not an executable"):
        poptorch.load(tmp_path / "step")
    assert not (tmp_path / "ran").exists()


def test_the_random_state_can_be_set():
    executor = poptorch.inferenceModel(nn.Dropout())
    first = executor(X)
    state, second = executor.rng_state, executor(X)
    executor.rng_state = state
    assert executor(X).equal(second)
    assert not first.equal(second)


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[2] / "docs" / "poptorch.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
