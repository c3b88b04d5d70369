"""Recording collectives and point-to-point calls, whoever makes them.

A kernel on each `c10d` operator sees them at every level, those that DDP makes from C++ included. Results
are read when the program itself has waited for them: nothing here waits or communicates, and the program
gets the very `Work` object that it would have got.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Callable, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from tensortap._native import ATTRIBUTE, COLLECTIVE, INPUT, OUTPUT, RAISED, RETURNED
from tensortap.pytorch.context import Context
from tensortap.pytorch.origins import Origins
from tensortap.pytorch.patch import patched

# For each operator: its name in torch.distributed, and the positions of the arguments that it sends and receives.
_OPERATORS: dict[str, tuple[str, int | None, int | None]] = {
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


@dataclass
class _Pending:
    call: int
    # None inside a batch, whose calls share one Work that comes later.
    work: Any
    results: dict[str, Tensor]


class Collectives:
    # Kernels cannot be taken away safely while other threads communicate, so they stay and ask for this.
    _current: ClassVar[Collectives | None] = None

    def __init__(self, context: Context, origins: Origins) -> None:
        self._context, self._origins = context, origins
        self._pending: dict[int, _Pending] = {}
        self._counts: dict[tuple[object, ...], int] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        _register_kernels()
        wait, get_future = dist.Work.wait, dist.Work.get_future

        def waited(work: Any, *args: Any, **kwargs: Any) -> Any:
            result = wait(work, *args, **kwargs)
            self._finish_where(lambda pending: pending.work is work or pending.work is None)
            return result

        def future_of(work: Any) -> Any:
            future = get_future(work)
            if all(pending.work is not work for pending in list(self._pending.values())):
                return future

            # Chained, since a plain callback would race with whoever waits for the future.
            def read(done: Any) -> Any:
                value = done.value()
                self._finish_where(lambda pending: pending.work is work)
                return value

            return future.then(read)

        Collectives._current = self
        try:
            with patched(dist.Work, "wait", waited), patched(dist.Work, "get_future", future_of):
                yield
        finally:
            Collectives._current = None

    def poll(self) -> None:
        """Reads the results that C++ has waited for, or that nobody has."""
        self._finish_where(lambda pending: pending.work is not None and pending.work.is_completed())

    def end_step(self) -> None:
        self.poll()
        while self._pending:
            call, _ = self._pending.popitem()
            self._context.session.add_unseen("the results of collectives that were still running when the step ended")
            self._context.tap.send(call, OUTPUT, {}, RETURNED)
        self._counts.clear()

    def _run(self, short: str, arguments: dict[str, Any], launch: Callable[[], Any], caller: FrameType | None) -> Any:
        context, call, results = self._context, 0, {}
        if context.active and not context.thread.muted:
            self.poll()
            with context.guard():
                call, results = self._begin(short, arguments, caller)
        if not call:
            return launch()
        try:
            returned = launch()
        except BaseException:
            context.tap.send(call, OUTPUT, {}, RAISED)
            raise
        with context.guard():
            work = dist.Work.unbox(returned[-1] if isinstance(returned, tuple) else returned)
            pending = self._pending[call] = _Pending(call, work, results)
            if not results or (work is None and short not in ("send", "recv_")):
                self._finish_where(lambda other: other is pending)
            elif torch._C._current_graph_task_id() != -1 and (
                caller is None or caller.f_code.co_name == "_engine_run_backward"
            ):
                # DDP waits in a callback at the end of backward. One that is queued from there runs after it.
                queue = torch.autograd.Variable._execution_engine.queue_callback
                queue(lambda: queue(lambda: self._finish_where(lambda other: other is pending)))
        return returned

    def _begin(self, short: str, arguments: dict[str, Any], caller: FrameType | None) -> tuple[int, dict[str, Tensor]]:
        name, sent, received = _OPERATORS[short]
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        members, root = _members(group), arguments.get("root_rank")
        attributes: dict[str, object] = {"group": _spelled(members), "group_name": group.group_name}
        order: tuple[object, ...] = (group.group_name,)
        if "tag" in arguments:
            peer = arguments.get("dst", arguments.get("src"))
            attributes.update(peer=-1 if peer is None else members[peer], tag=arguments["tag"])
            order += (name, peer, arguments["tag"])
        if root is not None:
            attributes["root"] = members[root]
        if "reduce_op" in arguments:
            attributes["reduction"] = _REDUCTIONS[min(arguments["reduce_op"].op(), len(_REDUCTIONS) - 1)]
        # Counted even if it is left out, so that the ranks agree whatever each one selects.
        attributes["sequence"] = self._counts[order] = self._counts.get(order, -1) + 1
        # Away from the root, these arguments are only buffers.
        if root not in (None, group.rank()):
            sent, received = None if name == "broadcast" else sent, None if name in ("reduce", "gather") else received

        tap, values = self._context.tap, list(arguments.values())
        call = self._origins.begin((COLLECTIVE, self._context.session.texts[f"Distributed.{name}"], 0, 0), caller)
        tap.send(call, ATTRIBUTE, attributes)
        tap.send(call, INPUT, {} if sent is None else _numbered(values[sent]))
        return call, {} if received is None else _numbered(values[received])

    def _finish_where(self, is_done: Callable[[_Pending], bool]) -> None:
        with self._context.guard():
            for pending in list(self._pending.values()):
                # Another thread may get there first.
                if is_done(pending) and self._pending.pop(pending.call, None):
                    self._context.tap.send(pending.call, OUTPUT, pending.results, RETURNED)

    def _waited_for(self, tensors: Any) -> None:
        def storages(some: dict[str, Tensor]) -> set[int]:
            return {tensor.untyped_storage()._cdata for tensor in some.values()}

        self._finish_where(lambda pending: bool(storages(pending.results) & storages(_numbered(tensors))))


@functools.cache
def _register_kernels() -> list[torch.library.Library]:
    def collective(operator: Any, short: str) -> Callable[..., Any]:
        names = [argument.name for argument in operator._schema.arguments]

        def kernel(keys: Any, *args: Any) -> Any:
            launch = functools.partial(operator.redispatch, keys.remove(_KEY), *args)
            current = Collectives._current
            return current._run(short, dict(zip(names, args)), launch, sys._getframe().f_back) if current else launch()

        return kernel

    def wait(operator: Any) -> Callable[..., Any]:
        def kernel(keys: Any, tensors: Any) -> Any:
            result = operator.redispatch(keys.remove(_KEY), tensors)
            if current := Collectives._current:
                current._waited_for(tensors)
            return result

        return kernel

    c10d, functional = torch.library.Library("c10d", "IMPL"), torch.library.Library("_c10d_functional", "IMPL")
    for short in filter(functools.partial(hasattr, torch.ops.c10d), _OPERATORS):
        c10d.impl(short, collective(getattr(torch.ops.c10d, short).default, short), _KEY.name, with_keyset=True)
    for short in filter(functools.partial(hasattr, torch.ops._c10d_functional), ("wait_tensor", "wait_tensors")):
        functional.impl(short, wait(getattr(torch.ops._c10d_functional, short).default), _KEY.name, with_keyset=True)
    return [c10d, functional]


def _members(group: Any) -> list[int]:
    """Global ranks. A group that was made behind torch.distributed's back knows only its own."""
    try:
        return list(dist.get_process_group_ranks(group))
    except (KeyError, ValueError):
        return list(range(group.size()))


def _spelled(ranks: list[int]) -> str:
    """`0,2,5`; or, for many at even distances, `first-last/distance`."""
    distance = ranks[1] - ranks[0] if len(ranks) > 8 else 0
    if distance > 0 and ranks == list(range(ranks[0], ranks[-1] + 1, distance)):
        return f"{ranks[0]}-{ranks[-1]}/{distance}"
    return ",".join(map(str, ranks))


def _numbered(tensors: Any) -> dict[str, Tensor]:
    def flattened(value: Any) -> list[Tensor]:
        return [value] if isinstance(value, Tensor) else [tensor for item in value for tensor in flattened(item)]

    return {str(position): tensor for position, tensor in enumerate(flattened(tensors))}
