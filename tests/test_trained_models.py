"""What a trainer takes for weights, the heads that it attaches, and the models that it exports."""

import json
import re

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from small_models import declare, make_model
from training_models import (
    convolutional,
    images,
    in_onnxruntime,
    linear,
    node,
    normal,
    rows,
    trainer,
)

import tremula

ANGLES = np.arange(8)[:, None] * np.array([1, 0.1, 0.01])


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("scale", 0.5, "scalar"),
        ("scale", [0.5], "scalar"),
        ("attention.bias", np.tril(np.ones((8, 3))), "mask"),
        ("mask", [0, 0, -1e4], "huge"),
        ("table", np.sin(ANGLES), "positions"),
        ("table", np.cos(ANGLES), "positions"),
        ("onnx::Mul_7", [0.2, 0.3, 0.4], "exporter"),
        ("where_1", np.zeros((8, 3)), "exporter"),
    ],
)
def test_constants_are_trained_only_on_request(name, value, reason, capfd):
    value = np.array(value, np.float32)
    model = linear([node("Add", ["doubled", name], ["logits"])], {name: value})
    model.graph.node.insert(1, node("Add", ["sum", "sum"], ["doubled"]))
    plain, forced = trainer(model), trainer(model, train=[name])
    assert plain.trainable == ["fc.weight", "fc.bias"]
    assert reason in plain.untrained[name]
    assert capfd.readouterr().err.count(f'a train pattern matches them: "{name}"') == 1
    forced.step(rows(8))
    assert forced.trainable == ["fc.weight", "fc.bias", name]


def marked(model, marks):
    model.metadata_props.add(key="tremula.requires_grad", value=json.dumps(marks))
    return model


def test_marks_outrank_looks_and_patterns_outrank_marks(capfd):
    model = linear([node("Mul", ["sum", "gain"], ["logits"])], {"gain": np.float32(2)})
    model = marked(model, {"gain": True, "fc.bias": False})
    trained = trainer(model)
    assert trained.trainable == ["fc.weight", "gain"]
    assert "buffer" in trained.untrained["fc.bias"]
    assert trainer(model, freeze="gain", train="fc.bias").trainable == ["fc.weight", "fc.bias"]
    assert capfd.readouterr().err == ""
    with pytest.raises(tremula.Error, match="true or false"):
        trainer(marked(linear(), ["gain"]))


def test_a_new_head_does_not_inherit_the_marks_of_an_old_one(tmp_path):
    model = linear([node("Mul", ["sum", "head.bias"], ["logits"])], normal(0, head_bias=(3,)))
    trained = trainer(marked(model, {"head.bias": False}), head=tremula.LinearHead("sum", 3))
    trained.export(tmp_path / "tuned.onnx")
    assert "head.bias" in trained.trainable
    assert "head.bias" in trainer(tmp_path / "tuned.onnx").trainable


def test_initializers_of_subgraphs_are_listed_as_untrained(capfd):
    def branch(name):
        bias = onnx.numpy_helper.from_array(np.ones(3, np.float32), name)
        nodes = [node("Add", ["sum", name], ["y"])]
        return onnx.helper.make_graph(nodes, name, [], [declare("y", "float32", None)], [bias])

    choice = node("If", ["on"], ["logits"], then_branch=branch("a"), else_branch=branch("b"))
    untrained = trainer(linear([choice], {"on": np.True_})).untrained
    assert untrained == dict.fromkeys("ab", "it is inside a subgraph")
    assert "inside subgraphs are not trained" in capfd.readouterr().err


def test_a_batch_norm_that_is_applied_twice_is_not_taken_for_merged(capfd):
    model = convolutional()
    weights = model.graph.node[1].input[1:]
    again = node("BatchNormalization", ["normed", *weights], ["twice", "m", "v"], training_mode=1)
    model.graph.node[2].input[0] = "twice"
    model.graph.node.insert(2, again)
    trainer(model)
    assert capfd.readouterr().err == ""


def test_a_learned_table_is_trained_though_it_has_lost_its_name():
    nodes = [node("Relu", ["sum"], ["hidden"]), node("Add", ["hidden", "val_9"], ["logits"])]
    assert "val_9" in trainer(linear(nodes, {"val_9": normal(0, x=(8, 3))["x"]})).trainable


def test_statistics_settings_and_frozen_weights_are_not_trained(tmp_path):
    trained = trainer(convolutional(), freeze=["*"], train=["fc.*"])
    trained.step(images(6))
    assert trained.trainable == ["fc.weight", "fc.bias"]
    assert sorted(trained.weights()) == ["fc.bias", "fc.weight", "norm.mean", "norm.var"]
    assert trained.untrained["conv.weight"] == "it is frozen"
    assert trained.untrained["ratio"] == "no gradient reaches it"
    trained.export(tmp_path / "tuned.onnx")
    assert (
        onnx.load(tmp_path / "tuned.onnx").graph.initializer[0]
        == convolutional().graph.initializer[0]
    )


