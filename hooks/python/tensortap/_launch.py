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
    after_import("torch", begin)
    if launch["pid"] == os.getpid():
        atexit.register(_warn_if_empty, Path(launch["overrides"]["dump_path"]))


def _warn_if_empty(dump: Path) -> None:
    automatic = sys.modules.get("tensortap.pytorch.automatic")
    has_own_debugger = automatic is not None and automatic.Automatic.current is None
    if not has_own_debugger and not any(dump.glob("step*")):
        print(f"tensortap: warning: {dump} is empty: no torch module ran in a selected step and rank", file=sys.stderr)
