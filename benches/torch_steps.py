"""What capture adds to a PyTorch step, beside msprobe and DebugMode, each in a process of its own.

Run alone, it takes cases such as small/L0/statistics.
"""

from __future__ import annotations

import importlib
import json
import resource
import shutil
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, NamedTuple

import workloads
from measuring import disk_use, duration, in_own_process, row, run, seconds_of, table

_WORKLOADS = ("small", "decode", "large", "experts", "resnet", "fp8")
CASES = [f"{name}/{level}/statistics" for level in ("L0", "mix") for name in _WORKLOADS]
CASES += ["small/L0/tensor", "small/mix/tensor"]
_SECONDS_A_CASE = 3
_LAUNCHED = """
import statistics, measuring, workloads
_, step = workloads.small()
print(statistics.median(measuring.seconds_of(step) for _ in range(100)))
"""


class Timing(NamedTuple):
    plain: float
    added: float
    added_mib: float
    disk: str = ""

    @property
    def slowdown(self) -> str:
        return f"{1 + self.added / self.plain:.2f}"


def _timing(step: Callable[[], object], watch: Callable[[], Callable[[], object]], in_turns: bool) -> Timing:
    """Plain and watched steps take turns where the tool allows it, so that a machine's changing speed meets both."""
    plain = [seconds_of(step) for _ in range(4)][1:]
    peak_kib, watched_step = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, watch()
    watched: list[float] = []
    while len(watched) < (5 if in_turns else 3) or sum(watched) < _SECONDS_A_CASE:
        watched.append(seconds_of(watched_step))
        plain += [seconds_of(step)] if in_turns else []
    added_mib = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kib) / 1024
    return Timing(statistics.median(plain), statistics.median(watched) - statistics.median(plain), added_mib)


def debugged(tool: str, dump: Path, workload: workloads.Workload, **keys: Any) -> Callable[[], object]:
    """A step under the tool's `PrecisionDebugger`. It lasts until its data can be read."""
    config = dump.with_suffix(".json")
    config.write_text(json.dumps({"dump_path": str(dump), keys["task"]: {}, **keys}))
    debugger = importlib.import_module(f"{tool}.pytorch").PrecisionDebugger(config_path=str(config))

    def step() -> None:
        debugger.start(model=workload[0])
        workload[1]()
        debugger.stop()
        debugger.step()
        if tool == "tensortap":
            debugger.flush()

    return step


def _under_debugger(tool: str, case: str, scratch: Path, steps: list[int]) -> Timing:
    name, level, task = case.split("/")
    workload, dump = workloads.make(name), scratch / "dump"
    # msprobe slows a step even while it is stopped.
    timing = _timing(
        workload[1], lambda: debugged(tool, dump, workload, level=level, task=task, step=steps), tool == "tensortap"
    )
    timing = timing._replace(disk=disk_use(dump / "step1"))
    shutil.rmtree(dump)
    return timing


def _under_mode(name: str, is_empty: bool) -> Timing:
    from torch.utils._debug_mode import DebugMode
    from torch.utils._python_dispatch import TorchDispatchMode

    class Empty(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return operator._op(*args, **kwargs)

    def hashed() -> None:
        with DebugMode(), DebugMode.log_tensor_hashes(hash_inputs=True):
            step()

    def passed_through() -> None:
        with Empty():  # type: ignore[no-untyped-call]
            step()

    _, step = workloads.make(name)
    return _timing(step, lambda: passed_through if is_empty else hashed, in_turns=True)


def _beside_msprobe(scratch: Path, cases: list[str]) -> None:
    columns = ("Plain step", "tensortap adds", "Slowdown", "msprobe adds", "Ratio", "Peak MiB added")
    table("A PyTorch step", "Workload, level, task", *columns, "Files a step", "msprobe's")
    for case in cases:
        ours, peer = (in_own_process(_under_debugger, tool, case, scratch, []) for tool in ("tensortap", "msprobe"))
        times = (duration(ours.plain), duration(ours.added), ours.slowdown, duration(peer.added))
        row(case, *times, f"{peer.added / ours.added:.1f}", f"{ours.added_mib:.0f}", ours.disk, peer.disk)


def measure(scratch: Path) -> None:
    _beside_msprobe(scratch, CASES)
    table("The slowdown under other dispatch modes", "Workload", "One that does nothing", "DebugMode with hashes")
    for name in ("small", "decode", "large"):
        row(name, *(in_own_process(_under_mode, name, is_empty).slowdown for is_empty in (True, False)))

    table("Other ways to run `small`", "Way", "Slowdown")
    unselected = in_own_process(_under_debugger, "tensortap", CASES[0], scratch, [10**6])
    row("A step that the config does not select", unselected.slowdown)
    program, variables = [sys.executable, "-c", _LAUNCHED], {"PYTHONPATH": ":".join(sys.path)}
    plain = float(run(program, scratch, variables).stdout)
    for level in ("L0", "mix"):
        launched = run(["tensortap", "dump", "-o", level, "--level", level, "--", *program], scratch, variables)
        row(f"`tensortap dump --level {level}`", f"{float(launched.stdout) / plain:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        _beside_msprobe(Path(folder), sys.argv[1:])
