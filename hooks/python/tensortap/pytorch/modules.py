"""Seeing each module call.

`Module._call_impl` is replaced while recording. Hooks on the modules would do less and change more:
they turn off the fused paths of `nn.Transformer`, travel with copies and pickles of the model, and
cannot tell what a module's other hooks did to its result.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Callable

import torch
from torch import nn

from tensortap._native import MODULE, Identity
from tensortap.pytorch.boundaries import Boundaries
from tensortap.pytorch.compiled import is_compiling, never_compiled, set_compiler
from tensortap.pytorch.context import Context
from tensortap.pytorch.environment import describing
from tensortap.pytorch.modes import shielded
from tensortap.pytorch.names import Named, Names
from tensortap.pytorch.patch import patched

_is_tracing = torch._C._is_tracing
_graph_task = torch._C._current_graph_task_id


class Modules:
    def __init__(
        self, context: Context, boundaries: Boundaries, names: Names, before_outermost: Callable[[nn.Module], None]
    ) -> None:
        """`before_outermost` is told of each call that no module encloses and that is no recomputation."""
        self._context, self._boundaries, self._names = context, boundaries, names
        self._before_outermost = before_outermost
        self._identities: dict[tuple[str, object], Identity] = {}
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
            self._context.session.add_unseen(
                f"modules that were not called, or only compiled or by .forward(): {paths}"
            )
        elif self._names.by_id and not self._identities:
            self._context.session.add_unseen("the whole model: it was not called, or only from compiled code")
        self._root_calls, self._described = 0, False

    def _make_replacement(self) -> Callable[..., Any]:
        context, tap, by_id, run = self._context, self._context.tap, self._names.by_id, self._boundaries.run

        @never_compiled
        def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return self._original(module, *args, **kwargs)
            compiler, thread = set_compiler(None), context.thread
            call = self._original if compiler is None else partial(self._call_compiled, compiler)
            try:
                if thread.muted or _is_tracing():
                    return call(module, *args, **kwargs)
                if not thread.scopes and (tap.active or not thread.is_in_paused_call):
                    return self._run_outermost(module, call, args, kwargs)
                named = by_id.get(id(module))
                if named is None or not tap.active:
                    return call(module, *args, **kwargs)
                return run(named.identity or self._first_call(named), module, call, args, kwargs)
            finally:
                set_compiler(compiler)

        return _call_impl

    def _call_compiled(self, compiler: object, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        def with_compiler() -> Any:
            set_compiler(compiler)
            try:
                return self._original(module, *args, **kwargs)
            finally:
                set_compiler(None)

        if self._context.tap.active:
            self._context.session.add_unseen("the inside of code that torch.compile fused")
        return shielded(with_compiler)()

    def _run_outermost(
        self, module: nn.Module, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        context, is_recomputation = self._context, _graph_task() != -1
        if not is_recomputation:
            with context.guard():
                self._before_outermost(module)
        if not context.tap.active:
            # Its inner calls must not pass for outermost ones, unless it starts capture itself.
            was_in_paused_call, context.thread.is_in_paused_call = context.thread.is_in_paused_call, True
            try:
                return call(module, *args, **kwargs)
            finally:
                context.thread.is_in_paused_call = was_in_paused_call
        named = self._names.by_id.get(id(module))
        if named is None and self._names.is_discovering:
            with context.guard():
                named = self._names.discover(module)
        if named is None:
            return call(module, *args, **kwargs)
        identity = named.identity or self._first_call(named)
        if self.token_range is not None and not is_recomputation:
            self._root_calls += 1
            if self._root_calls - 1 not in self.token_range:
                with context.muted():
                    return call(module, *args, **kwargs)
        was_described, self._described = self._described, True
        with nullcontext() if was_described else describing(context, module, self._names):
            return self._boundaries.run(identity, module, call, args, kwargs)

    def _first_call(self, named: Named) -> Identity:
        kind = type(named.module)
        identity = self._identities.get((named.path, kind))
        if identity is None:
            # A scripted module's class has no `forward`.
            texts, definition = (
                self._context.session.texts,
                self._context.stacks.definition(getattr(kind, "forward", None)),
            )
            identity = self._identities[named.path, kind] = (
                MODULE,
                texts[named.path],
                texts[kind.__name__],
                definition,
            )
        named.identity = identity
        return identity
