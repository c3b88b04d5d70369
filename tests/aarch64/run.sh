#!/usr/bin/env bash
# The steps of `make test-aarch64`. It needs this machine's tensortap and pytest on PATH. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."

triple=aarch64-unknown-linux-gnu
export CARGO_TARGET_DIR=$PWD/target/aarch64
build=$CARGO_TARGET_DIR/$triple/debug

install_qemu_and_gcc() {
  command -v qemu-aarch64 >/dev/null && command -v aarch64-linux-gnu-g++ >/dev/null && return
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get update -qq
  # The recommended packages would register binfmt handlers with the kernel.
  "${as_root[@]}" apt-get install -qq --no-install-recommends qemu-user g++-aarch64-linux-gnu
}

install_qemu_and_gcc
PATH=$(packaging/rust-for.sh $triple):$PATH

export CARGO_BUILD_TARGET=$triple CARGO_PROFILE_DEV_DEBUG=false
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=qemu-aarch64
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
# AddressSanitizer works under qemu, but its leak check needs ptrace.
export ASAN_OPTIONS=detect_leaks=0
# qemu's forked children can hang in the slice allocator of a GLib before 2.76.
export G_SLICE=always-malloc

cargo build --locked --all-targets
cargo test --locked
cargo check --locked --package tensortap-torch

cc -static -Wall -Wextra -Werror -DQEMU="\"$(command -v qemu-aarch64)\"" tests/aarch64/runner.c -o "$build/tensortap.qemu"
# Last on PATH, so that plain `tensortap` is still this machine's.
PATH=$PATH:$build TENSORTAP_AARCH64=$build \
  pytest -rs tests/aarch64 tests/test_c_api.py tests/atb/test_{config_files,dump,hosts}.py tests/cann "$@"
