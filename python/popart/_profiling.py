"""The options that time steps and write profiles, which every IPU front end takes."""

import functools
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from tremula._core import _Job

VARIABLE = "POPLAR_ENGINE_OPTIONS"

TIMERS = ("debug.instrument", "debug.instrumentCompute", "debug.instrumentExternalExchange")
# The rows of the option tables, by their note.
OPTION_ROWS = {
    "Any one of these times every step, for the summary report and the profile.": dict.fromkeys(
        TIMERS, "false"
    ),
    "Writes a [profile](profiling.md#from-an-ipu-program) into a folder within `directory`. "
    "With only `outputGraphProfile` it has no times.": {
        "autoReport.all": "false",
        "autoReport.outputGraphProfile": "false",
        "autoReport.outputExecutionProfile": "false",
        "autoReport.directory": ".",
    },
}

# How many programs of this process have been given each folder.
_taken: Counter[str] = Counter()


class Profiling(NamedTuple):
    """What the options come to."""

    is_timed: bool
    # Where each program gets a folder, if profiles are written.
    directory: str | None


def profiling_of(engine_options: Mapping[str, Any]) -> Profiling:
    """The environment variable overrides `engine_options`. A wrong value only warns."""
    options = {**engine_options, **_from_environment()}

    def is_on(name: str, default: bool = False) -> bool:
        value = str(options.get(name, default)).lower()
        if value not in ("true", "false"):
            _ignore(f'the engine option {name} should be "true" or "false", not {value!r}')
            return default
        return value == "true"

    everything, timers = is_on("autoReport.all"), [is_on(name) for name in TIMERS]
    has_times = is_on("autoReport.outputExecutionProfile", everything)
    is_written = is_on("autoReport.outputGraphProfile", everything) or has_times
    directory = str(options.get("autoReport.directory") or ".")
    return Profiling(has_times or any(timers), _anchored(directory) if is_written else None)


def new_folder(directory: str, name: str) -> str:
    """A folder called `name`, or nearly so, that no other program of the job writes to."""
    name, job = re.sub(r"[^\w.-]+|^\.", "_", name)[:60] or "program", _Job()
    folder = os.path.join(directory, f"{name}.rank{job.rank}" if job.size > 1 else name)
    _taken[folder] += 1
    return folder if _taken[folder] == 1 else f"{folder}~{_taken[folder]}"


def _anchored(directory: str) -> str:
    """The same folder after a change of the current one. If that is gone, writing will say so."""
    try:
        return os.path.abspath(directory)
    except OSError:
        return directory


@functools.cache
def _ignore(problem: str) -> None:
    """Warns once. A report is no reason to stop a program."""
    logging.getLogger("tremula").warning("%s, so it is ignored", problem)


def _from_environment() -> dict[str, Any]:
    text = os.environ.get(VARIABLE, "").strip()
    try:
        options = json.loads(text or "{}")
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):
        _ignore(
            f'{VARIABLE} should be a JSON object such as {{"autoReport.all": "true"}}, not {text!r}'
        )
        return {}
    return options
