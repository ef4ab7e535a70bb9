"""Prints docs/popxl-ops.md from the signatures and the docstrings of the ops."""

import inspect
import types
from collections.abc import Iterator

from . import ops

_INTRODUCTION = """\
# PopXL ops

<!-- Generated: python -m popxl._ops_page > docs/popxl-ops.md -->

Every op of [`popxl`](popxl.md). The available memory proportion of a product or a convolution acts
on the [IPU estimate](ipu-estimate.md). That of another op has no meaning here, nor have
`enable_conv_dithering`, `no_overlap`, `momentum`, `sorted`, `storage_order` and `W`.
"""


def _rows(module: types.ModuleType) -> Iterator[str]:
    for name in module.__all__:
        if inspect.isfunction(function := getattr(module, name)):
            signature = inspect.signature(function)
            bare = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
            call = signature.replace(parameters=bare, return_annotation=signature.empty)
            yield f"| `{name}{call}` | {' '.join((function.__doc__ or '').split())} |"


def page() -> str:
    """The text of the page."""
    lines = [_INTRODUCTION]
    for module in ops, ops.var_updates, ops.collectives:
        lines += [f"## `{module.__name__}`\n", "| Op | Result |", "|---|---|", *_rows(module), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
