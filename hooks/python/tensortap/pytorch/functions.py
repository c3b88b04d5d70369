"""Recording plain functions at their boundary, and values that the program saves by name."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, Callable

import torch

from tensortap._native import FORWARD, FUNCTION, GRAD_OUTPUT, SAVED
from tensortap.pytorch.boundaries import Boundaries
from tensortap.pytorch.compiled import is_compiling
from tensortap.pytorch.context import Context
from tensortap.pytorch.patch import patched

# msprobe names a call by the Python function, where operators carry the dispatcher's names.
_MSPROBE_NAME = re.compile(r"(Functional|Torch|Tensor|VF|NPU)\.(\w+)")
_OWNERS = {"Functional": "torch.nn.functional", "Torch": "torch", "VF": "torch._VF", "NPU": "torch_npu"}


class Functions:
    def __init__(self, context: Context, boundaries: Boundaries) -> None:
        self._context, self._boundaries = context, boundaries

    def run(self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context = self._context
        if is_compiling() or not context.tap.active or context.thread.muted:
            return function(*args, **kwargs)
        identity = (FUNCTION, context.session.texts[name], 0, context.stacks.definition(function))
        return self._boundaries.run(identity, None, function, args, kwargs)

    @contextlib.contextmanager
    def named_in(self, patterns: Iterable[str]) -> Iterator[None]:
        """Wraps each function that a filter names as msprobe would, so that the filter selects it and its operators."""
        with contextlib.ExitStack() as patches:
            for prefix, attribute in sorted({match.groups() for match in map(_MSPROBE_NAME.match, patterns) if match}):
                owner = torch.Tensor if prefix == "Tensor" else sys.modules.get(_OWNERS[prefix])
                if callable(function := getattr(owner, attribute, None)):
                    patches.enter_context(
                        patched(owner, attribute, wrapper(f"{prefix}.{attribute}", function, lambda: self))
                    )
            yield

    def save(self, variable: object, name: str, save_backward: bool) -> None:
        context = self._context
        with context.guard():
            scope = context.thread.scopes[-1] if context.thread.scopes else context.thread.outside
            stack, is_recomputed = context.stacks.at(sys._getframe(), None, 0), torch._C._current_graph_task_id() != -1
            call = context.tap.begin(
                (SAVED, context.session.texts[name], 0, 0), FORWARD, scope.call, stack, is_recomputed
            )
            context.tap.leave(call, (variable,))
            if save_backward and call >> GRAD_OUTPUT & 1:
                context.tap.watch_gradients(call, variable)


def wrapper(name: str, function: Callable[..., Any], current: Callable[[], Functions | None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def recorded(*args: Any, **kwargs: Any) -> Any:
        functions = current()
        return functions.run(name, function, args, kwargs) if functions else function(*args, **kwargs)

    return recorded
