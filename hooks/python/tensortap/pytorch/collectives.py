"""Recording collectives and point-to-point calls, whoever makes them.

Results are read when the program itself has waited for them: nothing here waits or communicates, and the program
gets the very `Work` object that it would have got.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor

from tensortap._native import ATTRIBUTE, COLLECTIVE, INPUT, OUTPUT, RAISED, RETURNED
from tensortap.pytorch import c10d
from tensortap.pytorch.context import Context
from tensortap.pytorch.origins import Origins
from tensortap.pytorch.patch import patched
from tensortap.pytorch.uncommon import current_stream, is_capturing_graph, unobserved


@dataclass
class _Pending:
    call: int
    # None inside a batch, whose calls share one Work that comes later.
    work: Any
    results: dict[str, Tensor]
    # The group and tag of a recv from any rank, whose peer is known only at the end.
    from_anyone: tuple[Any, int] | None
    is_ddps: bool
    reading: threading.Lock = field(default_factory=threading.Lock)


class Collectives:
    def __init__(self, context: Context, origins: Origins) -> None:
        self._context, self._origins = context, origins
        self._pending: dict[int, _Pending] = {}
        self._counts: dict[tuple[object, ...], int] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        c10d.register_kernels()
        own_wait, own_is_completed, own_get_future = dist.Work.wait, dist.Work.is_completed, dist.Work.get_future

        # Named as the methods are, which is how pybind11 tells a call of `super()` from an override's.
        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            result = own_wait(work, *args, **kwargs)
            self._finish_where(lambda pending: pending.work is work or pending.work is None)
            return result

        def is_completed(work: Any) -> Any:
            if is_done := own_is_completed(work):
                self._finish_where(lambda pending: pending.work is work)
            return is_done

        def get_future(work: Any) -> Any:
            future = own_get_future(work)
            if all(pending.work is not work for pending in list(self._pending.values())):
                return future

            # Chained, since a plain callback would race with whoever waits for the future.
            def read(done: Any) -> Any:
                value = done.value()
                self._finish_where(lambda pending: pending.work is work)
                return value

            return future.then(read)

        c10d.listener = self
        try:
            with contextlib.ExitStack() as patches:
                for method in (wait, is_completed, get_future):
                    patches.enter_context(patched(dist.Work, method.__name__, method))
                yield
        finally:
            c10d.listener = None

    def poll(self) -> None:
        """Reads the results that C++ has waited for, or that nobody has."""
        self._finish_where(lambda pending: pending.work is not None and pending.work.is_completed())

    def end_step(self) -> None:
        if self._pending:
            # The host runs ahead of a device, which must catch up before it can tell what has completed.
            self._context.session.flush()
        self.poll()
        while self._pending:
            call, _ = self._pending.popitem()
            self._context.session.add_unseen("the results of collectives that were still running when the step ended")
            self._context.tap.send(call, OUTPUT, {}, RETURNED)
        self._counts.clear()

    def run(self, short: str, arguments: dict[str, Any], launch: Callable[[], Any], caller: FrameType | None) -> Any:
        context, call = self._context, 0
        if context.tap.active and not context.thread.muted:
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
            from_anyone = (c10d.group_of(arguments), arguments["tag"]) if short == "recv_any_source_" else None
            pending = self._pending[call] = _Pending(call, work, results, from_anyone, c10d.is_ddp(caller))
            if not results or (work is None and arguments.get("async_op") is False):
                self._finish(pending)
            elif pending.is_ddps:
                # DDP waits in a callback at the end of backward. One that is queued from there runs after it.
                queue = torch.autograd.Variable._execution_engine.queue_callback
                read = self.poll if c10d.is_in_nested_backward(caller) else self._finish_ddps
                queue(lambda: queue(read))
        return returned

    def _finish_ddps(self) -> None:
        self._finish_where(lambda pending: pending.is_ddps)

    def _begin(self, short: str, arguments: dict[str, Any], caller: FrameType | None) -> tuple[int, dict[str, Tensor]]:
        name, sent, received = c10d.OPERATORS[short]
        group = c10d.group_of(arguments)
        members, root = c10d.members(group), arguments.get("root_rank")
        attributes: dict[str, object] = {"group": _spelled(members), "group_name": group.group_name}
        if "tag" not in arguments:
            attributes["sequence"] = self._next_in(group.group_name)
        elif (peer := arguments.get("dst", arguments.get("src"))) is not None:
            attributes.update(self._message(group, arguments["tag"], name, peer))
        if root is not None:
            attributes["root"] = members[root]
        if "reduce_op" in arguments:
            attributes["reduction"] = c10d.reduction(arguments["reduce_op"], caller)
        # Away from the root, these arguments are only buffers.
        if root not in (None, group.rank()):
            sent, received = None if name == "broadcast" else sent, None if name in ("reduce", "gather") else received

        tap, values = self._context.tap, list(arguments.values())
        call = self._origins.begin((COLLECTIVE, self._context.session.texts[f"Distributed.{name}"], 0, 0), caller)
        tap.send(call, ATTRIBUTE, attributes)
        tap.send(call, INPUT, {} if sent is None else c10d.numbered(values[sent]))
        return call, {} if received is None else c10d.numbered(values[received])

    def _message(self, group: Any, tag: int, direction: str, peer: int) -> dict[str, int]:
        sequence = self._next_in(group.group_name, direction, peer, tag)
        return {"peer": c10d.members(group)[peer], "tag": tag, "sequence": sequence}

    def _next_in(self, *order: object) -> int:
        """A call counts even if it is left out, so that the ranks agree whatever each one selects."""
        sequence = self._counts[order] = self._counts.get(order, -1) + 1
        return sequence

    def _finish_where(self, is_done: Callable[[_Pending], bool]) -> None:
        with self._context.guard():
            for pending in list(self._pending.values()):
                if is_done(pending):
                    self._finish(pending)

    def _finish(self, pending: _Pending) -> None:
        # If another thread is reading the results, this one must not go on to overwrite them.
        with self._context.guard(), pending.reading:
            if pending.call not in self._pending:
                return
            try:
                if pending.from_anyone:
                    message = self._message(*pending.from_anyone, "recv", pending.work._source_rank())
                    self._context.tap.send(pending.call, ATTRIBUTE, message)
                self._context.tap.send(pending.call, OUTPUT, pending.results, RETURNED)
                _keep_until_read(pending.results)
            finally:
                self._pending.pop(pending.call, None)

    def waited_for(self, tensors: Any) -> None:
        def storages(some: dict[str, Tensor]) -> set[int]:
            return {tensor.untyped_storage()._cdata for tensor in some.values()}

        self._finish_where(lambda pending: bool(storages(pending.results) & storages(c10d.numbered(tensors))))


def _keep_until_read(results: dict[str, Tensor]) -> None:
    """The program may never use them on this stream, and the stream that they were made on would reuse their memory."""
    for tensor in results.values():
        if (stream := current_stream(tensor.device)) is not None and not is_capturing_graph(tensor.device.type):
            with unobserved():
                tensor.record_stream(stream)


def _spelled(ranks: list[int]) -> str:
    """`0,2,5`; or, for many at even distances, `first-last/distance`."""
    distance = ranks[1] - ranks[0] if len(ranks) > 8 else 0
    if distance > 0 and ranks == list(range(ranks[0], ranks[-1] + 1, distance)):
        return f"{ranks[0]}-{ranks[-1]}/{distance}"
    return ",".join(map(str, ranks))
