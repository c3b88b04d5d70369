"""Capture by LD_PRELOAD, in the stand-ins for libatb and CANN, beside msprobe's ATB probe."""

from __future__ import annotations

import importlib.util
import json
import shutil
import time
from pathlib import Path

from c_api import LIBRARY
from commands import command_cost
from measuring import ROOT, disk_use, duration, row, run, table

_GATE_ROUNDS = 5_000_000


def _probes() -> list[Path]:
    spec = importlib.util.find_spec("msprobe")
    assert spec and spec.origin, "msprobe is not installed"
    return [LIBRARY, Path(spec.origin).parent / "lib/libatb_probe_abi1.so"]


def _under_probe(command: list[object], probe: Path, scratch: Path, **keys: object) -> str:
    config = scratch / "config.json"
    config.write_text(json.dumps({"dump_enable": True, **keys}))
    # msprobe refuses a config that others may write.
    config.chmod(0o640)
    variables = {"LD_PRELOAD": probe, "ATB_DUMP_CONFIG": config, "ATB_OUTPUT_DIR": scratch}
    return run(command, scratch, variables, statuses=[0]).stdout


def _traffic(probe: Path, scratch: Path, task: str) -> tuple[float, str]:
    """The time runs from the first call of the probe until the process is gone, so it includes the last write."""
    printed = _under_probe(["./traffic"], probe, scratch, task=task, exec_range="all")
    seconds = time.monotonic() - float(printed.split("ready ")[1].split()[0])
    disk = disk_use(scratch / "atb_dump_data")
    shutil.rmtree(scratch / "atb_dump_data")
    return seconds, disk


def _closed_gates(probe: Path, scratch: Path) -> str:
    printed = _under_probe(["./gates", _GATE_ROUNDS], probe, scratch, ids="2", save_child=True)
    nanoseconds = [float(fields[1]) for fields in map(str.split, printed.splitlines()) if len(fields) == 3]
    return f"{min(nanoseconds):.1f} to {max(nanoseconds):,.0f} ns"


def _atb(scratch: Path) -> None:
    programs = [scratch / name for name in ("traffic", "gates", "decoder")]
    run(["make", "-sC", ROOT / "tests/atb/standin", f"OUT={scratch}", *programs], scratch, statuses=[0])
    table("ATB", "Job", "tensortap", "msprobe")
    for task in ("statistics", "tensor"):
        costs = [sorted(_traffic(probe, scratch, task) for _ in range(3))[1] for probe in _probes()]
        row(f"2 GiB over 4 tokens, {task}", *(f"{duration(seconds)}, {disk}" for seconds, disk in costs))
    row("A closed gate", *(_closed_gates(probe, scratch) for probe in _probes()))
    for side, program in {"float": "./decoder", "w8a8": "./decoder --w8a8"}.items():
        run(["tensortap", "llm", "dump", "--exec", program, "--type", "model", "tensor", "-o", side], scratch)
    command = ["tensortap", "llm", "compare", "-gp", "float", "-mp", "w8a8", "-o", "output"]
    row("`llm compare` on the stand-in's decoder", command_cost(command, scratch), "")


def _cann(scratch: Path) -> None:
    building = ["make", "-sf", ROOT / "tests/cann/Makefile", "EXTRA=-O2", "SANITIZER=", "host"]
    run(building, scratch, statuses=[0])
    config = scratch / "config.json"
    config.write_text(json.dumps({"dump_path": "output", "level": "L2", "task": "statistics"}))
    preloaded = {"LD_PRELOAD": LIBRARY}
    ways = [{}, preloaded, {**preloaded, "TENSORTAP_CONFIG": config}]
    table("CANN operators that compute nothing", "Operators", "Plain", "Preloaded, not recording", "Recorded")
    for calls, rows in ((10_000, 1), (100_000, 1), (100, 4096), (1000, 4096)):
        work = {"LD_LIBRARY_PATH": f"{scratch}:{scratch}/abi0", "CALLS": calls, "ROWS": rows}
        costs = [command_cost(["./host", "traffic"], scratch, {**work, **way}) for way in ways]
        row(f"{calls:,} on {4 * rows:,} KiB each", *costs)


def measure(scratch: Path) -> None:
    _atb(scratch)
    _cann(scratch)
