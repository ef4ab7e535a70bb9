"""Pretrained models after ONNX Runtime's optimizers and quantisers, which leave its own ops."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.fusion_options import FusionOptions
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.decoder import decoder_path, generate
from benchmarks.engines import load_onnxruntime, load_tremula, relative_error
from benchmarks.models import MODELS

THREADS = 2
MINILM = MODELS["minilm"]


def both(path, ops):
    """Runs of a model that must contain `ops`."""
    assert set(ops.split()) <= {node.op_type for node in onnx.load(path).graph.node}
    return [load(path, THREADS) for load in (load_tremula, load_onnxruntime)]


def errors(runs, sizes):
    texts = [MINILM.inputs(batch, length) for batch, length in sizes]
    for text in texts:
        text["attention_mask"][1:, -3:] = 0
    return [relative_error(*(run(text) for run in runs)) for text in texts]


def fuse(source, target, kind, **settings):
    options = FusionOptions(kind)
    vars(options).update(settings)
    optimize_model(str(source), kind, opt_level=0, optimization_options=options).save_model_to_file(
        str(target)
    )
    return target


def save_as_run(source, target):
    """The graph that a session of ONNX Runtime runs, less its layouts for one kind of CPU."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options)
    return target


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    return fuse(MINILM.path(), tmp_path_factory.mktemp("minilm") / "fused.onnx", "bert")


def test_minilm_after_the_transformer_optimizer(fused):
    runs = both(fused, "EmbedLayerNormalization Attention SkipLayerNormalization BiasGelu")
    assert max(errors(runs, [(1, 1), (3, 17), (2, 128)])) < 1e-4


def test_minilm_with_multi_head_attention(tmp_path):
    settings = {"use_multi_head_attention": True, "enable_gelu_approximation": True}
    path = fuse(MINILM.path(), tmp_path / "m.onnx", "bert", **settings)
    assert max(errors(both(path, "MultiHeadAttention FastGelu"), [(3, 17)])) < 1e-4


def test_minilm_with_weights_of_four_bits(tmp_path):
    operators = ("MatMul", "Gather")
    source = onnx.version_converter.convert_version(onnx.load(MINILM.path()), 21)
    quantiser = MatMulNBitsQuantizer(source, block_size=32, op_types_to_quantize=operators)
    quantiser.process()
    quantiser.model.save_model_to_file(str(tmp_path / "m.onnx"))
    runs = both(tmp_path / "m.onnx", "MatMulNBits GatherBlockQuantized")
    assert max(errors(runs, [(1, 1), (3, 17)])) < 1e-4


def test_minilm_fused_and_quantised(fused, tmp_path):
    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(fused, tmp_path / "q.onnx", reduce_range=True, extra_options=options)
    path = save_as_run(tmp_path / "q.onnx", tmp_path / "m.onnx")
    runs = both(path, "QAttention DynamicQuantizeMatMul QEmbedLayerNormalization")
    # One value that rounds to the other side of a step changes all that follows.
    found = errors(runs, [(1, length) for length in range(1, 10)])
    assert np.median(found) < 1e-5
    assert max(found) < 0.05


def test_the_decoder_as_onnx_runtime_runs_it(tmp_path):
    ours, theirs = both(save_as_run(decoder_path(), tmp_path / "m.onnx"), "FusedMatMul")
    assert generate(ours, 16) == generate(theirs, 16)
