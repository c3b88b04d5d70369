"""Seeing every operator, in forward, backward and the optimizer, through one dispatch mode."""

from __future__ import annotations

import sys
import threading
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tensortap._native import OPERATOR, OUTPUT, RAISED, Identity
from tensortap.pytorch.compiled import never_compiled, set_compiler
from tensortap.pytorch.context import Context
from tensortap.pytorch.origins import Origins
from tensortap.pytorch.schemas import Plan

_getframe = sys._getframe


class _Thread(threading.local):
    entered_outside_inference = False


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, context: Context, origins: Origins) -> None:
        super().__init__()
        self._context, self._origins = context, origins
        self._plans: dict[int, tuple[Plan, Identity]] = {}
        self._thread = _Thread()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def switch(self, on: bool) -> None:
        """Puts the mode on this thread's stack, or takes it off.

        It goes to the bottom, since start and stop do not nest with the program's own `with` blocks. And
        it does not go through `__enter__`, which would make `torch.compile` fall back to eager.
        """
        stack = [torch._C._get_dispatch_stack_at(index) for index in range(torch._C._len_torch_dispatch_stack())]
        in_inference = torch.is_inference_mode_enabled()
        # Leaving inference_mode restores the dispatch keys as they were, and those with no mode would crash.
        if not on and (self not in stack or (in_inference and self._thread.entered_outside_inference)):
            return
        self._thread.entered_outside_inference = on and (self._thread.entered_outside_inference or not in_inference)
        others = [mode for mode in stack if not isinstance(mode, Operators) and not hasattr(mode, "_mode_key")]
        for _ in range(sum(not hasattr(mode, "_mode_key") for mode in stack)):
            torch._C._pop_torch_dispatch_stack(None)
        for mode in [self, *others] if on else others:
            torch._C._push_on_torch_dispatch_stack(mode)

    @never_compiled
    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        compiler = set_compiler(None)
        try:
            context, call = self._context, 0
            plan, identity = self._plans.get(id(operator)) or self._first_met(operator)
            tap = context.tap
            if plan.is_recorded and context.active and not context.thread.muted:
                try:
                    call = self._origins.begin(identity, _getframe().f_back)
                    tap.send_arguments(call, args, kwargs, plan.unread, plan.unread_keywords, not plan.has_results)
                except Exception as error:
                    context.fail(error)
            if not (call and plan.has_results):
                return plan.call(*args, **kwargs) if kwargs else plan.call(*args)
            try:
                result = plan.call(*args, **kwargs) if kwargs else plan.call(*args)
            except BaseException:
                tap.send(call, OUTPUT, {}, RAISED)
                raise
            try:
                if plan.written:
                    given = {**dict(enumerate(args)), **(kwargs or {})}
                    tap.send(
                        call, OUTPUT, {name: given.get(position, given.get(name)) for position, name in plan.written}
                    )
                tap.leave(call, result)
            except Exception as error:
                context.fail(error)
            return result
        finally:
            set_compiler(compiler)

    def _first_met(self, operator: Any) -> tuple[Plan, Identity]:
        plan = Plan(operator)
        return self._plans.setdefault(id(operator), (plan, (OPERATOR, self._context.session.texts[plan.name], 0, 0)))
