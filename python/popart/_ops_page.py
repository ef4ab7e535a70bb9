"""Prints docs/popart-ops.md from the table of ops."""

from . import _native
from ._op_table import GRAPHCORE, ONNX, Row
from ._opsets import GRAPHCORE_DOMAIN, ONNX_DOMAIN, methods_of, signature_of

_INTRODUCTION = """\
# The ops of `popart.Builder`

<!-- Generated: python -m popart._ops_page > docs/popart-ops.md -->

`args` is a list of tensor ids, in which `""` leaves out an optional input. A method returns its
output's id, or a list of ids if it takes `num_outputs` or has several outputs. Every method also
takes a `debugContext`, last unless it is shown. The standard ops mean what ONNX defines at the
model's opset. [PopART programs](popart.md#the-ops-of-aigraphcore) describes the others.
Where values decide a shape, as in `nonzero`, `compress`, `unique` and `nonmaxsuppression`, they
must follow from constants.
"""


def _line(names: list[str], row: Row, domain: str) -> str:
    parameters = list(signature_of(row).parameters.values())[1:]
    shown = parameters[:-1] if parameters[-1].name == "debugContext" else parameters
    cells = [", ".join(f"`{name}`" for name in names), f"`({', '.join(map(str, shown))})`"]
    if domain == ONNX_DOMAIN:
        cells.append(" to ".join(map(str, sorted({max(row.since, 6), row.until}))))
    return f"| {' | '.join(cells)} |"


def page() -> str:
    """The text of the page."""
    runnable = {(domain, op) for domain, op, _ in _native.importable_ops()}
    lines, refused = [_INTRODUCTION], set()
    for title, domain, rows, columns in (
        ("aiOnnx", ONNX_DOMAIN, ONNX, ["Methods", "Parameters", "Opsets"]),
        ("aiGraphcore", GRAPHCORE_DOMAIN, GRAPHCORE, ["Methods", "Parameters"]),
    ):
        lines += [f"## `{title}`\n", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
        for row in rows:
            names = [name for name, op in methods_of(row) if (domain, op) in runnable]
            refused |= {name for name, _ in methods_of(row)} - set(names)
            lines += [_line(names, row, domain)] if names else []
        lines.append("")
    lines += ["## Written but not run\n", "A session refuses a model that uses any of these:\n"]
    return "\n".join([*lines, ", ".join(f"`{name}`" for name in sorted(refused)), ""])


if __name__ == "__main__":
    print(page(), end="")
