"""Capture through the C API at two sizes a factor of ten apart, and each command on those dumps."""

from __future__ import annotations

import json
import shutil
from functools import partial
from pathlib import Path

import tensortap
from commands import command_cost
from measuring import ROOT, Cost, median_cost, row, run, table

LIBRARY = next(Path(tensortap.__file__).parent.glob("libtensortap*.so"))
_DTYPES = {"float32": 4, "bfloat16": 2, "float16": 2, "float64": 8, "float8_e4m3fn": 1, "int64": 8}
_LAYOUTS = [(dtype, "row-major") for dtype in _DTYPES]
_LAYOUTS += [(dtype, layout) for layout in ("transposed", "channels-last") for dtype in ("float32", "bfloat16")]
# The task, steps, calls a step, and each call's rows and columns of float32.
_SIZES = {
    "100,000 tiny records": ("statistics", 1, 100_000, 4, 8),
    "1,000,000 tiny records": ("statistics", 1, 1_000_000, 4, 8),
    "1,000 steps of 100 records": ("statistics", 1_000, 100, 4, 8),
    "10,000 steps of 100 records": ("statistics", 10_000, 100, 4, 8),
    "A stored tensor of 0.5 GB": ("tensor", 1, 1, 12_500, 10_000),
    "A stored tensor of 5 GB": ("tensor", 1, 1, 125_000, 10_000),
}


def _cost(scratch: Path, *command: object, **variables: object) -> Cost:
    cost = run(command, scratch, variables, statuses=[0])
    return cost._replace(seconds=float(cost.stdout))


def _summaries(scratch: Path) -> None:
    table("The summary of 256 MiB on one core", "Tensor", "GB/s", "Share of a plain read")
    for dtype, layout in _LAYOUTS:
        rows, columns, calls = (256 << 20) // _DTYPES[dtype] // 1536 // 64 * 64, 1536, 8
        work = (dtype, layout, 1, calls, rows, columns)
        ours, read = (
            median_cost(partial(_cost, scratch, "taskset", 1, "./c_api", how, *work)).seconds
            for how in ('{"dump_path": "summary"}', "read")
        )
        row(f"{dtype}, {layout}", f"{calls * rows * columns * _DTYPES[dtype] / ours / 1e9:.1f}", f"{read / ours:.2f}")


def _growth(scratch: Path) -> None:
    table("Ten times the input", "Input", "Capture", "`compare`", "`advisor`", "`show`", "`export`")
    for name, (task, *sizes) in _SIZES.items():
        for side, variables in (("golden", {}), ("target", {"ONE_BIT_OFF": 1})):
            config = json.dumps({"dump_path": side, "task": task})
            capture = _cost(scratch, "./c_api", config, "float32", "row-major", *sizes, **variables)
        jobs = [
            ["compare", "target", "golden", "-o", "output"],
            ["advisor", "-i", "target", "-o", "output/advisor.log"],
        ]
        jobs += [["show", "target"], ["export", "target", "-o", "output", "--format", "msprobe"]]
        row(name, capture, *(command_cost(["tensortap", *job], scratch) for job in jobs))
        shutil.rmtree(scratch / "golden")
        shutil.rmtree(scratch / "target")


def measure(scratch: Path) -> None:
    (scratch / "libtensortap.so").symlink_to(LIBRARY)
    linking = ["-L.", "-ltensortap", f"-Wl,-rpath,{scratch}"]
    run(["cc", "-O2", ROOT / "benches/c_api.c", f"-I{ROOT}/include", "-o", "c_api", *linking], scratch, statuses=[0])
    _summaries(scratch)
    _growth(scratch)