def test_detach_stops_the_gradient():
    nodes = [
        node("Detach", ["sum"], ["fixed"], domain="ai.graphcore"),
        node("Mul", ["fixed", "gain"], ["logits"]),
    ]
    trained = trainer(linear(nodes, {"gain": np.ones(3, np.float32)}))
    trained.step(rows(4))
    assert trained.trainable == ["gain"]


def test_merged_and_folded_exports_are_warned_of(capfd):
    trainer(convolutional())
    assert capfd.readouterr().err == ""
    nodes = [
        node("Identity", ["ones"], ["alias"]),
        node("LayerNormalization", ["sum", "ones"], ["once"]),
        node("LayerNormalization", ["once", "alias"], ["logits"]),
    ]
    trainer(linear(nodes, {"ones": np.ones(3, np.float32)}))
    assert 'merged equal weights, which will now stay equal: "ones"' in capfd.readouterr().err
    folded = convolutional()
    folded.graph.initializer[0].name = folded.graph.node[0].input[1] = "onnx::Conv_9"
    trainer(folded)
    assert "folded batch norm" in capfd.readouterr().err


def test_weights_behind_quantisation_are_warned_of(capfd):
    nodes = [
        node("QuantizeLinear", ["sum", "step"], ["steps"]),
        node("DequantizeLinear", ["steps", "step"], ["rounded"]),
        node("Add", ["rounded", "last.bias"], ["logits"]),
    ]
    trained = trainer(linear(nodes, {"step": np.float32(0.1)} | normal(0, last_bias=(3,))))
    assert trained.trainable == ["last.bias"]
    assert re.search('through quantisation.*"fc.weight"', capfd.readouterr().err)


@pytest.mark.parametrize(("op", "slope"), [("LeakyRelu", 0.01), ("Elu", 1), ("Selu", 1.7580993)])
def test_an_activation_has_its_left_slope_at_zero(op, slope):
    model = linear([node(op, ["sum"], ["logits"])], {"fc.bias": np.zeros(3, np.float32)})
    trained = trainer(model, tremula.SGD(1), tremula.MSE("logits"))
    trained.step({"x": np.zeros((1, 4), np.float32), "labels": np.full((1, 3), 1.5, np.float32)})
    assert_allclose(trained.weights()["fc.bias"], [slope] * 3, rtol=1e-6)


def test_a_capped_attention_trains_with_a_row_that_is_masked_throughout():
    nodes = [
        node("Reshape", ["sum", "heads"], ["q"]),
        node("Attention", ["q", "q", "q", "mask"], ["blend"], softcap=5.0),
        node("Reshape", ["blend", "flat"], ["logits"]),
    ]
    shapes = {"heads": np.array([1, 1, 2, 3]), "flat": np.array([2, 3])}
    model = linear(nodes, shapes | {"mask": np.float32([[0, 0], [-np.inf, -np.inf]])})
    model.opset_import[0].version = 23
    trained = trainer(model)
    before = trained.weights()["fc.bias"]
    trained.step(rows(2))
    assert (trained.weights()["fc.bias"] != before).all()


def test_statistics_that_cannot_be_updated_are_refused():
    model = convolutional()
    model.graph.node[1].input[3] = "alias"
    model.graph.node.insert(0, node("Identity", ["norm.bias"], ["alias"]))
    with pytest.raises(tremula.Error, match=r'cannot update "norm\.bias"'):
        trainer(model)


@pytest.mark.parametrize("opset", [9, 11])
def test_early_opsets_train_dropout_and_batch_norm(tmp_path, opset):
    model, batch = convolutional(), images(6)
    norm, dropout = model.graph.node[1], model.graph.node[4]
    del norm.attribute[:], dropout.input[1:], model.graph.initializer[-2:]
    norm.output.extend(["batch_mean", "batch_var"])
    model.opset_import[0].version = opset
    trained = trainer(model, tremula.SGD(0))
    assert trained.step(batch) != trained.step(batch)
    assert trained.weights()["norm.mean"].all()
    trained.export(tmp_path / "tuned.onnx")
    found = in_onnxruntime(tmp_path / "tuned.onnx", {"x": batch["x"]})
    assert_allclose(found, trained.predict(batch)["logits"], atol=1e-4)


