"""SingleSave and SingleComparator on ten steps of RL key data, beside msprobe's. Imports are not timed."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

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


def _measure(python: str, package: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:

        def seconds(program: str, *arguments: str) -> float:
            command = [python, "-c", program.format(package=package), *arguments]
            return float(subprocess.run(command, cwd=scratch, capture_output=True, check=True).stdout.split()[-1])

        saving = min(seconds(SAVE, "target", "1e-3"), seconds(SAVE, "golden", "0"))
        return f"{package}: saved in {saving:.2f} s, compared in {seconds(COMPARE):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="a Python that has msprobe")
    peer = parser.parse_args().peer
    print(_measure(sys.executable, "tensortap"))
    if peer:
        print(_measure(os.fspath(peer.absolute()), "msprobe"))


if __name__ == "__main__":
    main()
