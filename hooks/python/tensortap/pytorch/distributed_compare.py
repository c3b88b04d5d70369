"""msprobe's entry point for comparing two steps, rank by rank."""

from __future__ import annotations

import os
import sys
from typing import Any

from tensortap._command import AnyPath
from tensortap._compare import Comparison, run_comparison

_MAPPINGS = ["data_mapping", "cell_mapping", "layer_mapping"]
# Passed on as flags, which the command honours or refuses.
_SWITCHES = ["xlsx", "consistent_check"]
_SETTINGS = ["backend", "config"]
# The rows always hold every tensor and its stack. Older guides pass the last two.
_ALWAYS_ON = ["fuzzy_match", "first_diff_analyze", "is_print_compare_log", "stack_mode", "auto_analyze"]


def compare_distributed(
    npu_dump_dir: AnyPath, bench_dump_dir: AnyPath, output_path: AnyPath, **kwargs: Any
) -> Comparison:
    """Writes one XLSX for each rank, or one CSV with `xlsx=False`. Prints the verdict, and returns the answer."""
    unknown = sorted(kwargs.keys() - {*_MAPPINGS, *_SWITCHES, *_SETTINGS, *_ALWAYS_ON})
    if unknown:
        raise TypeError(f"compare_distributed() does not take {', '.join(unknown)}")
    kwargs.setdefault("xlsx", True)
    flags = [f"--output={os.fspath(output_path)}"]
    flags += [f"--{name}" for name in _SWITCHES if kwargs.get(name)]
    flags += [f"--{name}={kwargs[name]}" for name in _SETTINGS if kwargs.get(name)]
    answer = run_comparison(npu_dump_dir, bench_dump_dir, flags, {name: kwargs.get(name) for name in _MAPPINGS})

    # Scripts written for msprobe do not look at the result.
    culprit = [f"{answer.culprit.name}, rank {answer.culprit.rank}: {answer.culprit.reason}"] if answer.culprit else []
    lines = [answer.verdict, *culprit, *answer.missing, *answer.notes, f"every row is in {os.fspath(output_path)}"]
    print("tensortap: " + "\n  ".join(lines), file=sys.stderr)
    return answer
