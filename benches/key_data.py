"""SingleSave and SingleComparator on ten steps of RL key data, beside msprobe's. Imports are not timed."""

from __future__ import annotations

import sys
from pathlib import Path

from measuring import duration, row, run, table

SAVE = """
import sys, time, torch
from {package}.core import SingleSave

torch.manual_seed(0)
saver, error, seconds = SingleSave(sys.argv[1]), float(sys.argv[2]), 0.0
for step in range(10):
    data = {{tag: torch.randint(150_000, (256, 4096)) for tag in ("prompts", "responses")}}
    data |= {{tag: torch.randn(256, 4096) * (1 + error) for tag in ("old_log_prob", "ref_log_prob", "advantages")}}
    began = time.perf_counter()
    saver.save(data)
    saver.step()
    seconds += time.perf_counter() - began
print(seconds)
"""
COMPARE = """
import time
from {package}.core import SingleComparator

began = time.perf_counter()
SingleComparator.compare("target", "golden", "rows")
print(time.perf_counter() - began)
"""


def _seconds(program: str, package: str, scratch: Path, *arguments: str) -> float:
    (folder := scratch / f"of_{package}").mkdir(exist_ok=True)
    command = [sys.executable, "-c", program.format(package=package), *arguments]
    return float(run(command, folder, statuses=[0]).stdout.split()[-1])


def measure(scratch: Path) -> None:
    table("Ten steps of key data, 29 MB each", "Tool", "`SingleSave`", "`SingleComparator`")
    for package in ("tensortap", "msprobe"):
        saving = min(_seconds(SAVE, package, scratch, *side) for side in (("target", "1e-3"), ("golden", "0")))
        row(package, duration(saving), duration(_seconds(COMPARE, package, scratch)))