def test_dropout_trains_in_a_branch():
    def branch(*nodes):
        return onnx.helper.make_graph(nodes, "branch", [], [declare("y", "float32", None)])

    dropping = branch(node("Dropout", ["sum", "ratio", "on"], ["y"]))
    plain = branch(node("Identity", ["sum"], ["y"]))
    choice = node("If", ["drops"], ["logits"], then_branch=dropping, else_branch=plain)
    model = linear([choice], {"ratio": np.float32(0.5), "on": np.True_})
    model.graph.input.append(declare("drops", "bool", [1]))
    trained = trainer(model, tremula.SGD(0))
    on, off = (rows(32) | {"drops": [drops]} for drops in [True, False])
    assert trained.step(on) != trained.step(on)
    assert trained.step(off) == pytest.approx(trained.evaluate(on))


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_an_export_infers_as_the_trainer_predicts(tmp_path, external, precision):
    source, tuned, batch = tmp_path / "source.onnx", tmp_path / "tuned.onnx", images(6)
    onnx.save(convolutional(), source, save_as_external_data=external, size_threshold=100)
    with pytest.raises(tremula.Error, match="training mode"):
        tremula.Session(source).run({"x": batch["x"]})
    trained = trainer(source, options=tremula.Options(precision=precision))
    for _ in range(5):
        trained.step(batch)
    trained.export(tuned)
    assert (tmp_path / "tuned.onnx.data").exists() == external
    onnx.checker.check_model(tuned, full_check=True)
    expected, x = trained.predict(batch)["logits"], {"x": batch["x"]}
    tolerance = 1e-4 if precision == "float32" else 5e-2
    assert_allclose(in_onnxruntime(tuned, x), expected, atol=tolerance)
    assert_allclose(tremula.Session(tuned).run(x)["logits"], expected, atol=tolerance)


def test_an_export_can_replace_its_source(tmp_path):
    path, batch = tmp_path / "model.onnx", images(6)
    onnx.save(convolutional(), path, save_as_external_data=True, location="model.onnx.data")
    trained = trainer(path, freeze="fc.weight")
    trained.export(path)
    trained.step(batch)
    trained.export(path)
    found = in_onnxruntime(path, {"x": batch["x"]})
    assert_allclose(found, trained.predict(batch)["logits"], atol=1e-4)


def encoder(opset):
    inputs = [declare(name, "int64", ["batch", "length"]) for name in ["ids", "mask"]]
    nodes = [
        node("Gather", ["table", "ids"], ["hidden"]),
        node("Mul", ["hidden", "old"], ["logits"]),
    ]
    logits = declare("logits", "float32", ["batch", "length", 6])
    model = make_model(nodes, inputs, [logits], normal(0, table=(9, 6), old=(6,)))
    model.opset_import[0].version = opset
    return model


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        ({}, lambda hidden: hidden),
        ({"pool": "first"}, lambda hidden: hidden[:, 0]),
        ({"pool": "mean"}, lambda hidden: hidden.mean(axis=1)),
        ({"pool": "mean", "mask": "mask"}, lambda hidden: hidden[:, :3].mean(axis=1)),
    ],
)
def test_a_head_replaces_the_outputs(tmp_path, capfd, opset, pooling, pool):
    inputs = {"ids": np.arange(8).reshape(2, 4), "mask": np.array([[1, 1, 1, 0]] * 2)}
    trained = trainer(encoder(opset), head=tremula.LinearHead("hidden", 2, **pooling))
    assert trained.trainable == ["table", "head.weight", "head.bias"]
    assert capfd.readouterr().err == ""
    trained.step(inputs | {"labels": np.ones((2,) if pooling else (2, 4), int)})
    table, weight, bias = trained.weights().values()
    expected = pool(table[inputs["ids"]]) @ weight.T + bias
    assert_allclose(trained.predict(inputs)["logits"], expected, atol=1e-6)
    trained.export(tmp_path / "tuned.onnx")
    onnx.checker.check_model(tmp_path / "tuned.onnx", full_check=True)
    assert_allclose(in_onnxruntime(tmp_path / "tuned.onnx", inputs), expected, atol=1e-6)


def test_a_head_pools_images_and_follows_the_seed():
    head = tremula.LinearHead("features", 3, pool="mean")
    first, again, other = (
        trainer(convolutional(), head=head, options=tremula.Options(seed=seed))
        for seed in [0, 0, 1]
    )
    assert_array_equal(first.weights()["head.weight"], again.weights()["head.weight"])
    assert (first.weights()["head.weight"] != other.weights()["head.weight"]).all()
    assert first.step(images(6)) > 0


def test_an_image_of_classes_has_them_along_class_axis():
    loss = tremula.CrossEntropy("features", class_axis=1)
    batch = images(2) | {"labels": np.full((2, 5, 5), 4)}
    with pytest.raises(tremula.Error, match=r"row 0 .* classes 0 to 3"):
        trainer(convolutional(), loss=loss).step(batch)
