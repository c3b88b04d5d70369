#!/usr/bin/env bash
# Wraps rustc, and gives libFuzzer's counters to the crates that parse. The summary's kernels would only be slowed.
if [[ " $* " =~ " --crate-name "(tensortap_(compare|capture)|fuzz)" " ]]; then
  set -- "$@" -Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-{level=3,inline-8bit-counters,pc-table,trace-compares}
fi
exec "$@"
