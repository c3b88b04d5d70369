"""Seeing each module call.

`Module._call_impl` is replaced while recording. Hooks on the modules would do less and change more:
they turn off the fused paths of `nn.Transformer`, travel with copies and pickles of the model, and
cannot tell what a module's other hooks did to its result.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Callable

import torch
from torch import nn

from tensortap._native import MODULE
from tensortap.pytorch.boundaries import Boundaries
from tensortap.pytorch.context import Context
from tensortap.pytorch.environment import describing
from tensortap.pytorch.names import Named, Names
from tensortap.pytorch.patch import patched

_is_compiling = torch.compiler.is_compiling
_is_tracing = torch._C._is_tracing


class Modules:
    def __init__(self, context: Context, boundaries: Boundaries, names: Names) -> None:
        self._context, self._boundaries, self._names = context, boundaries, names
        self._ids: dict[tuple[str, object], tuple[int, int, int]] = {}
        self._root_calls = 0
        self._described = False
        self.token_range: range | None = None
        self._original: Callable[..., Any] = nn.Module._call_impl
        self._replacement = self._make_replacement()

    def installed(self) -> AbstractContextManager[None]:
        if nn.Module._call_impl is not self._replacement:
            self._original = nn.Module._call_impl
        return patched(nn.Module, "_call_impl", self._replacement)

    def end_step(self) -> None:
        if paths := self._names.never_called():
            self._context.unseen(f"modules that were never called, or only through .forward(): {paths}")
        self._root_calls, self._described = 0, False

    def _make_replacement(self) -> Callable[..., Any]:
        context, by_id, run = self._context, self._names.by_id, self._boundaries.run

        def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if _is_compiling() or not context.active or context.thread.muted or _is_tracing():
                return self._original(module, *args, **kwargs)
            if len(context.thread.scopes) == 1:
                return self._run_outermost(module, args, kwargs)
            named = by_id.get(id(module))
            if named is None:
                return self._original(module, *args, **kwargs)
            return run(MODULE, named.ids or self._first_call(named), module, self._original, args, kwargs)

        return _call_impl

    def _run_outermost(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        context, named = self._context, self._names.by_id.get(id(module))
        if named is None and self._names.is_discovering:
            with context.guard():
                named = self._names.discover(module)
        if named is None:
            return self._original(module, *args, **kwargs)
        ids = named.ids or self._first_call(named)
        if self.token_range is not None and torch._C._current_graph_task_id() == -1:
            self._root_calls += 1
            if self._root_calls - 1 not in self.token_range:
                with context.muted():
                    return self._original(module, *args, **kwargs)
        was_described, self._described = self._described, True
        with nullcontext() if was_described else describing(context, module, self._names):
            return self._boundaries.run(MODULE, ids, module, self._original, args, kwargs)

    def _first_call(self, named: Named) -> tuple[int, int, int]:
        named.was_called = True
        kind = type(named.module)
        ids = self._ids.get((named.path, kind))
        if ids is None:
            texts, definition = self._context.session.texts, self._context.stacks.definition(kind.forward)
            ids = self._ids[named.path, kind] = (texts[named.path], texts[kind.__name__], definition)
        named.ids = ids
        return ids
