"""The `poprun` command: works out the replicas, and hands over to `mpiexec`."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from typing import NoReturn

from popdist import _instance
from popdist._launchers import LaunchError, Request, launcher_command

_HARDWARE_FLAGS = (
    "--num-ilds",
    "--offline-mode",
    "--print-topology",
    "--remove-partition",
    "--reset-partition",
    "--sync-type",
    "--update-partition",
    "--vipu-allocation",
    "--vipu-cluster",
    "--vipu-partition",
    "--vipu-server-host",
    "--vipu-server-port",
    "--vipu-server-timeout",
)
_MPI_FLAGS = ("--mpi-global-args", "--mpi-local-args")
_CACHE_VARIABLES = (
    "POPART_CACHE_DIR",
    "POPTORCH_CACHE_DIR",
    "POPXL_CACHE_DIR",
    "TREMULA_CACHE_DIR",
)
# The starts of the names of the variables that go to other hosts unasked.
_FORWARDED = ("LD_LIBRARY_PATH", "PATH", "POP", "PYTHONPATH", "TF_POPLAR_FLAGS", "TREMULA_")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"cannot split {text!r}: {error}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="poprun",
        description="Starts instances of a program that together hold the replicas of one job.",
        epilog=f"These take a value and have no meaning here: {', '.join(_HARDWARE_FLAGS)}.",
    )
    add = parser.add_argument
    add("--num-instances", type=_count, default=1, metavar="I", help="processes [default: 1]")
    add("--num-replicas", type=_count, metavar="N", help="replicas in all [default: I]")
    add("--ipus-per-replica", type=_count, default=1, metavar="K", help="logical IPUs [default: 1]")
    add("-H", "--host", default="", metavar="A,B", help="hosts, which share the instances equally")
    add("--executable-cache-path", metavar="DIR", help="keep compiled programs here")
    for flag in _MPI_FLAGS:
        described = "flags for mpiexec, in Open MPI's spelling; -x NAME[=VALUE] exports a variable"
        add(flag, type=_words, action="extend", default=[], metavar="FLAGS", help=described)
    add("-v", "--verbose", "--vv", action="count", help="print the launcher's command line")
    for flag in _HARDWARE_FLAGS:
        add(flag, help=argparse.SUPPRESS)
    add("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    return parser


def _with_values_attached(arguments: Sequence[str]) -> list[str]:
    """Joins `--mpi-global-args --tag-output`, whose value argparse would take for a flag."""
    words, joined = list(arguments), []
    while words and words[0].startswith("-") and words[0] != "--":
        flag = words.pop(0)
        is_whole = "=" in flag or flag.startswith(("-v", "--vv", "--verb", "-h", "--help"))
        joined.append(flag if is_whole or not words else f"{flag}={words.pop(0)}")
    return joined + words


def _apply_exports(flags: Sequence[str]) -> tuple[list[str], list[str]]:
    """Sets the variable of each `-x`. Returns their names, and the other flags."""
    words, names, others = iter(flags), [], []
    for word in words:
        if word != "-x":
            others.append(word)
            continue
        name, has_value, value = next(words, "").partition("=")
        if not name:
            raise LaunchError("-x needs the name of a variable")
        if has_value:
            os.environ[name] = value
        names.append(name)
    return names, others


def _share_cache(folder: str) -> None:
    os.environ.update(dict.fromkeys(_CACHE_VARIABLES, folder))
    flag = shlex.quote(f"--executable_cache_path={folder}")
    os.environ["TF_POPLAR_FLAGS"] = f"{os.environ.get('TF_POPLAR_FLAGS', '')} {flag}".lstrip()


def _launch(options: argparse.Namespace, command: Sequence[str]) -> NoReturn:
    instances = options.num_instances
    replicas = options.num_replicas or instances
    hosts = options.host.replace(",", " ").split()
    if replicas % instances:
        raise LaunchError(f"{instances} instances cannot share {replicas} replicas equally")
    if hosts and instances % len(hosts):
        raise LaunchError(f"{len(hosts)} hosts cannot share {instances} instances equally")
    named, flags = _apply_exports(options.mpi_global_args + options.mpi_local_args)
    os.environ.update(
        POPDIST_NUM_TOTAL_REPLICAS=str(replicas),
        POPDIST_NUM_LOCAL_REPLICAS=str(replicas // instances),
        POPDIST_NUM_IPUS_PER_REPLICA=str(options.ipus_per_replica),
        POPDIST_UNIFORM_REPLICAS_PER_INSTANCE="1",
    )
    if options.executable_cache_path:
        _share_cache(os.path.abspath(options.executable_cache_path))
    if instances == 1 and not hosts and not flags:
        _instance.start(command)
    exported = [name for name in os.environ if name in named or name.startswith(_FORWARDED)]
    launcher = launcher_command(Request(instances, hosts, flags, exported))
    guarded = (_instance.GUARD + word for word in command)
    whole = [*launcher, sys.executable, "-m", _instance.__name__, *guarded]
    if options.verbose:
        print(f"poprun: {shlex.join(whole)}", file=sys.stderr, flush=True)
    _instance.become(whole)


def main() -> NoReturn:
    """Runs the command line. The exit status is the launcher's."""
    parser = _parser()
    options = parser.parse_args(_with_values_attached(sys.argv[1:]))
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("name a program to run")
    try:
        _launch(options, command)
    except LaunchError as error:
        sys.exit(f"poprun: {error}")
