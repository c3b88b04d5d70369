# Each target does its own set-up. It needs Rust, g++ 12 and Python 3.10 or later, and `make test` Chromium too.

PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# The torch releases that Ascend images ship. `make test-torch` runs the capture tests on each.
OLDER_TORCH := 2.5.1 2.7.1
# The releases that `make test-verl` runs.
VERL := 0.7.1 0.9.1
# The wheels that `make dist` builds.
ARCHITECTURES := x86_64 aarch64

# `make install` puts its files under DESTDIR and PREFIX. With FROM=FOLDER it takes that build, and runs no cargo.
PREFIX ?= /usr/local
ROOT := $(DESTDIR)$(PREFIX)
BUILT := $(or $(FROM),$(or $(CARGO_TARGET_DIR),target)/release)
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
SAVE := install -Dm644 /dev/stdin
PKG_CONFIG_FILE := lib/pkgconfig/tensortap.pc
BASH_FILE := share/bash-completion/completions/tensortap
ZSH_FILE := share/zsh/site-functions/_tensortap
FISH_FILE := share/fish/vendor_completions.d/tensortap.fish

SHELL := bash
.SHELLFLAGS := -o pipefail -c
.DELETE_ON_ERROR:
export PATH := $(BIN):$(PATH)
# Cargo and the tests' own builds choose their number of jobs.
unexport MAKEFLAGS MFLAGS

.PHONY: demo test lint lint-rust lint-python test-rust test-python test-torch test-verl test-aarch64 header bench
.PHONY: package release install uninstall dist

demo: $(VENV)/.demo package
	tensortap dump -o dump/golden --seed 0 -- python examples/train.py
	tensortap dump -o dump/target --seed 0 -- python examples/train.py --bf16 --fault
	tensortap compare dump/target dump/golden; test $$? = 1  # the status of a finding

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

test-python: $(VENV)/.test $(VENV)/.peer package
	MSPROBE_LIBRARIES=$(abspath $(VENV))/peer/msprobe/lib $(BIN)/pytest -n 2 --dist loadfile

test-torch: $(OLDER_TORCH:%=test-torch-%)

test-torch-%: $(VENV)/.pip
	$(PYTHON) -m venv $(VENV)-$*
	$(BIN)/uv pip install --quiet --python $(VENV)-$* torch==$* "transformers<4.54" numpy safetensors pytest pytest-xdist
	$(VENV)-$*/bin/pip install --quiet .
	PATH=$(abspath $(VENV)-$*)/bin:$$PATH pytest -n 2 --dist loadfile tests/pytorch

test-verl: $(VENV)/.test $(VERL:%=$(VENV)/verl/%/.done) $(VENV)/verl/common/.done package
	VERL_RELEASES="$(VERL)" VERL_PACKAGES=$(VENV)/verl $(BIN)/pytest tests/verl

$(VENV)/verl/%/.done: tests/verl/requirements.txt $(VENV)/.pip
	$(BIN)/uv pip install --quiet --python $(VENV) --no-deps --target $(@D) $(if $(filter common,$*),-r $<,verl==$*)
	touch $@

# The Rust, C and preload tests for aarch64 Linux, under qemu-user. It installs with apt-get, and rustup or micromamba.
test-aarch64: $(VENV)/.test package
	tests/aarch64/run.sh

header:
	UPDATE_HEADER=1 cargo test --package tensortap-ffi --test header

# In an environment of its own, since msprobe needs an older torch. ONLY names suites of benches/run.py.
bench: $(VENV)/.pip
	$(PYTHON) -m venv $(VENV)-bench
	$(BIN)/uv pip install --quiet --python $(VENV)-bench --group bench
	$(VENV)-bench/bin/pip install --quiet .
	PATH=$(abspath $(VENV)-bench)/bin:$$PATH python benches/run.py $(if $(ONLY),--only $(ONLY))

# As a user would install it, so that the tests run what the wheel holds.
package: $(VENV)/.pip
	$(BIN)/pip install --quiet .

release:
	cargo build --release --locked

# `compare` stays off PATH, where ImageMagick has that name.
install: $(if $(FROM),,release)
	install -D "$(BUILT)/tensortap" "$(ROOT)/bin/tensortap"
	install -D "$(BUILT)/compare" "$(ROOT)/libexec/tensortap/compare"
	install -D "$(BUILT)/libtensortap.so" "$(ROOT)/lib/libtensortap.so"
	install -Dm644 -t "$(ROOT)/include" include/tensortap.h include/tensortap.hpp
	install -Dm644 -t "$(ROOT)/share/doc/tensortap" LICENSE NOTICE
	{ echo "prefix=$(PREFIX)"; sed 's/@VERSION@/$(VERSION)/' packaging/tensortap.pc.in; } | $(SAVE) "$(ROOT)/$(PKG_CONFIG_FILE)"
	"$(BUILT)/tensortap" completions bash | $(SAVE) "$(ROOT)/$(BASH_FILE)"
	"$(BUILT)/tensortap" completions zsh | $(SAVE) "$(ROOT)/$(ZSH_FILE)"
	"$(BUILT)/tensortap" completions fish | $(SAVE) "$(ROOT)/$(FISH_FILE)"

uninstall:
	cd "$(ROOT)" && rm -rf bin/tensortap libexec/tensortap lib/libtensortap.so include/tensortap.h include/tensortap.hpp \
		share/doc/tensortap $(PKG_CONFIG_FILE) $(BASH_FILE) $(ZSH_FILE) $(FISH_FILE)

# Wheels for glibc 2.17 and later, in dist/. Rust for another architecture comes from rustup, or else by micromamba.
dist: $(ARCHITECTURES:%=dist-%)

dist-%: $(VENV)/.dist LICENSE-crates
	packaging/wheel.sh $*

LICENSE-crates: Cargo.lock packaging/crate_licences.py
	$(PYTHON) packaging/crate_licences.py > $@

$(VENV)/.pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	touch $@

# msprobe's ATB probe, which the tests check ours against. It is not importable from there.
$(VENV)/.peer: $(VENV)/.pip
	$(BIN)/uv pip install --quiet --python $(VENV) --no-deps --target $(VENV)/peer mindstudio-probe==26.2.0
	touch $@

$(VENV)/.demo $(VENV)/.test $(VENV)/.dist: $(VENV)/.%: $(VENV)/.pip pyproject.toml
	$(BIN)/uv pip install --quiet --python $(VENV) --group $*
	touch $@
