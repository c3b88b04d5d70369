"""What `tensortap dump` does inside each Python process. It imports torch only once the program does."""

from __future__ import annotations

import atexit
import json
import os
import sys
from pathlib import Path

from tensortap._imports import after_import, alias_msprobe


def attach() -> None:
    launch = json.loads(os.environ.get("TENSORTAP_LAUNCH", "null"))
    if launch is None:
        return

    def begin() -> None:
        from tensortap.pytorch.automatic import Automatic
        from tensortap.pytorch.seed import seed_all

        if launch["seed"] is not None:
            seed_all(launch["seed"], launch["deterministic"])
        Automatic.attach(launch["config"], launch["overrides"])

    alias_msprobe()
    after_import("torch", begin, extension="torch_npu")
    if launch["pid"] == os.getpid():
        dump = Path(launch["overrides"]["dump_path"])
        atexit.register(_warn_if_empty, os.getpid(), dump, _recorded(dump))


def _recorded(dump: Path) -> set[tuple[Path, int]]:
    """With the times, since a run replaces an earlier run's folders."""
    try:
        return {(folder, folder.stat().st_mtime_ns) for folder in dump.glob("step*/rank*")}
    except OSError:
        # Another node is moving them aside.
        return set()


def _warn_if_empty(pid: int, dump: Path, earlier: set[tuple[Path, int]]) -> None:
    automatic = sys.modules.get("tensortap.pytorch.automatic")
    has_own_debugger = automatic is not None and automatic.Automatic.current is None
    if pid == os.getpid() and not has_own_debugger and _recorded(dump) <= earlier:
        print(
            f"tensortap: warning: nothing was recorded in {dump}: no torch module ran in a selected step and rank, "
            "or the workers have their own PrecisionDebugger, or they did not inherit PYTHONPATH",
            file=sys.stderr,
        )
