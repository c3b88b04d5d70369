"""Our ATB probe beside msprobe's, on the same 2 GiB of tensors and the same closed gates.

python benches/atb_probe.py PATH/msprobe/lib/libatb_probe_abi1.so
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import shutil
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import tensortap

STAND_IN = Path(__file__).parents[1] / "tests/atb/standin"
OURS = next(Path(tensortap.__file__).parent.glob("libtensortap*.so"))
GATE_ROUNDS = "5000000"


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    mebibytes: float
    files: int


def _run(command: list[str], library: Path, scratch: Path, **keys: object) -> str:
    config = scratch / "config.json"
    config.write_text(json.dumps({"dump_enable": True, **keys}))
    # msprobe refuses a config that others may write.
    config.chmod(0o640)
    variables = {"LD_PRELOAD": str(library), "ATB_DUMP_CONFIG": str(config), "ATB_OUTPUT_DIR": str(scratch)}
    return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True, check=True).stdout


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _capture(library: Path, scratch: Path, task: str) -> Cost:
    """The time runs from the first call of the probe until the process is gone, so it includes the last write."""
    cpu_before = _cpu_seconds()
    printed = _run([str(scratch / "traffic")], library, scratch, task=task, exec_range="all")
    seconds = time.monotonic() - float(printed.split("ready ")[1].split()[0])
    files = [path.stat() for path in (scratch / "atb_dump_data").rglob("*") if path.is_file()]
    blocks = sum({file.st_ino: file.st_blocks for file in files}.values())
    shutil.rmtree(scratch / "atb_dump_data")
    return Cost(seconds, _cpu_seconds() - cpu_before, blocks / 2048, len(files))


def _print_gates(title: str, printed: str) -> None:
    for fields in (line.split() for line in printed.splitlines()):
        if len(fields) == 3:
            print(f"{title:24}{fields[0]:28}{fields[1]:>7} ns, {fields[2]} allocations in {GATE_ROUNDS} calls")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    libraries = {"tensortap": OURS, "msprobe": arguments.peer.resolve()}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        subprocess.run(["make", "-sC", STAND_IN, f"OUT={name}", f"{name}/traffic", f"{name}/gates"], check=True)
        for task in ["statistics", "tensor"]:
            ours, peer = (
                min(_capture(library, scratch, task) for _ in range(arguments.repeats))
                for library in libraries.values()
            )
            for tool, cost in zip(libraries, [ours, peer]):
                seconds, cpu_seconds, mebibytes, files = cost
                print(
                    f"{task:11}{tool:10}{seconds:6.2f} s, {cpu_seconds:5.2f} s CPU, {mebibytes:6.1f} MiB, {files} files"
                )
            speed, disk = peer.seconds / ours.seconds, ours.mebibytes / peer.mebibytes
            print(f"{task:11}{speed:.1f} times as fast, in {disk:.2f} times the disk space")

        gates = [str(scratch / "gates"), GATE_ROUNDS]
        for tool, library in libraries.items():
            _print_gates(f"{tool}, config file", _run(gates, library, scratch, ids="2", save_child=True))
        launcher = ["tensortap", "llm", "dump", "--exec", " ".join(gates), "-ids", "2", "-o", name]
        _print_gates("tensortap llm dump", subprocess.run(launcher, capture_output=True, text=True).stdout)


if __name__ == "__main__":
    main()
