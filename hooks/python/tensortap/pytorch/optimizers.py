"""Recording each optimizer update: the gradients that it is given and the weights that it leaves."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any, Callable

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tensortap._native import ATTRIBUTE, INPUT, OPTIMIZER, OPTIMIZING, OUTPUT, PARAMETER, RAISED, RETURNED
from tensortap.pytorch.context import Context, Scope
from tensortap.pytorch.names import Names

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

# The other settings choose a kernel, and may differ between devices without changing the update.
_SETTINGS = ("lr", "betas", "eps", "weight_decay", "momentum", "dampening", "nesterov", "alpha", "amsgrad", "maximize")


class _Update(threading.local):
    """The one that this thread is running."""

    def __init__(self) -> None:
        self.is_running = False
        # How many steps of other optimizers are under way inside it.
        self.depth = 0
        self.weights: dict[str, Tensor] = {}


class Optimizers:
    def __init__(self, context: Context, names: Names) -> None:
        self._context, self._names = context, names
        self._update = _Update()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with register_optimizer_step_pre_hook(self._before), register_optimizer_step_post_hook(self._after):
            yield
            self._end(RAISED)

    def abandon(self) -> None:
        """A step that raised runs no hook after it. It is known to be over when anything begins outside it."""
        if self._update.is_running and not self._context.thread.outside.encloses(sys._getframe()):
            self._end(RAISED)

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        frame = sys._getframe(1)
        if not self._context.tap.active or self._context.thread.muted:
            return None
        self.abandon()
        # One optimizer may run another, or its base class's step, inside its own.
        if self._update.is_running:
            self._update.depth += 1
            return None
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._begin(optimizer, frame)
            return None
        # The closure runs forward and backward, so the update begins after it.
        wrapped = self._followed_by_update(closure, optimizer)
        return (
            (args, {**kwargs, "closure": wrapped}) if "closure" in kwargs else ((args[0], wrapped, *args[2:]), kwargs)
        )

    def _followed_by_update(self, closure: Callable[[], Any], optimizer: Optimizer) -> Callable[[], Any]:
        def run() -> Any:
            self._end(RETURNED)
            loss = closure()
            # An optimizer that handed its closure on to this one has just begun the update.
            if self._update.is_running:
                self._update.depth += 1
            elif self._context.tap.active:
                self._begin(optimizer, sys._getframe(1))
            return loss

        return run

    def _after(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._update.depth:
            self._update.depth -= 1
        else:
            self._end(RETURNED)

    def _begin(self, optimizer: Optimizer, frame: Any) -> None:
        context, update = self._context, self._update
        with context.guard():
            kind, stack = type(optimizer), context.stacks.at(frame, None, 0)
            name, definition = context.session.texts[f"Optimizer.{kind.__name__}"], context.stacks.definition(kind.step)
            call = context.tap.begin((OPTIMIZER, name, 0, definition), OPTIMIZING, 0, stack)
            context.thread.outside = Scope(call, OPTIMIZING, frame, stack)
            update.is_running, update.weights, unread = True, {}, {}
            for number, group in enumerate(optimizer.param_groups):
                settings = {f"{number}.{key}": _as_numbers(group[key]) for key in _SETTINGS if key in group}
                context.tap.send(call, ATTRIBUTE, settings)
                for position, weight in enumerate(group["params"]):
                    if weight.grad is not None:
                        full_name, owner = self._names.owner_of(weight) or (f"{number}.{position}", None)
                        update.weights[full_name] = weight
                        # Forward has shown most weights already, and reading them is most of the cost.
                        if owner is None or owner.identity is None or type(weight.grad) is not Tensor:
                            unread[full_name] = weight
            context.tap.send(call, PARAMETER, unread)
            context.tap.send(call, INPUT, {full_name: weight.grad for full_name, weight in update.weights.items()})

    def _end(self, outcome: int) -> None:
        context, update = self._context, self._update
        if not update.is_running:
            return
        scope, context.thread.outside = context.thread.outside, Scope.outermost()
        weights, update.weights, update.is_running, update.depth = update.weights, {}, False, 0
        with context.guard():
            context.tap.send(scope.call, OUTPUT, weights if outcome == RETURNED else {}, outcome)


def _as_numbers(setting: Any) -> object:
    if isinstance(setting, (list, tuple)):
        return dict(enumerate(map(_as_numbers, setting)))
    # Reading a rate that lives on a device would wait for the device.
    return (float(setting) if setting.is_cpu else None) if isinstance(setting, Tensor) else setting
