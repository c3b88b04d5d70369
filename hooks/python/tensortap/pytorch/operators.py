"""Seeing every operator, in forward, backward and the optimizer, through one dispatch mode."""

from __future__ import annotations

import sys
from typing import Any

from tensortap._native import OPERATOR, OUTPUT, RAISED, Identity
from tensortap.pytorch.compiled import never_compiled, set_compiler
from tensortap.pytorch.context import Context
from tensortap.pytorch.modes import Mode
from tensortap.pytorch.origins import Origins
from tensortap.pytorch.schemas import Plan

_getframe = sys._getframe


class Operators(Mode):
    def __init__(self, context: Context, origins: Origins) -> None:
        super().__init__(context.session)
        self._context, self._origins = context, origins
        self._plans: dict[int, tuple[Plan, Identity]] = {}

    @never_compiled
    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        compiler = set_compiler(None)
        try:
            context, call = self._context, 0
            plan, identity = self._plans.get(id(operator)) or self._first_met(operator)
            tap = context.tap
            if plan.is_recorded and tap.active and not context.thread.muted:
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
        self.meet(operator)
        plan = Plan(operator)
        return self._plans.setdefault(id(operator), (plan, (OPERATOR, self._context.session.texts[plan.name], 0, 0)))
