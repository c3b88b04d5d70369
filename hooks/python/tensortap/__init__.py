"""A numerical debugger for LLM training and inference. Importing it does not import torch."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from tensortap._command import Error
from tensortap._compare import Comparison, Culprit, compare
from tensortap._load import Dump, Record, Value, load

if TYPE_CHECKING:
    from tensortap._command import AnyPath
    from tensortap.pytorch.names import Models
    from tensortap.pytorch.recorder import Recorder

__all__ = ["Comparison", "Culprit", "Dump", "Error", "Record", "Value", "capture", "compare", "load"]


def capture(model: Models, dump_path: AnyPath, **config: Any) -> AbstractContextManager[Recorder]:
    """Records what runs in a `with` block, as one run. Call `step()` on the result to begin another step.

    Keywords are the keys of config.json, a task's own keys among them. `level` is `L0` unless given.
    """
    from tensortap.pytorch.debugger import capture_block

    return capture_block(model, dump_path, config)
