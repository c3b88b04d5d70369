"""What a command costs."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Callable, NamedTuple


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float
    stdout: str


def run(command: Sequence[str], folder: Path, meanwhile: Callable[[], None] = lambda: None) -> Cost:
    with tempfile.TemporaryFile("w+") as stdout:
        start, peak_kib = time.perf_counter(), 0
        child = subprocess.Popen(command, stdout=stdout, cwd=folder)
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            # Not `ru_maxrss`, which starts from the size of this process, torch and all.
            status = Path(f"/proc/{child.pid}/status").read_text().splitlines()
            peak_kib = max([peak_kib, *(int(line.split()[1]) for line in status if line.startswith("VmHWM"))])
            meanwhile()
            time.sleep(0.005)
        seconds = time.perf_counter() - start
        stdout.seek(0)
        return Cost(seconds, ended[2].ru_utime + ended[2].ru_stime, peak_kib / 1024, stdout.read())
