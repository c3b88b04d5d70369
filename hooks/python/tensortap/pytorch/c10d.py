"""A kernel on each `c10d` operator, and what their arguments and callers say.

The kernels see collectives at every level, those that DDP makes from C++ included.
"""

from __future__ import annotations

import functools
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from tensortap.pytorch.collectives import Collectives

# For each operator: its name in torch.distributed, and the positions of the arguments that it sends and receives.
OPERATORS: dict[str, tuple[str, int | None, int | None]] = {
    "allreduce_": ("all_reduce", 0, 0),
    "allreduce_coalesced_": ("all_reduce_coalesced", 0, 0),
    "reduce_": ("reduce", 0, 0),
    "broadcast_": ("broadcast", 0, 0),
    "allgather_": ("all_gather", 1, 0),
    "_allgather_base_": ("all_gather_into_tensor", 1, 0),
    "allgather_coalesced_": ("all_gather_coalesced", 1, 0),
    "allgather_into_tensor_coalesced_": ("all_gather_into_tensor", 1, 0),
    "reduce_scatter_": ("reduce_scatter", 1, 0),
    "_reduce_scatter_base_": ("reduce_scatter_tensor", 1, 0),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter_tensor", 1, 0),
    "gather_": ("gather", 1, 0),
    "gather_into_tensor_": ("gather", 1, 0),
    "scatter_": ("scatter", 1, 0),
    "alltoall_": ("all_to_all", 1, 0),
    "alltoall_base_": ("all_to_all_single", 1, 0),
    "send": ("send", 0, None),
    "recv_": ("recv", None, 0),
    "recv_any_source_": ("recv", None, 0),
}
_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
_KEY = torch._C.DispatchKey.BackendSelect

# Kernels cannot be taken away safely while other threads communicate, so they stay and ask for this.
listener: Collectives | None = None


@functools.cache
def register_kernels() -> list[torch.library.Library]:
    def collective(operator: Any, short: str) -> Callable[..., Any]:
        names = [argument.name for argument in operator._schema.arguments]

        def kernel(keys: Any, *args: Any) -> Any:
            launch = functools.partial(operator.redispatch, keys.remove(_KEY), *args)
            current = listener
            return current.run(short, dict(zip(names, args)), launch, _caller()) if current else launch()

        return kernel

    def wait(operator: Any) -> Callable[..., Any]:
        def kernel(keys: Any, tensors: Any) -> Any:
            result = operator.redispatch(keys.remove(_KEY), tensors)
            if current := listener:
                current.waited_for(tensors)
            return result

        return kernel

    c10d, functional = torch.library.Library("c10d", "IMPL"), torch.library.Library("_c10d_functional", "IMPL")
    for short in filter(functools.partial(hasattr, torch.ops.c10d), OPERATORS):
        c10d.impl(short, collective(getattr(torch.ops.c10d, short).default, short), _KEY.name, with_keyset=True)
    for short in filter(functools.partial(hasattr, torch.ops._c10d_functional), ("wait_tensor", "wait_tensors")):
        functional.impl(short, wait(getattr(torch.ops._c10d_functional, short).default), _KEY.name, with_keyset=True)
    return [c10d, functional]


def _caller() -> FrameType | None:
    """The frame that made the call. At the operator levels our dispatch mode stands between it and the kernel."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return frame


def is_ddp(caller: FrameType | None) -> bool:
    """DDP communicates during backward with no Python frame of its own."""
    in_backward = torch._C._current_graph_task_id() != -1
    return in_backward and (caller is None or caller.f_code.co_name == "_engine_run_backward")


def is_in_nested_backward(frame: FrameType | None) -> bool:
    """Reentrant checkpointing runs one for each block, and those end before DDP has waited."""
    while frame is not None and frame.f_globals is not vars(torch.autograd.function):
        frame = frame.f_back
    return frame is not None


def reduction(boxed: Any, caller: FrameType | None) -> str | None:
    if hasattr(boxed, "op"):
        number: int = boxed.op()
    # In older torch the operator's argument is opaque, but torch.distributed's function has the same at hand.
    elif caller is not None and caller.f_globals is vars(dist.distributed_c10d) and "opts" in caller.f_locals:
        number = int(caller.f_locals["opts"].reduceOp.op)
    else:
        return "sum" if is_ddp(caller) else None
    return _REDUCTIONS[min(number, len(_REDUCTIONS) - 1)]


def group_of(arguments: dict[str, Any]) -> Any:
    return dist.ProcessGroup.unbox(arguments["process_group"])


def members(group: Any) -> list[int]:
    """Global ranks. A group that was made behind torch.distributed's back knows only its own."""
    try:
        return list(dist.get_process_group_ranks(group))
    except (KeyError, ValueError):
        return list(range(group.size()))


def numbered(tensors: Any) -> dict[str, Tensor]:
    def flattened(value: Any) -> list[Tensor]:
        return [value] if isinstance(value, Tensor) else [tensor for item in value for tensor in flattened(item)]

    return {str(position): tensor for position, tensor in enumerate(flattened(tensors))}
