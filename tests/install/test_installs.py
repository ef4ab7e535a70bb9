"""Each way to install the last commit gives a product that trains and runs a model.

`make test-install` runs these. They need the package registries. The three routes of pip share one
release build. Cargo's two cannot share it, and so are built without optimisation.
"""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx.parser
import pytest

ROOT = Path(__file__).parents[2]
MAX_WHEEL_SIZE = 25_000_000

# It starts at zero, and has to learn the weights 2 and -3.
MODEL = """
    <ir_version: 10, opset_import: ["": 21]>
    line (float[N,2] x) => (float[N,1] y) <float[2,1] w = {0, 0}> { y = MatMul(x, w) }
"""
X = np.tile(np.eye(2, dtype=np.float32), (4, 1))
Y = X @ np.float32([[2], [-3]])

IN_PYTHON = """
import numpy as np, popart, popdist, popxl, tremula

data = dict(np.load("data.npz"))
trainer = tremula.Trainer("model.onnx", tremula.MSE("y", "target"), tremula.SGD(0.5))
for _ in range(40):
    trainer.step(data)
trainer.export("tuned.onnx")
np.savez("outputs.npz", **tremula.Session("tuned.onnx").run({"x": data["x"]}))
"""

IN_RUST = """
use tremula::{Loss, Optimizer, Result, Session, Tensors, TrainerOptions};

fn main() -> Result<()> {
    let data = Tensors::read("data.npz")?;
    let options = TrainerOptions::new(Loss::mse("y", "target"), Optimizer::sgd(0.5));
    let mut trainer = options.open("model.onnx")?;
    for _ in 0..40 {
        trainer.step(&data)?;
    }
    trainer.export("tuned.onnx")?;
    Session::open("tuned.onnx")?.run([("x", &data["x"])])?.write("outputs.npz")
}
"""


def call(*command, **options):
    """Runs a command that cannot see the checkout's packages, and returns what it prints."""
    hidden = {"PYTHONPATH", "VIRTUAL_ENV", "PYO3_PYTHON"}
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    # Shared, so that what two ways of installing compile alike is compiled once.
    environment["CARGO_TARGET_DIR"] = str(ROOT / "target" / "install")
    done = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """Only what is committed."""
    folder = tmp_path_factory.mktemp("clone")
    call("git", "clone", "--quiet", ROOT, folder)
    return folder


@pytest.fixture(autouse=True)
def _workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    np.savez("data.npz", x=X, target=Y)


def assert_learned():
    np.testing.assert_allclose(np.load("outputs.npz")["y"], Y, atol=1e-4)
    for name in ["outputs.npz", "tuned.onnx"]:
        os.remove(name)


def check_command(tremula):
    training = "--loss mse --target target --optimizer sgd --lr 0.5 --epochs 40"
    files = "model.onnx --data data.npz --batch-size 8 --export tuned.onnx"
    call(tremula, "train", *files.split(), *training.split())
    call(tremula, "run", "tuned.onnx", "--input", "x=data.npz", "--output", "outputs.npz")
    assert_learned()


def check_pip_install(requirement):
    call(sys.executable, "-m", "venv", "environment")
    scripts = Path("environment/bin").absolute()

    def installed():
        listing = call(scripts / "pip", "list", "--format=freeze")
        return {line.split("==")[0] for line in listing.split()}

    before = installed()
    call(scripts / "pip", "install", "--no-cache-dir", requirement)
    assert installed() - before == {"numpy", "tremula"}
    call(scripts / "python", "-c", IN_PYTHON)
    assert_learned()
    check_command(scripts / "tremula")
    assert "usage" in call(scripts / "poprun", "--help")
    call(scripts / "python", "-c", "import sys; sys.modules['_tremula_imports']")


# First, since pip's checkout has the newest files and so would be compiled again.
def test_pip_installs_from_git(clone):
    check_pip_install(f"git+{clone.as_uri()}")


def test_the_wheel_is_small_whole_and_installs(clone):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", clone)
    (wheel,) = Path("dist").iterdir()
    print(f"{wheel.name} has {wheel.stat().st_size} bytes")
    assert wheel.stat().st_size < MAX_WHEEL_SIZE
    sources = call("git", "ls-files", cwd=clone / "python").splitlines()
    assert set(sources) <= set(zipfile.ZipFile(wheel).namelist())
    check_pip_install(wheel)


def test_the_source_distribution_installs(clone):
    call(sys.executable, "-m", "maturin", "sdist", "--out", Path("dist").absolute(), cwd=clone)
    (archive,) = Path("dist").iterdir()
    check_pip_install(archive)


@pytest.fixture
def _unoptimised(monkeypatch):
    monkeypatch.setenv("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")


@pytest.mark.usefixtures("_unoptimised")
def test_cargo_installs_from_git(clone):
    call("cargo", "install", "--git", clone.as_uri(), "--root", "installed")
    check_command(Path("installed/bin/tremula").absolute())


@pytest.mark.usefixtures("_unoptimised")
def test_another_crate_depends_on_it(clone):
    call("cargo", "new", "--vcs=none", "user")
    call("cargo", "add", "tremula", "--git", clone.as_uri(), cwd="user")
    Path("user/src/main.rs").write_text(IN_RUST)
    call("cargo", "run", "--release", "--manifest-path", "user/Cargo.toml")
    assert_learned()
