"""Runs the node tests of the installed `onnx` package, and prints docs/onnx-ops.md from them."""

import re
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache

import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

import tremula
from popart import _native
from tremula import onnx_backend

# Their expected outputs are NumPy's draws, which the specification does not ask for.
FIXED_DRAWS = re.compile(r"test_(bernoulli|random|multinomial|training_dropout(?!_zero_ratio))")
# Where the exact result is zero, these expect 1.9e-7: the rounding of NumPy's FFT in float32.
INEXACT = re.compile(r"test_dft_inverse(_opset19)?")


@dataclass
class Outcomes:
    passed: list = field(default_factory=list)
    # Those that differ from what they expect, and agree with the same transform in float64.
    more_exact: list = field(default_factory=list)
    wrong: list = field(default_factory=list)
    # The reasons, by the name of the test.
    refused: dict = field(default_factory=dict)
    drawn: list = field(default_factory=list)


def plain(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def in_float64(model, inputs):
    """The results of ONNX's reference on wider inputs, rounded once."""
    wide = [x.astype("float64") if x.dtype == "float32" else x for x in inputs]
    named = dict(zip((x.name for x in model.graph.input), wide, strict=True))
    return [y.astype("float32") for y in ReferenceEvaluator(model).run(None, named)]


def check(case, exact=False):
    """Compares as ONNX's own runner does, which would not notice a sequence that is too short."""
    prepared = onnx_backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        if exact:
            outputs = in_float64(case.model, inputs)
        for found, expected in zip(prepared.run(inputs), map(plain, outputs), strict=True):
            assert isinstance(found, list) == isinstance(expected, list)
            pair = (expected, found) if isinstance(found, list) else ([expected], [found])
            Runner.assert_similar_outputs(*pair, case.rtol, case.atol)


def reasons(error):
    listed = re.findall(r"^  - (.*): (?:once|\d+ times)", str(error), re.MULTILINE)
    return listed or [str(error).splitlines()[0]]


@cache
def outcomes():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    found = Outcomes()
    for case in cases:
        if FIXED_DRAWS.match(case.name):
            found.drawn.append(case.name)
            continue
        try:
            exact = bool(INEXACT.fullmatch(case.name))
            check(case, exact)
            (found.more_exact if exact else found.passed).append(case.name)
        except AssertionError:
            found.wrong.append(case.name)
        except tremula.Error as error:
            found.refused[case.name] = reasons(error)
    return found


def op_table(ops):
    by_domain = defaultdict(list)
    for domain, name in sorted(ops):
        by_domain[domain].append(name)
    rows = (f"| `{domain}` | {', '.join(names)} |" for domain, names in by_domain.items())
    return "\n".join(["| Domain | Ops |", "|---|---|", *rows])


def page():
    supported = {(domain, name) for domain, name, _ in _native.importable_ops()}
    standard = {(x.domain or "ai.onnx", x.name) for x in onnx.defs.get_all_schemas()}
    found = outcomes()
    counts = Counter(", ".join(reasons) for reasons in found.refused.values())
    refusals = "\n".join(f"| {reason} | {count} |" for reason, count in sorted(counts.items()))
    total = sum(map(len, [found.passed, found.more_exact, found.wrong, found.refused]))
    return f"""\
# ONNX ops

<!-- Generated: python tests/onnx/conformance.py > docs/onnx-ops.md -->

[ONNX models](onnx.md) says how these are run.

## Supported

{op_table(supported)}

## Refused

These are the other ops of onnx {onnx.__version__}.

{op_table(standard - supported)}

## Node tests

`make test` runs the node tests of that package through `tremula.onnx_backend`, at their own
tolerances, leaving out {len(found.drawn)} that fix a random draw. Of the other {total:,}, \
{len(found.passed):,} pass and
{len(found.wrong)} give a wrong value.

{len(found.more_exact)} tests of the inverse DFT expect a float32 rounding error where
the exact result is zero. Tremula gives zero, as ONNX's reference does in float64.

{len(found.refused)} are refused:

| For | Tests |
|---|---|
{refusals}
"""


if __name__ == "__main__":
    print(page(), end="")
