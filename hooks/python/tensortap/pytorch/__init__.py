"""Capture for PyTorch, under the names that msprobe's users know."""

from tensortap.pytorch.debugger import PrecisionDebugger
from tensortap.pytorch.seed import seed_all

__all__ = ["PrecisionDebugger", "seed_all"]
