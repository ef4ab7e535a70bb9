"""A few seeds of each family of corner cases, and what a wider search has found."""

import numpy as np
import pytest
from corner_families import FAMILIES
from corners import describe, drawn, judge
from onnx_cases import case, check, floats, i64, single, table

import tremula

SEEDS = range(40)


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name):
    agreed = 0
    for seed in SEEDS:
        proto, inputs = drawn(name, seed)
        verdict, results = judge(proto, inputs)
        is_sound = verdict in ("agrees", "invalid", "unchecked")
        assert is_sound, f"{verdict} at seed {seed}: {describe(proto, inputs, results)}"
        agreed += verdict == "agrees"
    assert agreed > len(SEEDS) / 2


@table([case("LRN", 13, floats(2, 1, 4, 0), size=3), case("ArgMin", 13, floats(2, 0, 0), axis=-1)])
def test_an_empty_result_needs_no_elements(proto, inputs, oracle):
    check(proto, inputs, oracle)


X, TABLE = floats(2, 3), floats(4, 1)
LAYER = [floats(2, 1, 3), floats(1, 2, 3), floats(1, 2, 2), None]


@pytest.mark.parametrize(
    ("op", "operands"),
    [
        *(("Gather", [X, i64([index])]) for index in [2, -3, 2**32]),
        ("GatherElements", [X, i64([[0, 2]])]),
        ("GatherND", [X, i64([[0, 3]])]),
        ("ScatterElements", [X, i64([[-3]]), floats(1, 1)]),
        ("ScatterND", [X, i64([[0, 3]]), floats(1)]),
        ("NegativeLogLikelihoodLoss", [X, i64([0, 3])]),
        ("RotaryEmbedding", [floats(1, 1, 1, 2), TABLE, TABLE, i64([[-1]])]),
        *(("RNN", [*LAYER, np.array([length], "int32")]) for length in [-1, 3]),
    ],
)
def test_an_index_out_of_range_fails_the_run(op, operands):
    proto, inputs = single(op, 23, *operands)
    with pytest.raises(tremula.Error, match="out of range"):
        tremula.Session(proto).run(inputs)
