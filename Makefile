# Each target sets up what it needs in .venv, given Rust and Python 3.11 or later.
# (The package also runs on Python 3.10; the pinned tools do not.)

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
STAMPS := $(VENV)/stamps

export HF_HUB_DISABLE_TELEMETRY := 1
export ORT_DISABLE_TELEMETRY := 1

# Folders are listed too, so that removing a file also causes a build.
RUST_SOURCES := $(wildcard Cargo.toml Cargo.lock .cargo/config.toml) $(shell find crates)
EXTENSION := python/tremula/_core.abi3.so

.PHONY: demo build test test-full test-install fuzz bench lint validate-ipu fit-ipu
# Two pip processes must not write to one environment, and benchmarks need a quiet machine.
.NOTPARALLEL:

demo: build $(STAMPS)/demo
	$(BIN)/python examples/train_digits.py

build: $(EXTENSION)

test: build $(STAMPS)/test
	cargo test --workspace --exclude tremula-python
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile

test-full: test $(STAMPS)/full
	$(BIN)/python -m pytest tests/full

test-install: $(STAMPS)/test
	$(BIN)/python -m pytest tests/install

# For example: make fuzz FUZZ="--seconds 60 onnx"
fuzz: build $(STAMPS)/test
	$(BIN)/python fuzz/run.py $(FUZZ)

bench: build $(STAMPS)/full
	$(BIN)/python -m benchmarks.speed --chart target/speed.svg
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.keras_fit
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.new_shapes
	$(BIN)/python -m benchmarks.first_step
	$(BIN)/python -m benchmarks.popart_overheads
	$(BIN)/python -m benchmarks.popxl_overheads
	$(BIN)/python -m benchmarks.profiling
	$(BIN)/python -m benchmarks.ipu_estimate

# Each takes CSV=FILE, which make passes on in the environment.
validate-ipu fit-ipu:
	@cargo run --quiet --package tremula-ipu --example calibrate -- $(@:-ipu=) "$$CSV"

lint: $(STAMPS)/lint
	cargo fmt --all --check
	rustfmt --check --edition 2024 fuzz/src/main.rs
	PYO3_PYTHON=$(abspath $(BIN)/python) cargo clippy --workspace --all-targets -- -D warnings
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("set PYTHON to a Python 3.11 or later")'
	$(PYTHON) -m venv $(VENV)

# The lists include one another, so each stamp depends on all of them.
$(STAMPS)/%: requirements/%.txt $(wildcard requirements/*.txt) | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-compile --requirement $<
	@mkdir -p $(@D) && touch $@

# The install is editable, so a change under python/ needs no build.
$(EXTENSION): $(STAMPS)/build pyproject.toml $(RUST_SOURCES)
	env -u CONDA_PREFIX VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop --release
	@touch -c $@
