#!/usr/bin/env bash
# Builds the manylinux wheel of one architecture into dist/. `make dist` puts its tools on PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

arch=$1
triple=$arch-unknown-linux-gnu
rust=$(packaging/rust-for.sh "$triple")
python=$(command -v python)
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

echo "Building the wheel for $arch"
export CARGO=cargo-zigbuild CARGO_ZIGBUILD_PYTHON_PATH=$python CARGO_BUILD_TARGET=$triple.2.17
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target/dist}
# uv builds the wheel from an sdist, so nothing that an earlier build left in the checkout gets into it.
PATH=$rust:$PATH uv build --no-build-logs --no-build-isolation --python "$python" --out-dir "$scratch" \
  --config-setting=--build-option=--plat-name="linux_$arch"

# A function that glibc 2.17 lacks links into a library all the same, with no version for auditwheel to object to.
python -m zipfile --extract "$scratch"/*.whl "$scratch/files"
readelf --dyn-syms --wide "$scratch"/files/tensortap/*.so | awk '
  $5 == "GLOBAL" && $7 == "UND" && $8 !~ /@|^_?Py/ { print "glibc 2.17 has no " $8; lacking = 1 }
  END { exit lacking }'

# auditwheel gives the tag of the oldest glibc that will do, so a wheel that needs a newer one is not found here.
auditwheel repair --wheel-dir "$scratch/tagged" "$scratch"/*.whl
install -vDm644 -t dist "$scratch"/tagged/*"manylinux_2_17_$arch"*.whl
