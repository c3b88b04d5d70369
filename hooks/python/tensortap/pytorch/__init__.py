"""Capture for PyTorch, under the names that msprobe's users know."""

# First, since under `tensortap dump` this import itself imports some of the modules below.
import torch as _torch  # noqa: F401

from tensortap.pytorch.debugger import PrecisionDebugger, module_dump, module_dump_end
from tensortap.pytorch.distributed_compare import compare_distributed
from tensortap.pytorch.seed import seed_all

__all__ = ["PrecisionDebugger", "compare_distributed", "module_dump", "module_dump_end", "seed_all"]
