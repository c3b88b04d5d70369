"""Reaching the processes in which vLLM or SGLang runs the model.

They are descendants of a rollout server, which is a Ray actor, and are no actors themselves. Each takes its orders
through a `channel`.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import multiprocessing
import os
import sys
import threading
import traceback
from typing import TYPE_CHECKING, Any, Callable

from tensortap._imports import after_import
from tensortap.verl import channel

if TYPE_CHECKING:
    from tensortap.verl.layers import Order

# Each model runner, and its method that runs one prefill or decode batch.
_RUNNERS = {
    "vllm.v1.worker.gpu_model_runner": ("GPUModelRunner", "execute_model"),
    "vllm.v1.worker.gpu.model_runner": ("GPUModelRunner", "execute_model"),
    "vllm_ascend.worker.model_runner_v1": ("NPUModelRunner", "execute_model"),
    "vllm_ascend.worker.v2.model_runner": ("NPUModelRunner", "execute_model"),
    "sglang.srt.model_executor.model_runner": ("ModelRunner", "forward"),
}


def install() -> None:
    # An engine's process may never import verl. multiprocessing hands this dictionary to every descendant.
    vars(multiprocessing.current_process())["_config"][__package__] = _ImportsUs()
    for module in _RUNNERS:
        after_import(module, functools.partial(_attach_to_runner, module))


def tell(action: str, _server: object, order: Order) -> int:
    """Runs in a rollout server. Returns how many of its processes hold a model."""
    import psutil

    request, family = (
        json.dumps([action, order]).encode(),
        [psutil.Process(), *psutil.Process().children(recursive=True)],
    )
    # All are told before any problem is raised, or some would go on recording.
    problems = [answer for process in family if (answer := channel.ask(process.pid, request)) is not None]
    if problem := next(filter(None, problems), None):
        raise RuntimeError(problem.decode())
    return len(problems)


class _ImportsUs:
    """A spawned process has to import this package to receive one."""


def _attach_to_runner(module: str) -> None:
    name, method = _RUNNERS[module]
    runner = getattr(sys.modules[module], name)
    construct, run = runner.__init__, getattr(runner, method)

    @functools.wraps(construct)
    def constructed(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        _engine(os.getpid())

    @functools.wraps(run)
    def ran(self: Any, *args: Any, **kwargs: Any) -> Any:
        # vLLM also calls it with nothing scheduled, and SGLang has a second runner for a draft model.
        is_idle = args and getattr(args[0], "total_num_scheduled_tokens", None) == 0
        if is_idle or getattr(self, "is_draft_worker", False):
            return run(self, *args, **kwargs)
        return _engine(os.getpid()).run(self, functools.partial(run, self, *args, **kwargs))

    runner.__init__ = constructed
    setattr(runner, method, ran)


class _Engine:
    def __init__(self) -> None:
        self._order: Order | None = None
        self._token, self._is_running, self._problem = 0, False, ""
        # Orders wait for the batch that is running.
        self._lock = threading.RLock()
        with contextlib.suppress(OSError):
            # If this fails, the trainer finds no engine, and says so.
            channel.listen(self._answer)

    def run(self, runner: Any, batch: Callable[[], Any]) -> Any:
        with self._lock:
            # A runner may call its base class's method, which is wrapped too.
            if (order := self._order) is None or self._is_running:
                return batch()
            with contextlib.ExitStack() as stack:
                self._is_running = True
                stack.callback(setattr, self, "_is_running", False)
                if order.first_token <= self._token <= order.last_token:
                    stack.callback(self._guarded, lambda: _layers().stop(None, order))
                    self._guarded(lambda: _layers().stage_of(order).start(order, _model_of(runner)))
                self._token += 1
                return batch()

    def _answer(self, request: bytes) -> bytes:
        with self._lock:
            self._guarded(functools.partial(self._obey, request))
            problem, self._problem = self._problem, ""
        return problem.encode(errors="backslashreplace")

    def _obey(self, request: bytes) -> None:
        action, fields = json.loads(request)
        order = _layers().Order(*fields)
        self._order = order if action == "start" else None
        if action in ("end_step", "finish"):
            self._token = 0
            getattr(_layers(), action)(None, order)

    def _guarded(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception:
            self._problem = self._problem or traceback.format_exc()


@functools.cache
def _engine(_pid: int) -> _Engine:
    """A forked child has none of its parent's threads, and gets its own."""
    return _Engine()


def _layers() -> Any:
    """Not at the top: an engine sets up its devices before it imports torch."""
    return importlib.import_module("tensortap.verl.layers")


def _model_of(runner: Any) -> object:
    return runner.get_model() if hasattr(runner, "get_model") else runner.model
