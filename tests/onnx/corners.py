"""Draws small models full of corner cases, and compares Tremula with two other implementations.

`python tests/onnx/corners.py FIRST LAST [FAMILY..]` prints what the seeds in that range find.
"""

import random
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
from corner_families import FAMILIES
from onnx_cases import Fixed, onnx_runtime, reference

import tremula

TOLERANCES = {"float16": 4e-3, "float32": 1e-4, "float64": 1e-4}


class Draw(random.Random):
    def one(self, *choices):
        return self.choice(choices)

    def word(self, words):
        return self.choice(words.split())

    def chance(self, probability=0.5):
        return self.random() < probability

    def opset(self, first, last=23):
        return self.randint(first, last)

    def shape(self, least=0, most=4):
        sizes = [0, *[1, 2, 3, 4, 5] * 3]
        return [self.choice(sizes) for _ in range(self.randint(least, most))]

    def sizes(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def axis(self, rank):
        return self.randrange(-rank, rank)

    def axes(self, rank, least=0):
        chosen = self.sample(range(rank), self.randint(least, rank))
        return [axis - self.one(0, rank) for axis in chosen]

    def narrower(self, shape):
        """A shape that broadcasts to `shape`."""
        return [self.one(size, size, 1) for size in shape[self.randint(0, len(shape)) :]]

    def some(self, **attributes):
        """Leaves out some attributes, so that their defaults are tried."""
        return {name: value for name, value in attributes.items() if self.chance(0.6)}

    def integers(self, shape, low, high, dtype="int64"):
        return np.array(self.sizes(int(np.prod(shape)), low, high), dtype).reshape(shape)

    def plain(self, shape, dtype="float32"):
        """Quarters, which make ties and exact sums."""
        x = self.integers(shape, 0 if dtype[0] in "ub" else -12, 1 if dtype == "bool" else 12)
        return np.asarray(x / 4 if dtype.startswith("float") else x).astype(dtype)

    def extreme(self, shape, dtype="float32"):
        """Often with the ends of the type's range, infinities and NaN among them."""
        x = self.plain(shape, dtype)
        if dtype == "bool" or self.chance(0.4):
            return x
        if x.dtype.kind == "f":
            ends = [np.inf, -np.inf, np.nan, -0.0, 300, -300, 6e4, -6e4, 1e-4]
        else:
            ends = [np.iinfo(dtype).min, np.iinfo(dtype).max]
        kinds = self.sample(ends, 2)
        for index in range(x.size):
            if self.chance(0.25):
                x.flat[index] = self.choice(kinds)
        return x

    def given(self, x, dtype=None):
        """An input or an initializer, which the compiler may fold."""
        x = np.asarray(x, dtype)
        return Fixed(x) if self.chance(0.3) else x

    def ints(self, values):
        return self.given(values, "int64")


def agree(found, expected):
    if isinstance(expected, Exception) or len(found) != len(expected):
        return False
    for x, y in zip(found, map(np.asarray, expected), strict=True):
        if (x.dtype, x.shape) != (y.dtype, y.shape):
            return False
        tolerance = TOLERANCES.get(y.dtype.name)
        if not (np.allclose(x, y, tolerance, tolerance, True) if tolerance else (x == y).all()):
            return False
    return True


def attempt(oracle, proto, inputs):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return oracle(proto, inputs)
    except Exception as error:
        return error


def in_tremula(proto, inputs):
    try:
        results = tremula.Session(proto, threads=1).run(inputs)
    except tremula.Error as error:
        return error
    return [results[output.name] for output in proto.graph.output]


def judge(proto, inputs):
    """The verdict, and the results of Tremula, ONNX Runtime and ONNX's reference.

    Where the two others differ, Tremula may side with either.
    """
    found, first = in_tremula(proto, inputs), attempt(onnx_runtime, proto, inputs)
    if not isinstance(found, Exception) and agree(found, first):
        return "agrees", [found, first]
    results = [found, first, second := attempt(reference, proto, inputs)]
    answers = [x for x in (first, second) if not isinstance(x, Exception)]
    is_settled = len(answers) == 2 and agree(list(map(np.asarray, first)), second)
    if isinstance(found, Exception):
        is_fault = is_settled or "internal error" in str(found)
        return "fails" if is_fault else "refuses" if isinstance(first, list) else "invalid", results
    if agree(found, second):
        return "agrees", results
    return "wrong" if is_settled else "disputed" if answers else "unchecked", results


def drawn(name, seed):
    return FAMILIES[name](Draw(f"{name} {seed}"))


def describe(proto, inputs, results):
    text = f"opset {proto.opset_import[0].version} {onnx.printer.to_text(proto.graph)}"
    with np.printoptions(threshold=40, precision=4, linewidth=200):
        return "\n".join([text, *(" ".join(str(x).split())[:400] for x in [inputs, *results])])


def search(seeds, names):
    onnxruntime.set_default_logger_severity(4)
    for name in names or FAMILIES:
        for seed in seeds:
            proto, inputs = drawn(name, seed)
            verdict, results = judge(proto, inputs)
            if verdict not in ("agrees", "invalid", "unchecked"):
                print(f"== {verdict}: {name} {seed}\n{describe(proto, inputs, results)}")


if __name__ == "__main__":
    search(range(int(sys.argv[1]), int(sys.argv[2])), sys.argv[3:])
