"""Work in which every run has a new shape, so that Tremula compiles for each."""

import argparse
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.decoder import decoder_path, generate
from benchmarks.engines import Run, load_onnxruntime, load_tremula
from benchmarks.models import MODELS, QUANTISED_MINILM, ReferenceModel
from benchmarks.report import print_setup, print_table
from benchmarks.timing import interleave, time_ms, wait_until_idle

TOKENS = 128
LENGTHS = random.Random(0).sample(range(1, 201), k=200)
LOADERS = {"onnxruntime": load_onnxruntime, "tremula": load_tremula}


@dataclass(frozen=True)
class Job:
    path: Callable[[], Path]
    work: Callable[[Run], object]


def at_every_length(model: ReferenceModel) -> Job:
    batches = [model.inputs(length=length) for length in LENGTHS]

    def work(run: Run) -> None:
        for batch in batches:
            run(batch)

    return Job(model.path, work)


JOBS = {
    "decoder": Job(decoder_path, partial(generate, count=TOKENS)),
    "minilm": at_every_length(MODELS["minilm"]),
    "minilm-int8": at_every_length(QUANTISED_MINILM),
}


def turn(job: Job, engine: str, threads: int) -> list[float]:
    """Milliseconds to open the model, to do the work, and to do it again with known shapes."""
    path, runs = job.path(), []
    times = [time_ms(lambda: runs.append(LOADERS[engine](path, threads)))]
    times += [time_ms(partial(job.work, *runs)) for _ in range(2)]
    wait_until_idle()
    return times


def measure(name: str, threads: int, rounds: int) -> dict[str, str]:
    turns = {engine: partial(turn, JOBS[name], engine, threads) for engine in LOADERS}
    theirs, ours = interleave(turns, rounds).values()

    def speed(part: slice) -> str:
        pairs = zip(theirs, ours, strict=True)
        return f"{median(sum(a[part]) / sum(b[part]) for a, b in pairs):.2f}"

    return {
        "work": name,
        "ONNX Runtime, ms": f"{median(times[1] for times in theirs):.0f}",
        "Tremula, ms": f"{median(times[1] for times in ours):.0f}",
        "speed": speed(slice(1, 2)),
        "with opening": speed(slice(2)),
        "a second time": speed(slice(2, 3)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.new_shapes", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    print_setup(LOADERS, args.threads)
    rows = [measure(name, args.threads, args.rounds) for name in args.jobs]
    print_table(f"Every run at a new shape; medians of {args.rounds} new sessions", rows)


if __name__ == "__main__":
    main()
