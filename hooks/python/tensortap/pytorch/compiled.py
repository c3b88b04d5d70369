"""Keeping `torch.compile` and our hooks out of each other's way."""

from __future__ import annotations

from typing import Any, Callable, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_frames: Any = torch._C._dynamo.eval_frame
# Sets what Dynamo runs each new frame through, and returns what it was. None switches it off.
set_compiler: Callable[[Any], Any] = _frames.set_eval_frame
is_compiling = torch.compiler.is_compiling


def never_compiled(function: Function) -> Function:
    """Dynamo leaves this function's own frame alone. `torch.compiler.disable` would cost microseconds a call."""
    if hasattr(_frames, "set_code_exec_strategy"):
        strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        _frames.skip_code(function.__code__)
    return function
