"""Prints docs/tensorflow-options.md from the tables of options and flags."""

import itertools
from enum import Enum

from popart._option_table import Effect, Option

from .flags import ACTING_FLAGS, IGNORED_FLAGS
from .option_table import OPTIONS

_INTRODUCTION = """\
# TensorFlow options

<!-- Generated: python -m tremula._tensorflow.options_page > docs/tensorflow-options.md -->

What each attribute of `ipu.config.IPUConfig` and each flag of `TF_POPLAR_FLAGS` does in Tremula.
Every attribute but `device_connection.*` and `process_index` is part of the cache key, so a run
finds what `PRE_COMPILE` compiled.
"""

_MEANINGS = {
    Effect.ACTS: "These change the results, the plan or its memory.",
    Effect.ALWAYS_ON: "Tremula behaves in this way whatever the value.",
    Effect.IPU_ESTIMATE: "These act only on the [IPU estimate](ipu-estimate.md).",
    Effect.NO_MEANING: "These are checked and stored, and change nothing.",
}


def _spelled(option: Option) -> str:
    attribute, _, key = option.name.partition(":")
    name = f'{attribute}["{key}"]' if key else attribute
    default = option.default.name if isinstance(option.default, Enum) else repr(option.default)
    return f"`{name} = {default}`"


def page() -> str:
    """The text of the page."""
    lines = [_INTRODUCTION]
    for effect, meaning in _MEANINGS.items():
        lines.append(
            f"## {effect.value}\n\n{meaning}\n\n| Attribute and default | Note |\n|---|---|"
        )
        options = (option for option in OPTIONS.values() if option.effect is effect)
        for note, group in itertools.groupby(options, key=lambda option: option.note):
            lines.append(f"| {'<br>'.join(map(_spelled, group))} | {note} |")
        lines.append("")
    lines.append("## TF_POPLAR_FLAGS\n\nThe variable is read by `configure_ipu_system`.")
    lines.append("An unknown flag is an error.\n\n| Flag | Effect |\n|---|---|")
    lines += [f"| `--{name}` | {note} |" for name, note in ACTING_FLAGS.items()]
    ignored = "<br>".join(f"`--{name}`" for name in IGNORED_FLAGS)
    lines.append(f"| {ignored} | None: they steer Poplar or the hardware. |\n")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
