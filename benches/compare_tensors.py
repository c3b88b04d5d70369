"""How fast `compare` goes through two tensor dumps of over 2 GB each, beside reading both from the page cache."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path
from typing import Callable

import tensortap
import torch
from torch import nn

WIDTH, LAYERS, ROWS = 2048, 48, 512


def _record(path: Path, error: float) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)) for _ in range(LAYERS)))
    for weight in model.parameters():
        weight.data *= 1 + error
    with tensortap.capture(model, path, task="tensor"):
        (model(torch.randn(ROWS, WIDTH)) * torch.randn(WIDTH)).sum().backward()


def _read(files: list[Path]) -> None:
    buffer = bytearray(1 << 20)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def _best_seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        return time.perf_counter() - began

    return min(once() for _ in range(3))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        target, golden = Path(scratch, "target"), Path(scratch, "golden")
        _record(target, 1e-7)
        _record(golden, 0)
        files = list(Path(scratch).rglob("*.safetensors"))
        gigabytes = sum(path.stat().st_size for path in files) / 1e9
        reading = _best_seconds(lambda: _read(files))
        comparing = _best_seconds(lambda: tensortap.compare(target, golden, Path(scratch, "rows")))
    print(f"{gigabytes:.1f} GB: read in {reading:.2f} s, compared in {comparing:.2f} s")


if __name__ == "__main__":
    main()
