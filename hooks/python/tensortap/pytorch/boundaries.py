"""Recording what goes into and comes out of a module, or of a function that is treated as one."""

from __future__ import annotations

import sys
from typing import Any, Callable

import torch
from torch import nn

from tensortap._native import BUFFER, FORWARD, INPUT, OUTPUT, PARAMETER, PARAMETER_GRAD, RAISED, RETURNED
from tensortap.pytorch.context import Context, Scope, autocast_code
from tensortap.pytorch.gradients import WANTS_GRADIENTS, Entrance, Gradients
from tensortap.pytorch.values import leaves, positional, result_leaves

_WANTS_INPUTS = 1 << INPUT | WANTS_GRADIENTS
_WANTS_OUTPUTS = 1 << OUTPUT | WANTS_GRADIENTS
_graph_task = torch._C._current_graph_task_id
_is_transforming = torch._C._are_functorch_transforms_active


class Boundaries:
    def __init__(self, context: Context, gradients: Gradients) -> None:
        self._context, self._gradients = context, gradients
        self._send = context.values.send
        # Told of each scope that is about to be entered or left.
        self.on_crossing: Callable[[Scope], None] | None = None

    def run(
        self,
        kind: int,
        ids: tuple[int, int, int],
        module: nn.Module | None,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Calls `function`, with `module` as its first argument if there is one, and records the call."""
        context = self._context
        scopes = context.thread.scopes
        parent, entrance = scopes[-1], None
        scope = Scope(0, FORWARD, sys._getframe(), parent.stack)
        try:
            entrance = self._enter(kind, ids, module, scope, parent, args, kwargs)
        except Exception as error:
            context.fail(error)
        scopes.append(scope)
        try:
            result = function(*args, **kwargs) if module is None else function(module, *args, **kwargs)
        except BaseException:
            self._send(scope.call, OUTPUT, (), RAISED)
            raise
        finally:
            scopes.remove(scope)
            # The frame holds the scope, and the cycle would keep the arguments alive.
            scope.frame = None
        try:
            if self.on_crossing:
                self.on_crossing(scope)
            outputs = result_leaves(result) if scope.call & _WANTS_OUTPUTS else []
            self._send(scope.call, OUTPUT, outputs, RETURNED)
            if entrance is not None:
                self._gradients.watch_call(scope, parent, entrance, outputs)
        except Exception as error:
            context.fail(error)
        return result

    def _enter(
        self,
        kind: int,
        ids: tuple[int, int, int],
        module: nn.Module | None,
        scope: Scope,
        parent: Scope,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Entrance | None:
        context, (name, class_name, definition) = self._context, ids
        stack = scope.stack = context.stacks.at(scope.frame, parent.frame, parent.stack)
        call = scope.call = context.session.begin(
            kind, FORWARD, name, class_name, parent.call, stack, definition, 0, autocast_code(), _graph_task() != -1
        )
        inputs = []
        if call & _WANTS_INPUTS:
            inputs = leaves(positional(args))
            if kwargs:
                leaves(kwargs.items(), inputs)
            self._send(call, INPUT, inputs)
        if module is not None:
            if module._parameters:
                parameters = [item for item in module._parameters.items() if item[1] is not None]
                self._send(call, PARAMETER, parameters)
                if call >> PARAMETER_GRAD & 1 and torch.is_grad_enabled() and not _is_transforming():
                    self._gradients.watch_parameters(module, call, parameters)
            if module._buffers:
                self._send(call, BUFFER, module._buffers.items())
        entrance = None
        if call & WANTS_GRADIENTS and torch.is_grad_enabled() and not _is_transforming():
            entrance = Entrance(inputs)
        if self.on_crossing:
            self.on_crossing(parent)
        return entrance
