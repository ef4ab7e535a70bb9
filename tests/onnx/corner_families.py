"""The kinds of model that `corners.py` draws. Each function takes a `Draw`."""

from itertools import chain, product

import numpy as np
from onnx import helper
from onnx_cases import INT_MAX, INT_MIN, f32, graph, i64, model, node, single

FLOATS = ["float32", "float32", "float16", "float64"]
NUMBERS = [*FLOATS, "int32", "int64", "int8", "uint8"]
FAMILIES = {}


def family(draw):
    FAMILIES[draw.__name__] = draw
    return draw


def with_axes(d, op, opset, since, x, axes, **attributes):
    """The axes are an attribute before the opset `since`, and then an input."""
    if opset >= since:
        return single(op, opset, x, *([d.ints(axes)] if axes or d.chance() else []), **attributes)
    return single(op, opset, x, **attributes, **({"axes": axes} if axes else {}))


@family
def functions(d):
    op = d.word(
        "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Neg Reciprocal Relu "
        "Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh Softplus Softsign HardSwish Mish Gelu IsNaN "
        "IsInf Elu Celu Selu LeakyRelu HardSigmoid ThresholdedRelu Shrink"
    )
    takes_alpha = op in ("Elu", "Celu", "Selu", "LeakyRelu", "HardSigmoid", "ThresholdedRelu")
    attributes = d.some(alpha=d.one(0.5, 2.0)) if takes_alpha else {}
    return single(op, d.opset(20), d.given(d.extreme(d.shape(), d.choice(FLOATS))), **attributes)


