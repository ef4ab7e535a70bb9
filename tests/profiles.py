"""Models for the tests of profiles, and readers of what a profile writes."""

import json
import re
from pathlib import Path

import numpy as np
from onnx import helper

from tests.small_models import declare, make_model

MARKUP = [
    "</script><script>window.pwned=1</script>",
    '<img src=x onerror="window.pwned=1">',
    "<!--<script>",
    "/*scripts*/ /*figures*/ $& &amp; \\",
    "\x1b[2J\x9b\x07\r\n\u202e\u2028 end",
]
# What a terminal would act on, or what would reorder a line.
UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")


def chain(names, width=8, rows=4):
    """A product from `x` for each name, which its node, its weight and its result all have."""
    random, nodes, weights, carried = np.random.default_rng(0), [], {}, "x"
    for name in names:
        result = "logits" if name == names[-1] else f"{name} result"
        nodes.append(helper.make_node("MatMul", [carried, f"{name} weight"], [result], name=name))
        rotation = np.linalg.qr(random.standard_normal((width, width)))[0]
        weights[f"{name} weight"], carried = rotation.astype(np.float32), result
    x, logits = (declare(name, "float32", [rows, width]) for name in ["x", "logits"])
    return make_model(nodes, [x], [logits], weights)


def chain_batch(width=8, rows=4):
    return {"x": np.ones((rows, width), np.float32), "labels": np.zeros(rows, np.int64)}


def figures_in(page):
    """The data that a page is drawn from."""
    text = Path(page).read_text()
    return json.loads(re.search(r'type="application/json">(.*?)</script>', text, re.DOTALL)[1])


def slices_in(trace, category="measured"):
    events = json.loads(Path(trace).read_text())["traceEvents"]
    return [event for event in events if event.get("cat") == category]


def written(folder):
    """The figures in one of the folders that an IPU program's profile is kept in."""
    names = sorted(path.name for path in Path(folder).iterdir())
    assert names == ["profile.html", "summary.txt", "trace.json"]
    return figures_in(Path(folder) / "profile.html")
