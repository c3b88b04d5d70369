#!/usr/bin/env bash
# Prints the folder of a cargo and a rustc that can build for the given target. It installs what is missing.
set -euo pipefail
cd "$(dirname "$0")/.."

triple=$1
conda_rust=$PWD/target/rust-for-$triple

if [[ ! -x $conda_rust/bin/cargo ]]; then
  if [[ -d $(rustc --print target-libdir --target "$triple") ]] || rustup target add "$triple" >&2; then
    dirname "$(command -v cargo)"
    exit
  fi
  echo "rustup did not add $triple, so Rust comes from conda-forge, by micromamba." >&2
  oldest=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
  micromamba create --yes --quiet --prefix "$conda_rust" -c conda-forge "rust>=$oldest" "rust-std-$triple>=$oldest" >&2
fi
echo "$conda_rust/bin"
