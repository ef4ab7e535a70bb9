"""The executable cache, through sessions and the command."""

import resource
import subprocess

import numpy as np
import pytest
from small_models import COMMAND, batch, command, perceptron, refusal, save, sieve

import tremula

MODEL = perceptron()


def flip(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


DAMAGE = {
    "empty": lambda data: b"",
    "half a header": lambda data: data[:32],
    "truncated": lambda data: data[:-1],
    "extended": lambda data: data + b"\0",
    "header": lambda data: flip(data, 0),
    "contents": lambda data: flip(data, len(data) // 2),
}


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "nested" / "my cache"


def run(cache, rows=5, model=MODEL):
    return tremula.Session(model, cache_dir=cache).run(batch(rows))["y"].tobytes()


def contents(folder, pattern="*"):
    return {path.name: path.read_bytes() for path in folder.glob(pattern) if path.is_file()}


def inodes(folder):
    """An entry that is written again gets another."""
    return {path.name: path.stat().st_ino for path in folder.iterdir()}


def run_arguments(tmp_path, cache):
    np.savez(tmp_path / "in.npz", **batch(5))
    model = save(MODEL, tmp_path / "model.onnx")
    return ["run", model, "--input", tmp_path / "in.npz", "--cache-dir", cache]


def test_a_hit_writes_nothing_and_gives_the_same_bits(cache):
    assert run(cache) == run(None)
    written = inodes(cache)
    assert run(cache) == run(None)
    assert inodes(cache) == written


def test_a_new_length_adds_a_plan_and_no_weights(cache):
    run(cache)
    weights = contents(cache, "*.weight")
    assert len(weights) == 2
    for rows in [1, 2, 300]:
        run(cache, rows)
    assert contents(cache, "*.weight") == weights
    assert len(contents(cache, "*.plan")) == 4


def test_other_weights_and_another_instruction_set_are_misses(cache, monkeypatch):
    other = perceptron(seed=1)
    assert run(cache) != run(cache, model=other) == run(None, model=other)
    monkeypatch.setenv("TREMULA_ISA", "portable")
    assert run(cache) == run(None)


@pytest.mark.parametrize("kind", ["plan", "weight"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(cache, kind, damage):
    expected, whole = run(cache), contents(cache)
    for name, data in contents(cache, f"*.{kind}").items():
        (cache / name).write_bytes(DAMAGE[damage](data))
    assert run(cache) == expected
    assert contents(cache) == whole


def test_a_session_outlives_its_entries(cache):
    expected = run(cache)
    session = tremula.Session(MODEL, cache_dir=cache)
    session.run(batch(5))
    command("cache", "clear", "--cache-dir", cache)
    assert session.run(batch(5))["y"].tobytes() == expected


def test_processes_fill_one_cache_at_once(tmp_path, cache):
    arguments = [*COMMAND, *run_arguments(tmp_path, cache), "--output"]
    outputs = [tmp_path / f"{index}.npy" for index in range(6)]
    racers = [subprocess.Popen([*arguments, path], stderr=subprocess.PIPE) for path in outputs]
    assert [racer.communicate(timeout=60)[1] for racer in racers] == [b""] * 6
    assert {np.load(path).tobytes() for path in outputs} == {run(None)}
    written = inodes(cache)
    run(cache)
    assert inodes(cache) == written
    assert len(written) == 3


def test_other_files_are_left_alone(cache, monkeypatch):
    run(cache)
    entry = next(iter(contents(cache, "*.plan").values()))
    foreign = {"notes.txt": b"x" * 10**6, "0" * 32 + ".plan": b"mine", "backup.plan": entry}
    for name, data in foreign.items():
        (cache / name).write_bytes(data)
    (cache / ("1" * 32 + ".weight")).mkdir()

    listing = command("cache", "list", "--cache-dir", cache).stdout
    assert "1 plan and 2 weights" in listing
    assert not any(name in listing for name in foreign)
    monkeypatch.setenv("TREMULA_CACHE_LIMIT", "500K")
    run(cache, rows=6)
    assert "removed 2 plans and 2 weights" in command("cache", "clear", "--cache-dir", cache).stdout
    assert contents(cache) == foreign
    assert (cache / ("1" * 32 + ".weight")).is_dir()


def test_the_size_is_bounded_and_the_least_recently_used_goes(cache, monkeypatch):
    monkeypatch.setenv("TREMULA_CACHE_LIMIT", "700 KiB")
    run(cache)
    favourites = inodes(cache)
    for seed in range(1, 8):
        run(cache, model=perceptron(seed=seed))
        assert sum(map(len, contents(cache).values())) <= 700 * 1024
        run(cache)
    assert favourites.items() <= inodes(cache).items()


def test_prune_keeps_to_a_size(cache):
    run(cache)
    assert "removed 0 plans and 0 weights" in command("cache", "prune", "--cache-dir", cache).stdout
    command("cache", "--cache-dir", cache, "prune", "--max-size", "150k")
    assert len(contents(cache, "*.weight")) == 1
    assert "not a size" in refusal("cache", "prune", "--max-size", "lots", status=2)


@pytest.mark.parametrize("limit", ["1K", "200K"])
def test_compile_fails_if_the_model_exceeds_the_limit(tmp_path, cache, limit):
    command(*run_arguments(tmp_path, tmp_path / "roomy"))
    arguments = ["compile", tmp_path / "model.onnx", "--dim=batch=1", "--cache-dir", cache]
    assert "TREMULA_CACHE_LIMIT" in refusal(*arguments, TREMULA_CACHE_LIMIT=limit)


def test_a_bad_limit_is_refused(cache, monkeypatch):
    monkeypatch.setenv("TREMULA_CACHE_LIMIT", "lots")
    with pytest.raises(tremula.Error, match="TREMULA_CACHE_LIMIT"):
        run(cache)


def test_an_unusable_folder_gives_one_warning(tmp_path, capfd):
    blocker = tmp_path / "a file"
    blocker.touch()
    assert run(blocker) == run(None)
    assert capfd.readouterr().err.count("warning: cannot write to the cache") == 1
    assert command(*run_arguments(tmp_path, blocker)).stderr.count("warning") == 1
    command("compile", tmp_path / "model.onnx", "--dim=batch=1", "--cache-dir", blocker, status=1)


def test_a_full_folder_gives_one_warning_and_keeps_no_fragment(tmp_path, cache):
    finished = subprocess.run(
        [*COMMAND, *run_arguments(tmp_path, cache)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        capture_output=True,
        check=True,
    )
    assert finished.stderr.count(b"warning") == 1
    assert [path.suffix for path in cache.iterdir()] == [".plan"]


def test_a_read_only_folder_still_serves(cache):
    expected = run(cache)
    for path in [*cache.iterdir(), cache]:
        path.chmod(0o555)
    try:
        assert run(cache) == expected
        assert run(cache, rows=6) == run(None, rows=6)
    finally:
        cache.chmod(0o755)


def test_a_model_in_pieces_runs_whatever_the_state_of_the_folder(tmp_path, cache, capfd):
    def result(folder):
        session = tremula.Session(sieve(), cache_dir=folder)
        return session.run({"all": batch(9)["x"]})["y"].tobytes()

    expected, blocker = result(None), tmp_path / "a file"
    assert result(cache) == expected
    written = inodes(cache)
    assert result(cache) == expected
    assert inodes(cache) == written
    assert {path.suffix for path in cache.iterdir()} == {".plan", ".weight"}
    blocker.touch()
    assert result(blocker) == expected
    assert capfd.readouterr().err.count("warning") == 1


def test_the_library_has_a_cache_only_if_asked(tmp_path, cache, monkeypatch):
    run(None)
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv("TREMULA_CACHE_DIR", str(cache))
    run(None)
    assert contents(cache)


def test_the_command_prefers_its_option_then_the_environment_then_the_users_folder(tmp_path):
    arguments = ["compile", save(perceptron(rows=1), tmp_path / "model.onnx")]
    named, inherited, default = tmp_path / "a", tmp_path / "b", tmp_path / "user-cache" / "tremula"

    def in_use():
        return [folder for folder in [named, inherited, default] if folder.exists()]

    command(*arguments, "--no-cache", TREMULA_CACHE_DIR=str(inherited))
    assert in_use() == []
    command(*arguments, "--cache-dir", named, TREMULA_CACHE_DIR=str(inherited))
    assert in_use() == [named]
    command(*arguments, TREMULA_CACHE_DIR=str(inherited))
    assert in_use() == [named, inherited]
    command(*arguments)
    assert in_use() == [named, inherited, default]
