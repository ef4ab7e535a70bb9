"""`popdist` and `poprun`."""

import json
import sys

import pytest

import popart
import popdist
import popdist.popart
from tests.jobs import POPRUN, failed, mpiexec, poprun, run, run_script, succeeded

PLACE = """
    import json, os, sys, popdist as p
    place = [p.isPopdistEnvSet(), p.getInstanceIndex(), p.getNumInstances(),
             p.getNumTotalReplicas(), p.getNumLocalReplicas(), p.getReplicaIndexOffset(),
             p.getLocalInstanceIndex(), p.getNumIpusPerReplica(),
             os.environ.get("OMPI_COMM_WORLD_RANK"), os.environ.get("OMPI_COMM_WORLD_SIZE")]
    assert not {"torch", "tensorflow", "popart"} & set(sys.modules)
    os.write(1, json.dumps(place).encode() + b"\\n")
"""


def places(launcher, **settings):
    lines = succeeded(run_script(launcher, PLACE, **settings)).splitlines()
    return sorted(map(json.loads, lines))


def test_without_a_launcher_there_is_one_instance():
    assert places([]) == [[False, 0, 1, 1, 1, 0, 0, 1, None, None]]
    popdist.init()
    popdist.init()
    assert popdist.isBackendInitialized()
    assert popdist.execute_on_instances({0}, max, 2, 3) == 3
    assert popdist.execute_on_instances(set(), max, 2, 3) is None
    with pytest.raises(ValueError, match=r"\[1\]"):
        popdist.execute_on_instances({1}, print)


def test_each_instance_learns_its_place():
    flags = ["--num-instance", "2", "--num-replicas", "6", "--ipus-per-replica=4", "-vv"]
    hardware = ["--vipu-partition", "p", "--reset-partition=no", "--print-topology", "yes"]
    assert places([*POPRUN, *flags, *hardware]) == [
        [True, 0, 2, 6, 3, 0, 0, 4, "0", "2"],
        [True, 1, 2, 6, 3, 3, 1, 4, "1", "2"],
    ]


def test_each_process_of_a_plain_mpiexec_is_an_instance():
    assert places(mpiexec()) == [[False, i, 2, 2, 1, i, i, 1, None, None] for i in range(2)]


@pytest.mark.parametrize(
    ("mishap", "status", "message"),
    [("sys.exit(7)", 7, "exited with status 7"), ("os.kill(os.getpid(), 9)", 137, "was killed")],
)
def test_an_instance_that_fails_before_it_imports_tremula_ends_the_job(mishap, status, message):
    script = f"""
        import os, sys
        if os.environ["OMPI_COMM_WORLD_RANK"] == "1": {mishap}
        import popdist
        popdist.synchronize()
    """
    result = run_script(poprun(), script)
    assert (result.returncode, f"instance 1 {message}" in result.stderr) == (status, True), result


def test_one_instance_needs_no_mpi():
    found = places(poprun(1, 4), env={"TREMULA_MPIEXEC": "/missing/mpiexec"})
    assert found == [[True, 0, 1, 4, 4, 0, 0, 1, "0", "1"]]


def test_open_mpis_flags_and_the_programs_words_get_through(tmp_path):
    words = [":", "-n", "a b", "", "$HOME", "--num-replicas"]
    flags = [
        *("--mpi-local-args", "-x GIVEN='a b' -x HOME"),
        *("--mpi-global-args", "--allow-run-as-root"),
        f"--mpi-global-args=--mca btl_tcp_if_include lo --output-filename {tmp_path}",
        "--mpi-global-args=--bind-to none",
        *("--executable-cache-path", tmp_path),
    ]
    script = (
        "import os, sys; print([os.getenv('GIVEN'), os.getenv('POPTORCH_CACHE_DIR'), sys.argv])"
    )
    result = run_script([*poprun(), *flags], script, *words)
    succeeded(result)
    assert "no use for --allow-run-as-root --mca btl_tcp_if_include lo" in result.stderr
    expected = f"{['a b', str(tmp_path), ['-c', *words]]}\n"
    assert [file.read_text() for file in tmp_path.glob("rank.?.stdout")] == [expected] * 2


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("mpiexec (Open MPI) 5.0.11", ["--host a:2,b:2", "--bind-to none", "-x GIVEN", "--tag-o"]),
        ("HYDRA build details:", ["-hosts a:2,b:2", "-prepend-rank"]),
    ],
)
def test_hosts_share_the_instances_under_either_launcher(tmp_path, version, expected):
    echo = tmp_path / "mpiexec"
    echo.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "{version}" || echo "$@"\n')
    echo.chmod(0o755)
    flags = ["--host", "a, b", "--mpi-global-args", "--tag-output -x GIVEN=1"]
    line = succeeded(run([*poprun(4), *flags, "true"], env={"TREMULA_MPIEXEC": str(echo)}))
    assert [part for part in [*expected, "-n 4"] if part not in line] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--num-instances=2", "--num-replicas=3", "true"], "cannot share 3 replicas"),
        (["--num-instances=0", "true"], "not a positive whole number"),
        (["--mpi-local-args=-x", "true"], "-x needs the name"),
        (["--mpi-local-args='", "true"], "cannot split"),
        (["--num-instances=2"], "name a program"),
        (["--num-instances=2", "/missing/program"], "cannot run /missing/program"),
    ],
)
def test_misuse_is_explained(arguments, message):
    assert message in failed(run([*POPRUN, *arguments]))


def test_the_exit_status_is_the_programs():
    assert run([*poprun(), sys.executable, "-c", "raise SystemExit(7)"]).returncode == 7


def test_the_others_wait_for_the_chosen_instance(tmp_path):
    script = """
        import pathlib, sys, time, popdist
        file = pathlib.Path(sys.argv[1])
        def write(text):
            time.sleep(0.3)
            with file.open("x") as stream:
                stream.write(text)
        popdist.execute_on_instances({1}, write, text=str(popdist.getInstanceIndex()))
        assert file.read_text() == "1" and popdist.isBackendInitialized()
        popdist.finalizeBackend()
        assert not popdist.isBackendInitialized()
    """
    succeeded(run_script(poprun(), script, tmp_path / "file"))


def test_a_popart_session_gets_its_place(monkeypatch):
    place = {"NUM_TOTAL_REPLICAS": 6, "NUM_LOCAL_REPLICAS": 2, "REPLICA_INDEX_OFFSET": 4}
    for name, value in {**place, "NUM_IPUS_PER_REPLICA": 4}.items():
        monkeypatch.setenv(f"POPDIST_{name}", str(value))
    options = popart.SessionOptions()
    popdist.popart.configureSessionOptions(options)
    assert (options.enableReplicatedGraphs, options.replicatedGraphCount) == (True, 2)
    assert options.enableDistributedReplicatedGraphs
    assert (options.globalReplicationFactor, options.globalReplicaOffset) == (6, 4)
    assert popdist.popart.getDevice().numIpus == 8
    with pytest.raises(RuntimeError, match="--ipus-per-replica 4"):
        popdist.popart.getDevice(2)
