"""Ops whose node tests leave a path untried: long transforms, pivots, runs of tokens and so on."""

import numpy as np
from onnx_cases import (
    Fixed,
    case,
    check,
    f32,
    floats,
    i64,
    indices,
    ints,
    positive,
    reference,
    table,
)


def pairs(z):
    return np.stack([z.real, z.imag], -1)


def transforms(length):
    """Float64, so that a wrong factor cannot hide in the rounding of long sums."""
    x = floats(2, length, 2, dtype="float64")
    z, side = x[..., 0] + 1j * x[..., 1], x[:, : length // 2 + 1]
    signal = np.fft.irfft(z[:, : length // 2 + 1], length)[..., None]
    return [
        case("DFT", 20, x, expect=pairs(np.fft.fft(z))),
        case("DFT", 17, x, inverse=1, expect=pairs(np.fft.ifft(z))),
        case("DFT", 20, x[..., :1], onesided=1, expect=pairs(np.fft.rfft(z.real))),
        case("DFT", 20, side, Fixed(i64(length)), inverse=1, onesided=1, expect=signal),
    ]


SIGNALS = [
    # One product, two rounds, and a prime length.
    *(row for length in [1, 7, 600, 521] for row in transforms(length)),
    *(case("DFT", 20, floats(2, 5, 3, 1), Fixed(i64(n)), Fixed(i64(-3))) for n in [3, 8]),
    case("STFT", 17, floats(2, 40, 1), Fixed(i64(7)), floats(16)),
    case(
        "STFT",
        17,
        floats(1, 20, 2),
        Fixed(i64(3)),
        None,
        Fixed(i64(8)),
        onesided=0,
        oracle=reference,
    ),
    *(
        case(f"{name}Window", 17, Fixed(i64(9)), periodic=periodic)
        for name in ["Hann", "Hamming", "Blackman"]
        for periodic in [0, 1]
    ),
    case("MelWeightMatrix", 17, *map(Fixed, [*i64([20, 400, 16000]), *f32([20, 7600])])),
]

FACTORS, STEEP = floats(3, 11), f32([-np.inf, -np.inf, 1, 200, -3, np.inf, 0])

NUMBERS = [
    *(case("Det", 11, floats(2, 3, n, n)) for n in [1, 2, 6]),
    case("Det", 22, f32([[[0, 2], [3, 0]], [[1, 2], [2, 4]], [[0, 0], [0, 0]]])),
    *(
        case("CumProd", 26, x, i64(-1), exclusive=n, reverse=n, oracle=reference)
        for x in [FACTORS, indices(-3, 4, 2, 9)]
        for n in [0, 1]
    ),
    case("CumProd", 26, f32([0, *[1e38] * 20]), i64(0), expect=np.zeros(21, "float32")),
    case("LogCumSumExp", 29, STEEP, expect=np.logaddexp.accumulate(STEEP)),
    *(
        case(
            "GroupedMatMul",
            *[29, floats(rows, 3), floats(5, 3, 4), indices(0, 5, rows, 2), floats(5, 4)],
            oracle=reference,
        )
        for rows in [1, 6]
    ),
    # Short runs of tokens are unrolled, and long ones are a loop.
    *(
        case(
            "LinearAttention",
            *[27, floats(1, n, 8), floats(1, n, 4) / 2, floats(1, n, 6), floats(1, 2, 2, 3)],
            *[-positive(1, n, 4), positive(1, n, 2) / 4],
            **{"q_num_heads": 4, "kv_num_heads": 2, "outputs": 2, "oracle": reference},
        )
        for n in [3, 70]
    ),
]

IMAGE = floats(2, 4, 7, 6)
REGIONS = f32([[1, 0, 0, 5, 6], [0, 1.4, 2.6, 3, 3], [1, -4, -4, 20, 2], [0, 30, 30, 40, 40]])

IMAGES = [
    *(
        case("MaxRoiPool", 11, IMAGE, REGIONS, pooled_shape=[2, 3], spatial_scale=scale)
        for scale in [1.0, 0.5]
    ),
    *(
        case(
            "RoiAlign",
            *[16, IMAGE, REGIONS[:, 1:].copy(), i64(REGIONS[:, 0])],
            **{"output_height": 2, "output_width": 3, "sampling_ratio": ratio},
        )
        for ratio in [1, 2, 5]
    ),
    case(
        "RoiAlign",
        *[16, np.stack([IMAGE[0], IMAGE[1] * np.inf]), f32([[0, 0, 3, 3]]), i64([0])],
        sampling_ratio=2,
    ),
    case(
        "Col2Im",
        *[18, floats(2, 12, 12), ints(6, 5), ints(2, 3)],
        **{"strides": [2, 1], "dilations": [2, 1], "pads": [1, 0, 1, 1]},
    ),
    case(
        "MaxUnpool",
        *[11, floats(1, 2, 2), i64([[[1, 2], [4, 7]]])],
        **{"kernel_shape": [2], "strides": [2]},
    ),
    case(
        "DeformConv",
        *[19, IMAGE, floats(6, 2, 2, 3), floats(2, 24, 4, 4), floats(6), positive(2, 12, 4, 4)],
        **{"group": 2, "offset_group": 2, "strides": [2, 1], "pads": [1, 0, 0, 0]},
    ),
]

X = floats(2, 3)

# No runtime implements these versions, so the results are spelled out.
EARLY = [
    case("Relu", 1, X, consumed_inputs=[0], expect=np.maximum(X, 0)),
    case("Add", 1, X, X[:, 0].copy(), broadcast=1, axis=0, expect=X + X[:, :1]),
    case("Reshape", 4, X, shape=[0, 1, -1], expect=X[:, None]),
    case("Concat", 3, X, X, expect=np.hstack([X, X])),
    case("Pad", 1, X, paddings=[0, 1, 2, 0], expect=np.pad(X, [(0, 2), (1, 0)])),
    case("Tile", 1, X, Fixed(f32(2)), Fixed(f32(1)), expect=np.tile(X, 2)),
    case("Clip", 1, f32([-np.inf, 2]), max=1.0, expect=f32([-np.inf, 1])),
    case("Selu", 1, f32([-np.inf, 1]), expect=f32([-1.6732 * 1.0507, 1.0507])),
    case("Split", 1, X, Fixed(f32([3])), axis=1, expect=X),
    case("GlobalLpPool", 1, f32([[[1, 4]]]), p=0.5, expect=f32([[[9]]])),
    case("Upsample", 1, IMAGE, height_scale=2.0, width_scale=1.0, expect=IMAGE.repeat(2, 2)),
    case("Cast", 1, X, to="DOUBLE", expect=X.astype("float64")),
    case("Dropout", 1, X, is_test=1, expect=X),
]


@table([*SIGNALS, *NUMBERS, *IMAGES, *EARLY])
def test_op(proto, inputs, oracle):
    check(proto, inputs, oracle)