@family
def arithmetic(d):
    op = d.word("Add Sub Mul Div Pow Mod Max Min Sum Mean Equal Less GreaterOrEqual PRelu")
    shape, dtype = d.shape(), d.choice(FLOATS if op in ("Sum", "Mean", "PRelu") else NUMBERS)
    a, b = d.extreme(shape, dtype), d.extreme(d.narrower(shape), dtype)
    if a.dtype.kind != "f" and op in ("Div", "Mod"):
        # These stop ONNX Runtime's process.
        b = np.where((b == 0) | (b == -1), 3, b).astype(dtype)
    if op == "PRelu":
        b = d.plain(b.shape, dtype)
    if op == "Pow":
        b = d.plain(b.shape, d.one(dtype, "float32", "int64"))
        if a.dtype.kind != "f":
            a, b = d.plain(shape, dtype), np.asarray(abs(b) // 3)
    attributes = {"fmod": int(a.dtype.kind == "f" or d.chance())} if op == "Mod" else {}
    return single(op, d.opset(12), d.given(a), d.given(b), **attributes)


@family
def selection(d):
    shape, dtype, opset = d.shape(), d.choice(NUMBERS), d.opset(7)
    x = d.extreme(shape, dtype)
    if d.chance():
        others = [d.extreme(d.narrower(shape), kind) for kind in ("bool", dtype)]
        return single("Where", max(opset, 9), *map(d.given, [*others, x]))
    if opset < 11:
        return single("Clip", opset, d.extreme(shape), **d.some(min=-1.0, max=d.one(-2.0, 2.0)))
    bounds = [d.given(d.plain([], dtype)) if d.chance(0.7) else None for _ in range(2)]
    return single("Clip", opset, x, *bounds)


@family
def conversions(d):
    source, target = (d.choice([*NUMBERS, "bool", "uint32", "int16"]) for _ in range(2))
    x = d.extreme(d.shape(), source)
    if x.dtype.kind == "f" and np.dtype(target).kind in "iu":
        # A float beyond an integer's range has no defined result.
        x = np.asarray(abs(d.plain(x.shape, source)))
    code = helper.np_dtype_to_tensor_dtype(np.dtype(target))
    return single("Cast", d.opset(7), d.given(x), to=code)


@family
def reductions(d):
    op = "Reduce" + d.word("Sum Mean Max Min Prod L1 L2 SumSquare LogSum LogSumExp")
    shape, opset, since = d.shape(), d.opset(11), 13 if op == "ReduceSum" else 18
    # Integers have no logarithm or mean of nothing.
    is_whole = "Log" not in op and (op != "ReduceMean" or all(shape)) and d.chance(0.2)
    x = d.plain(shape, "int32") if is_whole else d.extreme(shape, d.choice(FLOATS))
    attributes = d.some(keepdims=d.one(0, 1))
    attributes |= d.some(noop_with_empty_axes=1) if opset >= since else {}
    return with_axes(d, op, opset, since, d.given(x), d.axes(len(shape)), **attributes)


@family
def along_an_axis(d):
    op, shape = d.word("Softmax LogSoftmax Hardmax ArgMax ArgMin TopK CumSum"), d.shape(1)
    x, axis = d.extreme(shape, d.choice(FLOATS)), d.axis(len(shape))
    if op in ("Hardmax", "ArgMax", "ArgMin", "TopK"):
        # The specification does not rank NaN.
        x[np.isnan(x)] = 1
    if op == "LogSoftmax":
        # Beside an infinity, one row of NaN is as good as another.
        x[x == np.inf] = 1
    if op == "CumSum":
        return single(op, d.opset(14), x, d.ints(axis), **d.some(exclusive=1, reverse=1))
    if op == "TopK":
        k = d.ints([d.randint(0, shape[axis])])
        return single(op, d.opset(11), x, k, axis=axis, outputs=2, **d.some(largest=0))
    attributes = d.some(keepdims=0, select_last_index=1) if op.startswith("Arg") else {}
    opset = d.opset(13 if x.dtype == "float64" else 12)
    return single(op, opset, d.given(x), **attributes, **d.some(axis=axis))


@family
def slices(d):
    shape, opset = d.shape(1), d.opset(9)
    x, axes = d.given(d.plain(shape, d.choice(NUMBERS))), d.axes(len(shape), 1)
    bounds = [*range(-7, 8), INT_MAX - 1, INT_MIN, 2**31]
    starts, ends = ([d.choice(bounds) for _ in axes] for _ in range(2))
    if opset < 10:
        return single("Slice", opset, x, starts=starts, ends=ends, axes=axes)
    steps = [d.one(1, 2, 3, -1, -1, -2, 9, -9) for _ in axes]
    optional = [d.ints(values) if d.chance(0.8) else None for values in (axes, steps)]
    return single("Slice", opset, x, d.ints(starts), d.ints(ends), *optional)


@family
def padding(d):
    shape, opset, mode = d.shape(1, 3), d.opset(9), d.word("constant reflect edge wrap")
    x, opset = d.plain(shape), max(opset, 19) if mode == "wrap" else opset
    axes = d.axes(len(shape), 1) if opset >= 18 and d.chance() else None
    pads = d.sizes(2 * len(axes or shape), d.one(0, 0, -2), d.one(2, 6))
    if opset < 11:
        return single("Pad", opset, x, pads=pads, mode=mode, **d.some(value=1.5))
    value = d.given(f32(7)) if d.chance() else None
    return single(
        "Pad", opset, x, d.ints(pads), value, *([d.ints(axes)] if axes else []), mode=mode
    )


@family
def shapes(d):
    op = d.word("Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Shape Size Trilu")
    shape, opset = d.shape(2 if op == "Trilu" else 0), d.opset(15 if op in "Shape Trilu" else 11)
    x, rank = d.given(d.plain(shape, d.choice([*NUMBERS, "bool"]))), len(shape)
    if op == "Reshape":
        sizes = [d.one(size, size, size, 0, -1) for size in d.sample(shape, rank)]
        return single(op, opset, x, d.ints(sizes), **(d.some(allowzero=1) if opset > 13 else {}))
    if op in ("Squeeze", "Unsqueeze"):
        units = [axis - d.one(0, rank) for axis in range(rank) if shape[axis] == 1 and d.chance()]
        return with_axes(d, op, opset, 13, x, units if op == "Squeeze" else d.axes(rank + 1, 1)[:2])
    operands = {
        "Expand": [d.ints([*d.shape(0, 1), *(d.one(1, n, 3 if n == 1 else n) for n in shape)])],
        "Tile": [d.ints(d.sizes(rank, 0, 3))],
        "Trilu": [d.ints(d.randint(-6, 6))],
    }
    attributes = {
        "Flatten": d.some(axis=d.randint(-rank, rank)),
        "Transpose": d.some(perm=d.sample(range(rank), rank)) if rank else {},
        "Shape": d.some(start=d.randint(-6, 6), end=d.randint(-6, 6)),
        "Trilu": d.some(upper=0),
    }
    return single(op, opset, x, *operands.get(op, []), **attributes.get(op, {}))


@family
def cutting_and_joining(d):
    shape, opset = d.shape(1), d.opset(11)
    axis, sizes = d.axis(len(shape)), d.sizes(d.randint(1, 3), 0, 3)

    def part(size):
        shape[axis] = size
        return d.given(d.plain(shape))

    if d.chance():
        return single("Concat", opset, *map(part, sizes), axis=axis)
    x, attributes = part(sum(sizes)), {"axis": axis, "outputs": len(sizes)}
    if d.chance(0.4):
        attributes |= {"num_outputs": len(sizes)} if opset >= 18 else {}
        return single("Split", opset, x, **attributes)
    if opset < 13:
        return single("Split", opset, x, split=sizes, **attributes)
    return single("Split", opset, x, d.ints(sizes), **attributes)


@family
def indexing(d):
    op = d.word("Gather GatherElements GatherND ScatterElements ScatterND OneHot")
    shape, beyond = d.shape(1, 3), int(d.chance(0.15))
    x, axis = d.given(d.plain(shape)), d.axis(len(shape))

    def picks(count, size):
        return d.integers(count, -size - beyond, max(size - 1 + beyond, 0))

    if op == "Gather":
        return single(op, 13, x, d.given(picks(d.shape(0, 2), shape[axis])), axis=axis)
    if op == "OneHot":
        depth, values = d.given(d.one(i64(3), f32([3]))), d.given(f32([-1, 2]))
        return single(op, 11, d.given(picks(shape, 4)), depth, values, **d.some(axis=axis))
    # Repeated indices have a defined result only with a reduction.
    reduction = d.word("add mul max min")
    if op.endswith("Elements"):
        at = picks([d.randint(min(size, 1), size) for size in shape], shape[axis])
        if op == "GatherElements":
            return single(op, 13, x, d.given(at), axis=axis)
        return single(op, 18, x, d.given(at), d.plain(at.shape), axis=axis, reduction=reduction)
    batch = d.randrange(len(shape)) if op == "GatherND" else 0
    count, last = [*shape[:batch], *d.shape(0, 2)], d.randint(batch + 1, len(shape))
    at = d.given(np.stack([picks(count, size) for size in shape[batch:last]], -1))
    if op == "GatherND":
        return single(op, 13, x, at, batch_dims=batch)
    return single(op, 18, x, at, d.plain([*count, *shape[last:]]), reduction=reduction)


@family
def generators(d):
    op, dtype = d.word("Range ConstantOfShape EyeLike"), d.one("float32", "int64", "int32")
    if op == "Range":
        start, limit, delta = (d.plain([], dtype) for _ in range(3))
        return single(op, 11, d.given(start), d.given(limit), d.given(delta or 2, dtype))
    if op == "EyeLike":
        return single(op, 9, d.plain(d.shape(2, 2), dtype), **d.some(k=d.randint(-6, 6), dtype=11))
    value = helper.make_tensor("value", 7, [1], [-3])
    return single(op, 9, d.ints(d.shape()), **d.some(value=value))


@family
def products(d):
    op, dtype = d.word("MatMul Gemm Einsum"), d.choice([*FLOATS, "int32"])
    (m, k, n), batch = d.shape(3, 3), d.shape(0, 2)

    def operand(*shape):
        is_plain = dtype == "int32" or d.chance(0.7)
        return d.given((d.plain if is_plain else d.extreme)(shape, dtype))

    if op == "MatMul":
        left = operand(*d.narrower(batch), m, k) if d.chance(0.8) else operand(k)
        return single(op, 13, left, operand(*batch, k, n) if d.chance(0.8) else operand(k))
    if op == "Gemm":
        flags = {"transA": d.one(0, 1), "transB": d.one(0, 1)}
        a, b = (m, k)[:: 1 - 2 * flags["transA"]], (k, n)[:: 1 - 2 * flags["transB"]]
        c = operand(*d.narrower([m, n])) if d.chance(0.7) else None
        factors = d.some(alpha=d.one(2.0, -1.0), beta=d.one(0.0, 3.0))
        return single(op, 13, operand(*a), operand(*b), c, **flags, **factors)
    # An empty operand can stop ONNX Runtime's process.
    sizes, dots = {"i": m + 1, "j": k + 1, "K": n + 1}, d.one("", "...")
    terms = ["".join(d.choices("ijK", k=d.randint(0, 3))) for _ in range(d.randint(1, 3))]
    used = sorted(set("".join(terms)))
    result = "".join(d.sample(used, d.randint(0, len(used))))
    equation = ",".join(dots + term for term in terms) + d.one("", f" -> {result}{dots}")
    leading = [[d.one(size + 1, 1) for size in batch if dots] for _ in terms]
    operands = [
        d.plain([*x, *map(sizes.get, t)], dtype) for x, t in zip(leading, terms, strict=True)
    ]
    return single(op, 12, *map(d.given, operands), equation=equation or "->")


def windows(d, kernel):
    rank = len(kernel)
    if d.chance(0.3):
        # With a stride beyond the kernel, each implementation pads in its own way.
        strides = [d.randint(1, size) for size in kernel]
        return {"auto_pad": d.word("SAME_UPPER SAME_LOWER VALID"), "strides": strides}
    attributes = d.some(strides=d.sizes(rank, 1, 3))
    pads = [d.randrange(size) for size in kernel * 2]
    return attributes | d.some(pads=pads, dilations=d.sizes(rank, 1, 2))


@family
def convolutions(d):
    op, rank, groups = d.word("Conv ConvTranspose"), d.one(1, 2, 2, 3), d.one(1, 1, 2, 3)
    (inputs, outputs), kernel = d.sizes(2, 1, 3), d.sizes(rank, 1, 3)
    x = d.plain([d.one(0, 1, 1, 1, 2, 2), groups * inputs, *d.sizes(rank, 2, 7)])
    channels = [groups * outputs, inputs] if op == "Conv" else [groups * inputs, outputs]
    bias = d.given(d.plain([groups * outputs])) if d.chance() else None
    attributes = windows(d, kernel)
    if op == "ConvTranspose" and "auto_pad" not in attributes:
        extra = [d.randrange(stride) for stride in attributes.get("strides", [1] * rank)]
        attributes |= d.some(output_padding=extra)
    weights = d.given(d.plain([*channels, *kernel]))
    return single(op, d.opset(7), x, weights, bias, group=groups, **attributes)


@family
def pools(d):
    op, rank = d.word("MaxPool AveragePool LpPool"), d.one(1, 2, 2, 3)
    x, kernel = d.plain([d.one(0, 1, 1, 1, 2, 2), 2, *d.sizes(rank, 5, 7)]), d.sizes(rank, 1, 3)
    own = {
        "MaxPool": d.some(outputs=2, storage_order=1),
        "AveragePool": d.some(count_include_pad=1),
        "LpPool": d.some(p=d.one(1, 3)),
    }
    attributes = windows(d, kernel) | own[op]
    attributes |= d.some(ceil_mode=1) if "pads" in attributes else {}
    return single(op, d.opset(19), x, kernel_shape=kernel, **attributes)


@family
def normalisations(d):
    kind = d.word("Layer RMS Instance Group Batch Lp MeanVariance LRN")
    shape, dtype = d.shape(4 if kind in ("LRN", "MeanVariance") else 3), d.one("float32", "float16")
    if kind == "Instance":
        # An empty image stops ONNX Runtime's process.
        shape[2:] = [size + 1 for size in shape[2:]]
    x = (d.plain(shape) * d.one(0, 1, 1, 1e4 if dtype == "float16" else 1e-3)).astype(dtype)
    axis, op = d.axis(len(shape)), f"{kind}Normalization"
    scale, shift = (d.given(d.plain(shape[1:2], dtype)) for _ in range(2))
    epsilon = d.some(epsilon=0.1)
    if kind in ("Layer", "RMS"):
        rows = [d.given(d.plain(shape[axis:], dtype)) for _ in range(1 + (kind == "Layer"))]
        return single(op, 23, x, *rows, axis=axis, **epsilon)
    if kind == "Batch":
        variance = d.given(abs(d.plain(shape[1:2], dtype)) + 1)
        return single(op, d.opset(14), x, scale, shift, shift, variance, **epsilon)
    if kind in ("Instance", "Group"):
        groups = {"num_groups": d.one(1, shape[1] or 1)} if kind == "Group" else {}
        return single(op, 22, x, scale, shift, **groups, **epsilon)
    if kind == "LRN":
        return single(kind, 13, d.plain(shape), size=d.one(1, 3, 5), **d.some(alpha=0.5, bias=2.0))
    attributes = d.some(axis=axis, p=1) if kind == "Lp" else {}
    return single(op, 13, d.plain(shape), **attributes)


@family
def resizing(d):
    x, mode = d.plain([1, 2, *d.sizes(2, 1, 6)]), d.word("nearest linear cubic")
    coordinates = d.word(
        "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric "
        "tf_crop_and_resize"
    )
    attributes = d.some(
        nearest_mode=d.word("round_prefer_floor round_prefer_ceil floor ceil"),
        cubic_coeff_a=-0.5,
        extrapolation_value=9.0,
    )
    attributes |= d.some(antialias=1, exclude_outside=1) if mode != "nearest" else {}
    crops = coordinates == "tf_crop_and_resize"
    region = d.given(f32([d.one(-0.25, 0, 0.5), 0.25, d.one(0.75, 1.5), 1])) if crops else None
    if crops or d.chance():
        target = [None, d.ints(d.sizes(2, 1, 9))]
        attributes |= d.some(keep_aspect_ratio_policy=d.word("stretch not_larger not_smaller"))
    else:
        target = [d.given(f32([d.one(0.5, 0.75, 1, 1.25, 2, 3) for _ in range(2)]))]
    attributes |= {"mode": mode, "coordinate_transformation_mode": coordinates}
    return single("Resize", 19, x, region, *target, axes=d.one([2, 3], [3, 2]), **attributes)


@family
def sampling(d):
    rank = d.one(2, 2, 3)
    x, grid = d.plain([2, 2, *d.sizes(rank, 1, 4)]), d.plain([2, *d.sizes(rank, 1, 3), rank])
    attributes = d.some(
        mode=d.word("nearest linear cubic" if rank == 2 else "nearest linear"),
        padding_mode=d.word("zeros border reflection"),
        align_corners=1,
    )
    return single("GridSample", 20, x, grid / np.float32(d.one(1, 2)), **attributes)


@family
def early_resizing(d):
    x, opset, mode = d.plain([1, 2, *d.sizes(2, 1, 6)]), d.opset(7, 13), d.word("nearest linear")
    scales = [1.0, 1.0, *d.choices([1.0, 1.5, 2.0, 3.0, *[0.5, 0.75] * (opset > 9)], k=2)]
    if opset < 9:
        return single("Upsample", opset, x, scales=scales, mode=mode)
    operands = [*[f32([])] * (opset > 10), d.given(f32(scales))]
    return single("Upsample" if opset == 9 else "Resize", opset, x, *operands, mode=mode)


@family
def regions(d):
    x, count = d.plain([2, 2, *d.sizes(2, 4, 7)]), d.randint(0, 3)
    corners = d.plain([count, 2]) + 2
    boxes, images = (
        np.hstack([corners, corners + d.plain([count, 2]) + 2]),
        d.integers([count], 0, 1),
    )
    (high, wide), attributes = d.sizes(2, 1, 3), d.some(spatial_scale=0.5)
    if d.chance(0.3):
        rows = np.hstack([f32(images[:, None]), boxes])
        return single("MaxRoiPool", 11, x, rows, pooled_shape=[high, wide], **attributes)
    attributes |= d.some(output_height=high, output_width=wide, sampling_ratio=2, mode="max")
    opset = d.one(10, 16)
    if opset == 16:
        attributes |= d.some(coordinate_transformation_mode="output_half_pixel")
    return single("RoiAlign", opset, x, boxes, images, **attributes)


@family
def rearrangements(d):
    op, (batch, high, wide) = d.word("DepthToSpace SpaceToDepth ReverseSequence"), d.shape(3, 3)
    if op == "ReverseSequence":
        axis, x = d.one(0, 1), d.plain([batch, high, wide])
        lengths = d.given(d.integers([x.shape[axis]], 0, x.shape[1 - axis]))
        return single(op, 10, x, lengths, batch_axis=axis, time_axis=1 - axis)
    attributes = d.some(mode="CRD") if op == "DepthToSpace" else {}
    return single(op, 13, d.plain([batch, 8, 2 * high, 2 * wide]), blocksize=2, **attributes)


@family
def counting(d):
    singles = d.sample(range(3), d.randint(1, 3))
    pairs, triples = (d.sample(list(product(range(3), repeat=n)), d.randint(1, 4)) for n in (2, 3))
    count, shortest = len(singles) + len(pairs) + len(triples), d.randint(1, 3)
    return single(
        "TfIdfVectorizer",
        9,
        d.given(d.integers([*d.sizes(d.one(0, 1), 1, 3), d.randint(0, 9)], 0, 3)),
        pool_int64s=[*singles, *chain(*pairs, *triples)],
        ngram_counts=[0, len(singles), len(singles) + 2 * len(pairs)],
        ngram_indexes=d.sample(range(count), count),
        min_gram_length=shortest,
        max_gram_length=d.randint(shortest, 3),
        max_skip_count=d.randint(0, 5),
        mode=d.word("TF IDF TFIDF"),
        **d.some(weights=d.plain([count]).tolist()),
    )


@family
def element_types(d):
    """Ops on the types that few models have."""
    op = d.word(
        "Abs Neg Sign Relu Add Mul Max Less BitwiseAnd BitwiseXor BitwiseNot BitShift MatMul "
        "ReduceMax ReduceMin ReduceSum ArgMax Trilu"
    )
    signed, unsigned = "int8 int16 int32 int64 ", "uint8 uint16 uint32 uint64 "
    allowed = {"Neg": signed, "Relu": signed, "BitShift": unsigned, "MatMul": "uint32 uint64 int64"}
    dtype, size = d.word(allowed.get(op, signed + unsigned)), d.randint(1, 5)
    draw = d.plain if op == "ReduceSum" else d.extreme
    x, y = draw([size, size], dtype), draw([size, size], dtype)
    if op == "BitShift":
        return single(op, 11, x, d.given(y % 8), direction=d.word("LEFT RIGHT"))
    is_binary = op in ("Add", "Mul", "Max", "Less", "BitwiseAnd", "BitwiseXor", "MatMul")
    return single(op, 21, d.given(x), *[d.given(y)] * is_binary)


@family
def rotations(d):
    (batch, heads, length, pairs), spare = d.sizes(4, 1, 3), d.one(0, 2)
    x, attributes = d.plain([batch, heads, length, 2 * pairs + spare]), d.some(interleaved=1)
    if d.chance():
        x, attributes["num_heads"] = x.reshape(batch, length, -1), heads
    positions = [d.integers([batch, length], 0, 4)] * d.one(0, 1)
    tables = [d.given(d.plain([5, pairs] if positions else [batch, length, pairs])) for _ in "cs"]
    attributes |= {"rotary_embedding_dim": 2 * pairs} if spare else {}
    return single("RotaryEmbedding", 23, x, *tables, *positions, **attributes)


@family
def recurrence(d):
    op, direction = d.word("RNN GRU LSTM"), d.word("forward reverse bidirectional")
    (steps, batch, inputs, size), count = d.sizes(4, 1, 3), 1 + (direction == "bidirectional")
    steps, gates = d.one(steps, steps, 66), {"RNN": 1, "GRU": 3, "LSTM": 4}[op]

    def small(*shape):
        return d.given(d.plain(shape) / 8)

    def optional(x):
        return x if d.chance() else None

    operands = [
        small(steps, batch, inputs),
        *(small(count, gates * size, n) for n in (inputs, size)),
    ]
    operands += [optional(small(count, 2 * gates * size))]
    operands += [
        optional(d.integers([batch], 0, steps, "int32")),
        optional(small(count, batch, size)),
    ]
    attributes = d.some(clip=0.25)
    if op == "LSTM":
        operands += [optional(small(count, batch, size)), optional(small(count, 3 * size))]
        attributes |= d.some(input_forget=1)
    attributes |= d.some(linear_before_reset=1) if op == "GRU" else {}
    names = d.choices(["Tanh", "Sigmoid", "Softsign", "Relu"], k=count * max(gates - 1, 1))
    attributes |= d.some(activations=names) | {"hidden_size": size, "direction": direction}
    return single(op, d.opset(7), *operands, outputs=2 + (op == "LSTM"), **attributes)


@family
def attention(d):
    (batch, key_heads, sharing), (queries, keys, past, size) = d.sizes(3, 1, 2), d.sizes(4, 1, 4)
    dtype, heads = d.one("float32", "float32", "float16"), key_heads * sharing
    q = d.plain([batch, heads, queries, size], dtype)
    k, v, *cache = (d.plain([batch, key_heads, n, size], dtype) for n in (keys, keys, past, past))
    cache = cache if d.chance() else []
    rows = [*d.narrower([batch, heads]), queries, keys + past * bool(cache)]
    mask = d.one(None, d.plain(rows, "bool"), d.plain(rows, dtype))
    if mask is not None and mask.dtype != bool:
        # In float16, a row of the lowest numbers depends on where its sums are rounded.
        mask[mask < -1] = -np.inf if dtype == "float16" else d.one(-np.inf, np.finfo(dtype).min)
    attributes = d.some(is_causal=1, scale=0.25) | (d.some(softcap=2.0) if d.chance() else {})
    mask = mask if mask is None else d.given(mask)
    return single(
        "Attention", d.opset(23, 24), q, k, v, mask, *cache, outputs=1 + len(cache), **attributes
    )


@family
def written_out_attention(d):
    """The compiler fuses these nodes, which must not change what a mask does."""
    (queries, keys, size), dtype = d.sizes(3, 1, 5), d.one("float32", "float32", "float16")
    shapes = {"q": [2, queries, size], "k": [2, size, keys], "v": [2, keys, size]}
    inputs = {name: d.plain(shape, dtype) for name, shape in shapes.items()}
    inputs["keep"] = d.plain(d.narrower([2, queries, keys]), "bool")
    values = {"fill": d.one(-np.inf, -1e4, np.finfo(dtype).min), "zero": 0, "scale": 0.5}
    masking = d.one(
        [node("Where", "keep,scores,fill", "masked")],
        [node("Where", "keep,zero,fill", "bias"), node("Add", "scores,bias", "masked")],
    )
    guard = [node("IsNaN", "p", "lost"), node("Where", "lost,zero,p", "weights")]
    nodes = [node("MatMul", "q,k", "raw"), node("Mul", "raw,scale", "scores"), *masking]
    nodes += [node("Softmax", "masked", "p"), *d.one(guard, [node("Identity", "p", "weights")])]
    constants = {name: np.array(x, dtype) for name, x in values.items()}
    return model(
        graph([*nodes, node("MatMul", "weights,v", "y")], inputs, "y", constants), 17
    ), inputs


@family
def losses(d):
    op = d.word("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
    (batch, classes), rest = d.sizes(2, 1, 4), d.sizes(d.randint(0, 2), 1, 3)
    labels = d.integers([batch, *rest], 0, classes - 1)
    attributes = d.some(reduction=d.word("none sum mean"), ignore_index=d.one(0, -100))
    labels[labels == 0] = attributes.get("ignore_index", 0)
    weights = d.given(abs(d.plain([classes]))) if d.chance() else None
    return single(op, 13, d.plain([batch, classes, *rest]), d.given(labels), weights, **attributes)


@family
def quantisation(d):
    shape, dtype = d.shape(1), d.one("uint8", "int8", "int16")
    axis = d.axis(len(shape))
    each = d.one([], [shape[axis]])
    scale, zero = np.asarray(abs(d.plain(each)) + f32(0.5)), d.extreme(each, dtype)
    parameters = [d.given(scale), d.given(zero)]
    if d.chance():
        return single("DequantizeLinear", 21, d.extreme(shape, dtype), *parameters, axis=axis)
    x = np.nan_to_num(d.extreme(shape), posinf=1e6, neginf=-1e6)
    if d.chance(0.3):
        return single("DynamicQuantizeLinear", 11, x, outputs=3)
    return single("QuantizeLinear", 21, x, *parameters, axis=axis)


@family
def simplifications(d):
    """Chains with constants that invite a rewrite, which must keep NaN, infinity and overflow."""
    shape, dtype = d.shape(0, 3), d.one("float32", "float32", "int32", "uint8")
    inputs, constants, names, nodes = {"x": d.extreme(shape, dtype)}, {}, ["x"], []
    is_float = dtype == "float32"
    for index in range(d.randint(2, 5)):
        value = d.choice([0, 1, 2, *([-1, 0.5, np.inf] if is_float else [])])
        constants[f"c{index}"] = np.full(d.narrower(shape), value, dtype)
        operands = [names[-1], d.one(f"c{index}", f"c{index}", d.choice(names))]
        op = d.word("Add Sub Mul Max Min" + " Div Neg Abs Relu Sqrt Reciprocal" * is_float)
        is_unary = op in ("Neg", "Abs", "Relu", "Sqrt", "Reciprocal")
        names.append(f"t{index}")
        nodes.append(
            node(op, ",".join(operands[:1] if is_unary else d.sample(operands, 2)), names[-1])
        )
    return model(graph(nodes, inputs, names[-1], constants), 17), inputs


@family
def scopes(d):
    """Subgraphs read inputs, initializers, overridden initializers and results of outer graphs."""
    shape, serial = d.shape(0, 2), iter(range(1000))
    inputs = {"x": d.plain(shape), "w": d.plain(shape), "c": d.plain([], "bool")}
    constants = {
        "w": d.plain(shape),
        "k": d.plain(shape),
        "n": i64(d.one(0, 1, 3)),
        "go": np.array(True),
    }

    def block(visible, depth):
        """Some nodes, and the name of their result."""
        first, last = f"t{next(serial)}", f"t{next(serial)}"
        nodes = [node(d.word("Add Sub Max"), ",".join(d.choices(visible, k=2)), first)]
        visible = [*visible, first]
        if depth == 0:
            return nodes, first
        if d.chance():
            branches = (block(visible, d.randrange(depth)) for _ in range(2))
            yes, no = (graph(steps, {}, result) for steps, result in branches)
            return [*nodes, node("If", d.word("c go"), last, then_branch=yes, else_branch=no)], last
        steps, result = block([*visible, f"{last}h"], depth - 1)
        carried = {f"{last}i": i64(0), f"{last}c": np.array(True), f"{last}h": inputs["x"]}
        steps.append(node("Identity", f"{last}c", f"{last}more"))
        body = graph(steps, carried, f"{last}more,{result}")
        return [*nodes, node("Loop", f"n,go,{d.choice(visible)}", last, body=body)], last

    nodes, result = block(["x", "w", "k"], 2)
    proto = model(graph(nodes, inputs, result, constants), 16)
    return proto, {name: x for name, x in inputs.items() if name != "w" or d.chance()}
