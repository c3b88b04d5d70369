"""How `compare` and `advisor` grow with the ranks, and `compare` with the operators of one module."""

from __future__ import annotations

import json
import random
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Callable, Union, cast

import tensortap
import torch
import torch.distributed as dist
import workloads
from measuring import Cost, row, run, table
from torch.testing._internal.distributed.fake_pg import FakeStore

# The name of a function of torch, or a number to add.
Program = Sequence[Union[str, int]]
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


def _record_ranks(path: Path, ranks: int, goes_nan: bool) -> Path:
    """Two data-parallel steps of `small` at mix as one rank of many, which then stands for each of them."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    model, step = workloads.make("small")
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(_all_reduce)
    with tensortap.capture(model, path, level="mix") as capture:
        step()
        capture.step()
        if goes_nan:
            model.get_submodule("model.layers.1.mlp.act_fn").forward = torch.log
        step()
    dist.destroy_process_group()
    for folder in path.glob("step*"):
        for rank in range(1, ranks):
            (folder / f"rank{rank}").symlink_to("rank0")
    return path


def _all_reduce(weight: torch.Tensor) -> None:
    dist.all_reduce(cast(torch.Tensor, weight.grad))


def _compare(target: Path, golden: Path, scratch: Path, *flags: str) -> Cost:
    output = scratch / "output"

    def delete_reports() -> None:
        """A thousand ranks' rows would fill the disk."""
        for report in output.glob("*.csv"):
            report.unlink()

    cost = run(["tensortap", "compare", target, golden, "--json", *flags], scratch, {}, (0, 1, 3), delete_reports)
    shutil.rmtree(output, ignore_errors=True)
    return cost


def measure(scratch: Path) -> None:
    table("Many ranks", "Ranks", "Tensors", "`compare`, with CSV", "`advisor`")
    for ranks in (100, 1000):
        target, golden = (_record_ranks(scratch / f"{nan}-{ranks}", ranks, nan) for nan in (True, False))
        advice = run(["tensortap", "advisor", "-i", target, "--json"], scratch)
        row(ranks, f"{json.loads(advice.stdout)['tensors']:,}", _compare(target, golden, scratch), advice)

    counts = (10_000, 100_000)
    table("`compare` on many operators in one module", "The target's are", *(f"{count:,}" for count in counts))
    for name, programs in CASES.items():
        pairs = [[record(scratch / f"{make.__name__}-{count}", make(count)) for make in programs] for count in counts]
        row(name, *(_compare(target, golden, scratch, "--no-rows") for target, golden in pairs))
