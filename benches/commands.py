"""Each offline command and report format on dumps of real models, ours and msprobe's, beside msprobe's own."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import tensortap
import torch
import workloads
from measuring import Cost, duration, in_own_process, median_cost, median_seconds, row, run, table
from torch_steps import debugged

_DUMPS = ["small/L0/statistics", "decode/mix/statistics", "small/mix/tensor"]
_SIDES = ("target", "golden")
_PAIR = ["-tp", "target/step0", "-gp", "golden/step0", "-o", "output"]
# Ours, and whether msprobe has the same.
_JOBS: dict[str, tuple[list[str], bool]] = {
    "`compare`, CSV and page": (["compare", *_PAIR], True),
    "`compare --xlsx`": (["compare", *_PAIR, "--xlsx"], True),
    "`compare --json --no-rows`": (["compare", *_PAIR, "--json", "--no-rows"], False),
    "`overflow_check`": (["overflow_check", "-i", "target/step0", "-o", "output/"], True),
    "`show`": (["show", "target", "*"], False),
    "`export`": (["export", "target", "-o", "output", "--format", "msprobe"], False),
}


def command_cost(command: Sequence[str], folder: Path, variables: Mapping[str, object] = {}) -> Cost:
    """Of the whole process, which may write to `output`."""

    def once() -> Cost:
        cost = run(command, folder, variables, statuses=(0, 1, 3) if command[0] == "tensortap" else (0,))
        shutil.rmtree(folder / "output", ignore_errors=True)
        return cost

    return median_cost(once)


def _record(tool: str, case: str, dump: Path) -> None:
    name, level, task = case.split("/")
    workload = workloads.make(name)
    if dump.name == "target":
        with torch.no_grad():
            workload[0].model.layers[2].mlp.up_proj.weight *= 1.5
    debugged(tool, dump, workload, level=level, task=task)()


def measure(scratch: Path) -> None:
    table("Commands", "Dump", "Job", "On our dump", "On msprobe's", "msprobe", "Ratio")
    for case in _DUMPS:
        ours, theirs = (scratch / case / tool for tool in ("tensortap", "msprobe"))
        for folder in (ours, theirs):
            folder.mkdir(parents=True)
            for side in _SIDES:
                in_own_process(_record, folder.name, case, folder / side)
        for job, (arguments, has_peer) in _JOBS.items():
            costs = [command_cost(["tensortap", *arguments], folder) for folder in (ours, theirs)]
            peer = command_cost(["msprobe", *arguments], theirs) if has_peer else None
            row(case, job, *costs, *([peer, f"{peer.seconds / costs[1].seconds:.0f}"] if peer else ["", ""]))
        _from_python(case, ours, theirs)


def _from_python(case: str, *folders: Path) -> None:
    def compare(folder: Path) -> float:
        return median_seconds(lambda: tensortap.compare(folder / "target", folder / "golden"))

    def load(folder: Path) -> float:
        return median_seconds(lambda: tensortap.load(folder / "target").records)

    for job in (compare, load):
        row(case, f"`tensortap.{job.__name__}()`", *(duration(job(folder)) for folder in folders), "", "")
