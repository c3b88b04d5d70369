"""Running the bundled `tensortap` binary, which keeps all analysis out of the training process."""

from __future__ import annotations

import functools
import importlib.metadata
import json
import os
import shutil
import subprocess
from collections.abc import Sequence
from typing import Any, Union

AnyPath = Union[str, "os.PathLike[str]"]


class Error(Exception):
    """A dump could not be read, or a command was used wrongly."""


@functools.cache
def binary() -> str:
    """The one that was installed with this package, even if its environment is not activated."""
    installed = (
        file.locate() for package in importlib.metadata.distributions(name="tensortap") for file in package.files or ()
    )
    path = next((str(path) for path in installed if os.fspath(path).endswith("bin/tensortap")), None)
    path = shutil.which(path or "tensortap")
    if path is None:
        raise Error("the tensortap command was not found; install the package again")
    return path


def reply_to(line: bytes) -> dict[str, Any]:
    if not line:
        raise Error("the tensortap command stopped without an answer")
    reply: dict[str, Any] = json.loads(line)
    if "error" in reply:
        raise Error(reply["error"])
    return reply


def run(arguments: Sequence[AnyPath]) -> dict[str, Any]:
    done = subprocess.run([binary(), *arguments], capture_output=True, check=False)
    if not done.stdout:
        raise Error(done.stderr.decode(errors="replace").strip())
    return reply_to(done.stdout)
