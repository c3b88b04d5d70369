#!/usr/bin/env bash
# Fuzzes the parsers with libFuzzer, on stable Rust: run.sh [SECONDS_EACH] [TARGET...]
# The corpus, the log and any input that fails are kept in target/fuzz/<target>/.
set -euo pipefail
cd "$(dirname "$0")"
work=$(realpath -m ../../target/fuzz)
seconds=${1:-120}
(($# > 1)) && shift || set -- $(ls seeds)

RUSTC_WORKSPACE_WRAPPER=$PWD/instrument.sh cargo build --locked --bin fuzz --features fuzzing --target-dir "$work" \
  --config profile.dev.opt-level=1 --config 'profile.dev.package."*".debug-assertions=false' \
  --config 'profile.dev.package."*".overflow-checks=false'

# An allocation that a header sized is then a failure, even if it is never touched.
ulimit -d $((3 << 20))
scratch=$(mktemp -d -p /dev/shm)
trap 'rm -rf "$scratch"' EXIT
failed=()
for target; do
  mkdir -p "$work/$target/corpus"
  TARGET=$target WORK=$scratch/$target RAYON_NUM_THREADS=1 "$work/debug/fuzz" "$work/$target/corpus" "seeds/$target" \
    -artifact_prefix="$work/$target/" -max_total_time="$seconds" -max_len=16384 -timeout=10 -close_fd_mask=1 \
    -print_final_stats=1 2>&1 | grep -av '^tensortap: ' >"$work/$target/log" || failed+=("$target")
  echo "$target: $(grep -a 'executed_units\|^SUMMARY' "$work/$target/log" | xargs -d '\n')"
done
((${#failed[@]} == 0))
