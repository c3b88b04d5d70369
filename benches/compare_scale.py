"""How `tensortap compare` grows with the number of ranks, and with the number of operators in one module.

    python benches/compare_scale.py ranks [--counts 64 256 1024] [--no-rows]
    python benches/compare_scale.py operators [--counts 25000 50000 100000]

Times are CPU seconds of the whole process. Growth is linear if the last column stays level.
"""

from __future__ import annotations

import argparse
import json
import random
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable, Union

import tensortap
import torch
from processes import run

# The name of a function of torch, or a number to add.
Program = Sequence[Union[str, int]]
RECORDS_PER_RANK = 10_000
OPERATORS = ["sin", "cos", "tanh", "neg", "abs", "atan", "erf", "sigmoid"]
OTHER_OPERATORS = ["asinh", "erfc", "sinc", "relu"]


def drawn(count: int, names: Sequence[str] = OPERATORS, seed: int = 0) -> list[str]:
    return random.Random(seed).choices(names, k=count)


def edited(count: int) -> list[str]:
    """One operator in ten is dropped, replaced or doubled."""
    chance, program = random.Random(1), []
    for name in drawn(count):
        program += chance.choices(OPERATORS, k=chance.randrange(3)) if chance.random() < 0.1 else [name]
    return program


def shuffled(count: int) -> list[int]:
    return random.Random(3).sample(range(count), count)


def repeated(count: int) -> list[str]:
    return ["sin"] * count


def reordered(count: int) -> list[str]:
    return drawn(count, seed=2)


def foreign(count: int) -> list[str]:
    return drawn(count, OTHER_OPERATORS)


# The target's program and the golden run's.
CASES: dict[str, tuple[Callable[[int], Program], Callable[[int], Program]]] = {
    "the same": (drawn, drawn),
    "a tenth edited": (edited, drawn),
    "another order": (reordered, drawn),
    "nothing shared": (foreign, drawn),
    "one repeated": (repeated, drawn),
    "unique, mixed": (shuffled, range),
}


class Chain(torch.nn.Module):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for item in self.program:
            x = getattr(torch, item)(x) if isinstance(item, str) else x + item
        return x


def record(path: Path, program: Program, dtype: torch.dtype = torch.float32) -> Path:
    if not path.exists():
        model, x = Chain(program), torch.linspace(-1, 1, 256, dtype=dtype)
        with tensortap.capture(model, path, level="mix"):
            model(x)
    return path


def measure(target: Path, golden: Path, scratch: Path, *flags: str) -> tuple[float, float, dict[str, Any]]:
    """CPU seconds, peak MiB and the answer."""
    output = scratch / "output"

    def delete_reports() -> None:
        """A thousand ranks' rows would fill the disk."""
        for report in output.glob("*.csv"):
            report.unlink()

    cost = run(["tensortap", "compare", str(target), str(golden), "--json", *flags], scratch, delete_reports)
    shutil.rmtree(output, ignore_errors=True)
    return cost.cpu_seconds, cost.peak_mib, json.loads(cost.stdout)


def ranks(scratch: Path, counts: Sequence[int], flags: Sequence[str]) -> None:
    program = drawn(RECORDS_PER_RANK)
    sides = [record(scratch / str(dtype), program, dtype) for dtype in (torch.float32, torch.float64)]
    print(f"{'ranks':>6} {'paired values':>14} {'CPU s':>8} {'peak MiB':>9} {'ms a rank':>10}")
    for count in counts:
        steps = [scratch / f"{side.name}-{count}" / "step0" for side in sides]
        for side, step in zip(sides, steps):
            shutil.rmtree(step, ignore_errors=True)
            step.mkdir(parents=True)
            for rank in range(count):
                (step / f"rank{rank}").symlink_to(side / "step0" / "rank0")
        seconds, peak, answer = measure(steps[0], steps[1], scratch, *flags)
        paired = answer["coverage"]["paired"]
        print(f"{count:>6} {paired:>14} {seconds:>8.2f} {peak:>9.0f} {1e3 * seconds / count:>10.1f}", flush=True)


def operators(scratch: Path, counts: Sequence[int]) -> None:
    print(f"{'target':<15} {'operators':>9} {'paired':>7} {'CPU s':>7} {'peak MiB':>9} {'µs each':>8}")
    for name, programs in CASES.items():
        for count in counts:
            target, golden = (record(scratch / f"{make.__name__}-{count}", make(count)) for make in programs)
            seconds, peak, answer = measure(target, golden, scratch, "--no-rows")
            coverage = answer["coverage"]
            paired = coverage["paired"] / (coverage["paired"] + coverage["target_only"])
            each = 1e6 * seconds / count
            print(f"{name:<15} {count:>9} {paired:>7.1%} {seconds:>7.2f} {peak:>9.0f} {each:>8.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["ranks", "operators"])
    parser.add_argument("--counts", type=int, nargs="+")
    parser.add_argument("--no-rows", action="store_true", help="write no CSV for the ranks")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the dumps here, and use them again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (options.keep or Path(temporary)).resolve()
        if options.what == "ranks":
            ranks(scratch, options.counts or [64, 256, 1024], ["--no-rows"] * options.no_rows)
        else:
            operators(scratch, options.counts or [25_000, 50_000, 100_000])


if __name__ == "__main__":
    main()
