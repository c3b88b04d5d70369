"""Timing work and commands, and printing the figures as Markdown."""

from __future__ import annotations

import multiprocessing
import os
import select
import statistics
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Callable, NamedTuple, TypeVar

ROOT = Path(__file__).parents[1]
Result = TypeVar("Result")


class Cost(NamedTuple):
    seconds: float
    peak_mib: float
    stdout: str

    def __str__(self) -> str:
        # A command that is over in a moment ends before its memory is sampled at its peak.
        return duration(self.seconds) + (f", {self.peak_mib:,.0f} MiB" if self.seconds > 0.05 else "")


def table(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def duration(seconds: float) -> str:
    unit, size = next((pair for pair in (("s", 1), ("ms", 1e-3)) if abs(seconds) >= pair[1]), ("µs", 1e-6))
    return f"{seconds / size:.{1 if abs(seconds / size) < 20 else 0}f} {unit}"


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def median_seconds(work: Callable[[], object], rounds: int = 3) -> float:
    return statistics.median(seconds_of(work) for _ in range(rounds))


def in_own_process(function: Callable[..., Result], *arguments: Any) -> Result:
    """Each tool patches torch, and peak memory never falls. What the process prints is dropped."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _silence) as process:
        return process.submit(function, *arguments).result()


def _silence() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def run(
    command: Sequence[object],
    folder: Path,
    variables: Mapping[str, object] = {},
    statuses: Sequence[int] = (0, 1),
    meanwhile: Callable[[], None] = lambda: None,
) -> Cost:
    """The default `statuses` are those of an answer, with or without a finding."""
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        began, peak_kib = time.perf_counter(), 0
        child = subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr, cwd=folder, env=environment)
        with os.fdopen(os.pidfd_open(child.pid)) as ended:
            while not select.select([ended], [], [], 0.01)[0]:
                # Not `ru_maxrss`, which starts from the size of this process, torch and all.
                status = Path(f"/proc/{child.pid}/status").read_text().splitlines()
                peak_kib = max([peak_kib, *(int(line.split()[1]) for line in status if line.startswith("VmHWM"))])
                meanwhile()
        seconds = time.perf_counter() - began
        stdout.seek(0)
        stderr.seek(0)
        if child.wait() not in statuses:
            raise SystemExit(f"{command} ended with {child.returncode}:\n{stdout.read(2000)}{stderr.read(2000)}")
        return Cost(seconds, peak_kib / 1024, stdout.read())


def median_cost(measure: Callable[[], Cost]) -> Cost:
    """Of up to five runs, fewer if they are long."""
    costs = [measure()]
    while len(costs) < 5 and sum(cost.seconds for cost in costs) < 2:
        costs.append(measure())
    return sorted(costs)[(len(costs) - 1) // 2]


def disk_use(folder: Path) -> str:
    files = {status.st_ino: status.st_size for path in folder.rglob("*") if path.is_file() for status in [path.stat()]}
    return f"{sum(files.values()) / 1e6:,.1f} MB in {len(files):,}"
