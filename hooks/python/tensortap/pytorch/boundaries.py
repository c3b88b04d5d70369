"""Recording what goes into and comes out of a module, or of a function that is treated as one."""

from __future__ import annotations

import sys
from typing import Any, Callable

import torch
from torch import nn

from tensortap._native import BUFFER, FORWARD, OUTPUT, PARAMETER, PARAMETER_GRAD, RAISED, Identity
from tensortap.pytorch.context import Context, Scope, autocast_dtype
from tensortap.pytorch.parameters import Parameters

_graph_task = torch._C._current_graph_task_id
_is_autocasting = torch._C._is_any_autocast_enabled
_is_grad_enabled = torch.is_grad_enabled
_is_transforming = torch._C._are_functorch_transforms_active


class Boundaries:
    def __init__(self, context: Context, parameters: Parameters) -> None:
        self._context, self._parameters = context, parameters
        # Told of the scope that is running, each time just before another is entered or it is left.
        self.on_crossing: Callable[[Scope], None] | None = None

    def run(
        self,
        identity: Identity,
        module: nn.Module | None,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Calls `function`, with `module` as its first argument if there is one, and records the call."""
        context = self._context
        tap, scopes = context.tap, context.thread.scopes
        parent = scopes[-1] if scopes else context.thread.outside
        scope = Scope(0, FORWARD, sys._getframe(), parent.stack, _graph_task())
        try:
            stack = scope.stack = context.stacks.at(scope.frame, parent.frame, parent.stack)
            compute = autocast_dtype() if _is_autocasting() else None
            call = scope.call = tap.begin(identity, FORWARD, parent.call, stack, scope.task != -1, 0, compute)
            builds_graph = _is_grad_enabled() and not _is_transforming()
            scope.region = tap.enter(call, args, kwargs, builds_graph, parent.region)
            if module is not None and module._parameters:
                tap.send(call, PARAMETER, module._parameters)
                if builds_graph and call >> PARAMETER_GRAD & 1:
                    self._parameters.watch(module, scope)
            if module is not None and module._buffers:
                tap.send(call, BUFFER, module._buffers)
            if self.on_crossing:
                self.on_crossing(parent)
        except Exception as error:
            context.fail(error)
        scopes.append(scope)
        try:
            result = function(*args, **kwargs) if module is None else function(module, *args, **kwargs)
        except BaseException:
            tap.send(scope.call, OUTPUT, {}, RAISED)
            raise
        finally:
            scopes.pop()
            # The frame holds the scope, and the cycle would keep the arguments alive.
            scope.frame = None
        try:
            if self.on_crossing:
                self.on_crossing(scope)
            tap.leave(scope.call, result, scope.region, parent.region)
        except Exception as error:
            context.fail(error)
        return result
