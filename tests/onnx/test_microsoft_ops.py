"""ONNX Runtime's own ops, which its optimizer and its quantiser leave in models."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from onnx_cases import (
    Fixed,
    case,
    check,
    f32,
    floats,
    i64,
    indices,
    onnx_runtime,
    positive,
    single,
    table,
)

import tremula

own = partial(case, domain="com.microsoft")


def op(name, *operands, **attributes):
    return own(name, 17, *operands, **attributes)


def i32(values):
    return np.array(values, "int32")


def byte_values(dtype, *shape):
    limits = np.iinfo(dtype)
    return indices(limits.min, limits.max + 1, *shape, dtype=dtype)


def instead(name, *operands, **attributes):
    """An oracle for an op that ONNX Runtime has only on GPUs: other ops on the same operands."""
    return lambda *_: onnx_runtime(*single(name, 17, *operands, **attributes))


X, ROW, OTHER_ROW = floats(2, 3, 8), floats(8), floats(8, seed=1)
SKIP, MATRIX = floats(2, 3, 8, seed=1), floats(8, 8)
TOKENS, SEGMENTS = indices(0, 9, 2, 3, dtype="int32"), indices(0, 2, 2, 3, dtype="int32")
TABLES, MASK = [floats(9, 8), floats(5, 8), floats(2, 8)], i32([[1, 1, 1], [1, 1, 0]])
IMAGE, FILTERS = floats(1, 2, 4, 4), Fixed(floats(3, 2, 3, 3))
GATE = onnx_runtime(*single("Gelu", 20, (X + ROW)[..., 4:].copy()))[0]

LAYERS = [
    *(op(name, X) for name in ["Gelu", "FastGelu", "QuickGelu"]),
    *(op(name, X, ROW) for name in ["BiasGelu", "FastGelu"]),
    op("QuickGelu", X, alpha=1.0),
    op("BiasAdd", X, ROW, SKIP, expect=X + ROW + SKIP),
    op("BiasSplitGelu", X, ROW, expect=(X + ROW)[..., :4] * GATE),
    op(
        "GemmFastGelu",
        *[X, MATRIX, ROW],
        oracle=instead("FastGelu", X @ MATRIX, ROW, domain="com.microsoft"),
    ),
    *(op("SkipLayerNormalization", X, skip, ROW, OTHER_ROW) for skip in [SKIP, SKIP[:1], SKIP[0]]),
    op("SkipLayerNormalization", X, SKIP, ROW, None, OTHER_ROW, epsilon=0.1, outputs=4),
    op("SkipSimplifiedLayerNormalization", X, SKIP, ROW, OTHER_ROW, epsilon=0.1, outputs=4),
    case("SimplifiedLayerNormalization", 14, X, ROW, epsilon=0.1, outputs=2),
    case("LayerNormalization", 11, X, floats(3, 8), floats(3, 8, seed=1), axis=1, outputs=3),
    op("EmbedLayerNormalization", TOKENS, SEGMENTS, *TABLES, ROW, OTHER_ROW, MASK, outputs=3),
    op(
        "EmbedLayerNormalization",
        *[TOKENS, None, *TABLES[:2], None, ROW, OTHER_ROW, None, i32([[4, 0, 2]])],
        outputs=2,
    ),
    *(
        op("FusedMatMul", floats(3, 3, 3, 3), floats(3, 3, 3, 3, seed=1), alpha=0.5, **flags)
        for flags in [
            {"transA": 1},
            {"transB": 1, "transBatchA": 1},
            {"transA": 1, "transBatchA": 1, "transBatchB": 1},
        ]
    ),
    op("TransposeMatMul", X, MATRIX, transB=1),
    op("FusedGemm", X[0], MATRIX, ROW, transB=1, activation="Relu"),
    op("FusedGemm", X[0], MATRIX, activation="LeakyRelu", activation_alpha=0.3),
    op("FusedConv", IMAGE, FILTERS, floats(3), floats(1, 3, 2, 2), activation="Tanh"),
    *(
        op("FusedConv", IMAGE, FILTERS, activation=name, activation_params=[-0.3, 0.4])
        for name in ["Clip", "HardSigmoid"]
    ),
]

WEIGHTS, BIAS = Fixed(floats(8, 24) / 2), Fixed(floats(24))
KEYS, VALUES = floats(2, 5, 8), floats(2, 5, 12)
PAST = [floats(2, 2, 4, 4), floats(2, 2, 4, 4, seed=1)]
PADDINGS = [None, i32([3, 1]), i32([3, 2, 1, 0]), MASK, indices(0, 2, 2, 3, 3, dtype="int32") | 1]


def attention(name, *operands, **attributes):
    return op(name, *operands, num_heads=2, **attributes)


ENCODERS = [
    *(
        attention("Attention", X, WEIGHTS, BIAS, mask, unidirectional=causal)
        for mask, causal in product(PADDINGS, [0, 1])
        if not (causal and mask is PADDINGS[2])
    ),
    attention(
        "Attention", X, WEIGHTS, BIAS, MASK, None, floats(1, 2, 3, 3), mask_filter_value=-2.0
    ),
    attention("Attention", X, WEIGHTS, BIAS, qkv_hidden_sizes=[6, 6, 12], scale=0.3),
    attention("Attention", X, WEIGHTS, BIAS, None, np.stack(PAST), unidirectional=1, outputs=2),
    attention("MultiHeadAttention", X, KEYS, VALUES, floats(28), i32([5, 2]), floats(2, 1, 3, 5)),
    attention("MultiHeadAttention", X, *PAST, BIAS, scale=0.2),
    attention("MultiHeadAttention", X, SKIP, -X, None, MASK, unidirectional=1),
    attention(
        "MultiHeadAttention", X, SKIP, -X, BIAS, None, None, *PAST, unidirectional=1, outputs=3
    ),
]

ANGLES = [np.cos(floats(12, 8)), np.sin(floats(12, 8))]


def grouped(new, held, counts, total, *others, packed=False, **attributes):
    """Four heads that share two of keys, for sequences that will have `counts` tokens."""
    batch = len(counts)
    parts = [floats(batch, new, 16 * heads, seed=n) for n, heads in enumerate([4, 2, 2])]
    parts = [np.concatenate(parts, 2), None, None] if packed else parts
    past = [None if held is None else floats(batch, 2, held, 16, seed=n) for n in range(2)]
    operands = [*parts, *past, i32(counts) - 1, i32(total), *others]
    return op(
        "GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, outputs=3, **attributes
    )


STEPS = [(4, 0, [4, 4], 4), (1, 5, [6, 6], 6), (1, 5, [3, 6], 6), (3, 4, [7], 7)]
STATE = floats(2, 2, 4, 4)

DECODERS = [
    *(
        grouped(*step, **attributes)
        for step in STEPS
        for attributes in [{}, {"local_window_size": 2}, {"softcap": 1.5, "smooth_softmax": 1}]
    ),
    *(grouped(*step, *ANGLES, packed=True, do_rotary=1) for step in STEPS),
    grouped(4, None, [4], 4, scale=0.1, causal=0),
    grouped(1, 5, [6], 6, *ANGLES, i64([[9]]), do_rotary=1, rotary_interleaved=1),
    grouped(3, 4, [7], 7, None, None, None, floats(1, 1, 3, 7), floats(4)),
    op("RotaryEmbedding", floats(2, 3, 32), indices(0, 12, 2, 3), *ANGLES),
    op("RotaryEmbedding", floats(2, 2, 3, 16), i64([5]), *ANGLES, interleaved=1),
    op(
        "RotaryEmbedding", floats(1, 3, 48), i64([2]), *ANGLES, num_heads=2, rotary_embedding_dim=16
    ),
    op(
        "CausalConvWithState",
        *[X, floats(3, 1, 3), floats(3), floats(2, 3, 4)],
        **{"dilation": 2, "activation": "silu", "outputs": 2},
    ),
    op(
        "LinearAttention",
        *[floats(2, 3, 16), SKIP / 2, X, STATE, -positive(2, 3, 2), positive(2, 3, 1) / 3],
        **{"q_num_heads": 4, "kv_num_heads": 2, "outputs": 2},
    ),
]


def few_bits(bits, depth, zeros=None, bias=None):
    blocks = -(-depth // 16)
    codes, scales = byte_values("uint8", 5, blocks, 2 * bits), floats(5 * blocks) / 2**bits
    points = {
        "packed": Fixed(byte_values("uint8", 5 * -(-blocks * bits // 8))),
        "float": Fixed(positive(5 * blocks)),
    }
    operands = [floats(2, 3, depth), Fixed(codes), Fixed(scales), points.get(zeros), None, bias]
    return op("MatMulNBits", *operands, K=depth, N=5, bits=bits, block_size=16)


BLOCKS = [
    *(few_bits(*row) for row in product([2, 4, 8], [32, 40], [None, "packed"])),
    few_bits(4, 48, "float", floats(5)),
    *(
        op(
            "MatMulBnb4",
            *[floats(2, 7), Fixed(byte_values("uint8", 18)), Fixed(positive(3))],
            **{"K": 7, "N": 5, "block_size": 16, "quant_type": kind},
        )
        for kind in [0, 1]
    ),
    *(
        op(
            "GatherBlockQuantized",
            *[Fixed(byte_values("uint8", 6, 4 * bits)), indices(-6, 6, 2, 3), floats(6, 2), zeros],
            **{"bits": bits, "block_size": 16},
        )
        for bits in [4, 8]
        for zeros in [None, byte_values("uint8", 6, bits // 4)]
    ),
]


def experts(tokens, bits=None, block=None, zeros=False, **attributes):
    """Two of five experts for each token."""
    operands = [floats(tokens, 32), floats(tokens, 5)]
    points = []
    for rows, depth in [(128 if "swiglu_fusion" in attributes else 64, 32), (32, 64)]:
        grid = [5, rows, *([depth // block] if block else [])]
        if bits:
            codes = byte_values("uint8", 5, rows, depth * bits // 8)
            operands += [Fixed(codes), Fixed(floats(*grid) / 2**bits / 2)]
            points.append(Fixed(byte_values("uint8", *grid[:-1], -(-grid[-1] * bits // 8))))
        else:
            operands.append(Fixed(floats(5, rows, depth) / 6))
        operands.append(Fixed(floats(5, rows)))
    if bits:
        operands += [None, None, None, *points] * zeros
        attributes |= {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    return op("QMoE" if bits else "MoE", *operands, k=2, **attributes)


GATED = {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
LIMITED = GATED | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}

EXPERTS = [
    *(experts(4, activation_type=name) for name in ["relu", "gelu", "silu", "identity"]),
    *(experts(tokens, **kind) for tokens in [1, 4] for kind in [GATED, LIMITED]),
    # With blocks of eight bits, ONNX Runtime rounds the activations to bytes.
    *(
        experts(3, bits, block, zeros, **LIMITED)
        for (bits, block), zeros in product([(4, None), (4, 16), (8, None)], [False, True])
    ),
    experts(1, 4, 16, **GATED),
]

BYTES, UNIT, ZERO = byte_values("uint8", 2, 3, 8), f32(0.01), np.array(120, "uint8")
# Without VNNI, ONNX Runtime's sums of pairs of products saturate on weights of eight bits.
SIGNED = Fixed(byte_values("int8", 8, 24) // 2)
UNITS, ZEROS = Fixed(positive(24) / 100), Fixed(byte_values("int8", 24) // 16)
OFFSET = indices(-999, 999, 24, dtype="int32")

PRODUCTS = [
    op("DynamicQuantizeMatMul", X, SIGNED, UNITS, ZEROS, BIAS),
    op("DynamicQuantizeMatMul", X, byte_values("uint8", 2, 8, 4), UNIT, ZERO),
    op("MatMulIntegerToFloat", BYTES, SIGNED, UNIT, UNITS, ZERO, ZEROS, BIAS),
    op("MatMulIntegerToFloat", BYTES, SIGNED, UNIT, UNIT),
    op("QGemm", BYTES[0], UNIT, ZERO, SIGNED, UNITS, ZEROS, OFFSET, alpha=0.5),
    attention("QAttention", BYTES, SIGNED, BIAS, UNIT, UNITS, MASK, ZERO, ZEROS),
    attention(
        "QAttention",
        *[BYTES, SIGNED, BIAS, UNIT, UNIT, None, ZERO, None, np.stack(PAST)],
        **{"unidirectional": 1, "outputs": 2},
    ),
    op(
        "QEmbedLayerNormalization",
        *[TOKENS, SEGMENTS, *(byte_values("uint8", *x.shape) for x in TABLES), *BYTES[0, :2], MASK],
        *[UNIT * f32([n]) for n in range(1, 6)],
        *[np.array([100 + n], "uint8") for n in range(5)],
        outputs=2,
    ),
    *(
        op(
            "DynamicQuantizeLSTM",
            *[floats(3, 1, 5), *(Fixed(byte_values("int8", 2, n, 16) // 2) for n in (5, 4))],
            *[floats(2, 32), None, floats(2, 1, 4), None, None],
            *[Fixed(positive(*each) / 99), Fixed(np.zeros(each, "int8"))] * 2,
            **{"direction": "bidirectional", "hidden_size": 4, "outputs": 3},
        )
        for each in [(2,), (2, 16)]
    ),
    op("DequantizeLinear", BYTES, UNIT, ZERO),
]


@table([*LAYERS, *ENCODERS, *DECODERS, *BLOCKS, *EXPERTS, *PRODUCTS])
def test_op(proto, inputs, oracle):
    check(proto, inputs, oracle)


LEFT, RESULT = [BYTES, f32(0.0213), ZERO], [f32(0.0307), np.array(99, "uint8")]
RIGHT = [byte_values("uint8", 3, 8), f32(0.0171), np.array(7, "uint8")]
SHARES = [f32(1 / 256), np.array(0, "uint8")]
PICTURE = [byte_values("uint8", 1, 3, 4, 5), *LEFT[1:]]

REQUANTIZED = [
    op("QuantizeLinear", X, UNIT, ZERO),
    *(op(f"QLinear{name}", *LEFT, *RIGHT, *RESULT) for name in ["Add", "Mul"]),
    op("QLinearSigmoid", *LEFT, *SHARES),
    op("QLinearLeakyRelu", *LEFT, *RESULT, alpha=0.2),
    *(op("QLinearSoftmax", *map(Fixed, LEFT + SHARES), axis=1, opset=n) for n in [11, 13]),
    *(op("QLinearGlobalAveragePool", *PICTURE, *RESULT, channels_last=n) for n in [0, 1]),
    op("QLinearAveragePool", *PICTURE, *RESULT, kernel_shape=[2, 3], pads=[1, 0, 0, 1]),
    op("QLinearConcat", *RESULT, BYTES[0], *LEFT[1:], *RIGHT, axis=-1),
    op("QLinearWhere", X > 0, *LEFT, *RIGHT, *RESULT),
    op("QGemm", BYTES[0], UNIT, ZERO, SIGNED, UNITS, ZEROS, OFFSET, *RESULT),
]


@table(REQUANTIZED)
def test_op_on_bytes(proto, inputs, oracle):
    np.testing.assert_array_equal(
        tremula.Session(proto).run(inputs)["y0"], oracle(proto, inputs)[0]
    )


@pytest.mark.parametrize(("size", "steps"), [(3, [5, 1, 2, 1]), (5, [2, 1, 1, 1, 1, 7, 1])])
def test_a_sliding_cache_drops_what_onnx_runtime_drops(size, steps):
    settings = {"local_window_size": 3, "sliding_window_cache": 1, "do_rotary": 1}
    angles, total, cache = [np.cos(floats(20, 8)), np.sin(floats(20, 8))], 0, {}
    for new in steps:
        total += new
        proto, inputs, _ = grouped(new, size, [total], total, *angles, **settings).values
        inputs |= cache | {"x1": floats(1, new, 32, seed=total)}
        y, keys, values = tremula.Session(proto).run(inputs).values()
        expected = onnx_runtime(proto, inputs)
        # The rows after those that are held are unspecified.
        held = total - -(-max(total - size, 0) // (size - 2)) * (size - 2)
        np.testing.assert_allclose(y, expected[0], atol=1e-5)
        for found, theirs in zip([keys, values], expected[1:], strict=True):
            np.testing.assert_allclose(found[:, :, :held], theirs[:, :, :held], atol=1e-5)
        cache = {"x3": keys, "x4": values}


def test_causal_attention_to_another_sequence_is_refused():
    proto, inputs, _ = attention("MultiHeadAttention", X, KEYS, -KEYS, unidirectional=1).values
    with pytest.raises(tremula.Error, match="3 queries have no defined order among 5 keys"):
        tremula.Session(proto).run(inputs)


def test_a_cache_length_beyond_the_cache_fails_the_run():
    proto, inputs, _ = grouped(1, 5, [9], 6).values
    with pytest.raises(tremula.Error, match="out of range"):
        tremula.Session(proto).run(inputs)
