"""Prints docs/options.md from the table of options."""

import dataclasses
import itertools
from typing import Any

from ._option_table import OPTIONS, Effect
from ._options import spelled

_INTRODUCTION = """\
# Session options

<!-- Generated: python -m popart._options_page > docs/options.md -->

What each field of `popart.SessionOptions` does in Tremula. A `popxl` program reaches the same
object through `ir._pb_ir.getSessionOptions()`. Setting a field that does not exist is an
`AttributeError`. Every option but `enableEngineCaching` and `cachePath` is part of the cache key.
"""

_MEANINGS = {
    Effect.ACTS: "These change the results, the plan or the report.",
    Effect.ALWAYS_ON: "Tremula behaves in this way whatever the value.",
    Effect.IPU_ESTIMATE: "These act only on the [IPU estimate](ipu-estimate.md).",
    Effect.NO_MEANING: "These are stored and change nothing, for the reason given.",
}


def _shown(default: Any) -> str:
    return f"{type(default).__name__}()" if dataclasses.is_dataclass(default) else repr(default)


def page() -> str:
    """The text of the page."""
    lines = [_INTRODUCTION]
    for effect, meaning in _MEANINGS.items():
        lines += [
            f"## {effect.value}\n",
            f"{meaning}\n",
            "| Option and default | Note |",
            "|---|---|",
        ]
        options = (option for option in OPTIONS if option.effect is effect)
        for note, group in itertools.groupby(options, key=lambda option: option.note):
            names = (f"`{spelled(option.name)} = {_shown(option.default)}`" for option in group)
            lines.append(f"| {'<br>'.join(names)} | {note} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
