"""Putting a dispatch mode on and off, and keeping it from changing any result.

A few of torch's kernels take another path, with other rounding, whenever a mode is on. Those run with
ours off, and their operators go unrecorded.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tensortap._native import Session
from tensortap.pytorch.compiled import is_compiling
from tensortap.pytorch.patch import patched

# Operators whose backward is such a kernel, and the names of its nodes.
_SHY_OPERATORS = (
    *("aten.prod.", "aten.cumprod", "aten.masked_fill.Tensor", "aten.masked_fill_.Tensor"),
    *("aten.max.default", "aten.min.default", "aten.median.default", "aten.nanmedian.default"),
)
_SHY_NODES = (
    *("ProdBackward0", "ProdBackward1", "CumprodBackward0", "MaskedFillBackward1"),
    *("MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0"),
)
_SHY_COMPOSITES = ("linalg_svdvals", "linalg_eigvalsh", "linalg_eigvals")
_Key = torch._C.DispatchKey


class _Thread(threading.local):
    entered_outside_inference = False


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, session: Session) -> None:
        TorchDispatchMode.__init__(self)
        self._session, self._thread = session, _Thread()
        self._has_shy_nodes = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def switch(self, on: bool) -> None:
        """For this thread only."""
        in_inference = torch.is_inference_mode_enabled()
        # Leaving inference_mode restores the dispatch keys as they were, and those with no mode would crash.
        if on or not (in_inference and self._thread.entered_outside_inference):
            self._thread.entered_outside_inference = on and (self._thread.entered_outside_inference or not in_inference)
            set_ours(self if on else None)

    @contextlib.contextmanager
    def sparing_shy_kernels(self) -> Iterator[None]:
        _register_composites()
        run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]
        cross_entropy_loss = _sparing_smoothed_weights(torch._C._nn.cross_entropy_loss)

        def _engine_run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if self._has_shy_nodes:
                self._hook_shy_nodes(
                    [getattr(output, "grad_fn", None) or getattr(output, "node", None) for output in outputs]
                )
            return run_backward(outputs, *args, **kwargs)

        backward_patch = patched(torch.autograd, "_engine_run_backward", _engine_run_backward)
        with backward_patch, patched(torch._C._nn, "cross_entropy_loss", cross_entropy_loss):
            yield

    def meet(self, operator: object) -> None:
        """The graph is searched for shy nodes only in a program that has made one."""
        self._has_shy_nodes |= str(operator).startswith(_SHY_OPERATORS)

    def tell_of(self, kernel: str) -> None:
        self._session.add_unseen(f"the operators inside {kernel}, which would round differently if they were watched")

    def _hook_shy_nodes(self, nodes: list[Any]) -> None:
        # The engine restores the modes after each node.
        def before_node(_: object) -> None:
            set_ours(None)

        seen = {None}
        while nodes:
            if (node := nodes.pop()) not in seen:
                seen.add(node)
                nodes += [following for following, _ in node.next_functions]
                if node.name() in _SHY_NODES:
                    self.tell_of(node.name())
                    node.register_prehook(before_node)


def shielded(function: Callable[..., Any], name: str = "") -> Callable[..., Any]:
    """`function` with our mode off. With a name, the dump says that its operators went unseen."""

    def call(*args: Any, **kwargs: Any) -> Any:
        ours = None if is_compiling() else set_ours(None)
        if ours is None:
            return function(*args, **kwargs)
        try:
            if name:
                ours.tell_of(name)
            return function(*args, **kwargs)
        finally:
            set_ours(ours)

    return call


def set_ours(mode: Mode | None) -> Mode | None:
    """Returns the one of ours that was on.

    It goes to the bottom of the stack, since start and stop do not nest with the program's own `with`
    blocks. And it does not go through `__enter__`, which would make `torch.compile` fall back to eager.
    """
    stack = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    # Torch's own modes have places of their own.
    modes = [known for known in stack if not hasattr(known, "_mode_key")]
    ours = next((known for known in modes if isinstance(known, Mode)), None)
    if mode is not None or ours is not None:
        for _ in modes:
            torch._C._pop_torch_dispatch_stack(None)
        for known in ([mode] if mode else []) + [known for known in modes if known is not ours]:
            torch._C._push_on_torch_dispatch_stack(known)
    return ours


@functools.cache
def _sparing_smoothed_weights(cross_entropy: Callable[..., Any]) -> Callable[..., Any]:
    def cross_entropy_loss(*args: Any, **kwargs: Any) -> Any:
        has_weights_and_smoothing = len(args) == 6 and args[2] is not None and args[5]
        loss = shielded(cross_entropy, "cross_entropy") if has_weights_and_smoothing else cross_entropy
        return loss(*args, **kwargs)

    # TorchScript would try to compile it. It knows builtins by their id, which the cache keeps from being reused.
    if builtins := sys.modules.get("torch.jit._builtins"):
        builtins._register_builtin(cross_entropy_loss, "aten::cross_entropy_loss")
    return cross_entropy_loss


@functools.cache
def _register_composites() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    for name in _SHY_COMPOSITES:
        for backend in ("CPU", "CUDA", "PrivateUse1"):
            if not any(
                torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)
                for key in (backend, f"Autograd{backend}")
            ):
                composite = functools.partial(
                    getattr(torch.ops.aten, name).default._op_dk, _Key.CompositeImplicitAutograd
                )
                library.impl(name, shielded(composite, name), f"Autograd{backend}")
    return library
