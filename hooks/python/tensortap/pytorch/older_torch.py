"""What a dispatch mode needs on the releases of torch that Ascend images ship, and newer ones do by themselves."""

from __future__ import annotations

import contextlib
import importlib
import sys
import threading
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tensortap.pytorch.compiled import never_compiled, set_compiler
from tensortap.pytorch.modes import set_ours, shielded
from tensortap.pytorch.patch import patched


@contextlib.contextmanager
def shims() -> Iterator[None]:
    with contextlib.ExitStack() as patches:
        if not hasattr(TorchDispatchMode, "ignore_compile_internals"):
            # Under a mode these raise.
            for owner, name in ((torch._ops.HigherOrderOperator, "dispatch"), (torch.Tensor, "as_subclass")):
                patches.enter_context(patched(owner, name, shielded(getattr(owner, name))))
            frames: Any = importlib.import_module("torch._dynamo.eval_frame")
            patches.enter_context(
                patched(frames, "_maybe_set_eval_frame", _leaving_the_mode(frames._maybe_set_eval_frame))
            )
        yield


def _leaving_the_mode(set_callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Under a mode the guards of compiled code always fail, until Dynamo gives up and runs it eagerly.

    Dynamo's wrapper sets its callback once before the call and once after. The mode is off in between.
    """
    outermost = threading.local()

    @never_compiled
    def switch(callback: Any) -> Any:
        prior = set_compiler(None)
        caller, entered_by = id(sys._getframe(1)), getattr(outermost, "caller", None)
        if entered_by is None and callback is not None:
            outermost.caller, outermost.mode = caller, set_ours(None)
        elif entered_by == caller:
            outermost.caller = None
            set_ours(outermost.mode)
        set_callback(callback)
        return prior

    return switch
