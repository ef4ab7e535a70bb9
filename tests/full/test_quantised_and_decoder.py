"""A quantised encoder and a decoder with a key-value cache, beside ONNX Runtime.

Quantising at run time magnifies rounding: one value that falls on the other side of a step changes
all that follows. So two runtimes agree closely only where that does not happen, as on most short
texts. On long ones ONNX Runtime differs as much from itself at another level of optimisation.
"""

import numpy as np
import pytest

from benchmarks.decoder import decoder_path, generate
from benchmarks.engines import load_onnxruntime, load_tremula, relative_error
from benchmarks.models import MODELS, QUANTISED_MINILM

THREADS = 2


def both(path):
    return [load(path, THREADS) for load in (load_tremula, load_onnxruntime)]


@pytest.fixture(scope="module")
def quantised():
    return both(QUANTISED_MINILM.path())


def test_the_decoder_generates_the_same_tokens():
    ours, theirs = both(decoder_path())
    assert generate(ours, 128) == generate(theirs, 128)


def test_quantised_minilm_agrees_on_short_texts(quantised):
    texts = [QUANTISED_MINILM.inputs(length=length) for length in range(1, 12)]
    errors = [relative_error(*(run(text) for run in quantised)) for text in texts]
    assert np.median(errors) < 1e-5


def test_quantised_minilm_is_as_near_to_the_float_model_on_long_texts(quantised):
    exact = load_onnxruntime(MODELS["minilm"].path(), THREADS)
    texts = [QUANTISED_MINILM.inputs(batch=2, length=length) for length in range(30, 200, 20)]

    def states(run):
        return np.concatenate([run(text)["last_hidden_state"].ravel() for text in texts])

    ours, theirs = (np.linalg.norm(states(run) - states(exact)) for run in quantised)
    assert ours < 1.05 * theirs
