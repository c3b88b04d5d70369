# Each target does its own set-up. It needs Rust, g++ 12 and Python 3.10 or later, and `make test` Chromium too.

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# The torch releases that Ascend images ship. `make test-torch` runs the capture tests on each.
OLDER_TORCH := 2.5.1 2.7.1
# The releases that `make test-verl` runs.
VERL := 0.7.1 0.9.1

export PATH := $(BIN):$(PATH)
# Cargo and the tests' own builds choose their number of jobs.
unexport MAKEFLAGS MFLAGS

.PHONY: demo test lint lint-rust lint-python test-rust test-python test-torch test-verl test-aarch64 header bench install

demo: $(VENV)/.demo install
	$(BIN)/python examples/find_the_fault.py

test: lint test-rust test-python

lint: lint-rust lint-python

lint-rust:
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings

lint-python: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-rust:
	cargo test --locked

test-python: $(VENV)/.test $(VENV)/.peer install
	MSPROBE_LIBRARIES=$(abspath $(VENV))/peer/msprobe/lib $(BIN)/pytest -n 2 --dist loadfile

test-torch: $(OLDER_TORCH:%=test-torch-%)

test-torch-%: $(VENV)/.pip
	$(PYTHON) -m venv $(VENV)-$*
	$(BIN)/uv pip install --quiet --python $(VENV)-$* torch==$* "transformers<4.54" numpy safetensors pytest pytest-xdist
	$(VENV)-$*/bin/pip install --quiet .
	PATH=$(abspath $(VENV)-$*)/bin:$$PATH pytest -n 2 --dist loadfile tests/pytorch

test-verl: $(VENV)/.test $(VERL:%=$(VENV)/verl/%/.done) $(VENV)/verl/common/.done install
	VERL_RELEASES="$(VERL)" VERL_PACKAGES=$(VENV)/verl $(BIN)/pytest tests/verl

$(VENV)/verl/%/.done: tests/verl/requirements.txt $(VENV)/.pip
	$(BIN)/uv pip install --quiet --python $(VENV) --no-deps --target $(@D) $(if $(filter common,$*),-r $<,verl==$*)
	touch $@

# The Rust, C and preload tests for aarch64 Linux, under qemu-user. It installs with apt-get, and rustup or micromamba.
test-aarch64: $(VENV)/.test install
	tests/aarch64/run.sh

header:
	UPDATE_HEADER=1 cargo test --package tensortap-ffi --test header

bench:
	cargo bench --package tensortap-benches

# As a user would install it, so that the tests run what the wheel holds.
install: $(VENV)/.pip
	$(BIN)/pip install --quiet .

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	touch $@

# msprobe's ATB probe, which the tests check ours against. It is not importable from there.
$(VENV)/.peer: $(VENV)/.pip
	$(BIN)/uv pip install --quiet --python $(VENV) --no-deps --target $(VENV)/peer mindstudio-probe==26.2.0
	touch $@

$(VENV)/.demo $(VENV)/.test: $(VENV)/.%: $(VENV)/.pip pyproject.toml
	$(BIN)/uv pip install --quiet --python $(VENV) --group $*
	touch $@
