"""How far a profile can be trusted: its sum of times, its cost, and its planned peak of memory."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any, cast

import tremula
from benchmarks.growth import in_new_processes
from benchmarks.models import MODELS
from benchmarks.probes import memory_mib
from benchmarks.report import print_setup, print_table
from benchmarks.timing import time_ms
from benchmarks.workloads import WORKLOADS

THREADS = 2
RUNS = 3

# The options of each training step. Any other case is inference.
TRAINING: dict[str, tuple[str, dict[str, Any]]] = {
    "encoder, training": ("encoder", {}),
    "encoder, 2 replicas": ("encoder", {"replicas": 2}),
    "encoder, 2 stages": ("encoder", {"pipeline_stages": 2, "accumulation": 8}),
    "resnet, training": ("resnet", {}),
}
CASES = [*TRAINING, "minilm", "resnet50"]


def prepare(case: str) -> tuple[Callable[[], object], Callable[..., tremula.Profile]]:
    """A plain run of the case, and what profiles it."""
    if case in TRAINING:
        name, options = TRAINING[case]
        trainer = WORKLOADS[name].trainer(THREADS, **options)
        batch = next(WORKLOADS[name].batches())
        return partial(trainer.step, batch), partial(trainer.profile, batch)
    session, inputs = tremula.Session(MODELS[case].path(), THREADS), MODELS[case].inputs()
    return partial(session.run, inputs), partial(session.profile, inputs)


def memory_figures(case: str) -> Any:
    """The planned MiB, and those that opening the model and three plain runs add: data, and code.

    Code is the pages of libraries that are mapped from their files as they are first used.
    """
    import numpy.random  # noqa: F401  The inputs need it, and it is no part of a run.

    before, code_before = memory_mib("VmRSS"), memory_mib("RssFile")
    run, profile = prepare(case)
    for _ in range(3):
        run()
    added, code = memory_mib("VmHWM") - before, memory_mib("RssFile") - code_before
    return profile(runs=1).peak_bytes / 2**20, added - code, code


def idle_seconds(profile: tremula.Profile) -> float:
    found = re.search(r"^  idle +([\d.]+) ms", str(profile), re.MULTILINE)
    return float(found[1]) / 1e3 if found else 0.0


def measure(case: str, rounds: int) -> dict[str, str]:
    """Plain and profiled runs take turns, and each turn of one is set against the other's."""
    run, profile = prepare(case)
    costs, in_steps, idle, times = [], [], [], []
    for _ in range(rounds):
        profiled = profile(runs=RUNS)
        run()
        times.append(time_ms(lambda: [run() for _ in range(RUNS)]) / RUNS)
        costs.append(1e3 * profiled.seconds / times[-1] - 1)
        in_steps.append(sum(x["seconds"] for x in profiled.layers.values()) / profiled.seconds)
        idle.append(idle_seconds(profiled) / profiled.seconds)
    (memory,) = in_new_processes(1, memory_figures, case)
    planned, added, code = cast(tuple[float, float, float], memory)
    return {
        "case": case,
        "ms a run": f"{median(times):.1f}",
        "in steps": f"{median(in_steps):.1%}",
        "idle": f"{median(idle):.1%}",
        "cost of profiling": f"{median(costs):+.1%}",
        "planned MiB": f"{planned:.1f}",
        "added MiB": f"{added:.1f}",
        "planned against added": f"{planned / added - 1:+.1%}",
        "code MiB": f"{code:.1f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profiling", description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help=f"any of {CASES}")
    parser.add_argument("--rounds", type=int, default=15, help="turns that each kind of run takes")
    args = parser.parse_args()
    print_setup(["tremula"], THREADS)
    title = "Goals: at least 95% in steps or idle, a cost under 3%, memory within 10%"
    print_table(title, [measure(case, args.rounds) for case in args.cases])


if __name__ == "__main__":
    main()
