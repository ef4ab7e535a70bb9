"""Fuzzes the readers: `python fuzz/run.py [--seconds N] [TARGET ..]`. Exits with 1 on a finding.

Everything is kept under `target/fuzz`, so a later run goes on from the corpus of this one.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
FOLDER = HERE.parent / "target" / "fuzz"
TARGETS = ["onnx", "hlo", "text", "cache", "tensors"]
# The binary looks for hangs itself.
LIMITS = ["-rss_limit_mb=2048", "-max_len=16384", "-timeout=0", "-report_slow_units=100000"]
# Counting only new edges keeps the corpus quick to load, which every run starts with.
SEARCH = ["-use_counters=0", "-cross_over=0"]


def build() -> None:
    # The readers' libraries are fuzzed at the versions that the product has.
    shutil.copy(HERE.parent / "Cargo.lock", HERE)
    environment = {"RUSTC_WRAPPER": str(HERE / "instrument"), "CARGO_TARGET_DIR": str(FOLDER)}
    subprocess.run(
        ["cargo", "build", "--examples"], cwd=HERE, env=os.environ | environment, check=True
    )


def folder(kind: str, target: str) -> Path:
    path = FOLDER / kind / target
    path.mkdir(parents=True, exist_ok=True)
    return path


def log_of(target: str) -> Path:
    return folder("logs", "") / f"{target}.log"


def libfuzzer(target: str, *arguments: object) -> int:
    # With so little memory, whatever is not refused is quick to compute.
    environment = {"FUZZ_TARGET": target, "FUZZ_FOLDER": str(FOLDER), "TREMULA_MEMORY_LIMIT": "4M"}
    findings = f"-artifact_prefix={folder('findings', target)}/"
    command = [
        FOLDER / "debug" / "examples" / "fuzz",
        *LIMITS,
        *SEARCH,
        findings,
        *map(str, arguments),
    ]
    with log_of(target).open("w") as log:
        return subprocess.call(command, env=os.environ | environment, stderr=log)


def make_seeds() -> None:
    import seeds

    seeds.write(FOLDER / "seeds")
    sources = [folder("seeds", target) for target in ["text", "onnx", "hlo"]]
    libfuzzer("derive", "-runs=0", folder("corpus", "derive"), *sources)
    for target in TARGETS:
        libfuzzer(target, "-merge=1", folder("corpus", target), folder("seeds", target))


def fuzz(target: str, seconds: int) -> bool:
    """Whether nothing has been found, now or in a run whose findings are still there."""
    before = os.times()
    status = libfuzzer(target, f"-max_total_time={seconds}", folder("corpus", target))
    spent = sum(os.times()[2:4]) - sum(before[2:4])
    findings = sorted(folder("findings", target).iterdir())
    summary = f"{target}: {progress(target)} in {spent:.0f} s of CPU, {len(findings)} findings"
    print(summary, *findings, sep="\n  ", flush=True)
    if status != 0 or findings:
        print(f"  see {log_of(target)}", flush=True)
    return status == 0 and not findings


def progress(target: str) -> str:
    log = log_of(target).read_text(errors="replace")
    lines = re.findall(r"^#(\d+)\s.*cov: (\d+) .*rss: (\d+)Mb", log, re.MULTILINE)
    return "{} inputs, {} edges, {} MiB".format(*lines[-1]) if lines else "no inputs"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(TARGETS)} [default: all]")
    parser.add_argument("--seconds", type=int, default=600, help="for each target [default: 600]")
    parser.add_argument("--no-build", action="store_true", help="use the last build")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}")
    if not arguments.no_build:
        build()
    if not any(folder("seeds", "cache").iterdir()):
        make_seeds()
    outcomes = [fuzz(target, arguments.seconds) for target in arguments.targets or TARGETS]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
