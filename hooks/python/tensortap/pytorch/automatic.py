"""Deciding where steps begin in a program that does not say so."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Mapping
from typing import Any, Callable, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import get_worker_info
from torch.utils.data.dataloader import _BaseDataLoaderIter

from tensortap._native import Session
from tensortap.pytorch.names import has_weights
from tensortap.pytorch.patch import patched
from tensortap.pytorch.recorder import Recorder


class Automatic:
    """A step begins with the first forward, send or recv after an update. Without an optimizer, it begins when a
    model is called again.

    Nothing starts before the first step does, so the rank is known by then, and a process that only launches
    others or loads data leaves no files.
    """

    current: ClassVar[Automatic | None] = None

    def __init__(self, session: Session) -> None:
        self._recorder = self._new_recorder(session)
        self._trains = self._updating = self._updated = self._begun = False
        self._called: set[int] = set()
        self._patches = contextlib.ExitStack()

    @classmethod
    def attach(cls, config_path: str | None, overrides: Mapping[str, object]) -> None:
        self = cls.current = cls(Session.open(config_path, overrides))
        self._watch_training()
        if dist.is_available():
            self._watch_pipelines()
        os.register_at_fork(after_in_child=cls._after_fork)

    @classmethod
    def give_way(cls) -> None:
        """A program that makes its own debugger keeps control."""
        self, cls.current = cls.current, None
        if self is not None:
            self._patches.close()
            self._recorder.finish()

    @classmethod
    def _after_fork(cls) -> None:
        if (self := cls.current) is not None:
            self._recorder = self._new_recorder(self._recorder.session.reopened())
            self._updated = self._begun = False
            self._called.clear()

    def _new_recorder(self, session: Session) -> Recorder:
        recorder = Recorder(session)
        recorder.watch_outermost_calls(self._before_forward)
        return recorder

    def _before_forward(self, module: nn.Module) -> None:
        # A module without weights is a loss or a transform, and a worker's modules only prepare data.
        if not has_weights(module) or get_worker_info() is not None:
            return
        self._enter_step(is_new=self._updated if self._trains else id(module) in self._called)
        self._called.add(id(module))

    def _enter_step(self, is_new: bool) -> None:
        if self._begun and is_new:
            self._updated = False
            self._called.clear()
            self._recorder.stop()
            self._recorder.step()
            self._begun = False
        if not self._begun:
            self._begun = True
            self._recorder.resume()

    def _watch_training(self) -> None:
        construct, update_scale, draw = Optimizer.__init__, torch.amp.GradScaler.update, _BaseDataLoaderIter.__next__

        @functools.wraps(construct)
        def constructed(*args: Any, **kwargs: Any) -> None:
            self._trains = True
            construct(*args, **kwargs)

        def updating(*_: object) -> None:
            self._updating = True

        def updated(*_: object) -> None:
            self._trains, self._updating, self._updated = True, False, self._begun

        # A step that the loss scaler skips runs no optimizer.
        @functools.wraps(update_scale)
        def scale_updated(*args: Any, **kwargs: Any) -> None:
            update_scale(*args, **kwargs)
            updated()

        def drawn(iterator: _BaseDataLoaderIter) -> Any:
            with self._recorder.muted():
                return draw(iterator)

        self._patches.enter_context(patched(Optimizer, "__init__", constructed))
        self._patches.enter_context(patched(torch.amp.GradScaler, "update", scale_updated))
        self._patches.enter_context(patched(_BaseDataLoaderIter, "__next__", drawn))
        self._patches.enter_context(register_optimizer_step_pre_hook(updating))
        self._patches.enter_context(register_optimizer_step_post_hook(updated))

    def _watch_pipelines(self) -> None:
        """A later stage receives before its forward, and both ends of a message must be in the same step."""

        def beginning_a_step(exchange: Callable[..., Any]) -> Callable[..., Any]:
            def exchanged(*args: Any, **kwargs: Any) -> Any:
                # A second optimizer may send messages, and one that runs in a gradient hook leaves backward unfinished.
                if self._trains and not self._updating and torch._C._current_graph_task_id() == -1:
                    self._enter_step(is_new=self._updated)
                return exchange(*args, **kwargs)

            return exchanged

        for name in ("send", "recv", "recv_anysource"):
            exchange = beginning_a_step(getattr(dist.ProcessGroup, name))
            self._patches.enter_context(patched(dist.ProcessGroup, name, exchange))
