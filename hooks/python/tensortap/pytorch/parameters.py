"""Recording each parameter's gradient once autograd has accumulated it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from tensortap._native import PARAMETER_GRAD
from tensortap.pytorch.context import Context, Scope
from tensortap.pytorch.patch import patched
from tensortap.pytorch.uncommon import refuse_in_graph, unobserved

# For each module that holds a parameter: its latest call, that call's stack, and its name for the parameter.
Readers = dict[int, tuple[int, int, str]]


class Parameters:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._watched: dict[int, tuple[Readers, weakref.ref[Any], Any]] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        swap: Callable[[Tensor, Tensor], None] = torch.utils.swap_tensors

        # It refuses a tensor that has a weak reference, and `Module.to` moves each DTensor this way.
        def swap_tensors(t1: Tensor, t2: Tensor) -> None:
            self._forget(id(t1))
            self._forget(id(t2))
            swap(t1, t2)

        with patched(torch.utils, "swap_tensors", swap_tensors):
            yield
        for key in list(self._watched):
            self._forget(key)

    def watch(self, module: nn.Module, scope: Scope) -> None:
        for name, parameter in module._parameters.items():
            watched = self._watched.get(id(parameter))
            if watched is None or watched[1]() is not parameter:
                if parameter is None or is_lazy(parameter) or not parameter.requires_grad or not parameter.is_leaf:
                    continue
                readers: Readers = {}
                hook = parameter.register_post_accumulate_grad_hook(partial(self._on_accumulated, readers))
                watched = self._watched[id(parameter)] = (readers, weakref.ref(parameter), hook)
            watched[0][id(module)] = (scope.call, scope.stack, name)

    def reader_of(self, parameter: object) -> tuple[int, int]:
        """The call and stack of the first module that holds the parameter and was called."""
        watched = self._watched.get(id(parameter))
        return next(iter(watched[0].values()), (0, 0))[:2] if watched else (0, 0)

    def end_step(self) -> None:
        for key, (readers, parameter, _) in list(self._watched.items()):
            readers.clear()
            if parameter() is None:
                self._forget(key)

    def _forget(self, key: int) -> None:
        if (watched := self._watched.pop(key, None)) is not None:
            _, reference, hook = watched
            hook.remove()
            # After a swap, hooks that are added to the old table would never run.
            if (parameter := reference()) is not None and not parameter._post_accumulate_grad_hooks:
                parameter._post_accumulate_grad_hooks = None

    def _on_accumulated(self, readers: Readers, parameter: Tensor) -> None:
        context = self._context
        if context.tap.active:
            try:
                grad = _with_main_grad(parameter) if "main_grad" in parameter.__dict__ else parameter.grad
                for call, _, name in readers.values():
                    context.tap.send(call, PARAMETER_GRAD, {name: grad})
            except Exception as error:
                context.fail(error)


def _with_main_grad(parameter: Any) -> object:
    """Megatron sums into `main_grad`, either in its kernel or in a hook that has not run yet."""
    if parameter.main_grad is None:
        return parameter.grad
    if parameter.grad is None or getattr(parameter, "grad_added_to_main_grad", False):
        return parameter.main_grad
    refuse_in_graph(parameter.grad)
    with unobserved():
        return parameter.main_grad + parameter.grad
