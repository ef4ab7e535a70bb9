"""Attention, position embeddings and recurrent layers."""

import numpy as np
import pytest
from onnx_cases import case, check, floats, i64, indices, reference, single, table

import tremula

Q, K, V = floats(2, 4, 3, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 6)
PAST = [floats(2, 2, 2, 8), floats(2, 2, 2, 6)]
ONE_ROW_HIDDEN = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]], bool)

ATTENTION = [
    case("Attention", 23, Q, K, V),
    case("Attention", 23, Q, K, V, floats(2, 1, 3, 5), scale=0.5, softcap=2.0),
    case("Attention", 23, Q, K, V, ONE_ROW_HIDDEN, oracle=reference),
    case("Attention", 23, Q, K, V, None, *PAST, is_causal=1, outputs=3, oracle=reference),
    case("Attention", 24, Q, K, V, None, None, None, i64([2, 5]), is_causal=1, oracle=reference),
    case(
        "Attention", 23, *[floats(2, 3, 8, seed=n) for n in range(3)], q_num_heads=2, kv_num_heads=2
    ),
    *(
        case(
            "RotaryEmbedding",
            23,
            Q,
            *cache,
            indices(0, 9, 2, 3),
            rotary_embedding_dim=4,
            interleaved=n,
        )
        for cache in [(floats(9, 2), floats(9, 2, seed=1))]
        for n in [0, 1]
    ),
]

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def recurrent(op, direction, lengths=None, opset=14, **attributes):
    """A layer of size 2 over 4 steps of a batch of 3, with every optional input."""
    count, width = 1 + (direction == "bidirectional"), 2 * GATES[op]
    operands = [floats(4, 3, 5), floats(count, width, 5), floats(count, width, 2)]
    operands += [floats(count, 2 * width), lengths, floats(count, 3, 2)]
    if op == "LSTM":
        operands += [floats(count, 3, 2, seed=1), floats(count, 6)]
    outputs = 2 + (op == "LSTM")
    return case(
        op, opset, *operands, direction=direction, hidden_size=2, outputs=outputs, **attributes
    )


RECURRENT = [
    *(recurrent(op, direction) for op in GATES for direction in ["forward", "reverse"]),
    *(recurrent(op, "bidirectional", np.array([4, 1, 3], "int32"), opset=7) for op in GATES),
    *(recurrent(op, "forward", clip=0.5) for op in GATES),
    *(recurrent(op, "bidirectional", np.array([4, 0, 3], "int32")) for op in GATES),
    recurrent(
        "RNN",
        "bidirectional",
        activations=["Tanh", "LeakyRelu"],
        activation_alpha=[0.9, 0.2],
        activation_beta=[0.0, 0.0],
    ),
    recurrent("GRU", "forward", linear_before_reset=1),
    recurrent("LSTM", "forward", input_forget=1),
    recurrent(
        "LSTM",
        "forward",
        activations=["HardSigmoid", "Softsign", "LeakyRelu"],
        activation_alpha=[0.3, 0.1],
        activation_beta=[0.4],
    ),
]


@table([*ATTENTION, *RECURRENT])
def test_op(proto, inputs, oracle):
    check(proto, inputs, oracle)


@pytest.mark.parametrize(
    ("case", "problem"),
    [
        (single("Attention", 24, Q, K, V, floats(3, 1)), "ambiguous"),
        (single("ReverseSequence", 10, floats(3, 2), i64([1, -1])), "out of range"),
    ],
)
def test_what_has_no_one_meaning_is_refused(case, problem):
    proto, inputs = case
    with pytest.raises(tremula.Error, match=problem):
        tremula.Session(proto).run(inputs)
